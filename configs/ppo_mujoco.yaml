# PPO for Gymnasium's MuJoCo tasks. Scores are in docs/benchmarks.md.
# It starts from Tianshou's recipe; the comments below mark where it differs.
seed_everything: 1
total_steps: 1000000
eval_every: 100000
eval_episodes: 10

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 3.0e-4
    gamma: 0.99
    hidden_sizes: [64, 64]
    rollout_steps: 256 # Tianshou: 64 envs x 32 steps, with which Hopper often stalls near 400
    minibatch_size: 128 # Tianshou: 64, with which late updates move Ant's policy too far
    epochs: 10
    objective: {clip: 0.2, value_coef: 0.25, entropy_coef: 0.0}
    advantages: {gae_lambda: 0.95, recompute: true, normalize: true} # Tianshou: not normalised
    normalize:
      observations: true
      clip: 3.0 # Tianshou: 10, at which Ant's rare contact forces drown its other features
      value_targets: true
    optimizer:
      max_grad_norm: 0.5
      final_lr_factor: 0.0 # Tianshou: 2/3 at this budget
    network: {activation: tanh, log_std_init: -0.75} # Tianshou: -0.5

data:
  env: HalfCheetah-v5
  num_envs: 8

trainer:
  devices: 1
  accelerator: cpu # with networks this small, the time goes on the simulator and on dispatch

# PPO for Gymnasium's MuJoCo tasks, the same for each. docs/benchmarks.md has scores and reasons.
seed_everything: 1
total_steps: 1000000
eval_every: 100000
eval_episodes: 10

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 3.0e-4
    critic_lr: 1.0e-3
    gamma: 0.993 # Ant does better with less, and Hopper and Walker2d with more
    hidden_sizes: [64, 64]
    rollout_steps: 64
    minibatch_size: 256
    epochs: 10
    objective: {clip: 0.2, value_coef: 0.5, entropy_coef: 0.0, bounds_coef: 0.01}
    advantages: {gae_lambda: 0.86, recompute: true, normalize: true} # a good critic allows a low λ
    normalize:
      observations: true
      clip: 5.0
      min_std: 0.1 # or Ant's rare contact forces drown its other features
      value_targets: true
    optimizer: {max_grad_norm: 0.5, final_lr_factor: 0.0}
    network:
      activation: tanh
      log_std_init: -0.75
      critic_hidden_sizes: [128, 128]
      critic_activation: relu
      layer_norm: true

data:
  env: HalfCheetah-v5
  num_envs: 32

trainer:
  devices: 1
  accelerator: cpu # with networks this small, the time goes on the simulator and on dispatch

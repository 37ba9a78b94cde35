# For runs that began with the first release's ppo_mujoco.yaml. Don't edit it.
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
    rollout_steps: 256
    minibatch_size: 128
    epochs: 10
    objective: {clip: 0.2, value_coef: 0.25, entropy_coef: 0.0}
    advantages: {gae_lambda: 0.95, recompute: true, normalize: true}
    normalize:
      observations: true
      clip: 3.0
      value_targets: true
    optimizer:
      max_grad_norm: 0.5
      final_lr_factor: 0.0
    network: {activation: tanh, log_std_init: -0.75}

data:
  env: HalfCheetah-v5
  num_envs: 8

trainer:
  devices: 1
  accelerator: cpu

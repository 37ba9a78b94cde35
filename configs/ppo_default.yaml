# A first config for any env: set --data.env, and go. See docs/environments.md.
seed_everything: 1
total_steps: 300000
eval_every: 50000
eval_episodes: 10

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 1.0e-3
    gamma: 0.99
    hidden_sizes: [64, 64]
    rollout_steps: 64
    minibatch_size: 256
    epochs: 10
    objective: {clip: 0.2, value_coef: 0.5, entropy_coef: 0.01}
    advantages: {gae_lambda: 0.95, recompute: true, normalize: true}
    normalize: {observations: true, value_targets: true}
    optimizer: {max_grad_norm: 0.5, final_lr_factor: 0.0}

data:
  env: CartPole-v1
  num_envs: 16

trainer:
  devices: 1

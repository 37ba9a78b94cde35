# SAC for Gymnasium's MuJoCo tasks, or any env with bounded Box actions. See docs/off-policy.md.
seed_everything: 1
total_steps: 200000
eval_every: 20000
eval_episodes: 10

model:
  class_path: lit_rl.SAC
  init_args:
    lr: 1.0e-3 # usually 3e-4, which is slower over a budget this short
    gamma: 0.99
    hidden_sizes: [256, 256]
    buffer_size: 1000000
    batch_size: 256
    learning_starts: 5000
    updates_per_step: 1.0
    target: {every_updates: 1, tau: 0.005}
    network: {layer_norm: false}

data:
  env: HalfCheetah-v5
  num_envs: 1

trainer:
  devices: 1

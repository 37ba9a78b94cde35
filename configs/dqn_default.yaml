# A first DQN config for an env with discrete actions. See docs/off-policy.md.
seed_everything: 1
total_steps: 100000
eval_every: 20000
eval_episodes: 10

model:
  class_path: lit_rl.DQN
  init_args:
    lr: 5.0e-4
    gamma: 0.99
    hidden_sizes: [128, 128]
    buffer_size: 100000
    batch_size: 64
    learning_starts: 1000
    updates_per_step: 0.25
    epsilon_end: 0.02
    replay: {n_step: 5}
    target: {every_updates: 100}
    optimizer: {final_lr_factor: 0.0}

data:
  env: CartPole-v1
  num_envs: 8

trainer:
  devices: 1

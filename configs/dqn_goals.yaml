# DQN with hindsight replay, for a goal env with Discrete actions. See docs/demonstrations.md.
seed_everything: 1
total_steps: 100000
eval_every: 20000
eval_episodes: 64

model:
  class_path: lit_rl.DQN
  init_args:
    lr: 2.0e-3
    gamma: 0.9
    hidden_sizes: [256]
    batch_size: 128
    learning_starts: 2000
    updates_per_step: 0.125
    epsilon_end: 0.1
    epsilon_steps: 20000
    replay: {hindsight: true}
    target: {every_updates: 100}
    optimizer: {final_lr_factor: 0.0}

data:
  env: lit_rl.tasks:BitFlip-v0
  num_envs: 32

trainer:
  devices: 1

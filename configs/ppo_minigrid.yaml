# PPO on MiniGrid, whose text mission is left out. It needs the `minigrid` extra.
seed_everything: 1
total_steps: 100000
eval_every: 25000
eval_episodes: 20

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 1.0e-3
    gamma: 0.97
    hidden_sizes: [64]
    rollout_steps: 64
    minibatch_size: 256
    epochs: 4
    objective: {value_coef: 0.5, entropy_coef: 0.01}
    optimizer: {final_lr_factor: 0.0}
    network: {shared: true}

data:
  env: MiniGrid-DoorKey-5x5-v0
  num_envs: 16
  ignore_keys: [mission]

trainer:
  devices: 1

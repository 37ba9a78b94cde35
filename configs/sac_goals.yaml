# SAC with hindsight replay, for a goal env with sparse rewards. See docs/demonstrations.md.
seed_everything: 1
total_steps: 200000
eval_every: 20000
eval_episodes: 20

model:
  class_path: lit_rl.SAC
  init_args:
    lr: 1.0e-3
    gamma: 0.99
    hidden_sizes: [128, 128, 128]
    batch_size: 128
    learning_starts: 10000
    updates_per_step: 0.5
    objective: {actor_stride: 2}
    exploration: {max_hold: 32}
    replay: {hindsight: true, n_step: 3}
    target: {tau: 0.01}
    optimizer: {final_lr_factor: 0.1}
    network: {layer_norm: true, unit_weights: true, temperature_init: 0.05}

data:
  env: gymnasium_robotics:PointMaze_Medium-v3
  num_envs: 8

trainer:
  devices: 1

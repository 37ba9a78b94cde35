# For any env whose steps are costly: set --data.env, and go. See docs/off-policy.md.
seed_everything: 1
total_steps: 100000
eval_every: 20000
eval_episodes: 5 # their steps are costly too

model:
  class_path: lit_rl.SAC
  init_args:
    lr: 1.0e-3
    gamma: 0.99
    hidden_sizes: [128, 128, 128]
    batch_size: 128
    learning_starts: 5000
    updates_per_step: 1.0
    objective: {actor_stride: 2, action_penalty: 1.0, slow_start: 3000}
    exploration: {max_hold: 32}
    replay: {n_step: 3, recency: 1.0}
    target: {tau: 0.01}
    normalize: {min_std: 0.1}
    optimizer: {final_lr_factor: 0.1}
    network: {layer_norm: true, unit_weights: true, temperature_init: 0.05}

data:
  env: Pendulum-v1
  num_envs: 1

trainer:
  devices: 1

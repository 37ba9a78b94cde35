# TD7 on a dataset alone: set --data.dataset, and --data.env to evaluate. See docs/demonstrations.md.
seed_everything: 1
total_steps: 200000 # steps read from the dataset: make it at least the dataset's size
eval_every: 40000
eval_episodes: 10

model:
  class_path: lit_rl.TD7
  init_args:
    lr: 1.0e-3 # the paper takes 3e-4 and layers of 256, for a million updates
    gamma: 0.99
    hidden_sizes: [128, 128]
    batch_size: 256
    learning_starts: 20000 # steps read before the first update
    rollout_steps: 1
    updates_per_step: 0.2
    objective: {bc_coef: 0.1}
    target: {every_updates: 100, tau: 1.0}
    optimizer: {final_lr_factor: 0.1}

data:
  num_envs: 64 # episodes that are read side by side

trainer:
  devices: 1

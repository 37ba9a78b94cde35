# Behaviour cloning: set --data.dataset, and --data.env to evaluate. See docs/demonstrations.md.
# ppo_default can go on from it with init_from. For ppo_mujoco, copy that config's `normalize` here.
seed_everything: 1
total_steps: 2000000 # steps read from the dataset, over all passes
eval_every: 500000
eval_episodes: 10

model:
  class_path: lit_rl.BC
  init_args:
    lr: 3.0e-3
    hidden_sizes: [64, 64]
    rollout_steps: 32
    minibatch_size: 256
    optimizer: {final_lr_factor: 0.0}

data:
  num_envs: 64 # episodes that are read side by side
  held_out: 0.1

trainer:
  devices: 1

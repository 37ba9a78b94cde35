# CoverWorld with a network made for it. ppo_coverworld.yaml has one for any graph.
# See docs/tasks/coverworld.md.
seed_everything: 1
total_steps: 400000
eval_every: 100000
eval_episodes: 64

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 2.0e-3
    gamma: 0.97
    rollout_steps: 32
    minibatch_size: 256
    epochs: 3
    objective: {value_coef: 0.5, entropy_coef: 0.01}
    advantages: {gae_lambda: 0.8}
    normalize: {observations: false} # the network reads positions as they are
    optimizer: {final_lr_factor: 0.0}
    network: {class_path: lit_rl.tasks.compass.Compass}

data:
  env: lit_rl.tasks:CoverWorld-v0
  num_envs: 64
  wrappers: [lit_rl.tasks.cover_world.DiscreteHeadings]

trainer:
  devices: 1

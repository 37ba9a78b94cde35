# A graph policy that covers a region. See docs/tasks/coverworld.md.
seed_everything: 1
total_steps: 1200000
eval_every: 102400 # 50 batches
eval_episodes: 32
keep_every: 204800

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 1.0e-3 # usually 3e-4, with 10 epochs, which cost five times as much a step
    gamma: 0.9 # the robot sees only a few steps ahead
    hidden_sizes: [64]
    rollout_steps: 32
    minibatch_size: 128
    epochs: 2
    objective: {value_coef: 0.5, entropy_coef: 0.0} # usually 0.01; noise in a heading causes collisions
    advantages: {gae_lambda: 0.7}
    optimizer: {final_lr_factor: 0.0}
    network:
      activation: relu
      shared: true
      encoders:
        observation: {class_path: graph, init_args: {width: 64, layers: 3, first_node: true}}

data:
  env: lit_rl.tasks:CoverWorld-v0
  num_envs: 64
  wrappers: [lit_rl.tasks.cover_world.DirectionToHeading]

trainer:
  devices: 1

# DQN on MinAtar, with the network of Young and Tian (2019). It needs the `minatar` extra.
seed_everything: 1
total_steps: 1000000
eval_every: 100000
eval_episodes: 10

model:
  class_path: lit_rl.DQN
  init_args:
    lr: 5.0e-4
    gamma: 0.99
    hidden_sizes: [] # the encoder ends in a layer of 128
    buffer_size: 100000
    batch_size: 64 # the paper takes 32, at every step, with 1-step targets and RMSProp
    learning_starts: 5000
    updates_per_step: 0.125
    epsilon_end: 0.02
    epsilon_steps: 100000
    objective: {huber_delta: 1.0} # as in the paper; rare outcomes count for less than their mean
    replay: {n_step: 3}
    target: {every_updates: 250}
    normalize: {observations: false}
    optimizer: {max_grad_norm: 10.0, final_lr_factor: 0.1}
    network:
      encoders:
        observation: {class_path: cnn, init_args: {convolutions: [[16, 3, 1, 0]], width: 128}}

data:
  env: MinAtar/Breakout-v1
  num_envs: 16

trainer:
  devices: 1

# Dueling Double DQN with prioritised replay on Atari. See docs/off-policy.md.
seed_everything: 1
total_steps: 10000000
eval_every: 50000
eval_episodes: 10
keep_every: 100000

model:
  class_path: lit_rl.DQN
  init_args:
    lr: 5.0e-5
    gamma: 0.99
    hidden_sizes: [] # the encoder ends in a layer of 512
    buffer_size: 500000
    batch_size: 64
    learning_starts: 10000
    updates_per_step: 0.125
    epsilon_start: 1.0
    epsilon_end: 0.01
    epsilon_steps: 2000000
    # The reference's Huber loss, clipping and beta make rare outcomes count for less than their mean.
    objective: {double: true, huber_delta: 1.0}
    replay: {n_step: 1, prioritized: true, alpha: 0.6, beta_start: 0.4, beta_end: 1.0}
    target: {every_updates: 1000, tau: 1.0}
    optimizer: {max_grad_norm: 10.0, warmup_steps: 20000, halve_every: 5000000}
    network:
      dueling: true
      encoders:
        observation: {class_path: cnn, init_args: {width: 512}}

data:
  env: ALE/SpaceInvaders-v5
  num_envs: 8
  env_kwargs: {repeat_action_probability: 0.25} # sticky actions
  clip_rewards: true
  life_loss_terminals: true

trainer:
  devices: 1

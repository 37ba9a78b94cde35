# Quantile DQN on Atari, sized for about two hours on one CPU core. See docs/off-policy.md.
seed_everything: 1
total_steps: 3600000
eval_every: 500000
eval_episodes: 10

model:
  class_path: lit_rl.DQN
  init_args:
    lr: 4.0e-4
    gamma: 0.99
    hidden_sizes: [] # the encoder ends in a layer of 256
    buffer_size: 500000
    batch_size: 128
    learning_starts: 20000
    updates_per_step: 0.03125 # each step is replayed four times, where eight is usual
    epsilon_start: 1.0
    epsilon_end: 0.01
    epsilon_steps: 250000
    # The reference's Huber loss and clipping make rare outcomes count for less than their mean.
    objective: {double: false, huber_delta: 1.0} # double Q-learning costs another forward pass
    replay: {n_step: 5, prioritized: false}
    target: {every_updates: 500, tau: 1.0}
    optimizer: {max_grad_norm: 10.0, eps: 1.0e-4, final_lr_factor: 0.05}
    network:
      dueling: true
      quantiles: 32
      encoders:
        observation: # the first DQN's network (Mnih et al., 2013), with twice its first channels
          class_path: cnn
          init_args: {convolutions: [[32, 8, 4, 0], [32, 4, 2, 0]], width: 256}

data:
  env: ALE/SpaceInvaders-v5
  num_envs: 32
  env_kwargs: {repeat_action_probability: 0.25} # sticky actions
  clip_rewards: false # usually true, which hides what scores most
  life_loss_terminals: true

trainer:
  devices: 1

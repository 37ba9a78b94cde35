# PPO on Atari, with the settings of Schulman et al. (2017).
seed_everything: 1
total_steps: 10000000
eval_every: 250000
eval_episodes: 10

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 2.5e-4
    gamma: 0.99
    hidden_sizes: [] # the encoder ends in a layer of 512
    rollout_steps: 128
    minibatch_size: 256
    epochs: 3
    objective: {clip: 0.1, value_coef: 0.5, entropy_coef: 0.01}
    normalize: {value_targets: false}
    optimizer: {max_grad_norm: 0.5, eps: 1.0e-5, final_lr_factor: 0.0}
    network:
      shared: true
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

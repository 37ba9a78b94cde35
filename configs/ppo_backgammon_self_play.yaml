# Self-play, with a network that scores the position after each move. See docs/tasks/cards.md.
seed_everything: 1
total_steps: 300000
eval_every: 100000
eval_episodes: 100

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 2.0e-3
    gamma: 1.0
    hidden_sizes: [128, 64]
    rollout_steps: 32
    minibatch_size: 512
    epochs: 2
    objective: {value_coef: 0.5, entropy_coef: 0.01}
    advantages: {gae_lambda: 0.7}
    normalize: {observations: false} # the network reads the counts as they are
    optimizer: {final_lr_factor: 0.0}
    network: {class_path: lit_rl.tasks.afterstates.Backgammon, activation: relu}

data:
  env: lit_rl.tasks:OpenSpielAgents
  env_kwargs: {game: backgammon}
  num_envs: 128
  agents: {eval_against: random}

trainer:
  devices: 1

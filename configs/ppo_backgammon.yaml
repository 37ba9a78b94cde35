# ppo_cards.yaml, tuned for longer games with many moves to tell apart. See docs/tasks/cards.md.
seed_everything: 1
total_steps: 2000000
eval_every: 400000
eval_episodes: 300

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 1.0e-3
    gamma: 1.0
    hidden_sizes: [256, 256]
    rollout_steps: 64
    minibatch_size: 512
    epochs: 2
    objective: {value_coef: 0.5, entropy_coef: 0.01}
    advantages: {gae_lambda: 0.5} # later rolls of the dice are mostly noise
    normalize: {observations: false}
    optimizer: {final_lr_factor: 0.0}
    network: {activation: relu, shared: true, candidate_width: 128}

data:
  env: lit_rl.tasks:OpenSpiel-v0
  env_kwargs: {game: backgammon}
  num_envs: 128

trainer:
  devices: 1
  precision: auto # bf16 where the hardware has it

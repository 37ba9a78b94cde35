# PPO over lists of legal actions, on an OpenSpiel game. See docs/tasks/cards.md.
seed_everything: 1
total_steps: 1000000
eval_every: 200000
eval_episodes: 300

model:
  class_path: lit_rl.PPO
  init_args:
    # Usual for such games: 768 wide, minibatch 768, 10 epochs and lr 3e-4. Games are cheap to play
    # here, so the time is better spent on more of them.
    lr: 1.0e-3
    gamma: 1.0
    hidden_sizes: [256, 256]
    rollout_steps: 64
    minibatch_size: 512
    epochs: 2
    objective: {value_coef: 0.5, entropy_coef: 0.01}
    advantages: {gae_lambda: 0.9}
    normalize: {observations: false}
    optimizer: {final_lr_factor: 0.0}
    network: {activation: relu, shared: true}

data:
  env: lit_rl.tasks:OpenSpiel-v0
  env_kwargs: {game: dou_dizhu}
  num_envs: 128
  clip_rewards: true # learn to win: stakes double with each bomb, and a few games would dominate

trainer:
  devices: 1
  precision: auto # bf16 where the hardware has it

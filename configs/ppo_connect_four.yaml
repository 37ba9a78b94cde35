# PettingZoo's connect four, by self-play alone. See docs/many-agents.md.
seed_everything: 1
total_steps: 1000000
eval_every: 200000
eval_episodes: 200

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 2.0e-3
    gamma: 0.95 # so that it prefers an early win, and a late loss
    rollout_steps: 32
    minibatch_size: 256
    epochs: 2
    objective: {value_coef: 0.5, entropy_coef: 0.05}
    advantages: {gae_lambda: 0.6}
    normalize: {observations: false}
    optimizer: {final_lr_factor: 0.0}
    network: {class_path: lit_rl.tasks.connect_four.Columns, layouts: {observation: vector}}

data:
  env: pettingzoo.classic.connect_four.connect_four:raw_env # its id adds checks that masks make needless
  num_envs: 128
  agents: {eval_against: random}

trainer:
  devices: 1
  callbacks:
    - class_path: lit_rl.SelfPlay
      init_args: {every: 100000, pool_size: 5}

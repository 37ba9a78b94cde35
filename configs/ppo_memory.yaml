# Recurrent PPO, for an env that hides part of its state. See docs/environments.md.
seed_everything: 1
total_steps: 200000
eval_every: 50000
eval_episodes: 10

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 3.0e-3
    gamma: 0.98
    hidden_sizes: [32]
    rollout_steps: 32
    minibatch_size: 512
    epochs: 6
    objective: {value_coef: 0.5, entropy_coef: 0.003}
    advantages: {gae_lambda: 0.9}
    optimizer: {final_lr_factor: 0.0}
    network: {memory: gru, memory_size: 64, sequence_length: 8}

data:
  env: lit_rl.tasks:BlindCartPole-v0
  num_envs: 64

trainer:
  devices: 1

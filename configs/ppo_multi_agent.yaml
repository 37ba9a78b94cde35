# A first config for a PettingZoo env: set --data.env, and go. See docs/many-agents.md.
seed_everything: 1
total_steps: 1000000
eval_every: 100000
eval_episodes: 32

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 1.0e-3
    gamma: 0.95
    hidden_sizes: [128, 128]
    rollout_steps: 50
    minibatch_size: 512
    epochs: 8
    objective: {value_coef: 0.5, entropy_coef: 0.01}
    advantages: {gae_lambda: 0.8}
    optimizer: {final_lr_factor: 0.0}
    network: {activation: relu}

data:
  env: mpe2:mpe/simple_spread-v4
  num_envs: 32
  agents: {ids: true}

trainer:
  devices: 1

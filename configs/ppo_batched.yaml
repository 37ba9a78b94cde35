# PPO for a simulator that steps thousands of envs as one tensor. See docs/batched.md.
seed_everything: 1
total_steps: 5000000
eval_every: 1000000
eval_episodes: 16
checkpoint_every: 0 # by time alone, since one batch has nearly 100,000 steps

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 3.0e-3
    gamma: 0.98
    hidden_sizes: [64, 64]
    rollout_steps: 24
    minibatch_size: 6144
    epochs: 5
    objective: {clip: 0.2, value_coef: 1.0, entropy_coef: 0.0}
    advantages: {gae_lambda: 0.95, recompute: false, normalize: true}
    normalize: {observations: true, value_targets: true}
    optimizer: {max_grad_norm: 1.0, final_lr_factor: 0.0}
    network: {activation: elu, critic_only: [critic]}

data:
  env: lit_rl.tasks:Hover-v0
  num_envs: 4096

trainer:
  devices: 1

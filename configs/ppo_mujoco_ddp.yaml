# PPO for several ranks, each with its own envs. See docs/distributed.md.
seed_everything: 1
total_steps: 3000000
eval_every: 250000
eval_episodes: 10

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 3.0e-4
    gamma: 0.995 # at the usual 0.99, Hopper gives up its balance for speed
    hidden_sizes: [256, 256]
    rollout_steps: 256 # the usual 2,048 would leave only 92 batches in this budget
    minibatch_size: 512 # on each rank; large, because every step costs an all-reduce
    epochs: 10
    target_kl: 0.02
    objective: {clip: 0.2, value_clip: 0.2, value_coef: 0.5, entropy_coef: 0.0}
    advantages: {gae_lambda: 0.95, recompute: false, normalize: true}
    normalize: {observations: true, rewards: true, value_targets: false}
    optimizer: {max_grad_norm: 0.5, warmup_steps: 50000, final_lr_factor: 0.0}
    network: {activation: tanh, log_std_init: -0.5}

data:
  env: Hopper-v5
  num_envs: 8 # on each rank

trainer:
  accelerator: cpu
  devices: 2 # torchrun's own counts replace this
  strategy: ddp

# TD7 for Gymnasium's MuJoCo tasks, or any env with bounded Box actions. See docs/off-policy.md.
# These are the settings of Fujimoto et al. (2023), except where a comment says otherwise.
seed_everything: 1
total_steps: 300000
eval_every: 20000
eval_episodes: 10

model:
  class_path: lit_rl.TD7
  init_args:
    lr: 3.0e-4
    gamma: 0.99
    hidden_sizes: [256, 256]
    buffer_size: 1000000
    batch_size: 256
    learning_starts: 25000
    updates_per_step: 1.0
    objective: {target_noise: 0.2, noise_clip: 0.5, actor_every: 2}
    exploration: {noise: 0.1}
    target: {every_updates: 250, tau: 1.0}
    # The paper's Huber loss in place of importance weights: rare outcomes count for less than their mean.
    replay: {beta_start: 0.0, beta_end: 0.0}
    normalize: {min_std: 0.1} # the paper scales neither observations nor rewards

data:
  env: HalfCheetah-v5
  num_envs: 1

trainer:
  devices: 1

# Masked PPO on an image, a vector and a set of entities. See docs/tasks/leafhop.md.
seed_everything: 1
total_steps: 1200000
eval_every: 200000
eval_episodes: 16
eval_process: true

model:
  class_path: lit_rl.PPO
  init_args:
    lr: 1.0e-3
    critic_lr: 1.0e-3 # the critic has an optimiser, and clipping, of its own
    gamma: 0.99 # usually 0.96, which hardly sees the screen catching up
    hidden_sizes: [128, 128]
    rollout_steps: 64
    minibatch_size: 256
    epochs: 3 # usually 4
    objective: {huber_delta: 1.0, value_coef: 0.5, entropy_coef: 0.005}
    advantages: {gae_lambda: 0.9} # usually 0.98; a fall follows soon after its cause
    normalize: {rewards: true, value_targets: false}
    optimizer: {eps: 1.0e-5, final_lr_factor: 0.0}
    network:
      activation: relu
      encoders:
        image: {class_path: cnn, init_args: {convolutions: [[8, 4, 4, 0], [16, 3, 2, 0]], width: 32}}
        entities: {class_path: set, init_args: {sizes: [32]}}

data:
  env: lit_rl.tasks:LeafHop-v0
  num_envs: 64
  backend: workers
  num_workers: 2

trainer:
  devices: 1

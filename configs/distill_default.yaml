# Distillation: set --data.env and --model.teacher. See docs/distillation.md.
seed_everything: 1
total_steps: 800000
eval_every: 100000
eval_episodes: 10

model:
  class_path: lit_rl.Distill
  init_args:
    lr: 3.0e-3
    hidden_sizes: [128]
    rollout_steps: 64
    minibatch_size: 256
    epochs: 4
    optimizer: {final_lr_factor: 0.0}
    # A student that sees less than its teacher must work the rest out from what it has seen.
    network: {activation: elu, memory: gru, memory_size: 64, sequence_length: 16}

data:
  num_envs: 32

trainer:
  devices: 1

site_name: lit_rl
site_description: A reinforcement-learning trainer on PyTorch Lightning and TorchRL
strict: true
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another host
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - Tutorial: tutorial.md
      - An env and a budget: auto.md
      - From Stable-Baselines3: from-sb3.md
  - Guides:
      - Your environment: environments.md
      - Your network: networks.md
      - Your loss or algorithm: algorithms.md
      - Off-policy learning and Atari: off-policy.md
      - Many agents: many-agents.md
      - Demonstrations and goals: demonstrations.md
      - From a rule and a log to a decision: decisions.md
      - Logs: logs.md
      - Constraints: constraints.md
      - Comparing players: compare.md
      - Curricula: curricula.md
      - Tuning: tuning.md
      - When learning fails: troubleshooting.md
      - Clusters: distributed.md
      - Batched simulators: batched.md
      - GPUs: gpu.md
      - Distillation: distillation.md
      - Mirror symmetry: symmetry.md
      - Deployment: deployment.md
      - Sweeps, reports and notebooks: results.md
      - Lightning: lightning.md
  - Examples:
      - A graph: tasks/coverworld.md
      - Card and board games: tasks/cards.md
      - A real-time game: tasks/leafhop.md
  - Reference:
      - Commands and config keys: configuration.md
      - Spaces and what is supported: spaces.md
      - Runs and checkpoints: runs.md
      - Metrics: metrics.md
      - Python API: public.md
      - Architecture: architecture.md
      - Compilation: compilation.md
      - Benchmarks: benchmarks.md

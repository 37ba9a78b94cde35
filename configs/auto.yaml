# Give an env and a budget, and the rest is chosen after a short probe. See docs/auto.md.
model: auto

trainer:
  devices: 1

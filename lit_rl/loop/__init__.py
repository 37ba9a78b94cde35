"""Lightning's training loop, as reinforcement learning uses it."""

"""The replay buffer of the off-policy algorithms."""

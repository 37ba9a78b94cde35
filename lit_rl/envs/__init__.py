"""Building and stepping a batch of environments. Nothing here imports torch."""

"""Building and stepping a batch of environments. Only the TorchRL back end imports torch."""

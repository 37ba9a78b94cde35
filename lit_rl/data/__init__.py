"""Collectors, and the data module that serves their batches."""

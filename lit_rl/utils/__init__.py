"""Processes, random generators, errors and statistics. Nothing here knows about RL."""

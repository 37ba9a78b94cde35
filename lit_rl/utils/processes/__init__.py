"""Ranks, helper processes, signals and cores."""

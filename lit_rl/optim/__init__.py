"""Gradient steps on a loss: eager or compiled, on one rank or several."""

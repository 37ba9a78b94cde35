"""Sweeps and reports, which know runs only by their folders."""

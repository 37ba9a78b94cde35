"""Parsing and dispatch."""

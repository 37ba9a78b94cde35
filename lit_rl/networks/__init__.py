"""Encoders, action heads and the networks made of them."""

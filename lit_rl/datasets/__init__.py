"""Episodes that were played before: reading and checking them."""

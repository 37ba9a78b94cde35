"""What runs around an algorithm under any Lightning Trainer."""

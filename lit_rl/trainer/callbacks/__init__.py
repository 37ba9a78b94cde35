"""What happens around the updates, one concern a file."""

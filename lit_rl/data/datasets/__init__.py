"""Reading and checking offline datasets of episodes."""

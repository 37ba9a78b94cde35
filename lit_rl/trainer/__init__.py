"""The Trainer, and how it sets Lightning up."""

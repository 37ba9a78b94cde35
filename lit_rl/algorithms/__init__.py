"""One LightningModule for each algorithm, and the update step that they share."""

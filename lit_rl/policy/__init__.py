"""The trained artefact: load it, act with it, score it."""

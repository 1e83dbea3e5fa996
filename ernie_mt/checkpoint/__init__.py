"""Model, checkpoint and run directories."""

"""The schema of every flag, the presets, and the model config."""

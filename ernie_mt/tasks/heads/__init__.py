"""The `Head` interface and the built-in heads. Their graph code gets Paddle from a context."""

"""Tokenizers, and the boundaries of sentences and words."""

"""Resolves the flags into frozen configs and data splits, without building a graph."""

"""Errors, files, logging, plugins and processes."""

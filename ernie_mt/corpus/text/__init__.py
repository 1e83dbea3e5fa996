"""Readers of documents from text files."""

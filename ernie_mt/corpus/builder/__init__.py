"""Tokenizes text, labelled rows and ERNIE's records into a stored corpus."""

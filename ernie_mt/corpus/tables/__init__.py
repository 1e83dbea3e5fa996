"""Readers of rows and columns: TSV, CSV, JSON Lines, Parquet and CoNLL."""

"""The stored corpus: its arrays, checksums and held-out split."""

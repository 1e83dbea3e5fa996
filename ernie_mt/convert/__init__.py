"""Import and export of Transformers, PaddleNLP and legacy ERNIE models."""

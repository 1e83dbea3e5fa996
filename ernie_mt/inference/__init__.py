"""Inference with a trained model."""

import ernie_mt.backend  # noqa: F401  It must be the first to import Paddle.

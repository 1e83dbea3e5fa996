"""Optimizers, loss scaling and learning-rate schedules."""

import ernie_mt.backend  # noqa: F401

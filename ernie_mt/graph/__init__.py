"""Builds static programs from the layers: the model, its gradients and its label weights."""

import ernie_mt.backend  # noqa: F401
from ernie_mt.graph.model import Model, create_model

__all__ = ["Model", "create_model"]

"""Policies, tasks and training."""

from difflab.controllers.mlp import MLP

__all__ = ["MLP"]

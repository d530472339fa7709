"""Ripples on a pool."""

from difflab.simulators.water.pool import Water

__all__ = ["Water"]

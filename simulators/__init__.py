"""The built-in physics."""

from difflab.simulators.water import Water

__all__ = ["Water"]

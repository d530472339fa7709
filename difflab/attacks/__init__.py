"""Adversarial water: ripples over a photo that make a network see something else."""

from difflab.attacks.search import AttackResult
from difflab.attacks.water import water_attack

__all__ = ["AttackResult", "water_attack"]

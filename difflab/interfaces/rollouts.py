"""What a rollout would cost, for a caller that chooses how to cut its steps."""

from difflab.simulation.policies.predicates import trace_predicate
from difflab.simulation.rollout import bytes_per_step

__all__ = ["bytes_per_step", "trace_predicate"]

"""For a caller that runs episodes: what a rollout would cost, and one that restarts its environments itself."""

from difflab.simulation.policies.predicates import TracedPredicate, trace_predicate
from difflab.simulation.restarting import Progress, Restarts, rollout_with_restarts
from difflab.simulation.rollout import bytes_per_step

__all__ = ["Progress", "Restarts", "TracedPredicate", "bytes_per_step", "rollout_with_restarts", "trace_predicate"]

"""What a built-in policy and `rollout` tell each other."""

from difflab.program.control import Plant, Sensors, StagedPolicy
from difflab.simulation.action_ranges import (
    action_range_of,
    answer_in_range,
    checked_range,
    forget_output,
    in_own_range,
    note_output,
    offer_range,
)
from difflab.simulation.calls import Method, is_intercepted
from difflab.simulation.neutral_action import neutral_action_of

__all__ = [
    "Method",
    "Plant",
    "Sensors",
    "StagedPolicy",
    "action_range_of",
    "answer_in_range",
    "checked_range",
    "forget_output",
    "in_own_range",
    "is_intercepted",
    "neutral_action_of",
    "note_output",
    "offer_range",
]

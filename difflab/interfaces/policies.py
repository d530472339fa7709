"""What a built-in policy tells `rollout` about itself."""

from difflab.program.control import Plant, Sensors, StagedPolicy
from difflab.simulation.calls import Method, is_intercepted

__all__ = ["Method", "Plant", "Sensors", "StagedPolicy", "is_intercepted"]

"""What a renderer shares with a simulator: physical parameters, the check for NaN, and being one op when compiled."""

from difflab.runtime.divergence import within
from difflab.simulation.physical import PhysicalModule, Resolved
from difflab.simulation.remembering import holding, noting_reads
from difflab.torch_ops.compiling import INEXACT, opaquely

__all__ = ["INEXACT", "PhysicalModule", "Resolved", "holding", "noting_reads", "opaquely", "within"]

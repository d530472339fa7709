"""Kernels outside a simulator: launched without a gradient, or as one node of torch's graph."""

from difflab.runtime.arrays import PRECISIONS
from difflab.runtime.devices import usable_device
from difflab.runtime.kernels.kernel import Kernel
from difflab.torch_ops.bridge import run
from difflab.torch_ops.by_duals import gradient_tangents_of
from difflab.torch_ops.library import handle
from difflab.torch_ops.primitive import Call, Primitive
from difflab.torch_ops.transforms import Direction

__all__ = [
    "PRECISIONS",
    "Call",
    "Direction",
    "Kernel",
    "Primitive",
    "gradient_tangents_of",
    "handle",
    "run",
    "usable_device",
]

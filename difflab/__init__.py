"""Differentiable simulation and rendering: Taichi kernels as PyTorch modules.

The public interface is each `__all__`: here, and in `simulators`, `controllers`, `vision`, `attacks`, `language` and
`examples`. Every other module is private, and may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from difflab.errors import GradientError, SimulationError
from difflab.migration import forward_released_modules

forward_released_modules()

if TYPE_CHECKING:
    from difflab.drawing.film import film
    from difflab.drawing.paraview import export
    from difflab.engine.autograd.op import op
    from difflab.engine.autograd.tape import Tape
    from difflab.engine.backend.safe_math import clamp, maximum, minimum, norm
    from difflab.engine.blocks.neighbours import Neighbours
    from difflab.engine.blocks.repeat import Repeat
    from difflab.engine.blocks.solve import Solve
    from difflab.engine.checking.gradcheck import gradcheck
    from difflab.engine.linearisation import linearise
    from difflab.engine.model.ages import age, restart
    from difflab.engine.model.allowed import Allowed
    from difflab.engine.model.capacity import capacity
    from difflab.engine.model.clock import Clock
    from difflab.engine.model.hooks import hook
    from difflab.engine.model.operation import Operation
    from difflab.engine.model.program import integers, transient
    from difflab.engine.model.quantities import constant
    from difflab.engine.model.stages import Frame, array_stage, bookkeeping, stage
    from difflab.engine.model.state import State
    from difflab.engine.model.step import Step
    from difflab.engine.model.trajectory import Trajectory
    from difflab.engine.rollout import rollout
    from difflab.engine.simulator import Simulator
else:
    # Loaded on first use, so that the command line answers without importing torch.
    _HOMES = {
        "drawing.film": ["film"],
        "drawing.paraview": ["export"],
        "engine.checking.gradcheck": ["gradcheck"],
        "engine.autograd.op": ["op"],
        "engine.linearisation": ["linearise"],
        "engine.rollout": ["rollout"],
        "engine.backend.safe_math": ["clamp", "maximum", "minimum", "norm"],
        "engine.simulator": ["Simulator"],
        "engine.model.stages": ["Frame", "array_stage", "bookkeeping", "stage"],
        "engine.blocks.neighbours": ["Neighbours"],
        "engine.blocks.repeat": ["Repeat"],
        "engine.blocks.solve": ["Solve"],
        "engine.model.ages": ["age", "restart"],
        "engine.model.allowed": ["Allowed"],
        "engine.model.capacity": ["capacity"],
        "engine.model.clock": ["Clock"],
        "engine.model.hooks": ["hook"],
        "engine.model.operation": ["Operation"],
        "engine.model.program": ["integers", "transient"],
        "engine.model.quantities": ["constant"],
        "engine.model.step": ["Step"],
        "engine.model.state": ["State"],
        "engine.autograd.tape": ["Tape"],
        "engine.model.trajectory": ["Trajectory"],
    }

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                globals()[name] = getattr(import_module(f"difflab.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'difflab' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Allowed",
    "Clock",
    "Frame",
    "GradientError",
    "Neighbours",
    "Operation",
    "Repeat",
    "SimulationError",
    "Simulator",
    "Solve",
    "State",
    "Step",
    "Tape",
    "Trajectory",
    "age",
    "array_stage",
    "bookkeeping",
    "capacity",
    "clamp",
    "constant",
    "export",
    "film",
    "gradcheck",
    "hook",
    "integers",
    "linearise",
    "maximum",
    "minimum",
    "norm",
    "op",
    "restart",
    "rollout",
    "stage",
    "transient",
]

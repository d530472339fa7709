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
    from difflab.compiler.frontend.internals import detach, second_order_term
    from difflab.compiler.library.safe_math import clamp, maximum, minimum, norm
    from difflab.drawing.film import film
    from difflab.drawing.paraview import export
    from difflab.estimation.fit import least_squares
    from difflab.program.blocks.neighbours import Neighbours
    from difflab.program.blocks.repeat import Repeat
    from difflab.program.blocks.solve import Solve
    from difflab.program.capacity import capacity
    from difflab.program.operation import Operation
    from difflab.program.program import doubles, integers, transient
    from difflab.program.stages import Frame, array_stage, bookkeeping, stage
    from difflab.program.state import State
    from difflab.program.step import Step
    from difflab.quantities import constant
    from difflab.simulation.ages import age, restart
    from difflab.simulation.allowed import Allowed
    from difflab.simulation.checking.gradcheck import gradcheck
    from difflab.simulation.clock import Clock
    from difflab.simulation.hooks import hook
    from difflab.simulation.linearisation import linearise
    from difflab.simulation.meter import Meter
    from difflab.simulation.remembering import parameters_of
    from difflab.simulation.rollout import rollout
    from difflab.simulation.simulator import Simulator
    from difflab.simulation.trajectory import Trajectory
    from difflab.torch_ops.op import op
    from difflab.torch_ops.tape import Tape
else:
    # Loaded on first use, so that the command line answers without importing torch.
    _HOMES = {
        "compiler.frontend.internals": ["detach", "second_order_term"],
        "drawing.film": ["film"],
        "drawing.paraview": ["export"],
        "estimation.fit": ["least_squares"],
        "simulation.checking.gradcheck": ["gradcheck"],
        "torch_ops.op": ["op"],
        "simulation.linearisation": ["linearise"],
        "simulation.meter": ["Meter"],
        "simulation.remembering": ["parameters_of"],
        "simulation.rollout": ["rollout"],
        "compiler.library.safe_math": ["clamp", "maximum", "minimum", "norm"],
        "simulation.simulator": ["Simulator"],
        "program.stages": ["Frame", "array_stage", "bookkeeping", "stage"],
        "program.blocks.neighbours": ["Neighbours"],
        "program.blocks.repeat": ["Repeat"],
        "program.blocks.solve": ["Solve"],
        "simulation.ages": ["age", "restart"],
        "simulation.allowed": ["Allowed"],
        "program.capacity": ["capacity"],
        "simulation.clock": ["Clock"],
        "simulation.hooks": ["hook"],
        "program.operation": ["Operation"],
        "program.program": ["doubles", "integers", "transient"],
        "quantities": ["constant"],
        "program.step": ["Step"],
        "program.state": ["State"],
        "torch_ops.tape": ["Tape"],
        "simulation.trajectory": ["Trajectory"],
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
    "Meter",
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
    "detach",
    "doubles",
    "export",
    "film",
    "gradcheck",
    "hook",
    "integers",
    "least_squares",
    "linearise",
    "maximum",
    "minimum",
    "norm",
    "op",
    "parameters_of",
    "restart",
    "rollout",
    "second_order_term",
    "stage",
    "transient",
]

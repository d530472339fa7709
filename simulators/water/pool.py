"""`Water`: the arguments, checks and observation around the wave equation."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.engine.backend.runtime import DeviceLike
from difflab.engine.dynamics import ExecutorName
from difflab.engine.execution.executors import Executor
from difflab.engine.model.clock import Clock
from difflab.engine.model.control import Control
from difflab.engine.model.physical import require
from difflab.engine.model.quantities import Quantity, constant, floats
from difflab.simulators import grids
from difflab.simulators.water import physics
from difflab.simulators.water.stencil import StencilExecutor

Boundary = Literal["reflect", "fixed", "periodic"]

_COURANT_LIMIT = math.sqrt(0.5)


class Water(dl.Simulator):
    """A pool whose surface obeys the damped wave equation. Lengths are in cells, and times in steps.

    State: `height` and its rate `velocity`, both (batch, rows, columns).
    Action: for each paddle, the height toward which it pulls the surface under its centre.
    Observation: the sines, then the cosines, of the clock's harmonics; then the height at each gauge.

    Args:
        size: n, or (rows, columns).
        courant: The wave speed, in cells a step. At most 0.707 times `substeps`.
        damping: The rate at which velocity decays, per step.
        boundary: "reflect" (a wall), "fixed" (height 0 just outside the grid) or "periodic".
        paddles: A count, spread evenly over the pool, or each one's (row, column).
        paddle_radius: The standard deviation of a paddle's Gaussian footprint.
        gauges: A count, spread evenly, or each one's (row, column) cell.
        clock_period: The steps in which the clock's first harmonic repeats.
        clock_harmonics: How many multiples of that frequency the observation holds.
    """

    gauges: Tensor

    def __init__(
        self,
        size: int | Sequence[int] = 256,
        *,
        courant: Quantity = 0.5,
        damping: Quantity = 0.0,
        boundary: Boundary = "reflect",
        paddles: Quantity = 0,
        paddle_radius: Quantity = 2.5,
        gauges: Quantity = 16,
        clock_period: int = 256,
        clock_harmonics: int = 16,
        substeps: int = 1,
        dtype: torch.dtype | None = None,
        device: DeviceLike = None,
    ) -> None:
        shape = arguments.sides(size, grids.MAX_CELLS)
        arguments.one_of("boundary", boundary, get_args(Boundary))
        paddles = grids.places("paddles", paddles, shape)
        has_paddles = len(paddles) > 0
        arguments.count("The number of paddles times the pool's longer side", len(paddles) * max(shape), least=0)
        flat = torch.zeros(()).expand(shape)
        parameters = {"courant": courant, "damping": damping, "paddles": paddles, "paddle_radius": paddle_radius}
        super().__init__(
            state={"height": flat, "velocity": flat},
            scratch=dict.fromkeys(["midway", "lift"] if has_paddles else ["midway"], shape),
            parameters={name: floats(value) for name, value in parameters.items()},
            options={"boundary": boundary, "has_paddles": has_paddles},
            stages=[*[physics.press] * has_paddles, physics.kick_and_drift.over(*shape), physics.kick.over(*shape)],
            action_size=len(paddles),
            substeps=substeps,
            dtype=dtype,
            device=device,
        )
        self._shape, self._boundary = shape, boundary
        self._clock = Clock(clock_period, clock_harmonics)
        cells = constant("gauges", grids.places("gauges", gauges, shape)).round()
        if not ((cells >= 0) & (cells < torch.tensor(shape, device="cpu"))).all():
            raise ValueError(f"gauges must lie in the pool: each (row, column) at least 0 and below {shape}.")
        self.register_constant("gauges", cells.int())
        self.parameter_values()

    @property
    def size(self) -> tuple[int, int]:
        return self._shape

    @property
    def boundary(self) -> Boundary:
        return self._boundary

    def observe(self, state: dl.State) -> Tensor:
        return torch.cat([self._clock.read(state), state.height[:, self.gauges[:, 0], self.gauges[:, 1]]], dim=1)

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        require(values, "courant", (), 0)
        require(values, "damping", (), 0)
        if self.action_size:
            require(values, "paddles", (self.action_size, 2), -math.inf)
            require(values, "paddle_radius", (), 1e-3)
        if (values["courant"] > _COURANT_LIMIT * self.substeps).any():
            fastest = float(values["courant"].max())
            raise ValueError(
                f"A Courant number of {fastest:g} is unstable: the limit is 0.707 for each substep. "
                f"Lower courant, or use substeps={math.ceil(fastest / _COURANT_LIMIT)}."
            )

    def _executor(
        self, name: ExecutorName, state: dl.State, parameters: Mapping[str, Tensor], control: Control | None
    ) -> Executor:
        if name == "stepped" or control is not None or self.device.type != "cpu" or not self._fits_stencil(state):
            return super()._executor(name, state, parameters, control)
        return StencilExecutor(state, parameters, self.boundary, self.substeps, self.limit)

    def _fits_stencil(self, state: dl.State) -> bool:
        """It pads each row to whole vectors, and has three weights a substep. The stages check their own sizes."""
        batch, rows, columns = state.height.shape
        return 2 * max(batch, 1) * max((rows + 2) * (columns + 33), 3 * self.substeps) <= arguments.MOST

"""`Water`: the arguments, checks and observation around the wave equation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.language import Device, Quantity
from difflab.simulators import grids
from difflab.simulators.water import physics
from difflab.simulators.water.stencil import Stencil

Boundary = Literal["reflect", "fixed", "periodic"]

_COURANT_LIMIT = math.sqrt(0.5)


class Water(dl.Simulator):
    """A pool whose surface obeys the damped wave equation. Lengths are in cells, and times in steps.

    State: `height` and its rate `velocity`, both (batch, rows, columns).
    Action: for each paddle, the height toward which it pulls the surface under its centre. It has no bounds.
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
    paddles: Tensor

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
        device: Device = None,
    ) -> None:
        shape = arguments.sides(size, grids.MAX_CELLS)
        arguments.one_of("boundary", boundary, get_args(Boundary))
        paddles = grids.places("paddles", paddles, shape)
        arguments.count("The number of paddles times the pool's longer side", len(paddles) * max(shape), least=0)
        flat = torch.zeros(()).expand(shape)
        parameters = {"courant": courant, "damping": damping, "paddles": paddles, "paddle_radius": paddle_radius}
        super().__init__(
            state={"height": flat, "velocity": flat},
            parameters={name: arguments.floats(value) for name, value in parameters.items()},
            stages=(),
            substeps=substeps,
            dtype=dtype,
            device=device,
        )
        self._shape, self._boundary = shape, boundary
        self._clock = dl.Clock(clock_period, clock_harmonics)
        cells = dl.constant("gauges", grids.places("gauges", gauges, shape)).round()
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

    @dl.hook
    def observe(self, state: dl.State) -> Tensor:
        return torch.cat([self._clock.read(state), state.height[:, self.gauges[:, 0], self.gauges[:, 1]]], dim=1)

    @dl.hook
    def action_range(self) -> tuple[float, float]:
        return -math.inf, math.inf

    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        shape, paddles = self._shape, len(self.paddles)
        is_extended = type(self).build is not Water.build  # by stages that the stencil would leave out
        return dl.Step(
            [
                *([physics.press.over(paddles, *shape)] if paddles else []),
                physics.kick_and_drift.over(*shape),
                physics.kick.over(*shape),
            ],
            scratch=dict.fromkeys(["midway", "lift"] if paddles else ["midway"], shape),
            options={"boundary": self._boundary, "has_paddles": paddles > 0},
            action_size=paddles,
            observation=dl.Step(
                [self._clock.stage(), physics.read_gauge.over(len(self.gauges)).bind(offset=self._clock.size)],
                scratch={"observation": self._clock.size + len(self.gauges)},
            ),
            operation=None if paddles or is_extended else Stencil(self._boundary, self.substeps),
        )

    @dl.hook
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        of_paddles = {"paddles": dl.Allowed((len(self.paddles), 2)), "paddle_radius": dl.Allowed(least=1e-3)}
        return dict.fromkeys(("courant", "damping"), dl.Allowed(least=0)) | (of_paddles if len(self.paddles) else {})

    @dl.hook(cache=True)
    def derive(self, values: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        derived = {name: values[name] for name in ("courant", "damping")} | {"gauges": self.gauges[None]}
        if len(self.paddles):
            factors = physics.footprints(values["paddles"], values["paddle_radius"], self._shape, self._boundary)
            derived["down"], derived["across"] = factors
        return derived

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        super().check_parameters(values)
        if (values["courant"] > _COURANT_LIMIT * self.substeps).any():
            fastest = float(values["courant"].max())
            raise ValueError(
                f"A Courant number of {fastest:g} is unstable: the limit is 0.707 for each substep. "
                f"Lower courant, or use substeps={math.ceil(fastest / _COURANT_LIMIT)}."
            )

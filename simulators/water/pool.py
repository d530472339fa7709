"""`Water`: the arguments and checks around the wave equation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.language import Device, Quantity
from difflab.simulators.water import physics
from difflab.simulators.water.basin import Basin
from difflab.simulators.water.stencil import Stencil

Boundary = Literal["reflect", "fixed", "periodic"]

_COURANT_LIMIT = math.sqrt(0.5)


class Water(Basin):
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
        arguments.one_of("boundary", boundary, get_args(Boundary))
        physical, clock = {"courant": courant, "damping": damping}, dl.Clock(clock_period, clock_harmonics)
        super().__init__(
            size, physical, boundary, paddles, paddle_radius, gauges, clock, dtype, device, substeps=substeps
        )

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
            observation=self._observation(),
            operation=None if paddles or is_extended else Stencil(self._boundary, self.substeps),
        )

    @dl.hook
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        return {**super().declare(shapes), **dict.fromkeys(("courant", "damping"), dl.Allowed(least=0))}

    @dl.hook(cache=True)
    def derive(self, values: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        derived = {name: values[name] for name in ("courant", "damping")} | {"gauges": self.gauges[None]}
        if len(self.paddles):
            derived["down"], derived["across"] = self._footprints(values)
        return derived

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        super().check_parameters(values)
        if (values["courant"] > _COURANT_LIMIT * self.substeps).any():
            fastest = float(values["courant"].max())
            raise ValueError(
                f"A Courant number of {fastest:g} is unstable: the limit is 0.707 for each substep. "
                f"Lower courant, or use substeps={math.ceil(fastest / _COURANT_LIMIT)}."
            )

"""`Tank`: the arguments and checks around the waves of real water."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.language import Device, Quantity
from difflab.simulators.water import dispersion, modes
from difflab.simulators.water.basin import Basin

Boundary = Literal["reflect", "periodic"]


class Tank(Basin):
    """Small waves on real water, in metres and seconds. A step of any length is exact. The defaults are water at 20 °C.

    State: `height` and its rate `velocity`, both (batch, rows, columns).
    Action: for each paddle, the height toward which it pulls the surface under its centre. Its range is the paddle's
        radius either way, past which waves are not small.
    Observation: the sines, then the cosines, of the clock's harmonics; then the height at each gauge.

    Args:
        size: n, or (rows, columns).
        cell: The side of a cell.
        depth: Of still water.
        gravity: Its size, in m/s².
        tension: Of the surface, in N/m.
        density: In kg/m³.
        viscosity: The kinematic one, in m²/s.
        boundary: "reflect", for walls along the outer cells' edges, or "periodic".
        paddles: A count, spread evenly over the tank, or each one's (row, column), in cells.
        paddle_radius: The standard deviation of a paddle's Gaussian footprint, in cells.
        gauges: A count, spread evenly, or each one's (row, column) cell.
        clock_period: The steps in which the clock's first harmonic repeats.
        clock_harmonics: How many multiples of that frequency the observation holds.
    """

    cell: Tensor
    depth: Tensor
    paddle_radius: Tensor

    def __init__(
        self,
        size: int | Sequence[int] = 256,
        *,
        cell: Quantity = 0.001,
        depth: Quantity = 0.06,
        dt: float = 0.01,
        gravity: Quantity = 9.81,
        tension: Quantity = 0.0728,
        density: Quantity = 998.2,
        viscosity: Quantity = 1.004e-6,
        boundary: Boundary = "reflect",
        paddles: Quantity = 0,
        paddle_radius: Quantity = 2.5,
        gauges: Quantity = 16,
        clock_period: int = 256,
        clock_harmonics: int = 16,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        arguments.one_of("boundary", boundary, get_args(Boundary))
        physical = {"cell": cell, "depth": depth, "gravity": gravity}
        physical |= {"tension": tension, "density": density, "viscosity": viscosity}
        clock = dl.Clock(clock_period, clock_harmonics)
        super().__init__(size, physical, boundary, paddles, paddle_radius, gauges, clock, dtype, device, dt=dt)
        places, sides = self.paddles.detach().cpu(), torch.tensor(self.size, device="cpu")
        if not ((places >= -1) & (places <= sides)).all():
            raise ValueError(f"paddles must lie in the tank: each (row, column) is in cells, from 0 to {self.size}.")

    def frequency(self, wavenumber: Quantity) -> Tensor:
        """The radians a second of waves with so many radians a metre, viscosity aside."""
        k = torch.as_tensor(wavenumber, dtype=self.dtype, device=self.device).abs()
        square = dispersion.squared_frequency(k, {name: getattr(self, name) for name in dispersion.PROPERTIES})
        return torch.where(square == 0, 0, torch.where(square == 0, 1, square).sqrt())  # whose slope at 0 is infinite

    @dl.hook
    def action_range(self) -> tuple[float, float]:
        radius = float(self.paddle_radius.detach() * self.cell.detach())
        return -radius, radius

    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        is_extended = type(self).build is not Tank.build  # by stages that the operation would leave out
        return dl.Step(
            [dispersion.advance],
            options={"is_walled": self._boundary == "reflect"},
            action_size=len(self.paddles),
            observation=self._observation(),
            operation=None if is_extended else dispersion.InModes(),
        )

    @dl.hook
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        return {
            **super().declare(shapes),
            **dict.fromkeys(("cell", "depth", "density"), dl.Allowed(above=0)),
            **({"paddle_radius": dl.Allowed(least=0.25)} if len(self.paddles) else {}),  # or it falls between cells
            **dict.fromkeys(("gravity", "tension", "viscosity"), dl.Allowed(least=0)),
        }

    @dl.hook(cache=True)
    def derive(self, values: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        is_walled = self._boundary == "reflect"
        derived = {"propagator": dispersion.propagator(values, self._shape, is_walled, self.dt)}
        if len(self.paddles):
            derived["down"], derived["across"] = (modes.along_axis(own, is_walled) for own in self._footprints(values))
        return derived | {"gauges": self.gauges[None]}

"""What `Water` and `Tank` share: a grid of heights, with paddles, gauges and a clock."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.language import Device, Quantity
from difflab.simulators import grids
from difflab.simulators.water import physics


class Basin(dl.Simulator):
    """`physical` has the subclass's own parameters, and `keywords` go to `dl.Simulator`."""

    gauges: Tensor
    paddles: Tensor

    def __init__(
        self,
        size: int | Sequence[int],
        physical: Mapping[str, Quantity],
        boundary: str,
        paddles: Quantity,
        paddle_radius: Quantity,
        gauges: Quantity,
        clock: dl.Clock,
        dtype: torch.dtype | None,
        device: Device,
        **keywords: Any,
    ) -> None:
        shape = arguments.sides(size, grids.MAX_CELLS)
        paddles = grids.places("paddles", paddles, shape)
        arguments.count("The number of paddles times the pool's longer side", len(paddles) * max(shape), least=0)
        flat = torch.zeros(()).expand(shape)
        parameters = {**physical, "paddles": paddles, "paddle_radius": paddle_radius}
        super().__init__(
            state={"height": flat, "velocity": flat},
            parameters={name: arguments.floats(value) for name, value in parameters.items()},
            stages=(),
            dtype=dtype,
            device=device,
            **keywords,
        )
        self._shape, self._boundary, self._clock = shape, boundary, clock
        cells = dl.constant("gauges", grids.places("gauges", gauges, shape)).round()
        if not ((cells >= 0) & (cells < torch.tensor(shape, device="cpu"))).all():
            raise ValueError(f"gauges must lie in the pool: each (row, column) at least 0 and below {shape}.")
        self.register_constant("gauges", cells.int())
        self.parameter_values()

    @property
    def size(self) -> tuple[int, int]:
        return self._shape

    @property
    def boundary(self) -> str:
        return self._boundary

    @dl.hook
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        if not len(self.paddles):
            return {}
        return {"paddles": dl.Allowed((len(self.paddles), 2)), "paddle_radius": dl.Allowed(least=1e-3)}

    def _observation(self) -> dl.Step:
        stages = [self._clock.stage(), physics.read_gauge.over(len(self.gauges)).bind(offset=self._clock.size)]
        return dl.Step(stages, scratch={"observation": self._clock.size + len(self.gauges)})

    def _footprints(self, values: Mapping[str, Tensor]) -> list[Tensor]:
        return physics.footprints(values["paddles"], values["paddle_radius"], self._shape, self._boundary)

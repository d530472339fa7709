"""`Smoke`: the arguments and checks around an incompressible flow."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Literal, get_args

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.engine.backend.runtime import DeviceLike
from difflab.engine.model.physical import Quantity, require
from difflab.engine.model.stages import Stage, Sweep
from difflab.simulators import elements, grids
from difflab.simulators.smoke import physics, pressure

Boundary = Literal["periodic", "walled"]


class Smoke(dl.Simulator):
    """Smoke in an incompressible fluid. Lengths are in cells and times in steps, and row 0 is at the top.

    State: `velocity`, (batch, rows, columns, 2), whose component k lies on its cell's lower face along axis k;
        and `density`, (batch, rows, columns), at the centres.
    Action: for each fan, the acceleration at its centre along the rows' axis and then the columns'.
    Observation: both fields, flattened.

    Args:
        size: n, or (rows, columns).
        boundary: "periodic", or "walled": the fluid slips along the four sides, and none crosses them.
        pressure_iterations: The Jacobi sweeps of each pressure solve, or None to solve it exactly.
        buoyancy: The upward acceleration of a unit of density.
        source: The density added each step: one number, or (rows, columns).
        fans: A count, spread evenly, or each one's (row, column).
        fan_radius: The standard deviation of a fan's Gaussian footprint.
    """

    _per_element = ("source",)
    _response: Tensor

    def __init__(
        self,
        size: int | Sequence[int] = 110,
        *,
        boundary: Boundary = "periodic",
        pressure_iterations: int | None = None,
        buoyancy: Quantity = 0.0,
        source: Quantity = 0.0,
        fans: Quantity = 0,
        fan_radius: Quantity = 4.0,
        substeps: int = 1,
        dtype: torch.dtype | None = None,
        device: DeviceLike = None,
    ) -> None:
        shape = arguments.sides(size, grids.MAX_CELLS)
        arguments.one_of("boundary", boundary, get_args(Boundary))
        if pressure_iterations is not None:
            arguments.count("pressure_iterations", pressure_iterations, least=0)
        fans = grids.places("fans", fans, shape)
        parameters = {"buoyancy": buoyancy, "source": source, "fans": fans, "fan_radius": fan_radius}
        self._shape, self._is_walled, zero = shape, boundary == "walled", torch.zeros(())
        sweeps = pressure_iterations if 0 < (pressure_iterations or 0) <= pressure.MOST_SWEEPS else 0
        guesses = [*(f"guess_{number}" for number in range(sweeps or 0)), "pressure"]

        def everywhere(stage: Stage, **names: str | int) -> Sweep:
            return dataclasses.replace(stage.over(*shape)._bound(**names), margin=1)

        relaxing: list[Sweep | Stage] = [
            everywhere(pressure.relax, guess=old, better=new, is_last=int(new == "pressure"))
            for old, new in itertools.pairwise(guesses)
        ]
        super().__init__(
            state={"velocity": zero.expand(*shape, 2), "density": zero.expand(shape)},
            scratch={"moved": (*shape, 2), **dict.fromkeys(["divergence", *guesses], shape)},
            parameters={name: elements.floats(value) for name, value in parameters.items()},
            options={"is_walled": self._is_walled},
            stages=[
                everywhere(physics.advect),
                *([physics.blow.over(len(fans), *shape)] if len(fans) else []),
                everywhere(physics.diverge),
                *(relaxing or [pressure.solve]),
                everywhere(physics.project),
                everywhere(physics.carry),
            ],
            action_size=2 * len(fans),
            substeps=substeps,
            dtype=dtype,
            device=device,
        )
        transient = tuple(dataclasses.replace(field, is_transient=True) for field in self._program.scratch)
        self._program = dataclasses.replace(self._program, scratch=transient)
        self.register_constant("_response", pressure.response(shape, self._is_walled, pressure_iterations).numpy())
        self.parameter_values()

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        require(values, "buoyancy", (), -math.inf)
        require(values, "source", self._shape if values["source"].dim() > 1 else (), -math.inf)
        require(values, "fans", (self.action_size // 2, 2), -math.inf)
        elements.require_each(values, "fan_radius", (), 0, is_strict=True)

    def _stage_parameters(self, values: Mapping[str, Tensor], state: dl.State) -> Mapping[str, Tensor]:
        source = values["source"]
        return {
            "buoyancy": values["buoyancy"],
            "source": source if source.dim() > 1 else source[:, None, None].expand(-1, *self._shape),
            "response": self._response[None],
            "fan_rows": self._footprints(values, 0),
            "fan_columns": self._footprints(values, 1),
        }

    def _footprints(self, values: Mapping[str, Tensor], axis: int) -> Tensor:
        """(1 or batch, fans, cells, component): one axis's factor of each fan's Gaussian."""
        size = self._shape[axis]
        faces = torch.arange(size, dtype=self.dtype, device=self.device)[:, None].repeat(1, 2)
        faces[:, axis] -= 0.5
        offset = faces - values["fans"][:, :, axis, None, None]
        if not self._is_walled:
            offset = (offset + size / 2) % size - size / 2
        return torch.exp(-0.5 * (offset / values["fan_radius"][:, None, None, None]) ** 2)

"""`Smoke`: the arguments and checks around an incompressible flow."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.language import Device, Quantity
from difflab.simulators import grids
from difflab.simulators.smoke import physics, pressure
from difflab.simulators.smoke.early_passes import SETTLED
from difflab.simulators.smoke.transport import transport

Boundary = Literal["periodic", "walled"]


class Smoke(dl.Simulator):
    """Smoke in an incompressible fluid. Lengths are in cells and times in steps, and row 0 is at the top.

    State: `velocity`, (batch, rows, columns, 2), whose component k lies on its cell's lower face along axis k;
        and `density`, (batch, rows, columns), at the centres.
    Action: for each fan, the acceleration at its centre along the rows' axis and then the columns'. It has no bounds.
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

    fans: Tensor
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
        device: Device = None,
    ) -> None:
        shape = arguments.sides(size, grids.MAX_CELLS)
        arguments.one_of("boundary", boundary, get_args(Boundary))
        if pressure_iterations is not None:
            arguments.count("pressure_iterations", pressure_iterations, least=0)
        fans = grids.places("fans", fans, shape)
        parameters = {"buoyancy": buoyancy, "source": source, "fans": fans, "fan_radius": fan_radius}
        self._shape, self._is_walled, zero = shape, boundary == "walled", torch.zeros(())
        self._relaxations = pressure_iterations if pressure_iterations in range(pressure.MOST_SWEEPS + 1) else 0
        super().__init__(
            state={"velocity": zero.expand(*shape, 2), "density": zero.expand(shape)},
            parameters={name: arguments.floats(value) for name, value in parameters.items()},
            stages=(),
            substeps=substeps,
            dtype=dtype,
            device=device,
        )
        self.register_constant("_response", pressure.response(shape, self._is_walled, pressure_iterations).numpy())
        self.parameter_values()

    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        shape, fans = self._shape, len(self.fans)
        guesses = [*(f"guess_{number}" for number in range(self._relaxations or 0)), "pressure"]
        advect, diverge, relax, project = (
            stage.over(*shape).bind(rows=shape[0], columns=shape[1])
            for stage in (physics.advect, physics.diverge, pressure.relax, physics.project)
        )
        sweeps = [
            relax.bind(guess=old, better=new, is_last=int(new == "pressure"))
            for old, new in itertools.pairwise(guesses)
        ]
        forces = [physics.blow.over(fans, *shape)] if fans else []
        return dl.Step(
            [advect, *forces, diverge, dl.Step(sweeps or [pressure.solve]), project, transport(*shape)],
            scratch={
                "moved": dl.transient((*shape, 2)),
                **dict.fromkeys(["divergence", *guesses], dl.transient(shape)),
            },
            options={"is_walled": self._is_walled},
            action_size=2 * fans,
        )

    @dl.hook
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        return {
            "buoyancy": dl.Allowed(),
            "source": dl.Allowed(self._shape, each=2),
            "fans": dl.Allowed((len(self.fans), 2)),
            "fan_radius": dl.Allowed(above=0),
        }

    @dl.hook
    def action_range(self) -> tuple[float, float]:
        return -math.inf, math.inf

    @dl.hook
    def appearance(self) -> Mapping[str, Any]:
        return {"fields": {"velocity": lambda state: grids.at_centres(state.velocity, [None, None])}}

    @dl.hook(cache=True)
    def derive(self, values: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        rows, columns = (
            grids.footprints(values["fans"], values["fan_radius"], self._shape, axis, not self._is_walled)
            for axis in range(2)
        )
        return {
            "buoyancy": values["buoyancy"],
            "source": values["source"],
            "response": self._response[None],
            "settled": values["buoyancy"].new_tensor([SETTLED[self.dtype]]),
            "fan_rows": rows,
            "fan_columns": columns,
        }

"""`Electric`: a charged ball among electrodes, after the DiffTaichi paper's example of that name."""

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.language import Device, Quantity, ti
from difflab.simulators import elements
from difflab.simulators.contact import fly
from difflab.simulators.scene_files import FromScene, NonNegative, Number, Pair, Positive, Scene

_SQUARE = ((-1, -1), (0, -1), (1, -1), (1, 0), (1, 1), (0, 1), (-1, 1), (-1, 0))


@dl.stage
def repel(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """Coulomb's law, from a charge that lies `softening` below the table."""
    offset = now.x[0] - p.electrodes[k]
    squared = offset.norm_sqr() + p.softening * p.softening
    now.force[:] += p.strength * p.action[k] * offset / (squared * ti.sqrt(squared))


@dl.stage
def roll(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    next.x[0], next.v[0] = fly(now.x[0], ti.exp(-p.damping * p.dt) * now.v[0], now.force[:] / p.mass, p.dt)


class ElectricScene(Scene):
    kind = "electric"

    electrodes: Annotated[list[Pair], Field(min_length=1)] | None = None
    start: Pair | None = None
    strength: Number | None = None
    mass: Positive | None = None
    damping: NonNegative | None = None
    softening: Positive | None = None


class Electric(FromScene, dl.Simulator, scene=ElectricScene):
    """A charged ball on a table, pushed and pulled by fixed electrodes.

    State: `x` and `v`, both (batch, 1, 2).
    Action: each electrode's charge; a positive one repels.
    Observation: `x`, then `v`.

    Args:
        electrodes: (k, 2). By default, eight around the square from -1 to 1.
        start: The ball's place in the default state.
        strength: The force at distance 1 from an action of 1.
        damping: The rate at which the velocity decays.
        softening: The electrodes' depth below the table, which keeps the force finite.
    """

    electrodes: Tensor
    default_x: Tensor

    def __init__(
        self,
        electrodes: Quantity = _SQUARE,
        *,
        start: Quantity = (0.0, 0.0),
        strength: Quantity = 2.0,
        mass: Quantity = 1.0,
        damping: Quantity = 0.5,
        softening: Quantity = 0.5,
        dt: float = 0.02,
        substeps: int = 1,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        place = dl.constant("start", start, cure="Pass it to initial_state(x=...)")
        elements.positions("electrodes", electrodes, (2,))
        parameters = {
            "electrodes": electrodes,
            "strength": strength,
            "mass": mass,
            "damping": damping,
            "softening": softening,
        }
        super().__init__(
            state={"x": elements.positions("[start]", place[None], (2,)).numpy(), "v": [[0.0, 0.0]]},
            parameters={name: arguments.floats(value) for name, value in parameters.items()},
            stages=(),
            dt=dt,
            substeps=substeps,
            dtype=dtype,
            device=device,
        )
        self.parameter_values()

    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        count = len(self.electrodes)
        return dl.Step([repel.over(count), roll], scratch={"force": 2}, action_size=count)

    @dl.hook
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        return {
            "electrodes": dl.Allowed((len(self.electrodes), 2)),
            "strength": dl.Allowed(),
            "damping": dl.Allowed(least=0),
            **dict.fromkeys(("mass", "softening"), dl.Allowed(least=1e-12)),
        }

    @dl.hook
    def appearance(self) -> dict[str, Any]:
        return elements.framing(torch.cat([self.electrodes, self.default_x]), margin=1.1) | {"fixed": self.electrodes}

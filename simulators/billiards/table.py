"""`Billiards`: the arguments and checks around the balls' physics."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import difflab as dl
from difflab import arguments
from difflab.language import Device, Quantity
from difflab.simulators import contact, elements
from difflab.simulators.billiards import events, physics

_OPEN_TABLE = (-math.inf, -math.inf, math.inf, math.inf)
_OVERWHELMED = "a ball had too many impacts, even in much shorter substeps. Use more substeps, or more rounds."


class Billiards(dl.Simulator):
    """Smooth balls that hit each other and the walls at exact times, any number of times in a step.

    State: `x` and `v`, both (batch, n, 2). The state says how many balls there are.
    Action: a force of any size on each ball, flattened to (batch, 2 n).
    Observation: `x`, then `v`, flattened.

    A contact that would part more slowly than the forces on it add in one substep rests instead.

    Args:
        balls: Their number, for `action_size`, `observation_size` and a default state.
        radius: One number, or one for each ball; so is `mass`.
        restitution: Of every impact.
        gravity: (x, y).
        walls: (x0, y0, x1, y1), any of which may be infinite, or None.
        rounds: A ball may meet walls this often in a substep, or other balls twice as often. Slow contacts
            beyond that wait for the next substep; for a fast one, the step is taken again in more substeps.
            By default, 64 for a few balls, falling to 8 for 32 or more. More take memory, and make tall piles firmer.
    """

    def __init__(
        self,
        *,
        balls: int | None = None,
        radius: Quantity = 0.03,
        mass: Quantity = 1.0,
        restitution: Quantity = 1.0,
        gravity: Quantity = (0.0, 0.0),
        walls: Quantity = None,
        dt: float = 1 / 480,
        substeps: int = 1,
        rounds: int | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        balls = None if balls is None else arguments.count("balls", balls, most=2**22)
        rounds = None if rounds is None else arguments.count("rounds", rounds)
        walls = _OPEN_TABLE if walls is None else walls
        parameters = {"radius": radius, "mass": mass, "restitution": restitution, "gravity": gravity, "walls": walls}
        rack = _rack(balls or 1, elements.plain("radius", radius), elements.plain("walls", walls))
        super().__init__(
            state={"x": rack.numpy(), "v": (0 * rack).numpy()},
            parameters={name: arguments.floats(value) for name, value in parameters.items()},
            stages=(),
            dt=dt,
            substeps=substeps,
            dtype=dtype,
            device=device,
        )
        self._balls, self._rounds = balls, rounds
        self.parameter_values()

    @property
    def balls(self) -> int | None:
        return self._balls

    @dl.hook
    def defaults(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Tensor]:
        if "x" not in shapes:
            if self._balls is None:
                raise ValueError("Say how many balls there are: Billiards(balls=n), or initial_state(x=positions).")
            return {}
        if len(shape := shapes["x"]) < 2 or shape[0] == 0:
            raise ValueError(f"x must have shape (batch, n, 2) with at least one ball, not {shape}.")
        return dict.fromkeys(("x", "v"), torch.zeros(shape[0], 2, dtype=self.dtype, device=self.device))

    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        balls = shapes["x"][0]
        rounds = self._rounds or min(max(256 // balls, 8), 64)
        return dl.Step(
            [
                physics.set_out.over(balls),
                events.find_impacts.over().bind(rounds=rounds),
                physics.collide.over(balls * rounds, count="count", in_order=True),
                physics.arrive.over(balls),
            ],
            scratch=events.scratch(balls, rounds),
            action_size=2 * balls,
            alarms={"overwhelmed": _OVERWHELMED},
            finer_if="overwhelmed",
        )

    @dl.hook
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        return {
            **dict.fromkeys(("radius", "mass"), dl.Allowed((self._balls,), each=True, above=0)),
            "restitution": dl.Allowed(least=0, most=1),
            "gravity": dl.Allowed((2,)),
        }

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        super().check_parameters(values)
        walls = contact.finite(values["walls"])
        diameter = 2 * arguments.each(values["radius"], 1).amax(1, keepdim=True)
        if walls.shape[1:] != (4,) or (walls[:, 2:] - walls[:, :2] < diameter).any():
            raise ValueError("walls must be (x0, y0, x1, y1), with room for a ball between x0 and x1, and y0 and y1.")

    @dl.hook(cache=True)
    def derive(self, values: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        balls = shapes["x"][0]
        for name in (name for name in ("radius", "mass") if values[name].shape[1:] not in ((), (balls,))):
            dl.Allowed((balls,), each=True).check(name, values[name])
        radius, walls = arguments.each(values["radius"], balls), contact.finite(values["walls"])
        return {
            "radius": pad(radius, (0, physics.WALLS)) + pad(walls * walls.new_tensor([1, 1, -1, -1]), (balls, 0)),
            "inverse_mass": pad(1 / arguments.each(values["mass"], balls), (0, physics.WALLS)),
            "restitution": values["restitution"],
            "gravity": values["gravity"],
            # In radii: a contact that closes by less in a substep is left alone.
            "tolerance": walls.new_tensor([1e-6 if self.dtype == torch.float32 else 1e-12]),
        }

    @dl.hook
    def action_range(self) -> tuple[float, float]:
        return -math.inf, math.inf

    @dl.hook
    def appearance(self) -> dict[str, Any]:
        values = {name: value[0] for name, value in self.parameter_values().items()}
        view = elements.framing(values["walls"].view(2, 2), margin=1) if values["walls"].isfinite().all() else {}
        return view | {"radius": values["radius"]}

    def extra_repr(self) -> str:
        return f"balls={self._balls}, {super().extra_repr()}"


def _rack(balls: int, radius: Tensor, walls: Tensor) -> Tensor:
    """Rows of balls, a little apart, in the middle of the table, or beside its one wall on an axis."""
    if walls.shape != (4,) or not radius.numel() or not radius.isfinite().all():
        return torch.zeros(balls, 2, device="cpu")  # the parameters' own check will say what is wrong
    spacing, columns, index = 2.2 * float(radius.max()), math.ceil(math.sqrt(balls)), torch.arange(balls, device="cpu")
    rack = spacing * (torch.stack([index % columns, index // columns], dim=1).double() + 0.5)
    size, low, high = rack.amax(0) + spacing / 2, walls[:2], walls[2:]
    corner = torch.where(low.isfinite(), torch.where(high.isfinite(), (low + high - size) / 2, low), high - size)
    return rack + corner.nan_to_num(posinf=0)

"""`MassSpring`: the arguments, checks and observation around the spring physics."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.language import Device, Quantity
from difflab.simulators import body_sense, contact, elements
from difflab.simulators.scene_files import FromScene
from difflab.simulators.springs import physics
from difflab.simulators.springs.scene import MassSpringScene
from difflab.simulators.springs.stability import check_stability

PER_SPRING = ("stiffness", "rest_length", "actuation", "dashpot")


class MassSpring(FromScene, dl.Simulator, scene=MassSpringScene):
    """Point masses in 2-D or 3-D, with y up, joined by springs that are muscles.

    State: `x` and `v`, both (batch, points, 2 or 3).
    Action: for each spring, a number that makes its rest length `rest_length * (1 + actuation * action)`.
    Observation: the clock's harmonics; mean height and speed along x; each point's offset and velocity.

    Args:
        points: (n, 2 or 3): the default state.
        springs: (m, 2) indices of points.
        stiffness: Force per change of length. This and the next three are one number, or one for each spring.
        rest_length: By default, the distance between its points.
        actuation: The share by which an action of 1 lengthens a spring.
        dashpot: Force per rate of lengthening.
        mass: One number, or one for each point.
        damping: Drag: the rate at which every velocity decays.
        gravity: A vector. By default, none.
        ground: The height of a level floor, or None.
        friction: Coulomb's coefficient on the ground. `inf` sticks.
        restitution: Of the ground. A rebound slower than gravity adds in one substep rests instead.
        clock_period: The steps in which the observed clock repeats.
        clock_harmonics: How many multiples of that frequency it shows.
    """

    springs: Tensor
    ground: Tensor | None
    default_x: Tensor

    def __init__(
        self,
        points: Quantity,
        springs: Quantity = (),
        *,
        stiffness: Quantity = 1000.0,
        rest_length: Quantity = None,
        actuation: Quantity = 0.1,
        dashpot: Quantity = 0.0,
        mass: Quantity = 1.0,
        damping: Quantity = 0.0,
        gravity: Quantity = None,
        ground: Quantity = None,
        friction: Quantity = 0.0,
        restitution: Quantity = 0.0,
        dt: float = 0.004,
        substeps: int = 1,
        clock_period: int = 157,
        clock_harmonics: int = 5,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        shape = elements.positions("points", points, (2, 3))
        ends = elements.pairs("springs", springs, len(shape))
        lengths = (shape[ends[:, 0]] - shape[ends[:, 1]]).norm(dim=1).numpy()
        parameters = {
            "stiffness": stiffness,
            "rest_length": lengths if rest_length is None else rest_length,
            "actuation": actuation,
            "dashpot": dashpot,
            "mass": mass,
            "damping": damping,
            "gravity": [0.0] * shape.shape[1] if gravity is None else gravity,
            "friction": friction,
            "restitution": restitution,
        } | ({} if ground is None else {"ground": ground})
        super().__init__(
            state={"x": arguments.floats(points), "v": (0 * shape).numpy()},
            parameters={name: arguments.floats(value) for name, value in parameters.items()},
            stages=(),
            dt=dt,
            substeps=substeps,
            dtype=dtype,
            device=device,
        )
        if ground is None:
            self.ground = None
        self.register_constant("springs", ends)
        self._clock = dl.Clock(clock_period, clock_harmonics)
        self.parameter_values()

    @property
    def clock_period(self) -> int:
        return self._clock.period

    @property
    def width(self) -> float:
        """The default state's extent along x."""
        return float(self.default_x[:, 0].max() - self.default_x[:, 0].min())

    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        (count, dimension), springs = shapes["x"], len(self.springs)
        return dl.Step(
            [physics.pull.over(springs), physics.move.over(count)],
            scratch={"force": (count, dimension)},
            action_size=springs,
            observation=body_sense.observation(self._clock, count, dimension),
        )

    @dl.hook
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        count, dimension = self.default_x.shape
        return {
            **allowed_springs(len(self.springs)),
            **contact.surface("ground" in shapes),
            "mass": dl.Allowed((count,), each=True, above=0),
            "gravity": dl.Allowed((dimension,)),
        }

    @dl.hook(cache=True)
    def derive(self, values: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        return {
            **{name: values[name] for name in ("gravity", "restitution", "ground") if name in values},
            **spring_parameters(values, self.springs),
            "retained": torch.exp(-self.dt / self.substeps * values["damping"]),  # of a velocity, after a substep
            "inverse_mass": values["mass"].reciprocal(),
            "friction": contact.finite(values["friction"]),
            "has_ground": "ground" in values,
            "has_dashpots": values["dashpot"].requires_grad or bool(values["dashpot"].any()),
        }

    @dl.hook
    def appearance(self) -> dict[str, Any]:
        return elements.framing(self.default_x) | {"links": self.springs}

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        super().check_parameters(values)
        count, ends = len(self.default_x), self.springs
        elements.pairs("springs", ends, count)
        along = torch.nn.functional.normalize(self.default_x[ends[:, 0]] - self.default_x[ends[:, 1]], dim=1)
        stiffness, dashpot = (arguments.each(values[name], len(ends)) for name in ("stiffness", "dashpot"))
        inverse_mass = 1 / arguments.each(values["mass"], count)[..., None]
        jacobian = torch.stack([along, -along], dim=1)[None]
        check_stability(jacobian, ends, inverse_mass, stiffness, dashpot, values["damping"], self.dt, self.substeps)


def allowed_springs(count: int) -> dict[str, dl.Allowed]:
    each = dict.fromkeys(PER_SPRING, dl.Allowed((count,), each=True, least=0))
    return each | {"actuation": dl.Allowed((count,), each=True), "damping": dl.Allowed(least=0)}


def spring_parameters(values: Mapping[str, Tensor], ends: Tensor) -> dict[str, Tensor]:
    """What `physics.tension` reads."""
    each = {name: values[name] for name in PER_SPRING}
    return {**each, "springs": ends[None]}

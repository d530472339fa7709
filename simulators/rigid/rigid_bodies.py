"""`RigidBodies`: the arguments, checks and observation around the rigid-body physics."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

import difflab as dl
from difflab import arguments
from difflab.language import Device, Quantity
from difflab.simulators import body_sense, contact, elements
from difflab.simulators.rigid import geometry, physics
from difflab.simulators.rigid.layout import Layout
from difflab.simulators.rigid.scene import RigidScene
from difflab.simulators.scene_files import FromScene
from difflab.simulators.springs.mass_spring import allowed_springs, spring_parameters
from difflab.simulators.springs.stability import check_stability

Shape = Literal["box", "disc"]


class RigidBodies(FromScene, dl.Simulator, scene=RigidScene):
    """Boxes and discs in the plane, with y up, held by pin joints and moved by springs that are muscles.

    State: `x` and `v` (batch, n, 2); `angle`, anticlockwise in radians, and its rate `spin` (batch, n).
        `load` is the solver's memory of the impulse on each joint and corner; zeros will always do.
    Action: for each spring, as for `MassSpring`.
    Observation: as for `MassSpring`, then the sine and cosine of each angle, and each spin.

    Bodies hit the ground and each other, unless a joint joins them or their layers differ. A contact that closes
    more slowly than the forces on it add in one substep rests. Arguments not listed are as for `MassSpring`.

    Args:
        positions: (n, 2): the centres in the default state. The next seven are one value, or one for each body.
        shape: "box" or "disc".
        size: A box's (width, height).
        radius: A disc's.
        angle: In the default state.
        mass: Spread evenly over the shape, unless `inertia` is given.
        inertia: The moment about the centre.
        layer: A whole number.
        joints: (j, 2) indices of bodies, where -1 is the fixed world.
        joint_anchors: (j, 2, 2): the pin in each of its two bodies' own coordinates. By default, their centres.
        springs: (m, 2), and `spring_anchors` (m, 2, 2), in the same way.
        rounds: Of sequential impulses, over all joints and contacts.
        max_contacts: Points of contact at one time; more raise `SimulationError`. By default, any number.
    """

    joints: Tensor
    springs: Tensor
    ground: Tensor | None
    layer: Tensor
    is_disc: Tensor
    default_x: Tensor
    default_angle: Tensor

    def __init__(
        self,
        positions: Quantity,
        *,
        shape: Shape | Sequence[Shape] = "box",
        size: Quantity = (0.1, 0.1),
        radius: Quantity = 0.05,
        angle: Quantity = 0.0,
        mass: Quantity = 1.0,
        inertia: Quantity = None,
        layer: int | Sequence[int] = 0,
        joints: Quantity = (),
        joint_anchors: Quantity = None,
        springs: Quantity = (),
        spring_anchors: Quantity = None,
        stiffness: Quantity = 100.0,
        rest_length: Quantity = None,
        actuation: Quantity = 0.1,
        dashpot: Quantity = 0.0,
        damping: Quantity = 0.0,
        gravity: Quantity = (0.0, 0.0),
        ground: Quantity = None,
        friction: Quantity = 0.0,
        restitution: Quantity = 0.0,
        dt: float = 0.002,
        substeps: int = 1,
        rounds: int = 10,
        max_contacts: int | None = None,
        clock_period: int = 256,
        clock_harmonics: int = 5,
        dtype: torch.dtype | None = None,
        device: Device = None,
    ) -> None:
        centres = elements.positions("positions", positions, (2,))
        count = len(centres)
        shapes = [shape] * count if isinstance(shape, str) else list(shape)
        for kind in shapes:
            arguments.one_of("shape", kind, ("box", "disc"))
        is_disc = _for_each_body("shape", torch.tensor([kind == "disc" for kind in shapes], device="cpu"), count)
        angles = _for_each_body("angle", dl.constant("angle", angle, "Pass it to initial_state instead"), count)
        layers = elements.integers("layer", layer, count, -(2**31), 2**31 - 1)
        pins, ends = (
            elements.pairs(name, given, count, -1) for name, given in (("joints", joints), ("springs", springs))
        )
        joint_anchors, spring_anchors = _anchors("joint", joint_anchors, pins), _anchors("spring", spring_anchors, ends)
        if rest_length is None:
            spans, _ = _spans(centres, angles, ends, elements.plain("spring_anchors", spring_anchors))
            rest_length = spans.norm(dim=-1).numpy()
        parameters = {
            "size": size,
            "radius": radius,
            "mass": mass,
            "joint_anchors": joint_anchors,
            "spring_anchors": spring_anchors,
            "stiffness": stiffness,
            "rest_length": rest_length,
            "actuation": actuation,
            "dashpot": dashpot,
            "damping": damping,
            "gravity": gravity,
            "friction": friction,
            "restitution": restitution,
        } | {name: value for name, value in (("inertia", inertia), ("ground", ground)) if value is not None}
        rounds = arguments.count("rounds", rounds)
        max_contacts = None if max_contacts is None else arguments.count("max_contacts", max_contacts, least=0)
        super().__init__(
            state={
                "x": arguments.floats(positions),
                "v": (0 * centres).numpy(),
                "angle": angles.numpy(),
                "spin": [0.0] * count,
                "load": [[0.0, 0.0]] * (len(pins) + 4 * count),
            },
            parameters={name: arguments.floats(value) for name, value in parameters.items()},
            stages=(),
            dt=dt,
            substeps=substeps,
            dtype=dtype,
            device=device,
        )
        if ground is None:
            self.ground = None
        for name, indices in (("joints", pins), ("springs", ends), ("layer", layers), ("is_disc", is_disc)):
            self.register_constant(name, indices.int())
        self._clock, self._rounds, self._max_contacts = dl.Clock(clock_period, clock_harmonics), rounds, max_contacts
        self.parameter_values()

    @property
    def rounds(self) -> int:
        return self._rounds

    @property
    def clock_period(self) -> int:
        return self._clock.period

    @property
    def width(self) -> float:
        """The default state's extent along x, from edge to edge."""
        half, radius = (part[0].detach() for part in self._outline(self.parameter_values()))
        reach = half[:, 0] * self.default_angle.cos().abs() + half[:, 1] * self.default_angle.sin().abs() + radius
        return float((self.default_x[:, 0] + reach).max() - (self.default_x[:, 0] - reach).min())

    @dl.hook
    def build(self, shapes: Mapping[str, tuple[int, ...]]) -> dl.Step:
        count, springs = shapes["x"][0], len(self.springs)
        seen = body_sense.observation(self._clock, count, 2, more=3 * count)
        turning = physics.sense_turning.over(count).bind(offset=body_sense.size(self._clock, count, 2))
        return dl.Step(
            [Layout.of(count, self.joints, springs, self._max_contacts, self._rounds).step()],
            action_size=springs,
            observation=dl.Step([seen, turning]),
        )

    @dl.hook
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, dl.Allowed]:
        count = len(self.default_x)
        return {
            **dict.fromkeys(
                ["radius", "mass", *["inertia"] * ("inertia" in shapes)], dl.Allowed((count,), each=True, above=0)
            ),
            "size": dl.Allowed((count, 2), each=True, above=0),
            "joint_anchors": dl.Allowed((len(self.joints), 2, 2)),
            "spring_anchors": dl.Allowed((len(self.springs), 2, 2)),
            "gravity": dl.Allowed((2,)),
            **allowed_springs(len(self.springs)),
            **contact.surface("ground" in shapes),
        }

    @dl.hook
    def appearance(self) -> dict[str, Any]:
        values = self.parameter_values()
        half, radius = (part[0] for part in self._outline(values))
        reach = (half.norm(dim=1) + radius)[:, None]
        links = {"links": self.springs, "link_anchors": values["spring_anchors"][0]}
        return (
            elements.framing(torch.cat([self.default_x - reach, self.default_x + reach]))
            | links
            | {"radius": radius, "box": 2 * half}
        )

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        super().check_parameters(values)
        count, ends = len(self.default_x), self.springs
        for name, links in (("joints", self.joints), ("springs", ends)):
            elements.pairs(name, links, count, -1)
        if not len(ends):
            return
        spans, arms = _spans(self.default_x, self.default_angle, ends, values["spring_anchors"])
        stiffness, dashpot = (arguments.each(values[name], len(ends)) for name in ("stiffness", "dashpot"))
        check_stability(
            _rows(normalize(spans, dim=-1), arms),
            ends % (count + 1),
            self._inverse_mass(values),
            stiffness,
            dashpot,
            values["damping"],
            self.dt,
            self.substeps,
            self._joint_rows(values["joint_anchors"]) if len(self.joints) else None,
        )

    def _joint_rows(self, anchors: Tensor) -> Tensor:
        """(1 or batch, 2 joints, bodies + 1, 3): how each body's motion parts the joints, in the default state."""
        _, arms = _spans(self.default_x, self.default_angle, self.joints, anchors)
        bodies = len(self.default_x) + 1
        is_held = one_hot(self.joints.long() % bodies, bodies).to(arms)
        rows = [_rows(axis.expand_as(arms[..., 0, :]), arms) for axis in torch.eye(2).to(arms)]
        return torch.cat([torch.einsum("bjec,jen->bjnc", own, is_held) for own in rows], dim=1)

    @dl.hook(cache=True)
    def derive(self, values: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Any]:
        count, (half, radius) = len(self.default_x), self._outline(values)
        ground = contact.finite(values["ground"]) if "ground" in values else radius.new_zeros(1)
        world = torch.stack([torch.full_like(ground, contact.FAR), ground], dim=1)[:, None]
        return {
            **{name: values[name] for name in ("joint_anchors", "spring_anchors", "restitution", "damping")},
            **spring_parameters(values, self.springs % (count + 1)),
            "joints": self.joints[None] % (count + 1),
            "layer": self.layer[None],
            "mobility": _mobility(self.joints, values["joint_anchors"], count),
            "half_size": pad(half, (0, 0, 0, 1)) + pad(world, (0, 0, count, 0)),
            "radius": pad(radius, (0, 1)),
            "inverse_mass": self._inverse_mass(values),
            "gravity": pad(arguments.each(values["gravity"], count, 2), (0, 1, 0, 1)),
            "friction": contact.finite(values["friction"]),
            "has_ground": "ground" in values,
            "has_dashpots": True,
        }

    def _outline(self, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Each body's half size and radius, one of which is zero."""
        count = len(self.is_disc)
        half = arguments.each(values["size"], count, 2) * (1 - self.is_disc[:, None]) / 2
        return half, arguments.each(values["radius"], count) * self.is_disc

    def _inverse_mass(self, values: Mapping[str, Tensor]) -> Tensor:
        """For x, y and angle, with a last row of zeros for the world."""
        count, (half, radius) = len(self.is_disc), self._outline(values)
        mass = arguments.each(values["mass"], count)
        uniform = mass * (half.square().sum(-1) / 3 + radius.square() / 2)
        inertia = arguments.each(values["inertia"], count) if "inertia" in values else uniform
        return pad(1 / torch.stack(torch.broadcast_tensors(mass, mass, inertia), dim=-1), (0, 0, 0, 1))


def _for_each_body(name: str, values: Tensor, count: int) -> Tensor:
    if values.shape not in ((), (count,)):
        raise ValueError(f"{name} must be one value, or one for each of the {count} bodies.")
    return values.expand(count).clone()


def _anchors(kind: str, given: Quantity, links: Tensor) -> Quantity:
    if given is None or not len(links):
        return torch.zeros(len(links), 2, 2, device="cpu").numpy()
    if (shape := tuple(elements.plain(f"{kind}_anchors", given).shape)) != (len(links), 2, 2):
        raise ValueError(f"{kind}_anchors must have shape {(len(links), 2, 2)}, two points a {kind}, not {shape}.")
    return given


def _mobility(joints: Tensor, anchors: Tensor, count: int) -> Tensor:
    """(1 or batch, bodies + 1). Two pins in the world fix a body, unless they are at one point of it."""
    body, is_pin = joints.amax(1), joints.amin(1) < 0
    points = torch.where(joints[:, :1] < 0, anchors[:, :, 1], anchors[:, :, 0])
    are_on_one_body = (body[:, None] == body) & is_pin[:, None] & is_pin
    does_fix = (are_on_one_body & (points[:, :, None] != points[:, None]).any(-1)).any(-1)
    holds = (joints[..., None] == torch.arange(count, device=joints.device)).any(1)
    is_fixed = (does_fix[..., None] & holds).any(1)
    mobility = torch.where(is_fixed, geometry.FIXED, torch.where(holds.any(0), geometry.JOINED, geometry.FREE))
    return pad(mobility.int(), (0, 1), value=geometry.FIXED)


def _rows(directions: Tensor, arms: Tensor) -> Tensor:
    """(..., links, 2, 3): how each end's motion parts a link's ends along its direction."""
    along = directions.unsqueeze(-2) * directions.new_tensor([[1], [-1]])
    return torch.cat([along, arms[..., :1] * along[..., 1:] - arms[..., 1:] * along[..., :1]], dim=-1)


def _spans(centres: Tensor, angles: Tensor, ends: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """From each spring's second end to its first, and the arms from their centres to both."""
    turns = torch.polar(torch.ones_like(angles[:1]), pad(angles, (0, 1))[ends])
    arms = torch.view_as_real(turns * torch.complex(*anchors.unbind(-1)))
    points = pad(centres, (0, 0, 0, 1))[ends] + arms
    return points[..., 0, :] - points[..., 1, :], arms

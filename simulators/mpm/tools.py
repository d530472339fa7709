"""`Tool`: a rigid body among the particles, and the state and parameters that a simulator gains from its tools."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.language import Quantity
from difflab.simulators import elements
from difflab.simulators.mpm import mass_properties, shapes, solids
from difflab.simulators.mpm.shapes import Convex, Kind, Point


@dataclasses.dataclass(frozen=True, eq=False)
class Tool:
    """A rigid body that `MPM`'s particles cannot enter. Its sizes and properties may be `nn.Parameter`s.

    Args:
        shape: A `Sphere`, `Capsule`, `Box` or `Cylinder`, or a list of them, placed where the tool starts.
        friction: Coulomb's coefficient against the material. `inf` sticks.
        density: If given, the tool is free: the material and gravity move it. Otherwise actions do,
            unless what it has trapped stalls it.
        softness: How far beyond its surface it drags the material, so that it has a gradient before it touches.
        pivot: The point whose place is `tool_x`, and about which a driven tool spins. By default, its centre of mass.
        angle: Turns it about the pivot at the start, anticlockwise. In 3-D, the axis times the angle.
    """

    shape: Convex | Sequence[Convex]
    _: dataclasses.KW_ONLY
    friction: Quantity = 0.5
    density: Quantity = None
    softness: Quantity = 0.0
    pivot: Point | None = None
    angle: Quantity = None

    def __post_init__(self) -> None:
        if not _shapes(self) or not all(isinstance(shape, Convex) for shape in _shapes(self)):
            raise TypeError(f"A tool is a Sphere, Capsule, Box or Cylinder, or a list of them, not {self.shape!r}.")
        for name in ("friction", "density", "softness"):
            if (given := getattr(self, name)) is not None and elements.plain(name, given).numel() != 1:
                raise ValueError(f"A tool's {name} must be one number, not {given}.")


def _shapes(tool: Tool) -> Sequence[Convex]:
    return tool.shape if isinstance(tool.shape, list | tuple) else [tool.shape]  # type: ignore[list-item]


@dataclasses.dataclass(frozen=True)
class Toolkit:
    """What never changes about a simulator's tools. Their shapes follow each other in one list."""

    dimension: int = 2
    kinds: tuple[Kind, ...] = ()  # of each shape
    owners: tuple[int, ...] = ()  # each shape's tool
    is_free: tuple[bool, ...] = ()  # of each tool
    pivots: tuple[tuple[float, ...], ...] = ()

    @classmethod
    def of(cls, tools: Sequence[Tool], dimension: int) -> "Toolkit":
        kinds, owners, pivots = list[Kind](), list[int](), []
        for index, tool in enumerate(tools):
            if not isinstance(tool, Tool):
                raise TypeError(f"tools[{index}] is {tool!r}. Give a Tool, such as Tool(Sphere((0.5, 0.5), 0.05)).")
            own = shapes.described(f"tools[{index}]", _shapes(tool), dimension)
            centroid = mass_properties.bulk(own[0], solids.pieces_of(*own), [0] * len(own[0])).centre
            pivot = centroid[0, 0] if tool.pivot is None else _starting("pivot", tool.pivot, (dimension,), index)
            if tool.density is not None and not ((centroid >= 0) & (centroid <= 1)).all():
                raise ValueError(f"tools[{index}] is free, and outside the unit box. Move it in, or scale it down.")
            kinds, owners = kinds + [Kind(kind) for kind in own[0].tolist()], owners + [index] * len(own[0])
            pivots.append(tuple(pivot.tolist()))
        is_free = tuple(tool.density is not None for tool in tools)
        return cls(dimension, tuple(kinds), tuple(owners), is_free, tuple(pivots))

    def __len__(self) -> int:
        return len(self.is_free)

    @property
    def turn(self) -> str:
        """The state's field for which way the tools face."""
        return "tool_angle" if self.dimension == 2 else "tool_quaternion"

    @property
    def spin_shape(self) -> tuple[int, ...]:
        return () if self.dimension == 2 else (3,)

    @property
    def action_size(self) -> int:
        return self.is_free.count(False) * self._freedoms

    @property
    def _freedoms(self) -> int:
        return 3 * (self.dimension - 1)

    def first_actions(self, start: int) -> list[int]:
        """Where each tool's velocity is in an action, or -1."""
        size = self._freedoms
        return [-1 if free else start + size * self.is_free[:k].count(False) for k, free in enumerate(self.is_free)]

    def state(self, tools: Sequence[Tool]) -> dict[str, Any]:
        if not tools:
            return {}
        x = torch.tensor(self.pivots, dtype=torch.float64, device="cpu")
        spin = x.new_zeros(len(x), *self.spin_shape)
        turn = spin.clone()
        for index, tool in enumerate(tools):
            if tool.angle is not None:
                turn[index] = _starting("angle", tool.angle, self.spin_shape, index)
        if self.dimension == 3:
            half = turn.norm(dim=1, keepdim=True) / 2
            turn = torch.cat([half.cos(), turn / 2 * (half / torch.pi).sinc()], 1)
        fields = {"tool_x": x, self.turn: turn, "tool_v": 0 * x, "tool_spin": spin}
        return {name: value.numpy() for name, value in (fields | {"tool_force": 0 * x, "tool_torque": spin}).items()}

    def parameters(self, tools: Sequence[Tool]) -> dict[str, Any]:
        """As lists of what was given, in which the engine finds each `nn.Parameter`."""
        if not tools:
            return {}
        outlines = [shapes.outline(shape) for tool in tools for shape in _shapes(tool)]
        given = {
            "tool_ends": [[start, end] for _, start, end, _ in outlines],
            "tool_radius": [radius for *_, radius in outlines],
            "tool_friction": [tool.friction for tool in tools],
            "tool_softness": [tool.softness for tool in tools],
        }
        if any(self.is_free):
            given["tool_density"] = [1.0 if tool.density is None else tool.density for tool in tools]
        return given

    def constants(self) -> dict[str, Any]:
        """A `state_dict` must bring the pivots with the shapes, and show whether it is of such tools at all."""
        layout = [[kind, tool, self.is_free[tool]] for kind, tool in zip(self.kinds, self.owners, strict=True)]
        return {"_tool_pivots": self.pivots, "_tool_layout": torch.tensor(layout, dtype=torch.int32)} if self else {}

    def allowed(self) -> dict[str, dl.Allowed]:
        allowed = {
            "tool_ends": dl.Allowed((len(self.kinds), 2, self.dimension)),
            "tool_radius": dl.Allowed((len(self.kinds),), each=True, least=0),
            "tool_friction": dl.Allowed((len(self),), each=True, least=0, finite=False),
            "tool_softness": dl.Allowed((len(self),), each=True, least=0),
        }
        free = {"tool_density": dl.Allowed((len(self),), each=True, above=0)} if any(self.is_free) else {}
        return allowed | free if self else {}

    def check(self, values: Mapping[str, Tensor]) -> None:
        radii = arguments.each(values["tool_radius"], len(self.kinds))
        for shape, kind in enumerate(self.kinds):
            span, radius = values["tool_ends"][:, shape].diff(dim=1)[:, 0], radii[:, shape]
            if kind == Kind.BOX:
                is_whole, cure = (span > 0).all(), "its first corner below its second along every axis"
            elif kind == Kind.SPHERE:
                is_whole, cure = (radius > 0).all(), "its radius above 0"
            else:
                is_whole, cure = (radius > 0).all() & span.any(1).all(), "its radius above 0, and its ends apart"
            if not is_whole:
                raise ValueError(
                    f"Shape {shape} in tool_ends and tool_radius, a {kind.name.lower()}, has no volume. Keep {cure}."
                )


def _starting(name: str, given: Quantity, shape: tuple[int, ...], index: int) -> Tensor:
    value = dl.constant(f"The {name} of tools[{index}]", given, "Pass the starting pose to initial_state instead")
    if value.shape != shape or not value.isfinite().all():
        wanted = f"{shape[0]} finite numbers" if shape else "one finite number"
        raise ValueError(f"The {name} of tools[{index}] must be {wanted}, not {given}.")
    return value

"""The keys of an MPM scene. Bodies are filled on one lattice, and a later one replaces any that it overlaps."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import torch
from pydantic import Field
from torch import Tensor

from difflab import storage
from difflab.simulators.mpm import shapes
from difflab.simulators.mpm.materials import DEFAULTS
from difflab.simulators.mpm.tools import Tool
from difflab.simulators.scene_files import ClockedScene, Friction, NonNegative, Number, Positive, Table, Vector

Corners = Annotated[list[Vector], Field(min_length=2, max_length=2)]
Label = Annotated[int, Field(ge=-1)]
_CONVEX = {"box"}, {"centre", "radius"}, {"capsule", "radius"}, {"cylinder", "radius"}
_IN_WORDS = "a 'box'; a 'centre', 'capsule' or 'cylinder' with a 'radius'"


class Matter(Table):
    """What a scene may say for all its bodies, and a body for itself."""

    material: Literal["corotated", "neo-hookean", "liquid", "plastic", "sand"] | None = None
    youngs_modulus: NonNegative | None = None
    poisson_ratio: Annotated[Number, Field(gt=-1, lt=0.5)] | None = None
    density: Positive | None = None
    yield_strain: NonNegative | None = None
    friction_angle: NonNegative | None = None
    viscosity: NonNegative | None = None
    muscle_strength: Number | None = None
    fibre: Vector | None = None


class Shaped(Table):
    box: Corners | None = None
    centre: Vector | None = None
    radius: Positive | None = None
    capsule: Corners | None = None
    cylinder: Corners | None = None

    def _given(self, *names: str) -> set[str]:
        return {name for name in (*Shaped.model_fields, *names) if getattr(self, name) is not None}

    def _solid(self) -> shapes.Convex:
        if ends := self.capsule or self.cylinder:
            return (shapes.Capsule if self.capsule else shapes.Cylinder)(ends[0], ends[1], self.radius or 0)
        return shapes.Box(*self.box) if self.box else shapes.Sphere(self.centre or (), self.radius or 0)


class Body(Shaped, Matter):
    picture: str | None = None
    points: Annotated[list[Vector], Field(min_length=1)] | None = None
    muscle: Label = -1
    part: Label | None = None

    @pydantic.model_validator(mode="after")
    def _has_one_shape(self) -> Self:
        if self._given("picture", "points") not in (*_CONVEX, {"box", "picture"}, {"points"}):
            raise ValueError(f"give each [[body]] {_IN_WORDS}; a 'picture' and 'box'; or 'points'.")
        return self

    def solid(self, folder: Path) -> shapes.Solid:
        if self.picture and self.box:
            return shapes.Silhouette(folder / storage.expanded(self.picture), *self.box)
        return self._solid()


class Obstacle(Shaped):
    point: Vector | None = None
    normal: Vector | None = None
    friction: Friction = 0.0

    @pydantic.model_validator(mode="after")
    def _has_one_shape(self) -> Self:
        if self._given("point", "normal") not in (*_CONVEX, {"point", "normal"}):
            raise ValueError(f"give each [[obstacle]] {_IN_WORDS}; or a 'point' and 'normal'.")
        return self

    def shape(self) -> shapes.Obstacle:
        return shapes.HalfSpace(self.point, self.normal) if self.point and self.normal else self._solid()


class ToolTable(Shaped):
    shape: list[Shaped] = Field(default_factory=list)
    friction: Friction | None = None
    density: Positive | None = None
    softness: NonNegative | None = None
    pivot: Vector | None = None
    angle: Number | Vector | None = None

    @pydantic.model_validator(mode="after")
    def _has_shapes(self) -> Self:
        if any(part._given() not in _CONVEX for part in self._parts()):
            raise ValueError(f"give each [[tool]], or each of its [[tool.shape]] tables, {_IN_WORDS}.")
        return self

    def _parts(self) -> list[Shaped]:
        return [self, *self.shape] if self._given() or not self.shape else self.shape

    def tool(self) -> Tool:
        properties = self.model_dump(exclude_none=True, exclude={"shape", *Shaped.model_fields})
        return Tool([part._solid() for part in self._parts()], **properties)


class MPMScene(ClockedScene, Matter):
    kind = "mpm"
    _shaping: ClassVar[tuple[str, ...]] = ("grid",)

    grid: Annotated[int, Field(ge=8)] = DEFAULTS["grid"]
    gravity: Number | Vector | None = None
    friction: Friction | None = None
    wall_friction: Friction | None = None
    body: Annotated[list[Body], Field(min_length=1)]
    obstacle: list[Obstacle] = Field(default_factory=list)
    tool: list[ToolTable] = Field(default_factory=list)

    def files(self) -> list[Path]:
        return [Path(body.picture) for body in self.body if body.picture]

    def keywords(self) -> dict[str, Any]:
        keywords = {k: v for k, v in super().keywords().items() if k not in ("body", "obstacle", "tool")}
        keywords["particles"], owner = self._particles(spacing=0.5 / self.grid)
        defaults = DEFAULTS | {"fibre": [0.0, 1.0, 0.0][: len(keywords["particles"][0])], "part": -1} | keywords
        for name in (*Matter.model_fields, "muscle", "part"):
            own = [getattr(body, name) for body in self.body]
            if any(value is not None for value in own):
                each = [defaults[name] if value is None else value for value in own]
                keywords[name] = [each[number] for number in owner]
        frictions = [obstacle.friction for obstacle in self.obstacle]
        keywords |= {"tools": [table.tool() for table in self.tool]} if self.tool else {}
        return keywords | {"obstacles": [o.shape() for o in self.obstacle], "obstacle_friction": frictions or 0.0}

    def _particles(self, spacing: float) -> tuple[Any, list[int]]:
        """Their places, and the number of each one's body."""
        filled: list[Tensor] = []
        for number, body in enumerate(self.body):
            corners = body.points or body.box or body.capsule or body.cylinder or [body.centre or []]
            if any(len(corner) != (filled[0].shape[1] if filled else len(corners[0])) for corner in corners):
                raise ValueError(f"'body[{number}]' mixes 2-D and 3-D. Give all points two numbers, or all three.")
            if body.points:
                filled.append(torch.tensor(body.points, dtype=torch.float64, device="cpu"))
                continue
            solid = body.solid(self._folder)
            filled = [points[~solid.contains(points + 1e-6 * spacing)] for points in filled]
            filled.append((solid._sites(spacing) + 0.5) * spacing)
            if (count := sum(map(len, filled))) > shapes.MAX_PARTICLES:
                raise ValueError(f"the bodies hold {count:,} particles; the limit is {shapes.MAX_PARTICLES:,}.")
        return torch.cat(filled).numpy(), [number for number, points in enumerate(filled) for _ in range(len(points))]

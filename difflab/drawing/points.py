"""Any simulator's points, with the shapes, links and surroundings that its parameters describe."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

import difflab as dl
from difflab.drawing.bodies import Array, flat
from difflab.drawing.canvas import BLUE, EARTH, GOLD, GREY, INK, PAPER, Canvas, Colour, mixed
from difflab.drawing.subject import Subject, array

_CORNERS = np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j]) / 2
_AROUND = np.exp(2j * np.pi * (np.arange(96) + 0.5) / 96)
_MOST_OUTLINED = 500  # points


@dataclasses.dataclass(frozen=True)
class Points:
    """On the page, whose points are complex numbers x + iy. An index of -1 is the world."""

    x: Array  # (frames, n)
    nearness: Array  # (frames, n), in 0..1
    angle: Array  # (frames, n)
    radius: Array  # (n,), zero for a mere dot
    box: Array  # (n,): width + i height, zero for a disc
    is_liquid: Array  # (n,)
    links: Array  # (m, 2)
    anchors: Array  # (m, 2)
    fixed: Array  # points of scenery
    ground: float | None
    walls: Array | None  # x0, y0, x1, y1
    hulls: list[list["_Hull"]]  # in each frame

    @classmethod
    def of(cls, subject: Subject, x: Tensor, angle: Tensor | None, states: Callable[[int], dl.State]) -> Self:
        """`x` is (frames, n, 2 or 3). What the simulator's `appearance` leaves out goes by its parameters' names."""
        count, is_flat, appearance = x.shape[1], x.shape[2] == 2, subject.appearance
        pairs = (own for own in subject.parameters.values() if not own.is_floating_point() and own.shape[1:] == (2,))
        links = appearance.get("links", next((ends for ends in pairs if ((ends >= 0) & (ends < count)).all()), []))
        links, ground = array(links).astype(int).reshape(-1, 2), subject.given("ground")

        def given(name: str, *shape: int) -> Array:
            found: Array | None = subject.given(name, *shape)
            return np.zeros(shape) if found is None else found

        depth = x[..., -1].numpy() * (not is_flat)
        nearest, deep = depth.max(), max(np.ptp(depth), 1e-12)
        shapes = (appearance["hulls"](states(frame)) if "hulls" in appearance else () for frame in range(len(x)))
        return cls(
            x=flat(x.numpy()) @ (1, 1j),
            nearness=1 - (nearest - depth) / deep,
            angle=angle.numpy() if angle is not None and angle.shape == x.shape[:2] else np.zeros(x.shape[:2]),
            radius=np.abs(given("radius", count)),
            box=given("box", count, 2) @ (1, 1j),
            is_liquid=given("is_liquid", count),
            links=links,
            anchors=given("link_anchors", len(links), 2, 2) @ (1, 1j),
            fixed=flat(subject.fixed_points(x.shape[2])) @ (1, 1j),
            ground=None if ground is None else float(ground) + _far_edge(x),
            walls=subject.walls() if is_flat else None,
            hulls=[[_Hull.of(points, colour, nearest, deep) for points, colour in frame] for frame in shapes],
        )

    def frames(self, side: int) -> Iterator[Image]:
        """From a camera that stands still, and sees the whole run."""
        low, high = self._bounds()
        extent = 1.1 * np.maximum(high - low, 0.35 * max((high - low).max(), 1e-9))
        width, height = (math.ceil(length) for length in extent * side * min(1.5 / extent[0], 1 / extent[1]))
        for frame in range(len(self.x)):
            canvas = Canvas((width, height), (low + high) / 2, extent[0])
            self._draw_scenery(canvas)
            self._draw_bodies(canvas, frame)
            yield canvas.picture()

    def _bounds(self) -> tuple[Array, Array]:
        reach = (self.radius + np.abs(self.box) / 2) * (1 + 1j)
        pins = self.anchors[self.links < 0]
        edges = [hull.outline for frame in self.hulls for hull in frame]
        seen = _pairs(np.concatenate([(self.x - reach).ravel(), (self.x + reach).ravel(), self.fixed, pins, *edges]))
        low, high = seen.min(0), seen.max(0)
        sides = [] if self.walls is None else list(zip((0, 1, 0, 1), self.walls, strict=True))
        near = 3 * (high - low).max()
        for axis, edge in sides + ([] if self.ground is None else [(1, self.ground)]):
            if low[axis] - near <= edge <= high[axis] + near:
                low[axis], high[axis] = min(low[axis], edge), max(high[axis], edge)
        return low, high

    def _draw_scenery(self, canvas: Canvas) -> None:
        (left, bottom), (right, top) = canvas.low, canvas.high
        if self.ground is not None and self.ground > bottom:
            canvas.polygon([(left, self.ground), (right, self.ground), (right, bottom), (left, bottom)], EARTH)
        if self.walls is not None:
            x0, y0, x1, y1 = self.walls.clip([left - 1, bottom - 1] * 2, [right + 1, top + 1] * 2)
            canvas.line([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)], GREY, 3)
        size = max(float(self.radius.min()), 4 * canvas.pixel)
        canvas.discs(_pairs(self.fixed), size, np.broadcast_to(GREY, (len(self.fixed), 3)))

    def _draw_bodies(self, canvas: Canvas, frame: int) -> None:
        x, turns = np.append(self.x[frame], 0), np.exp(1j * np.append(self.angle[frame], 0))
        for ends in x[self.links] + turns[self.links] * self.anchors:
            canvas.line(_pairs(ends), GREY, 1.5)
        outline = INK if len(x) <= _MOST_OUTLINED else None
        hulls = sorted(self.hulls[frame], key=lambda hull: -hull.nearness)
        for i in np.argsort(self.nearness[frame], kind="stable"):
            while hulls and hulls[-1].nearness < self.nearness[frame, i]:
                hulls.pop().draw(canvas)
            colour = self._colour(frame, i)
            if self.box[i]:
                corners = _CORNERS.real * self.box[i].real + 1j * _CORNERS.imag * self.box[i].imag
                canvas.polygon(_pairs(x[i] + turns[i] * corners), colour, INK)
            else:
                radius = max(self.radius[i], (3 if outline else 1.5) * canvas.pixel)
                is_outlined = radius > 5 * canvas.pixel and not self.is_liquid[i]
                canvas.disc(_pairs(x[i]), radius, colour, outline if is_outlined else None)
                if self.angle[-1, i] != self.angle[0, i]:
                    canvas.line(_pairs(x[i] + turns[i] * np.array([0, radius])), INK, 1)
        for hull in reversed(hulls):
            hull.draw(canvas)

    def _colour(self, frame: int, i: int) -> Colour:
        own = BLUE if self.is_liquid[i] else GOLD if self.radius[i] or self.box[i] else INK
        return mixed(PAPER, own, 0.35 + 0.65 * self.nearness[frame, i])


@dataclasses.dataclass(frozen=True)
class _Hull:
    """A convex shape on the page. In 3-D it is see-through, so that a cup shows what it holds."""

    outline: Array
    colour: Colour
    nearness: float
    opacity: float

    @classmethod
    def of(cls, given: Any, colour: Sequence[float], nearest: float, deep: float) -> Self:
        points = torch.as_tensor(given).detach().cpu().numpy()
        page, (red, green, blue) = flat(points) @ (1, 1j), (round(255 * share) for share in colour)
        outline = page[np.real(page * _AROUND[:, None]).argmax(1)]  # the farthest point in each direction
        if points.shape[1] == 2:
            return cls(outline, (red, green, blue), math.inf, 1)
        return cls(outline, (red, green, blue), 1 - (nearest - points[:, 2].mean()) / deep, 0.3)

    def draw(self, canvas: Canvas) -> None:
        canvas.polygon(_pairs(self.outline), self.colour, mixed(self.colour, INK, 0.5), self.opacity)


def _pairs(points: Any) -> Array:
    return np.stack([np.real(points), np.imag(points)], axis=-1)


def _far_edge(x: Tensor) -> float:
    """How far up the page a level ground's far edge lies."""
    return float(flat(np.array([0, 0, float(x[..., 2].min())]))[1]) if x.shape[2] == 3 else 0.0

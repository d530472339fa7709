"""Bodies on a ground, seen from the side, or in 3-D from above and to one side."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from difflab.drawing.canvas import EARTH, GOLD, GREEN, GREY, INK, PAPER, Canvas, mixed, signed

Array = NDArray[Any]

_SIZE = 720, 240
_TRAIL = 4  # poses in a still picture
_ON_PAGE = np.array([[1, 0], [0, 1], [-0.45, -0.35]])  # where x, y and z go: z comes toward the viewer


@dataclasses.dataclass(frozen=True)
class Motion:
    """A recorded run. Subclasses draw the body."""

    x: Array  # (frames, n, 2 or 3)
    actions: Array  # (frames, springs)
    springs: Array  # (springs, 2)
    ground: float | None
    length: float  # of the body, which is the unit of the marks on the ground

    def draw(self, canvas: Canvas, frame: int) -> None:
        raise NotImplementedError

    def picture(self) -> Image:
        """The first pose and the last, with fainter ones between where there is room."""
        travel = float(np.ptp(self.x[..., 0].mean(1)))
        width = max(travel + 2 * self.length, self._least_width())
        canvas = self._scenery(float(self.x[..., 0].min() + self.x[..., 0].max()) / 2, width)
        poses = int(np.clip(1 + travel / self.length, 2, _TRAIL))
        for pose, frame in enumerate(np.linspace(0, len(self.x) - 1, poses).astype(int)):
            canvas.strength = 1 if pose == poses - 1 else 0.3
            self.draw(canvas, frame)
        return canvas.picture()

    def frames(self) -> Iterator[Image]:
        """The camera moves only once the body nears the picture's edge."""
        width = self._least_width()
        middle, slack = float(self.x[0, :, 0].mean()), max(width / 2 - 1.2 * self.length, 0)
        for frame, centre in enumerate(self.x[..., 0].mean(1)):
            middle = float(np.clip(middle, centre - slack, centre + slack))
            canvas = self._scenery(middle, width)
            self.draw(canvas, frame)
            yield canvas.picture()

    def _floor(self) -> float:
        return float(self.x[0, :, 1].min()) - self.length / 2 if self.ground is None else self.ground

    def _least_width(self) -> float:
        height = float(self.x[0, :, 1].max() - self._floor())
        depth = -_ON_PAGE[2, 1] * float(np.ptp(self.x[..., 2])) if self.x.shape[2] == 3 else 0
        return max(4 * self.length, (2.2 * height + 1.3 * depth) * _SIZE[0] / _SIZE[1])

    def _scenery(self, middle: float, width: float) -> Canvas:
        floor, is_3d = self._floor(), self.x.shape[2] == 3
        depths = [self.x[..., 2].min() - self.length / 2, self.x[..., 2].max() + self.length / 4] if is_3d else [0, 0]
        far, near = (np.array([0, floor, z]) @ _ON_PAGE for z in depths)
        canvas = Canvas(_SIZE, (middle + (far[0] + near[0]) / 2, near[1] + 0.38 * width * _SIZE[1] / _SIZE[0]), width)
        (left, bottom), right, start = canvas.low, canvas.high[0], float(self.x[0, :, 0].mean())
        if self.ground is not None:
            canvas.polygon([(left, far[1]), (right, far[1]), (right, bottom), (left, bottom)], EARTH)
        stride = math.ceil(width / self.length / 16)
        first = math.floor((left - start) / self.length / stride) - 1
        for mark in range(first * stride, math.ceil((right - start) / self.length) + 2, stride):
            across = np.array([start + mark * self.length, 0])
            canvas.line([far + across, near + across - (0, 6 * canvas.pixel)], GREY, 1)
            canvas.text(near + across - (0, 16 * canvas.pixel), str(mark))
        return canvas


def flat(points: Array) -> Array:
    return points @ _ON_PAGE if points.shape[-1] == 3 else points


class SpringMotion(Motion):
    """A muscle is blue while it shortens and red while it lengthens."""

    def draw(self, canvas: Canvas, frame: int) -> None:
        x, ends = self.x[frame], self.x[frame][self.springs]
        nearness = np.ones(len(ends))
        if x.shape[1] == 3:
            depths = ends[..., 2].mean(1)
            nearness = 0.45 + 0.55 * (depths - x[:, 2].min()) / max(np.ptp(x[:, 2]), 1e-9)
            if self.ground is not None and canvas.strength == 1:
                for shadow in flat(ends * (1, 0, 1) + (0, self.ground, 0)):
                    canvas.line(shadow, mixed(EARTH, INK, 0.15), 4)
        for k in np.argsort(nearness, kind="stable"):
            canvas.line(flat(ends[k]), mixed(PAPER, signed(self.actions[frame, k]), nearness[k]), 2.5 * nearness[k])
        for point in flat(x):
            canvas.disc(point, 2.5 * canvas.pixel, INK)


@dataclasses.dataclass(frozen=True)
class RigidMotion(Motion):
    """An index of -1 is the world."""

    angle: Array  # (frames, n)
    half_size: Array  # (n, 2), zero for a disc
    radius: Array  # (n,), zero for a box
    layer: Array  # (n,): higher ones are drawn in front
    spring_anchors: Array  # (springs, 2, 2)
    joints: Array
    joint_anchors: Array

    def draw(self, canvas: Canvas, frame: int) -> None:
        def placed(body: Any, local: Array) -> Array:
            centre, angle = np.append(self.x[frame] @ (1, 1j), 0)[body], np.append(self.angle[frame], 0)[body]
            point = centre + np.exp(1j * angle) * (local @ (1, 1j))
            return np.stack([point.real, point.imag], axis=-1)

        for body in np.argsort(self.layer, kind="stable"):
            colour, radius = mixed(PAPER, GREEN if self.layer[body] % 2 else GOLD, 0.7), self.radius[body]
            if radius:
                canvas.disc(self.x[frame, body], radius, colour, INK)
                canvas.line(placed(body, np.array([[0, 0], [radius, 0]])), INK, 1)
            else:
                corners = self.half_size[body] * np.array([[1, 1], [-1, 1], [-1, -1], [1, -1]])
                canvas.polygon(placed(body, corners), colour, INK)
        for pair, anchors, action in zip(self.springs, self.spring_anchors, self.actions[frame], strict=True):
            for body, anchor in zip(pair[pair >= 0], anchors[pair >= 0], strict=True):  # a strut, if it lies outside
                canvas.line(
                    placed(body, np.stack([anchor.clip(-self.half_size[body], self.half_size[body]), anchor])), INK, 1.5
                )
            canvas.line(placed(pair, anchors), signed(action), 3)
        for pin in placed(self.joints, self.joint_anchors):
            canvas.disc(pin[0], 3 * canvas.pixel, INK)

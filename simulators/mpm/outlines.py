"""Obstacles and tools for films: each convex piece as points on its surface."""

import dataclasses
import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import normalize

import difflab as dl
from difflab.simulators.mpm import solid_tables, solids
from difflab.simulators.mpm.shapes import Kind
from difflab.simulators.mpm.tools import Toolkit

Hull = tuple[Tensor, tuple[float, float, float]]
_OBSTACLE, _DRIVEN, _FREE = (0.59, 0.6, 0.63), (0.86, 0.36, 0.3), (0.3, 0.66, 0.45)


@dataclasses.dataclass(eq=False)
class Hulls:
    """From a state to the solids of its first environment. Half-spaces have no bounds, and are left out."""

    kit: Toolkit
    obstacles: tuple[Tensor, Tensor, Tensor]  # as `shapes.described` gives them
    values: Mapping[str, Tensor]

    def __call__(self, state: dl.State) -> list[Hull]:
        kit, found = self.kit, [(points, _OBSTACLE) for points in self._of_obstacles]
        if kit:
            turns = rotations(getattr(state, kit.turn)[0])
            for tool, points in zip(kit.owners, self._of_tools, strict=True):
                found.append((state.tool_x[0, tool] + points @ turns[tool].T, _FREE if kit.is_free[tool] else _DRIVEN))
        return found

    @functools.cached_property
    def _of_obstacles(self) -> Tensor:
        kinds, ends, radii = (array[self.obstacles[0] != Kind.HALF_SPACE] for array in self.obstacles)
        return _surfaces(kinds, solids.pieces_of(kinds, ends, radii))

    @functools.cached_property
    def _of_tools(self) -> Tensor:
        return _surfaces(*solid_tables.tool_pieces(self.kit, self.values))


def rotations(turns: Tensor) -> Tensor:
    """The matrices of angles, (k,), or quaternions, (k, 4)."""
    if turns.dim() == 1:
        return torch.stack([turns.cos(), -turns.sin(), turns.sin(), turns.cos()], 1).view(-1, 2, 2)
    eye, (real, axis) = torch.eye(3).to(turns), normalize(turns, dim=1).split([1, 3], 1)
    cross = torch.linalg.cross(eye[None], axis[:, None])
    return torch.add(eye, real[..., None] * cross + cross @ cross, alpha=2)


def _surfaces(kinds: Tensor, pieces: solids.Pieces) -> Tensor:
    """(m, points, D): of each piece, the farthest point in each of many directions."""
    centre, axes, half, radius = (own[0] for own in pieces)
    around = 2 * math.pi / 48 * (torch.arange(48).to(half) + 0.5)
    outward = torch.stack([around.cos(), around.sin()], 1)
    corner = outward.sign()
    if half.shape[1] == 3:
        along, ring = outward[:24:2, None, :1].expand(-1, 24, -1), outward[::2].expand(12, -1, -1)
        rim = torch.cat([along.sign(), ring], 2).flatten(0, 1)
        outward = torch.cat([along, (1 - along**2).sqrt() * ring], 2).flatten(0, 1)
        corner = torch.where(kinds[:, None, None] == Kind.CYLINDER, rim, outward.sign())
    return centre[:, None] + (corner * half[:, None] + radius[:, None, None] * outward) @ axes.mT

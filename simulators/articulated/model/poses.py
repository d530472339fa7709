"""A robot's pose in qpos0, in torch, for what `derive` makes of it. Any other pose comes from the stages."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from difflab.simulators.articulated.dynamics.tree import BALL, FREE
from difflab.simulators.articulated.model.quaternions import product, rotated
from difflab.simulators.articulated.model.topology import Tables


def like(example: Tensor, array: Any) -> Tensor:
    return torch.as_tensor(array, dtype=example.dtype, device=example.device)


def offsets(t: Tables, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Each link's place and quaternion in its parent's frame, before its joint moves it."""
    bodies, example = t["_link_body"], values["body_pos"]
    is_offset = like(example, bodies > 0)[:, None]  # the world stays put, whatever its parameters
    turn = normalize(values["body_quat"], dim=-1)[:, bodies]
    return is_offset * example[:, bodies], torch.lerp(like(example, [1, 0, 0, 0]), turn, is_offset)


def reference_poses(t: Tables, place: Tensor, turn: Tensor) -> tuple[Tensor, Tensor]:
    """Each link's in the world, (batch, links, 3 or 4), from their `offsets`."""
    place, turn = _jointed(t, place, turn)
    parents = t["link_parent"]
    for _ in range(t["_doublings"]):  # each round reaches twice as far up the tree
        above = turn[..., parents, :]
        place, turn, parents = place[..., parents, :] + rotated(above, place), product(above, turn), parents[parents]
    return place, turn


def _jointed(t: Tables, place: Tensor, turn: Tensor) -> tuple[Tensor, Tensor]:
    """In qpos0 no hinge or slide has moved. A free joint has a pose of its own, and a ball may have been turned."""
    kind, anchor = t["link_kind"][:, None], like(place, t["link_anchor"])
    own = t["_q0"][np.minimum(t["link_qpos"][:, None] + np.arange(7), len(t["_q0"]) - 1)]
    joint = np.select([kind == FREE, kind == BALL], [own[:, 3:], own[:, :4]])
    joint[~joint.any(1), 0] = 1  # as in MuJoCo, all zeros are no rotation
    joint, is_free = normalize(like(turn, joint), dim=-1), torch.as_tensor(kind == FREE, device=place.device)
    moved = place + rotated(turn, anchor - rotated(joint, anchor))
    return torch.where(is_free, like(place, own[:, :3]), moved), torch.where(is_free, joint, product(turn, joint))

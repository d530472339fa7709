"""Forward kinematics in torch, for rewards, films, and what follows from a robot's pose in qpos0."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from difflab.simulators.articulated.dynamics.tree import BALL, FREE, HINGE, SLIDE
from difflab.simulators.articulated.model.quaternions import product, rotated
from difflab.simulators.articulated.model.topology import Tables


def like(example: Tensor, array: Any) -> Tensor:
    return torch.as_tensor(array, dtype=example.dtype, device=example.device)


def coordinates(state: Any) -> Tensor:
    """Of a state or a trajectory: `qpos`, and then each mocap body's place and quaternion."""
    if not hasattr(state, "mocap_pos"):
        return torch.as_tensor(state.qpos)
    return torch.cat([state.qpos, torch.cat([state.mocap_pos, state.mocap_quat], -1).flatten(-2)], -1)


def offsets(t: Tables, values: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Each link's place and quaternion in its parent's frame, before its joint moves it."""
    bodies, example = t["_link_body"], values["body_pos"]
    is_offset = like(example, bodies > 0)[:, None]  # the world stays put, whatever its parameters
    turn = normalize(values["body_quat"], dim=-1)[:, bodies]
    return is_offset * example[:, bodies], torch.lerp(like(example, [1, 0, 0, 0]), turn, is_offset)


def link_poses(t: Tables, place: Tensor, turn: Tensor, qpos: Tensor) -> tuple[Tensor, Tensor]:
    """From their `offsets`, (..., links, 3 or 4)."""
    place, turn = _jointed(t, place, turn, qpos)
    parents = t["link_parent"]
    for _ in range(t["_doublings"]):  # each round reaches twice as far up the tree
        above = turn[..., parents, :]
        place, turn, parents = place[..., parents, :] + rotated(above, place), product(above, turn), parents[parents]
    return place, turn


def _jointed(t: Tables, place: Tensor, turn: Tensor, qpos: Tensor) -> tuple[Tensor, Tensor]:
    kind, axis, anchor = t["link_kind"][:, None], like(qpos, t["link_axis"]), like(qpos, t["link_anchor"])
    is_free, is_ball, slides, turns = (
        torch.as_tensor(kind == own, device=qpos.device) for own in (FREE, BALL, SLIDE, HINGE)
    )
    own = qpos[..., np.minimum(t["link_qpos"][:, None] + np.arange(7), qpos.shape[-1] - 1)]
    travel = own[..., :1] - like(qpos, t["link_zero"])[:, None]
    half = turns * travel / 2
    hinge = torch.cat([half.cos(), half.sin() * axis], -1)
    joint = normalize(torch.where(is_free, own[..., 3:], torch.where(is_ball, own[..., :4], hinge)), dim=-1)
    joint = joint + (joint == 0).all(-1, keepdim=True) * like(joint, [1, 0, 0, 0])  # as in MuJoCo
    moved = place + rotated(turn, slides * travel * axis + anchor - rotated(joint, anchor))
    return torch.where(is_free, own[..., :3], moved), torch.where(is_free, joint, product(turn, joint))

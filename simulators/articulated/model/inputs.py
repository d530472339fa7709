"""What a robot's action and its state are made of, under the names of MuJoCo's `MjData`."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import difflab as dl
from difflab import arguments
from difflab.simulators.articulated.model.loading import Model

_NAMES = "ctrl", "mocap_pos", "mocap_quat", "qfrc_applied", "xfrc_applied"
_IN_KEYFRAME = {
    "qpos": "qpos",
    "qvel": "qvel",
    "act": "act",
    "mocap_pos": "mpos",
    "mocap_quat": "mquat",
    "ctrl": "ctrl",
}


def mocap_bodies(m: Model) -> Any:
    return np.flatnonzero(m.body_mocapid >= 0)


def checked(m: Model, inputs: Sequence[str]) -> tuple[str, ...]:
    if isinstance(inputs, str) or not isinstance(inputs, Sequence):
        raise TypeError(f'inputs is a tuple of names, such as ("ctrl",) or ("ctrl", "mocap_pos"), not {inputs!r}.')
    for name in inputs:
        arguments.one_of("input", name, _NAMES)
        if inputs.count(name) > 1:
            raise ValueError(f"inputs has {name!r} more than once. Name each part of the action once.")
        if name.startswith("mocap") and not len(mocap_bodies(m)):
            raise ValueError(f'inputs has {name!r}, but the model has no mocap body. Give a body mocap="true".')
    return tuple(inputs)


def sizes(m: Model) -> dict[str, int]:
    """Of the action's parts, in their order."""
    mocaps = len(mocap_bodies(m))
    counts = len(m.actuator_ctrlrange), 3 * mocaps, 4 * mocaps, len(m.dof_jntid), 6 * len(m.body_mass)
    return {name: counts[_NAMES.index(name)] for name in m.inputs}


def offsets(m: Model) -> dict[str, int]:
    """Where each part of the action begins."""
    return dict(zip(m.inputs, itertools.accumulate(sizes(m).values(), initial=0), strict=False))


def action_bounds(m: Model) -> Any:
    """A row for each number of the action."""
    unbounded = -math.inf, math.inf
    controls = np.where(m.actuator_ctrllimited[:, None], m.actuator_ctrlrange, unbounded)
    known: dict[str, Any] = {"ctrl": controls, "mocap_quat": (-1, 1)}
    parts = [np.broadcast_to(known.get(name, unbounded), (size, 2)) for name, size in sizes(m).items()]
    return np.concatenate([np.zeros((0, 2)), *parts])


def holding_mocap(m: Model, state: dl.State, action: Tensor | None = None) -> Tensor:
    """An action, by default zero, with the state's poses of mocap bodies in place of its own."""
    counts = list(sizes(m).values())
    action = state.qpos.new_zeros(len(state.qpos), sum(counts)) if action is None else action
    if not any(name.startswith("mocap") for name in m.inputs):
        return action
    turns = torch.nn.functional.normalize(state.mocap_quat, dim=-1)  # to be within the range
    poses = {"mocap_pos": state.mocap_pos.flatten(1), "mocap_quat": turns.flatten(1)}
    return torch.cat([poses.get(name, own) for name, own in zip(m.inputs, action.split(counts, 1), strict=True)], 1)


def default_state(m: Model) -> dict[str, Any]:
    """Besides `qpos` and `qvel`, only the fields that this robot needs."""
    mocaps = mocap_bodies(m)
    samples = m.actuator_history[:, 0].max(initial=0) if "actuator_delay" in m.optional else 0
    others = {
        "act": np.zeros(m.actuator_actnum.sum()),
        "mocap_pos": m.body_pos[mocaps],
        "mocap_quat": m.body_quat[mocaps],
        "ctrl_history": np.zeros((len(m.actuator_ctrlrange), samples)),
    }
    needed = {name: field for name, field in others.items() if field.size}
    return {"qpos": m.qpos0, "qvel": np.zeros(len(m.dof_jntid))} | needed


def keyframe_number(names: Sequence[str], keyframe: str | int) -> int:
    if not names:
        raise ValueError("The model has no keyframe. Add a <key> to it, or give the fields, as in qpos=.")
    if isinstance(keyframe, str):
        arguments.one_of("keyframe", keyframe, [name for name in names if name])
        return names.index(keyframe)
    if arguments.count("keyframe", keyframe, least=0) >= len(names):
        raise ValueError(f"keyframe must be a name, or a number from 0 to {len(names) - 1}, not {keyframe}.")
    return keyframe


def _keyframe(m: Model, keyframe: str | int) -> dict[str, Any]:
    """Its arrays, flat."""
    number = keyframe_number(m.names["key"], keyframe)
    return {name: getattr(m, f"key_{own}")[number] for name, own in _IN_KEYFRAME.items()}


def keyframe_state(m: Model, keyframe: str | int) -> dict[str, Any]:
    stored = _keyframe(m, keyframe)
    return {name: stored[name].reshape(field.shape) for name, field in default_state(m).items() if name in stored}


def keyframe_action(m: Model, keyframe: str | int) -> Any:
    stored = _keyframe(m, keyframe)
    return np.concatenate([np.zeros(0), *(stored.get(name, np.zeros(size)) for name, size in sizes(m).items())])

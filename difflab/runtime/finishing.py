"""Runs a stage's `finish=`, which gives a parameter its gradient from whole histories."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from difflab import torch_internals
from difflab.program.program import Slot, Workspace, locate, missing_field, tangent_slot
from difflab.program.stages import Sweep
from difflab.runtime.layout import OfTangents
from difflab.runtime.torch_stage import Gradients, TensorSet, frames_of


def finished_gradients(
    finish: Callable[..., Tensor], sweep: Sweep, slot: Slot, run: Workspace, gradients: Mapping[Slot, Tensor]
) -> dict[Slot, Tensor]:
    """Of the parameter `slot`, and in a run with tangents, of its tangent too."""
    if not run.program.has_tangents:
        return {slot: _finished_gradient(finish, sweep, slot, run, gradients)}
    with torch_internals.forward_mode_inside_op():
        run = run._replace(arrays=_Duals(run.arrays, OfTangents(run.arrays)))
        found = _finished_gradient(finish, sweep, slot, run, _Duals(OfTangents(gradients), gradients))
        tangent = torch_internals.tangent_of(found)
    found = found.detach()
    return {slot: torch.zeros_like(found) if tangent is None else tangent, tangent_slot(slot): found[:, None]}


class _Duals(Mapping[Slot, Tensor]):
    def __init__(self, values: Mapping[Slot, Tensor], tangents: Mapping[Slot, Tensor]) -> None:
        self._values, self._tangents = values, tangents

    def __getitem__(self, slot: Slot) -> Tensor:
        value = self._values[slot]
        return forward_ad.make_dual(value.clone(), self._tangents[slot].clone()) if slot in self._tangents else value

    def __contains__(self, slot: object) -> bool:
        return slot in self._values

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _finished_gradient(
    finish: Callable[..., Tensor], sweep: Sweep, slot: Slot, run: Workspace, gradients: Mapping[Slot, Tensor]
) -> Tensor:
    def frames(arrays: Mapping[Slot, Tensor], constants: Mapping[str, object]) -> list[TensorSet]:
        def get(frame: str, name: str) -> Any:
            if frame == "p" and name in constants:
                return constants[name]
            found = locate(arrays, frame, name)
            if found is None:
                raise ValueError(f"finish= of stage {sweep.stage.name} {missing_field(list(arrays), frame, name)}")
            if any(field.is_transient and field.name == name for field in run.program.scratch) and frame == "now":
                raise ValueError(
                    f"finish= of stage {sweep.stage.name} needs the history of {name}, which is transient."
                )
            if found.role == "state":
                return arrays[found][:, 1:] if frame == "next" else arrays[found][:, :-1]
            return arrays[found]

        def refuse(frame: str, name: str, _: Any) -> None:
            raise ValueError(f"finish= of stage {sweep.stage.name} assigns {frame}.{name}. Return the gradient.")

        return frames_of(sweep, get, refuse)

    named = dict(run.program.options + sweep.integers + sweep.constants, dt=run.dt)
    found, own = finish(*frames(run.arrays, named), Gradients(*frames(gradients, {}))), run.arrays[slot].shape
    if not isinstance(found, Tensor) or found.shape not in (own, (run.actions.shape[0], *own[1:])):
        raise ValueError(f"finish= of stage {sweep.stage.name} must return a tensor of shape {tuple(own)}.")
    return found if found.shape == own else found.sum(0, keepdim=True)

"""What difflab's own launcher does within a launch, done between Taichi's: a `Repeat`, and a solve's substitution."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from torch import Tensor

from difflab.program.program import Slot, Workspace
from difflab.program.stages import IS_REPEATING
from difflab.runtime.element_group import ElementGroup

_Group = TypeVar("_Group")


class Rounds:
    """The repeated groups of a `Repeat`. An environment that has finished skips their stages."""

    def __init__(self, groups: Sequence[ElementGroup], run: Workspace) -> None:
        self.first, self._groups, self._is_going = groups[0].first, groups, run.view(f"now.{IS_REPEATING}", 0)

    def forward(self, start: int, stop: int) -> None:
        while self._is_going.any():
            for group in self._groups:
                group.forward(start, stop)

    def backward(self, gradients: Mapping[Slot, Tensor], start: int, stop: int) -> None:
        """Bookkeeping has no adjoint."""


def in_rounds(groups: Sequence[_Group], run: Workspace) -> list[_Group | Rounds]:
    joined: list[_Group | Rounds] = []
    for is_repeated, some in itertools.groupby(groups, lambda g: isinstance(g, ElementGroup) and g.first.is_repeated):
        members: list[Any] = list(some)
        joined += [Rounds(members, run)] if is_repeated else members
    return joined


class Substitution:
    """The stages of a solve that run forwards in the backward pass, and see its gradients."""

    def __init__(self, groups: Sequence[ElementGroup], run: Workspace, gradients: Mapping[Slot, Tensor]) -> None:
        bound = [dataclasses.replace(group, gradients=gradients) for group in groups]
        self.first, self._groups = groups[0].first, in_rounds(bound, run)

    def backward(self, gradients: Mapping[Slot, Tensor], start: int, stop: int) -> None:
        for group in self._groups:
            group.forward(start, stop)

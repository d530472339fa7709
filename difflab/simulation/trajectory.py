"""What a rollout returns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from difflab import migration
from difflab.program.run_parameters import RunParameters
from difflab.program.state import State, make_state, summary


class Trajectory:
    """The kept states of a rollout. `path[i]` is one of them, and `path[-1]` continues the run.

    Attributes:
        <field>: Each state field by name, (frames, batch, ...).
        steps: The clock of each frame, (frames,), on the CPU.
        actions: The action of every step, kept or not, (steps, batch, action_size).
        previous_actions: The action before each of those. The first of an episode counts as its own.
        memory: A recurrent policy's hidden state after the last step, or None.
        extras: What else the policy returned, in order, each stacked over every step.

    It and its states remember the parameters of the rollout, which `dl.parameters_of` gives.
    """

    def __init__(
        self,
        fields: Mapping[str, Tensor],
        clocks: Sequence[int],
        actions: Tensor,
        memory: Any,
        extras: tuple[Any, ...] = (),
        parameters: RunParameters | None = None,
        action_before: Tensor | None = None,
    ) -> None:
        """`action_before` is that of the step before the first, and NaN in an environment that has taken none."""
        self._run_parameters, self._action_before = parameters, action_before
        self._names, self._clocks = tuple(fields), clocks
        self.actions, self.memory, self.extras = actions, memory, extras
        self._steps: Tensor | None = None
        for name, field in fields.items():
            setattr(self, name, field)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migration.trajectory_state(state))

    @property
    def steps(self) -> Tensor:
        if self._steps is None:
            self._steps = torch.tensor(self._clocks, device="cpu")
        return self._steps

    @property
    def previous_actions(self) -> Tensor:
        first, before = self.actions[:1], self._action_before
        first = first if before is None else torch.where(before.isnan(), first, before)
        return torch.cat([first, self.actions[:-1]])

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Tensor: ...

    def __len__(self) -> int:
        return len(self._clocks)

    def __getitem__(self, frame: int) -> State:
        if isinstance(frame, slice):
            raise TypeError(f"A trajectory gives one state at a time. Slice a field: path.{self._names[0]}[a:b].")
        if isinstance(frame, str):
            raise TypeError(f"A trajectory's index is a frame's number. Its fields are attributes: path.{frame}.")
        fields = {name: getattr(self, name)[frame] for name in self._names}
        return make_state(fields, self._clocks[frame], self._run_parameters)

    def __iter__(self) -> Iterator[State]:
        return (self[frame] for frame in range(len(self)))

    def __repr__(self) -> str:
        fields = summary({name: getattr(self, name) for name in self._names})
        return f"Trajectory(steps {int(self.steps[0])} to {int(self.steps[-1])}, {fields})"

"""Gives a program's capacities their sizes, and repeats with larger ones a launch that outgrows them."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from difflab.program.capacity import Capacity
from difflab.program.program import Alarm, Program
from difflab.program.state import State, make_state
from difflab.runtime.divergence import OutgrownError
from difflab.simulation.executors.executors import Executor

_GROWTH = 1.2  # from one size to the next. There are few, since each has plans of its own.
_SPARE = 8  # all of a capacity is cleared at every substep


class GrowingExecutor(Executor):
    def __init__(self, program: Program, expected: Mapping[str, int], make: Callable[[Program], Executor]) -> None:
        self._program, self._make, self._sizes = program, make, dict[str, int]()
        self._grow(expected)
        self._chosen: dict[tuple[int, int], Executor] = {}  # a checkpointed segment must repeat its shapes
        self.bytes_per_step, self.longest_launch = self._latest.bytes_per_step, self._latest.longest_launch
        self.stops_itself = self._latest.stops_itself

    def advance(self, state: State, actions: Tensor, every: int) -> dict[str, Tensor]:
        def run(executor: Executor) -> dict[str, Tensor]:
            is_too_long = len(actions) > 2 * executor.longest_launch
            return (self._in_halves if is_too_long else executor.advance)(state, actions, every)

        return self._with_enough((state.clock, len(actions)), run)

    def step(self, state: State, action: Tensor) -> dict[str, Tensor]:
        return self._with_enough((state.clock, 1), lambda executor: executor.step(state, action))

    def _with_enough(self, key: tuple[int, int], run: Callable[[Executor], dict[str, Tensor]]) -> dict[str, Tensor]:
        while True:
            try:
                return run(self._chosen.setdefault(key, self._latest))
            except OutgrownError as error:
                self._grow(error.needed)
                del self._chosen[key]

    def _grow(self, needed: Mapping[str, int]) -> None:
        for name, count in needed.items():
            size = math.ceil(_GROWTH ** math.ceil(math.log(_GROWTH * count + _SPARE, _GROWTH)))
            self._sizes[name] = max(size, self._sizes.get(name, 0))
        self._latest = self._make(self._program.memo.call(_with_capacities, self._program, tuple(self._sizes.items())))

    def _in_halves(self, state: State, actions: Tensor, every: int) -> dict[str, Tensor]:
        """For a launch that was cut to fit in memory when the capacities were smaller."""
        half = len(actions) // every // 2 * every or len(actions) // 2
        first = self.advance(state, actions[:half], min(every, half))
        if self.stops_itself and every <= half:
            return first  # the caller asks `until` about its end
        middle = make_state({name: first[name][-1] for name in self._program.state}, state.clock + half)
        second = self.advance(middle, actions[half:], min(every, len(actions) - half))
        joined = [name for name in second if every <= half or name not in self._program.state]
        return second | {name: torch.cat([first[name], second[name]]) for name in joined}


def _with_capacities(program: Program, capacities: tuple[tuple[str, int], ...]) -> Program:
    def whole(sizes: Iterable[Any]) -> tuple[int, ...]:
        return tuple(n.scale * dict(capacities)[n.count] + n.offset if isinstance(n, Capacity) else n for n in sizes)

    return dataclasses.replace(
        program,
        scratch=tuple(dataclasses.replace(field, shape=whole(field.shape)) for field in program.scratch),
        sweeps=tuple(dataclasses.replace(sweep, extent=whole(sweep.extent)) for sweep in program.sweeps),
        alarms=(*(Alarm(name, "", capacity=size) for name, size in capacities), *program.alarms),
    )

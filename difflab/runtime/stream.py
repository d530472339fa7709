"""`Advance` for a step that is one native launch, which then needs almost no Python. See `stream_layout.py`.

Its checks leave too little to say what went wrong. So a run that trips one is repeated the plain way, which raises.
"""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Container, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from difflab.compiler.cpu.launcher import thread_count
from difflab.compiler.cpu.schedule import address, word
from difflab.compiler.frontend import runtime
from difflab.compiler.ir.nodes import UnsupportedError
from difflab.errors import SimulationError
from difflab.program.program import TIMELESS, Program, Slot, Workspace
from difflab.runtime import buffers, divergence, planning
from difflab.runtime.advance import Advance
from difflab.runtime.array_group import finished_gradient
from difflab.runtime.kernels.kernel import Faults
from difflab.runtime.stages.native_stage import Shaped
from difflab.runtime.stream_layout import IS_FILLED, StreamLayout, layout_of
from difflab.torch_ops.bridge import Call

_PARTS, _WORTH_PARTS = 8, 2**22  # of a launch, and its bytes


@functools.lru_cache(maxsize=1024)
def can_stream(program: Program) -> bool:
    plan = planning.plan(program, "native")
    is_plain = all(sweep.stage.kind != "array" and not sweep.marked for sweep in program.sweeps)
    return is_plain and len(plan.forward) == len(plan.backward) == 1


class _NeedsHistoryError(Exception):
    """The forward pass went the plain way, a check has tripped, or a finishing step wants a gradient that is gone."""


@dataclasses.dataclass(frozen=True)
class Stream(Advance):
    """Its last output is the memory of all its histories."""

    def layout(self, call: Call) -> StreamLayout:
        assert self.survey is not None
        inputs = tuple([(tensor.dtype, tensor.shape) for tensor in call.inputs])
        if call.wants_gradient is None:  # a compiler's sizes may be symbols
            inputs = tuple((dtype, torch.Size(map(int, shape))) for dtype, shape in inputs)
        return layout_of(self.program, self.survey, inputs, int(call.integers[1]), thread_count())

    def allocate(self, call: Call) -> list[Tensor]:
        layout, like = self.layout(call), call.inputs[0]
        allocate = buffers.zeros if call.wants_gradient is None else buffers.empty  # a graph's outputs must repeat
        memory = allocate([layout.memory_bytes // 4], torch.int32, like)
        return [*(buffers.empty(shape, dtype, like) for dtype, shape in layout.results), memory]

    def forward(self, call: Call, outputs: Sequence[Tensor]) -> None:
        runtime.check_not_forked()
        layout = self.layout(call)
        try:
            is_done = self._streamed(call, layout, outputs)
        except UnsupportedError:
            is_done = False
        layout.survey.check_forward((), bool(call.wants_gradient))
        outputs[-1][IS_FILLED] = is_done
        if not is_done:
            for result, found in zip(outputs[:-1], self._plainly(call)[1], strict=False):
                result.copy_(found)

    def _streamed(self, call: Call, layout: StreamLayout, outputs: Sequence[Tensor]) -> bool:
        """Whether no check tripped. A launch that may outgrow its room goes in parts, so that less of it is in vain."""
        words, may_grow = [*self.words(call), *map(address, outputs)], self.program.may_grow
        length = max(1, -(-layout.substeps // (_PARTS if may_grow and layout.memory_bytes > _WORTH_PARTS else 1)))
        for start in range(0, max(layout.substeps, 1), length):
            if layout.forward.run(words, start, stop := min(start + length, layout.substeps)):
                self._check_room(call, layout, outputs[-1], stop)
                return False
        return True

    def _check_room(self, call: Call, layout: StreamLayout, memory: Tensor, stop: int) -> None:
        """Outgrowing a capacity is no mistake, and must not cost a plain run and its kernels."""
        views = _Views(layout.arrays, {}, memory, layout.batch, layout.arrays)
        counts = {slot: views[slot][:, :stop] for slot in (Slot("scratch", a.name) for a in self.program.alarms)}
        arrays = collections.ChainMap(counts, views)  # type: ignore[arg-type]
        run = Workspace(self.program, arrays, call.integers[0], call.reals[0] / self.program.substeps, call.notes)
        histories = {name: views[Slot("state", name)][:, : stop + 1] for name in self.program.advanced}
        with contextlib.suppress(SimulationError):
            divergence.check_run(histories, run, call.reals[1], Faults(memory.device))

    def backward(
        self, call: Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        try:
            return self._streamed_back(call, outputs[-1], seeds, tuple(wanted))
        except (UnsupportedError, _NeedsHistoryError):
            pass
        plain, outputs = self._plainly(call)
        return plain.backward(call, outputs, seeds, wanted)

    def _streamed_back(
        self, call: Call, memory: Tensor, seeds: Sequence[Tensor], wanted: tuple[bool, ...]
    ) -> list[Tensor]:
        layout = self.layout(call)
        if not memory[IS_FILLED]:
            raise _NeedsHistoryError
        is_uniform = tuple([seed.numel() > 1 and not any(seed.stride()) for seed in seeds])
        seeds = [(seed[:1, :1] if is_so else seed).contiguous() for seed, is_so in zip(seeds, is_uniform, strict=True)]
        back = layout.backward(wanted, is_uniform)
        found = {slot: memory.new_zeros(shape, dtype=dtype) for slot, (dtype, shape) in back.found.items()}
        others = buffers.zeros([back.memory_bytes // 4], torch.int32, memory)
        words = [*self.words(call), *map(address, [*seeds, memory, *found.values(), others])]
        if back.schedule.run(words, 0, layout.substeps):
            raise _NeedsHistoryError
        layout.survey.check_backward({}, (), back.stages.written)
        found |= {slot: _of_parameter(layout, slot, found[slot]) for slot in found if slot.role in TIMELESS}
        for slot, sweep, finish in back.finishes:
            inputs = {
                own: tensor for own, tensor in zip(layout.inputs, call.inputs, strict=True) if own.role != "state"
            }
            arrays = _Views(layout.arrays, inputs, memory, layout.batch, layout.arrays)
            run = Workspace(self.program, arrays, call.integers[0], call.reals[0] / self.program.substeps, call.notes)
            part = finished_gradient(
                finish, sweep, slot, run, _Views(back.arrays, {}, others, layout.batch, back.whole)
            )
            found[slot] = found[slot] + part if slot in found else part
            if not part.isfinite().all():
                raise _NeedsHistoryError
        return [found[slot] for slot in back.asked]

    def words(self, call: Call) -> list[int]:
        numbers = word(call.reals[0] / self.program.substeps), call.integers[0], word(float(call.reals[1]))
        return [*numbers, *map(address, call.inputs)]

    def _plainly(self, call: Call) -> tuple[Advance, list[Tensor]]:
        plain = Advance(self.program, self.route, self.survey)
        plain.forward(call, outputs := plain.allocate(call))
        return plain, outputs


def _of_parameter(layout: StreamLayout, slot: Slot, by_environment: Tensor) -> Tensor:
    dtype, shape = layout.inputs[slot]
    if shape[0] == 1 and (layout.lanes or layout.rows != 1):
        return by_environment.sum((0, -1) if layout.lanes else 0).unsqueeze(0).to(dtype)
    return (_environment_first(by_environment, layout.batch) if layout.lanes else by_environment).to(dtype)


def _environment_first(blocks: Tensor, batch: int) -> Tensor:
    return blocks.movedim(-1, 1).flatten(0, 1)[:batch]


class _Views(Mapping[Slot, Tensor]):
    """Arrays as a finishing step sees them. Only those in `whole` have their history."""

    def __init__(
        self,
        arrays: Mapping[Slot, Shaped],
        given: Mapping[Slot, Tensor],
        memory: Tensor,
        batch: int,
        whole: Container[Slot],
    ) -> None:
        self._arrays, self._given, self._memory, self._batch, self._whole = arrays, given, memory, batch, whole

    def __getitem__(self, slot: Slot) -> Tensor:
        if slot in self._given:
            return self._given[slot]
        if slot not in self._whole or slot.role in TIMELESS:
            raise _NeedsHistoryError
        array = self._arrays[slot]
        view = self._memory[array.offset // 4 :].view(array.dtype)[: math.prod(array.shape)].view(*array.shape)
        return _environment_first(view, self._batch) if array.lanes else view

    def __contains__(self, slot: object) -> bool:
        return slot in self._arrays

    def __iter__(self) -> Iterator[Slot]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

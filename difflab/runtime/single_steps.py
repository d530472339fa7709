"""Streams one step at a time, for a policy that is called in between, with all else prepared once."""

import contextlib
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from difflab.compiler.cpu.schedule import address
from difflab.compiler.frontend import runtime
from difflab.compiler.ir.nodes import UnsupportedError
from difflab.program.program import TIMELESS
from difflab.runtime.stream import Stream
from difflab.runtime.stream_layout import IS_FILLED, BackwardLayout
from difflab.torch_ops import bridge, transforms
from difflab.torch_ops.bridge import Call


class SingleSteps:
    """Its tensors have no axis of time. It copies the parameters, so that no step has to watch them for edits.

    It has a short way only for the usual case. Whatever else happens, `stream` sees to it.
    """

    def __init__(
        self, stream: Stream, given: Sequence[Tensor], parameters: Sequence[Tensor], reals: tuple[float, float]
    ) -> None:
        """`given` are examples of the state's fields and the action."""
        runtime.check_not_forked()
        self._stream, self._reals, self._count = stream, reals, len(given)
        self._parameters = [parameter.clone(memory_format=torch.contiguous_format) for parameter in parameters]
        self._tracked = [parameter for parameter in self._parameters if parameter.requires_grad]
        self._layout = stream.layout(call := self._call(given, 0))
        dt, _, limit, *addresses = stream.words(call)
        self._dt, self._limit, self._addresses = dt, limit, addresses[self._count :]
        *results, memory = stream.allocate(call)
        self._outputs = [*(result[0] for result in results), memory]  # `empty_like` is the quickest way to allocate
        self._is_judged, self._schedule = False, None
        with contextlib.suppress(UnsupportedError):
            self._schedule = self._layout.forward
        self._backward: dict[tuple[bool, ...], tuple[BackwardLayout, Tensor]] = {}

    def __call__(self, given: Sequence[Tensor], clock: int) -> Sequence[Tensor]:
        given = [tensor.contiguous() for tensor in given]
        if (log := bridge.call_log.get()) is not None:
            log.append((self._stream, self._call(given, clock)))
        results: Sequence[Tensor] = _SingleStep.apply(self, clock, *given, *self._tracked)
        if not self._is_judged:
            self._is_judged = any(result.requires_grad for result in results)
            self._layout.survey.check_forward((), self._is_judged)
        return results

    def _call(self, given: Sequence[Tensor], clock: int) -> Call:
        return Call([*given[:-1], given[-1].unsqueeze(1), *self._parameters], (clock, 1), self._reals, False)

    def forward(self, given: Sequence[Tensor], clock: int) -> list[Tensor]:
        layout, outputs = self._layout, list(map(torch.empty_like, self._outputs))
        words = [self._dt, clock, self._limit, *map(address, given), *self._addresses, *map(address, outputs)]
        if self._schedule is None or self._schedule.run(words, 0, layout.substeps):
            self._stream.forward(self._call(given, clock), [*(result[None] for result in outputs[:-1]), outputs[-1]])
        else:
            outputs[-1][IS_FILLED] = True
        return outputs

    def backward(
        self, saved: Sequence[Tensor], clock: int, seeds: Sequence[Tensor], wanted: tuple[bool, ...]
    ) -> list[Tensor | None]:
        layout, (*given, memory) = self._layout, [tensor.contiguous() for tensor in saved]
        if wanted in self._backward and memory[IS_FILLED]:
            (back, like), seeds = self._backward[wanted], [seed.contiguous() for seed in seeds]
            found = [torch.empty_like(tensor) if want else None for tensor, want in zip(given, wanted, strict=True)]
            arrays = *seeds, memory, *(tensor for tensor in found if tensor is not None), torch.zeros_like(like)
            words = [self._dt, clock, self._limit, *map(address, given), *self._addresses, *map(address, arrays)]
            if not back.schedule.run(words, 0, layout.substeps):
                return found
        whole = *wanted[: self._count], *(parameter.requires_grad for parameter in self._parameters)
        timed = [seed.unsqueeze(0) for seed in seeds]
        gradients = iter(self._stream.backward(self._call(given, clock), [memory], timed, whole))
        found = [next(gradients) if want else None for want in wanted]
        found[self._count - 1] = None if (of_action := found[self._count - 1]) is None else of_action.squeeze(1)
        if not self._tracked and self._schedule is not None:
            with contextlib.suppress(UnsupportedError):
                back = layout.backward(whole, (False,) * len(seeds))
                # The short way leaves its arrays uncleared, and a gradient without time is added to.
                if not back.finishes and not any(slot.role in TIMELESS for slot in back.asked):
                    self._backward[wanted] = back, memory.new_empty(back.memory_bytes // memory.itemsize)
        return found


class _SingleStep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, steps: SingleSteps, clock: int, *inputs: Tensor) -> Any:
        given = inputs[: steps._count]
        *results, memory = steps.forward(given, clock)
        ctx.steps, ctx.clock = steps, clock
        ctx.save_for_backward(*given, memory)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> Any:
        bridge.refuse_second_derivatives()
        return None, None, *ctx.steps.backward(ctx.saved_tensors, ctx.clock, seeds, ctx.needs_input_grad[2:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise RuntimeError(transforms.NO_FORWARD_MODE)

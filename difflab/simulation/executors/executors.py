"""Advances a state by running a program's stages: fused into few launches, or stepped with one each."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from difflab.compiler.analysis.symbols import LARGEST, MAX_VALUES
from difflab.compiler.frontend import runtime
from difflab.compiler.ir.nodes import UnsupportedError
from difflab.program.program import OBSERVATION, Program
from difflab.runtime.advance import Advance
from difflab.runtime.array_group import ArrayGroup
from difflab.runtime.kernels.kernel import Faults
from difflab.runtime.planning import Route
from difflab.runtime.single_steps import SingleSteps
from difflab.runtime.stages.step_order import Survey, Trace
from difflab.runtime.stream import Stream, can_stream
from difflab.simulation.state import STARTED, State, fields_of
from difflab.torch_modes import full_precision
from difflab.torch_ops import bridge
from difflab.torch_ops.bridge import Call

# A launch is cut short by either: Ctrl-C waits for it, and without gradients its history is all the memory used.
_LAUNCH_BYTES = {"cpu": 2**25, "cuda": 2**28}
_LAUNCH_ELEMENTS = 2**24

_log = logging.getLogger("difflab")


class Executor:
    """Advances states for one rollout."""

    bytes_per_step: int  # kept for the backward pass
    longest_launch: int  # in steps

    def advance(self, state: State, actions: Tensor, every: int) -> dict[str, Tensor]:
        """Take a step for each of `actions`. Returns each field after every `every`-th, time first.

        An executor that holds the policy takes goals in their place, and returns every step's "actions" too.
        One that looks ahead returns the observation after each step.
        """
        raise NotImplementedError

    def step(self, state: State, action: Tensor) -> dict[str, Tensor]:
        """`advance` by one step, with no axis of time."""
        with full_precision(action.device):
            found = {name: frames.squeeze(0) for name, frames in self.advance(state, action.unsqueeze(0), 1).items()}
        seen = {OBSERVATION: found[OBSERVATION].clone()} if OBSERVATION in found else {}  # a policy may edit it
        return found | seen


class StageExecutor(Executor):
    def __init__(
        self, program: Program, state: State, parameters: Mapping[str, Tensor], dt: float, limit: float, route: Route
    ) -> None:
        fields = list(fields_of(state).values())
        batch, self._reals = max(len(fields[0]), 1), (dt, limit)
        is_fused = route != "stepped"
        sizes = _sizes(program, fields, batch, is_fused)

        def surveyed(program: Program) -> tuple[Route, Survey]:
            tensors = *fields, *(parameters[name] for name in program.parameters)
            inputs = tuple([(tensor.dtype, tensor.shape[1:]) for tensor in tensors])
            return _survey(program, route, inputs, fields[0].device, min(batch, 2))

        if program.is_observation:  # which runs at every step, and reads few parameters
            program = _without_unread(program, surveyed(program)[1])
        self._parameters, (route, survey) = [parameters[name] for name in program.parameters], surveyed(program)
        if survey.is_revised:
            program = survey.program
            sizes = _sizes(program, fields, batch, is_fused)
        self._operation = (Stream if route == "native" and can_stream(program) and len(fields[0]) else Advance)(
            program, route, survey
        )
        self._names = [*program.advanced, *("actions" if program.is_closed else s.name for s in program.reported)]
        self._single_steps: dict[bool, SingleSteps] = {}
        self.bytes_per_step = max(sum(sizes) * program.substeps * max(field.element_size() for field in fields), 1)
        elements = batch * program.substeps * program.elements
        by_memory = _LAUNCH_BYTES[fields[0].device.type] // self.bytes_per_step
        self.longest_launch = max(1, min(by_memory, _LAUNCH_ELEMENTS // max(elements, 1)) if is_fused else by_memory)

    def advance(self, state: State, actions: Tensor, every: int) -> dict[str, Tensor]:
        fields = fields_of(state)
        inputs = *fields.values(), actions.transpose(0, 1), *self._parameters
        results = self._operation(*inputs, integers=(state.clock, every), reals=self._reals)
        return dict(zip(self._names, results, strict=True))

    def step(self, state: State, action: Tensor) -> dict[str, Tensor]:
        if not isinstance(self._operation, Stream) or bridge.open_tape.get() is not None:
            return super().step(state, action)
        given = [*fields_of(state).values(), action]
        if (is_recording := torch.is_grad_enabled()) not in self._single_steps:
            self._single_steps[is_recording] = SingleSteps(self._operation, given, self._parameters, self._reals)
        return dict(zip(self._names, self._single_steps[is_recording](given, state.clock), strict=True))


@functools.lru_cache(maxsize=1024)
def _without_unread(program: Program, survey: Survey) -> Program:
    read = tuple(name for name in program.parameters if f"p.{name}" in survey.read_by_kernels or name == STARTED)
    return dataclasses.replace(program, parameters=read)


def _sizes(program: Program, fields: Sequence[Tensor], batch: int, is_fused: bool) -> list[int]:
    """Of one frame of each array with a history. Refuses what a kernel could not count."""
    sizes = [field.numel() for field in fields] + [batch * size for size in program.kept_sizes]
    if max(sizes) * (program.substeps + 1) > MAX_VALUES:
        raise ValueError(
            f"One step holds {max(sizes) * (program.substeps + 1):,} values of one field, and the limit is "
            f"{MAX_VALUES:,}. Use a smaller batch, or fewer substeps."
        )
    for sweep in program.sweeps if not is_fused and batch * program.elements > LARGEST else ():
        if (elements := batch * math.prod(sweep.extent)) > LARGEST and not sweep.in_order:
            raise ValueError(
                f"Stage {sweep.stage.name} has {elements:,} elements in the whole batch, and one launch can count "
                f'{LARGEST:,}. Use a smaller batch, or executor="fused".'
            )
    return sizes


@functools.lru_cache(maxsize=1024)
def _survey(
    program: Program, route: Route, inputs: tuple[tuple[torch.dtype, torch.Size], ...], device: torch.device, batch: int
) -> tuple[Route, Survey]:
    """Traces the stages for state fields and parameters of these types. A run that needs no revision reuses that.

    Also returns the route to take, which is Taichi's if a stage has a construct that only Taichi compiles.
    """
    tensors = [torch.empty(batch, *shape, dtype=dtype, device=device) for dtype, shape in inputs]
    precision = next((dtype for dtype, _ in inputs if dtype.is_floating_point), torch.float32)
    actions = torch.empty(batch, 1, program.action_size, dtype=precision, device=device)
    call = Call([*tensors[: len(program.state)], actions, *tensors[len(program.state) :]], (0, 1), (1.0, math.inf))
    # Not an equal copy, which would get into caches, and have to be compared at every launch.
    brief = Advance(program if program.substeps <= 2 else dataclasses.replace(program, substeps=2), route)
    example, traces = brief.workspace(call, brief.allocate(call)), list[Trace | None]()
    try:
        with runtime.serving(device) as started:
            for group in brief.groups(example, Faults(device), started, for_adjoint=False):
                traces += [None] if isinstance(group, ArrayGroup) else group.traces()
    except UnsupportedError as error:
        _log.debug("No stage has lanes: Taichi compiles this step, since it has %s.", error)
        return _survey(program, "fused", inputs, device, batch)
    traces = [trace and trace._replace(numbers={**trace.numbers, "substeps": program.substeps}) for trace in traces]
    return route, Survey(example, program, traces)

"""What a simulator's stages find in `p`, and the launch plans that are bound to that."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from difflab import torch_internals
from difflab.compiler.constants import Constants
from difflab.program.program import START, Program, Slot
from difflab.program.recent import Recent
from difflab.program.state import State, batch_of, fields_of
from difflab.program.step import TAKEN_BY_P, AssembledStep, Shapes, check_name, check_options
from difflab.quantities import as_tensor
from difflab.runtime.arrays import MAX_VALUES, FrameType
from difflab.runtime.devices import backend_of, usable_device
from difflab.runtime.launch import Binding
from difflab.runtime.memory import budget_scale
from difflab.runtime.plan import Options, Planner, frame_types
from difflab.runtime.purity import repeats
from difflab.runtime.stages.traced_step import TracedStep
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.job import Stepper
from difflab.simulation.physical import Checked
from difflab.torch_modes import OutsideTangents, full_precision, has_derivative, has_tangent, tangent_or_zeros
from difflab.torch_ops.advance import Advance
from difflab.torch_ops.compiling import NoCopiesError

Values = Mapping[str, Tensor]

# A launch is cut short by either: Ctrl-C waits for it, and without gradients its history is all the memory used.
_LAUNCH_BYTES, _LAUNCH_ELEMENTS = 2**25, 2**24
_MOST_BINDINGS, _MOST_BATCHES, _MOST_TILINGS = 64, 6, 2


class BoundProgram(NamedTuple):
    """All that its launches have in common, from one rollout to the next."""

    traced: TracedStep
    advance: Advance
    variables: list[str]  # the parameters that each launch is given
    results: list[str]
    bytes_per_step: int
    longest_launch: int


class StepInputs:
    """A step, its program, and the arrays of `p`, for states of one shape.

    What has no derivative is copied. So nobody can edit it, and a launch need not look at it again.
    """

    def __init__(self, step: AssembledStep, program: Program, state: State, arrays: Values) -> None:
        self.variables = {name: array for name, array in arrays.items() if has_derivative(array)}
        self.arrays = {name: own if name in self.variables else _copy(own) for name, own in arrays.items()}
        fields = list(fields_of(state).values())
        self.step, self.program, self.batch = step, program, len(fields[0])
        self._state_types = tuple(map(_type_of, fields[: len(program.state)]))
        self.last_stepper: Stepper | None = None  # of the simulator's call
        self._backend, self._scale = backend_of(fields[0].device), budget_scale(fields[0].device)
        self._bound = Recent[Hashable, BoundProgram](_MOST_BINDINGS)
        self._in_float64: StepInputs | None = None
        self._variant: StepInputs | None = None
        self._values: Values | None = None  # from which the arrays were derived
        self._arrange: Callable[[Values], Values] = dict
        self._finer: dict[int, Values] = {}
        self._extended = Recent[Hashable, StepInputs](_MOST_BINDINGS)
        self._tiled = Recent[int, StepInputs](_MOST_TILINGS)

    def with_arrays(self, state: State, arrays: Values) -> "StepInputs":
        return StepInputs(self.step, self.program, state, arrays)

    def rearranged(self, state: State, arrange: Callable[[Values], Values]) -> "StepInputs":
        """With each element's values in another order."""
        made = self.with_arrays(state, arrange(self.arrays))
        made._values, made._arrange = self._values, arrange
        return made

    def extended(self, sim: Dynamics, state: State, derive: Callable[[Values], Values], values: Values) -> "StepInputs":
        """With the further arrays that `derive` makes of the `values`, from which these were derived."""
        found = self._extended.get(derive)
        if found is None:
            more = {name: _as_input(name, array, sim._example, self.batch) for name, array in derive(values).items()}
            arrays = self.arrays | more
            program = self.program.memo.call(_with_inputs, self.program, (), tuple(arrays))
            found = self._extended.put(derive, StepInputs(self.step, program, state, arrays))
        return found

    def tiled(self, state: State, count: int) -> "StepInputs":
        """For a `state` that holds the whole batch `count` times, one after another."""
        found = self._tiled.get(count)
        if found is None:
            arrays = {name: own if len(own) == 1 else torch.cat([own] * count) for name, own in self.arrays.items()}
            found = self.with_arrays(state, arrays)
            if not self.variables:  # a part that the backward pass repeats must make their graph again
                self._tiled.put(count, found)
        return found

    def finer_arrays(self, sim: Dynamics, parts: int) -> Values:
        """As `derive` makes them for `parts` times the substeps."""
        if parts == 1 or self._values is None:
            return self.arrays
        if parts in self._finer:
            return self._finer[parts]
        finer = sim._with_substeps(parts * sim.substeps)
        arrays = self._arrange(_arrays_and_options(finer, self._values, self.step.shapes, self.batch)[0])
        if not self.variables:  # a checkpointed segment must make their graph again
            self._finer[parts] = arrays
        return arrays

    def for_program(self, program: Program, state: State) -> "StepInputs":
        """For a variant of the program that has more state fields."""
        if self._variant is None or self._variant.program is not program:
            self._variant = StepInputs(self.step, program, state, self.arrays)
        return self._variant

    def in_float64(self, state: State) -> "StepInputs":
        """For a `state` that has been converted too."""
        if self._in_float64 is None:
            self._in_float64 = self.with_arrays(state, converted(self.arrays, torch.float64))
        return self._in_float64

    def bind(self, program: Program, more: Values, given: FrameType, options: Options) -> BoundProgram:
        """For a variant of the program, which has `more` parameters and is `given` such an action or goal."""
        key = program, given, options, *[(tensor.dtype, tensor.shape) for tensor in more.values()]
        found = self._bound.get(key)
        if found is None or not found.traced.is_current():
            found = self._bound.put(key, self._bind_anew(program, more, given, options))
        return found

    def _bind_anew(self, program: Program, more: Values, given: FrameType, options: Options) -> BoundProgram:
        arrays = {**self.arrays, **more}

        def types(program: Program) -> tuple[FrameType, ...]:
            return *self._state_types, given, *(_type_of(arrays[name]) for name in program.parameters)

        _frame_sizes(program, self._state_types, self.batch)
        if program.is_observation:  # which runs at every step, and reads few parameters
            program = program.memo.call(_without_unread, program, _current_trace(program, types(program)))
        inputs = types(program)
        shared = frozenset(Slot("parameter", name) for name in program.parameters if len(arrays[name]) == 1)
        traced = _current_trace(program, inputs)
        planner = program.memo.call(Planner, traced, inputs, self.batch, shared, options, self._backend)
        constant = [name for name in program.parameters if name not in self.variables and name not in more]
        binding = Binding(planner, {Slot("parameter", name): arrays[name] for name in constant})
        program = planner.program
        values = sum(_frame_sizes(program, self._state_types, self.batch))
        bytes_per_step = max(values * program.substeps * given.dtype.itemsize, 1)
        elements = max(self.batch * program.substeps * program.elements, 1)
        return BoundProgram(
            planner.traced,
            Advance(binding),
            [slot.name for slot in binding.variables if slot.role == "parameter"],
            [*program.advanced, *("actions" if program.is_closed else slot.name for slot in program.reported)],
            bytes_per_step,
            max(1, min(self._scale * _LAUNCH_BYTES // bytes_per_step, self._scale * _LAUNCH_ELEMENTS // elements)),
        )


class _Kept(NamedTuple):
    inputs: StepInputs
    derive: object  # the class's hook then


def derive_inputs(sim: Dynamics, values: Values, state: State, copies: int = 1) -> StepInputs:
    """They are kept for as long as the parameters are. See `Settings` for `copies`."""
    step, batch = sim._assembled_step(state), batch_of(state)
    kept: _Kept | None = values.derived.get(batch) if isinstance(values, Checked) and values.derived else None
    derive = vars(sim).get("derive") or type(sim).derive
    if kept and kept.inputs.step is step and kept.derive is derive:
        return kept.inputs
    arrays, options = _arrays_of_copies(sim, values, step, batch, copies)
    check_options(dict(options), ())
    inputs = StepInputs(step, step.program.memo.call(_with_inputs, step.program, options, tuple(arrays)), state, arrays)
    if step.finer_if:
        inputs._values = dict(values)
    if isinstance(values, Checked) and sim._may_cache_derived():
        values.derived = values.derived or Recent[int, _Kept](_MOST_BATCHES)
        values.derived.put(batch, _Kept(inputs, derive))
    return inputs


def converted(arrays: Values, dtype: torch.dtype) -> dict[str, Tensor]:
    """Integers stay as they are."""
    return {name: array.to(dtype) if array.is_floating_point() else array for name, array in arrays.items()}


def _arrays_and_options(sim: Dynamics, values: Values, shapes: Shapes, batch: int) -> tuple[Values, Constants]:
    like = sim._example
    with full_precision(usable_device(like.device)):
        derived = _derive(sim, values, shapes)
    arrays = {name: _as_input(name, value, like, batch) for name, value in derived.items() if isinstance(value, Tensor)}
    return arrays, Constants((name, value) for name, value in derived.items() if name not in arrays)


def _arrays_of_copies(
    sim: Dynamics, values: Values, step: AssembledStep, batch: int, copies: int
) -> tuple[Values, Constants]:
    """A `derive` may join environments, or know their number. It then does not serve copies of them."""
    if copies == 1 or not sim._has_hook("derive"):
        return _arrays_and_options(sim, values, step.shapes, batch)
    case = type(sim).derive, batch, copies, *((len(value), has_tangent(value)) for value in values.values())
    served = step.program.memo.call(set) if sim._may_cache_derived() else set[Hashable]()
    if case in served:
        return _arrays_and_options(sim, values, step.shapes, batch)
    originals = {name: value[::copies] for name, value in values.items()}
    expected, _ = _arrays_and_options(sim, originals, step.shapes, batch // copies)
    try:
        arrays, options = _arrays_and_options(sim, values, step.shapes, batch)
    except (ValueError, RuntimeError) as error:
        raise NoCopiesError from error
    if not all(_is_same_dual(arrays.get(name, own)[::copies], own) for name, own in expected.items()):
        raise NoCopiesError
    served.add(case)
    return arrays, options


def _is_same_dual(found: Tensor, expected: Tensor) -> bool:
    pairs = (found.detach(), expected.detach()), (tangent_or_zeros(found), tangent_or_zeros(expected))
    return found.shape[1:] == expected.shape[1:] and all(repeats(*torch.broadcast_tensors(*pair)) for pair in pairs)


def _derive(sim: Dynamics, values: Values, shapes: Shapes) -> Mapping[str, Any]:
    spread = {name: allowed._spread(values[name]) for name, allowed in sim._declarations().items() if allowed.each}
    values = {**values, **spread}
    if not sim._has_hook("derive"):
        return values
    if not sim._may_cache_derived():
        outside = OutsideTangents()
        with torch_internals.autograd_inside_op(), outside.if_in_forward_mode():
            alone = sim.derive({name: value.detach().clone() for name, value in values.items()}, shapes)
        outside.note(dict(alone))
        if outside.are_used:
            raise ValueError("derive() uses an outside tensor that has a tangent. Make it one of the parameters.")
        for name in (name for name, value in alone.items() if isinstance(value, Tensor) and value.requires_grad):
            raise ValueError(
                f"derive() makes {name} from an outside tensor that requires a gradient. Take that tensor from "
                "`values`, as one of the parameters, or compute a parameter from it and pass parameters= to rollout."
            )
    if any(map(has_tangent, values.values())):
        return _derive_with_tangents(sim, values, shapes)
    derived: Mapping[str, Any] = sim.derive(values, shapes)
    return derived


def _derive_with_tangents(sim: Dynamics, values: Values, shapes: Shapes) -> Mapping[str, Any]:
    """A `derive` may leave out work for what requires no gradient. So here all that has a tangent requires one."""
    tangents = [torch_internals.tangent_of(value) for value in values.values()]
    keeps_graph = torch.is_grad_enabled() and any(
        own is not None and own.requires_grad for own in (*values.values(), *tangents)
    )

    def plain(value: Any) -> Any:
        if keeps_graph or not isinstance(value, Tensor) or not value.requires_grad:
            return value
        tangent = torch_internals.tangent_of(value)
        return (
            value.detach()
            if tangent is None
            else forward_ad.make_dual(value.detach(), torch_internals.detached(tangent))
        )

    def marked(value: Tensor) -> Tensor:
        return value.clone().requires_grad_() if has_tangent(value) and not value.requires_grad else value

    with torch_internals.autograd_inside_op() if not keeps_graph else contextlib.nullcontext():
        derived = sim.derive({name: marked(value) for name, value in values.items()}, shapes)
    return {name: plain(value) for name, value in derived.items()}


def _as_input(name: str, array: Tensor, like: Tensor, batch: int) -> Tensor:
    if array.shape[:1] not in ((1,), (batch,)):
        raise ValueError(
            f"derive() gives {name} the shape {tuple(array.shape)}. It needs a leading axis of 1 or the batch "
            f"({batch}): try {name}[None]."
        )
    if array.dtype in (like.dtype, torch.int32) and array.device == like.device:
        return array
    return as_tensor(name, array, like.dtype if array.is_floating_point() else torch.int32, like.device)


def _with_inputs(program: Program, options: tuple[tuple[str, Hashable], ...], parameters: tuple[str, ...]) -> Program:
    for name in parameters:
        check_name(name, "parameter", taken=(*TAKEN_BY_P, *dict(program.options)))
    return dataclasses.replace(
        program, options=Constants(dict(program.options + options).items()), parameters=parameters
    )


def _copy(array: Tensor) -> Tensor:
    return array.new_empty(array.shape).copy_(array)


def _type_of(array: Tensor) -> FrameType:
    return FrameType(array.dtype, tuple(array.shape[1:]))


def _current_trace(program: Program, inputs: tuple[FrameType, ...]) -> TracedStep:
    if not program.memo.call(_trace, program, inputs).is_current():
        program.memo.forget(_trace, program, inputs)
    return program.memo.call(_trace, program, inputs)


def _trace(program: Program, inputs: tuple[FrameType, ...]) -> TracedStep:
    return TracedStep(program, frame_types(program, inputs))


def _without_unread(program: Program, traced: TracedStep) -> Program:
    read = tuple(name for name in program.parameters if f"p.{name}" in traced.read_by_kernels or name == START.name)
    return dataclasses.replace(program, parameters=read)


def _frame_sizes(program: Program, state: tuple[FrameType, ...], batch: int) -> list[int]:
    """Of each array with a history, for the whole batch. Refuses what a kernel could not count."""
    sizes = [max(batch, 1) * size for size in (*(math.prod(field.shape) for field in state), *program.kept_sizes)]
    if max(sizes) * (program.substeps + 1) > MAX_VALUES:
        raise ValueError(
            f"One step holds {max(sizes) * (program.substeps + 1):,} values of one field, and the limit is "
            f"{MAX_VALUES:,}. Use a smaller batch, or fewer substeps."
        )
    return sizes

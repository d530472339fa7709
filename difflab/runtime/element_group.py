"""Compiles and launches consecutive element and bookkeeping stages as one Taichi kernel."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from difflab.compiler.analysis.footprint import Footprint
from difflab.compiler.frontend.audit import Audit, Rules
from difflab.compiler.frontend.frozen import Frozen
from difflab.compiler.frontend.internals.compiling import Bound
from difflab.compiler.frontend.journal import ZERO
from difflab.program.program import ACTION, TIMELESS, Program, Slot
from difflab.runtime import planning
from difflab.runtime.group import KernelGroup, check_size
from difflab.runtime.kernels.kernel import Binary
from difflab.runtime.stages import loops
from difflab.runtime.stages.dispatch import Dispatcher, Layout, Mode, fits, integers_of, size_name, without_sizes
from difflab.runtime.stages.step_order import Trace

_DECLARED = 4  # the arguments in the source of a loop; then come dt, the clock, the arrays and the integers


@dataclasses.dataclass(frozen=True)
class _Variant:
    binary: Binary
    fixed: Mapping[Slot, Mapping[int, int]]
    footprints: list[Footprint]


@functools.lru_cache(maxsize=1024)
def _variants(layout: Layout, started: object) -> list[_Variant]:
    """The kernels compiled so far for a layout: one for each mix of vector sizes."""
    return []


_Array = tuple[Slot, torch.dtype, torch.Size]  # its shape has the batch and time


class _Argument(NamedTuple):
    """One view of an array or of its gradient."""

    name: str
    slot: Slot
    is_gradient: bool
    shape: tuple[int, ...]


class _Ready(NamedTuple):
    variant: _Variant
    launch: Bound
    # Each array argument's place, and where its data and gradient are among the arrays, gradients and fault flag.
    sources: Sequence[tuple[int, int, int]]


@dataclasses.dataclass(eq=False)
class _Binding:
    """What launches on arrays of the same shapes have in common."""

    layout: Layout
    shapes: Mapping[Slot, tuple[int, ...]]  # of one frame
    arguments: Sequence[_Argument]
    integers: Mapping[str, int]  # the kernel's last arguments
    frozen: Sequence[Frozen | None]  # for each of the layout's sweeps, unless this is its first tracing
    traces: list[Trace] | None = None
    ready: _Ready | None = None
    user: object = None  # stands for the group whose memory `ready` points at


@functools.lru_cache(maxsize=1024)
def _binding(
    plan: planning.Plan,
    number: int,
    program: Program,
    frozen: tuple[Frozen | None, ...],
    arrays: tuple[_Array, ...],
    differentiated: tuple[Slot, ...],
    mode: Mode,
    is_cuda: bool,
    started: object,
) -> _Binding:
    launches = plan.forward if mode == "forward" else plan.backward
    sweeps, is_fused = launches[number]
    numbered = list(enumerate(sweeps, sum(len(earlier.sweeps) for earlier in launches[:number])))  # in the whole step
    if mode != "forward":
        numbered = [(n, sweep) for n, sweep in reversed(numbered) if sweep.stage.kind == "element"]
    shapes = {slot: tuple(shape[1 if slot.role in TIMELESS else 2 :]) for slot, _, shape in arrays}
    precision, batch = next((dtype, shape[0]) for slot, dtype, shape in arrays if slot == Slot("action", ACTION))
    layout = Layout(
        sweeps=tuple(without_sizes(sweep) for _, sweep in numbered),
        arrays=tuple((slot, dtype, len(shapes[slot])) for slot, dtype, _ in arrays),
        transient=plan.transient,
        differentiated=differentiated,
        options=program.options,
        dtype=precision,
        has_substeps=program.substeps > 1,
        is_cuda=is_cuda,
        is_alone=is_fused and not is_cuda and batch == 1,
        is_fused=is_fused,
        mode=mode,
    )
    integers, arguments = {"substeps": program.substeps, ZERO: 0}, []
    for place, (slot, _, shape) in enumerate(arrays):
        check_size(slot, shape)
        integers[f"stride_{place}"] = math.prod(shape[1:]) if shape[0] > 1 else 0
        integers |= {size_name(slot, axis): size for axis, size in enumerate(shapes[slot])}
        kinds = ["array", "gradient"] if mode != "generated adjoint" and slot in differentiated else ["array"]
        rows, size = (shape[:1], math.prod(shape[1:])) if layout.has_rows(slot) else ((), math.prod(shape))
        assert rows in ((), (batch,)), f"The environments would write past the end of the gradient of {slot.name}."
        for kind in kinds:
            arguments.append(_Argument(f"{kind}_{place}", slot, kind == "gradient", (*rows, size)))
    for place, (in_step, sweep) in enumerate(numbered):
        integers |= integers_of(place, in_step, sweep)
    return _Binding(layout, shapes, arguments, integers, [frozen[in_step] for in_step, _ in numbered])


@dataclasses.dataclass(eq=False)
class ElementGroup(KernelGroup):
    _bindings: dict[Mode, tuple[_Binding, object]] = dataclasses.field(default_factory=dict)
    gradients: Mapping[Slot, Tensor] = dataclasses.field(default_factory=dict)  # that a substitution's stages see

    @property
    def is_fused(self) -> bool:
        """Whether its adjoint takes a range of substeps."""
        return self._plan.backward[self._number].is_fused

    def forward(self, start: int, stop: int) -> None:
        self._launch("forward", self.gradients, start, stop)

    def backward(self, gradients: Mapping[Slot, Tensor], start: int, stop: int) -> None:
        if self._adjoint is not None:
            self._launch(self._adjoint, gradients, start, stop)

    def traces(self) -> Sequence[Trace]:
        """What each stage touches. Nothing is launched, or compiled to machine code."""
        return self._traces("forward", {})

    def adjoint_traces(self, gradients: Mapping[Slot, Tensor]) -> Sequence[Trace | None]:
        """What each stage's own adjoint touches, in the forward order."""
        sweeps = self._plan.backward[self._number].sweeps
        if self._adjoint != "written adjoint":
            return [None] * len(sweeps)
        found = reversed(self._traces(self._adjoint, gradients))
        return [next(found) if sweep.stage.kind == "element" else None for sweep in sweeps]

    def _traces(self, mode: Mode, gradients: Mapping[Slot, Tensor]) -> Sequence[Trace]:
        binding, _ = self._bound(mode, gradients)
        if binding.traces is None:
            variant, _ = self._variant(binding, gradients)
            binding.traces = [Trace(footprint, binding.integers) for footprint in variant.footprints]
        return binding.traces

    @functools.cached_property
    def _adjoint(self) -> Mode | None:
        stages = [sweep.stage for sweep in self._plan.backward[self._number].sweeps if sweep.stage.kind == "element"]
        return None if not stages else "generated adjoint" if stages[0].adjoint is None else "written adjoint"

    def _bound(self, mode: Mode, gradients: Mapping[Slot, Tensor]) -> tuple[_Binding, object]:
        workspace = self._workspace
        if mode not in self._bindings:
            arrays = tuple([(slot, array.dtype, array.shape) for slot, array in workspace.arrays.items()])
            key = self._plan, self._number, workspace.program, self._frozen, arrays, tuple(gradients), mode
            self._bindings[mode] = _binding(*key, workspace.actions.is_cuda, self._started), object()
        return self._bindings[mode]

    def _launch(self, mode: Mode, gradients: Mapping[Slot, Tensor], start: int, stop: int) -> None:
        workspace = self._workspace
        binding, me = self._bindings.get(mode) or self._bound(mode, gradients)
        ready = binding.ready = binding.ready or self._bind(binding, gradients)
        if binding.user is not me:
            binding.user = None
            ready.launch.set_number(_DECLARED, float(workspace.dt))
            ready.launch.set_number(_DECLARED + 1, workspace.clock)
            memory = [*workspace.arrays.values(), *gradients.values()]
            memory += [self._faults.flag(ready.variant.binary)] if ready.variant.binary.faults else []
            addresses = [*map(Tensor.data_ptr, memory), 0]
            ready.launch.set_memory([(place, addresses[data], addresses[grad]) for place, data, grad in ready.sources])
            binding.user = me
        ready.launch(start, stop)

    def _variant(self, binding: _Binding, gradients: Mapping[Slot, Tensor]) -> tuple[_Variant, Mapping[str, object]]:
        """A kernel that fits, and its further arguments."""
        arrays = self._workspace.arrays
        views = {name: arrays[slot].view(shape) for name, slot, _, shape in binding.arguments}
        extras = {"dt": 0.0, "clock": 0, **views, **binding.integers}
        known = _variants(binding.layout, self._started)
        variant = next((v for v in known if fits(v.fixed, v.footprints, binding.shapes, binding.frozen)), None)
        if variant is None:
            places = enumerate(binding.arguments, _DECLARED + 2)
            variant = _compile(binding, extras, [place for place, argument in places if argument.slot in gradients])
            known.append(variant)
        return variant, extras

    def _bind(self, binding: _Binding, gradients: Mapping[Slot, Tensor]) -> _Ready:
        arrays, (variant, extras) = self._workspace.arrays, self._variant(binding, gradients)
        launch = variant.binary.bind([None, 0, 0, len(self._workspace.actions), *extras.values()], self._faults)
        order = [*((slot, False) for slot in arrays), *((slot, True) for slot in gradients)]
        generated = gradients if binding.layout.mode == "generated adjoint" else {}
        sources = [
            (place, order.index((slot, is_gradient)), order.index((slot, True)) if slot in generated else -1)
            for place, (_, slot, is_gradient, shape) in enumerate(binding.arguments, _DECLARED + 2)
            if launch.takes(place) and 0 not in shape
        ]
        flag = [(_DECLARED + len(extras), len(order), -1)] if variant.binary.faults else []
        return _Ready(variant, launch, sources + flag)


def _compile(binding: _Binding, extras: Mapping[str, object], differentiated: Sequence[int]) -> _Variant:
    layout, is_reverse = binding.layout, binding.layout.mode == "generated adjoint"
    audit = Audit(reverse=is_reverse, rules=Rules())
    step = Dispatcher(layout, binding.shapes, [frozen or Frozen() for frozen in binding.frozen], audit)
    # Taichi would otherwise give a batch of under 512 environments to one thread.
    settings = {"make_cpu_multithreading_loop": False} if layout.is_fused else {}
    if layout.is_fused:
        audit.scatters = False  # each environment has its own memory
    binary = Binary(
        loops.fused if layout.is_fused else loops.stepped,
        [step, 0, 0, 0],
        extras,
        audit,
        differentiated=differentiated if is_reverse else None,
        dtype=layout.dtype,
        settings=settings,
        name=f"stage {layout.sweeps[0].stage.name}" + f" and {len(layout.sweeps) - 1} more" * (len(layout.sweeps) > 1),
    )
    for footprint in step.footprints:
        footprint.frozen.seal()
    return _Variant(binary, {slot: axes for slot, axes in step.fixed.items() if axes}, step.footprints)

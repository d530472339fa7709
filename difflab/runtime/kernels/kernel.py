"""Compiles a Taichi kernel for the tensors it is given, and launches it or its adjoint on their memory."""

import contextlib
import dataclasses
import functools
import inspect
import numbers
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from difflab.compiler.analysis.footprint import Footprint
from difflab.compiler.analysis.symbols import ANY, MAX_VALUES, Interval, Valuation
from difflab.compiler.constants import Constants
from difflab.compiler.frontend import internals, runtime
from difflab.compiler.frontend.audit import Audit
from difflab.compiler.frontend.frozen import Frozen
from difflab.compiler.frontend.guards import FAULT, Fault
from difflab.compiler.frontend.internals.compiling import Bound, Compiled
from difflab.compiler.frontend.internals.recording import Recorder
from difflab.compiler.frontend.kernel_audit import KernelAudit, Treatment, size_name
from difflab.compiler.waiting import notice_after
from difflab.runtime.kernels.native_kernel import NativeKernel

_PATIENCE = 2  # seconds of compiling before a terminal is told
PRECISIONS = (torch.float32, torch.float64)
_PLAIN = Treatment()


class Faults:
    """Where kernels report what a guard has caught. Reading it waits for the device, so launches share one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._flags: dict[Binary, Tensor] = {}
        self._first: Fault | None = None

    def report(self, fault: Fault) -> None:
        """For a launch that has ended, and so needs no flag."""
        self._first = self._first or fault

    def flag(self, binary: "Binary") -> Tensor:
        if binary not in self._flags:
            self._flags[binary] = torch.zeros(1, dtype=torch.int32, device=self._device)
        return self._flags[binary]

    def check(self) -> None:
        if self._first is not None:
            raise self._first.error(self._first.message)
        for binary, flag in self._flags.items():
            if binary.faults and (code := int(flag)):
                raise binary.faults[code - 1].error(binary.faults[code - 1].message)


class Binary:
    """One tracing of a kernel, which is compiled when it is first bound."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[object],
        extras: Mapping[str, object],
        audit: Audit,
        *,
        differentiated: Sequence[int] | None,
        dtype: torch.dtype,
        settings: Mapping[str, object],
        name: str,
        recorder: Recorder | None = None,
    ) -> None:
        """`differentiated` lists the slots that get a gradient in a generated adjoint; None for a plain launch."""
        extras = extras if recorder else {**extras, FAULT: torch.zeros(1, dtype=torch.int32)}
        what = name if differentiated is None else f"the gradient of {name}"
        self._notice, started = f"difflab: compiling {what}. Later runs will find it in the cache.", time.monotonic()
        try:
            with runtime.uninterrupted(), notice_after(_PATIENCE, self._notice, blocks_threads=recorder is None):
                self._compiled = Compiled(
                    function,
                    arguments,
                    extras,
                    differentiated=differentiated or (),
                    dtype=dtype,
                    reverse=differentiated is not None,
                    observer=audit,
                    settings=settings,
                    recorder=recorder,
                )
        except Exception:
            if audit.failure is not None:
                raise audit.failure from None
            raise
        self.faults, self._patience = audit.guards.faults, _PATIENCE - (time.monotonic() - started)

    def bind(self, values: Sequence[object], faults: Faults, gradients: Mapping[int, Tensor] | None = None) -> Bound:
        """The last argument, after `values`, is the flag for a fault."""
        if self._compiled.binary is None:
            notice = notice_after(self._patience, self._notice) if self._patience > 0 else contextlib.nullcontext()
            with runtime.uninterrupted(), notice:
                self._compiled.finish()
        return self._compiled.bind([*values, faults.flag(self)], gradients or {})


class _Traced(NamedTuple):
    binary: Binary
    footprint: Footprint
    native: NativeKernel | None


class Kernel:
    """A kernel written as Taichi source. Compiles once for each precision, rank and template value."""

    def __init__(self, function: Callable[..., Any], *, check_indices: bool = True) -> None:
        self.function = internals.plain_function(function)
        self.name = self.function.__name__
        signature = inspect.signature(self.function)
        if signature.return_annotation not in (None, inspect.Signature.empty):
            raise TypeError(f"Kernel {self.name} returns a value, which gets no gradient. Write it to an array.")
        self.kinds: dict[str, internals.Kind] = {}
        for name, parameter in signature.parameters.items():
            kind = internals.kind_of(parameter.annotation)
            if kind is None:
                raise TypeError(
                    f"Annotate '{name}' of kernel {self.name} as ti.types.ndarray(), int, float or ti.template(), "
                    "in a file without `from __future__ import annotations`."
                )
            self.kinds[name] = kind
        self._ranges = {
            name: internals.integer_range(signature.parameters[name].annotation)
            for name, kind in self.kinds.items()
            if kind == "int"
        }
        self._check_indices = check_indices
        self._tracings: dict[Hashable, _Traced] = {}

    def check(self, name: str, value: object) -> None:
        """Refuse a value that cannot be passed as argument `name`."""
        kind = self.kinds[name]
        if kind == "static":
            fits, wanted = (isinstance(value, Hashable) and not isinstance(value, Tensor), "a hashable constant")
        elif kind == "array":
            fits, wanted = isinstance(value, Tensor), "a torch tensor"
        else:
            fits = isinstance(value, numbers.Integral if kind == "int" else numbers.Real)
            wanted = f"a Python {kind} (only ndarray arguments take tensors and get gradients)"
        if not fits:
            raise TypeError(f"'{name}' of kernel {self.name} must be {wanted}, not {type(value).__name__}.")

    def run(self, *arguments: object) -> None:
        launch = self.bind(*arguments)
        faults = Faults(launch.device)
        launch.run(faults)
        faults.check()

    def bind(self, *arguments: object) -> "Launch":
        """This kernel with its arguments, which must be contiguous and stay alive until it has run."""
        if len(arguments) != len(self.kinds):
            raise TypeError(f"Kernel {self.name} takes ({', '.join(self.kinds)}), not {len(arguments)} arguments.")
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        if any(tensor.numel() > MAX_VALUES for tensor in tensors):
            raise ValueError(f"Kernel {self.name} got a tensor of over {MAX_VALUES:,} elements. Split it.")
        for name, value in zip(self.kinds, arguments, strict=True):
            if name in self._ranges and int(value) not in self._ranges[name]:  # type: ignore[call-overload]
                raise ValueError(
                    f"'{name}' of kernel {self.name} is {value:,}, which its type cannot hold. Use ti.i64."
                )
        return Launch(self, arguments, *common_type(tensors, f"kernel {self.name}"))

    def traced(
        self,
        launch: "Launch",
        started: object,
        treatment: Treatment = _PLAIN,
        extras: Mapping[str, object] | None = None,
        differentiated: tuple[int, ...] | None = None,
        is_native: bool = False,
    ) -> "_Traced":
        is_first = treatment == _PLAIN and differentiated is None and is_native == may_be_native(launch.device)
        frozen = launch.frozen or (None if is_first else launch.footprint.frozen)
        key = started, launch.types, treatment, differentiated, frozen, is_native
        if key not in self._tracings:
            is_reverse, recorder = differentiated is not None, Recorder() if is_native else None
            audit = KernelAudit(
                self.kinds,
                treatment,
                frozen or Frozen(),
                reverse=is_reverse,
                hoists=is_reverse and bool(launch.footprint.loops),
                is_guarded=self._check_indices,
                nests=is_native,
            )
            binary = Binary(
                self.function,
                launch.arguments,
                extras or {},
                audit,
                differentiated=differentiated,
                dtype=launch.dtype,
                settings={},
                name=f"kernel {self.name}",
                recorder=recorder,
            )
            footprint, native = audit.footprint(), None
            if recorder is not None:
                native = NativeKernel(
                    self.name, recorder.recording(), footprint, not (audit.scatters or recorder.is_serial)
                )
            self._tracings[key] = _Traced(binary, footprint, native)
        return self._tracings[key]


def may_be_native(device: torch.device) -> bool:
    return device.type == "cpu"


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel and the arguments of one call. It holds no copies."""

    kernel: Kernel
    arguments: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    frozen: Frozen | None = None  # for a written adjoint, its kernel's

    @functools.cached_property
    def tensors(self) -> dict[str, Tensor]:
        named = zip(self.kernel.kinds, self.arguments, strict=True)
        return {name: value for name, value in named if isinstance(value, Tensor)}

    @functools.cached_property
    def types(self) -> tuple[object, ...]:
        """All that a compilation depends on."""
        return tuple(
            (value.dtype, value.dim(), _element_shape(self.kernel.function, name, value))
            if isinstance(value, Tensor)
            else Constants([value])
            if kind == "static"
            else None
            for (name, kind), value in zip(self.kernel.kinds.items(), self.arguments, strict=True)
        )

    @functools.cached_property
    def footprint(self) -> Footprint:
        with runtime.serving(self.device) as started:
            return self.kernel.traced(self, started, is_native=may_be_native(self.device)).footprint

    @functools.cached_property
    def valuation(self) -> Valuation:
        """It looks into integer arrays when first asked, so use it before anything changes them."""
        tensors, written = self.tensors, self.footprint.writes

        @functools.cache
        def contents(array: str) -> Interval:
            if array in written or not tensors[array].numel():
                return ANY
            low, high = torch.aminmax(tensors[array])
            return int(low), int(high)

        return Valuation(self._numbers, contents)

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        named = zip(self.kernel.kinds.items(), self.arguments, strict=True)
        sizes = {size_name(name, axis): n for name, array in self.tensors.items() for axis, n in enumerate(array.shape)}
        return sizes | {name: int(value) for (name, kind), value in named if kind == "int"}

    def run(self, faults: Faults, treatment: Treatment = _PLAIN, extras: Mapping[str, object] | None = None) -> None:
        _check_counts(self.footprint, tuple(self._numbers.items()))
        with runtime.serving(self.device) as started:
            if not self._run_natively(started, faults, treatment, extras or {}, None):
                binary = self.kernel.traced(self, started, treatment, extras).binary
                binary.bind([*self.arguments, *(extras or {}).values()], faults)()

    def _run_natively(
        self,
        started: object,
        faults: Faults,
        treatment: Treatment,
        extras: Mapping[str, object],
        gradients: Mapping[int, Tensor] | None,
    ) -> bool:
        """Returns whether it could."""
        if not may_be_native(self.device):
            return False
        binary, _, native = self.kernel.traced(self, started, treatment, extras, is_native=True)
        assert native is not None
        convert: dict[str, Callable[[Any], object]] = {"int": int, "float": float}
        named = zip(self.kernel.kinds.items(), self.arguments, strict=True)
        given = {name: convert[kind](value) if kind in convert else value for (name, kind), value in named} | dict(
            extras
        )
        by_name = None if gradients is None else {[*given][slot]: gradient for slot, gradient in gradients.items()}
        if code := native.run(given, self._numbers, self.dtype, by_name):
            faults.report(binary.faults[code - 1])
        return code is not None

    def run_generated_adjoint(
        self, gradients: Mapping[int, Tensor], treatment: Treatment, extras: Mapping[str, object]
    ) -> None:
        """Carry `gradients`, by argument slot, back through this launch. Every written float array needs one."""
        with runtime.serving(self.device) as started:
            if self._run_natively(started, Faults(self.device), treatment, extras, gradients):
                return
            try:
                binary = self.kernel.traced(self, started, treatment, extras, tuple(sorted(gradients))).binary
                bound = binary.bind([*self.arguments, *extras.values()], Faults(self.device), gradients)
            except RuntimeError as error:
                raise ValueError(
                    f"Taichi cannot differentiate kernel {self.kernel.name}: {error} "
                    "Keep every statement inside a top-level loop, or give it an adjoint of its own."
                ) from error
            bound()

    def with_adjoint(self, adjoint: Kernel, gradient: Callable[[int, Tensor], Tensor]) -> "Launch":
        """The launch of a written adjoint. `gradient` gives its buffer for each float argument, by slot."""
        buffers = [gradient(slot, value) for slot, value in enumerate(self.arguments) if is_float_tensor(value)]
        launch = dataclasses.replace(adjoint.bind(*self.arguments, *buffers), frozen=self.footprint.frozen)
        if spoilt := launch.footprint.writes & set(list(adjoint.kinds)[: len(self.arguments)]):
            raise ValueError(f"Adjoint {adjoint.name} writes to '{min(spoilt)}'. It may write only to gradients.")
        return launch


@functools.lru_cache(maxsize=1024)
def _check_counts(footprint: Footprint, numbers: tuple[tuple[str, int], ...]) -> None:
    footprint.check_counts(Valuation(dict(numbers)))


@functools.lru_cache(maxsize=1024)
def kernel_of(function: Callable[..., Any]) -> Kernel:
    """The one `Kernel` of a user's function, so that each tape finds it compiled."""
    return Kernel(function)


def is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def common_type(tensors: Sequence[Tensor], owner: str) -> tuple[torch.dtype, torch.device]:
    """The one precision and device of some tensors."""
    devices = {tensor.device for tensor in tensors}
    precisions = {tensor.dtype for tensor in tensors if tensor.is_floating_point() or tensor.is_complex()}
    if len(devices) != 1:
        found = " and ".join(sorted(map(str, devices))) or "no tensor"
        raise ValueError(f"The tensors of {owner} must be on one device; found {found}.")
    if len(precisions) > 1 or not precisions.issubset(PRECISIONS):
        found = " and ".join(sorted(map(str, precisions)))
        raise TypeError(f"The tensors of {owner} must be all float32 or all float64, not {found}. Convert with .to().")
    return precisions.pop() if precisions else torch.float32, devices.pop()


def _element_shape(function: Callable[..., Any], name: str, tensor: Tensor) -> tuple[int, ...]:
    """The trailing sizes that an ndarray of vectors or matrices fixes at compile time."""
    rank = getattr(function.__annotations__[name].dtype, "ndim", 0)
    return tuple(tensor.shape[-rank:]) if rank else ()

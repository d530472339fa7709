"""Traces a kernel, and compiles and launches it with Taichi's own compiler."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from difflab.compiler.frontend.internals import Kind, core, current_device_type, declarations, impl, kernels, kind_of
from difflab.compiler.frontend.internals.observing import (
    Observer,
    Stores,
    compounds_in_float64,
    observed,
    operations_observed,
    replaced,
)
from difflab.compiler.frontend.internals.recording import Recorder
from difflab.language import Array, ti

_LARGE_KERNEL = 100  # inlined calls


def _compiler_settings(calls: int, is_reverse: bool, scatters: bool, is_split: bool) -> dict[str, object]:
    # Atomic sums are slow on CPU threads and round differently each time; on one thread they are free.
    settings: dict[str, object] = {"cpu_max_num_threads": 1} if scatters else {}
    if calls > _LARGE_KERNEL:
        # Taichi's optimiser takes minutes over many local vectors. LLVM does the same work; only adjoints need it.
        settings |= {"force_scalarize_matrix": is_split} | ({} if is_reverse else {"opt_level": 0})
    return settings


class Compiled:
    """A kernel for one precision and one list of argument types, in the current runtime.

    It is traced at once, which is when `observer` sees it, and compiled to machine code by `finish`.

    `extras` are further arguments that the source does not declare. Each array costs every launch a microsecond, so
    the kernel gets only those that `observer` looks up by name. One named "... of x" is typed like argument x.
    Launches hand over pointers, so no tensor's `.grad` is read, written or allocated.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[object],
        extras: Mapping[str, object],
        *,
        differentiated: Container[int],
        dtype: torch.dtype,
        reverse: bool,
        observer: Observer,
        settings: Mapping[str, object],
        recorder: Recorder | None = None,
    ) -> None:
        runtime, mode = impl.get_runtime(), core.AutodiffMode
        kernel = kernels.Kernel(function, mode.REVERSE if reverse else mode.NONE)
        runtime.kernels.remove(kernel)
        self.places: dict[Kind | None, dict[int, tuple[int]]] = {"int": {}, "float": {}, "array": {}}
        self.ranks: dict[int, int] = {}

        def admit(slot: int, annotation: object, name: str, value: object) -> Any:
            """Give an argument the next place. Returns what Taichi must know of an array."""
            if (kind := kind_of(annotation)) != "static":
                self.places[kind][slot] = (sum(map(len, self.places.values())),)
            if kind != "array":
                return None
            element, self.ranks[slot], _, boundary = kernel.mapper.extract_arg(value, annotation, name)
            return element, self.ranks[slot], slot in differentiated, boundary

        @functools.cache
        def declare(name: str) -> Any:
            slot, value = len(arguments) + list(extras).index(name), extras[name]
            if not isinstance(value, Tensor):
                admit(slot, type(value), name, value)
                return declarations.decl_scalar_arg(type(value), name, 0)
            like = {argument.name: argument.annotation for argument in kernel.arguments}.get(name.partition(" of ")[2])
            element, rank, *rest = admit(slot, like or Array, name, value)
            return declarations.decl_ndarray_arg(ti.lang.util.to_taichi_type(element), rank, name, *rest)

        given = enumerate(zip(kernel.arguments, arguments, strict=True))
        features = [admit(slot, argument.annotation, argument.name, value) for slot, (argument, value) in given]
        precision = {"default_fp": ti.f64 if dtype == torch.float64 else ti.f32, "default_ip": ti.i32}
        config, key = runtime.prog.config(), (function, 0, kernel.autodiff_mode)
        with (
            replaced(runtime, precision),
            replaced(config, {**precision, **settings}),
            compounds_in_float64() if dtype == torch.float64 else contextlib.nullcontext(),
            recorder.listening() if recorder else contextlib.nullcontext(),
            observed(observer, extras, declare) as calls,
            operations_observed(observer, stores := Stores()),
        ):
            kernel.materialize(key, arguments, features)
            chosen = _compiler_settings(len(calls), reverse, observer.scatters, config.real_matrix_scalarize)
        chosen |= {"ad_stack_size": stores.stack_size} if reverse else {}
        self.kernel, self._settings = kernel.compiled_kernels[key], {**precision, **settings, **chosen}
        self.binary: Any = None

    def finish(self) -> None:
        program = impl.get_runtime().prog
        with replaced(program.config(), self._settings):
            self.binary = program.compile_kernel(program.config(), program.get_device_caps(), self.kernel)

    def bind(self, values: Sequence[Any], gradients: Mapping[int, Tensor]) -> "Bound":
        return Bound(self, values, gradients)


class Bound:
    """A compiled kernel and its arguments. It holds only the addresses of tensors, which must outlive a launch."""

    def __init__(self, compiled: Compiled, values: Sequence[Any], gradients: Mapping[int, Tensor]) -> None:
        self._compiled, self._placeholders = compiled, []
        self._numbers = {slot: values[slot] for kind in ("int", "float") for slot in compiled.places[kind]}
        self._arrays: dict[int, tuple[int, int, tuple[int, ...], int]] = {}
        for slot in compiled.places["array"]:
            value, gradient = values[slot], gradients.get(slot)
            shape = tuple(value.shape)[: compiled.ranks[slot]]
            if not value.nbytes:  # a stray index is sent to element 0, which must exist
                value = gradient = value.new_zeros([max(size, 1) for size in value.shape])
                self._placeholders.append(value)
            self._arrays[slot] = value.data_ptr(), value.nbytes, shape, 0 if gradient is None else gradient.data_ptr()
        # Handing over the arguments is most of a launch. Only the CPU's launcher leaves them fit to use again.
        self._kept = self._context() if current_device_type() == "cpu" else None
        self._launch = impl.get_runtime().prog.launch_kernel

    def __call__(self, *integers: int) -> None:
        """Launch. Any numbers replace the first integer arguments."""
        context = self._kept or self._context()
        for place, integer in zip(self._compiled.places["int"].values(), integers, strict=False):
            context.set_arg_int(place, integer)
        self._launch(self._compiled.binary, context)

    def takes(self, slot: int) -> bool:
        return slot in self._arrays or slot in self._numbers

    def set_number(self, slot: int, value: float) -> None:
        if self._numbers.get(slot, value) != value:
            self._numbers[slot] = value
            if self._kept:
                self._hand_over(self._kept, slot)

    def set_memory(self, addresses: Iterable[tuple[int, int, int]]) -> None:
        """Move arrays that the kernel `takes`, and that are not empty: each slot, its data and its gradient or 0."""
        arrays, places, kept = self._arrays, self._compiled.places["array"], self._kept
        for slot, data, gradient in addresses:
            old_data, size, shape, old_gradient = arrays[slot]
            if data != old_data or gradient != old_gradient:
                arrays[slot] = data, size, shape, gradient
                if kept:
                    kept.set_arg_external_array_with_shape(places[slot], data, size, shape, gradient)

    def _context(self) -> Any:
        context = self._compiled.kernel.make_launch_context()
        for slot in self._numbers:
            self._hand_over(context, slot)
        for slot, place in self._compiled.places["array"].items():
            context.set_arg_external_array_with_shape(place, *self._arrays[slot])
        return context

    def _hand_over(self, context: Any, slot: int) -> None:
        if slot in (places := self._compiled.places)["int"]:
            context.set_arg_int(places["int"][slot], self._numbers[slot])
        else:
            context.set_arg_float(places["float"][slot], self._numbers[slot])

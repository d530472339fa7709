"""Compiles a traced kernel, or a derivative of it, for the arrays of a launch."""

import logging
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from difflab.compiler.analysis.linear_forms import size_name
from difflab.compiler.backend import Backend, Schedule
from difflab.compiler.cpu import machine
from difflab.compiler.ir.nodes import Array
from difflab.compiler.passes.marks import mark_stores
from difflab.compiler.passes.specialise import component_axes
from difflab.compiler.pipeline import Binding, code_of
from difflab.compiler.tasks import Given, Memory, Options, Task, Window, split_depth
from difflab.runtime.kernels.aliases import Alias, ArrayType
from difflab.runtime.kernels.kernel_tracing import ELEMENT_TYPES, RANDOM_KEY, TracedKernel

GRADIENT, MARKS, TANGENT = "grad.", "marks of ", "tangent of "  # start the names of a launch's further arrays

_log = logging.getLogger("difflab")


class Request(NamedTuple):
    """All that a schedule depends on. A launch gives the kernel's numbers, its random key, and the addresses."""

    types: tuple[tuple[str, ArrayType], ...]  # of its arrays, by name
    aliases: tuple[Alias, ...]
    replayed: frozenset[str] | None  # for a derivative
    is_parallel: bool
    extents: tuple[int, ...]
    iterations: int
    backend: Backend
    threads: int
    is_adjoint: bool
    is_tangent: bool  # of the kernel, or of its adjoint


def make_schedule(kernel: TracedKernel, request: Request) -> Schedule:
    binder, code, role = _Binder(request), kernel.code, "kernel"
    binding = Binding(binder.bind(code.arrays, ""), binder.constants, binder.bind(code.arrays, MARKS), mark_stores)
    if request.replayed is not None:
        replayed = {own.memory for array, own in binding.arrays.items() if own and array.memory in request.replayed}
        binding = binding._replace(replayed=tuple(sorted(replayed)))
    if request.is_adjoint:
        binding, role = binding._replace(gradients=binder.bind(code.arrays, GRADIENT)), f"the adjoint of {role}"
    if request.is_tangent:
        binding = binding._replace(
            tangents=binder.bind(code.arrays, TANGENT),
            gradient_tangents=binder.bind(code.arrays, TANGENT + GRADIENT),
            updated=tuple(sorted({own.memory for own in (binding.gradients or {}).values()})),
        )
        role = f"the tangent of {role}"
    numbers = [parameter.name for parameter in kernel.parameters if parameter.kind in ("int", "float")]
    arguments = {name: Given(name) for name in (*numbers, RANDOM_KEY)} | binder.arguments
    innermost_first = tuple(reversed(range(max(len(request.extents), 4))))
    divided, short = split_depth(request.extents), _short_depths(request.extents, kernel.precision)
    options = Options(kernel.precision, False, innermost_first, divided, request.is_parallel, short)
    name = f"{role.capitalize()} {kernel.name}"
    whole = code_of(code, binding, options)
    tasks = [
        Task(whole.with_loop(number), arguments, request.iterations, name=name, extents=request.extents)
        for number in range(request.backend.loop_count(whole))
    ]
    keys: list[Hashable] = [*numbers, RANDOM_KEY, *(name for name, _ in request.types)]
    schedule = request.backend.schedule(tasks, keys, 1, request.threads, False)
    for number in range(len(tasks)) if _log.isEnabledFor(logging.DEBUG) else ():
        _log.debug("%s has %s.", name, schedule.describe(number))
    return schedule


def _short_depths(extents: Sequence[int], precision: str) -> tuple[int, ...]:
    """A small launch has none, so that it shares the code of large ones."""
    width = machine.lanes(precision)
    is_large = math.prod(extents) >= width**2
    return tuple(depth for depth, extent in enumerate(extents) if is_large and extent < width)


class _Binder:
    def __init__(self, request: Request) -> None:
        self._types = dict(request.types)
        self._aliases = {alias.name: alias for alias in request.aliases}
        self.arguments: dict[str, int | Memory] = {}
        self.constants: dict[str, int] = {}
        for name, (dtype, shape) in self._types.items():
            self.arguments |= {size_name(name, axis): size for axis, size in enumerate(shape)}
            self.constants |= {size_name(name, axis): size for axis, size in component_axes(shape, 1).items()}
            ends = (a.start + math.prod(self._types[a.name].shape) for a in request.aliases if a.memory == name)
            self.arguments[name] = Memory(name, ELEMENT_TYPES[dtype], max(ends, default=math.prod(shape)), Window())

    def bind(self, arrays: Sequence[Array], prefix: str) -> dict[Array, Array]:
        """Each traced array, or its gradient or its marks, if the launch has those."""
        return {array: self._bound(array, prefix) for array in arrays if prefix + array.memory in self._types}

    def _bound(self, array: Array, prefix: str) -> Array:
        name = prefix + array.memory
        alias = self._aliases.get(name, Alias(name, name, 0, True))
        is_merged = alias.is_same_view and self._is_one_array(array.memory)
        owner = self._aliases[array.memory].memory if is_merged and array.memory in self._aliases else array.memory
        sizes = (size_name(owner, axis) if isinstance(size, str) else size for axis, size in enumerate(array.sizes))
        known = tuple(self.constants.get(size, size) if isinstance(size, str) else size for size in sizes)
        bound = Array(alias.memory, ELEMENT_TYPES[self._types[name].dtype], known)
        if is_merged or name not in self._aliases:
            return bound
        self.arguments[f"{name}.start"] = alias.start
        return bound._replace(start=f"{name}.start")

    def _is_one_array(self, name: str) -> bool:
        """Whether a tensor that is passed twice has one gradient too, and one array of marks."""
        alias = self._aliases.get(name)
        if alias is None or alias.memory == name:
            return True

        def place(own: str) -> object:
            found = self._aliases.get(own)
            return found[1:] if found else own if own in self._types else None

        return alias.is_same_view and all(
            place(start + name) == place(start + alias.memory) for start in (GRADIENT, MARKS, TANGENT)
        )

"""A traced kernel, and the passes that lead from it to the code of one launch."""

import dataclasses
import functools
import hashlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from difflab.compiler.analysis.footprint import Footprint
from difflab.compiler.autodiff.forward import tangent_of
from difflab.compiler.autodiff.reverse import adjoint_of
from difflab.compiler.ir.nodes import STACK_FAULT, Array, Block, Fault, Position, faults_of, values_of
from difflab.compiler.ir.printer import format_code
from difflab.compiler.passes.each_tangent import for_each_tangent
from difflab.compiler.passes.marks import Marking, add_marks
from difflab.compiler.passes.specialise import specialise
from difflab.compiler.tasks import Code, Options

FIRST_ORDER = "is exact to first order only. Use ti.polar_decompose, or invariants of the matrix."


@dataclasses.dataclass(frozen=True, eq=False)
class TracedCode:
    """What the frontend gave, with what is known of it before any launch."""

    code: Block
    digest: str  # of all that its machine code depends on. Messages and positions are no part of that.
    faults: tuple[Fault, ...]
    prints: bool
    compiled: dict[int, object] = dataclasses.field(default_factory=dict)  # machine code, which lives as long as this

    @staticmethod
    def of(code: Block) -> "TracedCode":
        digest = hashlib.sha256(format_code(code, is_exact=True).encode()).hexdigest()
        return TracedCode(code, digest, faults_of(code), bool(values_of(code, "print")))

    @functools.cached_property
    def footprint(self) -> Footprint:
        return Footprint.of(self.code)

    @functools.cached_property
    def first_order_decomposition(self) -> Position | None:
        """Where it calls `ti.svd` or `ti.sym_eig`, whose factors have no exact second derivative."""
        return next((factors.position for factors in values_of(self.code, "factors")), None)

    @functools.cached_property
    def arrays(self) -> list[Array]:
        """Those that it accesses."""
        return [view for view in dict.fromkeys(access.view for access in self.footprint.accesses) if view is not None]


class Binding(NamedTuple):
    """What a launch makes of a traced kernel. Each mapping is from the traced arrays."""

    arrays: Mapping[Array, Array | None]  # see `specialise`
    constants: Mapping[str, int] = {}
    marks: Mapping[Array, Array] = {}
    marking: Marking | None = None
    gradients: Mapping[Array, Array] | None = None  # which ask for the adjoint
    replayed: tuple[str, ...] = ()  # see `adjoint_of`
    tangents: Mapping[Array, Array] | None = None  # which ask for the tangent
    per_tangent: tuple[str, ...] = ()  # see `for_each_tangent`
    gradient_tangents: Mapping[Array, Array] = {}  # with `gradients` and `tangents`, they ask for the adjoint's tangent
    updated: tuple[str, ...] = ()  # the memories of gradients, which the tangent of an adjoint writes as that would

    @property
    def is_second_order(self) -> bool:
        return bool(self.gradient_tangents or self.updated)

    @property
    def key(self) -> object:
        """Its `repr` is the same in any process."""
        return self._replace(marking=None), getattr(self.marking, "__qualname__", None)


def code_of(traced: TracedCode, binding: Binding, options: Options, counted: Collection[str] = ()) -> Code:
    key, faults = (traced.digest, binding.key), (*traced.faults, STACK_FAULT)
    return Code(key, lambda: lower(traced, binding), options, counted, faults, traced.compiled)


def lower(traced: TracedCode, binding: Binding) -> Block:
    def by_bound_array(given: Mapping[Array, Array]) -> dict[Array, Array]:
        return {bound: given[array] for array, bound in binding.arrays.items() if array in given and bound is not None}

    code = specialise(traced.code, binding.arrays, binding.constants, binding.is_second_order)
    if binding.marking is not None and binding.marks:
        code = add_marks(code, by_bound_array(binding.marks), binding.marking)
    gradients = by_bound_array(binding.gradients or {})
    if binding.gradients is not None:
        code = adjoint_of(code, gradients, binding.replayed)
    if binding.tangents is not None:
        of_gradients = {gradients[array]: own for array, own in by_bound_array(binding.gradient_tangents).items()}
        code = tangent_of(code, by_bound_array(binding.tangents) | of_gradients, binding.replayed + binding.updated)
    return for_each_tangent(code, binding.per_tangent) if binding.per_tangent else code

"""`dl.Solve`: an equation inside a step, whose solution has an implicit gradient."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from difflab import arguments
from difflab.compiler.constants import Constants
from difflab.compiler.frontend import internals
from difflab.language import Value, func, ti
from difflab.program.blocks.fields import entry, entry_count
from difflab.program.blocks.repeat import Repeat
from difflab.program.program import integers
from difflab.program.stages import GRADIENT, Frame, Function, Role, Solving, Stage, Sweep, bookkeeping, stage
from difflab.program.step import Block, Step
from difflab.quantities import number

Stages = Sequence[Sweep | Stage | Repeat] | Sweep | Stage | Repeat


class Solve(Block):
    """Finds the scratch field `unknown`, x, at which the scratch field `residual`, r(x, inputs), is zero.

    No iteration is kept or differentiated. The backward pass solves (dr/dx)ᵀ λ = x̄, with products from the adjoint
    of `stages`, and then runs that adjoint with -λ. Either solve raises `SimulationError` if it falls short.

    Args:
        unknown: The name of a float scratch field.
        residual: The name of another, with as many numbers. If `substitute` is stages, both may have one shape with a
            capacity in it.
        find: Bookkeeping or array stages that write the unknown, by any means. A `Repeat` may stand among them.
        stages: Ordinary stages that compute the residual from it.
        tolerance: The largest magnitude in the residual that counts as zero, or a field in which `find` leaves that.
            None leaves the check to `find`, as to the alarm of a `Repeat`, and needs a `substitute`.
        inverse: Bookkeeping or array stages that write `now.solution`, roughly (dr/dx)⁻ᵀ `now.right_side`. They
            run only in the backward pass, and may read what `find` left, such as a factored matrix. The nearer
            they are, the quicker it is, and the gradient is the same. Without them, up to 128 unknowns are solved
            densely, and more by GMRES alone.
        substitute: In place of `inverse`, code that is not checked, like an adjoint, so that the backward pass stays in
            one launch. Either a `ti.func` `(now, p, vector)` that replaces `vector.flat` by exactly (dr/dx)⁻ᵀ times
            itself, with the bindings of the last stage in `find`. Or bookkeeping stages that write that product of
            `now.right_side` to `now.solution`. They may read a field's gradient too: `.bind(name="grad.field")`.
        symmetric: You vouch that dr/dx is, so that the stages of `substitute` also serve forward mode. There
            "grad.field" stands for a tangent.
        explicit: `find` is no search but a computation, such as a long loop, and the stages of `substitute` are its
            adjoint. The residual is its inputs, negated. Tangents then pass through both as through any stage.
    """

    _substitute: Function | None = None
    _repeats: Sequence[Repeat] = ()
    _substitutes: Sequence[Sweep] = ()
    _is_explicit = _is_symmetric = False

    def __init__(
        self,
        unknown: str,
        residual: str,
        *,
        find: Stages,
        stages: Stages,
        tolerance: float | str | None,
        inverse: Stages = (),
        substitute: Function | Stages | None = None,
        symmetric: bool = False,
        explicit: bool = False,
    ) -> None:
        if (symmetric or explicit) and (not substitute or callable(substitute) or (symmetric and explicit)):
            raise ValueError("symmetric=True or explicit=True, but not both, goes with stages as the substitute.")
        self._is_symmetric, self._is_explicit = symmetric, explicit
        buffers = ("", "") if substitute else (f"{unknown}_right_side", f"{unknown}_solution")
        self._names = Solving(unknown, residual, *buffers)
        if tolerance is None and not substitute:
            raise ValueError("tolerance=None needs a substitute. Give the largest residual that counts as zero.")
        self._tolerance = tolerance if isinstance(tolerance, str | None) else number("tolerance", tolerance)
        if isinstance(self._tolerance, float) and not 0 < self._tolerance < math.inf:
            raise ValueError(f"tolerance must be positive and finite, not {tolerance}.")
        if substitute and (inverse or (callable(substitute) and not internals.is_inlined_func(substitute))):
            raise ValueError("substitute must be a @ti.func or bookkeeping stages, and takes the place of inverse.")
        if unknown == residual or not find or not stages:
            raise ValueError("A Solve needs two different fields, a stage in find, and one in stages.")
        self._sweeps = [*self._sweeps_in_role("find", find), *self._sweeps_in_role("residual", stages)]
        self._inverse = [
            sweep.bind(**_inverse_bindings(self._names)) for sweep in self._sweeps_in_role("inverse", inverse)
        ]
        if callable(substitute):
            self._substitute = substitute
        elif substitute:
            self._substitutes = self._sweeps_in_role("substitute", substitute)

    def _sweeps_in_role(self, role: Role, given: Stages) -> list[Sweep]:
        sweeps = list[Sweep]()
        for part in [given] if isinstance(given, Stage | Sweep | Repeat) else given:
            if isinstance(part, Repeat) and role != "residual":
                self._repeats = [*self._repeats, part]
                sweeps += part._sweeps
            elif isinstance(part, Stage | Sweep):
                sweeps.append(part.over() if isinstance(part, Stage) else part)
            else:
                raise TypeError(f"{part!r} is not a stage. A Solve holds only stages: put other blocks before it.")
        refused = {"find": ["element"], "inverse": ["element"], "substitute": ["element", "array"]}.get(role, ())
        for sweep in (sweep for sweep in sweeps if sweep.stage.kind in refused):
            raise TypeError(f"Nothing in {role} has a gradient. Make {sweep.stage.name} a @dl.bookkeeping stage.")
        return [
            dataclasses.replace(
                sweep, solve=self._names, role=role, is_explicit=self._is_explicit, is_symmetric=self._is_symmetric
            )
            for sweep in sweeps
        ]

    def _step(self, shapes: Mapping[str, Sequence[Any]], state: Mapping[str, Sequence[int]]) -> Step:
        unknown, residual, right_side, solution = self._names
        for name in (unknown, residual):
            arguments.one_of("scratch field to solve with", name, [known for known in shapes if known not in state])
        sizes = [tuple(shapes[name]) for name in (unknown, residual)]
        are_fixed = all(isinstance(size, int) for shape in sizes for size in shape)
        grow_alike = not are_fixed and sizes[0] == sizes[1] and bool(self._substitutes)
        if not grow_alike and not (are_fixed and 0 < math.prod(sizes[0]) == math.prod(sizes[1])):
            raise ValueError(f"{unknown} and {residual} must have fixed shapes and as many numbers, not {sizes}.")
        declared = [dataclasses.replace(repeat._step(shapes, state), stages=()) for repeat in self._repeats]
        return Step(
            [
                *declared,
                *self._sweeps,
                self._residual_check(shapes),
                *self._inverse,
                *self._substitution_sweeps(shapes),
            ],
            scratch={right_side: shapes[unknown], solution: shapes[residual]} if self._inverse else {},
        )

    def _residual_check(self, shapes: Mapping[str, Sequence[Any]]) -> Step:
        (unknown, residual, *_), tolerance = self._names, self._tolerance
        if tolerance is None:
            return Step()
        is_field = isinstance(tolerance, str)
        if is_field:
            arguments.one_of("field of shape () for a tolerance", tolerance, [n for n in shapes if not shapes[n]])
        message = (
            f"the solve for '{unknown}' did not converge. Give it more iterations, a shorter step or float64, or raise "
            f"its tolerance: '{residual}' must be within {tolerance:{'' if is_field else 'g'}} of zero."
        )
        alarm, check_stage = f"{unknown}_is_unsolved", _check_by_field if is_field else _check_residual
        check = check_stage.bind(residual=residual, is_unsolved=alarm, tolerance=tolerance)
        return Step(
            self._sweeps_in_role("check", [check]), scratch={alarm: integers()}, alarms={alarm: (message, unknown)}
        )

    def _substitution_sweeps(self, shapes: Mapping[str, Sequence[Any]]) -> list[Sweep]:
        unknown, residual, *_ = self._names
        if self._substitutes:
            (negate,) = self._sweeps_in_role("substitute", _negate.over(math.prod(shapes[residual])))
            own = {"right_side": GRADIENT + unknown, "solution": GRADIENT + residual}
            for name in (name for sweep in self._substitutes for _, name in sweep.aliases if name.startswith(GRADIENT)):
                arguments.one_of("field to take the gradient of", name.removeprefix(GRADIENT), shapes)
            return [sweep.bind(**own) for sweep in (*self._substitutes, negate)]
        if self._substitute is None:
            return []
        last = [sweep for sweep in self._sweeps if sweep.role == "find"][-1]
        aliases = (*last.aliases, ("solve_unknown", unknown), ("solve_residual", residual))
        constants = Constants([*last.constants, ("solve_substitute", self._substitute)])
        return [Sweep(_substitute, (), aliases=aliases, integers=last.integers, constants=constants)]


def is_substitution(sweep: Sweep, solve: Solving | None = None) -> bool:
    """Whether its adjoint is a substitute that is a `ti.func`: of this solve, or of any."""
    return sweep.stage is _substitute and (solve is None or sweep.meaning("solve_unknown") == solve.unknown)


def _inverse_bindings(names: Solving) -> dict[str, str]:
    return {"right_side": names.right_side, "solution": names.solution}


@bookkeeping(check_indices=False)
def _negate(now: Frame, next: Frame, p: Frame, k: int) -> None:
    now.solution.flat[k] = -now.solution.flat[k]


@func
def _is_unsolved(now: Frame, tolerance: Value) -> Value:
    """A residual that is NaN or infinite is never within the tolerance."""
    largest = 0.0
    for k in range(entry_count(now, "residual")):
        largest = ti.max(largest, abs(entry(now, "residual", k)))
    return int(not (largest <= tolerance and largest < math.inf))


@bookkeeping(check_indices=False)
def _check_residual(now: Frame, next: Frame, p: Frame) -> None:
    now.is_unsolved = _is_unsolved(now, p.tolerance)


@bookkeeping(check_indices=False)
def _check_by_field(now: Frame, next: Frame, p: Frame) -> None:
    now.is_unsolved = _is_unsolved(now, now.tolerance)


def _substitute_adjoint(now: Frame, next: Frame, p: Frame, grad: Frame) -> None:
    for k in range(entry_count(now, "solve_residual")):
        grad.now.solve_residual.flat[k] = -grad.now.solve_unknown.flat[k]
    p.solve_substitute(now, p, grad.now.solve_residual)


@stage(adjoint=_substitute_adjoint, check_indices=False, tangent_from_adjoint=True)
def _substitute(now: Frame, next: Frame, p: Frame) -> None:
    """Its adjoint gives the residual the gradient -λ, where (dr/dx)ᵀ λ = x̄."""

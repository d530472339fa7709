"""`dl.Solve`: an equation inside a step, whose solution has an implicit gradient."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from difflab import arguments
from difflab.engine.backend import internals
from difflab.engine.blocks.fields import entry, entry_count
from difflab.engine.model.program import integers
from difflab.engine.model.quantities import number
from difflab.engine.model.stages import Frame, Function, Solving, Stage, Sweep, bookkeeping, stage
from difflab.engine.model.step import Block, Step
from difflab.language import Value, func, ti

Stages = Sequence[Sweep | Stage] | Sweep | Stage

_LARGEST_FINITE = 0x7FEFFFFFFFFFFFFF  # as bits


class Solve(Block):
    """Finds the scratch field `unknown`, x, at which the scratch field `residual`, r(x, inputs), is zero.

    No iteration is kept or differentiated. The backward pass solves (dr/dx)ᵀ λ = x̄, with products from the adjoint
    of `stages`, and then runs that adjoint with -λ. Either solve raises `SimulationError` if it falls short.

    Args:
        unknown: The name of a float scratch field.
        residual: The name of another, with as many numbers.
        find: Bookkeeping or array stages that write the unknown, by any means.
        stages: Ordinary stages that compute the residual from it.
        tolerance: The largest magnitude in the residual that counts as zero, or a field in which `find` leaves that.
        inverse: Bookkeeping or array stages that write `now.solution`, roughly (dr/dx)⁻ᵀ `now.right_side`. They
            run only in the backward pass, and may read what `find` left, such as a factored matrix. The nearer
            they are, the quicker it is, and the gradient is the same. Without them, up to 128 unknowns are solved
            densely, and more by GMRES alone.
        substitute: In place of `inverse`, a `ti.func` `(now, p, vector)` that replaces `vector.flat` by exactly
            (dr/dx)⁻ᵀ times itself. It has the bindings of the last stage in `find`. It is believed, as an adjoint
            is, and so the backward pass stays in one launch.
    """

    _substitute: Function | None = None

    def __init__(
        self,
        unknown: str,
        residual: str,
        *,
        find: Stages,
        stages: Stages,
        tolerance: float | str,
        inverse: Stages = (),
        substitute: Function | None = None,
    ) -> None:
        buffers = ("", "") if substitute else (f"{unknown}_right_side", f"{unknown}_solution")
        self._names, self._substitute = Solving(unknown, residual, *buffers), substitute
        self._tolerance = tolerance if isinstance(tolerance, str) else number("tolerance", tolerance)
        if not isinstance(self._tolerance, str) and not 0 < self._tolerance < math.inf:
            raise ValueError(f"tolerance must be positive and finite, not {tolerance}.")
        if substitute and (inverse or not internals.is_inlined_func(substitute)):
            raise ValueError("substitute must be a @ti.func, and takes the place of inverse.")
        if unknown == residual or not find or not stages:
            raise ValueError("A Solve needs two different fields, a stage in find, and one in stages.")
        self._sweeps = [*self._as("find", find), *self._as("residual", stages)]
        self._inverse = [sweep.bind(**_buffers(self._names)) for sweep in self._as("inverse", inverse)]

    def _as(self, role: Literal["find", "residual", "check", "inverse"], given: Stages) -> list[Sweep]:
        listed = [given] if isinstance(given, Stage | Sweep) else given
        sweeps = [entry.over() if isinstance(entry, Stage) else entry for entry in listed]
        for sweep in sweeps:
            if not isinstance(sweep, Sweep):
                raise TypeError(f"{sweep!r} is not a stage. A Solve holds only stages: put other blocks before it.")
            if role in ("find", "inverse") and sweep.stage.kind == "element":
                raise TypeError(f"Nothing in {role} has a gradient. Make {sweep.stage.name} a @dl.bookkeeping stage.")
        return [dataclasses.replace(sweep, solve=self._names, role=role) for sweep in sweeps]

    def _step(self, shapes: Mapping[str, Sequence[Any]], state: Mapping[str, Sequence[int]]) -> Step:
        unknown, residual, right_side, solution = self._names
        for name in (unknown, residual):
            arguments.one_of("scratch field to solve with", name, [known for known in shapes if known not in state])
        sizes = [tuple(shapes[name]) for name in (unknown, residual)]
        if not all(isinstance(size, int) for shape in sizes for size in shape) or not 0 < math.prod(
            sizes[0]
        ) == math.prod(sizes[1]):
            raise ValueError(f"{unknown} and {residual} must have fixed shapes and as many numbers, not {sizes}.")
        if isinstance(self._tolerance, str):
            arguments.one_of("field of shape () for a tolerance", self._tolerance, [n for n in shapes if not shapes[n]])
        alarm, bound = (
            f"{unknown}_is_unsolved",
            self._tolerance if isinstance(self._tolerance, str) else f"{self._tolerance:g}",
        )
        message = (
            f"the solve for '{unknown}' did not converge. Give it more iterations, a shorter step or float64, or raise "
            f"its tolerance: '{residual}' must be within {bound} of zero."
        )
        checking = _check_by_field if isinstance(self._tolerance, str) else _check_residual
        check = checking.bind(residual=residual, is_unsolved=alarm, tolerance=self._tolerance)
        buffers = {right_side: shapes[unknown], solution: shapes[residual]} if self._inverse else {}
        return Step(
            [*self._sweeps, *self._as("check", [check]), *self._inverse, *self._substitution()],
            scratch={alarm: integers(), **buffers},
            alarms={alarm: (message, unknown)},
        )

    def _substitution(self) -> list[Sweep]:
        if self._substitute is None:
            return []
        last = [sweep for sweep in self._sweeps if sweep.role == "find"][-1]
        aliases = (*last.aliases, ("solve_unknown", self._names.unknown), ("solve_residual", self._names.residual))
        constants = (*last.constants, ("solve_substitute", self._substitute))
        return [Sweep(_substitute, (), aliases=aliases, integers=last.integers, constants=constants)]


def _buffers(names: Solving) -> dict[str, str]:
    return {"right_side": names.right_side, "solution": names.solution}


@func
def _exceeds(now: Frame, tolerance: Value) -> Value:
    """By the bits of each magnitude, where NaN is the largest. Taichi's fast arithmetic would assume it away."""
    largest = ti.i64(0)
    for k in range(entry_count(now, "residual")):
        largest = ti.max(largest, ti.bit_cast(ti.cast(entry(now, "residual", k), ti.f64), ti.i64) & ti.i64(2**63 - 1))
    return int(largest > ti.min(ti.bit_cast(ti.cast(tolerance, ti.f64), ti.i64), ti.i64(_LARGEST_FINITE)))


@bookkeeping(check_indices=False)
def _check_residual(now: Frame, next: Frame, p: Frame) -> None:
    now.is_unsolved = _exceeds(now, p.tolerance)


@bookkeeping(check_indices=False)
def _check_by_field(now: Frame, next: Frame, p: Frame) -> None:
    now.is_unsolved = _exceeds(now, now.tolerance)


def _substitute_adjoint(now: Frame, next: Frame, p: Frame, grad: Frame) -> None:
    for k in range(entry_count(now, "solve_residual")):
        grad.now.solve_residual.flat[k] = -grad.now.solve_unknown.flat[k]
    p.solve_substitute(now, p, grad.now.solve_residual)


@stage(adjoint=_substitute_adjoint, check_indices=False)
def _substitute(now: Frame, next: Frame, p: Frame) -> None:
    """Its adjoint gives the residual the gradient -λ, where (dr/dx)ᵀ λ = x̄."""

"""The tangent of a `Solve` whose substitute the compiler cannot transpose.

With r(x, inputs) = 0, the tangent of x solves (dr/dx) ẋ = -(dr/dinputs) times their tangents. Products with dr/dx come
from the tangents of the residual's stages. The transposed inverse is a preconditioner, and exact if dr/dx is symmetric.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from difflab.errors import SimulationError
from difflab.program.program import Slot, Workspace, tangent_slot
from difflab.program.stages import Solving
from difflab.runtime.gmres import solve


class TangentSolveParts(NamedTuple):
    """Its passes, which are called with the substep, and their arrays."""

    product: Callable[[int], None]
    probes: Mapping[str, Tensor]  # (batch, tangents, ...), by label
    transposed_inverse: Callable[[int], None] | None
    gradients: Mapping[Slot, Tensor]  # on which a substitute works


class TangentSolve:
    """Runs after the tangents of the residual's stages, which took that of the unknown as it was."""

    def __init__(self, names: Solving, run: Workspace, parts: TangentSolveParts) -> None:
        self._names, self._run, self._parts = names, run, parts
        self._unknown, self._residual = (parts.probes[f"now.{name}"] for name in names[:2])

    def push_forward(self, t: int) -> None:
        right_side = -self._tangent(f"now.{self._names.residual}", t).flatten(0, 1)
        if not right_side.any():
            return
        right_side, product = right_side.reshape(len(right_side), -1), functools.partial(self._multiply, t)
        inverse = functools.partial(self._invert, t) if self._parts.transposed_inverse else None
        found, errors = solve(product, right_side, inverse)
        if errors is not None and inverse:  # far from symmetry, a transposed inverse may do harm
            found, errors = solve(product, right_side, None)
        if errors is not None:
            raise self._failure(t, errors)
        product(found)
        for label, probe in self._parts.probes.items():
            self._tangent(label, t).add_(probe)

    def _tangent(self, label: str, t: int) -> Tensor:
        slot = tangent_slot(self._run.slot(label))
        return self._run.frame_of(self._run.arrays[slot], slot, label.partition(".")[0], t)

    def _multiply(self, t: int, vector: Tensor) -> Tensor:
        for probe in self._parts.probes.values():
            probe.zero_()
        self._unknown.copy_(vector.view(self._unknown.shape))
        self._parts.product(t)
        return self._residual.reshape(vector.shape).to(vector.dtype, copy=True)

    def _invert(self, t: int, vector: Tensor) -> Tensor:
        columns = vector.unflatten(0, self._unknown.shape[:2]).unbind(1)
        return torch.stack([self._invert_one(t, column) for column in columns], 1).flatten(0, 1)

    def _invert_one(self, t: int, vector: Tensor) -> Tensor:
        names, gradients, sign = self._names, self._parts.gradients, 1
        if names.solution:
            right_side, solution = (self._run.view(f"now.{name}", t) for name in names[2:])
        else:
            right_side, solution, sign = *(gradients[Slot("scratch", name)] for name in names[:2]), -1
        for array in (solution, *gradients.values()):
            array.zero_()
        right_side.copy_(vector.reshape(right_side.shape))
        assert self._parts.transposed_inverse is not None
        self._parts.transposed_inverse(t)
        return sign * solution.reshape(vector.shape).to(vector.dtype)

    def _failure(self, t: int, errors: Tensor) -> SimulationError:
        names, environment = self._names, int(errors.argmax()) // self._unknown.shape[1]
        step = self._run.clock + t // self._run.program.substeps + 1
        message = (
            f"At step {step}, in environment {environment}, the solve for the tangent of '{names.unknown}' did not "
            f"converge: a share of {errors.max():.2g} is left. The derivative of '{names.residual}' is singular, or "
            "badly conditioned. Use reverse mode or float64, give the Solve an inverse=, or scale the equations."
        )
        return SimulationError(message, step, environment, names.unknown)

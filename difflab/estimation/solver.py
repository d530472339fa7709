"""Gives a `Problem` to SciPy's trust-region method, in units that make the result independent of the user's."""

from typing import Any

import torch
from scipy import optimize
from torch import Tensor

from difflab.estimation.problem import Point, Problem

_LEAST_EFFECT = 0.1  # the share of the residuals by which a unit of an unknown changes them
_FLAT, _SHORT = 1e-15, 1e-6  # a slope and a step at which to stop


class Solver:
    """SciPy's variables start at 1, from which it takes its first radius. Its residuals start with a norm of 1."""

    def __init__(self, problem: Problem, first_step: float, tolerance: float) -> None:
        self._problem, self._tolerance, start = problem, tolerance, problem.start
        self.vector, self._linearised, self._tried = start.vector, start, (start.vector, start.residuals)
        self._norm = float(start.residuals.norm()) or 1.0
        # An unknown's unit is its guess, unless that is too small to matter, as one of 0 is.
        effective = _LEAST_EFFECT * self._norm / start.jacobian.flatten(0, 2).norm(dim=0)
        self._units = first_step * start.vector.abs().maximum(effective.nan_to_num(posinf=1))

    def solve(self, iterations: int) -> bool:
        """Moves `vector`, and returns whether it has converged."""
        problem, tolerance = self._problem, self._tolerance
        found = optimize.least_squares(
            self._scaled_residuals,
            torch.ones_like(self._units).numpy(),
            self._scaled_jacobian,
            [(1 + (side - problem.start.vector) / self._units).numpy() for side in (problem.low, problem.high)],
            ftol=tolerance,
            xtol=min(tolerance, _SHORT),
            gtol=_FLAT,
            max_nfev=iterations + 1,
        )
        return bool(found.success)

    def point(self) -> Point:
        vector = self.vector
        if not torch.equal(vector, self._linearised.vector):
            self._linearised = Point(vector, self._residuals_at(vector), self._problem.jacobian(vector))
        return self._linearised

    def _vector_at(self, variables: Any) -> Tensor:
        problem = self._problem
        return (problem.start.vector + (torch.from_numpy(variables) - 1) * self._units).clamp(problem.low, problem.high)

    def _residuals_at(self, vector: Tensor) -> Tensor:
        if not torch.equal(vector, self._tried[0]):
            self._tried = vector, self._problem.residuals(vector)
        return self._tried[1]

    def _scaled_residuals(self, variables: Any) -> Any:
        """For infinite ones, SciPy takes a shorter step."""
        residuals = self._residuals_at(self._vector_at(variables)).flatten() / self._norm
        return torch.cat([residuals, torch.zeros_like(self._units)]).numpy()

    def _scaled_jacobian(self, variables: Any) -> Any:
        """SciPy asks for one after each step that it accepts. After one that gains so little, it mostly stops."""
        self.vector, last = self._vector_at(variables), self._linearised
        is_near = self._residuals_at(self.vector).square().sum() > (1 - self._tolerance) * last.residuals.square().sum()
        scaled = (last if is_near else self.point()).jacobian.flatten(0, 2) * (self._units / self._norm)
        # Without these rows SciPy fills its radius with a move that changes nothing, if there is one.
        damping = self._problem.resolution * scaled.norm(dim=0).max() * torch.ones_like(self._units)
        return torch.cat([scaled, damping.diag()]).numpy()

"""What a fit's residuals and Jacobian say of the errors of anything that is computed from its unknowns."""

import torch
from torch import Tensor

from difflab.estimation.jackknife import standard_errors
from difflab.estimation.problem import Point, Problem

_REACH = 0.2  # the most that a difference changes the residuals, as a share of them
_LEAST_SLOPE = 0.1


class Uncertainty:
    """Through impacts or chaos, a derivative is steeper than the trend around it, and promises too much.

    So each unknown's error is widened by the ratio of its derivative to a difference across that error.
    """

    def __init__(self, problem: Problem, point: Point) -> None:
        self._point, self._resolution = point, problem.resolution
        self._lengths = point.jacobian.flatten(0, 2).norm(dim=0)
        linear = self._linear_errors(torch.eye(len(point.vector)).to(point.vector))
        steps = torch.fmin(2 * linear, _REACH * point.residuals.norm() / self._lengths).nan_to_num(0, 0)
        steps = steps.maximum(self._resolution * point.vector.abs())
        self._widening = 1 / problem.relative_slopes(point, steps).clamp(_LEAST_SLOPE, 1)
        self.of_unknowns = linear * self._widening

    def of(self, gradients: Tensor) -> Tensor:
        """The errors of the quantities that have these gradients (m, n) to the unknowns."""
        parts = (gradients / self._lengths).nan_to_num(0, 0, 0)
        widening: Tensor = ((parts * self._widening).norm(dim=1) / parts.norm(dim=1)).nan_to_num(1)
        return widening * self._linear_errors(gradients)

    def _linear_errors(self, gradients: Tensor) -> Tensor:
        return standard_errors(self._point.residuals, self._point.jacobian, gradients, self._resolution)

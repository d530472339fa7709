"""`dl.least_squares`, and its result."""

from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor

from difflab import arguments
from difflab.estimation.problem import Bounds, Problem, Residuals, Values
from difflab.estimation.solver import Solver
from difflab.estimation.uncertainty import Uncertainty
from difflab.language import Quantity
from difflab.quantities import size
from difflab.torch_modes import outside_inference


class Fit:
    """The `values` that `least_squares` found by name, their standard `errors`, and whether it `has_converged`.

    Two errors on either side of a value hold the truth in about 95% of fits, or more. An error is infinite for a value
    that the residuals do not determine.
    """

    def __init__(self, values: Values, errors: Values, has_converged: bool, uncertainty: Uncertainty | None) -> None:
        self.values, self.errors, self.has_converged, self._uncertainty = values, errors, has_converged, uncertainty

    @outside_inference()
    @torch.no_grad()
    def errors_of(self, function: Callable[[Values], Mapping[str, Tensor]]) -> Values:
        """The standard errors of what `function` computes from the values, as a dict of tensors.

        A product or a ratio may be well known, and its parts not at all.
        """
        if self._uncertainty is None:
            raise ValueError("This fit has no errors. Call least_squares without errors=False.")
        found = function(dict(self.values))
        if not isinstance(found, Mapping) or not found or not all(isinstance(own, Tensor) for own in found.values()):
            raise TypeError(f"The function must return a dict of tensors, not {found!r}.")

        def joined(values: Values) -> Tensor:
            return torch.cat([own.flatten().to("cpu", torch.float64) for own in function(values).values()])

        slopes = torch.func.jacrev(joined)(self.values)
        gradients = torch.cat([own.reshape(len(own), -1).to("cpu", torch.float64) for own in slopes.values()], 1)
        parts = self._uncertainty.of(gradients).split([own.numel() for own in found.values()])
        return {name: part.view(own.shape).to(own) for (name, own), part in zip(found.items(), parts, strict=True)}


@outside_inference()
@torch.no_grad()
def least_squares(
    residuals: Residuals,
    guess: Mapping[str, Quantity],
    *,
    bounds: Bounds | None = None,
    per_recording: Collection[str] = (),
    iterations: int = 100,
    tolerance: float = 1e-6,
    first_step: float = 1.0,
    errors: bool = True,
) -> Fit:
    """Minimise the sum of the squares of `residuals(values)`, by `torch.func.jacfwd` and SciPy's trust-region method.

    Args:
        residuals: From a dict like `guess` to simulated minus recorded values, (time, recording, ...) or (time,).
            Recordings must be independent. The samples of one need not be. Pad short ones with zeros.
        guess: Each unknown's first value. Numbers become float64 tensors.
        bounds: (low, high) for some of the unknowns.
        per_recording: The names of unknowns with a row for each recording, such as its start. They share tangents.
        iterations: The most steps to try. With 0 the result has the guess, and its errors.
        tolerance: The fit has converged when a step lowers the sum by a smaller share.
        first_step: About the share of its guess by which the first step may change a value.
        errors: Whether to find them. That takes two more runs for each unknown.
    """
    iterations = arguments.count("iterations", iterations, least=0)
    tolerance = max(size("tolerance", tolerance, below=1), torch.finfo(torch.float64).eps)
    first_step = size("first_step", first_step, may_be_zero=False)
    names = [per_recording] if isinstance(per_recording, str) else per_recording
    problem = Problem(residuals, guess, bounds or {}, names)
    solver = Solver(problem, first_step, tolerance)
    has_converged = iterations > 0 and solver.solve(iterations)
    uncertainty = Uncertainty(problem, solver.point()) if errors else None
    found = {} if uncertainty is None else problem.values(uncertainty.of_unknowns)
    return Fit(problem.values(solver.vector), found, has_converged, uncertainty)

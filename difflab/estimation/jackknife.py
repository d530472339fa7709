"""Standard errors of a least-squares fit, from how far it would move without each part of the data.

The textbook's (JᵀJ)⁻¹σ² counts every sample as news, and is many times too small for residuals that are smooth in time.
"""

import math

import torch
from scipy import special
from torch import Tensor

_STRETCHES = 5  # of a recording. More would be less independent, and fewer leave hardly a degree of freedom.
_COVERAGE = 0.975  # on one side
_ALONE = 1e-6  # a direction of which the other parts hold a smaller share is known from one part alone
_NEGLIGIBLE = 1e-3  # of a variance


def standard_errors(residuals: Tensor, jacobian: Tensor, gradients: Tensor, resolution: float) -> Tensor:
    """Of the quantities that have these `gradients` (m, n) to the unknowns. Infinite where the data do not fix one.

    Args:
        residuals: (time, recordings, k).
        jacobian: (time, recordings, k, n).
        resolution: A singular value below this share of the largest may be rounding.
    """
    lengths = jacobian.flatten(0, 2).norm(dim=0)
    lengths = torch.where(lengths > 0, lengths, resolution**3)
    left, singular, right = torch.linalg.svd(jacobian.flatten(0, 2) / lengths, full_matrices=False)
    is_kept, gradients = singular > resolution * singular[0], gradients / lengths
    left, singular, right = left[:, is_kept], singular[is_kept], right[is_kept]
    loadings = gradients @ right.T / singular  # on the columns of `left`, which are orthonormal
    is_free = (gradients - gradients @ right.T @ right).norm(dim=1) > resolution * loadings.norm(dim=1)

    step = left.T @ residuals.flatten()
    basis, rest = left.view(*residuals.shape, len(step)), residuals - (left @ step).view_as(residuals)
    spread = _spread(basis, rest, loadings, 1)
    if spread.isinf().any():  # what only one recording shows
        spread = torch.where(spread.isinf(), _spread(basis, rest, loadings, _STRETCHES), spread)
    # A fit that stopped early or at a bound is a step of Gauss-Newton from the one whose spread that is.
    return spread.hypot(loadings @ step).masked_fill(is_free, math.inf)


def _spread(basis: Tensor, residuals: Tensor, loadings: Tensor, stretches: int) -> Tensor:
    """The linearised jackknife over so many stretches of each recording, widened for its degrees of freedom."""
    parts = list(zip(basis.tensor_split(stretches), residuals.tensor_split(stretches), strict=True))
    leverages = torch.cat([torch.einsum("tgki,tgkj->gij", own, own) for own, _ in parts])
    scores = torch.cat([torch.einsum("tgki,tgk->gi", *part) for part in parts])
    shares, axes = torch.linalg.eigh(leverages)
    along, is_alone = loadings @ axes, (1 - shares < _ALONE)[:, None]
    weights = (along / (1 - shares[:, None])).masked_fill(is_alone, 0) @ axes.mT  # (parts, m, n)
    variance: Tensor = (weights @ scores[..., None]).square().sum((0, 2))
    freedom = _degrees_of_freedom(weights, leverages)
    widening: Tensor = torch.from_numpy(special.stdtrit(freedom.numpy(), _COVERAGE) / special.ndtri(_COVERAGE))
    is_unchecked = (along * is_alone).square().sum((0, 2)) > _NEGLIGIBLE * loadings.square().sum(1)
    return (widening * variance.sqrt()).masked_fill(is_unchecked, math.inf)


def _degrees_of_freedom(weights: Tensor, leverages: Tensor) -> Tensor:
    """Satterthwaite's. For white noise the parts' shifts have the covariance diag(own) - shared sharedᵀ."""
    shared = weights @ leverages
    own, squares = (shared * weights).sum(2), shared.square().sum(2)
    crossed = torch.einsum("gmi,gmj->mij", shared, shared).square().sum((1, 2))
    freedom = (own - squares).sum(0).square() / ((own * (own - 2 * squares)).sum(0) + crossed)
    return freedom.nan_to_num(1, 1, 1).clamp(min=1)

"""Solves a batch of systems A x = b, each known only by its products."""

from collections.abc import Callable

import torch
from torch import Tensor

Linear = Callable[[Tensor], Tensor]  # of (batch, n)

_BASIS_VALUES, _FEWEST, _MOST = 2**24, 30, 500  # which set the products between restarts
_RESTARTS = 50
_DIGITS, _FEWEST_DIGITS = 0.75, 0.6  # the share of its type's digits that A x must have right, or at least if it stalls
_REFINEMENT = 8  # the least factor by which a pass of refinement must cut the remainder
_PROGRESS = 0.9  # a restart must leave less than this share of the remainder
_ROUNDING = 1000  # a remainder of so many times what one product rounds away is as good as it gets
_WORST = 0.02  # and then only up to this share of b, or the huge x of a singular system would pass


def solve(product: Linear, b: Tensor, preconditioner: Linear | None) -> tuple[Tensor, Tensor | None]:
    """Returns x, and if any system did not converge, |b - A x| / |b| for each that did not.

    With a good preconditioner P, iterative refinement is enough: x += P (b - A x). Restarted GMRES (Saad and Schultz,
    1986) takes over when that is slow. A b that is not finite gives NaN.
    """
    if preconditioner is not None:
        x, before, size = preconditioner(b), 1.0, b.abs().amax(1, keepdim=True).clamp_(min=torch.finfo(b.dtype).tiny)
        while True:
            remainder = b - product(x)
            left = float((remainder / size).abs_().max())
            if not left < before / _REFINEMENT:
                break
            if left <= torch.finfo(b.dtype).eps ** _DIGITS:
                return x, None
            x, before = x + preconditioner(remainder), left
        if left <= torch.finfo(b.dtype).eps ** _FEWEST_DIGITS:  # rounding stopped it
            return x, None
    x, errors = _gmres(product, b, preconditioner)
    return x, errors if errors.any() else None


def _gmres(product: Linear, b: Tensor, preconditioner: Linear | None) -> tuple[Tensor, Tensor]:
    epsilon, size = torch.finfo(b.dtype).eps, b.double().norm(dim=1, keepdim=True)
    unit = torch.where((size > 0) & size.isfinite(), b / size, 0)
    x, remainder, left, gain = torch.zeros_like(unit), unit, unit.norm(dim=1), torch.zeros_like(size[:, 0])
    target = epsilon**_DIGITS

    def times_a(vector: Tensor) -> Tensor:
        nonlocal gain
        image = product(vector.to(b.dtype)).double()
        gain = torch.fmax(gain, image.norm(dim=1) / vector.norm(dim=1))
        return image

    def inverted(vector: Tensor) -> Tensor:
        return vector if preconditioner is None else preconditioner(vector.to(b.dtype)).double()

    for _ in range(_RESTARTS):
        if (left <= target).all():
            break
        trial = x + _cycle(times_a, inverted, remainder, target)
        after = unit - times_a(trial)
        is_better, has_progressed = after.norm(dim=1) < left, (after.norm(dim=1) < _PROGRESS * left) & (left > target)
        x, remainder = torch.where(is_better[:, None], trial, x), torch.where(is_better[:, None], after, remainder)
        left = remainder.norm(dim=1)
        if not has_progressed.any():
            break
    floor = (_ROUNDING * epsilon * gain * x.norm(dim=1)).clamp(
        min=epsilon**_FEWEST_DIGITS, max=min(_WORST, epsilon**0.25)
    )
    return (x * size).to(b.dtype), torch.where(left <= floor, 0, left)


def _cycle(times_a: Linear, inverted: Linear, remainder: Tensor, target: float) -> Tensor:
    """The step that leaves the least remainder, among those in one Krylov space."""
    batch, n = remainder.shape
    length = min(n, max(_FEWEST, min(_MOST, _BASIS_VALUES // (batch * n))))
    size = remainder.norm(dim=1)
    is_open = size > target
    basis, steps = remainder.new_empty(batch, length + 1, n), remainder.new_empty(batch, length, n)
    basis[:, 0] = torch.where(is_open[:, None], remainder / size[:, None], 0)
    # With w H = 0 and w[0] = 1 for the Hessenberg matrix H, the least remainder is size / |w|.
    columns, null = [], remainder.new_ones(batch, 1)
    for k in range(length):
        steps[:, k] = torch.where(is_open[:, None], inverted(basis[:, k]), 0)
        vector, known = torch.where(is_open[:, None], times_a(steps[:, k]), 0)[:, None], basis[:, : k + 1]
        first = vector @ known.mT
        vector = vector - first @ known
        second = vector @ known.mT  # Gram-Schmidt twice stays orthogonal
        vector, shares = (vector - second @ known)[:, 0], (first + second)[:, 0]
        rest = torch.where(is_open, vector.norm(dim=1), 1)  # a system that is done gets columns that change nothing
        columns.append(torch.cat([shares, rest[:, None]], dim=1))
        null = torch.cat([null, (-(null * shares).sum(1) / rest)[:, None]], dim=1)
        is_open = is_open & (size > target * null.norm(dim=1))
        if not is_open.any():
            break
        basis[:, k + 1] = torch.where(is_open[:, None], vector / rest[:, None], 0)
    hessenberg = torch.nn.utils.rnn.pad_sequence([column.T for column in columns]).permute(2, 0, 1)
    q, r = torch.linalg.qr(hessenberg)
    weights = torch.linalg.solve_triangular(r, size[:, None, None] * q[:, :1].mT, upper=True)
    return torch.bmm(weights.nan_to_num(0, 0, 0).mT, steps[:, : len(columns)])[:, 0]

"""Whether a step is short enough for a network of springs."""

import contextlib
import math

import torch
from torch import Tensor

_KRYLOV_VECTORS = 24
_REDUNDANT = 1e-6  # a singular value of the joints' unit rows
_HOPELESS = 1e18  # an eigenvalue that would need a billion substeps


def check_stability(
    jacobian: Tensor,
    ends: Tensor,
    inverse_mass: Tensor,
    stiffness: Tensor,
    dashpot: Tensor,
    damping: Tensor,
    dt: float,
    substeps: int,
    constraints: Tensor | None = None,
) -> None:
    """Refuse a step for which the fastest small vibration grows. Parameters have a leading axis of 1 or the batch.

    Args:
        jacobian: (1 or batch, springs, 2, coordinates): how each end's motion lengthens its spring.
        ends: (springs, 2) indices of bodies.
        inverse_mass: (1 or batch, bodies, coordinates).
        constraints: (1 or batch, rows, bodies, coordinates): the motions that joints forbid.
    """
    if not len(ends) or not all(map(len, (jacobian, inverse_mass, stiffness, dashpot, damping))):
        return
    values = inverse_mass, stiffness, dashpot, damping
    if max(map(len, values)) > 1 and len(jacobian) == 1 and (constraints is None or len(constraints) == 1):
        worst = [value.amax(0, keepdim=True) for value in values]
        with contextlib.suppress(ValueError):  # all are stable if one with the worst of each value is
            return check_stability(jacobian, ends, worst[0], worst[1], worst[2], worst[3], dt, substeps, constraints)
    jacobian = jacobian * inverse_mass.sqrt()[:, ends.long()]
    forbidden = None if constraints is None else _row_space(constraints * inverse_mass.sqrt()[:, None])

    def excess(parts: int) -> float:
        # Kick then drift is stable while every eigenvalue of (h^2 K + 2 h C) / M is below 2 (1 + retained).
        h = dt / parts
        largest = _largest_eigenvalue(jacobian, ends, h * h * stiffness + 2 * h * dashpot, forbidden)
        return float((largest / (2 + 2 * torch.exp(-damping.cpu() * h))).max())

    if (ratio := excess(substeps)) > 1:
        enough = math.ceil(substeps * math.sqrt(ratio))
        while (left := excess(enough)) > 1:
            enough = math.ceil(enough * math.sqrt(left))
        raise ValueError(
            f"The springs are unstable: with dt = {dt:g}, their stiffness and dashpots are {ratio:.3g} times the "
            f"limit. Use substeps={enough}, a shorter dt, softer springs or heavier masses."
        )


def _row_space(rows: Tensor) -> Tensor:
    """An orthonormal basis of them, with zeros in place of the rows that are redundant."""
    matrix = rows.double().cpu().flatten(2).nan_to_num(0, 0, 0)
    _, sizes, basis = torch.linalg.svd(torch.nn.functional.normalize(matrix, dim=2), full_matrices=False)
    kept: Tensor = basis * (sizes > _REDUNDANT)[..., None]
    return kept.reshape(*kept.shape[:2], *rows.shape[2:])


def _largest_eigenvalue(jacobian: Tensor, ends: Tensor, weight: Tensor, forbidden: Tensor | None) -> Tensor:
    """Of J' diag(weight) J, for the motions that are allowed, by Rayleigh-Ritz on a Krylov space.

    Never too high, so nothing stable is refused.
    """
    jacobian, weight, ends = jacobian.double().cpu(), weight.double().cpu(), ends.long().cpu()
    shape = max(len(jacobian), len(weight)), int(ends.max()) + 1, jacobian.shape[-1]
    if forbidden is not None:
        shape = max(shape[0], len(forbidden)), forbidden.shape[2], shape[2]

    def allowed(motion: Tensor) -> Tensor:
        if forbidden is None:
            return motion
        return motion - ((forbidden * motion[:, None]).sum((2, 3), keepdim=True) * forbidden).sum(1)

    def applied(motion: Tensor) -> Tensor:
        tension = weight * (jacobian * allowed(motion)[:, ends]).sum((2, 3))
        forces = (tension[..., None, None] * jacobian).flatten(1, 2)
        return allowed(motion.new_zeros(shape).index_add_(1, ends.flatten(), forces))

    vectors = [torch.randn(shape, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))]
    while len(vectors) < min(_KRYLOV_VECTORS, math.prod(shape[1:])):
        vectors.append(torch.nn.functional.normalize(applied(vectors[-1]), dim=(1, 2)))  # type: ignore[arg-type]
    basis = torch.linalg.qr(torch.stack(vectors, dim=-1).flatten(1, 2)).Q
    images = torch.stack([applied(column.reshape(shape)).flatten(1) for column in basis.unbind(-1)], dim=-1)
    if not (images.abs() < _HOPELESS).all():
        raise ValueError("The springs are unstable at any practical step. Check the units of dt, stiffness and mass.")
    largest: Tensor = torch.linalg.eigvalsh(basis.mT @ images)[:, -1]
    return largest

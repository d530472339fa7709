"""A user's cost along trajectories, and its quadratic model in the simulator's tangent space."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

import difflab as dl
from difflab.interfaces import states

_PIECE_VALUES = 2**21  # in the copies of the points that are differentiated at once


class Points(NamedTuple):
    """States and what goes with them, from any steps and environments, as one batch."""

    fields: Mapping[str, Tensor]
    ages: Tensor
    parameters: Mapping[str, Tensor]  # each with a leading axis of 1 or the batch
    action: Tensor | None  # None after the last step
    goal: Tensor | None

    @property
    def state(self) -> dl.State:
        """Torch code cannot take its clock for every point's."""
        return states.without_clock(self.fields, self.ages, states.RunParameters(self.parameters))

    @property
    def floats(self) -> dict[str, Tensor]:
        return {name: field for name, field in self.fields.items() if field.is_floating_point()}

    def chosen(self, rows: Tensor) -> "Points":
        action, goal = (None if own is None else own[rows] for own in (self.action, self.goal))
        fields = {name: field[rows] for name, field in self.fields.items()}
        return Points(fields, self.ages[rows], states.rows_of(self.parameters, rows), action, goal)


class Cost:
    """`function` takes a state, then any action, and then any goal."""

    def __init__(self, name: str, function: Callable[..., Tensor]) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function of a state that gives a tensor, not {function!r}.")
        self._name, self._function = name, function

    def values(self, points: Points) -> Tensor:
        """(points,). A function that asks for the time as one number is called once for each."""
        others = [own for own in (points.action, points.goal) if own is not None]
        try:
            return self._checked(self._function(points.state, *others), len(points.ages))
        except states.NoOneClockError:
            groups = list(states.by_age(points.state))
        parts = [self._checked(self._function(own, *(o[rows] for o in others)), len(rows)) for rows, own in groups]
        return states.in_order(parts, [rows for rows, _ in groups], 0)

    def quadratic(self, sim: dl.Simulator, points: Points, space: states.TangentSpace) -> Tensor:
        """L in float64: the cost changes by z·L z / 2 for z = (1, ds, any da), but for its concave part."""
        size = space.size + (0 if points.action is None else points.action.shape[1])
        rows = torch.arange(len(points.ages), device=points.ages.device)
        pieces = [self._slopes(sim, points, some, size) for some in rows.split(max(_PIECE_VALUES // size**2, 1))]
        gradient, hessian = (torch.cat(parts).double() for parts in zip(*pieces, strict=True))
        if not gradient.isfinite().all():
            age = int(points.ages[~gradient.isfinite().all(1)][0])
            raise ValueError(
                f"The gradient of {self._name} is not finite at step {age}. Guard its roots and divisions."
            )
        found = gradient.new_zeros(len(rows), 1 + size, 1 + size)
        found[:, 0, 1:] = found[:, 1:, 0] = gradient
        found[:, 1:, 1:] = _convex(hessian.nan_to_num(0, 0, 0))  # as a norm's is at zero
        return found

    @torch.enable_grad()
    def _slopes(self, sim: dl.Simulator, points: Points, rows: Tensor, size: int) -> tuple[Tensor, Tensor]:
        """The gradient and the Hessian, from a copy of each point for each row of that.

        The tangent space turns with the state, which gives the Hessian the curvature of a sphere of quaternions.
        """
        copies = points.chosen(rows.repeat_interleave(size))
        floats = list(copies.floats.values())
        leaves = [own.requires_grad_() for own in (*floats, copies.action) if own is not None]
        total, space = self.values(copies).sum(), states.TangentSpace(sim, copies.state)
        if not total.requires_grad:
            raise ValueError(
                f"{self._name} has no gradient. Compute it in torch from its arguments, and detach nothing."
            )

        def slopes_of(value: Tensor, create_graph: bool) -> Tensor:
            found = torch.autograd.grad(value, leaves, create_graph=create_graph, materialize_grads=True)
            by_state = space.times_basis(states.flattened(found[: len(floats)])[:, None])[:, 0]
            return torch.cat([by_state, *found[len(floats) :]], 1).view(len(rows), size, size)

        gradients = slopes_of(total, create_graph=True)
        if not gradients.requires_grad:
            return gradients[:, 0], torch.zeros_like(gradients)
        hessian = slopes_of(gradients.diagonal(dim1=1, dim2=2).sum(), create_graph=False).detach()
        return gradients[:, 0].detach(), (hessian + hessian.mT) / 2

    def _checked(self, values: object, count: int) -> Tensor:
        if not isinstance(values, Tensor) or values.shape != (count,):
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise ValueError(
                f"{self._name} must give a tensor with one number for each state of its batch, ({count},), "
                f"not {found}. That batch mixes steps and environments: pass what differs between them as goal=."
            )
        return values


def _convex(hessians: Tensor) -> Tensor:
    """With their negative eigenvalues set to zero. Most have none, which a factorisation shows sooner."""
    rounding = 1e-14 * hessians.diagonal(dim1=1, dim2=2).abs().amax(1, keepdim=True) + 1e-300
    is_concave = torch.linalg.cholesky_ex(hessians + rounding.expand(hessians.shape[:2]).diag_embed()).info > 0
    if is_concave.any():
        values, vectors = torch.linalg.eigh(hessians[is_concave])
        hessians[is_concave] = vectors * values.clamp(min=0)[:, None] @ vectors.mT
    return hessians

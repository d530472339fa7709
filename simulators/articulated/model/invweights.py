"""MuJoCo's `invweight0`: how readily each body, dof and tendon yields to a force in qpos0."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.poses import like
from difflab.simulators.articulated.model.quaternions import conjugate, cross, product, rotated
from difflab.simulators.articulated.model.topology import Tables
from difflab.simulators.elements import joined

ONLY_SLIDES = 2  # a `body_simple`, for which MuJoCo takes 1 / mass
_LEAST = 1e-12  # any smaller invweight is rounding
Values = Mapping[str, Tensor]


def _alike_trees(m: Model) -> Iterator[tuple[Any, Any]]:
    """The numbers of the bodies and of the dofs, with a row for each tree, of all trees that have as many of each."""
    first_dofs = np.flatnonzero(np.diff(m.dof_treeid, prepend=-1))
    tree = np.where(m.body_dofnum[m.body_weldid] > 0, m.dof_treeid[m.body_dofadr[m.body_weldid]], len(first_dofs))
    bodies, sizes = (
        np.argsort(tree, kind="stable"),
        np.c_[np.bincount(tree)[: len(first_dofs)], np.bincount(m.dof_treeid)],
    )
    first_bodies = np.cumsum(sizes[:, 0]) - sizes[:, 0]
    for own in np.unique(sizes, axis=0):
        chosen = (sizes == own).all(1)
        yield bodies[first_bodies[chosen, None] + np.arange(own[0])], first_dofs[chosen, None] + np.arange(own[1])


def _jacobians(t: Tables, values: Values, place: Tensor, turn: Tensor, bodies: Any, dofs: Any) -> tuple[Tensor, Tensor]:
    """Of each body's centre, and of its turn about its principal axes: (batch, trees, bodies, dofs, 3)."""
    link, own, last = t["dof_link"][dofs[:, None]], t["body_link"][bodies[..., None]], t["body_dof"][bodies[..., None]]
    slides = like(place, t["dof_slides"][dofs[:, None, :, None]])
    moves = like(place, (dofs[:, None] <= last) & (last <= t["dof_last"][dofs[:, None]]))[..., None]
    axis = rotated(turn[:, link], like(place, t["dof_axis"][dofs[:, None]]))
    pivot = place[:, link] + rotated(turn[:, link], like(place, t["link_anchor"][link]))
    centre = place[:, own] + rotated(turn[:, own], values["body_ipos"][:, bodies[..., None]])
    back = conjugate(product(turn[:, own], normalize(values["body_iquat"][:, bodies[..., None]], dim=-1)))
    return moves * torch.lerp(cross(axis, centre - pivot), axis, slides), rotated(back, moves * (1 - slides) * axis)


def _inverse_masses(t: Tables, values: Values, linear: Tensor, angular: Tensor, bodies: Any, dofs: Any) -> Tensor:
    """(batch, trees, dofs, dofs)"""
    matrix = (
        torch.einsum("...bik,...bjk->...ij", linear * values["body_mass"][:, bodies, None, None], linear)
        + torch.einsum("...bik,...bjk->...ij", angular * values["body_inertia"][:, bodies, None], angular)
        + torch.diag_embed(values["dof_armature"][:, dofs])
    )
    if "armature_dofs" in t:
        rows, columns = (like(linear, t["armature_dofs"][:, side, None, None] == dofs) for side in (0, 1))
        lower = torch.einsum("be,eti,etj->btij", values["armature_entry"], rows, columns)
        matrix = matrix + lower + lower.tril(-1).mT
    inverse, is_singular = torch.linalg.inv_ex(matrix)
    if is_singular.any():
        raise ValueError("A joint moves no mass. Give its body a body_mass and a body_inertia, or it a dof_armature.")
    return cast("Tensor", inverse)


def _in_order(parts: Sequence[tuple[Any, Tensor]], count: int) -> Tensor:
    """From the values of some elements, with their numbers, to those of all. The others have zeros."""
    numbers = np.concatenate([own.ravel() for own, _ in parts])
    found = joined([values.flatten(1, 2) for _, values in parts], 1)
    places = np.full(count, len(numbers))
    places[numbers] = np.arange(len(numbers))
    return torch.cat([found, torch.zeros_like(found[:, :1])], 1)[:, places]


def invweights(
    m: Model, t: Tables, values: Values, place: Tensor, turn: Tensor, moments: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Means of the diagonal of J M⁻¹ Jᵀ, from the links' poses. M has a block for each tree.

    Returns (batch, bodies, 2) for translation and rotation, and (batch, dofs + tendons). Paths and muscles need
    `moments`, the Jacobian of all transmissions. With that, the third result is `actuator_acc0`.
    """
    mass, actuators = values["body_mass"], 0 if moments is None else len(m.actuator_gear)
    transmissions = like(mass, t["_tendon_weights"])[None] if moments is None else moments
    by_bodies, by_dofs, squared, of_tendons = [], [], like(mass, 0), like(mass, 0)
    for bodies, dofs in _alike_trees(m):
        linear, angular = _jacobians(t, values, place, turn, bodies, dofs)
        inverse = _inverse_masses(t, values, linear, angular, bodies, dofs)
        means = [(torch.einsum("...ij,...bjk->...bik", inverse, J) * J).sum((3, 4)) / 3 for J in (linear, angular)]
        by_bodies.append((bodies, torch.stack(means, -1)))
        together = like(mass, t["_dof_leader"][dofs[:, None]] == t["_dof_leader"][dofs[..., None]])
        by_dofs.append((dofs, (together * inverse.diagonal(dim1=2, dim2=3)[:, :, None]).sum(3) / together.sum(2)))
        rows = transmissions[..., dofs].transpose(1, 2)  # (batch, trees, transmissions, dofs)
        yields = rows @ inverse
        squared = squared + yields[:, :, :actuators].square().sum((1, 3))
        of_tendons = of_tendons + (yields * rows)[:, :, actuators:].sum((1, 3))
    is_simple = torch.as_tensor(m.body_simple == ONLY_SLIDES, device=mass.device)
    simply = torch.stack([1 / torch.where(is_simple, mass, 1), 0 * mass], -1)
    of_bodies = torch.where(is_simple[:, None], simply, _in_order(by_bodies, len(m.body_mass)))
    of_dofs = torch.where(is_simple[m.dof_bodyid], simply[:, m.dof_bodyid, 0], _in_order(by_dofs, len(m.dof_jntid)))
    acc0 = None
    if moments is not None:
        acc0 = _as_edited(m, "actuator_acc0", (squared > 0) * torch.where(squared > 0, squared, 1).sqrt())
    of_coordinates = _as_edited(m, "dof_invweight0", of_dofs), _as_edited(m, "tendon_invweight0", of_tendons)
    return _as_edited(m, "body_invweight0", of_bodies), joined(of_coordinates), acc0


def _as_edited(m: Model, name: str, invweight: Tensor) -> Tensor:
    """Off by the same factor as the model's own are from those of `mj_setConst`, or where that is zero, amount."""
    if name not in m.recomputed:
        return invweight
    stored, usual = getattr(m, name), m.recomputed[name]
    is_zero = usual < _LEAST
    factor = np.divide(stored, usual, out=np.ones_like(usual), where=~is_zero)
    return invweight * like(invweight, factor) + like(invweight, is_zero * (stored - usual))

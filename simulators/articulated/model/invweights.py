"""MuJoCo's `invweight0`: how readily each body, dof and tendon yields to a force in qpos0."""

from collections.abc import Mapping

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


def invweights(
    m: Model, t: Tables, values: Mapping[str, Tensor], place: Tensor, turn: Tensor, moments: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Means of the diagonal of J M⁻¹ Jᵀ, from the links' poses.

    Returns (batch, bodies, 2) for translation and rotation, and (batch, dofs + tendons). Paths and muscles need
    `moments`, the Jacobian of all transmissions. With that, the third result is `actuator_acc0`.
    """
    mass, link, own = values["body_mass"], t["dof_link"], t["body_link"]
    dofs, slides = np.arange(len(link)), like(mass, t["dof_slides"])[:, None]
    moves = like(mass, (dofs <= t["body_dof"][:, None]) & (t["body_dof"][:, None] <= t["dof_last"]))[..., None]
    axis = rotated(turn[:, link], like(mass, t["dof_axis"]))[:, None]
    pivot = place[:, link] + rotated(turn[:, link], like(mass, t["link_anchor"][link]))
    centre = place[:, own] + rotated(turn[:, own], values["body_ipos"])
    back = conjugate(product(turn[:, own], normalize(values["body_iquat"], dim=-1)))
    # (batch, bodies, dofs, 3)
    linear = moves * torch.lerp(cross(axis, centre[:, :, None] - pivot[:, None]), axis, slides)
    angular = rotated(back[:, :, None], moves * (1 - slides) * axis)
    matrix = (
        torch.einsum("...bik,...bjk->...ij", linear * mass[..., None, None], linear)
        + torch.einsum("...bik,...bjk->...ij", angular * values["body_inertia"][:, :, None], angular)
        + torch.diag_embed(values["dof_armature"])
    )
    if "armature_dofs" in t:
        rows, columns = (like(mass, t["armature_dofs"][:, side, None] == dofs) for side in (0, 1))
        lower = torch.einsum("be,ei,ej->bij", values["armature_entry"], rows, columns)
        matrix = matrix + lower + lower.tril(-1).mT
    inverse, is_singular = torch.linalg.inv_ex(matrix)
    if is_singular.any():
        raise ValueError("A joint moves no mass. Give its body a body_mass and a body_inertia, or it a dof_armature.")
    of_bodies = torch.stack(
        [(torch.einsum("...ij,...bjk->...bik", inverse, J) * J).sum((2, 3)) / 3 for J in (linear, angular)], -1
    )
    is_simple = torch.as_tensor(m.body_simple == ONLY_SLIDES, device=mass.device)
    simply = torch.stack([1 / torch.where(is_simple, mass, 1), 0 * mass], -1)
    together, tendons = like(mass, t["_dof_leader"] == t["_dof_leader"][:, None]), like(mass, t["_tendon_weights"])
    of_dofs = inverse.diagonal(dim1=1, dim2=2) @ together / together.sum(0)
    of_dofs = torch.where(is_simple[m.dof_bodyid], simply[:, m.dof_bodyid, 0], of_dofs)
    acc0 = None
    if moments is not None:
        actuators, tendons = moments.tensor_split([len(m.actuator_gear)], 1)
        squared = (actuators @ inverse).square().sum(-1)
        acc0 = _as_edited(m, "actuator_acc0", (squared > 0) * torch.where(squared > 0, squared, 1).sqrt())
    of_tendons = ((tendons @ inverse) * tendons).sum(-1)
    of_bodies = _as_edited(m, "body_invweight0", torch.where(is_simple[:, None], simply, of_bodies))
    of_coordinates = _as_edited(m, "dof_invweight0", of_dofs), _as_edited(m, "tendon_invweight0", of_tendons)
    return of_bodies, joined(of_coordinates), acc0


def _as_edited(m: Model, name: str, invweight: Tensor) -> Tensor:
    """Off by the same factor as the model's own are from those of `mj_setConst`, or where that is zero, amount."""
    if name not in m.recomputed:
        return invweight
    stored, usual = getattr(m, name), m.recomputed[name]
    is_zero = usual < _LEAST
    factor = np.divide(stored, usual, out=np.ones_like(usual), where=~is_zero)
    return invweight * like(invweight, factor) + like(invweight, is_zero * (stored - usual))

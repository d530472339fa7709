"""What the stages find in `p` about each particle's material. Tensors have a leading axis."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from difflab import arguments
from difflab.simulators.mpm.materials import BUILT_IN, Material, cone_slope

Values = Mapping[str, Tensor]


def derive(
    values: Values, materials: Sequence[Material], which: Tensor, muscle: Tensor, unit: Tensor
) -> dict[str, Tensor]:
    """`which` has each particle's index among `materials`, and `unit`, (B, 1), is the density that stages call 1."""
    (mu, lam), fibre = _lame(values, len(which)), values["fibre"]
    tables = {
        "mu": mu / unit,
        "lam": lam / unit,
        "density": values["density"] / unit,
        "yield_strain": values["yield_strain"],
        "muscle_strength": values["muscle_strength"] * (muscle >= 0) / unit,
        "fibre": fibre / fibre.norm(dim=2, keepdim=True),
        "material": which[None],
        "muscle": muscle.clamp(min=0)[None],
    }
    if BUILT_IN["sand"] in materials:
        slope = cone_slope(values["friction_angle"], values["poisson_ratio"], fibre.shape[2])
        tables["yield_strain"] = torch.where(which == materials.index(BUILT_IN["sand"]), slope, values["yield_strain"])
    if "viscosity" in values:
        tables["viscosity"] = values["viscosity"] * values["density"] / unit
    return tables


def courant_squared(values: Values, is_liquid: Tensor, substep: float, cells: int) -> Tensor:
    """For each particle, the square of the cells that sound crosses in a substep."""
    mu, lam = _lame(values, len(is_liquid))
    stiffness = lam + torch.where(is_liquid, 2 / 3 * mu, 2 * mu)
    return stiffness / arguments.each(values["density"], len(is_liquid)) * (substep * cells) ** 2


def _lame(values: Values, count: int) -> tuple[Tensor, Tensor]:
    modulus, ratio = (arguments.each(values[name], count) for name in ("youngs_modulus", "poisson_ratio"))
    mu = modulus / (2 * (1 + ratio))
    return mu, 2 * mu * ratio / (1 - 2 * ratio)

"""Each material's Kirchhoff stress, P F^T, from its deformation F, F's rotation R and the Lamé parameters.

The equations are those of Jiang et al., "The material point method for simulating continuum materials" (2016).
"""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from difflab import arguments
from difflab.language import Value, as_func, func, ti

_TORN = 1.5  # the most J that what flows keeps. Its stiffness grows as J², and a torn particle would blow up.
_APEX = 1e-4  # the strain over which sand's cone is rounded, so that sand at rest is on no kink

Stress = Callable[..., Any]
DEFAULTS: dict[str, Any] = {
    "material": "corotated",
    "youngs_modulus": 25.0,
    "poisson_ratio": 0.25,
    "density": 1.0,
    "yield_strain": 0.02,
    "friction_angle": math.radians(30),
    "viscosity": 0.0,
    "muscle_strength": 4.0,
    "grid": 64,
}


def corotated(F: Value, R: Value, mu: Value, lam: Value) -> Value:
    J = F.determinant()
    return 2 * mu * (F - R) @ F.transpose() + lam * J * (J - 1) * ti.Matrix.identity(float, F.n)


def neo_hookean(F: Value, R: Value, mu: Value, lam: Value) -> Value:
    """With (J - 1)^2 for the usual log(J)^2 in its energy, so that an inverted particle still has a stress."""
    J = F.determinant()
    return mu * F @ F.transpose() + (lam * J * (J - 1) - mu) * ti.Matrix.identity(float, F.n)


def liquid(F: Value, R: Value, mu: Value, lam: Value) -> Value:
    """The pressure is the bulk modulus times 1 - J."""
    J = F.determinant()
    return (lam + 2 / 3 * mu) * J * (J - 1) * ti.Matrix.identity(float, F.n)


def sand(F: Value, R: Value, mu: Value, lam: Value) -> Value:
    """Elastic in shear and compression, with no tension."""
    shear = (F - (R * F).sum() / F.n * R) @ R.transpose()
    return 2 * mu * shear - (lam + 2 / F.n * mu) * compression(F) * ti.Matrix.identity(float, F.n)


@func
def compression(F: Value) -> Value:
    """max(1 - J, 0), with its corner rounded."""
    strain = 1 - F.determinant()
    return ti.select(strain > _APEX, strain, ti.max(strain + _APEX, 0) ** 2 / (4 * _APEX))


@func
def viscous_stress(C: Value, viscosity: Value) -> Value:
    """Newton's law, from the dynamic viscosity and the velocity's gradient."""
    return 2 * viscosity * shear_rate(C)


@func
def shear_rate(C: Value) -> Value:
    return (C + C.transpose()) / 2 - C.trace() / C.n * ti.Matrix.identity(float, C.n)


@func
def keep_all(F: Value, R: Value, yield_strain: Value) -> Value:
    return F


@func
def keep_volume(F: Value, R: Value, yield_strain: Value) -> Value:
    """diag(J, 1, 1): shear would grow without end, and take J's digits with it."""
    first = ti.Vector.unit(F.n, 0, float)
    return ti.Matrix.identity(float, F.n) + (ti.min(F.determinant(), _TORN) - 1) * first.outer_product(first)


@func
def keep_up_to_yield(F: Value, R: Value, yield_strain: Value) -> Value:
    """Von Mises: scale the stretch's deviator back to the yield surface, at the same volume."""
    even = (R * F).sum() / F.n * R
    squared = (F - even).norm_sqr()
    is_beyond = squared > yield_strain * yield_strain
    kept = even + ti.select(is_beyond, yield_strain / ti.sqrt(ti.select(is_beyond, squared, 1)), 1) * (F - even)
    before, after = F.determinant(), kept.determinant()
    is_yielding = (is_beyond | (before > _TORN)) & (before > 0) & (after > 0)
    ratio = ti.select(is_yielding, ti.min(before, _TORN), 1) / ti.select(is_yielding, after, 1)
    return ti.select(is_yielding, ratio ** (1 / F.n) * kept, F)


@func
def keep_within_cone(F: Value, R: Value, slope: Value) -> Value:
    """Drucker and Prager: the yield strain is `slope` times the compression.

    Sand that has spread keeps its J, so that it must pack again before it bears a load (Tampubolon et al., 2017).
    """
    return keep_up_to_yield(F, R, slope * compression(F))


@ti.data_oriented  # so that a ti.func may take it
@dataclasses.dataclass(frozen=True)
class Material:
    function: Stress
    needs_rotation: bool = True
    memory: str = "all"  # what it keeps of a deformation

    @property
    def stress(self) -> Any:
        return _traced(self.function)

    @property
    def keep(self) -> Any:
        kept = {"all": keep_all, "volume": keep_volume, "up to yield": keep_up_to_yield, "cone": keep_within_cone}
        return kept[self.memory]

    @property
    def is_loose(self) -> bool:
        """Whether its particles mix, and so need `crowding.py` to keep their volume."""
        return self.memory in ("volume", "cone")


BUILT_IN = {
    "corotated": Material(corotated),
    "neo-hookean": Material(neo_hookean, needs_rotation=False),
    "liquid": Material(liquid, needs_rotation=False, memory="volume"),
    "plastic": Material(corotated, memory="up to yield"),
    "sand": Material(sand, memory="cone"),
}


def cone_slope(friction_angle: Tensor, poisson_ratio: Tensor, dimension: int) -> Tensor:
    """Sand yields where its shear stress |dev τ| / √2 is tan(friction_angle) times its pressure, K compression."""
    bulk_over_shear = 2 * poisson_ratio / (1 - 2 * poisson_ratio) + 2 / dimension  # K / μ
    return friction_angle.tan() * bulk_over_shear / math.sqrt(2)


def material_of(given: str | Stress) -> Material:
    if not callable(given):
        arguments.one_of("material (or give a stress function)", given, BUILT_IN)
        return BUILT_IN[given]
    if len(inspect.signature(given).parameters) != 4:
        raise TypeError("A material's stress function must take (F, R, mu, lam).")
    return Material(inspect.unwrap(given))


def assigned(given: str | Stress | Sequence[str | Stress], count: int) -> tuple[tuple[Material, ...], Tensor]:
    """The different materials, and each particle's index among them."""
    each = [given] if isinstance(given, str) or callable(given) else list(given)
    if len(each) not in (1, count):
        raise ValueError(
            f"material must be one name or function, or one for each of {count} particles, not {len(each)}."
        )
    # Sorted, so that scenes with the same materials share their kernels.
    kinds = sorted(dict.fromkeys(each), key=lambda kind: kind if isinstance(kind, str) else "~")
    index = {kind: number for number, kind in enumerate(kinds)}
    which = torch.tensor([index[kind] for kind in each], dtype=torch.int32, device="cpu")
    return tuple(map(material_of, kinds)), which.expand(count).clone()


def are_liquid(materials: Sequence[Material], which: Tensor) -> Tensor:
    return torch.tensor([kind == BUILT_IN["liquid"] for kind in materials], device=which.device)[which]


@functools.lru_cache(maxsize=1024)
def _traced(function: Stress) -> Any:
    return as_func(function, by_value=range(4))

"""What `MPM` refuses before it runs, and what would do instead."""

import math
from collections.abc import Mapping

from torch import Tensor

from difflab.errors import RangeError

_COURANT_LIMIT, _SAFE_COURANT = 1.3, 0.6  # solids at rest blow up from about 1
_SAFE_IF_LOOSE = 0.45  # a lone drop's swelling can resonate from 0.5
_DIFFUSION_LIMIT, _SAFE_DIFFUSION = 0.4, 0.15  # of viscosity times a substep, over a cell's square


def check_materials(values: Mapping[str, Tensor]) -> None:
    for ratio in map(float, values["poisson_ratio"].aminmax() if len(values["poisson_ratio"]) else ()):
        if not -1 < ratio < 0.5:
            cure = "A ratio of 0.5 is infinitely stiff: 0.45 is nearly incompressible."
            raise ValueError(f"poisson_ratio must be above -1 and below 0.5, not {ratio:g}. {cure}")
    if not values["fibre"].any(-1).all():
        raise ValueError("A fibre is a direction, and must not be all zeros.")
    if "friction_angle" in values and (values["friction_angle"] >= math.pi / 2).any():
        angle = float(values["friction_angle"].max())
        raise ValueError(
            f"friction_angle is in radians, and below π / 2. For {angle:g}°, give math.radians({angle:g})."
        )


def check_inside(x: Tensor, limit: float) -> None:
    """Beyond `limit`, a place is left to be reported as a divergence."""
    outside = ((x < 0) | (x > 1)) & (x.abs() < limit)
    if outside.any():
        environment, particle, _ = outside.nonzero()[0].tolist()
        place = ", ".join(f"{value:g}" for value in x[environment, particle].tolist())
        raise RangeError(
            f"Particle {particle} is at ({place}), outside the box: every coordinate must be from 0 to 1. "
            "Move the body, or scale it down."
        )


def check_volumes(volume: Tensor, limit: float) -> None:
    if (is_wrong := (volume <= 0) & (volume > -limit)).any():
        raise RangeError(f"A particle's volume must be above 0, not {float(volume[is_wrong][0]):g}.")


def check_sound(courant_squared: Tensor, dt: float, substeps: int, is_loose: bool) -> None:
    crossed = math.sqrt(courant_squared.max()) if courant_squared.numel() else 0
    if crossed > _COURANT_LIMIT:
        safe = _SAFE_IF_LOOSE if is_loose else _SAFE_COURANT
        raise ValueError(
            f"Sound crosses {crossed:.3g} cells a substep, which is unstable: the limit is {_COURANT_LIMIT}, and "
            f"{safe} is safe. Build it with substeps={math.ceil(substeps * crossed / safe)}, "
            f"dt={dt * safe / crossed:.2g}, "
            "or a lower youngs_modulus."
        )


def check_viscosity(viscosity: Tensor, dt: float, substeps: int, cells: int) -> None:
    spread = dt * cells**2 * (float(viscosity.max()) if viscosity.numel() else 0)
    if spread > _DIFFUSION_LIMIT * substeps:
        raise ValueError(
            f"viscosity times a substep is {spread / substeps:.3g} square cells, which is unstable: the limit is "
            f"{_DIFFUSION_LIMIT}, and {_SAFE_DIFFUSION} is safe. "
            f"Build it with substeps={math.ceil(spread / _SAFE_DIFFUSION)}, or a lower viscosity."
        )

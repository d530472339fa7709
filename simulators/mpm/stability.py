"""Refuses a substep that is too long for the material, and says what would do."""

import math

from torch import Tensor

_COURANT_LIMIT, _SAFE_COURANT = 1.3, 0.6  # solids at rest blow up from about 1
_SAFE_IF_LOOSE = 0.45  # a lone drop's swelling can resonate from 0.5
_DIFFUSION_LIMIT, _SAFE_DIFFUSION = 0.4, 0.15  # of viscosity times a substep, over a cell's square


def check_sound(courant_squared: Tensor, dt: float, substeps: int, is_loose: bool) -> None:
    crossed = math.sqrt(courant_squared.max()) if courant_squared.numel() else 0
    if crossed > _COURANT_LIMIT:
        safe = _SAFE_IF_LOOSE if is_loose else _SAFE_COURANT
        raise ValueError(
            f"Sound crosses {crossed:.3g} cells a substep, which is unstable: the limit is {_COURANT_LIMIT}, and "
            f"{safe} is safe. Use substeps={math.ceil(substeps * crossed / safe)}, dt={dt * safe / crossed:.2g}, "
            "or a lower youngs_modulus."
        )


def check_viscosity(viscosity: Tensor, dt: float, substeps: int, cells: int) -> None:
    spread = dt * cells**2 * (float(viscosity.max()) if viscosity.numel() else 0)
    if spread > _DIFFUSION_LIMIT * substeps:
        raise ValueError(
            f"viscosity times a substep is {spread / substeps:.3g} square cells, which is unstable: the limit is "
            f"{_DIFFUSION_LIMIT}, and {_SAFE_DIFFUSION} is safe. "
            f"Use substeps={math.ceil(spread / _SAFE_DIFFUSION)}, or a lower viscosity."
        )

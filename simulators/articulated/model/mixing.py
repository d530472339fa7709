"""From `solref`, `solimp` and friction to what a constraint uses, and how a pair of geoms mixes theirs."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.poses import like
from difflab.simulators.articulated.model.topology import Tables, is_on
from difflab.simulators.elements import joined

_IMPEDANCES, _LEAST_FRICTION, _NO_WIDTH = (1e-4, 0.9999), 1e-5, 1e-15  # MuJoCo's bounds


def _spring(solref: Tensor, shortest: float = 0.0) -> tuple[Tensor, Tensor]:
    """Stiffness and damping, from (time constant, damping ratio) or from (-stiffness, -damping)."""
    first, second = solref.split(1, -1)
    is_standard = first > 0
    time = torch.where(is_standard, torch.maximum(first, like(first, shortest)), 1)
    ratio = torch.where(is_standard, second, 1).clamp(min=1e-7)
    return torch.where(is_standard, (time * ratio) ** -2, -first), torch.where(is_standard, 2 / time, -second)


def softness(m: Model, solref: Tensor, solimp: Tensor) -> Tensor:
    """The seven numbers that `softness.response` takes."""
    stiffness, damping = _spring(solref, 2 * float(m.timestep) * is_on(m, "refsafe"))
    ends, width, middle, power = solimp.split([2, 1, 1, 1], -1)
    ends, is_flat = ends.clamp(*_IMPEDANCES), width <= _NO_WIDTH
    shape = torch.where(is_flat, ends.mean(-1, keepdim=True), ends), torch.where(is_flat, 1, width)
    most = ends[..., 1:]
    return joined([stiffness / most**2, damping / most, *shape, middle.clamp(*_IMPEDANCES), power.clamp(min=1)], -1)


def _harmonic(a: Tensor, b: Tensor) -> Tensor:
    return 2 * a * b / torch.where(a + b > 0, a + b, 1)


def _in_series(a: Tensor, b: Tensor) -> Tensor:
    """Two solrefs, as springs end to end. Each damping ratio counts by its spring's share of the energy."""
    (k1, b1), (k2, b2) = _spring(a), _spring(b)
    k = _harmonic(k1, k2)
    s1, s2, s = (torch.where(k > 0, own, 1) for own in (k1, k2, k))
    damping = s.sqrt() * (s2 * b1 / s1.sqrt() + s1 * b2 / s2.sqrt()) / (s1 + s2)
    damping = torch.where(k > 0, damping, torch.where(k1 > 0, b2, torch.where(k2 > 0, b1, _harmonic(b1, b2))))
    is_standard = (a[..., :1] > 0) & (b[..., :1] > 0)
    standard = torch.cat([2 / torch.where(is_standard, damping, 1), damping / (2 * s.sqrt())], -1)
    return torch.where(is_standard, standard, -torch.cat([k, damping], -1))


def _mixed(m: Model, t: Tables, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def sides(name: str) -> tuple[Tensor, ...]:
        return values[f"geom_{name}"][:, t["_pair_mixes"]].unbind(2)

    (a, b), impedances, frictions = sides("solref"), sides("solimp"), sides("friction")
    solimp = (impedances[0] + impedances[1]) / 2
    if m.solmix == "series":
        solref, ends = _in_series(a, b), _harmonic(*(own[..., :2] for own in impedances))
        solimp = torch.cat([ends, solimp[..., 2:]], -1)
    else:
        solref = torch.where((a[..., :1] > 0) & (b[..., :1] > 0), (a + b) / 2, torch.minimum(a, b))
    if m.fricmix == "geometric":
        friction = (frictions[0] * frictions[1]).clamp(min=_LEAST_FRICTION**2).sqrt()
    else:
        friction = (torch.maximum if m.fricmix == "max" else torch.minimum)(*frictions)
    margin = values["geom_margin"][:, t["_pair_both"]].sum(2)
    return {"solref": solref, "solimp": solimp, "friction": friction[..., [0, 0, 1, 2, 2]], "margin": margin}


def of_pairs(m: Model, t: Tables, values: Mapping[str, Tensor], body_invweight: Tensor, size: int) -> dict[str, Tensor]:
    """`size` is that of a block. The cone's own factors go into the invweight."""
    explicit, count, dimension = t["_pair_explicit"], len(t["_pair_explicit"]), t["pair_dimension"]
    chosen = np.where(explicit < 0, np.arange(count), count + explicit)
    own = {name: joined([mixed, values[f"pair_{name}"]], 1)[:, chosen] for name, mixed in _mixed(m, t, values).items()}
    friction, solref = own["friction"].clamp(min=_LEAST_FRICTION), own["solref"]
    has_friction = torch.as_tensor(dimension > 1, device=friction.device)
    sliding = friction[..., 0]
    mu = torch.where(has_friction, sliding / float(m.impratio) ** 0.5, 1)
    factor = mu**2 if m.cone == "elliptic" else 2 * torch.where(has_friction, mu**2 * (1 + sliding**2), 1)
    slip = like(solref, np.concatenate([m.pair_solreffriction, [[0, 0]]])[explicit] * (m.cone == "elliptic"))
    tangents = friction[..., : size - 1] * like(friction, np.arange(1, size) < dimension[:, None])
    margins = {"pair_margin": own["margin"]}
    if "_pair_gap" in t:
        gap = like(solref, t["_pair_gap"])[None]
        margins = {"pair_margin": own["margin"] + gap, "pair_gap": gap}
    return {
        **margins,
        "widest_margin": pad(margins["pair_margin"].detach(), (0, 1)).amax(1),
        "pair_softness": softness(m, solref, own["solimp"]),
        "pair_slip_damping": softness(m, torch.where(slip.any(-1, keepdim=True), slip, solref), own["solimp"])[..., 1],
        "pair_friction": torch.cat([mu[..., None], tangents], -1),
        "pair_invweight": factor * body_invweight[:, m.geom_bodyid[t["_pair_both"]], 0].sum(2),
    }

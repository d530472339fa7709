"""Reads the volume of each particle from how particles are packed.

On a lattice, of any shape and at any angle, it is that of the lattice's cell. In a scatter, a particle's nearest
neighbours fill a convex region, whose volume follows from their covariance almost whatever its shape. So a surface
or a thin film needs no case of its own. Particles that measure alike get one volume, which is rounded: a small change
of places then changes no volume, and so there is no gradient to miss.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from difflab.simulators.mpm.sizes import usual_volume

Numbers = NDArray[Any]

_NEIGHBOURS, _NEAREST = 64, 8  # that are looked at; and of those, that must lie on a lattice
_MOST_PROBES = 2**15  # particles that are measured. Any others are like the nearest of these.
_OFF_LATTICE = 0.02  # the share of a spacing by which a particle may miss its site
_DIGITS = 7  # to which the places of particles agree, if they are one place
_STRAY = 8  # in a body's spacings: a few particles so far from it are like its own
_BALL = {2: math.pi, 3: 4 / 3 * math.pi}
_REGION = {2: 12.3, 3: 45.5}  # a convex region's volume, over the root of its covariance's determinant
_ROUNDING = 1024  # steps in a doubling of a volume
# For particles on a lattice, in a scatter, and deformed by a run. Both are in doublings of the volume.
_CLASS_WIDTH = 0.03, 0.7, 0.7  # of the measures that count as alike
_NOISE = 0.001, 0.1, 0.4  # if all measure alike, and this near to what was expected, they are taken to have that


def volumes(x: Tensor, cells: int) -> Tensor:
    """Of the particles `x`, (n, D). Where their packing does not tell, each is half a cell wide."""
    places = _numbers(x)
    usual = np.full(len(places), usual_volume(cells, places.shape[1]))
    return torch.from_numpy(usual * 2 ** _doublings(places, usual, np.zeros(len(places), bool))).to(x.device)


def volumes_elsewhere(x: Tensor, F: Tensor, own_x: Tensor, own_volume: Tensor) -> Tensor:
    """Of particles at `x`, (B, n, D), with the deformations `F`. They keep their own unless packed otherwise."""
    found: Tensor = torch.ops.difflab.particle_volumes(x.detach(), F.detach(), own_x, own_volume)
    return found


def _volumes_elsewhere(x: Tensor, F: Tensor, own_x: Tensor, own_volume: Tensor) -> Tensor:
    own_places, own = _numbers(own_x), _numbers(own_volume)
    factors = np.ones(x.shape[:2])
    for environment, (places, deformation) in enumerate(zip(_numbers(x), _numbers(F), strict=True)):
        is_sound = ((places >= 0) & (places <= 1)).all() and (abs(deformation) < 1e30).all()  # or a rollout refuses it
        if is_sound and not _is_same_body(places, own_places, own):
            is_deformed = (deformation != np.eye(x.shape[2])).any((1, 2))
            expected = own * np.linalg.det(deformation).clip(min=1e-3)
            factors[environment] = 2 ** (np.round(_ROUNDING * _doublings(places, expected, is_deformed)) / _ROUNDING)
    return torch.from_numpy(factors * own).to(own_volume)


def _volumes_of_each(info: Any, axes: tuple[int | None, ...], *given: Tensor) -> tuple[Tensor, int]:
    """For `torch.vmap`."""
    columns = [
        [one] * info.batch_size if axis is None else one.unbind(axis) for one, axis in zip(given, axes, strict=True)
    ]
    return torch.stack([volumes_elsewhere(*row) for row in zip(*columns, strict=True)]), 0


# An op, since `initial_state` may run under `torch.compile` and `torch.func`, where tensors have no values.
_OP = "difflab::particle_volumes"
torch.library.define(_OP, "(Tensor x, Tensor F, Tensor own_x, Tensor own_volume) -> Tensor")
torch.library.impl(_OP, "default", _volumes_elsewhere)
torch.library.register_fake(_OP, lambda x, F, own_x, own_volume: own_volume.new_empty(x.shape[:2]))
torch.library.register_vmap(_OP, _volumes_of_each)


def _numbers(tensor: Tensor) -> Numbers:
    return tensor.detach().cpu().double().numpy()


def _is_same_body(places: Numbers, own_places: Numbers, own: Numbers) -> bool:
    """Whether it was only shifted, with each particle still in the space that it stands for."""
    moves = places - own_places
    is_near = abs(moves - moves.mean(0)).max(1) < 0.6 * own ** (1 / places.shape[1])
    return bool(is_near.all() and np.allclose(places.std(0), own_places.std(0), rtol=0.02))


def _doublings(places: Numbers, expected: Numbers, is_deformed: Numbers) -> Numbers:
    """The binary logarithm of each particle's volume over what is `expected`."""
    doublings = np.zeros(len(places))
    if len(places) < 2 ** places.shape[1]:
        return doublings
    measured, is_on_lattice = _measure(places)
    ratios = np.where(measured > 0, measured / expected, 1)
    kinds = np.where(is_deformed, 2, np.where(is_on_lattice, 0, 1))
    for kind in np.unique(kinds):
        chosen, width = kinds == kind, _CLASS_WIDTH[kind]
        middle = np.median(ratios[chosen])
        widths = np.log2(ratios[chosen] / middle) / width
        if kind == 2:  # spray and cracks say nothing of a particle's volume
            widths = widths.clip(-0.49, 0.49)
        classes = np.unique(widths.round(), return_inverse=True)[1]
        weights = expected[chosen]
        means = np.log2(middle * np.bincount(classes, weights * 2 ** (width * widths)) / np.bincount(classes, weights))
        noise = _NOISE[kind if np.bincount(classes).max() > 0.98 * len(classes) else 0]
        doublings[chosen] = np.where(abs(means) < noise, 0, means)[classes]
    return doublings


def _measure(places: Numbers) -> tuple[Numbers, Numbers]:
    """Each particle's volume, and whether it is on a lattice."""
    if spacing := _one_spacing(places):
        return np.full(len(places), spacing ** places.shape[1]), np.ones(len(places), bool)
    sites, site_of, sharing = np.unique(places.round(_DIGITS), axis=0, return_inverse=True, return_counts=True)
    if 2 ** places.shape[1] <= len(sites) < len(places):  # as where two fills overlap: those in one place share it
        measured, is_on_lattice = _measure(sites)
        return (measured / sharing)[site_of.ravel()], is_on_lattice[site_of.ravel()]
    return _measure_by_neighbours(places)


def _measure_by_neighbours(places: Numbers) -> tuple[Numbers, Numbers]:
    from scipy.spatial import KDTree  # here, since it takes as long to import as all the simulators

    probes = places[np.sort(np.random.default_rng(0).permutation(len(places))[:_MOST_PROBES])]
    lengths, nearest = KDTree(places, balanced_tree=False).query(probes, min(_NEIGHBOURS + 1, len(places)))
    arms, lengths = places[nearest[:, 1:]] - probes[:, None], lengths[:, 1:]
    lattices = _lattices(arms, lengths)
    measured, is_on_lattice = lattices.volume, np.isfinite(lattices.steps(arms[:, :_NEAREST])).all(1)
    among_probes = KDTree(probes, balanced_tree=False)
    around = measured[among_probes.query(probes, [2, 3, 4])[1]]
    is_on_lattice &= np.isclose(around, measured[:, None], rtol=0.1, atol=0).any(1)
    known, rest = np.flatnonzero(is_on_lattice), np.flatnonzero(~is_on_lattice)
    if len(known) and len(rest):  # where two lattices meet, a particle joins the one on which it is fewest steps away
        near = known[KDTree(probes[known]).query(probes[rest], range(1, min(_NEIGHBOURS, len(known)) + 1))[1]]
        steps = _Lattices(*(part[near] for part in lattices)).steps((probes[rest, None] - probes[near])[:, :, None])
        fewest = steps.min(1)
        measured[rest] = np.where(steps[..., 0] == fewest, measured[near], 0).max(1)
        is_on_lattice[rest] = fewest[:, 0] <= _NEAREST
    measured[~is_on_lattice] = _scatter_volumes(arms[~is_on_lattice], lengths[~is_on_lattice])
    distance, other = among_probes.query(probes, min(_NEAREST, len(probes) - 1) + 1)
    is_stray = ~is_on_lattice & (distance[:, -1] > _STRAY * measured[other[:, -1]] ** (1 / places.shape[1]))
    measured = np.where(is_stray, measured[other[:, -1]], measured)
    source = among_probes.query(places)[1] if len(probes) < len(places) else slice(None)
    return measured[source], is_on_lattice[source]


def _one_spacing(places: Numbers) -> float:
    """The spacing of particles as `fill` gives them, or 0 for any others. This usual case needs no search."""
    guess, offsets = np.median(abs(np.diff(places, axis=0)).max(1)), places - places.min(0)
    if not guess > 1e-6:
        return 0.0
    spacing = float(offsets.max() / np.round(offsets.max() / guess))
    sites = np.round(offsets / spacing)
    if abs(offsets / spacing - sites).max() > _OFF_LATTICE:
        return 0.0
    strides = (int(sites.max()) + 2) ** np.arange(places.shape[1])
    keys = np.unique(sites.astype(np.int64) @ strides)
    has_neighbour = np.array([np.isin(keys + stride, keys) | np.isin(keys - stride, keys) for stride in strides])
    return spacing if len(keys) == len(places) and has_neighbour.any(0).all() and has_neighbour.mean() > 0.97 else 0.0


class _Lattices(NamedTuple):
    volume: Numbers  # of a cell
    sides: Numbers  # of a cell, as rows. A lattice of one layer has a row of zeros.
    inverse: Numbers
    spacing: Numbers  # the shortest side

    def steps(self, arms: Numbers) -> Numbers:
        """How many sides make up each of `arms`, (..., k, D). It is infinite for one that leads to no site."""
        whole = np.round(arms @ self.inverse)
        is_site = np.linalg.norm(arms - whole @ self.sides, axis=-1) < _OFF_LATTICE * self.spacing[..., None]
        return np.where(is_site, abs(whole).sum(-1), np.inf)


def _lattices(arms: Numbers, lengths: Numbers) -> _Lattices:
    """That of each particle's shortest independent `arms`, (n, k, D). One layer is as thick as its spacing."""
    count, _, dimension = arms.shape
    rows, sides = np.arange(count), np.zeros((count, dimension, dimension))
    volume, height, across = np.ones(count), np.zeros(count), arms
    for axis in range(dimension):  # Gram-Schmidt
        heights = np.sqrt(np.einsum("nki,nki->nk", across, across))
        is_independent = heights > 0.45 * lengths
        side, is_found = is_independent.argmax(1), is_independent.any(1)
        height = np.where(is_found, heights[rows, side], height)
        volume, sides[:, axis] = volume * height, arms[rows, side] * is_found[:, None]
        unit = across[rows, side] * (is_found / height.clip(min=1e-12))[:, None]
        across = across - (across @ unit[..., None]) * unit[:, None]
    gram = sides @ sides.transpose(0, 2, 1) + ~sides.any(2, keepdims=True) * np.eye(dimension)
    return _Lattices(volume, sides, np.linalg.solve(gram, sides).transpose(0, 2, 1), lengths[:, 0])


def _scatter_volumes(arms: Numbers, lengths: Numbers) -> Numbers:
    """From each particle's neighbours, (n, k, D), but for those that are so far as to be of another body."""
    dimension = arms.shape[2]
    is_near = lengths <= 3.5 * lengths[:, :_NEAREST].max(1, keepdims=True)
    near, count = arms * is_near[..., None], is_near.sum(1)
    total = near.sum(1)
    scatter = near.transpose(0, 2, 1) @ near - total[:, None] * total[..., None] / (count + 1)[:, None, None]
    variances = np.linalg.eigvalsh(scatter).clip(min=0) / count[:, None]
    volume: Numbers = _REGION[dimension] * variances[:, -1] ** (dimension / 2) / (count + 1)
    for _ in range(20):  # no region is thinner than one particle
        thick = np.maximum(variances, volume[:, None] ** (2 / dimension) / 12)
        volume = _REGION[dimension] * np.sqrt(thick.prod(1)) / (count + 1)
    ball: Numbers = _BALL[dimension] * (lengths * is_near).max(1) ** dimension / count
    return np.where(volume > 0.85 * ball, ball, volume)  # a ball that they fill is the better measure

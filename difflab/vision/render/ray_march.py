"""The kernels of `VolumeRenderer`: emission and absorption (Max, "Optical models for direct volume rendering", 1995).

`grid` is (batch, depth, rows, columns, channels + 1), with the density last. A ray is seven numbers: where it enters
and its step, both in voxels along the grid's axes, and the step's length. It is sampled in the middle of each step.
"""

import difflab as dl
from difflab.language import Array, Lanes, Static, Value, func, ti


@func
def _ray(rays: Static, env: Value, n: Value) -> Value:
    start, step = [ti.Vector([rays[env, n, first + k] for k in ti.static(range(3))]) for first in ti.static((0, 3))]
    return start, step, rays[env, n, 6]


@func
def _cell(grid: Static, place: Value) -> Value:
    """The voxels on both sides of a place, and how far it is between them. Past the last centre, values stay level."""
    last = ti.Vector([grid.shape[axis + 1] - 1 for axis in ti.static(range(3))])
    inside = ti.math.clamp(place, 0, last)
    low = ti.math.clamp(ti.cast(inside, int), 0, last)
    return low, ti.min(low + 1, last), inside - low


@func
def _edges(grid: Static, env: Value, low: Value, high: Value) -> Value:
    """The cell's four near corners, and then its four far ones."""
    return [
        grid[env, (high if a else low)[0], (high if b else low)[1], (high if c else low)[2]]
        for a, b, c in ti.static(ti.ndrange(2, 2, 2))
    ]


@func
def _trilinear(corners: Static, t: Value) -> Value:
    """The value, and its slope along each axis."""
    deep = [corners[4 + k] - corners[k] for k in ti.static(range(4))]
    face = [corners[k] + t[0] * deep[k] for k in ti.static(range(4))]
    left, right = face[0] + t[1] * (face[2] - face[0]), face[1] + t[1] * (face[3] - face[1])
    by_depth = ti.math.mix(ti.math.mix(deep[0], deep[2], t[1]), ti.math.mix(deep[1], deep[3], t[1]), t[2])
    return left + t[2] * (right - left), by_depth, ti.math.mix(face[2] - face[0], face[3] - face[1], t[2]), right - left


@func
def _opaque(value: Value) -> Value:
    """The colour, with a last channel of 1 that adds up to the ray's opacity."""
    return ti.Vector([value[k] for k in ti.static(range(value.n - 1))] + [1.0])


@func
def _absorbed(thickness: Value) -> Value:
    """1 - exp(-thickness), without losing a thin one's digits."""
    series = thickness * (1 - thickness / 2 * (1 - thickness / 3 * (1 - thickness / 4)))
    return ti.select(abs(thickness) < 1e-3, series, 1 - ti.exp(-thickness))


def _march_adjoint(
    grid: Lanes,
    rays: Array,
    samples: int,
    moves_rays: Static,
    seen: Lanes,
    grad_grid: Lanes,
    grad_rays: Array,
    grad_seen: Lanes,
) -> None:
    """Marches forward again. What lies behind a sample is the ray's total less what came before, so none is stored."""
    for env, n in ti.ndrange(seen.shape[0], seen.shape[1]):
        camera = ti.min(env, rays.shape[0] - 1)
        start, step, length = _ray(rays, camera, n)
        seed, light = grad_seen[env, n], 1.0
        behind, by_start, by_step, by_length = seed.dot(seen[env, n]), 0 * start, 0 * start, 0.0
        for k in range(ti.select(length > 0, samples, 0)):
            place = start + (k + 0.5) * step
            low, high, t = _cell(grid, place)
            value, by_depth, by_row, by_column = _trilinear(_edges(grid, env, low, high), t)
            density, shown = value[value.n - 1], seed.dot(_opaque(value))
            weight = light * _absorbed(density * length)
            light, behind = light - weight, behind - weight * shown
            by_thickness = light * shown - behind
            pull = weight * seed
            pull[value.n - 1] = by_thickness * length
            for a, b, c in ti.static(ti.ndrange(2, 2, 2)):
                share = (t[0] if a else 1 - t[0]) * (t[1] if b else 1 - t[1]) * (t[2] if c else 1 - t[2])
                grad_grid[env, (high if a else low)[0], (high if b else low)[1], (high if c else low)[2]] += (
                    share * pull
                )
            if ti.static(moves_rays):
                slope = ti.select(place > 0, ti.Vector([pull.dot(by_depth), pull.dot(by_row), pull.dot(by_column)]), 0)
                by_start, by_step = by_start + slope, by_step + (k + 0.5) * slope
                by_length += by_thickness * density
        for axis in ti.static(range(3)):
            grad_rays[camera, n, axis] += by_start[axis]
            grad_rays[camera, n, 3 + axis] += by_step[axis]
        grad_rays[camera, n, 6] += by_length


@dl.op(
    outputs={"seen": lambda grid, rays, *_: (len(grid), rays.shape[1], grid.shape[4])},
    adjoint=_march_adjoint,
    check_indices=False,
    check_order=False,
)
def march(grid: Lanes, rays: Array, samples: int, moves_rays: Static, seen: Lanes) -> None:
    """Each ray's colour, and last its opacity. `rays` get a gradient only if `moves_rays`."""
    for env, n in ti.ndrange(seen.shape[0], seen.shape[1]):
        start, step, length = _ray(rays, ti.min(env, rays.shape[0] - 1), n)
        total, light = ti.Vector.zero(float, seen[env, n].n), 1.0
        for k in range(ti.select(length > 0, samples, 0)):
            low, high, t = _cell(grid, start + (k + 0.5) * step)
            value, _, _, _ = _trilinear(_edges(grid, env, low, high), t)
            weight = light * _absorbed(value[value.n - 1] * length)
            total, light = total + weight * _opaque(value), light - weight
        seen[env, n] = total

"""The kernels of `WaterRenderer`. Vectors are (row, column, up), and every parameter has a batch axis."""

import difflab as dl
from difflab.language import Array, Static, Value, func, ti

_KNEE = 0.8  # highlights above this brightness are compressed
_HALO = 6.0  # how sharply the sky brightens toward the sun


@func
def _normal(height: Static, b: Value, i: Value, j: Value) -> Value:
    """From central differences, one-sided at the edges."""
    up, down = ti.max(i - 1, 0), ti.min(i + 1, height.shape[1] - 1)
    left, right = ti.max(j - 1, 0), ti.min(j + 1, height.shape[2] - 1)
    rise_down = (height[b, down, j] - height[b, up, j]) / ti.max(down - up, 1)
    rise_right = (height[b, i, right] - height[b, i, left]) / ti.max(right - left, 1)
    return ti.Vector([-rise_down, -rise_right, 1.0]).normalized()


@func
def _cos_refracted(cos_incident: Value, index: Value) -> Value:
    return ti.sqrt(ti.max(1 - (1 - cos_incident * cos_incident) / (index * index), 1e-12))


@func
def _drift(toward_source: Value, normal: Value, index: Value) -> Value:
    """Snell's law: how far a ray moves sideways, under water, for each cell that it sinks."""
    cos_incident = ti.max(toward_source.dot(normal), 0.0)  # a face turned from the sun is lit at a graze
    ray = (cos_incident / index - _cos_refracted(cos_incident, index)) * normal - toward_source / index
    return ti.Vector([ray[0], ray[1]]) / -ray[2]


@func
def _reflectance(cos_incident: Value, index: Value) -> Value:
    """Fresnel's equations, for unpolarised light."""
    cos_refracted = _cos_refracted(cos_incident, index)
    across = (cos_incident - index * cos_refracted) / (cos_incident + index * cos_refracted)
    along = (index * cos_incident - cos_refracted) / (index * cos_incident + cos_refracted)
    return (across * across + along * along) / 2


@func
def _split(position: Value, size: Value) -> Value:
    """The cell at or before a position, and the fraction beyond it. Far positions stay within an integer's range."""
    near = ti.min(ti.max(position, -4.0 * size), 5.0 * size)
    cell = ti.floor(near)
    return ti.math.clamp(int(cell), -4 * size, 5 * size), near - cell  # NaN casts to any integer


@func
def _mirrored(cell: Value, size: Value) -> Value:
    """The pool's walls are mirrors, so that no light is lost and the floor has no edge."""
    folded = ti.max(cell, -1 - cell)
    return ti.max(ti.min(folded, 2 * size - 1 - folded), 0)


@func
def _b_spline(t: Value) -> Value:
    return ti.Vector([(1 - t) * (1 - t) / 2, 0.5 + t * (1 - t), t * t / 2])


@func
def _catmull_rom(t: Value) -> Value:
    """Interpolating, like a linear blend, but with no kink at whole cells, which is where flat water looks."""
    s = 1 - t
    return ti.Vector([-t * s * s, s * (2 + t * (2 - 3 * t)), t * (2 + s * (2 - 3 * s)), -s * t * t]) / 2


@dl.op(outputs={"shift": lambda height, *_: (*height.shape, 2)}, check_indices=False)
def refract(height: Array, depth: Array, index: Array, source: Array, shift: Array) -> None:
    """How far sideways a ray from direction `source` travels between the surface and the floor."""
    for b, i, j in ti.ndrange(*height.shape):
        toward_source = ti.Vector([source[b, 0], source[b, 1], source[b, 2]])
        column = ti.max(depth[b] + height[b, i, j], 0.0)
        moved = column * _drift(toward_source, _normal(height, b, i, j), index[b])
        for axis in ti.static(range(2)):
            shift[b, i, j, axis] = moved[axis]


@dl.op(outputs={"light": lambda shift: shift.shape[:3]}, check_indices=False)
def focus(shift: Array, light: Array) -> None:
    """Caustics: each cell of the surface sends one unit of sunlight to the floor."""
    for b, i, j in ti.ndrange(*light.shape):
        row, down = _split(i + 0.5 + shift[b, i, j, 0], light.shape[1])
        column, across = _split(j + 0.5 + shift[b, i, j, 1], light.shape[2])
        by_row, by_column = _b_spline(down), _b_spline(across)
        for m, n in ti.static(ti.ndrange(3, 3)):
            place = b, _mirrored(row + m - 1, light.shape[1]), _mirrored(column + n - 1, light.shape[2])
            light[place] += by_row[m] * by_column[n]


@dl.op(outputs={"seen": lambda images, shift, _: (len(shift), *images.shape[1:])}, check_indices=False)
def look_up(images: Array, shift: Array, is_smoothed: Static, seen: Array) -> None:
    """Sample (1 or batch, channels, rows, columns) images at shifted pixels."""
    for b, channel, i, j in ti.ndrange(*seen.shape):
        row, down = _split(i + 0.5 * is_smoothed + shift[b, i, j, 0], seen.shape[2])
        column, across = _split(j + 0.5 * is_smoothed + shift[b, i, j, 1], seen.shape[3])
        weights = ti.static(_b_spline if ti.static(is_smoothed) else _catmull_rom)
        by_row, by_column = weights(down), weights(across)
        total = 0.0
        for m, n in ti.static(ti.ndrange(by_row.n, by_row.n)):
            place = _mirrored(row + m - 1, seen.shape[2]), _mirrored(column + n - 1, seen.shape[3])
            total += by_row[m] * by_column[n] * images[ti.min(b, images.shape[0] - 1), channel, place[0], place[1]]
        seen[b, channel, i, j] = total


@dl.op(outputs={"reflectance": "height", "halo": "height", "glint": "height"}, check_indices=False)
def reflect(
    height: Array, index: Array, sun: Array, width: Array, reflectance: Array, halo: Array, glint: Array
) -> None:
    """What a camera straight above sees in the surface. `halo` is the sky's brightness, 1 overhead."""
    for b, i, j in ti.ndrange(*height.shape):
        normal, toward_sun = _normal(height, b, i, j), ti.Vector([sun[b, 0], sun[b, 1], sun[b, 2]])
        mirrored = 2 * normal[2] * normal - ti.Vector([0.0, 0.0, 1.0])
        reflectance[b, i, j] = _reflectance(normal[2], index[b])
        halo[b, i, j] = ti.exp(_HALO * (mirrored.dot(toward_sun) - toward_sun[2]))
        glint[b, i, j] = ti.exp(-(mirrored - toward_sun).norm_sqr() / (2 * width[b] * width[b]))


@dl.op(outputs={"image": "unlit"}, check_indices=False)
def roll_off(unlit: Array, lit: Array, image: Array) -> None:
    """Compress what light adds above the knee, so that it nears 1 without losing its gradient."""
    for n in range(image.shape[0]):
        knee = dl.maximum(unlit[n], _KNEE)
        excess, room = lit[n] - knee, 1 - knee
        is_over = excess > 0
        image[n] = ti.select(is_over, knee + excess * room / ti.select(is_over, excess + room, 1.0), lit[n])

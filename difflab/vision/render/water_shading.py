"""From a floor and the rays of a `View` to a picture. Light is summed linearly, and lengths are in the floor's pixels.

Every parameter has a batch axis. `water` has the depth and the refractive index.
"""

from typing import NamedTuple

import difflab as dl
from difflab.language import Array, Static, Value, func, ti
from difflab.vision.render import water_optics as optics
from difflab.vision.render.caustics import MARGIN
from difflab.vision.render.water_surface import inside, split

_KNEE = 0.95  # light beyond this is compressed
_LEAST_STRETCH = 0.2
# Takes from caustics what is finer than a pixel resolves, and at 8 pixels restores what looking them up blurs.
_CAUSTICS_FILTER = -1 / 16, 1 / 8, 7 / 8, 1 / 8, -1 / 16


class Effects(NamedTuple):
    refraction: bool
    absorption: bool
    reflection: bool
    glints: bool
    periodic: bool


@func
def _decoded(code: Value) -> Value:
    """From sRGB to linear light (IEC 61966-2-1)."""
    return code / 12.92 if code <= 0.04045 else ti.exp(2.4 * ti.log((code + 0.055) / 1.055))


@func
def _encoded(light: Value) -> Value:
    return 12.92 * light if light <= 0.0031308 else 1.055 * ti.exp(ti.log(light) / 2.4) - 0.055


@dl.op(outputs={"lit": lambda floor, _, sunlit, *__: (len(sunlit), *floor.shape[2:], 3)}, check_indices=False)
def light_floor(floor: Array, sunlight: Array, sunlit: Array, has_caustics: Static, lit: Array) -> None:
    """The `floor` is (1 or batch, 3, rows, columns), in sRGB."""
    for b, i, j in ti.ndrange(*lit.shape[:3]):
        light = 1.0
        if ti.static(has_caustics):
            direct = 0.0
            for m, n in ti.static(ti.ndrange(5, 5)):
                direct += (
                    _CAUSTICS_FILTER[m] * _CAUSTICS_FILTER[n] * sunlight[b, i + MARGIN + m - 2, j + MARGIN + n - 2]
                )
            light += sunlit[b] * (direct - 1)
        for channel in ti.static(range(3)):
            lit[b, i, j, channel] = light * _decoded(floor[ti.min(b, floor.shape[0] - 1), channel, i, j])


@func
def _enter(level: Value, rise: Value, row: Value, column: Value, lens: Value) -> Value:
    """Where a ray meets the surface, the normal there, and the direction to the eye.

    The `rise` is from ray to ray, and rays that lean meet a slope at uneven distances.
    """
    lean, seen = ti.Vector([row[1], column[1]]), ti.Vector([lens[0], lens[1]]) * rise
    stretch = ti.max(1 - level * lens[2] + lean.dot(seen), _LEAST_STRETCH)
    place = ti.Vector([row[0], column[0]]) + level * lean
    return place, optics.normal_of(seen / stretch), ti.Vector([lean[0], lean[1], 1.0]).normalized()


@func
def _entries(array: Static, count: Static, b: Value) -> Value:
    return ti.Vector([array[b, k] for k in ti.static(range(count))])


@func
def _colour_at(lit: Static, b: Value, place: Value, is_periodic: Static) -> Value:
    (row, down), (column, across) = split(place[0] - 0.5, lit.shape[1]), split(place[1] - 0.5, lit.shape[2])
    colour = ti.Vector.zero(float, 3)
    for m, n in ti.static(ti.ndrange(2, 2)):
        i, j = inside(row + m, lit.shape[1], is_periodic), inside(column + n, lit.shape[2], is_periodic)
        weight = (down if ti.static(m) else 1 - down) * (across if ti.static(n) else 1 - across)
        colour += weight * ti.Vector([lit[b, i, j, channel] for channel in ti.static(range(3))])
    return colour


@dl.op(outputs={"shift": lambda level, *_: (*level.shape, 2)}, check_indices=False)
def displace(
    level: Array, down: Array, across: Array, rows: Array, columns: Array, lens: Array, water: Array, shift: Array
) -> None:
    """How far each ray lands from where it would under still water."""
    for b, i, j in ti.ndrange(*level.shape):
        row, column = ti.Vector([rows[b, i, 0], rows[b, i, 1]]), ti.Vector([columns[b, j, 0], columns[b, j, 1]])
        rise, (depth, index) = ti.Vector([down[b, i, j], across[b, i, j]]), _entries(water, 2, b)
        _, normal, toward_eye = _enter(level[b, i, j], rise, row, column, _entries(lens, 3, b))
        moved = level[b, i, j] * ti.Vector([row[1], column[1]])
        moved += ti.max(depth + level[b, i, j], 0.0) * optics.drift(toward_eye, normal, index)
        moved -= depth * optics.drift(toward_eye, ti.Vector([0.0, 0.0, 1.0]), index)
        for axis in ti.static(range(2)):
            shift[b, i, j, axis] = moved[axis]


@dl.op(outputs={"light": lambda lit, *_: (len(lit), 3, *lit.shape[1:3])}, check_indices=False)
def shade(
    lit: Array,
    level: Array,
    down: Array,
    across: Array,
    rows: Array,
    columns: Array,
    lens: Array,
    water: Array,
    attenuation: Array,
    sky: Array,
    sun: Array,
    count: Static,
    effects: Static,
    light: Array,
) -> None:
    """The mean of `count` x `count` rays for each pixel. `sun` has its direction, brightness and width."""
    for b, k, j in ti.ndrange(lit.shape[0], level.shape[1], lit.shape[2]):
        total, (depth, index) = ti.Vector.zero(float, 3), _entries(water, 2, b)
        for n in ti.static(range(count)):
            own = count * j + n
            row, column = ti.Vector([rows[b, k, 0], rows[b, k, 1]]), ti.Vector([columns[b, own, 0], columns[b, own, 1]])
            rise = ti.Vector([down[b, k, own], across[b, k, own]])
            place, normal, toward_eye = _enter(level[b, k, own], rise, row, column, _entries(lens, 3, b))
            sinking, drift = ti.max(depth + level[b, k, own], 0.0), ti.Vector.zero(float, 2)
            colour = ti.Vector([lit[b, k // count, j, channel] for channel in ti.static(range(3))])
            if ti.static(effects.refraction):
                drift = optics.drift(toward_eye, normal, index)
                colour = _colour_at(lit, b, place + sinking * drift, effects.periodic)
            if ti.static(effects.absorption):
                colour *= ti.exp(-_entries(attenuation, 3, b) * sinking * (1 + ti.sqrt(1 + drift.norm_sqr())))
            cosine = optics.cos_incidence(toward_eye, normal)
            reflected = optics.reflectance(cosine, index)
            if ti.static(effects.reflection):
                colour += reflected * (_entries(sky, 3, b) - colour)
            if ti.static(effects.glints):
                miss = (2 * cosine * normal - toward_eye - _entries(sun, 3, b)).norm_sqr()
                colour += reflected * sun[b, 3] * ti.exp(-miss / (2 * sun[b, 4] * sun[b, 4]))
            total += colour
        for channel in ti.static(range(3)):
            light[b, channel, k // count, j] += total[channel] / count**2


@dl.op(outputs={"image": "light"}, check_indices=False)
def develop(light: Array, exposure: Array, has_highlights: Static, image: Array) -> None:
    """From (batch, values) of light to sRGB. Highlights near 1 without losing their gradient."""
    for b, n in ti.ndrange(*image.shape):
        value = exposure[b] * light[b, n]
        if ti.static(has_highlights) and value > _KNEE:
            value = 1 - (1 - _KNEE) ** 2 / (value + 1 - 2 * _KNEE)
        image[b, n] = 0.0 if value < 0 else 1.0 if value > 1 else ti.min(_encoded(value), 1.0)

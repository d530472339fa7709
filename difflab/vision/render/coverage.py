"""The kernels of `ParticleRenderer`. A fragment is one shape over one pixel, and only those cost time or memory.

A shape is six numbers in pixels, x along the columns first. A capsule has its two ends and the radius at each, so a
disc is one whose ends meet. A box has its centre, its direction's cosine and sine, and its two half sizes.
Shapes of all environments are in one list, each environment's from the nearest to the farthest.
"""

import torch
from torch import Tensor

import difflab as dl
from difflab.errors import RangeError
from difflab.interfaces.kernels import Kernel
from difflab.language import Array, Static, Value, func, ti

MAX_FRAGMENTS = 2**28


@func
def _smooth_step(x: Value) -> Value:
    """An edge blurred by a triangle of width 1. At two pixels wide, its samples add up to the same wherever it is."""
    t = ti.min(ti.max(2 * x, -1.0), 1.0)
    return 0.5 + t - t * abs(t) / 2


@func
def _band(distance: Value, half: Value, softness: Value) -> Value:
    """A blurred strip. It keeps its area however thin, and is smooth along its middle."""
    return _smooth_step((half - distance) / softness) - _smooth_step((-half - distance) / softness)


@func
def _covered(shape: Value, is_box: Value, row: Value, column: Value, softness: Value) -> Value:
    offset, share = ti.Vector([column + 0.5 - shape[0], row + 0.5 - shape[1]]), 0.0
    if is_box:
        along, across = offset.x * shape[2] + offset.y * shape[3], offset.y * shape[2] - offset.x * shape[3]
        share = _band(along, shape[4], softness) * _band(across, shape[5], softness)
    else:
        span = ti.Vector([shape[2] - shape[0], shape[3] - shape[1]])
        t = ti.min(ti.max(offset.dot(span) / ti.max(span.norm_sqr(), 1e-12), 0.0), 1.0)
        share = _band(dl.norm(offset - t * span), shape[4] + t * (shape[5] - shape[4]), softness)
    return share


@func
def _loaded(shapes: Static, n: Value) -> Value:
    return ti.Vector([shapes[n, k] for k in ti.static(range(6))])


@func
def _pixels(low: Value, high: Value, size: Value) -> Value:
    """The range of those whose centres lie between two places."""
    ends = ti.math.clamp(ti.Vector([ti.ceil(low - 0.5), ti.floor(high + 0.5)]), 0, size)
    whole = ti.math.clamp(ti.cast(ends, int), 0, size)  # NaN casts to any integer
    return whole[0], whole[1]


def _rasterise(
    shapes: Array,
    is_box: Array,
    softness: Array,
    filled: Array,
    total: Array,
    owner: Array,
    pixel: Array,
    is_counting: Static,
) -> None:
    """Add each pixel's fragments to `filled`, (batch, rows, columns). Unless counting, store them where it points.

    Counting adds them to `total` too, and gives up past the limit: the rest could take hours.
    """
    batch, rows, columns = filled.shape
    for n in range(shapes.shape[0]):
        shape, env = _loaded(shapes, n), n // (shapes.shape[0] // batch)
        a, b, reach = shape[0:2], shape[2:4], ti.max(shape[4], shape[5])
        if is_box[n]:  # the capsule around it
            long = ti.select(shape[4] > shape[5], b, ti.Vector([-b.y, b.x])) * (reach + softness[env] / 2)
            a, b, reach = shape[0:2] - long, shape[0:2] + long, ti.min(shape[4], shape[5])
        if reach > 0 and total[0] <= MAX_FRAGMENTS:
            found = 0
            reach += softness[env] / 2
            top, bottom = _pixels(ti.min(a.y, b.y) - reach, ti.max(a.y, b.y) + reach, rows)
            for row in range(top, bottom):
                # Only the part of the axis within reach of this row counts, so a long diagonal stays cheap.
                ends = ti.Vector([a.x, b.x])
                if abs(b.y - a.y) > 1:
                    ends = a.x + (b.x - a.x) * ti.math.clamp(
                        (row + 0.5 - a.y + ti.Vector([-reach, reach])) / (b.y - a.y), 0, 1
                    )
                left, right = _pixels(ends.min() - reach, ends.max() + reach, columns)
                found += ti.max(right - left, 0)
                for column in range(left, right):
                    place = ti.atomic_add(filled[env, row, column], 1)
                    if ti.static(not is_counting):
                        owner[place], pixel[place] = n, (env * rows + row) * columns + column
            if ti.static(is_counting):
                total[0] += found


_RASTERISE = Kernel(_rasterise, check_indices=False)


def fragments(shapes: Tensor, is_box: Tensor, softness: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    """Where each pixel's fragments start, and one more for their end; then each fragment's shape and pixel."""
    given = shapes.detach().contiguous(), is_box, softness.detach().contiguous()
    counts, found = is_box.new_zeros(len(softness), *size), is_box.new_zeros(1, dtype=torch.int64)
    _RASTERISE.run(*given, counts, found, is_box.new_empty(0), is_box.new_empty(0), True)
    if (total := int(found)) > MAX_FRAGMENTS:
        raise RangeError(
            f"The shapes cover {total:,} pixels or more between them, and the limit is {MAX_FRAGMENTS:,}. "
            "Use a smaller radius, size or batch."
        )
    starts = torch.nn.functional.pad(counts.flatten().cumsum(0), (1, 0))
    starts, owner, pixel = starts.int(), is_box.new_empty(total), is_box.new_empty(total)
    _RASTERISE.run(*given, starts[:-1].clone().view_as(counts), found, owner, pixel, False)
    if shapes.is_cuda:  # its threads store a pixel's fragments in any order, where a CPU's one stores them by shape
        owner = owner[(pixel.long() * len(shapes) + owner).argsort()]
    return starts, owner, pixel


@dl.op(outputs={"share": lambda shapes, is_box, softness, owner, *_: owner.shape}, check_indices=False)
def cover(
    shapes: Array, is_box: Array, softness: Array, owner: Array, pixel: Array, rows: int, columns: int, share: Array
) -> None:
    """How much of its pixel each fragment covers."""
    for k in range(owner.shape[0]):
        n, line = owner[k], ti.raw_div(pixel[k], columns)
        env = ti.raw_div(line, rows)
        share[k] = _covered(_loaded(shapes, n), is_box[n], line - env * rows, pixel[k] - line * columns, softness[env])


@func
def _colour(colours: Static, n: Value, channels: Static) -> Value:
    """Opaque."""
    return ti.Vector([colours[n, c] for c in ti.static(range(channels))] + [1.0])


@dl.op(
    outputs={"image": lambda share, colours, owner, starts, channels: (len(starts) - 1, channels + 1)},
    check_indices=False,
)
def blend(share: Array, colours: Array, owner: Array, starts: Array, channels: Static, image: Array) -> None:
    """Porter and Duff's "over". The last of a shape's `colours`, and of a pixel's, is its opacity."""
    for pixel in range(image.shape[0]):
        total, light = ti.Vector.zero(float, channels + 1), 1.0
        for k in range(starts[pixel], starts[pixel + 1]):
            alpha = share[k] * colours[owner[k], channels]
            total += light * alpha * _colour(colours, owner[k], channels)
            light *= 1 - alpha
        for c in ti.static(range(channels + 1)):
            image[pixel, c] = total[c]

"""Finds black and white in a grey picture of signed, floating or more than 8-bit values."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION, SAMPLEFORMAT

_UNSIGNED, _SIGNED, _WHITE_IS_ZERO = 1, 2, 0  # values of TIFF's tags
_OVERSHOOT = 0.05  # of the range, as resampling leaves


def are_unusual(photo: Image.Image) -> bool:
    return photo.mode.startswith(("I", "F")) or (photo.mode == "L" and _tag(photo, SAMPLEFORMAT) == _SIGNED)


def scaled(photo: Image.Image, warn: Callable[[str], None]) -> NDArray[np.float32]:
    """The levels in 0..1, and NaN where the picture has none or is transparent."""
    values = np.asarray(photo)
    bits, kind = _tag(photo, BITSPERSAMPLE), _tag(photo, SAMPLEFORMAT) or _UNSIGNED
    if photo.mode.startswith("I;16") or (photo.mode == "I" and photo.format in ("PNG", "PPM")):
        black, white = 0.0, 2.0 ** (bits or 16) - 1
        if 0 < values.max() <= 255:
            warn(f"it is almost black, since its values end at {values.max()} and white is {white:.0f}")
    else:
        whites = [1, 255, 65535]
        if bits and photo.mode != "F":  # Pillow reads TIFF's int8 as unsigned, and its uint32 as signed
            values = values.astype(f"{'i' if kind == _SIGNED else 'u'}{bits // 8}")
            largest = np.iinfo(values.dtype).max
            whites = [white for white in whites if white < largest] + [largest]
        black, white = _guessed_range(values[np.isfinite(values)], whites, warn)
    levels = ((values.astype(np.float64) - black) / (white - black)).clip(0, 1).astype(np.float32)
    if missing := np.isnan(levels).sum():
        warn(f"{missing:,} of its pixels are NaN, and count as transparent")
    if "transparency" in photo.info:
        levels[values == photo.info["transparency"]] = np.nan
    return 1 - levels if _tag(photo, PHOTOMETRIC_INTERPRETATION) == _WHITE_IS_ZERO else levels


def _guessed_range(values: NDArray[Any], whites: list[int], warn: Callable[[str], None]) -> tuple[float, float]:
    """From 0 to a customary white if the values suit one, or else from the lowest value to the highest."""
    if not values.any():
        return 0, 1
    lowest, highest = float(values.min()), float(values.max())
    low, high = np.quantile(values[values != 0].astype(np.float64), [0.01, 0.99])  # without a few hot pixels
    for white in whites:
        is_inside = -_OVERSHOOT * white <= low and high <= (1 + _OVERSHOOT) * white
        is_visible = min(highest, white) - max(lowest, 0) >= white / 255 and (white == 1 or high >= white / 8)
        if is_inside and (is_visible or lowest == highest):
            return 0, white
    if lowest == highest:
        lowest, highest = min(lowest, 0), max(highest, 0)
    warn(f"its values suit no customary range, so {lowest:g} is taken for black and {highest:g} for white")
    return lowest, highest


def _tag(photo: Image.Image, tag: int) -> int | None:
    value = getattr(photo, "tag_v2", {}).get(tag)
    first: int | None = value[0] if isinstance(value, tuple) else value
    return first

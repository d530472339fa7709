"""Photos in and out."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from difflab import arguments, storage
from difflab.vision import colour
from difflab.vision.decoding import DAMAGE, Warn, decoded

MAX_PIXELS = 2**26  # of an image that is made; a photo that is read may have as many as Pillow allows
_LEAST_CONTRAST = 16  # grey levels
_SIGNED, _WHITE_IS_ZERO = (2,), 0  # values of TIFF's tags
_OVERSHOOT = 0.05  # of white, as resampling leaves in floats


def load_photo(path: str | os.PathLike[str], size: int | Sequence[int] | None = None) -> Tensor:
    """A photo as a viewer shows it: upright, in sRGB, on white where transparent. (3, rows, columns) in 0..1.

    `size` is n or (rows, columns): the photo is cropped about its centre to that shape, then resized.
    Damaged metadata is left out, with a warning.
    """
    sides = None if size is None else arguments.sides(size, MAX_PIXELS)
    photo = _on_white(_read(path))
    if sides is not None:
        photo = ImageOps.fit(photo, (sides[1], sides[0]), Image.Resampling.LANCZOS)
    return (torch.from_numpy(np.array(photo)).permute(2, 0, 1) / 255).contiguous()


def load_silhouette(path: str | os.PathLike[str]) -> Tensor:
    """The figure in a picture, cropped to it: (rows, columns) booleans.

    That is what is opaque or, if that is all of one rectangle, what contrasts with the rectangle's border.
    """
    photo = _read(path)
    figure = np.asarray(photo.getchannel("A")) >= 128
    grey = np.asarray(_on_white(photo).convert("L"))[_extent(figure)]
    figure = figure[_extent(figure)]
    if figure.size and figure.all() and np.ptp(grey) > _LEAST_CONTRAST:
        is_dark = grey < grey.min() + np.ptp(grey) / 2
        border = np.concatenate([is_dark[0], is_dark[-1], is_dark[:, 0], is_dark[:, -1]])
        figure = is_dark ^ (border.mean() > 0.5)
    elif not figure.size or (figure.all() and figure.shape == photo.size[::-1]):
        raise ValueError(f"The picture {path} is blank. Draw a dark figure on a light or transparent ground.")
    return torch.from_numpy(figure[_extent(figure)].copy())


def _extent(figure: NDArray[np.bool_]) -> tuple[slice, slice]:
    left, top, right, bottom = Image.fromarray(figure).getbbox() or (0, 0, 0, 0)
    return slice(top, bottom), slice(left, right)


def to_levels(images: Tensor) -> Tensor:
    """From 0..1 to the whole numbers up to 255 that a PNG keeps."""
    return (255 * images.detach().clamp(0, 1)).round()


def to_picture(image: Tensor) -> Image.Image:
    """A (3, rows, columns) tensor in 0..1, rounded to the 8 bits that a PNG keeps."""
    return Image.fromarray(to_levels(image).byte().permute(1, 2, 0).cpu().numpy())


def save_pixels(path: Path, copy: Path) -> None:
    """Write a PNG file that loads exactly as the picture does, and has none of its metadata."""
    photo = _decode(path, lambda doubt: None)
    with storage.atomically(copy) as partial:
        photo.save(partial, "PNG", compress_level=1)


def _read(path: str | os.PathLike[str]) -> Image.Image:
    doubts: list[str] = []
    photo = _decode(storage.expanded(path), doubts.append)
    for doubt in doubts:
        warnings.warn(f"The photo {path} is read, but {doubt}.", stacklevel=3)
    return photo


def _on_white(photo: Image.Image) -> Image.Image:
    shown = Image.new("RGB", photo.size, "white")
    shown.paste(photo, mask=photo)
    return shown


def _decode(path: Path, warn: Warn) -> Image.Image:
    """Upright, in sRGB with opacity, and with no metadata."""
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning), path.open("rb") as file:
            stored = decoded(file, warn)
            orientation = _orientation(stored, warn)
            colours, opacity = _colours_and_opacity(stored, warn)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no photo at {path}.{storage.missing_folder(path)} Check the path.") from None
    except IsADirectoryError:
        raise ValueError(f"{path} is a folder. Name one photo in it.") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"The photo {path} is too large. Scale it down. {error}") from None
    except DAMAGE as error:
        raise ValueError(
            f"Cannot read the photo {path} ({error}). Save it again as a JPEG, PNG or WebP file."
        ) from None
    photo = Image.merge("RGBA", [*colour.in_srgb(colours, stored.info, warn).split(), opacity])
    photo.info.clear()
    photo.getexif()[ExifTags.Base.Orientation] = orientation  # alone, since a damaged tag stops exif_transpose
    ImageOps.exif_transpose(photo, in_place=True)
    return photo


def _orientation(photo: Image.Image, warn: Warn) -> int:
    try:
        return int(photo.getexif().get(ExifTags.Base.Orientation, 1))
    except DAMAGE as error:
        warn(f"its EXIF data is damaged, so it may not be upright ({error})")
        return 1


def _colours_and_opacity(photo: Image.Image, warn: Warn) -> tuple[Image.Image, Image.Image]:
    tags, key = getattr(photo, "tag_v2", {}), photo.info.get("transparency")
    if tags.get(ExifTags.Base.SampleFormat) == _SIGNED:
        raise ValueError("its pixels are signed integers, and it does not say which are black and white")
    if photo.mode.startswith(("I", "F")):  # Pillow's own conversion would clip them at 255
        is_opaque = ~np.isnan(levels := np.asarray(photo)) & (levels != key)
        return _scaled_greys(photo, tags, warn), Image.fromarray(is_opaque).convert("L")
    if photo.mode == "LAB":  # Pillow's conversion is colorimetric, and needs no profile
        photo.info.pop("icc_profile", None)
        photo = photo.convert("RGB")
    whole = photo.convert("RGBA")
    colours = photo if photo.mode == "CMYK" else whole.convert("L" if photo.mode in ("1", "L", "LA") else "RGB")
    return colours, whole.getchannel("A")


def _scaled_greys(photo: Image.Image, tags: Mapping[int, Any], warn: Warn) -> Image.Image:
    """Floats in 0..255. White is 1 in floats, and the type's largest value in integers."""
    levels, white = np.asarray(photo), 1
    if photo.mode != "F":
        white = 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1
        levels = levels.astype(np.uint32) / white  # which Pillow reads as signed
    if missing := np.isnan(levels).sum():
        warn(f"{missing:,} of its pixels are NaN, and count as transparent")
        levels = np.nan_to_num(levels)
    if levels.any():
        low, high = np.quantile(levels[levels != 0], [0.01, 0.99], method="nearest")  # without a few hot pixels
        if low < -_OVERSHOOT or high > 1 + _OVERSHOOT:
            raise ValueError(f"its floats run from {low:g} to {high:g}, where black is 0 and white is 1")
        if levels.max() <= 1 / 255:
            warn(f"it is almost black, since its values end at {levels.max() * white:g} and white is {white}")
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return Image.fromarray(255 * (1 - levels if is_inverted else levels).clip(0, 1).astype(np.float32))

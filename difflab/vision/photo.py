"""Photos in and out."""

import os
import struct
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pi_heif
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from difflab import arguments
from difflab.vision import colour, grey_levels, jpeg, png

MAX_PIXELS = 2**26  # of an image that is made; a photo that is read may have as many as Pillow allows
_LEAST_CONTRAST = 16  # grey levels
_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# What Pillow and libheif raise on a damaged file.
_DAMAGE = OSError, EOFError, SyntaxError, ValueError, TypeError, LookupError, OverflowError, RuntimeError, struct.error


def load_photo(path: str | os.PathLike[str], size: int | Sequence[int] | None = None) -> Tensor:
    """A photo as a viewer shows it: upright, in sRGB, on white where transparent. (3, rows, columns) in 0..1.

    `size` is n or (rows, columns): the photo is cropped about its centre to that shape, then resized.
    Damaged metadata is left out, with a warning.
    """
    sides = None if size is None else arguments.sides(size, MAX_PIXELS)
    photo, _ = _read(path)
    if sides is not None:
        photo = ImageOps.fit(photo, (sides[1], sides[0]), Image.Resampling.LANCZOS)
    return (torch.from_numpy(np.array(photo)).permute(2, 0, 1) / 255).contiguous()


def load_silhouette(path: str | os.PathLike[str]) -> Tensor:
    """The figure in a picture, cropped to it: (rows, columns) booleans.

    That is what is opaque or, if that is all of one rectangle, what contrasts with the rectangle's border.
    """
    photo, opacity = _read(path)
    figure = np.asarray(opacity) >= 128
    grey = np.asarray(photo.convert("L"))[_extent(figure)]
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


def _read(path: str | os.PathLike[str]) -> tuple[Image.Image, Image.Image]:
    """The colours on white, and the opacity."""
    pi_heif.register_heif_opener()  # what phones save
    doubts: list[str] = []
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Path(path).open("rb") as file,
            _opened(file, doubts.append) as stored,
        ):
            stored.load()
            turn = _turn(stored, doubts.append)
            colours, opacity = _colours_and_opacity(stored, doubts.append)
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no photo at {path}. Check the path.") from None
    except IsADirectoryError:
        raise ValueError(f"{path} is a folder. Name one photo in it.") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"The photo {path} is too large. Scale it down. {error}") from None
    except _DAMAGE as error:
        raise ValueError(
            f"Cannot read the photo {path} ({error}). Save it again as a JPEG, PNG or WebP file."
        ) from None
    shown = Image.new("RGB", colours.size, "white")
    shown.paste(colour.in_srgb(colours, stored.info, doubts.append), mask=opacity)
    for doubt in doubts:
        warnings.warn(f"The photo {path} is read, but {doubt}.", stacklevel=3)
    return (shown, opacity) if turn is None else (shown.transpose(turn), opacity.transpose(turn))


def _opened(file: BinaryIO, warn: Callable[[str], None]) -> Image.Image:
    start = file.read(16)
    file.seek(0)
    try:
        if start.startswith(png.SIGNATURE):
            return png.opened(file.read(), warn)
        return jpeg.opened(file.read(), warn) if start.startswith(jpeg.SIGNATURE) else Image.open(file)
    except UnidentifiedImageError:
        pass
    for name, (reader, accepts) in Image.OPEN.items():  # Image.open keeps the cause to itself
        if len(start) == 16 and accepts and accepts(start):
            file.seek(0)
            try:
                reader(file, "")
            except _DAMAGE as error:
                raise ValueError(f"its {name} header or metadata is damaged or unsupported: {error}") from None
    raise ValueError("it is not a picture in any format that Pillow knows")


def _turn(photo: Image.Image, warn: Callable[[str], None]) -> Image.Transpose | None:
    """What sets it upright. ImageOps.exif_transpose would also write the other tags, and fail on a damaged one."""
    try:
        return _TURNS.get(int(photo.getexif().get(ExifTags.Base.Orientation, 1)))
    except _DAMAGE as error:
        warn(f"its EXIF data is damaged, so it may not be upright ({error})")
        return None


def _colours_and_opacity(photo: Image.Image, warn: Callable[[str], None]) -> tuple[Image.Image, Image.Image]:
    if grey_levels.are_unusual(photo):
        levels = grey_levels.scaled(photo, warn)
        return Image.fromarray(255 * np.nan_to_num(levels)), Image.fromarray(~np.isnan(levels)).convert("L")
    if photo.mode == "LAB":  # Pillow's conversion is colorimetric, and needs no profile
        photo.info.pop("icc_profile", None)
        photo = photo.convert("RGB")
    whole = photo.convert("RGBA")
    colours = photo.copy() if photo.mode == "CMYK" else whole.convert("L" if photo.mode in ("1", "L", "LA") else "RGB")
    return colours, whole.getchannel("A")

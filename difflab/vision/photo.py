"""Photos in and out."""

import io
import os
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps
from torch import Tensor

from difflab import arguments


def load_photo(path: str | os.PathLike[str], size: int | Sequence[int] | None = None) -> Tensor:
    """A photo as a viewer shows it: upright, in sRGB, on white where transparent. (3, rows, columns) in 0..1.

    `size` is n or (rows, columns): the photo is cropped about its centre to that shape, then resized.
    """
    sides = (
        None
        if size is None
        else [arguments.count("size", n) for n in (size if isinstance(size, Sequence) else [size] * 2)]
    )
    if sides is not None and len(sides) != 2:
        raise ValueError(f"size must be n or (rows, columns), not {size}.")
    try:
        with Image.open(path) as stored:
            photo = _in_srgb(ImageOps.exif_transpose(stored))
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no photo at {path}. Check the path.") from None
    except Image.DecompressionBombError as error:
        raise ValueError(f"The photo {path} is too large. Scale it down. {error}") from None
    except (OSError, SyntaxError, ValueError, ImageCms.PyCMSError) as error:
        raise ValueError(
            f"Cannot read the photo {path} ({error}). Save it again as a JPEG, PNG or WebP file."
        ) from None
    if sides is not None:
        photo = ImageOps.fit(photo, (sides[1], sides[0]), Image.Resampling.LANCZOS)
    return (torch.from_numpy(np.array(photo)).permute(2, 0, 1) / 255).contiguous()


def to_picture(image: Tensor) -> Image.Image:
    """A (3, rows, columns) tensor in 0..1, rounded to the 8 bits that a PNG keeps."""
    return Image.fromarray((image.detach().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy())


def _in_srgb(photo: Image.Image) -> Image.Image:
    profile = photo.info.get("icc_profile")
    if photo.mode.startswith("I"):  # 16-bit grey, which Pillow would clip instead of scaling
        photo = Image.fromarray((np.asarray(photo) / 257).round().clip(0, 255).astype(np.uint8))
    if photo.mode == "F":
        photo = Image.fromarray((np.asarray(photo) * 255).round().clip(0, 255).astype(np.uint8))
    colours = photo.convert("RGBA")
    opacity = colours.getchannel("A")
    if profile:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {"CMYK": "CMYK", "GRAY": "L", "RGB": "RGB"}.get(source.profile.xcolor_space.strip())
        if mode is not None:
            stored = photo if photo.mode == mode else colours.convert(mode)
            colours = (
                ImageCms.profileToProfile(stored, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or colours
            )
    return Image.composite(colours.convert("RGB"), Image.new("RGB", photo.size, "white"), opacity)

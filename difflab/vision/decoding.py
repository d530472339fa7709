"""Has Pillow decode a picture, and passes over the metadata at which its PNG and JPEG readers would stop."""

import io
import struct
from collections.abc import Callable
from typing import BinaryIO

import numpy as np
import pi_heif
from PIL import Image, UnidentifiedImageError

# What Pillow and libheif raise on a damaged file.
DAMAGE = OSError, EOFError, SyntaxError, ValueError, TypeError, LookupError, OverflowError, RuntimeError, struct.error
Warn = Callable[[str], None]
_PNG, _JPEG = b"\x89PNG\r\n\x1a\n", b"\xff\xd8"
_HEADER = 2**16  # bytes, which hold an AVIF's properties


def decoded(file: BinaryIO, warn: Warn) -> Image.Image:
    """`info` also has a PNG's "cICP" chunk and an AVIF's "nclx_profile", which Pillow skips."""
    pi_heif.register_heif_opener()  # what phones save
    start = file.read(_HEADER)
    if not start.startswith((_PNG, _JPEG)):
        photo = _loaded(file)
        if photo.format == "AVIF" and (box := start.partition(b"colrnclx")[2]):
            primaries, curve = int.from_bytes(box[:2]), int.from_bytes(box[2:4])
            photo.info["nclx_profile"] = {"color_primaries": primaries, "transfer_characteristics": curve}
        return photo
    file.seek(0)
    head, metadata, pixels = _parts(file.read())
    try:
        photo = _loaded(file)
    except DAMAGE:
        metadata = [(name, piece) for name, piece in metadata if _is_readable(head + piece + pixels, name, warn)]
        photo = _loaded(io.BytesIO(b"".join([head, *(piece for _, piece in metadata), pixels])))
    if codes := dict(metadata).get("cICP chunk"):
        photo.info["cICP"] = tuple(codes[8:-4])
    if isinstance(key := photo.info.get("transparency"), str):  # a text of that name
        del photo.info["transparency"]
    elif key is not None and photo.mode in ("L", "RGB"):  # Pillow scales the pixels to 8 bits, and not this colour
        depth = head[24]
        key = np.right_shift(key, 8) if depth == 16 else np.mod(key, 2**depth) * 255 // (2**depth - 1)
        photo.info["transparency"] = tuple(key.tolist()) if photo.mode == "RGB" else int(key)
    return photo


def _parts(content: bytes) -> tuple[bytes, list[tuple[str, bytes]], bytes]:
    """What must come first, each piece of metadata with its name, and the rest."""
    metadata = []
    if content.startswith(_JPEG):
        end = len(_JPEG)
        while b"\xff\xe0" <= content[end : end + 2] <= b"\xff\xef":
            start, end = end, end + 2 + int.from_bytes(content[end + 2 : end + 4])
            metadata.append((f"APP{content[start + 1] % 16} segment", content[start:end]))
        return _JPEG, metadata, content[end:]
    head, pixels, end, name = [_PNG], list[bytes](), len(_PNG), ""
    while end < len(content) and name != "IEND":
        start, end = end, end + 12 + int.from_bytes(content[end : end + 4])
        name, piece = content[start + 4 : start + 8].decode("latin-1"), content[start:end]
        if not name[:1].islower():  # a critical chunk
            (head if name in ("IHDR", "PLTE") else pixels).append(piece)
        elif name not in ("acTL", "fcTL", "fdAT"):  # an animation's further frames
            metadata.append((f"{name} chunk", piece))
    return b"".join(head), metadata, b"".join(pixels)


def _is_readable(content: bytes, name: str, warn: Warn) -> bool:
    try:
        _opened(io.BytesIO(content))
    except DAMAGE as error:
        warn(f"its {name} is damaged or too large, and is ignored ({error})")
        return False
    return True


def _loaded(file: BinaryIO) -> Image.Image:
    photo = _opened(file)
    photo.load()
    return photo


def _opened(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        file.seek(0)
        start = file.read(16)
    for name, (reader, accepts) in Image.OPEN.items():  # Image.open keeps the cause to itself
        if len(start) == 16 and accepts and accepts(start):
            file.seek(0)
            try:
                reader(file, "")
            except DAMAGE as error:
                raise ValueError(f"its {name} header or metadata is damaged or unsupported: {error}") from None
    raise ValueError("it is not a picture in any format that Pillow knows")

"""What Pillow's reader of PNG files leaves out: it stops at damaged metadata, skips cICP and does not scale tRNS."""

import contextlib
import io
import struct
from collections.abc import Callable

from PIL import Image, PngImagePlugin

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_APPEARANCE = b"tRNS", b"cICP", b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"eXIf"
_TEXTS, _ORIENTATION_KEYWORDS = (b"tEXt", b"zTXt", b"iTXt"), (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")


def opened(content: bytes, warn: Callable[[str], None]) -> Image.Image:
    """With only those optional chunks that are whole and change how the picture looks. `info` gains "cicp"."""
    kept, metadata = [SIGNATURE], {}
    (file := io.BytesIO(content)).seek(end := len(SIGNATURE))
    stream = PngImagePlugin.PngStream(file)
    with contextlib.suppress(struct.error, SyntaxError):  # what follows is no chunk, and Pillow judges it
        while kept[-1][4:8] != b"IEND":
            name, start, length = stream.read()
            data, chunk = content[start : start + length], content[end : start + length + 4]
            if name == b"IHDR":
                stream.call(name, start, length)
            if name[:1].isupper():  # critical
                kept.append(chunk)
            elif name in _APPEARANCE or (name in _TEXTS and data.partition(b"\0")[0] in _ORIENTATION_KEYWORDS):
                try:
                    stream.crc(name, file.read(length) if name == b"cICP" else stream.call(name, start, length))
                except (OSError, SyntaxError, ValueError, IndexError, struct.error) as error:
                    warn(f"its {name.decode()} chunk is damaged or too large, and is ignored ({error})")
                else:
                    kept.append(chunk)
                    metadata[name] = data
            end = file.seek(start + length + 4)
    photo = Image.open(io.BytesIO(b"".join([*kept, content[end:]])))
    if b"cICP" in metadata:
        photo.info["cicp"] = tuple(metadata[b"cICP"])
    if "transparency" in photo.info and photo.mode in ("1", "L", "RGB"):
        bands, depth = len(photo.getbands()), content[24]
        key = struct.unpack_from(f">{bands}H", metadata[b"tRNS"])
        key = tuple(value >> 8 if depth == 16 else value % 2**depth * 255 // (2**depth - 1) for value in key)
        photo.info["transparency"] = key if bands == 3 else key[0]
    return photo

"""Opens a JPEG file whose metadata stops Pillow's reader."""

import io
from collections.abc import Callable

from PIL import Image

SIGNATURE = b"\xff\xd8"
_APP0, _APP15 = b"\xff\xe0", b"\xff\xef"  # the markers of the first and the last kind of metadata segment


def opened(content: bytes, warn: Callable[[str], None]) -> Image.Image:
    """Without those leading segments of metadata that Pillow refuses."""
    if photo := _tried(content):
        return photo
    segments, end = [], len(SIGNATURE)
    while _APP0 <= content[end : end + 2] <= _APP15:
        segments.append(content[end : (end := end + 2 + int.from_bytes(content[end + 2 : end + 4]))])
    damaged = [segment for segment in segments if not _tried(SIGNATURE + segment + content[end:])]
    whole = [segment for segment in segments if segment not in damaged]
    photo = Image.open(io.BytesIO(b"".join([SIGNATURE, *whole, content[end:]])))
    for segment in damaged:
        warn(f"its APP{segment[1] - _APP0[1]} segment of metadata is damaged")
        if segment[4:].startswith(b"Exif"):  # its orientation may be whole
            photo.info["exif"] = segment[4:]
    return photo


def _tried(content: bytes) -> Image.Image | None:
    try:
        return Image.open(io.BytesIO(content))
    except (OSError, ValueError):
        return None

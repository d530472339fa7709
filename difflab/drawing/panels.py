"""Captions pictures, sets them side by side, and writes them as images and videos."""

import functools
import itertools
import subprocess
from collections.abc import Iterable
from pathlib import Path

import matplotlib
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from difflab import storage
from difflab.vision.photo import to_picture

_BAR, _GAP = 30, 8  # pixels


@functools.cache
def font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)


def captioned(picture: Image.Image, caption: str, above: bool = False) -> Image.Image:
    panel = Image.new("RGB", (picture.width, picture.height + _BAR), "white")
    panel.paste(picture, (0, _BAR * above))
    centre = picture.width / 2, _BAR / 2 + picture.height * (not above)
    ImageDraw.Draw(panel).text(centre, caption, fill="#222", font=font(16), anchor="mm")
    return panel


def enlarged(image: Tensor, side: int, caption: str) -> Image.Image:
    """A renderer's image, (1 or 3, rows, columns), `side` pixels wide."""
    size = side, round(side * image.shape[1] / image.shape[2])
    return captioned(to_picture(image.expand(3, -1, -1)).resize(size, Image.Resampling.BICUBIC), caption)


def in_a_row(*pictures: Image.Image) -> Image.Image:
    return _joined(pictures, axis=0)


def before_and_after(before: Image.Image, after: Image.Image) -> Image.Image:
    """Side by side, or one over the other if they are wide."""
    pair = captioned(before, "Before", above=True), captioned(after, "After", above=True)
    return _joined(pair, axis=int(before.width > 1.5 * before.height))


def save(picture: Image.Image, path: Path) -> None:
    with storage.atomically(path) as partial:
        picture.save(partial)


def save_video(frames: Iterable[Image.Image], path: Path, rate: float, hold: bool = True) -> None:
    """An H.264 file, which may `hold` its last frame for a second."""
    import imageio_ffmpeg  # here, so that --no-video runs without it

    pictures = iter(frames)
    picture = next(pictures)
    width, height = (side + side % 2 for side in picture.size)  # the codec needs even sides
    with storage.atomically(path) as partial:
        command = [imageio_ffmpeg.get_ffmpeg_exe(), "-y", "-v", "quiet", "-f", "rawvideo", "-pix_fmt", "rgb24"]
        command += ["-s", f"{width}x{height}", "-r", str(rate), "-i", "-"]
        # Absolute, or ffmpeg would take a name with a dash or a colon for an option or a protocol.
        command += ["-pix_fmt", "yuv420p", "-crf", "20", "-preset", "veryfast", str(partial.absolute())]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as ffmpeg:  # imageio's writer ignores a failure
            assert ffmpeg.stdin is not None
            for frame in itertools.chain([picture], pictures):
                ffmpeg.stdin.write(pixels := frame.crop((0, 0, width, height)).tobytes())
            ffmpeg.stdin.writelines([pixels] * round(rate * hold))
        if ffmpeg.returncode:
            raise OSError("ffmpeg failed")


def _joined(pictures: Iterable[Image.Image], axis: int) -> Image.Image:
    pictures = list(pictures)
    length = sum(picture.size[axis] + _GAP for picture in pictures) - _GAP
    breadth = max(picture.size[1 - axis] for picture in pictures)
    joined, place = Image.new("RGB", (breadth, length) if axis else (length, breadth), "white"), 0
    for picture in pictures:
        joined.paste(picture, (0, place) if axis else (place, 0))
        place += picture.size[axis] + _GAP
    return joined

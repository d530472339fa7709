"""Reads a clip."""

import re
import subprocess
import tempfile
import warnings
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from difflab import arguments, storage
from difflab.vision import colour

MAX_FRAMES = 1000
_BYTES_AT_ONCE = 2**24
# The codes of ITU-T H.273, by ffmpeg's names. Players show all other kinds as sRGB.
_PRIMARIES = {"bt2020": 9, "smpte431": 11, "smpte432": 12}
_CURVES = {"linear": 8, "smpte2084": 16, "arib-std-b67": 18}
_COARSEST_TICK = 0.01  # seconds; a GIF rounds its times to this


class _Clip(NamedTuple):
    frames: NDArray[np.uint8]  # each stored one once, in RGBA
    times: NDArray[np.float64]  # from the first
    end: float  # of the last
    colour_codes: tuple[int, ...] | None  # as in a PNG's cICP chunk


def load_video(path: storage.PathLike, columns: int | None = None) -> tuple[Tensor, float]:
    """The frames, upright and scaled to any width that is given, as (frames, 3, rows, columns) in 0..1; and their rate.

    They are in sRGB, and on white where transparent, as a photo is.
    Frame k is what a player shows k / rate seconds after the first, so a frame that lasts longer is repeated.
    """
    path = storage.expanded(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no video at {path}.{storage.missing_folder(path)} Check the path.")
    columns = None if columns is None else arguments.count("columns", columns, most=2**14)
    most = min(MAX_FRAMES, arguments.MOST // _decoded(path, columns, 1).frames[..., :3].size)
    cure = "Cut it to the motion" + ", or read it with fewer columns" * (most < MAX_FRAMES)
    frames, times, end, codes = _decoded(path, columns, most + 1)
    if not times[-1] > 0:
        raise ValueError(f"The video {path} must have 2 to {most:,} frames, and is one picture. Use load_photo.")
    if len(frames) > most:
        raise ValueError(f"The video {path} must have 2 to {most:,} frames. {cure}.")
    rate = _even_rate(times)
    places = np.rint(times * rate)
    count = max(int(places[-1]) + 1, round(end * rate))
    if count > most:
        raise ValueError(
            f"The video {path} lasts {end:.3g} s, which at {rate:.3g} frames a second is more than "
            f"{most:,} frames. {cure}."
        )
    shown = np.searchsorted(places, np.arange(count), side="right") - 1
    return torch.from_numpy(_as_shown(frames, codes, path)[shown]).movedim(3, 1) / 255, rate


def _as_shown(frames: NDArray[np.uint8], codes: tuple[int, ...] | None, path: Path) -> NDArray[np.uint8]:
    """From RGBA in the clip's own colours to sRGB on white."""
    if codes is None and frames[..., 3].min() == 255:
        return frames[..., :3]
    shown, doubts = [], set[str]()
    for some in np.array_split(frames, min(frames.size // _BYTES_AT_ONCE + 1, len(frames))):
        strip = Image.fromarray(np.concatenate(some))
        colours = colour.in_srgb(strip.convert("RGB"), {"cICP": codes} if codes else {}, doubts.add)
        on_white = Image.composite(colours, Image.new("RGB", strip.size, "white"), strip)
        shown.append(np.asarray(on_white).reshape(*some.shape[:3], 3))
    for doubt in doubts:
        warnings.warn(f"The video {path} is read, but {doubt.replace('cICP chunk', 'stream')}.", stacklevel=3)
    return np.concatenate(shown)


def _colour_codes(log: str) -> tuple[int, ...] | None:
    """From the log of ffmpeg's showinfo, unless players show the clip as sRGB."""
    stated = re.search(r"^\[Parsed_showinfo.* color_primaries:(\S+) color_trc:(\S+)", log, re.MULTILINE)
    primaries, curve = (_PRIMARIES.get(stated[1], 1), _CURVES.get(stated[2], 1)) if stated else (1, 1)
    return None if primaries == curve == 1 else (primaries, curve, 0, 1)


def _even_rate(times: NDArray[np.float64]) -> float:
    """The lowest rate that has a frame at each of these times, but for their rounding and jitter."""
    gaps = np.diff(np.unique(times))
    short_gap = float(np.quantile(gaps, 0.1, method="lower"))  # not the shortest, which may be a glitch
    rates = np.arange(len(gaps), MAX_FRAMES)[:, None] / times[-1]
    errors = np.abs(np.rint(times * rates) / rates - times).max(1)
    fitting = rates[errors < min(short_gap / 4, 0.99 * _COARSEST_TICK), 0]
    rate = float(fitting[0] if len(fitting) else max(rates[-1, 0], 1 / np.median(gaps)))
    places = np.rint(times * rate)
    # The last time is rounded too, so the whole number nearby may fit better.
    return min(float(round(rate)) or rate, rate, key=lambda rate: round(np.ptp(places / rate - times), 9))


def _decoded(path: Path, columns: int | None, most: int) -> _Clip:
    import imageio_ffmpeg

    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-nostats", "-v", "level+info"]
    command += ["-protocol_whitelist", "file", "-i", str(path.absolute())]  # a playlist must not fetch anything
    command += ["-map", "0:V:0", "-frames:v", str(most), "-fps_mode", "passthrough"]
    width = columns or "iw"
    command += [
        "-vf",
        f"showinfo=checksum=0,scale={width}:'max(1,round({width}/dar))':flags=area+accurate_rnd+full_chroma_int",
    ]
    command += ["-enc_time_base", "filter", "-c:v", "rawvideo", "-pix_fmt", "rgba"]
    command += ["-f", "tee", "[f=framecrc]times|[f=rawvideo]pixels"]
    with tempfile.TemporaryDirectory() as folder:
        ffmpeg = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if ffmpeg.returncode or not (pixels := np.fromfile(Path(folder, "pixels"), np.uint8)).size:
            cause = next(iter(re.findall(r"\[(?:error|fatal)\] (.*)", ffmpeg.stderr)), "")
            cause = cause or (f"ffmpeg ended with status {ffmpeg.returncode}" if ffmpeg.returncode else "no frames")
            raise ValueError(f"Cannot read the video {path} ({cause}). Save it again as an MP4, WebM or GIF file.")
        lines = Path(folder, "times").read_text().splitlines()
    # framecrc gives the time base, and then a line for each frame: stream, dts, pts, duration, size, checksum.
    tick = next(float(Fraction(line.split()[-1])) for line in lines if line.startswith("#tb"))
    starts, durations = np.loadtxt(lines, delimiter=",", usecols=(2, 3), ndmin=2).T
    across, down = next(map(int, line.split()[-1].split("x")) for line in lines if line.startswith("#dimensions"))
    times = tick * (starts - starts[0])
    end = float(times[-1] + tick * durations[-1])
    return _Clip(pixels.reshape(len(times), down, across, 4), times, end, _colour_codes(ffmpeg.stderr))

"""Reads a clip."""

import subprocess
import tempfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from difflab import arguments, storage

MAX_FRAMES = 1000
_COARSEST_TICK = 0.01  # seconds; a GIF rounds its times to this


def load_video(path: storage.PathLike, columns: int | None = None) -> tuple[Tensor, float]:
    """The frames, upright and scaled to any width that is given, as (frames, 3, rows, columns) in 0..1; and their rate.

    Frame k is what a player shows k / rate seconds after the first, so a frame that lasts longer is repeated.
    """
    path = storage.expanded(path)
    if not path.is_file():
        raise FileNotFoundError(f"There is no video at {path}.{storage.missing_folder(path)} Check the path.")
    columns = None if columns is None else arguments.count("columns", columns, most=2**14)
    most = min(MAX_FRAMES, arguments.MOST // _decoded(path, columns, 1)[0].size)
    cure = "Cut it to the motion" + ", or read it with fewer columns" * (most < MAX_FRAMES)
    frames, times, end = _decoded(path, columns, most + 1)
    if len(frames) > most or not times[-1] > 0:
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
    return torch.from_numpy(frames[shown]).movedim(3, 1) / 255, rate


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


def _decoded(path: Path, columns: int | None, most: int) -> tuple[NDArray[np.uint8], NDArray[np.float64], float]:
    """Each stored frame once, its time from the first, and the time at which the last one ends."""
    import imageio_ffmpeg

    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-nostdin", "-v", "error"]
    command += ["-protocol_whitelist", "file", "-i", str(path.absolute())]  # a playlist must not fetch anything
    command += ["-map", "0:V:0", "-frames:v", str(most), "-fps_mode", "passthrough"]
    width = columns or "iw"
    command += ["-vf", f"scale={width}:'max(1,round({width}/dar))':flags=area+accurate_rnd+full_chroma_int"]
    command += ["-enc_time_base", "filter", "-c:v", "rawvideo", "-pix_fmt", "rgb24"]
    command += ["-f", "tee", "[f=framecrc]times|[f=rawvideo]pixels"]
    with tempfile.TemporaryDirectory() as folder:
        ffmpeg = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if ffmpeg.returncode or not (pixels := np.fromfile(Path(folder, "pixels"), np.uint8)).size:
            cause = ffmpeg.stderr.strip().partition("\n")[0].rpartition("] ")[2]
            cause = cause or (f"ffmpeg ended with status {ffmpeg.returncode}" if ffmpeg.returncode else "no frames")
            raise ValueError(f"Cannot read the video {path} ({cause}). Save it again as an MP4, WebM or GIF file.")
        lines = Path(folder, "times").read_text().splitlines()
    # framecrc gives the time base, and then a line for each frame: stream, dts, pts, duration, size, checksum.
    tick = next(float(Fraction(line.split()[-1])) for line in lines if line.startswith("#tb"))
    starts, durations = np.loadtxt(lines, delimiter=",", usecols=(2, 3), ndmin=2).T
    across, down = next(map(int, line.split()[-1].split("x")) for line in lines if line.startswith("#dimensions"))
    times = tick * (starts - starts[0])
    return pixels.reshape(len(times), down, across, 3), times, float(times[-1] + tick * durations[-1])

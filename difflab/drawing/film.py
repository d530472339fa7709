"""`dl.film`: a trajectory as a video, drawn from what its fields are called and how they are shaped."""

import base64
import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import difflab as dl
from difflab import arguments, storage
from difflab.drawing import panels, plots, solids
from difflab.drawing.points import Points
from difflab.drawing.subject import Form, Subject, array
from difflab.quantities import number

_SIDE = 480  # pixels
_LONGEST = 20  # seconds, past which frames are skipped
_SHARE_SHOWN, _SMOOTH = 0.995, Image.Resampling.BILINEAR


class _Format(NamedTuple):
    html: str
    fastest: float  # frames a second. A browser slows a picture's delay of 10 ms or less to 100 ms
    tick: int | None = None  # the unit of its delays, in ms


_FORMATS = {
    ".mp4": _Format('<video src="{}" controls loop muted autoplay></video>', fastest=240),
    ".gif": _Format('<img src="{}">', fastest=50, tick=10),
    ".webp": _Format('<img src="{}">', fastest=90, tick=1),
}


class Film(type(Path())):  # type: ignore[misc]
    """A film's path. As the last value of a notebook's cell, it plays there."""

    def _repr_html_(self) -> str | None:
        if (suffix := self.suffix.lower()) not in _FORMATS or not self.is_file():  # its parent is a Film too
            return None
        kind = "video" if suffix == ".mp4" else "image"
        return _FORMATS[suffix].html.format(
            f"data:{kind}/{suffix[1:]};base64,{base64.b64encode(self.read_bytes()).decode()}"
        )


def film(
    sim: dl.Simulator,
    path: dl.Trajectory,
    file: str | os.PathLike[str] | None = None,
    *,
    environment: int = 0,
    field: str | None = None,
    rate: float = 30,
) -> Path:
    """Draw one environment of a rollout, with no display, and return the file's path, which plays in Jupyter.

    A field of shape (n, 2 or 3) is drawn as points, a grid as colours, a row of numbers as a curve, and one number
    as its history.
    A simulator that has meshes, as a robot does, is drawn in 3-D unless a field is named.

    Args:
        file: Ends in .mp4, .gif or .webp. By default a temporary MP4, which lasts as long as the path that is returned.
        field: The one to draw. By default `x`, `density` or `height`, or else the first that holds floats.
            It may also be one that the simulator computes for films, such as a fluid's "vorticity".
        rate: Frames a second. A film is at most 20 seconds long, and skips frames evenly to fit.
            It also skips some, and keeps its time, where players cannot show so many: past 50 a second in a GIF.
    """
    folder = tempfile.mkdtemp(prefix="difflab-") if file is None else None
    file, rate = Film(folder, "film.mp4") if file is None else Film(storage.expanded(file)), number("rate", rate)
    if folder is not None:
        weakref.finalize(file, shutil.rmtree, folder, ignore_errors=True)
    arguments.one_of("film format", file.suffix.lower(), _FORMATS)
    if not 2 / _LONGEST <= rate < math.inf:
        raise ValueError(f"rate must be a number of frames a second, of at least {2 / _LONGEST:g}, not {rate:g}.")
    storage.destination(file)
    subject, form = Subject(sim, path, environment), _FORMATS[file.suffix.lower()]
    count = min(len(path), int(_LONGEST * rate))
    seconds = max(count / rate, 1 / form.fastest)
    count = count if rate <= form.fastest else max(int(seconds * form.fastest), 1)
    pictures = _frames(subject, path.steps, field, count)
    if form.tick is None:
        panels.save_video(pictures, file, count / seconds, hold=False)
    else:  # rounding each frame's time, and not its delay, lets no error add up
        ticks = np.floor(np.linspace(0, 1000 * seconds / form.tick, count + 1) + 0.5 + 1e-6).astype(int)
        delays = (form.tick * np.diff(ticks)).tolist()
        with storage.atomically(file) as partial:
            next(pictures).save(partial, save_all=True, append_images=pictures, duration=delays, loop=0)
    return file


def frames(
    sim: dl.Simulator, path: dl.Trajectory, environment: int = 0, field: str | None = None, most: int = 30 * _LONGEST
) -> Iterator[Image.Image]:
    """The pictures of `film`. An example's video shows those from before and after it learns side by side."""
    return _frames(Subject(sim, path, environment), path.steps, field, min(len(path), most))


def _frames(subject: Subject, steps: Tensor, field: str | None, count: int) -> Iterator[Image.Image]:
    kept = torch.linspace(0, len(steps) - 1, count, device="cpu").round().long()
    states, name = [subject.state(frame) for frame in kept.tolist()], field or subject.likeliest(subject.names) or ""
    arguments.one_of("field", name, subject.names)
    with torch.no_grad():
        if "meshes" in subject.appearance and not field:
            title, pictures = "", _solids(subject.appearance, states.__getitem__, len(kept))
        else:
            shown = (own for own in (name, "angle") if own in subject.names)
            fields = {own: torch.cat([subject.field(own, state) for state in states]) * 1.0 for own in shown}
            fields |= {name: _without_peaks(fields[name])} if name in subject.computed else {}
            title, pictures = _pictures(subject, fields, name, states.__getitem__, steps[kept])
    return (panels.captioned(p, f"{title}step {step}") for p, step in zip(pictures, steps[kept], strict=True))


def _without_peaks(values: Tensor) -> Tensor:
    """A derivative peaks at corners, which would leave the rest of the picture blank."""
    magnitudes = values.abs().flatten()
    reach = float(magnitudes.kthvalue(math.ceil(_SHARE_SHOWN * len(magnitudes))).values) if values.numel() else 0
    return values.clamp(-reach, reach) if reach else values


def _solids(appearance: Mapping[str, Any], states: Callable[[int], dl.State], count: int) -> Iterator[Image.Image]:
    def meshes_at(frame: int) -> list[solids.Mesh]:
        one = states(frame)
        return [
            (array(vertices), array(triangles), colour) for vertices, triangles, colour in appearance["meshes"](one)
        ]

    planes = [(array(point), array(normal)) for point, normal in appearance.get("planes", ())]
    return solids.pictures(meshes_at, count, [(point, up / np.linalg.norm(up)) for point, up in planes])


def _pictures(
    subject: Subject, fields: Mapping[str, Tensor], name: str, states: Callable[[int], dl.State], steps: Tensor
) -> tuple[str, Iterator[Image.Image]]:
    """With the start of their captions."""
    values = fields[name]
    shape = values.shape[1:]
    if not values.numel() or len(shape) > 4:
        raise ValueError(f"{name} has shape {tuple(shape)}, which is neither points nor a grid. Choose another field=.")
    form = Form.of(name, tuple(shape))
    if form.kind == "points":
        x = values.reshape(len(values), -1, shape[-1])
        return "", Points.of(subject, x, fields.get("angle"), states).frames(_SIDE)
    if form.kind == "numbers":
        rows = values.reshape(len(values), -1)
        return "", plots.moving_curve(name, rows) if rows.shape[1] > 1 else plots.growing_curve(name, steps, rows[:, 0])
    if form.components is not None:
        values = values.norm(dim=1 + form.components)
    return f"{name}, ", _grids(values, subject.appearance.get("solid"))


def _grids(values: Tensor, solid: Any) -> Iterator[Image.Image]:
    maps = _heat_maps(values.flatten(1, -3).mean(1) if values.dim() > 3 else values)
    if solid is None or tuple((shares := array(solid)).shape) != values.shape[1:]:
        return maps
    cover = shares if shares.ndim == 2 else shares.reshape(-1, *shares.shape[-2:]).max(0) / 2  # in 3-D, see through it
    mask = Image.fromarray((255 * cover.clip(0, 1)).astype(np.uint8))
    return (Image.composite(Image.new(m.mode, m.size, "grey"), m, mask.resize(m.size, _SMOOTH)) for m in maps)


def _heat_maps(grids: Tensor) -> Iterator[Image.Image]:
    """On one scale, which is centred on zero if the values have both signs."""
    low, high = map(float, grids.aminmax())
    reach = max(-low, high)
    scale = (-reach, reach, "RdBu_r") if min(-low, high) > 0.02 * reach else (low, high + (high == low), "magma")
    rows, columns = (math.ceil(_SIDE * side / max(grids.shape[1:])) for side in grids.shape[1:])
    return (plots.heat_map(grid, *scale).resize((columns, rows), _SMOOTH) for grid in grids)

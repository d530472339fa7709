"""`dl.film`: a trajectory as a video, drawn from what its fields are called and how they are shaped."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from difflab import arguments, storage
from difflab.drawing import panels, plots, solids
from difflab.drawing.points import Points
from difflab.engine.model.quantities import number
from difflab.engine.model.state import State, batch_of, fields_of
from difflab.engine.model.trajectory import Trajectory
from difflab.engine.simulator import Simulator
from difflab.vision.render.appearance import appearance_of

_SIDE = 480  # pixels
_LONGEST = 20  # seconds, past which frames are skipped
_SHARE_SHOWN, _SMOOTH = 0.995, Image.Resampling.BILINEAR
_POSITIONS = ("x", "positions", "position", "pos")
_LIKELIEST = (*_POSITIONS, "density", "height")


def film(
    sim: Simulator,
    path: Trajectory,
    file: str | os.PathLike[str],
    *,
    environment: int = 0,
    field: str | None = None,
    rate: float = 30,
) -> Path:
    """Draw one environment of a rollout, with no display, and return the file's path.

    A field of shape (n, 2 or 3) is drawn as points, a grid as colours, and a row of numbers as a curve.
    A simulator that has meshes, as a robot does, is drawn in 3-D unless a field is named.

    Args:
        file: Ends in .mp4, .gif or .webp.
        field: The one to draw. By default `x`, `density` or `height`, or else the first that holds floats.
            It may also be one that the simulator computes for films, such as a fluid's "vorticity".
        rate: Frames a second. A film is at most 20 seconds long, and skips frames evenly to fit.
    """
    file, rate = Path(file), number("rate", rate)
    arguments.one_of("film format", file.suffix.lower(), (".mp4", ".gif", ".webp"))
    if not 1 <= rate <= 100:
        raise ValueError(f"rate must be between 1 and 100 frames a second, not {rate:g}.")
    pictures = frames(sim, path, environment, field, most=int(_LONGEST * rate))
    if file.suffix.lower() == ".mp4":
        panels.save_video(pictures, file, rate, hold=False)
    else:
        with storage.atomically(file) as partial:
            next(pictures).save(partial, save_all=True, append_images=pictures, duration=round(1000 / rate), loop=0)
    return file


def frames(
    sim: Simulator, path: Trajectory, environment: int = 0, field: str | None = None, most: int = 30 * _LONGEST
) -> Iterator[Image.Image]:
    """The pictures of `film`. An example's video shows those from before and after it learns side by side."""
    if not isinstance(path, Trajectory):
        raise TypeError(f"film draws the Trajectory that rollout returns, not a {type(path).__name__}.")
    sim._check_state(path[0])
    names = [name for name, values in fields_of(path[0]).items() if values.is_floating_point()]
    appearance = appearance_of(sim) or {}
    computed, is_meshed = appearance.get("fields", {}), "meshes" in appearance and not field
    if not field:  # a fluid that carries no density shows its vorticity
        likely = [name for name in _LIKELIEST if name in names and (not computed or getattr(path, name).any())]
        field = next(iter([*likely, *computed, *names]), "")
    arguments.one_of("float field", field, [*names, *computed])
    environment = arguments.count("environment", environment, least=0, most=batch_of(path[0]) - 1)
    kept = torch.linspace(0, len(path) - 1, min(len(path), most), device="cpu").round().long()
    states = functools.partial(_state_at, path, kept, environment)
    with torch.no_grad():
        if is_meshed:
            pictures = _solids(appearance, states, len(kept))
        else:
            shown = (name for name in (field, "angle") if name in names)
            fields = {name: getattr(path, name).detach()[kept, environment].cpu() for name in shown}
            if field not in names:
                fields[field] = _without_peaks(torch.cat([computed[field](states(k)).cpu() for k in range(len(kept))]))
            pictures = _pictures(sim, fields, field, states, appearance.get("solid"))
    return (panels.captioned(p, f"step {step}") for p, step in zip(pictures, path.steps[kept], strict=True))


def _without_peaks(values: Tensor) -> Tensor:
    """A derivative peaks at corners, which would leave the rest of the picture blank."""
    magnitudes = values.abs().flatten()
    reach = float(magnitudes.kthvalue(math.ceil(_SHARE_SHOWN * len(magnitudes))).values) if values.numel() else 0
    return values.clamp(-reach, reach) if reach else values


def _state_at(path: Trajectory, kept: Tensor, environment: int, frame: int) -> State:
    state = path[int(kept[frame])].detach()
    return state.replace(**{name: field[environment, None] for name, field in fields_of(state).items()})


def _solids(appearance: Mapping[str, Any], states: Callable[[int], State], count: int) -> Iterator[Image.Image]:
    def meshes_at(frame: int) -> list[solids.Mesh]:
        one = states(frame)
        return [
            (_array(vertices), _array(triangles), colour) for vertices, triangles, colour in appearance["meshes"](one)
        ]

    planes = [(_array(point), _array(normal)) for point, normal in appearance.get("planes", ())]
    return solids.pictures(meshes_at, count, [(point, up / np.linalg.norm(up)) for point, up in planes])


def _array(given: Any) -> Any:
    return torch.as_tensor(given).detach().cpu().numpy()


def _pictures(
    sim: Simulator, fields: Mapping[str, Tensor], name: str, states: Callable[[int], State], solid: Any
) -> Iterator[Image.Image]:
    values = fields[name]
    shape = values.shape[1:]
    if not values.numel() or len(shape) > 4:
        raise ValueError(f"{name} has shape {tuple(shape)}, which is neither points nor a grid. Choose another field=.")
    if shape[-1:] in ((2,), (3,)) and (len(shape) == 2 or name in _POSITIONS):
        x = values.reshape(len(values), -1, shape[-1])
        return Points.of(sim, x, fields.get("angle"), states).frames(_SIDE)
    if len(shape) < 2:
        return plots.moving_curve(name, values.reshape(len(values), -1))
    if len(shape) > 2 and shape[-1] == len(shape) - 1:  # a vector in each cell
        values = values.norm(dim=-1)
    elif len(shape) > 2 and shape[0] == len(shape) - 1:
        values = values.norm(dim=1)
    maps = _heat_maps(values.flatten(1, -3).mean(1) if values.dim() > 3 else values)
    if solid is None or tuple((shares := _array(solid)).shape) != values.shape[1:]:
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

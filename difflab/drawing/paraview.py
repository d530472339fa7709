"""`dl.export`: a trajectory as VTK files, which ParaView opens."""

import os
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import difflab as dl
from difflab import arguments
from difflab.drawing.subject import Form, Subject, array

Array = NDArray[Any]
_SERIES = "trajectory"


def export(
    sim: dl.Simulator,
    path: dl.Trajectory,
    folder: str | os.PathLike[str],
    *,
    environment: int = 0,
    field: str | None = None,
) -> Path:
    """Write one environment of a rollout into a new or empty folder. Returns its .pvd file, for ParaView to open.

    Points come with every field that has a value for each, and a robot as its triangles. A grid stands like its
    picture: columns run along x, rows down y and depth along -z, and its vectors are turned to those axes.

    Args:
        field: The points or the grid, chosen by default as for `film`. A field that does not fit it is left out.
    """
    from pyevtk.vtk import VtkGroup

    subject, folder = Subject(sim, path, environment), Path(folder).absolute()
    main = field or subject.likeliest(
        [name for name in subject.names if subject.field(name, subject.state(0)).dim() > 2]
    )
    is_meshed = "meshes" in subject.appearance and not field
    arguments.one_of("field", main or subject.names[0], subject.names)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} exists, and is no empty folder. Name a new one: an export is many files.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as hidden, torch.no_grad():
        (partial := Path(hidden, _SERIES)).mkdir()
        stems = {frame: str(partial / f"frame-{frame:05}") for frame in range(len(path))}
        if is_meshed:
            files = [_triangles(subject.appearance["meshes"](subject.state(k)), stem) for k, stem in stems.items()]
        else:
            files = [_write(subject, frame, main, stem) for frame, stem in stems.items()]
        series = VtkGroup(str(partial / _SERIES))
        for file, step in zip(files, path.steps.tolist(), strict=True):
            series.addFile(file, step * sim.dt)
        series.save()
        folder.mkdir(exist_ok=True)
        for written in sorted(partial.iterdir()):  # the series last
            written.replace(folder / written.name)
    return folder / f"{_SERIES}.pvd"


def _write(subject: Subject, frame: int, name: str | None, stem: str) -> str:
    state = subject.state(frame)
    fields = {own: array(subject.field(own, state)[0]) for own in subject.names}
    if name is None or (main := fields[name]).ndim < 2 or not main.size:
        raise ValueError(f"ParaView needs points, or a grid in 2-D or 3-D, and this has {state}. Use torch.save.")
    form = Form.of(name, main.shape)
    shape, is_points = form.elements, form.kind == "points"
    fields |= {"solid": array(subject.appearance["solid"])} if "solid" in subject.appearance else {}
    for own, values in fields.items():
        if values.shape[: len(shape)] != shape and values.shape[-len(shape) :] == shape and not is_points:
            fields[own] = np.moveaxis(values, range(-len(shape), 0), range(len(shape)))  # its channels came first
    fitting = {own: values for own, values in fields.items() if values.shape[: len(shape)] == shape}
    if not frame and not subject.appearance and (left := [own for own in fields if own not in fitting]):
        warnings.warn(f"Left out, for not fitting {name}: {', '.join(left)}. field= exports another.", stacklevel=4)
    return _points(fitting.pop(name), fitting, stem) if is_points else _grid(shape, fitting, stem)


def _columns(vectors: Array) -> tuple[Array, ...]:
    """x, y and z."""
    parts = [*np.moveaxis(vectors, -1, 0), np.zeros_like(vectors[..., 0])]
    return tuple(np.ascontiguousarray(part) for part in parts[:3])


def _entries(name: str, values: Array, axes: int) -> dict[str, Array]:
    """A field with more than one number for each element, as one field for each of them."""
    indices = np.ndindex(values.shape[axes:])
    return {"_".join([name, *map(str, index)]): np.ascontiguousarray(values[(..., *index)]) for index in indices}


def _points(places: Array, fields: Mapping[str, Array], stem: str) -> str:
    from pyevtk.hl import pointsToVTK

    elements, data = places.shape[:-1], dict[str, Any]()
    for name, field in fields.items():
        values = field.reshape(-1, *field.shape[len(elements) :])
        data |= {name: _columns(values)} if field.shape == places.shape else _entries(name, values, 1)
    return str(pointsToVTK(stem, *_columns(1.0 * places.reshape(-1, places.shape[-1])), data=data or None))


def _grid(shape: tuple[int, ...], fields: Mapping[str, Array], stem: str) -> str:
    from pyevtk.hl import imageToVTK

    def upright(values: Array) -> Array:
        return np.ascontiguousarray(values.reshape(-1, *shape[-2:])[::-1, ::-1].T)

    data, signs = dict[str, Any](), np.array([1, -1, -1][: len(shape)], np.int8)
    for name, field in fields.items():
        if field.shape == (*shape, len(shape)):
            data[name] = tuple(map(upright, _columns(field[..., ::-1] * signs)))
        else:
            data |= {entry: upright(values) for entry, values in _entries(name, field, len(shape)).items()}
    return str(imageToVTK(stem, cellData=data))


def _triangles(meshes: Any, stem: str) -> str:
    from pyevtk.hl import unstructuredGridToVTK
    from pyevtk.vtk import VtkTriangle

    vertices, triangles = ([array(mesh[part]) for mesh in meshes] for part in range(2))
    if not vertices:
        raise ValueError("This model has no shape to show. Give its bodies geoms, or save its fields with torch.save.")
    starts = np.cumsum([0, *map(len, vertices)])
    corners = np.concatenate([own + start for own, start in zip(triangles, starts, strict=False)]).astype(np.int64)
    ends, kinds = 3 * np.arange(1, len(corners) + 1), np.full(len(corners), VtkTriangle.tid, np.uint8)
    parts = {"part": np.repeat(np.arange(len(triangles)), [len(own) for own in triangles])}
    return str(unstructuredGridToVTK(stem, *_columns(np.concatenate(vertices)), corners.ravel(), ends, kinds, parts))

"""`dl.export`: a trajectory as VTK files, which ParaView opens."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import difflab as dl
from difflab import arguments, storage
from difflab.drawing import scenery
from difflab.drawing.subject import Form, Subject, array
from difflab.interfaces.states import own_fields

Array = NDArray[Any]
_SERIES, _BOUNDS, _OTHER_FIELDS = "trajectory.pvd", "bounds", "other-fields.npz"


def export(
    sim: dl.Simulator,
    path: dl.Trajectory,
    folder: str | os.PathLike[str],
    *,
    environment: int = 0,
    field: str | None = None,
) -> Path:
    """Write one environment of a rollout into a new or empty folder. Returns its .pvd file, for ParaView to open.

    Points come with every field that has a value for each, and with their tools and obstacles, and a robot as its
    triangles. A grid stands like its picture: columns run along x, rows down y and depth along -z, and its vectors
    are turned to those axes. Any ground and walls are in bounds.vtu.

    Args:
        field: The points or the grid, chosen by default as for `film`. What does not fit it is in other-fields.npz.
    """
    subject, folder = Subject(sim, path, environment), storage.expanded(folder).absolute()
    main = field or subject.likeliest(
        [name for name in subject.names if subject.field(name, subject.state(0)).dim() > 2]
    )
    is_meshed = "meshes" in subject.appearance and not field
    arguments.one_of("field", main or subject.names[0], subject.names)
    taken = FileExistsError(f"{folder} exists, and is no empty folder. Name a new one: an export is many files.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise taken
    target = folder.resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    # Inside a folder that is there, which may be a mount, or the only one that this user may write.
    with storage.staging(target if target.exists() else target.parent) as partial, torch.no_grad():
        writer = _Writer(subject, partial)
        for frame, step in enumerate(path.steps.tolist()):
            if is_meshed:
                writer.add_meshes(frame, step * sim.dt)
            else:
                writer.add_fields(frame, step * sim.dt, main)
        writer.finish(list(own_fields(path[0])))
        target.mkdir(exist_ok=True)
        try:
            (target / _SERIES).touch(exist_ok=False)  # which only one of two writers can do
        except FileExistsError:
            raise taken from None
        for written in sorted(partial.iterdir(), key=lambda file: file.name == _SERIES):
            written.replace(target / written.name)
    return folder / _SERIES


@dataclasses.dataclass
class _Writer:
    """Each frame has one file for each of its parts, which ParaView shows as blocks."""

    subject: Subject
    folder: Path
    files: list[tuple[str, float, str]] = dataclasses.field(default_factory=list)  # each with its time and its part
    written: set[str] = dataclasses.field(default_factory=set)  # fields
    corners: list[Array] = dataclasses.field(default_factory=list)  # of boxes that hold all points

    def add_meshes(self, frame: int, time: float) -> None:
        meshes = self.subject.appearance["meshes"](self.subject.state(frame))
        if not meshes:
            raise ValueError(
                "This model has no shape to show. Give its bodies geoms, or save its fields with torch.save."
            )
        self._include(np.concatenate([array(mesh[0]) for mesh in meshes]))
        self.files.append((_triangles(meshes, self._stem("frame", frame)), time, "frame"))

    def add_fields(self, frame: int, time: float, name: str | None) -> None:
        subject, state = self.subject, self.subject.state(frame)
        fields = {own: array(subject.field(own, state)[0]) for own in subject.names}
        if name is None or (main := fields[name]).ndim < 2 or not main.size:
            raise ValueError(f"ParaView needs points, or a grid in 2-D or 3-D, and this has {state}. Use torch.save.")
        form, stem = Form.of(name, main.shape), self._stem("frame", frame)
        if form.kind != "points":
            fields |= {"solid": array(subject.appearance["solid"])} if "solid" in subject.appearance else {}
            fields = {own: _channels_last(values, form.elements) for own, values in fields.items()}
            self.files.append((_grid(form.elements, self._fitting(fields, form.elements), stem), time, "frame"))
            return
        others = _take_other_points(fields, name)
        sizes = {"radius": subject.given("radius", *form.elements), "box": subject.given("box", *form.elements, 2)}
        fields = {own: size for own, size in sizes.items() if size is not None} | self._fitting(fields, form.elements)
        self.files.append((_points(fields.pop(name), fields, stem), time, "frame"))
        self._include(main)
        for part, own in others.items():
            own = self._fitting(own, own[f"{part}_x"].shape[:1])
            self.files.append((_points(own.pop(f"{part}_x"), own, self._stem(f"{part}-points", frame)), time, part))
        if hulls := subject.appearance["hulls"](state) if "hulls" in subject.appearance else ():
            part, meshes = "tools-and-obstacles", [scenery.convex_mesh(array(points)) for points, _ in hulls]
            self.files.append((_triangles(meshes, self._stem(part, frame)), time, part))
        if len(fixed := subject.fixed_points(main.shape[-1])):
            part = "fixed-obstacles"
            self.files.append((_points(fixed, {}, self._stem(part, frame)), time, part))

    def finish(self, state_fields: Sequence[str]) -> None:
        from pyevtk.vtk import VtkGroup

        series, parts = VtkGroup(str(self.folder / Path(_SERIES).stem)), dict[str, int]()
        for file, time, part in self.files:
            series.addFile(file, time, group=part, part=str(parts.setdefault(part, len(parts))))
        series.save()
        if self.corners and (meshes := scenery.bounds(self.subject, np.concatenate(self.corners))):
            _triangles(meshes, str(self.folder / _BOUNDS))
        if left := {name: array(self.subject.history(name)) for name in state_fields if name not in self.written}:
            np.savez(self.folder / _OTHER_FIELDS, **left)

    def _stem(self, part: str, frame: int) -> str:
        return str(self.folder / f"{part}-{frame:05}")

    def _include(self, points: Array) -> None:
        points = points.reshape(-1, points.shape[-1])
        self.corners.append(np.stack([points.min(0), points.max(0)]))

    def _fitting(self, fields: Mapping[str, Array], shape: tuple[int, ...]) -> dict[str, Array]:
        """Those that have a value for each element, and so count as written."""
        fitting = {name: values for name, values in fields.items() if values.shape[: len(shape)] == shape}
        self.written |= fitting.keys()
        return fitting


def _take_other_points(fields: dict[str, Array], main: str) -> dict[str, dict[str, Array]]:
    """Moves `tool_x` and all that begins like it out of `fields`, as the set of points "tool", and so for any word."""
    points = [name for name, values in fields.items() if values.size and values.shape[1:] == fields[main].shape[-1:]]
    parts = [name.removesuffix("_x") for name in points if name.endswith("_x")]
    return {
        part: {name: fields.pop(name) for name in list(fields) if name.startswith(f"{part}_")}
        for part in sorted(parts, key=len, reverse=True)
        if not main.startswith(f"{part}_")
    }


def _channels_last(values: Array, shape: tuple[int, ...]) -> Array:
    are_first = values.shape[: len(shape)] != shape and values.shape[-len(shape) :] == shape
    return np.moveaxis(values, range(-len(shape), 0), range(len(shape))) if are_first else values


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
    starts = np.cumsum([0, *map(len, vertices)])
    corners = np.concatenate([own + start for own, start in zip(triangles, starts, strict=False)]).astype(np.int64)
    ends, kinds = 3 * np.arange(1, len(corners) + 1), np.full(len(corners), VtkTriangle.tid, np.uint8)
    parts = {"part": np.repeat(np.arange(len(triangles)), [len(own) for own in triangles])}
    return str(unstructuredGridToVTK(stem, *_columns(np.concatenate(vertices)), corners.ravel(), ends, kinds, parts))

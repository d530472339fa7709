import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import difflab as dl
from difflab.drawing import paraview, scenery
from difflab.examples import CAT
from difflab.simulators import MPM, Articulated, Billiards, Box, Fluid, HalfSpace, Sphere, Tool


@pytest.fixture
def table():
    sim = Billiards(radius=0.125, dt=0.25)
    start = sim.initial_state(2, x=[[0, 0], [3, 1]], v=[[1, 0], [0, 2]])
    return sim, dl.rollout(sim, start, 4, every=2)


def read_file(file):
    """Its description and its arrays, by the layout that VTK's file format gives appended raw data."""
    head, _, data = file.read_bytes().partition(b'<AppendedData encoding="raw">\n_')
    root, arrays = ElementTree.fromstring(head + b"</VTKFile>"), {}
    for entry in root.iter("DataArray"):
        start = int(entry.get("offset")) + 8
        values = np.frombuffer(
            data[start : start + int.from_bytes(data[start - 8 : start], "little")], entry.get("type").lower()
        )
        arrays[entry.get("Name")] = values.reshape(-1, int(entry.get("NumberOfComponents"))).squeeze()
    return root[0], arrays


def read(series, part="frame"):
    """Each frame's time, description and arrays."""
    for frame in ElementTree.parse(series).iterfind(f".//DataSet[@group='{part}']"):
        yield float(frame.get("timestep")), *read_file(series.parent / frame.get("file"))


def test_points_are_exported_with_their_fields_and_times(table, tmp_path):
    frames = list(read(dl.export(*table, tmp_path / "a & b", environment=1)))
    assert [time for time, _, _ in frames] == [0, 0.5, 1]
    assert frames[-1][2]["points"].tolist() == [[1, 0, 0], [3, 3, 0]]
    assert frames[-1][2]["v"].tolist() == [[1, 0, 0], [0, 2, 0]]
    with pytest.raises(FileExistsError, match="no empty folder"):
        dl.export(*table, tmp_path / "a & b")
    assert [path.name for path in tmp_path.iterdir()] == ["a & b"]


@pytest.mark.parametrize("shape", [(5, 7), (4, 5, 7)])
def test_a_grid_stands_upright_and_its_vorticity_is_the_curl_of_its_velocity(shape, tmp_path):
    sim, density = Fluid(shape, solid=torch.rand(shape) / 2), torch.zeros(shape)
    density.view(-1)[1] = 1  # at the top, at the front, and second from the left
    path = dl.rollout(sim, sim.initial_state(density=density, velocity=torch.randn(*shape, len(shape))), 0)
    ((_, grid, arrays),), sides = read(dl.export(sim, path, tmp_path / "run")), (1, *shape)[-3:]
    assert grid.get("WholeExtent").split()[1::2] == [str(side) for side in reversed(sides)]
    assert np.argwhere(arrays["density"].reshape(sides)).tolist() == [[sides[0] - 1, 4, 1]]  # z, y, x
    assert arrays["solid"].sum() == pytest.approx(float(sim.solid.sum()))
    velocity = arrays["velocity"].reshape(*sides, 3)

    def slope(component, axis):
        return (np.roll(velocity[..., component], -1, 2 - axis) - np.roll(velocity[..., component], 1, 2 - axis)) / 2

    curl = np.stack([slope(b, a) - slope(a, b) for a, b in ((1, 2), (2, 0), (0, 1))], axis=-1).reshape(-1, 3)
    assert arrays["vorticity"] == pytest.approx(curl if len(shape) == 3 else curl[:, 2], abs=1e-5)


def test_a_robot_is_exported_as_its_triangles(tmp_path):
    cube = Articulated(CAT.with_name("cube.xml"))
    start = cube.initial_state(qpos=[1, 2, 3, 1, 0, 0, 0])
    ((_, _, arrays),) = read(dl.export(cube, dl.rollout(cube, start, 0), tmp_path / "run"))
    assert (arrays["points"].min(0) + arrays["points"].max(0)) / 2 == pytest.approx([1, 2, 3], abs=1e-5)
    assert arrays["connectivity"].max() == len(arrays["points"]) - 1


@dl.array_stage
def hold(now, next, p):
    next.time, next.kind, next.pos, next.wind = now.time, now.kind, now.pos, now.wind


@pytest.mark.filterwarnings("error::UserWarning")
def test_integers_are_shown_and_what_does_not_fit_is_kept(tmp_path):
    state = {"time": 0.5, "kind": torch.arange(5), "pos": torch.rand(5, 2), "wind": torch.rand(2, 4, 6)}
    sim = dl.Simulator(state=state, stages=[hold])
    path = dl.rollout(sim, sim.initial_state(), 0)
    ((_, _, arrays),) = read(dl.export(sim, path, tmp_path / "points"))
    assert arrays["kind"].tolist() == [0, 1, 2, 3, 4]
    others = {name: values.tolist() for name, values in np.load(tmp_path / "points/other-fields.npz").items()}
    assert others == {"time": [0.5], "wind": [state["wind"].tolist()]}
    ((_, _, arrays),) = read(dl.export(sim, path, tmp_path / "grid", field="wind"))
    assert arrays["wind"].shape == (24, 3)
    with pytest.raises(ValueError, match="needs points, or a grid"):
        dl.export(sim, path, tmp_path / "none", field="kind")
    assert not (tmp_path / "none").exists()
    assert dl.film(sim, path, tmp_path / "kind.gif", field="kind").stat().st_size > 1000


@pytest.mark.parametrize("dimension", [2, 3])
def test_tools_and_obstacles_are_exported_where_they_are(dimension, tmp_path):
    def point(x, y):
        return (x, y, x)[:dimension]

    obstacles = [Sphere(point(0.2, 0.6), 0.05), HalfSpace(point(0.5, 0.3), (0, 1, 0)[:dimension])]
    tools = [Tool(Box(point(0.5, 0.7), point(0.7, 0.8)))]
    sim = MPM([point(0.5, 0.5)], grid=16, obstacles=obstacles, tools=tools)  # as many particles as tools
    start = sim.initial_state()
    series = dl.export(sim, dl.rollout(sim, start.replace(tool_x=start.tool_x + 0.1), 0), tmp_path / "run")
    ((_, _, solids),), ((_, _, tool),) = read(series, "tools-and-obstacles"), read(series, "tool")
    ball, box = (solids["points"][solids["connectivity"].reshape(-1, 3)[solids["part"] == k]] for k in range(2))
    assert np.linalg.norm(ball[..., :dimension] - point(0.2, 0.6), axis=2) == pytest.approx(0.05, abs=1e-5)
    assert box.min((0, 1))[:dimension] == pytest.approx(point(0.6, 0.8))
    assert box.max((0, 1))[:dimension] == pytest.approx(point(0.8, 0.9))
    assert tool["points"][:dimension] == pytest.approx(point(0.7, 0.85))
    assert any(name.startswith("tool_") for name in tool)
    ((_, _, slope),) = read(series, "fixed-obstacles")
    assert slope["points"][:, 1].max() == pytest.approx(0.3, abs=1 / 16)


@pytest.mark.parametrize("dimension", [2, 3])
def test_a_hull_encloses_its_volume_once(dimension):
    corners = np.array(list(itertools.product((1, 3), repeat=dimension)))
    inside = np.random.default_rng(0).uniform(1, 3, (20, dimension))
    vertices, triangles = scenery.convex_mesh(np.concatenate([corners, inside, corners]))
    rows = np.pad(vertices, ((0, 0), (0, 3 - dimension)), constant_values=1)[triangles]
    assert np.linalg.det(rows).sum() / {2: 2, 3: 6}[dimension] == pytest.approx(2**dimension)


def test_walls_and_sizes_are_exported(tmp_path):
    sim = Billiards(radius=0.125, walls=(0, -np.inf, 2, np.inf))
    path = dl.rollout(sim, sim.initial_state(x=[[0.5, 0], [1.5, 0]]), 0)
    ((_, _, arrays),) = read(dl.export(sim, path, tmp_path / "run"))
    assert arrays["radius"].tolist() == [0.125, 0.125]
    left, right = read_file(tmp_path / "run/bounds.vtu")[1]["points"].reshape(2, 4, 3)
    assert (left[:, 0].max(), right[:, 0].min()) == pytest.approx((0, 2))


def test_an_export_follows_a_tilde_and_a_link_into_a_private_folder(table, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "private").mkdir(0o700)
    (tmp_path / "link").symlink_to("private")
    assert dl.export(*table, "~/link") == tmp_path / "link/trajectory.pvd"
    assert len(list(read(tmp_path / "private/trajectory.pvd"))) == 3
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o700


def test_of_two_exports_into_one_folder_one_is_refused(table, tmp_path, monkeypatch):
    both_written, finish = threading.Barrier(2, timeout=60), paraview._Writer.finish
    monkeypatch.setattr(paraview._Writer, "finish", lambda *given: (finish(*given), both_written.wait()))
    with ThreadPoolExecutor(2) as pool:
        jobs = [pool.submit(dl.export, *table, tmp_path / "run", field=field) for field in "xv"]
    assert {type(job.exception()) for job in jobs} == {type(None), FileExistsError}
    is_x = jobs[0].exception() is None
    assert [("v" in arrays) for _, _, arrays in read(tmp_path / "run/trajectory.pvd")] == [is_x] * 3

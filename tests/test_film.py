import imageio.v3 as imageio
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import difflab as dl
from difflab.drawing import film
from difflab.drawing.subject import Form
from difflab.simulators import Fluid
from difflab.vision.video import load_video
from tests.simulators import test_random_scenes as scenes


@dl.array_stage
def drift(now, next, p):
    next.u = now.u + 0.1


@dl.array_stage
def roll(now, next, p):
    next.u = now.u.roll((1, 1), (1, -1))


def own(u, stage=drift, **parameters):
    sim = dl.Simulator(state={"u": u}, stages=[stage], parameters=parameters)
    return sim, dl.rollout(sim, sim.initial_state(2), 5)


def frames_of(file):
    """Without their captions."""
    with Image.open(file) as image:
        return np.stack([np.asarray(frame.convert("RGB"))[:-30] for frame in ImageSequence.Iterator(image)]).astype(int)


@pytest.mark.parametrize(
    "build",
    [
        scenes.water,
        scenes.smoke,
        scenes.FLUID,
        scenes.springs,
        scenes.billiards,
        scenes.RIGID,
        scenes.electric,
        scenes.mpm,
    ],
)
def test_every_built_in_is_seen_to_move(build, tmp_path, device):
    sim, start, actions = scenes.run(build, 0, device)
    frames = frames_of(dl.film(sim, dl.rollout(sim, start, 40, actions=actions, every=10), tmp_path / "run.gif"))
    assert len(frames) == 5
    assert np.abs(frames[0] - frames[-1]).max() > 50


@pytest.mark.parametrize("shape", [(7, 2), (7, 3), (9,), (6, 8), (2, 6, 8), (6, 8, 2), (4, 5, 6), (3, 4, 5, 6)])
def test_a_users_field_of_any_shape_is_seen_to_move(shape, tmp_path):
    frames = frames_of(dl.film(*own(torch.randn(shape), drift if len(shape) == 2 else roll), tmp_path / "é.webp"))
    assert len(frames) == 6
    assert np.abs(frames[0] - frames[-1]).max() > 30


def test_one_number_is_drawn_as_its_history(tmp_path):
    frames = frames_of(dl.film(*own(0.0), tmp_path / "run.gif"))
    is_curve = frames[..., 2] - frames[..., 0] > 80
    lengths = is_curve.any(1).sum(1)
    assert (np.diff(lengths) > 20).all()


@pytest.mark.parametrize(
    ("name", "shape", "form"),
    [
        ("u", (7, 3), ("points", (7,), 1)),
        ("height", (7, 3), ("grid", (7, 3), None)),
        ("x", (4, 5, 3), ("points", (4, 5), 2)),
        ("u", (4, 5, 2), ("grid", (4, 5), 2)),
        ("u", (2, 4, 5), ("grid", (4, 5), 0)),
        ("density", (2, 4, 5), ("grid", (2, 4, 5), None)),
        ("u", (3,), ("numbers", (3,), None)),
    ],
)
def test_a_fields_form_follows_from_its_name_and_shape(name, shape, form):
    assert Form.of(name, shape) == form


def test_a_clear_fluid_shows_its_vorticity_and_its_solids(tmp_path):
    solid = torch.zeros(7, 18)
    solid[2:5, 4:7] = 1
    sim = Fluid(
        (7, 18),
        viscosity=0.1,
        boundary={"left": "inflow", "right": "open"},
        wall_velocity={"left": (0, 0.3)},
        solid=solid,
    )
    path = dl.rollout(sim, sim.initial_state(), 20, every=10)
    default, named = (frames_of(dl.film(sim, path, tmp_path / "a.gif", field=field)) for field in (None, "vorticity"))
    assert (default == named).all()
    above, inside, below = (named[-1, round((row + 0.5) * 480 / 18), round(5.5 * 480 / 18)] for row in (1, 3, 5))
    assert above[2] > above[0] + 30  # clockwise
    assert below[0] > below[2] + 30
    assert np.abs(inside - 128).max() < 10


def test_a_point_is_drawn_where_it_is_with_y_up(tmp_path):
    frames = frames_of(dl.film(*own([[0.0, 0.0]], radius=0.05), tmp_path / "ball.gif"))
    rows, columns = np.array([np.argwhere(frame[..., 2] < 100).mean(0) for frame in frames]).T
    pixels_a_step = 0.1 * frames.shape[2] / (1.1 * 0.6)
    assert np.diff(columns) == pytest.approx(pixels_a_step, abs=1.5)
    assert np.diff(rows) == pytest.approx(-pixels_a_step, abs=1.5)


def test_pairs_of_indices_are_drawn_as_links(tmp_path):
    apart, linked = (
        frames_of(dl.film(*own([[0.0, 0.0], [1.0, 0.0]], **parameters), tmp_path / "pair.gif"))[0]
        for parameters in ({}, {"threads": torch.tensor([[0, 1]])})
    )
    assert (linked.min((0, 2)) < 200).sum() > 10 * (apart.min((0, 2)) < 200).sum()


@pytest.mark.parametrize("other", [{"fixed": [1.0, 0, 0, 0]}, {"fixed": 1.0}, {"ground": [1.0, 2]}, {"walls": 0.5}])
def test_a_parameter_that_only_has_the_name_of_scenery_is_not_drawn(other, tmp_path):
    x = 100 + torch.rand(4, 2)
    films = [frames_of(dl.film(*own(x, **given), tmp_path / "run.gif")) for given in ({}, other)]
    assert np.array_equal(*films)


def test_a_long_run_is_thinned_to_twenty_seconds(tmp_path):
    sim, _ = own([[0.0, 0.0]])
    file = dl.film(sim, dl.rollout(sim, sim.initial_state(), 100), str(tmp_path / "-long.MP4"), rate=2)
    assert imageio_ffmpeg.count_frames_and_secs(file) == (40, pytest.approx(20, abs=0.6))


@pytest.mark.parametrize("name", ["a.gif", "a.webp"])
@pytest.mark.parametrize("rate", [0.7, 24, 30, 50, 60, 100, 240])
def test_a_moving_picture_keeps_time_at_any_rate(name, rate, tmp_path, monkeypatch):
    monkeypatch.setattr(film, "_SIDE", 160)
    sim, _ = own([[0.0, 0.0]])
    with Image.open(dl.film(sim, dl.rollout(sim, sim.initial_state(), 12), tmp_path / name, rate=rate)) as picture:
        delays = [frame.convert("RGB").info["duration"] for frame in ImageSequence.Iterator(picture)]
    assert min(delays) > 10  # or a browser makes it 100
    assert sum(delays) == pytest.approx(13_000 / rate, abs=5)
    if rate <= 50:
        assert np.cumsum(delays) == pytest.approx(1000 / rate * np.arange(1, 14), abs=5)


@pytest.mark.parametrize("rate", [0.7, 29.97, 1000])
def test_a_video_keeps_time_at_any_rate(rate, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    sim, _ = own([[0.0, 0.0]])
    frames, found = load_video(dl.film(sim, dl.rollout(sim, sim.initial_state(), 12), "~/a.mp4", rate=rate), 8)
    assert len(frames) / found == pytest.approx(13 / rate, rel=2e-3)


def test_the_environment_is_the_one_asked_for(tmp_path):
    sim, _ = own(torch.zeros(4, 4))
    path = dl.rollout(sim, sim.initial_state(u=torch.stack([torch.zeros(4, 4), torch.eye(4)])), 0)
    flat, striped = (imageio.imread(dl.film(sim, path, tmp_path / "one.gif", environment=n))[0, :-30] for n in (0, 1))
    assert len(np.unique(flat.reshape(-1, flat.shape[-1]), axis=0)) == 1 < len(np.unique(striped[..., 0]))


@pytest.mark.parametrize(
    ("file", "keywords", "message"),
    [
        ("run.avi", {}, r"\.mp4"),
        ("run.gif", {"field": "v"}, "Unknown field"),
        ("run.gif", {"environment": 2}, "environment"),
        ("run.gif", {"rate": 0}, "rate must be"),
        ("no folder/run.gif", {}, "There is no folder .*no folder"),
        ("no folder/run.mp4", {}, "There is no folder .*no folder"),
    ],
)
def test_a_slip_is_named_and_writes_nothing(file, keywords, message, tmp_path):
    with pytest.raises((ValueError, OSError), match=message):
        dl.film(*own([[0.0, 0.0]]), tmp_path / file, **keywords)
    assert not list(tmp_path.iterdir())

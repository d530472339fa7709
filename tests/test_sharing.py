"""What a notebook shows, what ParaView reads, and what a slip is told."""

import base64
import gc
import pickle
import re
from pathlib import Path

import pytest
import torch
from IPython.core.formatters import DisplayFormatter

import difflab as dl
from difflab.controllers import MLP, FollowPath, Trainer, Walk
from difflab.examples import CAT
from difflab.simulators import MPM, Articulated, Billiards, Electric, Fluid, MassSpring, Smoke, Sphere, Water
from difflab.vision import ParticleRenderer, VolumeRenderer, WaterRenderer


@pytest.fixture(scope="module")
def table():
    sim = Billiards(balls=2, restitution=torch.nn.Parameter(torch.tensor(0.5)), dt=0.25)
    return sim, dl.rollout(sim, sim.initial_state(2, x=[[0, 0], [3, 1]], v=[[1, 0], [0, 2]]), 4, every=2)


def shown(thing):
    return DisplayFormatter().format(thing)[0]


def test_a_notebook_shows_short_summaries(table):
    sim, path = table
    assert shown(path[-1]) == {"text/plain": "State(step 4, x=(2, 2, 2), v=(2, 2, 2), float32 on cpu, with gradients)"}
    assert shown(path)["text/plain"].startswith("Trajectory(steps 0 to 4, x=(3, 2, 2, 2)")
    assert "restitution=0.5 (learned)" in shown(sim)["text/plain"]
    assert len(repr(Fluid((40, 40, 40), solid=torch.rand(40, 40, 40)))) < 400


@pytest.mark.parametrize(("name", "tag"), [(None, "video"), ('a "b".GIF', "img")])
def test_a_film_plays_inline_and_is_still_a_path(table, tmp_path, name, tag):
    film = dl.film(*table, name and tmp_path / name)
    found = re.fullmatch(rf'<{tag} src="data:\w+/\w+;base64,([^"]+)".*', shown(film)["text/html"])
    assert base64.b64decode(found[1]) == film.read_bytes()
    assert "text/html" not in shown(film.parent)
    assert (plain := Path(str(film))) == film == pickle.loads(pickle.dumps(film))
    del film
    gc.collect()
    assert plain.exists() == bool(name)


def test_a_number_can_be_assigned_to_a_parameter():
    sim = Billiards(balls=1, dt=1.0)
    sim.gravity = [0, -2]
    assert sim(sim.initial_state()).v[0, 0].tolist() == pytest.approx([0, -2])


def test_an_optimiser_of_other_weights_is_noticed():
    sim = Electric()
    old, new = (MLP(sim.observation_size + 4, sim.action_size) for _ in range(2))
    with pytest.raises(ValueError, match="nothing would be learned"):
        Trainer(sim, new, FollowPath(4)).train(1, torch.optim.Adam(old.parameters()), progress=False)


def at_rest(sim):
    return dl.rollout(sim, sim.initial_state(), 0)


POOL = WaterRenderer(torch.ones(3, 8, 8))
SLIPS = {
    r"path\[-1\], or .* path.height.flatten": lambda: POOL(at_rest(Water(8))),
    r"path\[-1\], or .* path.x.flatten": lambda: ParticleRenderer(8)(at_rest(Billiards(balls=2))),
    "If the first axis is time": lambda: POOL(at_rest(Water(8)).height),
    r"add one with \[None\]": lambda: POOL(torch.zeros(8, 8)),
    "draws density, .* needs a WaterRenderer": lambda: VolumeRenderer(8)(at_rest(Water(8))),
    "draws height, .* Points need a ParticleRenderer": lambda: POOL(Billiards(balls=2).initial_state()),
    "Smoke does not .* an image already": lambda: ParticleRenderer.of(Smoke(8)),
    "Fluid does not .* needs a VolumeRenderer": lambda: ParticleRenderer.of(Fluid((4, 4, 4))),
    "Articulated does not .* poses": lambda: ParticleRenderer.of(Articulated(CAT.with_name("cube.xml"))),
    r"use Articulated\(file\)": lambda: MassSpring.from_scene(CAT.with_name("cube.xml")),
    "is a scene, not MJCF": lambda: Articulated(
        Path(__file__).parents[1] / "simulators/scenes/mass-spring/walker.toml"
    ),
    "The first is a State": lambda: dl.rollout(Water(8).initial_state(), Water(8), 1),
    "The first is the class Water": lambda: dl.rollout(Water, Water(8).initial_state(), 1),
    r"go on from its end, pass path\[-1\]": lambda: dl.rollout(Water(8), at_rest(Water(8)), 1),
    "Water did not make": lambda: dl.film(Water(8), at_rest(Smoke(8))),
    r"attributes: path.height": lambda: at_rest(Water(8))["height"],
    "by name: height=": lambda: Water(8).initial_state(torch.zeros(8, 8)),
    "torch.float32 or torch.float64": lambda: Water(8, dtype="float64"),
    "goes to from_scene": lambda: MassSpring("walker"),
    r"fill\(spacing\)": lambda: MPM(Sphere((0.5, 0.5), 0.1)),
    "for the simulator 'mpm'": lambda: MassSpring.from_scene("biped"),
    "then a policy": lambda: Trainer(MLP(2, 2), Water(8), Walk(4)),
    "task that is built": lambda: Trainer(Water(8), MLP(2, 2), Walk),
    "which Water lacks": lambda: Trainer(Water(8), MLP(2, 2), Walk(4)).evaluate(),
    "torch.optim.Adam": lambda: Trainer(Water(8), MLP(2, 2), Walk(4)).train(1, 0.01),
    r"state.replace\(height=": lambda: setattr(Water(8).initial_state(), "height", 0),
    "The simulator comes first": lambda: dl.film(at_rest(Water(8)), Water(8)),
}


@pytest.mark.parametrize("cure", SLIPS)
def test_a_slip_is_told_its_cure(cure):
    with pytest.raises((TypeError, ValueError, OSError, AttributeError), match=cure):
        SLIPS[cure]()


def test_every_renderer_takes_a_state():
    pool, air = (
        Water(8).initial_state(height=torch.rand(8, 8)),
        Fluid((4, 4, 4)).initial_state(density=torch.rand(4, 4, 4)),
    )
    assert torch.equal(POOL(pool), POOL(pool.height))
    assert torch.equal(VolumeRenderer(8)(air), VolumeRenderer(8)(air.density))

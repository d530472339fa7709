"""Films, exports and renderers show a run with the parameters that it had."""

import copy
import pickle

import mujoco
import numpy as np
import pytest
import torch
from torch import nn

import difflab as dl
from difflab.drawing import film
from difflab.simulators import MPM, Articulated, Billiards, Box, Electric, Fluid, RigidBodies, Sphere, Tool
from difflab.vision import ParticleRenderer
from tests.contract import assert_compiles
from tests.helpers import close
from tests.test_export import read


@dl.array_stage
def drift(now, next, p):
    next.x = now.x + 0.01 * p.speed[:, None, None]


class Beads(dl.Simulator):
    def __init__(self, size=0.1, threads=((0, 1),), **rest):
        parameters = {"size": size, "speed": 1.0, "threads": torch.tensor(threads), "ground": 0.0}
        state = {"x": [[0.3, 0.3], [0.7, 0.3], [0.5, 0.7]]}
        super().__init__(state=state, parameters=parameters, stages=[drift], **rest)

    def appearance(self):
        def hulls(state):
            return [(state.x[0] * dl.parameters_of(self, state)["size"], (1, 0, 0))]

        return {"radius": self.size / 2, "links": self.threads, "link_radius": 0.02, "hulls": hulls}


BOX = """<mujoco><worldbody>
<geom size="1" pos="0 3 0"/><body><freejoint/><geom type="box" size=".5 .5 .5"/></body>
</worldbody></mujoco>"""
CASES = {
    "size": (Beads, "size", lambda own: 2 * own),
    "threads": (Beads, "threads", lambda own: own + 1),
    "ground": (Beads, "ground", lambda own: own - 0.2),
    "balls": (lambda: Billiards(balls=2, radius=0.05, walls=(0, 0, 1, 1)), "radius", lambda own: 2 * own),
    "walls": (lambda: Billiards(balls=2, radius=0.05, walls=(0, 0, 1, 1)), "walls", lambda own: 2 * own),
    "electrodes": (Electric, "electrodes", lambda own: own * torch.tensor([1, 0.5])),
    "anchors": (lambda: RigidBodies.from_scene("strider"), "spring_anchors", lambda own: own / 2),
    "solid": (lambda: Fluid((6, 6), solid=torch.eye(6)), "solid", lambda own: own.flip(0)),
    "geoms": (
        lambda: Articulated(mujoco.MjModel.from_xml_string(BOX)),
        "geom_size",
        lambda own: own * torch.tensor([1, 1, 0.5]),
    ),
}


def pictures(sim, path, environment=0):
    return [picture.tobytes() for picture in film.frames(sim, path, environment)]


def runs(case):
    """A batch with a parameter's own value and another, and then the run of a simulator that holds the other."""
    make, name, change = CASES[case]
    sim, other = make(), make()
    setattr(other, name, change(getattr(sim, name)))
    both = torch.stack([getattr(sim, name), getattr(other, name)])
    path = dl.rollout(sim, sim.initial_state(2), 0, parameters={name: both})
    return (sim, path), (other, dl.rollout(other, other.initial_state(), 0))


@pytest.mark.parametrize("case", CASES)
def test_a_film_and_an_export_show_each_environments_parameters(case, tmp_path):
    def exported(run, name, environment=0):
        folder = dl.export(*run, tmp_path / name, environment=environment).parent
        return {file.name: file.read_bytes() for file in folder.glob("*.vt?")}

    batch, alone = runs(case)
    assert pictures(*batch, 0) != pictures(*batch, 1) == pictures(*alone)
    if case not in ("threads", "anchors"):  # an export has no links
        assert exported(batch, "first") != exported(batch, "second", 1) == exported(alone, "alone")


@pytest.mark.parametrize("case", ["size", "threads", "balls", "anchors"])
def test_a_renderer_shows_each_environments_parameters(case):
    (sim, path), (other, alone) = runs(case)
    view = {"centre": (0.5, 0.5), "width": 2.0, "link_radius": 0.02}
    first, second = ParticleRenderer.of(sim, 32, **view)(path[-1])
    bare = alone.x[-1], getattr(alone[-1], "angle", None)
    close(first, ParticleRenderer.of(sim, 32, **view)(*bare)[0], 1e-6)
    close(second, ParticleRenderer.of(other, 32, **view)(*bare)[0], 1e-6)
    assert (first - second).abs().max() > 0.01


def test_an_export_has_the_tools_at_the_size_that_they_had(tmp_path):
    sim = MPM(Box((0.3, 0.1), (0.4, 0.2)).fill(1 / 32), grid=16, tools=[Tool(Sphere((0.5, 0.5), 0.1))])
    path = dl.rollout(sim, sim.initial_state(2), 0, parameters={"tool_radius": torch.tensor([[0.1], [0.2]])})
    ((_, _, arrays),) = read(dl.export(sim, path, tmp_path / "run", environment=1), "tools-and-obstacles")
    assert np.linalg.norm(arrays["points"][:, :2] - 0.5, axis=1) == pytest.approx(0.2, abs=1e-5)


def test_a_later_edit_of_the_simulator_changes_no_picture_of_its_run():
    sim = Beads(nn.Parameter(torch.tensor(0.1)))
    camera, path = ParticleRenderer.of(sim, 16), dl.rollout(sim, sim.initial_state(), 2)
    before = pictures(sim, path), camera(path[-1])
    with torch.no_grad():
        sim.size.mul_(3)
    assert pictures(sim, path) == before[0]
    assert torch.equal(camera(path[-1]), before[1])
    assert camera(sim.initial_state()).sum() > 2 * before[1].sum()


def test_what_a_renderer_was_told_counts_before_the_run():
    (sim, path), _ = runs("size")
    told, assigned, edited = ParticleRenderer.of(sim, 16, radius=0.2), *(ParticleRenderer.of(sim, 16) for _ in "ab")
    assigned.radius = 0.2
    edited.radius.mul_(4)
    called = ParticleRenderer.of(sim, 16)(path[-1], parameters={"radius": 0.2})
    for images in (told(path[-1]), assigned(path[-1]), edited(path[-1]), called):
        close(images, told(path.x[-1]), 1e-6)


def test_a_copy_of_a_renderer_follows_the_run_too():
    (sim, path), _ = runs("balls")
    images = (camera := ParticleRenderer.of(sim, 16))(path[-1])
    for other in (copy.deepcopy(camera), pickle.loads(pickle.dumps(camera))):
        assert torch.equal(other(path[-1]), images)


def test_an_image_has_its_gradient_to_the_size_that_it_shows():
    sim = Beads(dtype=torch.float64)
    camera, sizes = ParticleRenderer.of(sim, 16), torch.tensor([0.13, 0.27], dtype=torch.float64, requires_grad=True)

    def brightness(sizes):
        return camera(dl.rollout(sim, sim.initial_state(2), 3, parameters={"size": sizes})[-1]).square().sum()

    with torch.no_grad():
        expected = [
            (brightness(sizes + step) - brightness(sizes - step)) / 2e-6 for step in 1e-6 * torch.eye(2).double()
        ]
        brightness(sizes)
    assert min(expected) > 1
    for _ in range(2):
        close(torch.autograd.grad(brightness(sizes), sizes)[0], torch.stack(expected), 1e-5)
    close(torch.func.grad(brightness)(sizes), torch.stack(expected), 1e-5)


@pytest.mark.slow
def test_a_render_of_a_run_compiles_whole():
    sim, sizes = Beads(), torch.tensor([0.13, 0.27], requires_grad=True)
    camera = ParticleRenderer.of(sim, 16)

    def brightness():
        return camera(dl.rollout(sim, sim.initial_state(2), 3, parameters={"size": sizes})[-1]).square().sum()

    assert_compiles(brightness, [sizes], "aot_eager")

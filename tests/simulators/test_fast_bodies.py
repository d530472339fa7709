"""Rigid bodies that move or turn far in one substep, against closed forms, `Billiards` and much shorter substeps."""

import math

import pytest
import torch

import difflab as dl
from difflab.simulators import Billiards, RigidBodies
from tests.helpers import close, leaf
from tests.simulators.test_closed_forms import assert_same_with_gradients

DOUBLE = {"dtype": torch.float64}
OPEN = {"ground": -1e9, **DOUBLE}  # a ground that nothing reaches, so that all these scenes share their kernels


def pins(body, centre, *points):
    """Joints that hold these points of an upright body where they are."""
    return [([body, -1], [point, [centre[0] + point[0], centre[1] + point[1]]]) for point in points]


def jointed(joints):
    return {"joints": [joint[0] for joint in joints], "joint_anchors": [joint[1] for joint in joints]}


@pytest.mark.parametrize("shape", ["box", "disc"])
@pytest.mark.parametrize("speed", [100, 1e5])
def test_a_slanting_shot_at_a_thin_wall(shape, speed):
    """It meets the wall's middle, so neither turns."""
    leaves = v, mass, restitution, width = list(map(leaf, ([speed, -0.9 * speed], [1, 30], 0.6, 0.001)))
    height = 0.9 * (0.33 - 0.01 - 0.0005)
    scene = RigidBodies([[0, height], [0.33, 0]], shape=[shape, "box"], radius=0.01, dt=0.5 / speed, **OPEN)
    size = torch.stack([0.02 + 0 * width, 0.02 + 0 * width, width, 0.2 + 0 * width]).view(1, 2, 2)
    parameters = {"size": size, "mass": mass[None], "restitution": restitution}
    x = torch.stack([0 * width, -v[1] / v[0] * (0.32 - width / 2), 0.33 + 0 * width, 0 * width]).view(2, 2)
    start = scene.initial_state(x=x, v=torch.stack([v, 0 * v]))
    end = dl.rollout(scene, start, 2, parameters=parameters).x[-1, 0, :, 0]
    left, impulse = 1 / speed - (0.32 - width / 2) / v[0], (1 + restitution) * v[0] / (1 / mass).sum()
    expected = [v[0] / speed - left * impulse / mass[0], 0.33 + left * impulse / mass[1]]
    assert_same_with_gradients(end, torch.stack(expected), leaves, 1e-6)


@pytest.mark.parametrize(("gap", "speed"), [(0, 1), (1e-5, 1), (0.05, 1000)])
def test_a_row_of_discs_passes_a_blow_on_within_a_substep(gap, speed):
    places = [[-0.4003, 0], *([k * (0.2 + gap), 0] for k in range(5))]
    row = RigidBodies(places, shape="disc", radius=0.1, restitution=1, **OPEN)
    path = dl.rollout(row, row.initial_state(v=[[speed, 0]] + [[0, 0]] * 5), 120)
    close(path.v[-1, 0, :, 0], [0, 0, 0, 0, 0, speed], 1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_fast_discs_do_what_billiard_balls_do(seed):
    torch.manual_seed(seed)
    balls = {"radius": 0.03 + 0.03 * torch.rand(9, **DOUBLE), "mass": 1 + torch.rand(9, **DOUBLE), "restitution": 0.9}
    x = 0.15 * torch.cartesian_prod(torch.arange(3), torch.arange(3)).double()
    v = (1000 * (x.mean(0) - x) + 50 * torch.randn(9, 2)).requires_grad_()
    ends = []
    for sim in (RigidBodies(x, shape="disc", **balls, **OPEN), Billiards(dt=0.002, **balls, **DOUBLE)):
        end = dl.rollout(sim, sim.initial_state(x=x, v=v), 3).x[-1, 0]
        ends.append((end, *torch.autograd.grad(end.sin().sum(), v)))
    assert (ends[0][0] - x - 0.006 * v).norm(dim=1).median() > 0.1
    for pair in zip(*ends, strict=True):
        close(*pair, 1e-6)


@pytest.mark.parametrize("spin", [300, 30_000])
def test_a_spinning_stick_strikes_a_disc(spin):
    """The stick starts upright, and has turned level when its side meets the disc, 0.2 from its middle."""
    leaves = rate, mass, restitution = list(map(leaf, (spin, [2, 0.5], 0.8)))
    bodies = {"shape": ["box", "disc"], "size": (0.5, 0.01), "radius": 0.01, "angle": [-math.pi / 2, 0]}
    scene = RigidBodies([[0, 0], [0.2, 0.015]], dt=3 / spin, **bodies, **OPEN)
    start = scene.initial_state(spin=torch.stack([rate, 0 * rate]))
    end = dl.rollout(scene, start, 1, parameters={"mass": mass[None], "restitution": restitution})[-1]
    impulse = (1 + restitution) * 0.2 * rate / ((1 / mass).sum() + 0.04 / (mass[0] * 0.2501 / 12))
    left = scene.dt - math.pi / 2 / rate
    assert_same_with_gradients(end.x[0, 1], torch.stack([0.2 + 0 * left, 0.015 + left * impulse / mass[1]]), leaves)


def cage(shapes, **keywords):
    """Four thin walls, each fixed by two pins, around three bodies."""
    walls, sizes = [[-0.5, 0], [0.5, 0], [0, -0.5], [0, 0.5]], [(0.004, 0.99)] * 2 + [(0.99, 0.004)] * 2
    joints = [pin for k, wall in enumerate(walls) for pin in pins(3 + k, wall, [0.001, 0], [-0.001, 0])]
    places, sizes = [[-0.25, -0.2], [0.25, -0.2], [0, 0.2], *walls], [(0.3, 0.02), (0.1, 0.06), (0.03, 0.03), *sizes]
    return RigidBodies(places, shape=[*shapes, *["box"] * 4], size=sizes, ground=-1e9, **jointed(joints), **keywords)


def shaken(sim, batch, speed):
    is_free = torch.arange(7) < 3
    v, spin = torch.randn(batch, 7, 2) * is_free[:, None], 10 * torch.randn(batch, 7) * is_free
    return sim.initial_state(v=speed * v, spin=speed * spin)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("speed", [20, 1000])
@pytest.mark.parametrize(("restitution", "friction"), [(1, 0), (1, 0.5), (0.5, 0.2), (0, 0), (0, 2)])
def test_nothing_leaves_a_cage(restitution, friction, speed, dtype, device):
    torch.manual_seed(0)
    sim = cage(["box", "box", "disc"], restitution=restitution, friction=friction, dtype=dtype, device=device)
    path = dl.rollout(sim, shaken(sim, 3, speed), 40)
    assert path.x[:, :, :3].abs().max() < 0.49
    inertia = torch.tensor([0.0904 / 12, 0.0136 / 12, 0.05**2 / 2]).to(path.x)
    energy = (path.v[:, :, :3].square().sum(-1) + inertia * path.spin[:, :, :3].square()).sum(-1)
    assert (energy / energy[0]).max() < 1.001
    if (restitution, friction) == (1, 0):
        assert (energy / energy[0]).min() > 0.999


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_many_impacts_in_a_substep_equal_short_substeps_and_finite_differences(seed):
    ends = []
    for substeps in (200, 1):
        torch.manual_seed(seed)
        sim = cage(["box", "box", "disc"], restitution=0.8, friction=0.2, substeps=substeps, **DOUBLE)
        start = shaken(sim, 1, 400)
        ends.append(dl.rollout(sim, start, 2)[-1])
    assert (ends[0].v - start.v)[0, :3].norm(dim=1).median() > 10
    close(ends[1].x, ends[0].x, 1e-5)

    def end(v, spin, mass):
        moved = start.replace(v=torch.cat([v, start.v[:, 3:]], 1), spin=torch.cat([spin, start.spin[:, 3:]], 1))
        return dl.rollout(sim, moved, 2, parameters={"mass": mass}).x[-1, 0, :3]

    leaves = [
        tensor.clone().requires_grad_() for tensor in (start.v[:, :3], start.spin[:, :3], torch.ones(1, 7).double())
    ]
    assert torch.autograd.gradcheck(end, leaves, fast_mode=True, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("miss", [1e-3, -1e-3])
def test_a_box_that_passes_a_corner_is_hit_only_if_it_touches(miss):
    scene = RigidBodies([[-1, -0.8 + miss], [0, 0]], restitution=1, **OPEN)
    end = dl.rollout(scene, scene.initial_state(v=[[700, 700], [0, 0]]), 2)[-1]
    assert bool(end.v[0, 1].any()) == (miss < 0)


def test_a_heavy_shot_crushes_a_light_box_against_the_ground_and_stops():
    scene = RigidBodies([[0, 0.05], [0, 0.7]], mass=[1, 1000], ground=0, friction=0.5, **DOUBLE)
    end = dl.rollout(scene, scene.initial_state(v=[[0, 0], [0, -500]]), 3)[-1]
    close(end.x[0], [[0, 0.05], [0, 0.15]], 1e-3)
    assert end.v.abs().max() < 0.01


def test_a_shot_at_a_wheel_keeps_angular_momentum_about_its_axle():
    wheel = jointed(pins(1, [0, 0], [0, 0]))
    bodies = {"shape": ["disc", "box"], "radius": 0.005, "size": (0.004, 0.6), "mass": [0.001, 1]}
    scene = RigidBodies([[-0.7, 0.2], [0, 0]], restitution=0.5, **bodies, **wheel, **OPEN)
    end = dl.rollout(scene, scene.initial_state(v=[[500, 0], [0, 0]]), 1)[-1]
    inertia = (0.004**2 + 0.36) / 12
    impulse = 1.5 * 500 / (1000 + 0.04 / inertia)
    close(torch.stack([end.v[0, 0, 0], end.spin[0, 1]]), [500 - 1000 * impulse, -0.2 * impulse / inertia], 1e-6)


def test_a_spinning_stick_stays_above_the_ground():
    stick = RigidBodies([[0, 0.3]], size=(0.5, 0.02), ground=0, gravity=(0, -9.8), friction=0.3, **DOUBLE)
    path = dl.rollout(stick, stick.initial_state(v=[[0, -20]], spin=[3000]), 20)
    assert (path.x[..., 1] - 0.25 * path.angle.sin().abs() - 0.01 * path.angle.cos().abs()).min() > -1e-4
    assert path.v[-1, 0, 0, 1] > 0


@pytest.mark.slow
def test_impacts_without_number_raise():
    sim = cage(["disc"] * 3, restitution=1, **DOUBLE)
    with pytest.raises(dl.SimulationError, match=r"impacts in one substep.*Use more substeps"):
        sim(sim.initial_state(v=[[1e9, 0]] + [[0, 0]] * 6))


@pytest.mark.parametrize("shape", ["box", "disc"])
@pytest.mark.parametrize("gap", [0.0, 0.1])
def test_a_square_hit_at_the_boundary_of_a_step_matches_finite_differences(shape, gap):
    pair = RigidBodies([[-0.1 - gap, 0], [0, 0]], shape=shape, mass=[1, 2], restitution=0.7, **OPEN)
    assert "state.x" in dl.gradcheck(pair, pair.initial_state(v=[[1, 0], [0, 0]]), 100, every=100)


def test_a_door_that_a_shot_throws_open_hits_what_is_behind_it():
    bodies = {"shape": ["disc", "box", "box"], "radius": 0.01, "size": (0.01, 0.6), "restitution": 0.5, **OPEN}
    hinge, ends = jointed(pins(1, [0, 0], [0, 0.3])), []
    for substeps in (512, 1):
        scene = RigidBodies([[-0.1, -0.1], [0, 0], [0.04, 0]], substeps=substeps, damping=0.1, **bodies, **hinge)
        start = scene.initial_state(v=[[[100, 0], [0, 0], [0, 0]], [[1, 0], [0, 0], [0, 0]]])
        ends.append(dl.rollout(scene, start, 2)[-1])
    assert ends[0].v[0, 2, 0] > 10
    close(ends[1].x, ends[0].x, 0.02)
    assert "state.v" in dl.gradcheck(scene, start, 2, every=2, tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_a_heavy_blow_drives_no_thin_plank_through_another(seed):
    torch.manual_seed(seed)
    places, sizes = [[0, 0.003], [0, 0.009], [0, 0.015], [0.03, 0.06]], [(0.4, 0.006)] * 3 + [(0.03, 0.01)]
    keywords = {"mass": [0.4, 0.1, 0.1, 200], "angle": [0, 0, 0, seed], "friction": 0.3, "gravity": (0, -9.8)}
    scene = RigidBodies(places, size=sizes, ground=0, **keywords, **DOUBLE)
    path = dl.rollout(scene, scene.initial_state(v=[[0, 0]] * 3 + [[0, -5 - 10 * float(torch.rand(()))]]), 10)
    assert path.x[:, 0, :, 1].diff().min() > 0.003


def test_a_stick_that_whirls_on_a_pin_keeps_its_length_and_its_speed():
    stick = RigidBodies([[0.2, 0]], size=(0.4, 0.02), **jointed(pins(0, [0.2, 0], [-0.2, 0])), **OPEN)
    path = dl.rollout(stick, stick.initial_state(v=[[0, 200]], spin=[1000]), 5)
    close(path.x[:, 0, 0].norm(dim=1), [0.2] * 6, 1e-3)
    close(path.spin[:, 0, 0], [1000] * 6, 0.01)

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import difflab as dl
from difflab.controllers import MLP
from difflab.simulators import Billiards, RigidBodies
from difflab.vision import ParticleRenderer
from tests.contract import SimulatorContract, assert_curvature_is_right
from tests.helpers import close, leaf
from tests.simulators import rigid_reference

DOUBLE = {"dtype": torch.float64}
STANDING = {"gravity": (0, -9.8), "ground": 0.0, "friction": 0.6, **DOUBLE}


class TestJointedBodies(SimulatorContract):
    compiles_slowly = True
    steps = 100
    single_tolerance = 2e-2
    reference_tolerance = 1e-7

    def make(self, **placement):
        return RigidBodies(
            [[0, 0.07], [0.2, 0.1], [0.4, 0.08]],
            shape=["box", "box", "disc"],
            size=(0.18, 0.06),
            angle=[0.2, 0.1, 0],
            mass=[1, 0.7, 1.2],
            layer=[0, 1, 2],
            joints=[[0, 1]],
            joint_anchors=[[[0.1, 0], [-0.103, 0]]],
            springs=[[0, 1], [1, 2]],
            spring_anchors=[[[0, 0.05], [0, 0.05]], [[0.05, 0], [0, 0.02]]],
            dashpot=1,
            damping=0.3,
            gravity=(0.2, -9.8),
            ground=0.0,
            friction=0.4,
            restitution=0.45,
            dt=0.003,
            rounds=3,
            **placement,
        )

    def start(self, sim, batch):
        return {"v": 0.2 * torch.randn(batch, 3, 2), "spin": torch.randn(batch, 3)}

    def reference(self, sim, state, action, p):
        return rigid_reference.step(sim, state, action, p)


def test_a_stack_of_three_boxes_rests(device):
    stack = RigidBodies([[0, 0.05], [0.01, 0.15], [-0.01, 0.25]], device=device, **STANDING)
    end = dl.rollout(stack, stack.initial_state(), 5000, every=5000)[-1]
    assert (end.x - stack.default_x).abs().max() < 1e-4
    assert max(end.v.abs().max(), end.spin.abs().max()) < 1e-9


def under_load(mass, drop=0.0, turns=0, **keywords):
    """A heavy box, off the centre of a light one."""
    places, angles = [[0, 0.05], [0.01, 0.15 + drop]], [turns * math.pi / 2, turns * math.pi]
    return RigidBodies(places, mass=[1, mass], angle=angles, **STANDING | {"friction": 0.0} | keywords)


@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.float32, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("mass", "drop", "turns"), [(1e3, 0, 0), (1e5, 0, 1), (1e5, 0.05, 0), (1e8, 0, 0)])
def test_a_frictionless_box_rests_under_a_great_load(mass, drop, turns, dtype, device):
    stack = under_load(mass, drop, turns, dtype=dtype, device=device)
    end = dl.rollout(stack, stack.initial_state(), 2500, every=2500)[-1]
    close(end.x, [[[0, 0.05], [0.01, 0.15]]], 1e-6)


@pytest.mark.parametrize(("friction", "by_speed"), [(0.0, 0.5), (0.5, 0)])
def test_a_box_under_a_great_load_has_its_gradients(friction, by_speed):
    """It glides for 0.5 s, or it is gripped. A tilt has the slope of tilts that are more than rounding."""
    stack, v, angle = under_load(1e5, friction=friction), leaf([[0, 0], [0, 0]]), leaf([0, 0])

    def end(angle):
        return dl.rollout(stack, stack.initial_state(v=v, angle=angle), 250).x[-1, 0, 0, 0]

    end(angle).backward()
    assert (v.grad.flatten() - torch.tensor([by_speed, 0, 0, 0])).abs().max() < 5e-4
    if friction:  # it rolls back flat by half its height for each radian
        close(angle.grad, [0.05, 0], 1e-3)
    else:  # the light box's own tilt is on a kink, with all its corners loaded
        tilt = torch.tensor([0, 1e-5])
        close(angle.grad[1], (end(tilt) - end(-tilt)) / 2e-5, 1e-3)


@pytest.mark.parametrize("gap", [0, 1e-9, -1e-9])
def test_a_resting_box_has_the_gradient_of_staying_put(gap):
    box, x = RigidBodies([[0, 0]], **STANDING), leaf([[0, 0.05 + gap]])
    dl.rollout(box, box.initial_state(x=x), 500).x[-1].sum().backward()
    close(x.grad, [[1, 0]], 1e-3)


@pytest.mark.parametrize("shape", ["box", "disc"])
def test_one_step_from_an_exact_rest_forgets_the_height(shape):
    body, x = RigidBodies([[0, 0]], shape=shape, restitution=0.4, **STANDING), leaf([[0, 0.05]])
    body(body.initial_state(x=x)).x[0, 0, 1].backward()
    assert x.grad.abs().max() < 1e-6


@pytest.mark.slow
def test_a_resting_stack_has_its_curvature():
    stack = RigidBodies([[0, 0.05], [0.02, 0.15], [-0.01, 0.25]], restitution=0.4, **STANDING)
    start = dl.rollout(stack, stack.initial_state(), 100)[-1]

    def end(given):
        last = dl.rollout(stack, start.replace(**given), 20)[-1]
        return torch.cat([last.x.flatten(), last.angle.flatten()])

    assert_curvature_is_right(end, {"x": start.x, "v": start.v, "angle": start.angle, "spin": start.spin}, 1e-3)


@pytest.mark.slow
def test_coincident_discs_part_with_finite_gradients():
    discs, x = RigidBodies([[0, 1], [0, 1]], shape="disc", ground=0, **DOUBLE), leaf([[0, 1], [0, 1]])
    end = dl.rollout(discs, discs.initial_state(x=x), 100).x[-1, 0]
    end.sum().backward()
    close((end[0] - end[1]).norm(), 0.1, 1e-3)
    close(x.grad, torch.ones(2, 2))


@pytest.mark.parametrize(("friction", "acceleration"), [(0.6, 0), (0.3, math.sin(0.5) - 0.3 * math.cos(0.5))])
def test_a_box_on_a_slope_sticks_or_slides(friction, acceleration):
    slope = {"gravity": (math.sin(0.5), -math.cos(0.5)), "friction": friction}
    box = RigidBodies([[0, 0.025]], size=(0.2, 0.05), **STANDING | slope)
    assert dl.rollout(box, box.initial_state(), 500).x[-1, 0, 0, 0] == pytest.approx(acceleration / 2, abs=1e-4)


def test_a_pendulum_keeps_its_period_and_its_swing():
    angle, length, inertia = 0.05, 0.2, (0.02**2 + 0.4**2) / 12
    centre = [length * math.sin(angle), 1 - length * math.cos(angle)]
    pin = {"joints": [[0, -1]], "joint_anchors": [[[0, length], [0, 1]]]}
    rod = RigidBodies([centre], size=(0.02, 0.4), angle=angle, **pin, **STANDING)
    path = dl.rollout(rod, rod.initial_state(), 2000)
    rate = math.sqrt(9.8 * length / (inertia + length**2)) * (1 - angle**2 / 16)
    close(path.angle[:, 0, 0], angle * torch.cos(rate * rod.dt * path.steps.double()), 5e-3)


@pytest.mark.parametrize("share", [0.97, 1.03])
def test_a_spring_on_a_hinged_body_is_refused_from_where_it_is_unstable(share):
    """It pulls across the tip of a stick of length 1, which has an inertia of about 1 / 3 around its other end."""
    limit = 4 * (1 / 3 + 0.02**2 / 12) / 0.002**2
    links = {"joints": [[0, -1]], "joint_anchors": [[[-0.5, 0], [0, 0]]], "springs": [[0, -1]]}
    links |= {"spring_anchors": [[[0.5, 0], [1, 1]]], "stiffness": share * limit}
    if share > 1:
        with pytest.raises(ValueError, match=r"unstable.*substeps=2"):
            RigidBodies([[0.5, 0]], size=(1, 0.02), **links, **DOUBLE)
    else:
        stick = RigidBodies([[0.5, 0]], size=(1, 0.02), ground=-9, **links, **DOUBLE)
        start = stick.initial_state(v=[[0, 0.005]], spin=[0.01])
        assert dl.rollout(stick, start, 500, actions=torch.zeros(500, 1, 1)).spin.abs().max() < 0.1


@pytest.mark.parametrize("kind", [RigidBodies, Billiards])
def test_a_pictures_gradient_reaches_a_radius(kind):
    if kind is RigidBodies:
        sim = RigidBodies([[0.5, 0.5]], shape="disc", ground=-9, **DOUBLE)
    else:
        sim = Billiards(balls=1, walls=(0, 0, 1, 1), **DOUBLE)
    renderer = ParticleRenderer.of(sim, 32)

    def picture(radius):
        return renderer(dl.rollout(sim, sim.initial_state(), 1, parameters={"radius": radius})[-1]).sum()

    radius = leaf([0.06])
    slope = (picture(radius + 1e-6) - picture(radius - 1e-6)) / 2e-6
    assert abs(slope) > 1
    close(torch.autograd.grad(picture(radius), radius)[0][0], slope, 1e-5)


def crash(seed):
    """Boxes and discs thrown together, far above the ground."""
    torch.manual_seed(seed)
    x = torch.tensor([[0.15, 0], [0, 0.15], [-0.15, 0], [0, -0.15]], **DOUBLE) + 0.01 * torch.randn(4, 2)
    bodies = {"shape": ["box", "box", "disc", "disc"], "mass": 1 + torch.rand(4), "angle": torch.randn(4)}
    sim = RigidBodies(x, **bodies, friction=0.3, restitution=0.6, ground=-9, **DOUBLE)
    return sim, sim.initial_state(v=-5 * x + 0.1, spin=2 * torch.randn(4))


@given(seed=st.integers(0, 1000))
def test_collisions_conserve_momentum_and_add_no_energy(seed):
    sim, start = crash(seed)
    path = dl.rollout(sim, start, 200)
    momenta, inertia = sim.mass[:, None] * path.v[:, 0], sim.mass * torch.tensor([0.02 / 12] * 2 + [0.05**2 / 2] * 2)
    close(momenta.sum(1), momenta[0].sum(0).expand(201, 2), 1e-12)
    x, spin = path.x[:, 0], path.spin[:, 0]
    angular = (x[..., 0] * momenta[..., 1] - x[..., 1] * momenta[..., 0] + inertia * spin).sum(1)
    # Exact in a lone impact. Two on one body in one step are solved together, which is right to first order.
    jumps = angular.diff().abs()[path.v[:, 0].diff(dim=0).any((1, 2))]
    assert jumps.median() < 1e-8
    assert jumps.max() < sim.dt * (momenta * path.v[:, 0])[0].sum()
    energy = (momenta * path.v[:, 0]).sum((1, 2)) + (inertia * spin**2).sum(1)
    assert energy[-1] < 0.9 * energy[0]
    assert energy.diff().max() < 1e-3 * energy[0]


@pytest.mark.parametrize("seed", range(4))
def test_collisions_between_bodies_match_finite_differences(seed):
    assert "parameters.size" in dl.gradcheck(*crash(seed), 200, every=200)


@pytest.mark.slow
def test_a_robots_closed_loop_matches_finite_differences(device):
    robot = RigidBodies.from_scene("inchworm", device=device)
    policy = MLP(robot.observation_size, robot.action_size).to(device)
    start = robot.initial_state(x=robot.default_x + 0.01, v=[[0.1, 0]] * 5)
    assert "policy.layers.0.weight" in dl.gradcheck(robot, start, 512, policy=policy, every=512, tolerance=1e-4)


def test_too_many_contacts_raise():
    box = RigidBodies([[0, 0.05]], max_contacts=1, **STANDING)
    with pytest.raises(dl.SimulationError, match=r"more than 1 points of contact\. Raise max_contacts"):
        box(box.initial_state())


@pytest.mark.slow
def test_a_large_pile_takes_nothing_from_the_solver_of_another():
    def sinking(others):
        sim = RigidBodies(
            [[-5, 0.05], [-5, 0.15], *others],
            mass=[1, 1000] + [1] * len(others),
            ground=0,
            gravity=(0, -9.8),
            friction=0.6,
        )
        return float(0.15 - dl.rollout(sim, sim.initial_state(), 30).x[:, 0, 1, 1].min())

    wall = [[0.101 * i + 0.05 * (j % 2), 0.05 + 0.1 * j] for j in range(14) for i in range(14)]
    assert max(sinking([]), sinking(wall)) < 1e-5


@pytest.mark.parametrize("lift", [0.0, 1e-5])
def test_a_disc_rolls_off_a_frictionless_plank_at_any_tilt(lift):
    """One of its two posts, 0.8 apart, is made longer. So for 1 s it falls along a slope of about that over 0.8."""
    size, x = [[0.1, 0.1], [0.1, 0.1], [1, 0.05], [0.1, 0.1]], [[-0.4, 0.05], [0.4, 0.05], [0, 0.125], [0, 0.2]]
    sim = RigidBodies(x, shape=["box"] * 3 + ["disc"], size=size, gravity=(0, -9.8), ground=0.0, dtype=torch.float64)
    more, up = leaf(lift), torch.tensor([[0, 0.5], [0, 0], [0, 1], [0, 1]])
    parameters = {"size": sim.size + more * torch.tensor([[0, 1], [0, 0], [0, 0], [0, 0]])}
    end = dl.rollout(sim, sim.initial_state(x=sim.default_x + more * up), 500, parameters=parameters).x[-1, 0, 3, 0]
    close(torch.autograd.grad(end, more)[0], 9.8 / 2 / 0.8, 0.03)
    assert abs(end - lift * 9.8 / 2 / 0.8) <= 0.2 * lift + 1e-12

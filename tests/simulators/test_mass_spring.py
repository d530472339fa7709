import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import difflab as dl
from difflab.controllers import MLP
from difflab.simulators import MassSpring
from tests.contract import SimulatorContract
from tests.helpers import close, leaf

TETRAHEDRON = [[0, 0.05, 0], [0.2, 0.06, 0.01], [0.1, 0.2, 0.03], [0.12, 0.09, 0.2]]
EDGES = [[0, 1], [0, 2], [0, 3], [1, 2], [1, 3], [2, 3]]


def toward_rest(velocity, loss):
    speed = velocity.norm()
    return velocity * (1 - loss / speed) if speed > loss else 0 * velocity


def with_height(level, height):
    return torch.cat([level[:1], height.reshape(1), level[1:]])


def flight(x, v, own, p, dt):
    """One point after its kick, case by case."""
    g, level = p.gravity[1], [0, 2][: len(x) - 1]
    gap, fall = x[1] - p.ground, v[1] + dt * g
    rests = own[1] >= 0 and fall <= 0 and gap <= -1e-3 * dt * fall
    t = torch.zeros_like(gap) if rests else (v[1] + (v[1] ** 2 - 2 * g * gap.clamp(min=0)).sqrt()) / -g
    if t > dt:
        return x + v * dt + p.gravity * dt**2 / 2, v + p.gravity * dt
    x, v, left = x + v * t + p.gravity * t**2 / 2, v + p.gravity * t, dt - t
    if not rests and -p.restitution * v[1] > -g * dt:
        v = with_height(toward_rest(v[level], -p.friction * (1 + p.restitution) * v[1]), -p.restitution * v[1])
        return x + v * left + p.gravity * left**2 / 2, v + p.gravity * left
    landing, weight, along = -p.friction * v[1], -p.friction * g * left, v[level] + left * p.gravity[level]
    if along.norm() >= landing + weight:
        after = toward_rest(along, landing + weight)
        gone = left * (v[level] - landing * along / along.norm() + after) / 2
    else:
        skid = toward_rest(own[level] if rests else v[level], landing.clamp(min=0))
        gone, after = left * skid.norm() / (skid.norm() + landing + weight - along.norm()) / 2 * skid, 0 * along
    return with_height(x[level] + gone, p.ground), with_height(after, 0 * g)


class SpringContract(SimulatorContract):
    single_tolerance = 2e-2
    reference_tolerance = 1e-8

    def start(self, sim, batch):
        x = sim.default_x.cpu()
        return {"x": x + 0.005 * torch.randn(batch, *x.shape), "v": 0.4 * torch.randn(batch, *x.shape)}

    def reference(self, sim, state, action, p):
        x, v, (a, b), dt = state.x, state.v, sim.springs.long().T, sim.dt / sim.substeps
        for _ in range(sim.substeps):
            length = (x[a] - x[b]).norm(dim=1)
            along = (x[a] - x[b]) / length[:, None]
            stretch = length - p.rest_length * (1 + p.actuation * action)
            pull = (p.stiffness * stretch + p.dashpot * ((v[a] - v[b]) * along).sum(1))[:, None] * along
            own = torch.exp(-p.damping * dt) * v
            v = own + dt * torch.zeros_like(x).index_add(0, a, -pull).index_add(0, b, pull) / p.mass.reshape(-1, 1)
            if sim.ground is None:
                x, v = x + v * dt + p.gravity * dt**2 / 2, v + p.gravity * dt
            else:
                points = [flight(*point, p, dt) for point in zip(x, v, own, strict=True)]
                x, v = map(torch.stack, zip(*points, strict=True))
        return {"x": x, "v": v}


class TestOnTheGround(SpringContract):
    def make(self, **placement):
        surface = {"ground": 0.0, "friction": 0.4, "restitution": 0.5, "gravity": (0.3, -6)}
        points, masses = [point[:2] for point in TETRAHEDRON[:3]], [1, 1.5, 0.8]
        springs = {"stiffness": [900, 700, 1100], "dashpot": 3, "damping": 0.5}
        return MassSpring(points, [[0, 1], [1, 2], [2, 0]], mass=masses, **springs, **surface, **placement)


class TestInThreeDimensions(SpringContract):
    compiles_slowly = True

    def make(self, **placement):
        surface = {"ground": 0.01, "friction": 0.7, "restitution": 0.3, "gravity": (0, -6, 0)}
        return MassSpring(TETRAHEDRON, EDGES, dashpot=4, damping=1, dt=0.005, substeps=2, **surface, **placement)

    steps = 100


@pytest.mark.slow
class TestInFreeSpace(SpringContract):
    def make(self, **placement):
        return MassSpring(TETRAHEDRON, EDGES, dashpot=1, damping=0.2, gravity=(1, -2, 3), **placement)


def test_the_walker_is_the_size_that_benchmarks_assume():
    walker = MassSpring.from_scene("walker")
    assert (walker.default_x.shape, walker.action_size, walker.observation_size) == ((20, 2), 46, 92)


def test_a_whole_walk_has_the_gradient_of_finite_differences(device):
    walker = MassSpring.from_scene("walker", device=device)
    policy = MLP(walker.observation_size, walker.action_size).to(device)
    start = walker.initial_state(x=walker.default_x + 0.01, v=0.05 * torch.randn(20, 2))
    errors = dl.gradcheck(walker, start, 682, policy=policy, every=682, tolerance=1e-4)
    assert "policy.layers.0.weight" in errors


@given(seed=st.integers(0, 1000), count=st.integers(2, 8))
def test_free_springs_conserve_momentum_and_angular_momentum(seed, count):
    torch.manual_seed(seed)
    x, v, mass = torch.rand(count, 3).double(), torch.randn(count, 3).double(), 1 + torch.rand(count).double()
    body = MassSpring(x, torch.combinations(torch.arange(count)), mass=mass, dashpot=2)
    path = dl.rollout(body, body.initial_state(v=v), 500, actions=torch.randn(500, 1, body.action_size))
    momenta = mass[:, None] * path.v[:, 0]
    for total in (momenta.sum(1), torch.linalg.cross(path.x[:, 0], momenta).sum(1)):
        close(total, total[0].expand_as(total), 1e-11)


def test_a_springs_energy_does_not_drift():
    spring = MassSpring([[0, 0], [0.12, 0]], [[0, 1]], rest_length=0.1, dtype=torch.float64)
    path = dl.rollout(spring, spring.initial_state(v=[[0, 0.2], [0, -0.2]]), 100_000)
    stretch = path.x[:, 0].diff(dim=1).norm(dim=(1, 2)) - 0.1
    energy = path.v[:, 0].square().sum((1, 2)) / 2 + 1000 * stretch**2 / 2
    close(energy[-20_000:].mean(), energy[:20_000].mean(), 1e-3)


def test_a_spring_vibrates_at_its_frequency_to_second_order():
    def error(dt):
        spring = MassSpring([[0, 0], [0.12, 0]], [[0, 1]], rest_length=0.1, dt=dt, dtype=torch.float64)
        stretch = dl.rollout(spring, spring.initial_state(), 50).x[:, 0, :, 0].diff().flatten() - 0.1
        cosine = (stretch[1:-1] * (stretch[2:] + stretch[:-2])).sum() / (2 * stretch[1:-1].square().sum())
        return abs(math.acos(cosine) / dt / math.sqrt(2000) - 1)

    assert error(0.004) < 2e-3
    assert error(0.004) / error(0.002) == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize("gap", [0, 1e-9, -1e-9])
def test_coincident_ends_resting_on_sticky_ground_have_finite_gradients(gap):
    body = MassSpring([[0, gap], [0, gap]], [[0, 1]], gravity=(0, -9.8), ground=0, friction=math.inf).double()
    x = leaf(body.default_x)
    end = dl.rollout(body, body.initial_state(x=x), 480).x[-1]
    end.sum().backward()
    assert end.abs().max() < 1e-8
    close(x.grad[:, 0].sum(), 2)  # moving both along the ground moves both ends
    assert x.grad.abs().max() < 10


def test_the_stability_check_is_sharp_and_its_cure_works():
    def pair(stiffness, **keywords):
        return MassSpring([[0, 0], [1, 0]], [[0, 1]], stiffness=stiffness, dt=0.01, **keywords)

    limit = 2 / 0.01**2
    with pytest.raises(ValueError, match=r"unstable.* 1\.02 times the limit\. Use substeps=2"):
        pair(1.02 * limit)
    for stable in (pair(0.98 * limit), pair(1.02 * limit, substeps=2)):
        assert dl.rollout(stable, stable.initial_state(v=[[0.1, 0], [-0.1, 0]]), 2000).v.abs().max() < 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"springs": [[0, 2]]}, r"springs\[0\] is \[0, 2\].* from 0 to 1"),
        ({"springs": [[1, 1]]}, "two different indices"),
        ({"mass": 0}, "mass must be greater than 0"),
        ({"stiffness": [1, 2]}, r"stiffness must be one number, or have shape \(1,\)"),
        ({"gravity": (0, -1, 0)}, r"gravity must have shape \(2,\)"),
        ({"restitution": 1.5}, "between 0 and 1"),
        ({"mass": 2 * nn.Parameter(torch.ones(2))}, "parameters="),
    ],
)
def test_bad_arguments_name_the_cure(keywords, message):
    with pytest.raises(ValueError, match=message):
        MassSpring(**{"points": [[0, 0], [1, 0]], "springs": [[0, 1]]} | keywords)


def test_a_rollout_may_give_each_spring_its_own_value_or_all_the_same():
    def end(sim, **parameters):
        return dl.rollout(sim, sim.initial_state(2, v=torch.eye(4, 3)), 50, parameters=parameters).x[-1]

    each = 500 + 100 * torch.arange(6.0)
    alike, unlike = (MassSpring(TETRAHEDRON, EDGES, stiffness=stiffness) for stiffness in (700, each))
    close(end(alike, stiffness=each[None]), end(unlike))
    close(end(unlike, stiffness=[700, 700]), end(alike))
    with pytest.raises(ValueError, match=r"leading axis of 1 or the batch \(2\)"):
        end(alike, stiffness=each)


def test_each_environment_is_stable_or_not_by_its_own_values():
    pair = MassSpring([[0.0, 1.0], [1.0, 1.0]], [[0, 1]], dashpot=0.0, damping=0.0, stiffness=1.0, dt=0.1)
    pair.parameter_values({"mass": [[1.0, 1.0], [10.0, 10.0]], "stiffness": torch.tensor([[150.0], [1500.0]])}, 2)
    with pytest.raises(ValueError, match=r"1\.25 times the limit"):
        pair.parameter_values({"mass": [[1.0, 1.0], [10.0, 10.0]], "stiffness": torch.tensor([[150.0], [2500.0]])}, 2)

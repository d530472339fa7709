"""Features that are each right alone, used together."""

import pytest
import taichi as ti
import torch

import difflab as dl
from tests.helpers import assert_matches, close, leaf

DOUBLE = {"dtype": torch.float64}
EXECUTORS = pytest.mark.parametrize("executor", ["fused", "stepped"])


@dl.stage
def swing(now, next, p, i):
    v = now.v[i] + p.dt * (p.action[0] - ti.sin(now.x[i]))
    next.x[i], next.v[i] = now.x[i] + p.dt * v, v


@dl.stage
def sense(now, next, p, i):
    now.observation[i], now.observation[now.observation.shape[0] // 2 + i] = now.x[i], now.v[i]


def pendulums(sensor=sense, kind=dl.Simulator, **keywords):
    observation = sensor and dl.Step([sensor.over(2)], scratch={"observation": 4})
    step = dl.Step([swing.over(2)], action_size=1, observation=observation)
    return kind(state={"x": [0.3, 0.7], "v": [0.5, -0.4]}, stages=[step], dt=0.1, **DOUBLE, **keywords)


def swung_by_torch(policy, x, steps):
    v = x.new_tensor([0.5, -0.4]).expand_as(x)
    for _ in range(steps):
        v = v + 0.1 * (policy(torch.cat([x, v], 1)) - x.sin())
        x = x + 0.1 * v
    return x


def assert_swings_as_in_torch(sim, is_called, batch=3, steps=20, **keywords):
    network = torch.nn.Linear(4, 1, **DOUBLE)
    policy = (lambda seen: network(seen) + 0 * seen.sum()) if is_called else network
    assert_matches(
        lambda x: dl.rollout(sim, sim.initial_state(x=x), steps, policy=policy, **keywords).x[-1],
        lambda x: swung_by_torch(network, x, steps),
        leaf(torch.rand(batch, 2)),
    )


@pytest.mark.parametrize("batch", [1, 4, 9])
def test_a_staged_observation_is_differentiated_again_in_each_segment(batch):
    assert_swings_as_in_torch(pendulums(), is_called=True, batch=batch, steps=40, checkpoint=4)


def test_a_traced_policys_sensors_see_the_observations_own_length():
    assert_swings_as_in_torch(pendulums(), is_called=False)


def test_the_default_observation_is_not_sorted():
    class Sorted(dl.Simulator):
        @dl.hook
        def sort(self, state):
            return -state.x, ("x", "v")

    assert_swings_as_in_torch(pendulums(None, Sorted), is_called=False)


def test_a_called_policy_with_an_unused_learned_parameter():
    sim = pendulums(parameters={"unused": torch.nn.Parameter(torch.ones(()))})
    assert_swings_as_in_torch(sim, is_called=True, steps=100)


def test_an_observation_may_not_read_the_action():
    @dl.stage
    def peek(now, next, p, i):
        now.observation[i] = p.action[0]

    sim = pendulums(peek)
    with pytest.raises(ValueError, match=r"reads p\.action.* field of the state"):
        dl.rollout(sim, sim.initial_state(), 2, policy=torch.nn.Linear(4, 1, **DOUBLE))


def test_an_observation_may_not_have_a_finishing_step():
    @dl.stage(finish={"gain": lambda now, next, p, grad: (grad.now.observation[..., :2] * now.x).sum(1)})
    def amplify(now, next, p, i):
        now.observation[i] += p.gain[i] * now.x[i]

    with pytest.raises(ValueError, match=r"amplify is in an observation\. Leave its finish= out"):
        pendulums(amplify, parameters={"gain": torch.ones(2)})


@pytest.mark.parametrize("is_called", [False, True])
def test_a_field_may_be_named_observation(is_called):
    @dl.stage
    def drift(now, next, p, i):
        next.observation[i] = now.observation[i] + p.action[0]

    sim = dl.Simulator(state={"observation": [1.0, 2.0]}, stages=[drift.over(2)], action_size=1)
    network = torch.nn.Linear(2, 1)
    path = dl.rollout(
        sim, sim.initial_state(), 3, policy=(lambda x: network(x) + 0 * x.sum()) if is_called else network
    )
    close(path.actions, network(path.observation[:-1]), 1e-5)


def test_a_traced_clamp_has_torchs_gradient_at_its_bound():
    class Clamping(torch.nn.Module):
        def forward(self, seen):
            return seen[:, :1].clamp(min=0)

    sim = pendulums()
    assert_matches(
        lambda x: dl.rollout(sim, sim.initial_state(x=x), 1, policy=Clamping()).x[-1],
        lambda x: swung_by_torch(Clamping(), x, 1),
        leaf([[0.0, 0.5]]),
    )


@EXECUTORS
def test_an_atomic_sum_into_an_unwanted_gradient_goes_nowhere(executor):
    def adjoint(now, next, p, i, grad):
        grad.now.x[i] += p.k * grad.next.x[i]
        ti.atomic_add(grad.p.k, now.x[i] * grad.next.x[i])

    @dl.stage(adjoint=adjoint)
    def scale(now, next, p, i):
        next.x[i] = p.k * now.x[i]

    sim = dl.Simulator(state={"x": [1.0, 2.0]}, parameters={"k": 0.5}, stages=[scale.over(2)], **DOUBLE)
    for _ in range(2):
        assert_matches(
            lambda x: dl.rollout(sim, sim.initial_state(x=x), 3, executor=executor).x[-1, 0],
            lambda x: x / 8,
            leaf([1.0, 2.0]),
        )


def stepped_once(x, stages, **keywords):
    sim = dl.Simulator(state={"x": x.detach()}, stages=stages, **DOUBLE, **keywords)
    return dl.rollout(sim, sim.initial_state(x=x), 1).x[-1, 0]


@dl.stage
def triple(now, next, p, i):
    now.t[i] = 3 * now.x[i]


def test_a_later_stage_does_not_hide_that_bookkeeping_assigned_over_a_gradient():
    @dl.bookkeeping
    def pin(now, next, p, i):
        now.t[i] = 1.0

    @dl.stage
    def use(now, next, p, i):
        next.x[i] += now.t[i]

    stages = [stage.over(2) for stage in (triple, pin, use, triple)]
    with pytest.raises(ValueError, match="stage pin does not stop its gradient"):
        stepped_once(leaf([1.0, 2.0]), stages, scratch={"t": 2}).sum().backward()


def test_the_order_is_proved_for_every_substep():
    @dl.stage
    def pick(now, next, p, i):
        next.x[i] = now.x[i] + 0.01 * now.t[p.substep] ** 2

    @dl.stage
    def spoil(now, next, p):
        now.t[3] = 7.0

    def by_torch(x):
        for substep in range(4):
            x = x + 0.01 * (3 * x[substep]) ** 2
        return x

    stages = [triple.over(4), pick.over(4), spoil]
    assert_matches(lambda x: stepped_once(x, stages, scratch={"t": 4}, substeps=4), by_torch, leaf(torch.rand(4)))


def test_what_a_substitute_reads_may_not_be_overwritten():
    @dl.bookkeeping
    def find(now, next, p, i):
        now.u[i] = 1 / now.t[i]

    @dl.stage
    def balance(now, next, p, i):
        now.r[i] = now.t[i] * now.u[i] - 1

    @dl.bookkeeping
    def divide(now, next, p, i):
        now.solution[i] = now.right_side[i] / now.t[i]

    @dl.stage
    def reuse(now, next, p, i):
        now.t[i] = 5 * now.u[i]
        next.x[i] = now.t[i]

    solve = dl.Solve("u", "r", find=find.over(2), stages=balance.over(2), substitute=divide.over(2), tolerance=1e-9)
    with pytest.raises(ValueError, match=r"writes now\.t, which stage divide has read"):
        stepped_once(leaf([0.5, 1.0]), [triple.over(2), solve, reuse.over(2)], scratch=dict.fromkeys("tur", 2))

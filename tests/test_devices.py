"""Torch code on a device that is not the CPU. A plain run starts these tests on the pretend device."""

import collections
import subprocess
import sys
from pathlib import Path

import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.controllers import MLP, Actor, ActorCritic, Trainer
from difflab.program.state import fields_of
from tests.contract import SimulatorContract
from tests.controllers import test_actor_critic, test_trainer
from tests.controllers.drifting import drifter
from tests.emulator import pretend
from tests.emulator.built_ins import contracts
from tests.emulator.driver import SCHEDULES, force_schedule
from tests.engine.chain import chain
from tests.engine.test_random_numbers import draw_twice, jitterer
from tests.engine.test_statements import op_with
from tests.helpers import close, leaf

Array = ti.types.ndarray()
CONTRACTS = contracts()
SIMULATORS = [name for name, contract in CONTRACTS.items() if isinstance(contract, SimulatorContract)]
WITH_AN_ARRAY_STAGE = "smoke.TestWalledAndConverged"  # whose pressure is a Fourier transform, between two launches
QUICK = "mass_spring.TestOnTheGround", "mpm.TestFlat", "water_renderer"


def marked(names):
    return [pytest.param(name, marks=[] if name.startswith(QUICK) else pytest.mark.slow) for name in names]


def run_on_pretend(*words):
    command = [sys.executable, "-m", "pytest", "--device=pretend", "-q", *words]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_quick_ones_pass_on_the_pretend_device():
    run_on_pretend(__file__)


@pytest.mark.slow
def test_all_pass_on_the_pretend_device():
    run_on_pretend(__file__, "--all")


def assert_as_on_the_cpu(outcome, device, tolerance=1e-9):
    """`outcome(device)` gives tensors. The CPU and the other device take turns in one process."""
    results = []
    for place in (torch.device("cpu"), device):
        torch.manual_seed(0)
        results.append(outcome(place))
    for expected, found in zip(*results, strict=True):
        assert found.device == device
        close(found.cpu(), expected, tolerance)


def waits_of(run):
    """By their places, once `run` is warm. A launch has no place."""
    run()
    pretend.waits.clear()
    run()
    return collections.Counter(place for _, place in pretend.waits)


@pytest.fixture
def counting(other_device):
    if other_device.type != pretend.NAME:
        pytest.skip("only the pretend device counts waits")
    return other_device


def test_a_slip_in_derive_is_caught(other_device):
    class Slipping(dl.Simulator):
        def derive(self, values, shapes):
            return {"gain": values["gain"] * torch.linspace(0, 1, 3)}

    @dl.stage
    def grow(now, next, p, i):
        next.x[i] = p.gain[i] * now.x[i]

    sim = Slipping(state={"x": torch.ones(3)}, parameters={"gain": torch.ones(3)}, stages=[grow.over(3)])
    close(sim(sim.initial_state()).x, [[0, 0.5, 1]])
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        sim.to(other_device)(sim.initial_state())


def simulation_of(contract, batch, steps):
    def outcome(device):
        sim = contract.make(dtype=torch.float64, device=device)
        given = fields_of(sim.initial_state(**start)) | {"actions": actions.to(device)}
        floats = {name: value for name, value in sim.parameter_values().items() if value.is_floating_point()}
        return contract.outcome(sim, given | floats).values()

    on_cpu, contract.steps = contract.make(dtype=torch.float64, device="cpu"), steps
    start, actions = contract.start(on_cpu, batch), contract.actions(on_cpu, batch)[:steps]
    return outcome


@pytest.mark.slow
@pytest.mark.parametrize("name", SIMULATORS)
def test_a_batch_that_fills_a_gpu_gives_what_it_gives_on_the_cpu(name, other_device):
    """Only there do its environments become lanes."""
    if other_device.type != "cuda":
        pytest.skip("needs a GPU")
    assert_as_on_the_cpu(simulation_of(type(CONTRACTS[name])(), 603, 4), other_device, 1e-6)


@pytest.mark.parametrize("name", marked(CONTRACTS))
def test_a_built_in_gives_what_it_gives_on_the_cpu(name, other_device):
    def render(device):
        leaves = [tensor.to(device).requires_grad_() for tensor in contract.inputs()]
        image = contract.make(dtype=torch.float64, device=device)(*leaves)
        return image, *torch.autograd.grad(contract.loss(image), leaves)

    contract = type(CONTRACTS[name])()
    assert_as_on_the_cpu(simulation_of(contract, 2, 16) if name in SIMULATORS else render, other_device, 1e-6)


@dl.op(outputs={"sums": "zeros"})
def add_rows(terms: Array, rows: Array, zeros: Array, width: ti.template(), sums: Array):
    for i in rows:
        if rows[i] >= 0:
            for k in ti.static(range(width)):
                sums[rows[i] + k] += terms[i, k]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("width", "runs"), [(1, 3000), (3, 3000), (6, 3000), (6, 30)])
def test_sums_to_runs_of_one_place_lose_no_term(width, runs, dtype, other_device):
    """In a large launch a warp adds those up first. It adds to neighbouring places at once if they are aligned."""
    rows = torch.randint(-9, 40, (runs,)).repeat_interleave(2 ** torch.randint(7, (runs,)) + torch.randint(2, (runs,)))
    rows = torch.where(torch.rand(len(rows)) < 0.02, -1, rows)
    terms, zeros = torch.randint(-3, 9, (len(rows), width)).to(dtype), torch.zeros(40 + width, dtype=dtype)
    expected = zeros.index_add(0, (rows[rows >= 0, None] + torch.arange(width)).flatten(), terms[rows >= 0].flatten())
    assert torch.equal(add_rows(*(own.to(other_device) for own in (terms, rows.int(), zeros)), width).cpu(), expected)


OPTIONS = {
    "plain": {},
    "clip": {"clip": 0.01},
    "median": {"clip_to_median": 0.9},
    "checkpoint": {"checkpoint": 7},
    "until": {"until": lambda state: state.v.abs().amax(1) > 0.3},
    "until of a tensor": {"until": lambda state: state.x[:, 5] > state.x.new_tensor(0.54)},
    "untraced": {"observe": lambda state: torch.cat([state.x, state.v], 1), "checkpoint": 7},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_a_policys_rollout_with_a_restart(name, other_device):
    def outcome(device):
        sim, policy = chain().to(device), MLP(12, 5, hidden=8).to(device, torch.float64)
        x = leaf(0.11 * torch.arange(6) + 0.01 * torch.rand(3, 6), device)
        state = dl.rollout(sim, sim.initial_state(x=x), 20, policy=policy, **OPTIONS[name])[-1]
        state = dl.restart(state, torch.tensor([True, False, False], device=device), sim.initial_state())
        path = dl.rollout(sim, state, 20, policy=policy, **OPTIONS[name])
        return path.x, dl.age(path), *torch.autograd.grad(path.x.square().sum(), [x, *policy.parameters()])

    assert_as_on_the_cpu(outcome, other_device)


def test_prints_come_in_order_and_a_long_loop_has_its_gradient(other_device, capsys):
    def outcome(device):
        x = leaf([0.5, -1], device)
        y = repeat(x) + tell(x)
        return y, *torch.autograd.grad(y.sum(), x)

    repeat = op_with("value = x[i]", "for _ in range(3000):", "    value = ti.sin(value)", "y[i] = value")
    tell = op_with("y[i] = x[i]", "print(i, x[i])")
    assert_as_on_the_cpu(outcome, other_device)
    assert capsys.readouterr().out == "0 0.5\n1 -1.0\n" * 2


@pytest.mark.parametrize("name", SCHEDULES)
def test_kernels_follow_torchs_stream(name, other_device, monkeypatch):
    """Their input is written late on it, so that they would find zeros from any other."""
    if other_device.type != "cuda":
        pytest.skip("needs a GPU")
    force_schedule(monkeypatch, name)
    sim, x = chain().to(other_device), leaf(0.11 * torch.arange(6)[None], other_device).detach()
    expected, late = dl.rollout(sim, sim.initial_state(x=x), 40).x, torch.zeros_like(x)
    double = op_with("y[i] = 2 * x[i]")
    double(x[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        close(double(late.copy_(x)[0]), 2 * x[0])
        close(dl.rollout(sim, sim.initial_state(x=late), 40).x, expected)


def test_random_numbers_are_the_cpus(other_device):
    def outcome(device):
        sim, x = jitterer(device=device), leaf(torch.ones(2, 21), device)
        drawn = dl.rollout(sim, sim.initial_state(x=x), 10, checkpoint=3).x[-1] + draw_twice(x[0])[1]
        return drawn, *torch.autograd.grad(drawn.sum(), x)

    assert_as_on_the_cpu(outcome, other_device)


@pytest.mark.parametrize("kind", ["trainer", "actor-critic"])
def test_a_short_training(kind, other_device):
    if kind == "trainer":
        policy = MLP(4, 8).to(other_device)
        trainer = Trainer(test_trainer.Electric(device=other_device), policy, test_trainer.Reach(), batch=4)
    else:
        sim, policy = drifter(dtype=torch.float32, device=other_device), Actor(1, 1, hidden=(16, 16)).to(other_device)
        trainer = ActorCritic(sim, policy, test_actor_critic.Hold(1.0), batch=32, horizon=4, **test_actor_critic.SMALL)
    before = torch.nn.utils.parameters_to_vector(policy.parameters())
    trainer.train(3, progress=False)
    assert 0 < (torch.nn.utils.parameters_to_vector(policy.parameters()) - before).norm() < torch.inf


@pytest.mark.parametrize("name", marked(SIMULATORS))
def test_a_built_in_waits_no_more_in_a_longer_rollout(name, counting):
    def waits(steps):
        def run():
            path = dl.rollout(sim, state, steps, actions=actions[:steps], every=steps)
            sum(field.sum() for field in fields_of(path[-1]).values()).backward()

        return waits_of(run)

    contract = CONTRACTS[name]
    sim = contract.make(dtype=torch.float64, device=counting)
    start = fields_of(sim.initial_state(**contract.start(sim, 2)))
    state = sim.initial_state(**{name: field.detach().requires_grad_() for name, field in start.items()})
    actions = torch.zeros(32, 2, sim.action_size, dtype=sim.dtype, device=counting)
    short, long = waits(16), waits(32)
    assert long - short == ({"": 4 * 16} if name == WITH_AN_ARRAY_STAGE else {})


@pytest.mark.parametrize("is_staggered", [False, True])
@pytest.mark.parametrize("name", marked(name for name in SIMULATORS if name.startswith(("articulated", QUICK[0]))))
def test_robots_with_a_policy_wait_at_most_twice_a_launch(name, is_staggered, counting):
    def run():
        begun = dl.restart(state, ended, state) if is_staggered else state
        path = dl.rollout(sim, begun, 32, policy=policy, every=8, clip=1.0)
        sum(field.sum() for field in fields_of(path[-1]).values()).backward()

    sim = CONTRACTS[name].make(dtype=torch.float64, device=counting)
    state, ended = sim.initial_state(**CONTRACTS[name].start(sim, 2)), torch.tensor([True, False], device=counting)
    policy = MLP(sim.observation_size, sim.action_size, hidden=8).to(counting, sim.dtype)
    waits = waits_of(run)
    assert waits[""] == 2, waits
    assert waits.total() <= 4, waits

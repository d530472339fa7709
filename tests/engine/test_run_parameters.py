"""A trajectory and its states remember the parameters of their rollout."""

import copy
import pickle

import pytest
import torch
from torch import nn

import difflab as dl
from difflab.interfaces.modules import holding

RATES = torch.tensor([2.0, 3.0])


@dl.stage
def grow(now, next, p):
    next.x = p.rate * now.x + p.gain * p.action[0]


def growth(rate=1.5, kind=dl.Simulator, **options):
    return kind(state={"x": 1.0}, parameters={"rate": rate, "gain": 1.0}, stages=[grow], action_size=1, **options)


def rate_of(sim, run):
    return dl.parameters_of(sim, run)["rate"].tolist()


def test_what_was_given_follows_the_run_everywhere():
    sim = growth()
    path = dl.rollout(sim, sim.initial_state(2), 3, parameters={"rate": RATES})
    end = path[-1]
    restarted = dl.restart(end, torch.tensor([True, False]), sim.initial_state())
    copies = [copy.deepcopy(path), pickle.loads(pickle.dumps(path)), pickle.loads(pickle.dumps(end))]
    for run in (path, path[0], end, end.detach(), end.replace(clock=0), end.to(torch.float64), restarted, *copies):
        assert rate_of(sim, run) == rate_of(growth(7.0), run) == [2, 3]
    assert list(vars(end)) == ["clock", "x"]
    assert rate_of(sim, sim.initial_state()) == rate_of(sim, dl.rollout(sim, end, 1)) == [1.5]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_later_edit_changes_no_run(is_recorded):
    sim, gain = growth(nn.Parameter(torch.tensor(1.5))), nn.Parameter(torch.tensor(4.0))
    with torch.set_grad_enabled(is_recorded):
        path = dl.rollout(sim, sim.initial_state(), 3, parameters={"gain": gain})
    with torch.no_grad():
        sim.rate += 1
        gain += 1
        dl.parameters_of(sim, path)["rate"] += 1
    assert rate_of(sim, path) == rate_of(sim, path[-1]) == [1.5]
    assert dl.parameters_of(sim, path)["gain"] == 4
    assert rate_of(sim, path[-1].detach()) == rate_of(copy.deepcopy(sim), path) == [2.5]


@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_learned_parameter_has_its_gradient(is_recorded):
    sim = growth(nn.Parameter(torch.tensor(1.5)))
    with torch.set_grad_enabled(is_recorded):
        path = dl.rollout(sim, sim.initial_state(), 3)
    dl.parameters_of(sim, path)["rate"].square().sum().backward()
    assert sim.rate.grad == 3


@pytest.mark.parametrize("checkpoint", [None, 2])
@pytest.mark.parametrize("is_staggered", [False, True])
def test_an_observation_reads_them_during_the_run(checkpoint, is_staggered):
    sim, rates = growth(), RATES.clone().requires_grad_()
    start = sim.initial_state(2, x=0)
    if is_staggered:
        start = dl.restart(start.replace(clock=5), torch.tensor([True, False]), start)

    def observe(state):
        return dl.parameters_of(sim, state)["rate"][:, None] + 0 * state.clock

    options = {"observe": observe, "parameters": {"rate": rates}, "checkpoint": checkpoint}
    end = dl.rollout(sim, start, 4, policy=lambda seen: seen, **options).x[-1]
    assert torch.equal(end, RATES + RATES**2 + RATES**3 + RATES**4)
    assert torch.equal(torch.autograd.grad(end.sum(), rates)[0], 1 + 2 * RATES + 3 * RATES**2 + 4 * RATES**3)


def test_until_reads_them():
    sim = growth()

    def until(state):
        return state.x > 2.5 * dl.parameters_of(sim, state)["rate"]

    assert dl.rollout(sim, sim.initial_state(), 9, parameters={"rate": 2.0}, until=until).x[-1] == 8


@pytest.mark.parametrize("transform", ["compile", "func"])
def test_they_pass_through_torch_transforms(transform):
    sim = growth()

    def loss(rates):
        end = dl.rollout(sim, sim.initial_state(2), 2, parameters={"rate": rates})[-1]
        return (end.replace(x=2 * end.x).x * dl.parameters_of(sim, end.replace(clock=0))["rate"]).sum()

    rates = RATES.clone().requires_grad_()
    if transform == "func":
        slope = torch.func.grad(loss)(rates)
    else:
        (slope,) = torch.autograd.grad(torch.compile(loss, fullgraph=True, backend="aot_eager")(rates), rates)
    assert torch.equal(slope, 6 * RATES**2)


def test_a_part_of_the_batch_is_refused():
    sim = growth()
    end = dl.rollout(sim, sim.initial_state(3), 1, parameters={"rate": torch.ones(3)})[-1]
    with pytest.raises(ValueError, match="batch of 2, but comes from a run with 3 values of 'rate'"):
        dl.parameters_of(sim, end.replace(x=end.x[:2]))


class Halved(dl.Simulator):
    def parameter_values(self, overrides=None, batch=1):
        return {name: value / 2 for name, value in super().parameter_values(overrides, batch).items()}


def test_an_override_of_parameter_values_counts_once():
    sim = growth(kind=Halved)
    path = dl.rollout(sim, sim.initial_state(), 1, parameters={"rate": 3.0})
    values = dl.parameters_of(sim, path)
    view = holding(sim, {name: value[0] for name, value in values.items()})
    assert path.x[-1] == values["rate"] == view.rate == view.parameter_values()["rate"] == 1.5
    assert dl.linearise(sim, sim.initial_state(), parameters={"rate": 3.0})[0] == 1.5
    assert (sim.rate, sim.gain) == (1.5, 1)

"""A step that raises its `finer_if` alarm is taken again in more substeps, for that environment alone."""

import pytest
import torch

import difflab as dl
from tests.helpers import close, leaf


@dl.stage
def decay(now, next, p):
    next.x[0] = now.x[0] * (1 - p.dt * p.scale * now.rate[0]) + p.dt * p.action[0]
    next.rate[0] = now.rate[0] + p.dt


@dl.bookkeeping
def judge(now, next, p):
    now.is_coarse = int(p.dt * abs(now.rate[0]) > 0.52)


def simulator(name="is_coarse", kind=dl.Simulator):
    alarm = {"scratch": {"is_coarse": dl.integers()}, "alarms": {"is_coarse": "it is too stiff."}}
    step = dl.Step([decay, judge], **alarm, finer_if=name, action_size=1)
    fields = {"state": {"x": [1.0], "rate": [0.0]}, "parameters": {"scale": 0.1}}
    return kind(**fields, stages=[step], dt=0.1, dtype=torch.float64)


def by_hand(x, rate, scale, policy, steps):
    for _ in range(steps):
        parts = next(n for n in (1, 8, 64) if all(0.1 / n * abs(rate + 0.1 * k / n) <= 0.52 for k in range(n)))
        action = policy(torch.stack([x, x.new_tensor(rate)])[None])[0, 0]
        for _ in range(parts):
            x, rate = x * (1 - 0.1 / parts * scale * rate) + 0.1 / parts * action, rate + 0.1 / parts
    return x


@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.parametrize("options", [{}, {"every": 4}, {"every": 9}, {"checkpoint": 2}], ids=str)
def test_each_environment_and_step_has_the_substeps_that_it_needs(options, is_traced, device):
    torch.manual_seed(0)
    sim, layer, rates = simulator().to(device), torch.nn.Linear(2, 1).double(), [0.0, 4.75, -5.45, 1.0, 50.0]
    x, scale = leaf([1, 2, 3, 4, 5]), leaf([0.1, 0.2, 0.3, 0.4, 0.5])
    expected = torch.stack([by_hand(*own, layer, 9) for own in zip(x, rates, scale, strict=True)])
    wanted = torch.autograd.grad(expected.sum(), [x, scale, layer.weight])
    layer.to(device)
    policy = layer if is_traced else lambda seen: layer(seen) * float(seen.isfinite().all())
    start = sim.initial_state(x=x[:, None], rate=[[rate] for rate in rates])
    path = dl.rollout(sim, start, 9, policy=policy, parameters={"scale": scale}, **options)
    assert path.actions.shape == (9, 5, 1)
    close(path.x[-1, :, 0], expected, 1e-10)
    for pair in zip(torch.autograd.grad(path.x[-1].sum(), [x, scale, layer.weight]), wanted, strict=True):
        close(*pair, 1e-10)


@pytest.mark.parametrize(("limit", "steps"), [(4.9, 2), (5.3, 6), (5.4, 7)])
def test_a_run_ends_where_it_should_before_or_in_such_steps(limit, steps):
    sim = simulator()
    path = dl.rollout(sim, sim.initial_state(rate=[4.75]), 20, until=lambda state: state.rate[:, 0] > limit)
    assert len(path) == 1 + steps


def test_what_derive_makes_of_the_substeps_follows_them():
    class Derived(dl.Simulator):
        def derive(self, values, shapes):
            return {"scale": values["scale"] * self.substeps}

    sim, scale = simulator(kind=Derived), leaf([0.1, 0.1])
    for given in (scale, scale.detach(), scale.detach()):
        start = sim.initial_state(rate=[[1.0], [6.0]])
        found = dl.rollout(sim, start, 4, actions=torch.zeros(4, 2, 1), parameters={"scale": given}, checkpoint=2).x
        own = zip((1.0, 6.0), (scale[0], 8 * scale[1]), strict=True)
        expected = torch.stack([by_hand(scale.new_ones(()), *one, torch.zeros_like, 4) for one in own])
        close(found[-1, :, 0], expected)
        if given is scale:
            close(*(torch.autograd.grad(total.sum(), scale)[0] for total in (found[-1], expected)))


def test_such_steps_keep_no_history():
    sim, sizes = simulator(), []
    start = sim.initial_state(x=leaf([[1.0]]), rate=[[1000.0]])  # which needs 512 substeps

    def note_size(tensor):
        sizes.append(tensor.nbytes)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note_size, lambda tensor: tensor):
        path = dl.rollout(sim, start, 3)
    assert path.x.requires_grad
    assert sum(sizes) < 8 * 512


def test_the_alarm_is_raised_if_no_number_of_substeps_helps():
    sim = simulator()
    with pytest.raises(dl.SimulationError, match="environment 2, it is too stiff") as caught:
        sim(sim.initial_state(rate=[[0.0], [6.0], [1e5]]), torch.zeros(3, 1))
    assert caught.value.environment == 2


def test_the_name_must_be_an_alarms():
    with pytest.raises(ValueError, match="is_coarse"):
        simulator("is_corse")

import math

import numpy as np
import pytest
import torch
from torch import nn

import difflab as dl
from difflab.controllers import MLP, Actor, Periodic, load_policy, save_policy
from difflab.simulators import Electric, MassSpring
from difflab.torch_ops import bridge
from tests.helpers import close


def outcome(sim, policy, goal, steps=60, **keywords):
    start = sim.initial_state(v=0.1 * torch.arange(3 * sim.default_x.numel()).cos().view(3, -1, 2)).replace(clock=5)
    path = dl.rollout(sim, start, steps, policy=policy, goal=goal, **keywords)
    loss = path.x[-1].square().sum() + path.actions.square().mean()
    return [path.x, path.actions, *torch.autograd.grad(loss, [*policy.parameters(), goal])]


def called(policy):
    """A hook makes `rollout` call the module instead of running its stages."""
    return policy.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("build", "dtype", "keywords"),
    [
        (lambda sim: MLP(sim.observation_size + 2, 8, 19), torch.float64, {}),
        (lambda sim: MLP(sim.observation_size + 2, 8, 19), torch.float64, {"executor": "stepped"}),
        (lambda sim: MLP(sim.observation_size + 2, 8, 64), torch.float64, {"checkpoint": 7}),
        (lambda sim: MLP(sim.observation_size + 2, 8, 32), torch.float32, {}),
        (lambda sim: MLP(sim.observation_size + 2, 8, [5, 17]), torch.float64, {}),
        (lambda sim: Periodic(8, period=23, goal_size=2), torch.float64, {}),
    ],
)
def test_stages_equal_the_called_module(device, build, dtype, keywords):
    sim = Electric(substeps=2, dtype=dtype, device=device)
    policy, goal = build(sim).to(device, dtype), torch.randn(60, 3, 2, dtype=dtype, device=device).requires_grad_()
    staged = outcome(sim, policy, goal, **keywords)
    with called(policy):
        for actual, expected in zip(staged, outcome(sim, policy, goal), strict=True):
            close(actual, expected, 1e-9 if dtype == torch.float64 else 1e-4)


def test_a_closed_loop_is_one_node_of_the_graph():
    sim = MassSpring.from_scene("walker")
    with bridge.logged_calls() as calls:
        dl.rollout(sim, sim.initial_state(), 100, policy=MLP(sim.observation_size, sim.action_size))
    assert len(calls) == 1


def test_a_periodic_policy_repeats_and_ignores_the_state():
    sim = Electric()
    actions = dl.rollout(sim, sim.initial_state(v=torch.randn(2, 1, 2)), 40, policy=Periodic(8, period=20)).actions
    assert actions.std(0).min() > 0.01
    close(actions[20:, 0], actions[:20, 1])


def test_a_policy_of_the_wrong_size_or_precision_is_refused():
    sim = Electric()
    with pytest.raises(ValueError, match=r"it gets 4 .* must give 8"):
        dl.rollout(sim, sim.initial_state(), 1, policy=MLP(5, 8))
    with pytest.raises(TypeError, match=r"Convert one with \.to"):
        dl.rollout(sim, sim.initial_state(), 1, policy=MLP(4, 8).double())


@pytest.mark.parametrize("build", [lambda: MLP(7, 3, [4, 5]).double(), lambda: Periodic(3, 50, goal_size=1)])
def test_a_built_in_policy_loads_in_one_line(tmp_path, build):
    policy = build()
    save_policy(policy, tmp_path / "policy.safetensors")
    random = torch.get_rng_state()
    loaded = load_policy(tmp_path)
    assert torch.equal(random, torch.get_rng_state())
    assert (type(loaded), loaded._arguments()) == (type(policy), policy._arguments())
    assert all(weight.requires_grad for weight in loaded.parameters())
    torch.testing.assert_close(loaded.state_dict(), policy.state_dict(), rtol=0, atol=0)


def test_any_other_module_loads_into_one_like_it(tmp_path):
    policy, path = nn.GRUCell(3, 4), tmp_path / "mine"
    save_policy(policy, path)
    torch.testing.assert_close(load_policy(path, nn.GRUCell(3, 4)).state_dict(), policy.state_dict())
    with pytest.raises(ValueError, match=r"holds a GRUCell.*load_policy\(path, into\)"):
        load_policy(path)
    with pytest.raises(ValueError, match="other layers or sizes"):
        load_policy(path, nn.GRUCell(3, 5))
    torch.save(policy, path)
    with pytest.raises(ValueError, match="damaged"):
        load_policy(path)


class Keeping(nn.Linear):
    kept = None

    def get_extra_state(self):
        return self.kept

    def set_extra_state(self, state):
        self.kept = state


@pytest.mark.parametrize(
    "kept",
    [
        {"gain": 3, (1, 2): {b"a"}, "size": torch.Size([2]), "type": torch.float16},
        torch.arange(5),
        [np.arange(6.0).reshape(2, 3), np.float32(2), math.inf],
        torch.ones(2, dtype=torch.complex128),
    ],
)
def test_extra_state_comes_back_as_it_was(tmp_path, kept):
    policy, into = nn.Sequential(Keeping(2, 2), nn.BatchNorm1d(2)), nn.Sequential(Keeping(2, 2), nn.LazyBatchNorm1d())
    policy[0].kept, into[0].kept = kept, torch.zeros(1)
    save_policy(policy, tmp_path / "file")
    assert repr(load_policy(tmp_path / "file", into)[0].kept) == repr(kept)


def test_what_could_not_be_loaded_is_not_saved_over_a_good_file(tmp_path):
    policy = Keeping(2, 2)
    save_policy(policy, tmp_path / "file")
    for policy.kept in (Electric, lambda: 0):
        with pytest.raises(TypeError, match=r"_extra_state.* by running code"):
            save_policy(policy, tmp_path / "file")
    assert load_policy(tmp_path / "file", Keeping(2, 2)).kept is None


def test_tied_weights_stay_tied_and_untied_ones_are_not_merged(tmp_path):
    tied = MLP(3, 3, 3)
    tied.layers[1].weight = tied.layers[0].weight
    save_policy(tied, tmp_path / "tied")
    first, second = load_policy(tmp_path / "tied").layers
    assert first.weight is second.weight
    assert torch.equal(first.weight, load_policy(tmp_path / "tied", tied).layers[1].weight)
    save_policy(MLP(3, 3, 3), tmp_path / "untied")
    with pytest.raises(ValueError, match="tied here"):
        load_policy(tmp_path / "untied", tied)


def test_an_altered_built_in_is_not_rebuilt_as_a_plain_one(tmp_path):
    actor, network = Actor(2, 2, 3), MLP(2, 2)
    actor.layers[2] = nn.ReLU()
    nn.utils.parametrizations.weight_norm(network.layers[0])
    for policy in (actor, network):
        save_policy(policy, tmp_path / "file")
        with pytest.raises(ValueError, match="cannot build"):
            load_policy(tmp_path / "file")
        load_policy(tmp_path / "file", policy)


def test_a_built_in_that_is_filled_takes_the_stored_limit_and_period(tmp_path):
    for policy, into in ((Actor(2, 2, limit=0.4), Actor(2, 2)), (Periodic(2, 9), Periodic(2, 5))):
        save_policy(policy, tmp_path / "file")
        assert load_policy(tmp_path / "file", into)._arguments() == policy._arguments()

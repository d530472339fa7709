"""What else a policy returns, stopping early, and clipping the backward signal."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import difflab as dl
from difflab.controllers import MLP
from tests.helpers import close


@dl.stage
def grow(now, next, p, i):
    next.x[i] = p.k * now.x[i] + p.action[i]


def grower(device="cpu"):
    made = {"action_size": 2, "dtype": torch.float64, "device": device}
    return dl.Simulator(state={"x": [1.0, 2.0]}, parameters={"k": 2.0}, stages=[grow.over(2)], **made)


@pytest.mark.parametrize("checkpoint", [None, 2])
def test_extras_are_kept_for_every_step_with_their_gradients(checkpoint):
    sim, gain = grower(), torch.tensor(-0.5, dtype=torch.float64, requires_grad=True)

    def policy(seen, count):
        return gain * seen, count + 1, (gain * seen).square().sum(1), {"count": count, "name": "any"}

    path = dl.rollout(
        sim, sim.initial_state(3), 5, policy=policy, memory=torch.zeros(3), every=2, checkpoint=checkpoint
    )
    effort, others = path.extras
    expected = 5 * gain**2 * (2 + gain) ** (2 * torch.arange(5))
    close(effort, expected[:, None].expand(5, 3))
    close(*(torch.autograd.grad(total, gain)[0] for total in (effort.sum(), 3 * expected.sum())))
    assert (others["count"][:, 0].tolist(), others["name"], path.memory[0]) == ([0, 1, 2, 3, 4], ["any"] * 5, 5)
    assert dl.rollout(sim, sim.initial_state(), 2, policy=lambda seen: seen).extras == ()


def test_a_hidden_state_is_not_taken_for_an_extra_and_extras_must_be_alike():
    sim = grower()
    with pytest.raises(TypeError, match="needs memory="):
        dl.rollout(sim, sim.initial_state(), 2, policy=nn.GRU(2, 2).double())
    with pytest.raises(ValueError, match="same shapes"):
        dl.rollout(sim, sim.initial_state(), 3, policy=lambda seen: (seen, seen[seen > 4]))


@pytest.mark.parametrize("checkpoint", [None, 3])
@pytest.mark.parametrize("loop", ["open", "staged", "called"])
def test_until_stops_at_the_first_kept_state_that_asks(loop, checkpoint):
    sim, network = grower(), MLP(2, 2).double()
    policy = network if loop == "staged" else lambda seen: (network(seen), seen)
    keywords = {"every": 2, "checkpoint": checkpoint} | ({} if loop == "open" else {"policy": policy})
    x = torch.tensor([[0.0, 0.0], [10.0, 10.0]], dtype=torch.float64, requires_grad=True)
    path = dl.rollout(sim, sim.initial_state(x=x), 100, until=lambda state: state.x[:, 0] > 250, **keywords)
    plain = dl.rollout(sim, sim.initial_state(x=x), 6, **keywords)
    assert path.steps.tolist() == [0, 2, 4, 6]
    close(path.actions, plain.actions)
    close(*(torch.autograd.grad(one.x.square().sum(), x)[0] for one in (path, plain)))


def clipped_by_hand(k, gain, weights, steps, largest, over_median):
    """The gradients of the start and the actions, for x' = k x + a, a = gain x and the loss weights . x[-1]."""
    signal, of_actions = weights, []
    for _ in range(steps):
        of_state, of_action = k[:, None] * signal, signal
        norms = torch.cat([of_state, of_action], 1).norm(dim=1)
        bound = min(largest or torch.inf, (over_median or torch.inf) * norms[norms > 0].median())
        scale = torch.where(norms > bound, bound / norms, 1)[:, None]
        of_actions.insert(0, scale * of_action)
        signal = scale * (of_state + gain * of_action)
    return signal, torch.stack(of_actions)


@given(st.integers(0, 99), st.sampled_from([(5, None), (None, 2), (30, 1.5)]), st.booleans())
@settings(max_examples=12)
def test_clipping_scales_each_environment_at_each_step(seed, bounds, is_closed):
    sim, generator = grower(), torch.Generator().manual_seed(seed)
    k, weights = 3 * torch.rand(5, generator=generator).double(), torch.randn(5, 2, generator=generator).double()
    weights[0], x = 0, torch.ones(5, 2, dtype=torch.float64, requires_grad=True)
    actions = torch.zeros(8, 5, 2, dtype=torch.float64, requires_grad=True)
    keywords = {"policy": lambda seen: 0.3 * seen} if is_closed else {"actions": actions}
    keywords |= {"parameters": {"k": k}, "clip": bounds[0], "clip_to_median": bounds[1], "every": 3}
    path = dl.rollout(sim, sim.initial_state(x=x), 8, checkpoint=seed % 2 * 5 or None, **keywords)
    (weights * path.x[-1]).sum().backward()
    of_start, of_actions = clipped_by_hand(k, 0.3 * is_closed, weights, 8, *bounds)
    close(path.x[-1], ((k + 0.3 * is_closed) ** 8)[:, None].expand(5, 2))
    close(x.grad, of_start)
    if not is_closed:
        close(actions.grad, of_actions)


def test_torch_func_clips_too():
    sim = grower()
    slope = torch.func.grad(lambda x: dl.rollout(sim, sim.initial_state(x=x), 9, clip=1).x[-1, 0, 0])
    close(slope(torch.ones(2, dtype=torch.float64)), [1, 0])


def test_clipping_is_off_unless_asked_for(device):
    sim, x = grower(device), torch.ones(2, dtype=torch.float64, device=device, requires_grad=True)
    close(torch.autograd.grad(dl.rollout(sim, sim.initial_state(x=x), 30).x[-1].sum(), x)[0], [2.0**30] * 2)
    with pytest.raises(ValueError, match="clip must be above 0"):
        dl.rollout(sim, sim.initial_state(), 1, clip=0)

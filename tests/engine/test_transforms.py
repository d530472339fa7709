"""`torch.func` over ops, policies and modules, and `dl.linearise`. Each simulator's contract has more."""

import gc

import pytest
import taichi as ti
import torch
from torch import func, nn

import difflab as dl
from difflab.controllers import MLP
from difflab.vision import morphology
from tests.engine.chain import N, chain
from tests.helpers import close

DOUBLE = {"dtype": torch.float64}


@dl.op(outputs={"y": "x"})
def rolled(x: ti.types.ndarray(), k: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in x:
        y[i] = ti.sin(x[i]) * x[k[i]]


def plain_rolled(x, k):
    return x.sin() * x[k.long()]


def travel(x):
    sim = chain(**DOUBLE)
    return dl.rollout(sim, sim.initial_state(x=x), 20).x[-1, 0]


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: func.jacrev(f),
        lambda f: func.jacrev(f, chunk_size=2),
        lambda f: func.grad(lambda x: f(x).square().sum()),
        lambda f: lambda x: func.vjp(f, x)[1](x.cos())[0],
        lambda f: lambda x: func.vmap(f, in_dims=1)(torch.stack([x, 2 * x], dim=1)),
        lambda f: lambda x: func.vmap(func.vmap(func.grad(lambda x: f(x).prod())))(x * x[:2, None, None] + x[:3, None]),
        lambda f: func.grad(lambda x: func.vmap(f)(torch.stack([x, 2 * x])).square().sum()),
    ],
)
def test_an_op_is_transformed_as_plain_torch_is(transform, device):
    x, k = torch.randn(5, device=device, **DOUBLE), torch.tensor([3, 3, 0, 1, 2], device=device).int()
    close(*(transform(lambda x, f=f: f(x, k))(x) for f in (rolled, plain_rolled)))


def test_backward_reaches_through_vmap():
    x = torch.rand(3, N, **DOUBLE).requires_grad_()
    mapped, looped = func.vmap(travel)(x), torch.stack([travel(row) for row in x])
    close(*(torch.autograd.grad(ends.square().sum(), x)[0] for ends in (mapped, looped)))


def test_a_pullback_outlives_its_simulator():
    x = torch.rand(N, **DOUBLE)
    _, pull_back = func.vjp(travel, x)
    gc.collect()
    close(pull_back(torch.ones_like(x))[0], torch.autograd.functional.jacobian(travel, x).sum(0))


class Episode(nn.Module):
    def __init__(self, make_policy):
        super().__init__()
        self.sim = chain(**DOUBLE)
        self.sim.stiffness = nn.Parameter(self.sim.stiffness.clone())
        self.policy = make_policy(self.sim.observation_size, self.sim.action_size).double()

    def forward(self):
        return dl.rollout(self.sim, self.sim.initial_state(2), 15, policy=self.policy).x.square().mean()


@pytest.mark.parametrize("make_policy", [MLP, nn.Linear])
def test_an_ensemble_of_policies_and_physics_has_each_members_gradient(make_policy):
    members = [Episode(make_policy) for _ in range(2)]
    members[1].sim.stiffness.data *= 1.5
    weights, _ = func.stack_module_state(members)
    found = func.vmap(func.grad(lambda weights: func.functional_call(members[0], weights)))(weights)
    for number, member in enumerate(members):
        member().backward()
        for name, weight in member.named_parameters():
            close(found[name][number], weight.grad)


def test_morphology_has_its_jacobian():
    image, erode = torch.rand(1, 1, 4, 4, **DOUBLE), lambda image: morphology.grey_erosion(image, size=(3, 3))
    close(func.jacrev(erode)(image), torch.autograd.functional.jacobian(erode, image))


def test_a_bad_value_is_named_under_a_transform():
    with pytest.raises(dl.SimulationError, match="'x'"):
        func.vmap(travel)(torch.tensor([[0.0] * N, [torch.nan] * N], **DOUBLE))


def test_a_tape_says_that_it_cannot_be_transformed():
    with pytest.raises(RuntimeError, match=r"Use dl\.op"):
        func.grad(lambda x: dl.Tape().__enter__())(torch.ones(()))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_linearise_equals_jacrev_with_each_environments_own_parameters(mode):
    sim, stiffness = chain(**DOUBLE), torch.tensor([20.0, 50.0], **DOUBLE)
    x, v, action = (torch.rand(2, size, **DOUBLE) for size in (N, N, sim.action_size))
    with mode():
        found = dl.linearise(sim, sim.initial_state(x=x, v=v), action, parameters={"stiffness": stiffness})

    def step(s, action, stiffness):
        start = sim.initial_state(x=s[:N], v=s[N:])
        end = dl.rollout(sim, start, 1, actions=action[None, None], parameters={"stiffness": stiffness})[-1]
        return torch.cat([end.x[0], end.v[0]])

    for pair in zip(found, func.vmap(func.jacrev(step, (0, 1)))(torch.cat([x, v], 1), action, stiffness), strict=True):
        close(*pair)


def test_linearise_names_a_wrong_action():
    sim = chain()
    with pytest.raises(ValueError, match=r"action must have shape \(batch, action_size\)"):
        dl.linearise(sim, sim.initial_state(), torch.zeros(sim.action_size))

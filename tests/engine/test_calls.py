"""A rollout equals calling the policy and the simulator step by step, however either call was changed."""

import copy
import functools
import pickle
import threading

import pytest
import torch
from torch import nn
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations, parametrize, prune

import difflab as dl
from difflab.controllers import MLP, Periodic
from difflab.vision import VolumeRenderer
from tests.contract import assert_compiles
from tests.helpers import close, leaf


@dl.stage
def decay(now, next, p, i):
    next.x[i] = p.rate * now.x[i] + p.action[i]


class Plain(dl.Simulator):
    def __init__(self):
        made = {"state": {"x": [1.0, -2.0]}, "parameters": {"rate": nn.Parameter(leaf(0.9))}}
        super().__init__(**made, stages=[decay.over(2)], action_size=2)


def squashed(state):
    return state.replace(x=state.x.sin())


class Forward(Plain):
    def forward(self, state, action):
        return squashed(super().forward(state, action))


class Call(Plain):
    def __call__(self, *arguments):
        return squashed(super().__call__(*arguments))


class ByRollout(Plain):
    def forward(self, state, action=None):
        return squashed(dl.rollout(self, state, 1, actions=None if action is None else action[None])[-1])


class Squashing:
    def forward(self, state, action=None):
        return ByRollout.forward.__wrapped__(self, state, action)


class Mixed(Squashing, Plain):
    pass


def patched():
    sim = Plain()
    sim.forward = lambda state, action: squashed(dl.rollout(sim, state, 1, actions=action[None])[-1])
    return sim


def hooked():
    sim = Plain()
    sim.register_forward_hook(lambda module, given, state: squashed(state))
    return sim


SQUASHED = [Forward, Call, ByRollout, Mixed, patched, hooked]


def assert_same(actual, expected, leaves):
    close(actual, expected)
    for pair in zip(*(torch.autograd.grad(x.cos().sum(), leaves) for x in (actual, expected)), strict=True):
        close(*pair)


@pytest.mark.parametrize("make", SQUASHED)
@pytest.mark.parametrize("checkpoint", [None, 3])
def test_a_changed_step_counts_once_in_every_step(make, checkpoint):
    sim, policy, rate = make(), MLP(2, 2).double(), leaf(0.7)
    start = sim.initial_state(x=leaf(torch.randn(3, 2)))
    for used, parameters in ((sim.rate, None), (rate, {"rate": rate})):
        path = dl.rollout(sim, start, 10, policy=policy, parameters=parameters, every=5, checkpoint=checkpoint)
        states = [start.x]
        for _ in range(10):
            states.append((used * states[-1] + policy(states[-1])).sin())
        assert_same(path.x, torch.stack(states[::5]), [start.x, used, *policy.parameters()])
        assert (path[-1].clock, len(path.actions)) == (10, 10)
    close(sim(start, start.x).x, (1.9 * start.x).sin())


@pytest.mark.parametrize("kind", [Forward, ByRollout, Mixed])
def test_a_subclass_is_still_an_ordinary_module(kind):
    for sim in (kind(), pickle.loads(pickle.dumps(kind())), copy.deepcopy(kind())):
        start = sim.initial_state()
        close(sim.forward(start, action=start.x).x, (1.9 * start.x).sin())
    assert "parameters.rate" in dl.gradcheck(sim)


def test_gradcheck_reaches_the_weights_of_a_changed_step():
    class Corrected(Plain):
        def __init__(self, spoil):
            super().__init__()
            self.correction, self.spoil = nn.Linear(2, 2), spoil

        def forward(self, state, action=None):
            x = super().forward(state, action).x
            return state.replace(x=nn.functional.linear(x, self.spoil(self.correction.weight), self.correction.bias))

    assert "sim.correction.weight" in dl.gradcheck(Corrected(torch.clone))
    with pytest.raises(dl.GradientError, match=r"sim\.correction\.weight"):
        dl.gradcheck(Corrected(torch.Tensor.detach))


@pytest.mark.parametrize(
    "make", [Forward, *(pytest.param(make, marks=pytest.mark.slow) for make in (Plain, ByRollout, hooked))]
)
def test_a_changed_step_compiles_whole(make):
    sim, actions = make(), leaf(torch.randn(3, 1, 2))

    def loss():
        path = dl.rollout(sim, sim.initial_state(), 3, actions=actions, parameters={"rate": 2 * sim.rate})
        return sim(path[-1], actions[0]).x.sum()

    assert_compiles(loss, [actions, sim.rate], "aot_eager")
    given = sim.initial_state(), actions[0].detach()
    close(torch.compile(sim, fullgraph=True, backend="aot_eager")(*given).x, sim(*given).x)


def test_hooks_before_a_step_and_on_every_module():
    sim = Plain()
    start = sim.initial_state()
    with sim.register_forward_pre_hook(lambda module, given: (given[0], given[1] + 1)):
        close(dl.rollout(sim, start, 2).x[-1], 0.81 * start.x + 1.9)
    with every_module.register_module_forward_hook(lambda module, given, state: state.replace(x=2 * state.x)):
        close(dl.rollout(sim, start, 2).x[-1], 1.8**2 * start.x)
    close(dl.rollout(sim, start, 2).x[-1], 0.81 * start.x)


@pytest.mark.parametrize("register", ["register_full_backward_hook", "register_full_backward_pre_hook"])
def test_a_backward_hook_on_a_simulator_is_refused(register):
    sim = Plain()
    getattr(sim, register)(lambda *_: None)
    with pytest.raises(TypeError, match="backward hook"):
        dl.rollout(sim, sim.initial_state(), 2)


@pytest.mark.parametrize(
    "change",
    [
        lambda sim: parametrize.register_parametrization(sim, "rate", nn.Identity()),
        lambda sim: prune.identity(sim, "rate"),  # which computes it again in a hook
    ],
)
def test_a_derived_parameter_follows_its_source(change):
    change(sim := Plain())
    (source,) = sim.parameters()
    for value in (0.5, 0.25):
        source.data.fill_(value)
        end = dl.rollout(sim, sim.initial_state(), 3).x[-1, 0, 0]
        close(end, value**3)
        close(torch.autograd.grad(end, source)[0], 3 * value**2)


def test_a_forward_that_is_no_step_keeps_its_meaning():
    class Whole(Plain):
        def forward(self, x, steps, scale):
            return scale * dl.rollout(self, self.initial_state(x=x), steps).x[-1]

    class FromStart(Plain):
        def forward(self, x):
            return dl.rollout(self, self.initial_state(x=x), 2).x[-1]

    whole, other, x = Whole(), FromStart(), leaf([[1.0, 2.0]])
    for found in (whole(x, 2, 1), dl.rollout(whole, whole.initial_state(x=x), 2).x[-1], other(x), other.forward(x)):
        close(found, 0.81 * x)
    with pytest.raises(TypeError, match="give any other method another name"):
        dl.rollout(other, other.initial_state(), 2)


def test_a_step_without_an_action():
    class Free(Plain):
        def forward(self, state):
            return squashed(super().forward(state))

    start = (sim := Free()).initial_state()
    close(dl.rollout(sim, start, 1).x[-1], (0.9 * start.x).sin())
    with pytest.raises(TypeError, match="takes no action"):
        dl.rollout(sim, start, 1, actions=torch.ones(1, 1, 2))


def test_a_step_that_does_not_repeat_is_refused_in_a_checkpoint():
    sim = Plain()
    with sim.register_forward_hook(lambda module, given, state: state.replace(x=1.1 * state.x)):
        path = dl.rollout(sim, sim.initial_state(), 4, checkpoint=2)
    with pytest.raises(RuntimeError, match="forward or hooks acted differently"):
        path.x.sum().backward()


def test_a_call_in_one_thread_changes_nothing_in_another():
    sim, found = Plain(), []

    def hook(module, given, state):
        if threading.current_thread() is threading.main_thread():
            other = threading.Thread(target=lambda: found.append(dl.rollout(sim, sim.initial_state(), 1).x[-1]))
            other.start()
            other.join()
        return squashed(state)

    sim.register_forward_hook(hook)
    dl.rollout(sim, sim.initial_state(), 1, parameters={"rate": 0.1})
    close(found[0], (0.9 * sim.default_x[None]).sin())


def test_overridden_parameter_values_count_once():
    def halving(kind, name):
        class Halved(kind):
            def parameter_values(self, overrides=None, batch=1):
                values = super().parameter_values(overrides, batch)
                return values | {name: values[name] / 2}

        return Halved

    sim, draw = halving(Plain, "rate")(), halving(VolumeRenderer, "background")(2, background=0.5).double()
    fog = leaf(torch.zeros(1, 2, 2, 2))
    close(dl.rollout(sim, sim.initial_state(), 1).x[-1, 0, 0], 0.45)
    close(draw(fog).mean(), 0.25)
    assert_compiles(
        lambda: dl.rollout(sim, sim.initial_state(), 2).x.sum() + draw(fog).sum(), [sim.rate, fog], "aot_eager"
    )


def halved(function):
    return functools.wraps(function)(lambda *arguments: function(*arguments) / 2)


def halve_gradients(module, gradients, *_):
    return tuple(None if gradient is None else gradient / 2 for gradient in gradients)


def subclassed(module, name):
    module.__class__ = type("Changed", (type(module),), {name: halved(getattr(type(module), name))})


CHANGES = {
    "subclass's forward": lambda module, patch: subclassed(module, "forward"),
    "subclass's call": lambda module, patch: subclassed(module, "__call__"),
    "own forward": lambda module, patch: setattr(module, "forward", halved(module.forward)),
    "class's forward": lambda module, patch: patch.setattr(type(module), "forward", halved(type(module).forward)),
    "forward": lambda module, patch: module.register_forward_hook(lambda m, x, y: y / 2),
    "pre": lambda module, patch: module.register_forward_pre_hook(lambda m, x: x[0] / 2),
    "backward": lambda module, patch: module.register_full_backward_hook(halve_gradients),
    "backward pre": lambda module, patch: module.register_full_backward_pre_hook(halve_gradients),
    "global forward": lambda module, patch: every_module.register_module_forward_hook(
        lambda m, x, y: y / 2 if m is module else None
    ),
    "global pre": lambda module, patch: every_module.register_module_forward_pre_hook(
        lambda m, x: x[0] / 2 if m is module else None
    ),
    "global backward": lambda module, patch: every_module.register_module_full_backward_hook(
        lambda m, *gradients: halve_gradients(m, *gradients) if m is module else None
    ),
    "global backward pre": lambda module, patch: every_module.register_module_full_backward_pre_hook(
        lambda m, *gradients: halve_gradients(m, *gradients) if m is module else None
    ),
    "weight norm": lambda module, patch: parametrizations.weight_norm(first_layer(module)),
    "pruning": lambda module, patch: prune.l1_unstructured(first_layer(module), "weight", 0.5),
}


def first_layer(module):
    return next(part for part in module.modules() if isinstance(part, nn.Linear))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("part", [lambda policy: policy, first_layer], ids=["policy", "layer"])
@pytest.mark.parametrize("make", [lambda: MLP(3, 2, 4), lambda: Periodic(2, 8, 1, 1)], ids=["MLP", "Periodic"])
def test_a_changed_policy_is_called(make, part, change, monkeypatch, request):
    sim, policy, goal = Plain(), make().double(), leaf([[0.3]])
    if isinstance(handle := CHANGES[change](part(policy), monkeypatch), torch.utils.hooks.RemovableHandle):
        request.addfinalizer(handle.remove)
    first_layer(policy).bias.data += 0.1
    x = start = leaf([[1.0, -2.0]])
    for step in range(3):
        angle = leaf([[step * torch.pi / 4]])
        seen = [x] if isinstance(policy, MLP) else [angle.sin(), angle.cos()]
        x = 0.9 * x + policy(torch.cat([*seen, goal], 1))
    path = dl.rollout(sim, sim.initial_state(x=start), 3, policy=policy, goal=goal)
    assert_same(path.x[-1], x, [start, goal, *policy.parameters()])


def test_an_observation_patched_into_the_class_is_used(monkeypatch):
    monkeypatch.setattr(dl.Simulator, "observe", halved(dl.Simulator.observe))
    sim, policy = Plain(), MLP(2, 2).double()
    close(dl.rollout(sim, sim.initial_state(), 1, policy=policy).actions[0], policy(sim.default_x[None] / 2))

"""How hooks are found, and what a subclass or a mixin inherits of them."""

import functools
import pickle

import pytest
import torch
from torch import nn

import difflab as dl
from difflab.controllers import MLP
from difflab.controllers.tasks import centre_of_mass
from difflab.program.state import fields_of
from difflab.simulators import MPM, Billiards, Box, Electric, Fluid, MassSpring, RigidBodies, Smoke, Water
from difflab.vision import ParticleRenderer
from tests.helpers import close

HOOKS = ("build", "declare", "derive", "defaults", "appearance", "body_mass", "sort")
PAIR = [[0.0, 1.0], [1.0, 1.0]], [[0, 1]]


@dl.stage
def scale(now, next, p, i):
    next.x[i] = p.rate * now.x[i]


class Doubling:
    """A mixin, with no marks."""

    def build(self, shapes):
        return dl.Step([super().build(shapes), scale.over(shapes["x"][0])])

    def declare(self, shapes):
        return {**super().declare(shapes), "gain": dl.Allowed(least=0)}

    def derive(self, values, shapes):
        return {"rate": 2 * super().derive(values, shapes)["gain"]}

    def defaults(self, shapes):
        return {**super().defaults(shapes), **{name: torch.ones(shape) for name, shape in shapes.items()}}

    def appearance(self):
        return {**super().appearance(), "radius": 0.3}

    def body_mass(self):
        return torch.tensor([1.0, 3.0])


class Growth(Doubling, dl.Simulator):
    def __init__(self):
        super().__init__(state={"x": torch.ones(2, 2)}, parameters={"gain": 1.5}, stages=())


def test_a_hook_counts_without_its_mark_and_in_a_mixin():
    sim = Growth()
    close(sim(sim.initial_state(x=torch.ones(5, 2))).x, torch.full((1, 5, 2), 3.0))
    with pytest.raises(ValueError, match="gain must be"):
        dl.rollout(sim, sim.initial_state(), 1, parameters={"gain": -1})
    close(ParticleRenderer.of(sim).radius, 0.3)
    close(centre_of_mass(sim, torch.tensor([[4.0], [8.0]])), [7])


def test_a_mixin_that_would_never_be_asked_is_refused():
    with pytest.raises(TypeError, match=r"Doubling\.declare would never be called"):
        type("Late", (dl.Simulator, Doubling), {})


def test_the_mark_checks_the_name():
    with pytest.raises(ValueError, match="derive"):

        @dl.hook
        def derived(self, values, shapes): ...


@pytest.mark.parametrize("parent", [dl.Simulator, MassSpring])
@pytest.mark.parametrize("name", [*HOOKS, "observe"])
def test_a_hooks_name_needs_its_arguments(parent, name):
    with pytest.raises(TypeError, match=rf"Own\.{name}\(a, b, c\) has the name of a hook"):
        type("Own", (parent,), {name: lambda self, a, b, c: None})


@pytest.mark.parametrize("name", HOOKS)
def test_a_parameter_or_a_constant_may_have_the_name_of_a_hook_that_its_class_lacks(name):
    stages = [scale.over(1).bind(rate=name)]
    for value in (2.0, nn.Parameter(torch.tensor(2.0))):
        sim = pickle.loads(pickle.dumps(dl.Simulator(state={"x": [1.0]}, parameters={name: value}, stages=stages)))
        assert (getattr(sim, name), sim(sim.initial_state()).x) == (2, 2)
    own = type("Own", (dl.Simulator,), {name: {"a": 1}})(state={"x": [1.0]}, options={name: 3.0}, stages=stages)
    assert own(own.initial_state()).x == 3


def test_a_parameter_with_a_hooks_name_compiles():
    sim = dl.Simulator(state={"x": [1.0]}, parameters={"body_mass": 2.0}, stages=[scale.over(1).bind(rate="body_mass")])
    assert torch.compile(lambda state: sim(state).x, fullgraph=True, backend="eager")(sim.initial_state()) == 2


def test_nothing_may_hide_a_hook():
    with pytest.raises(TypeError, match="hides the inherited hook"):
        type("Own", (MassSpring,), {"appearance": "red"})
    with pytest.raises(TypeError, match="appearance is a hook of MassSpring"):
        MassSpring(*PAIR).appearance = nn.Parameter(torch.ones(3))
    with pytest.raises(ValueError, match="'derive' cannot name a parameter"):
        type("Own", (Doubling, dl.Simulator), {})(state={"x": [1.0]}, parameters={"derive": 1.0}, stages=())


BUILT_INS = {
    MassSpring: PAIR,
    RigidBodies: PAIR[:1],
    Billiards: (),
    Electric: (PAIR[0],),
    MPM: (Box((0.3, 0.3), (0.4, 0.4)).fill(1 / 32),),
    Smoke: (6,),
    Fluid: (6,),
    Water: (6,),
}


@pytest.mark.parametrize("parent", BUILT_INS)
def test_every_hook_of_a_built_in_is_reached_through_super(parent):
    given = BUILT_INS[parent]
    called = set()

    def extension(name):
        def method(self, *arguments):
            assert name == "declare" or self.is_constructed
            called.add(name)
            return getattr(super(kind, self), name)(*arguments)

        return method

    kind = type("Own", (parent,), {name: extension(name) for name in HOOKS if name != "defaults"})
    sim, plain = (one(balls=2) if parent is Billiards else one(*given) for one in (kind, parent))
    sim.is_constructed = True
    found, expected = (dl.rollout(one, one.initial_state(), 16)[-1] for one in (sim, plain))
    torch.testing.assert_close(fields_of(found), fields_of(expected))
    close(sim.observe(found), plain.observe(expected), 1e-5)
    assert called == {"build", "declare", "derive", "sort"}
    assert sim.appearance().keys() == getattr(plain, "appearance", dict)().keys()


@dl.stage
def rain(now, next, p, i, j):
    next.height[i, j] += p.rain


@dl.stage
def read_corner(now, next, p):
    now.observation[0] = p.rain + now.height[0, 0]


class Rainy(Water):
    def build(self, shapes):
        seen = dl.Step([read_corner], scratch={"observation": 1})
        return dl.Step([super().build(shapes), rain.over(*self.size)], observation=seen, action_size=1)

    def derive(self, values, shapes):
        return {**super().derive(values, shapes), "rain": values["damping"]}


def test_a_subclass_adds_a_stage_a_value_and_an_observation_to_a_built_in():
    sim, policy = Rainy(4, damping=0.25, dtype=torch.float64), MLP(1, 1).double()
    for acting in (policy, lambda seen: policy(seen)):
        path = dl.rollout(sim, sim.initial_state(), 4, policy=acting, parameters={"damping": 0.5})
        close(path.height[-1], torch.full((1, 4, 4), 2.0))
        close(path.actions, policy(0.5 + path.height[:-1, :, 0, :1]))
    close(sim.observe(path[-1]), [[2.5]])  # what the policy would have seen next
    close(sim.observe(sim.initial_state(height=path.height[-1])), [[2.25]])
    dl.gradcheck(sim, steps=3)


def test_an_unmarked_observe_replaces_the_stages():
    class Own(MassSpring):
        @functools.wraps(MassSpring.observe)
        def observe(self, state):
            return super().observe(state) + 1

    sim = Own(*PAIR, dtype=torch.float64)
    policy = MLP(sim.observation_size, 1).double()
    close(dl.rollout(sim, sim.initial_state(), 1, policy=policy).actions[0], policy(sim.observe(sim.initial_state())))


def test_only_the_derive_that_vouches_is_cached():
    class Counting(Growth):
        calls = 0

        @dl.hook(cache=True)
        def derive(self, values, shapes):
            self.calls += 1
            return super().derive(values, shapes)

    class Later(Counting):
        def derive(self, values, shapes):
            return super().derive(values, shapes)

    for sim, is_cached in ((Counting(), True), (type("Same", (Counting,), {})(), True), (Later(), False)):
        sim(sim.initial_state())
        before = sim.calls
        sim(sim.initial_state())
        assert (sim.calls == before) == is_cached


@pytest.mark.parametrize("name", ["build", "derive", "declare"])
def test_an_inherited_sort_is_off_after_a_new_build_or_derive(name):
    class Sorted(Growth):
        is_asked = False

        def sort(self, state):
            self.is_asked = True

    mixin = type("Mixin", (), {name: lambda self, *given: getattr(super(mixin, self), name)(*given)})
    sim = type("Own", (mixin, Sorted), {})()
    dl.rollout(sim, sim.initial_state(), 16)
    assert sim.is_asked == (name == "declare")

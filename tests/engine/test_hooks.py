"""The contract for simulators, as a user meets it."""

import ast
import gc
import pickle
import re
import weakref
from pathlib import Path

import pytest
import taichi as ti
import torch
from torch import nn

import difflab as dl
from difflab.controllers import ILQR, MLP
from difflab.controllers.tasks import centre_of_mass
from difflab.simulators import FromScene, MassSpring, Scene
from difflab.vision import ParticleRenderer
from tests.contract import SimulatorContract
from tests.helpers import close


@dl.stage
def accelerate(now, next, p, i):
    drive = p.action[i] * ti.Vector([1, 0]) if ti.static(p.is_driven) else 0
    next.v[i] = now.v[i] + p.dt * p.inverse_mass[i] * (drive - p.stiffness * now.x[i])


@dl.stage
def integrate(now, next, p, i):
    next.value[i] = now.value[i] + p.dt * next.rate[i]


@dl.stage
def add_energy(now, next, p, i):
    now.energy += now.v[i].norm_sqr() / p.inverse_mass[i] / 2


@dl.stage
def show(now, next, p):
    now.observation[p.offset], now.observation[p.offset + 1] = ti.sqrt(1 + now.energy), now.x[0, 1] + p.dt * p.time


class BeadsScene(Scene):
    kind = "beads"
    stiffness: float | None = None


class Beads(FromScene, dl.Simulator, scene=BeadsScene):
    """Any number of them, each on a spring to the origin."""

    clock = dl.Clock(period=20, harmonics=1)

    def __init__(self, stiffness=3.0, **keywords):
        state = {"x": [[1.0, 0.0]] * 3, "v": [[0.0, 1.0]] * 3}
        keywords = {"dt": 0.05, "substeps": 2, **keywords}
        super().__init__(state=state, parameters={"stiffness": stiffness, "mass": 2.0}, stages=(), **keywords)

    @dl.hook
    def defaults(self, shapes):
        return dict.fromkeys(("x", "v"), torch.zeros(shapes["x"])) if "x" in shapes else {}

    @dl.hook
    def build(self, shapes):
        count = shapes["x"][0]
        senses = [self.clock.stage(), add_energy.over(count), show.over().bind(offset=self.clock.size)]
        return dl.Step(
            [accelerate.over(count), integrate.over(count).bind(value="x", rate="v")],
            action_size=count,
            observation=dl.Step(senses, scratch={"observation": 4, "energy": ()}),
        )

    @dl.hook
    def declare(self, shapes):
        return {"stiffness": dl.Allowed(least=0, below=100), "mass": dl.Allowed((None,), each=True, above=0)}

    @dl.hook(cache=True)
    def derive(self, values, shapes):
        mass = values["mass"].reshape(len(values["mass"]), values["mass"].shape[1:].numel()).expand(-1, shapes["x"][0])
        return {"stiffness": values["stiffness"], "inverse_mass": 1 / mass, "is_driven": True}

    @dl.hook
    def appearance(self):
        return {"radius": 0.2, "centre": [0, 0], "width": 6, "ground": -2}

    @dl.hook
    def body_mass(self):
        return torch.tensor([1.0, 0.0, 3.0])


class TestBeads(SimulatorContract):
    compiles_slowly = True

    def make(self, **placement):
        return Beads(**placement)

    def start(self, sim, batch):
        return {name: torch.randn(batch, 3, 2, dtype=torch.float64) for name in ("x", "v")}

    def reference(self, sim, state, action, p):
        x, v = state.x, state.v
        for _ in range(2):
            v = v + 0.025 * (action[:, None] * x.new_tensor([1, 0]) - p.stiffness * x) / p.mass
            x = x + 0.025 * v
        return {"x": x, "v": v}


def seen(state, mass):
    energy = (mass * state.v.square().sum(2)).sum(1) / 2
    return torch.cat(
        [Beads.clock.read(state), (1 + energy[:, None]).sqrt(), state.x[:, 0, 1:] + 0.05**2 * state.clock], dim=1
    )


def test_one_observation_serves_a_call_a_built_in_policy_and_any_other():
    sim, policy = Beads(dtype=torch.float64), MLP(4, 5, hidden=4).double()
    start = sim.initial_state(x=torch.randn(2, 5, 2), v=torch.randn(2, 5, 2)).replace(clock=3)
    close(sim.observe(start), seen(start, 2))
    close(sim.observe(start.to(torch.float32)), seen(start.to(torch.float32), 2), 1e-6)
    mass = (1 + torch.rand(2, 5, dtype=torch.float64)).requires_grad_()

    def gradient(**how):
        path = dl.rollout(sim, start, 30, parameters={"mass": mass}, **how)
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(path.x[-1].square().sum(), [mass, *policy.parameters()])]
        )

    expected = gradient(policy=policy, observe=lambda state: seen(state, mass))
    close(gradient(policy=policy), expected)
    close(gradient(policy=lambda observation: policy(observation), checkpoint=7), expected)
    by_func = torch.func.grad(lambda v: sim.observe(start.replace(v=v)).sum())(start.v)
    close(by_func, torch.func.grad(lambda v: seen(start.replace(v=v), 2).sum())(start.v))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"stiffness": 100}, "finite and at least 0 and below 100, not 100"),
        ({"mass": [[1, 0, 1]]}, "greater than 0, not 0"),
        ({"mass": torch.ones(1, 3, 2)}, r"be one number, or have shape \(n,\)"),
        ({"stiffness": [[1, 2]]}, r"and then shape \(\)"),
    ],
)
def test_declarations_are_enforced(parameters, message):
    with pytest.raises(ValueError, match=message):
        dl.rollout(Beads(), Beads().initial_state(), 1, parameters=parameters)


def test_drawing_tasks_and_scenes_ask_the_simulator(tmp_path):
    (tmp_path / "beads.toml").write_text('format = 1\nsimulator = "beads"\nstiffness = 7.0\n')
    sim = Beads.from_scene(tmp_path / "beads.toml")
    assert sim.stiffness == 7
    close(ParticleRenderer.of(sim).radius, 0.2)
    close(centre_of_mass(sim, torch.tensor([[4.0], [9.0], [8.0]])), [7])


def test_a_subclass_extends_a_hook_and_derive_is_never_stale():
    class Heavier(Beads):
        factor = 1

        def derive(self, values, shapes):
            return super().derive({**values, "mass": self.factor * values["mass"]}, shapes)

    sim, plain = Heavier(), Beads()
    for sim.factor in (1, 3):
        expected = dl.rollout(plain, plain.initial_state(), 5, parameters={"mass": 2.0 * sim.factor})
        close(dl.rollout(sim, sim.initial_state(), 5).x, expected.x, 1e-6)
    sim.factor = torch.tensor(2.0, requires_grad=True)
    with pytest.raises(ValueError, match="makes inverse_mass from an outside tensor"):
        sim(sim.initial_state())


@dl.stage
def index_a_number(now, next, p, i):
    next.x[i], next.v[i] = p.stiffness[i] * now.x[i], now.v[i]


@dl.stage
def use_the_action(now, next, p, i):
    next.x[i], next.v[i] = now.x[i] + p.action[:], now.v[i]


NEAR = dl.Neighbours("x", "h")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda sim: sim.cuont, r"build\(\) failed: .* no attribute 'cuont'"),
        (lambda sim: [accelerate.over(3)], "must return a dl.Step, not a list"),
        (lambda sim: dl.Step([accelerate.over(3)], observation=[show.bind(offset=0)]), "observation must be a dl.Step"),
        (lambda sim: dl.Step([index_a_number.over(3)]), "indexes a single number"),
        (lambda sim: dl.Step([use_the_action.over(3)]), "Give the step an action_size"),
        (lambda sim: dl.Step([NEAR]), r"uses p\.h, which does not exist"),
        (lambda sim: dl.Step([accelerate.over(NEAR.size), dl.Neighbours("x", 1)]), "before any stage counts it"),
    ],
)
def test_a_newcomers_slips_get_their_cure(build, message):
    sim = type("Slip", (Beads,), {"build": lambda sim, shapes: build(sim)})()
    with pytest.raises((TypeError, ValueError), match=message):
        dl.rollout(sim, sim.initial_state(), 1 + sim.action_size)


def test_a_derived_array_must_have_a_leading_axis():
    class Slip(Beads):
        def derive(self, values, shapes):
            return super().derive(values, shapes) | {"inverse_mass": torch.ones(3)}

    with pytest.raises(ValueError, match=r"try inverse_mass\[None\]"):
        Slip()(Slip().initial_state(5))


def test_a_built_ins_observe_has_second_derivatives():
    sim = MassSpring([[0, 0], [1, 0]], [[0, 1]], dtype=torch.float64)
    sim.ground = 0.0  # an attribute, and no parameter
    start = pickle.loads(pickle.dumps(sim)).initial_state()
    assert torch.autograd.gradgradcheck(lambda x: sim.observe(start.replace(x=x)).sin(), start.x.requires_grad_())


def test_a_pickle_holds_no_stages_and_a_simulator_is_freed_at_once():
    sim = MassSpring([[0, 0], [1, 0]], [[0, 1]])
    sim(sim.initial_state())
    assert b"physics" not in pickle.dumps(sim)
    gone = weakref.ref(sim)
    gc.disable()
    del sim
    gc.enable()
    assert gone() is None


@dl.stage
def decay(now, next, p, i):
    next.u[i] = p.kept * now.u[i]


class Powers(dl.Operation):
    slip = 1

    def longest(self, now):
        return 16 if len(now.u) < 4 else 0

    def forward(self, now, p, every):
        return {"u": p.kept[:, None] ** self.powers(p, every) * now.u}

    def backward(self, now, p, every, seeds, wanted):
        powers, kept = self.powers(p, every), p.kept[:, None]
        by_kept = self.slip * (seeds["u"] * powers * kept ** (powers - 1) * now.u).sum((0, 2))
        return {"now.u": (seeds["u"] * kept**powers).sum(0), "p.action": p.action} | (
            {"p.kept": by_kept} if self.slip else {}
        )

    def powers(self, p, every):
        return torch.arange(every, len(p.action) + 1, every)[:, None, None]


def decaying(slip=1):
    operation = Powers()
    operation.slip = slip
    return dl.Simulator(
        state={"u": [1.0, 2.0]}, parameters={"kept": 0.99}, stages=[dl.Step([decay.over(2)], operation=operation)]
    )


def test_an_operation_stands_in_for_the_stages_and_is_checked_like_them():
    sim = decaying()
    close(*(dl.rollout(sim, sim.initial_state(2), 50, every=3, executor=e).u for e in ("auto", "stepped")), 1e-5)
    dl.gradcheck(sim, sim.initial_state(2), 50, every=3)
    dl.gradcheck(decaying(slip=2), sim.initial_state(4), 50)
    with pytest.raises(dl.GradientError, match=r"operation Powers is wrong for p\.kept"):
        dl.gradcheck(decaying(slip=2), steps=50)
    with pytest.raises(ValueError, match=r"must give 'p\.kept' a tensor"):
        dl.gradcheck(decaying(slip=0))
    with pytest.raises(dl.SimulationError, match="step 12: 'u'"):
        dl.rollout(sim, sim.initial_state(), 30, parameters={"kept": 10.0})
    with pytest.raises(ValueError, match="stands in for all the stages"):
        dl.Simulator(state={"u": [1.0]}, stages=[dl.Step([decay.over(1)], operation=Powers()), carry.over(1)])


def test_a_bound_name_hides_an_option_and_may_stand_for_one():
    for meaning, expected in (("rate", 0.5), ("other", 4), ("kept", 3)):
        stages, options = [decay.over(1).bind(kept=meaning)], {"kept": 3.0, "other": 4.0}
        sim = dl.Simulator(state={"u": [1.0]}, parameters={"rate": 0.5}, options=options, stages=stages)
        assert sim(sim.initial_state()).u == expected


def outer(now, next, p, grad):
    return p.dt * torch.einsum("bti,btj->bij", grad.next.u, now.u)


@dl.stage(finish={"weights": outer})
def mix(now, next, p, i, j):
    next.u[i] += p.dt * p.weights[i, j] * now.u[j]


@dl.stage
def carry(now, next, p, i):
    next.u[i] += ti.sin(now.u[i])


@dl.stage
def carry_by_assigning(now, next, p, i):
    next.u[i] = now.u[i]


@dl.stage
def peek(now, next, p, i):
    next.u[i] += p.matrix[i, i]


@dl.stage
def look_ahead(now, next, p, i):
    now.early[i] = next.u[i]


def mixing(first):
    stages = [first.over(3), mix.over(3, 3).bind(weights="matrix")]
    return dl.Simulator(
        state={"u": [0.3, -0.5, 0.9]},
        scratch={"early": 3},
        parameters={"matrix": torch.randn(3, 3)},
        stages=stages,
        dt=0.1,
        substeps=2,
    )


@pytest.mark.parametrize("executor", ["fused", "stepped"])
def test_a_finishing_step_sees_parameters_as_they_were_given(executor):
    seen = []

    def total(now, next, p, grad):
        seen.append((p.gain.dtype, p.gain.shape))
        return p.gain[:, None] * grad.next.x.sum(1)

    @dl.stage(finish={"push": total})
    def add(now, next, p, i):
        next.x[i] += p.push[i] * p.gain

    push = torch.nn.Parameter(torch.ones(3))
    sim = dl.Simulator(state={"x": torch.zeros(3)}, stages=[add.over(3)], parameters={"push": push, "gain": 2.0})
    dl.rollout(sim, sim.initial_state(5), 2, executor=executor).x[-1].sum().backward()
    assert (set(seen), push.grad.tolist()) == ({(torch.float32, (1,))}, [10] * 3)


def test_a_finishing_step_gives_a_parameters_gradient():
    sim = mixing(carry)
    dl.gradcheck(sim, sim.initial_state(u=torch.randn(2, 3)), 20)
    dl.gradcheck(sim, sim.initial_state(2), 20, parameters={"matrix": torch.randn(2, 3, 3)}, checkpoint=6)


@pytest.mark.parametrize(
    ("first", "message"),
    [
        (carry_by_assigning, "needs next.u and its gradient"),
        (peek, "peek reads p.matrix"),
        (look_ahead, "look_ahead changes that"),
    ],
)
def test_a_finishing_step_that_would_be_wrong_is_refused(first, message):
    with pytest.raises(ValueError, match=message):
        dl.gradcheck(mixing(first))


@dl.stage
def double(now, next, p):
    now.twice = 2 * now.u


@dl.stage
def add_double(now, next, p):
    now.twice += 2 * now.u


def halving(adjoint):
    def halve(now, next, p):
        next.u = now.twice / 3

    return dl.stage(halve, adjoint=adjoint)


def assigning(now, next, p, grad):
    grad.now.twice = grad.next.u / 3


def adding(now, next, p, grad):
    grad.now.twice += grad.next.u / 3


def reading(now, next, p, grad):
    grad.now.twice = grad.next.u * next.u / now.twice


@pytest.mark.parametrize(
    ("first", "adjoint", "message"),
    [
        (double, assigning, None),
        (double, None, "halve needs now.twice, which has no history"),
        (double, reading, "halve needs now.twice, which has no history"),
        (double, adding, "Nothing clears grad.now.twice"),
        (add_double, assigning, "which nothing clears, before it is assigned"),
    ],
)
def test_a_transient_field_is_held_to_its_terms(first, adjoint, message):
    sim = dl.Simulator(state={"u": 1.0}, scratch={"twice": dl.transient(())}, stages=[first, halving(adjoint)])
    if message is None:
        dl.gradcheck(sim)
    else:
        with pytest.raises(ValueError, match=message):
            dl.gradcheck(sim)


@pytest.mark.parametrize("policy", [MLP(1, 1), nn.Linear(1, 1)])
def test_an_observation_cannot_see_into_the_step(policy):
    @dl.stage
    def look(now, next, p):
        now.observation[0] = now.twice

    step = dl.Step(
        [double, halving(None)], scratch={"twice": ()}, observation=dl.Step([look], scratch={"observation": 1})
    )
    sim = dl.Simulator(state={"u": 1.0}, stages=[step], action_size=1)
    with pytest.raises(ValueError, match=r"uses now\.twice"):
        dl.rollout(sim, sim.initial_state(), 2, policy=policy)


def test_built_in_simulators_and_examples_use_no_private_name_of_the_engine():
    root = Path(__file__).parents[2]

    def private_names(*folders):
        for path in (path for folder in folders for path in (root / folder).rglob("*.py")):
            tree = ast.parse(path.read_bytes())
            members = [member for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for member in node.body]
            names = [node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
            names += [re.split(r"\W", ast.unparse(m))[0] for m in members if isinstance(m, ast.Assign | ast.AnnAssign)]
            names += [member.name for member in members if isinstance(member, ast.FunctionDef)]
            yield from ((name, path.name) for name in names if re.match(r"_[a-z]", name))

    sim = dl.Simulator(state={"u": 1.0}, stages=[carry.over(1)])
    objects = [sim, sim.initial_state(), dl.Allowed(), dl.Trajectory, dl.Operation]
    hidden = {name for name, _ in private_names("difflab/simulation", "difflab/program")} & {
        name for thing in objects for name in dir(thing)
    }
    assert {"_assembled_step", "_example", "_check_state"} <= hidden
    assert sorted({use for use in private_names("simulators", "examples") if use[0] in hidden}) == []


def test_the_start_of_each_run_is_checked_once():
    def check_start(state):
        seen.append(state.clock)
        if state.x.min() < 0:
            raise ValueError("x must not be negative")

    @dl.stage
    def count_down(now, next, p, i):
        next.x[i] = now.x[i] - 1

    seen, step = [], dl.Step([count_down.over(2)], check_start=check_start)
    sim = dl.Simulator(state={"x": torch.ones(2)}, stages=[step])
    below = dl.rollout(sim, sim(sim.initial_state()), 9, checkpoint=2)[-1]
    assert seen == [0, 1]
    for run in (sim, lambda state: dl.rollout(sim, state, 2), lambda state: dl.linearise(sim, state)):
        with pytest.raises(ValueError, match="x must not be negative"):
            run(below)


class Held(Beads):
    """Its neutral action cancels the springs along x."""

    def neutral_action(self, state):
        return self.stiffness * state.x[:, :, 0]


def test_a_neutral_action_stands_in_for_a_missing_one():
    sim = Held(dtype=torch.float64)
    start = sim.initial_state(x=torch.randn(2, 3, 2, dtype=torch.float64))
    action = 3 * start.x[:, :, 0]
    path = dl.rollout(sim, start, 4)
    close(path.actions, action.expand(4, 2, 3))
    close(path.x[..., 0], start.x[..., 0].expand(5, 2, 3))
    close(sim(start).x, path.x[1])
    close(torch.func.grad(lambda x: sim(sim.initial_state(x=x)).v[..., 0].sum())(start.x), 0 * start.x)
    close(
        ILQR(sim, lambda state, action: action.square().sum(1), 4, action_range=(-99, 99))
        .solve(start, iterations=0)
        .path.x,
        path.x,
    )


def test_derivatives_are_taken_at_the_neutral_action():
    @dl.stage
    def grow(now, next, p):
        next.x = now.x + ti.log(p.action[0])

    class Growth(dl.Simulator):
        neutral = 2.0

        def neutral_action(self, state):
            return self.neutral

    sim = Growth(state={"x": 0.0}, stages=[grow], action_size=1, dtype=torch.float64)
    assert dl.linearise(sim, sim.initial_state())[1].item() == pytest.approx(0.5)
    assert "actions" in dl.gradcheck(sim)
    sim.neutral = [1.0, 2.0]
    with pytest.raises(ValueError, match=r"Growth.neutral_action\(\) must give a number"):
        sim(sim.initial_state())

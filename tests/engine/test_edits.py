"""What is checked and derived once must notice every later change of a simulator."""

import pytest
import taichi as ti
import torch
from torch.autograd import forward_ad

import difflab as dl
from difflab.simulation.snapshot import Snapshot
from difflab.simulators import MPM, MassSpring, RigidBodies
from tests.helpers import close


def run(sim, **keywords):
    return dl.rollout(sim, sim.initial_state(), 20, **keywords).x[-1]


@pytest.fixture
def robot():
    sim = MassSpring.from_scene("walker", dtype=torch.float64)
    run(sim)
    return sim


@pytest.mark.parametrize(
    ("kind", "scene", "name"),
    [
        (MassSpring, "walker", "springs"),
        (RigidBodies, "strider", "springs"),
        (RigidBodies, "strider", "joints"),
        (MPM, "biped", "muscle"),
        (MPM, "biped", "part"),
    ],
)
def test_loaded_indices_are_checked(kind, scene, name):
    sim = kind.from_scene(scene)
    stored = sim.state_dict()
    sim.load_state_dict(stored | {name: stored[name] + 10**8})
    with pytest.raises(ValueError, match=name):
        run(sim)


@pytest.mark.parametrize("name", ["springs", "default_x"])
def test_an_array_that_sets_sizes_keeps_its_shape(robot, name):
    setattr(robot, name, getattr(robot, name)[:3])
    with pytest.raises(ValueError, match=rf"{name} has shape \(3, 2\).*Build a new one"):
        run(robot)


def test_rewired_springs_take_effect(robot):
    before, unused = run(robot), MassSpring.from_scene("walker", dtype=torch.float64)
    for sim in (robot, unused):
        sim.springs[0, 1] = 4
    close(run(robot), run(unused))
    assert not torch.equal(run(robot), before)


def test_a_replaced_constant_is_let_go(robot):
    before, old = run(robot), robot.springs
    robot.springs = old.clone()
    old.zero_()
    close(run(robot), before)


def test_an_override_lasts_for_one_run(robot):
    before = run(robot)
    assert not torch.equal(run(robot, parameters={"mass": 2.0}), before)
    close(run(robot), before)


def test_gradients_after_a_run_without_any(robot):
    def gradient(sim, name):
        actions, mass = torch.zeros(20, 1, sim.action_size).double(), sim.mass.clone()
        source = {"actions": actions, "mass": mass}[name].requires_grad_()
        return torch.autograd.grad(run(sim, actions=actions, parameters={"mass": mass}).square().sum(), source)[0]

    for name in ("actions", "mass"):
        with torch.inference_mode():
            run(robot.double())
        close(gradient(robot, name), gradient(MassSpring.from_scene("walker", dtype=torch.float64), name))


def test_a_tangent_is_not_dropped_for_values_that_were_kept(robot):
    run(robot)
    with forward_ad.dual_level():
        found = run(robot, parameters={"mass": forward_ad.make_dual(robot.mass, torch.ones_like(robot.mass))})
        assert forward_ad.unpack_dual(found).tangent.any()


def test_a_step_is_built_again_for_the_indices_of_a_state_dict():
    @dl.stage
    def pick(now, next, p, i):
        next.x[i] = now.x[p.chosen]

    class Picking(dl.Simulator):
        def __init__(self, chosen):
            super().__init__(state={"x": [1.0, 2.0]}, stages=())
            self.register_constant("chosen", torch.tensor(chosen))

        @dl.hook
        def build(self, shapes):
            return dl.Step([pick.over(2)], options={"chosen": int(self.chosen)})

    sim = Picking(0)
    assert dl.rollout(sim, sim.initial_state(), 1).x[-1].tolist() == [[1, 1]]
    sim.load_state_dict(Picking(1).state_dict())
    assert dl.rollout(sim, sim.initial_state(), 1).x[-1].tolist() == [[2, 2]]


GAIN = 1.0


@dl.stage
def mix(now, next, p, i):
    next.x[i] = GAIN * p.rate * (p.matrix[i, 0] * now.x[0] + p.matrix[i, 1] * now.x[1]) + p.dt


class Mixer(dl.Simulator):
    def __init__(self):
        parameters = {"rate": 0.5, "matrix": [[1.0, 2.0], [3.0, 4.0]]}
        super().__init__(state={"x": [1.0, 2.0]}, parameters=parameters, stages=[mix.over(2)])

    @dl.hook(cache=True)
    def derive(self, values, shapes):
        return dict(values)


def doubled_rate(values, shapes):
    return {**values, "rate": 2 * values["rate"]}


EDITS = {
    "in place": lambda sim, patch: sim.rate.mul_(2),
    "through data": lambda sim, patch: sim.matrix.data.add_(1),
    "through numpy": lambda sim, patch: sim.matrix.numpy().fill(2),
    "new data": lambda sim, patch: setattr(sim.rate, "data", torch.tensor(3.0)),
    "transposed data": lambda sim, patch: setattr(sim.matrix, "data", sim.matrix.T),
    "number": lambda sim, patch: setattr(sim, "rate", 3.0),
    "parameter": lambda sim, patch: setattr(sim, "rate", torch.nn.Parameter(torch.tensor(3.0))),
    "state dict": lambda sim, patch: sim.load_state_dict(sim.state_dict() | {"rate": torch.tensor(3.0)}),
    "global": lambda sim, patch: patch.setitem(globals(), "GAIN", 2.0),
    "forward hook": lambda sim, patch: sim.register_forward_hook(lambda _, given, state: state.replace(x=-state.x)),
    "own derive": lambda sim, patch: setattr(sim, "derive", doubled_rate),
    "class's derive": lambda sim, patch: patch.setattr(Mixer, "derive", staticmethod(doubled_rate)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_call_notices_an_edit_since_the_last(edit, monkeypatch):
    used, fresh = Mixer(), Mixer()
    start = used.initial_state()
    before = [used(start).x for _ in range(3)][-1]
    for sim in (used, fresh):
        EDITS[edit](sim, monkeypatch)
    assert not torch.equal(used(start).x, before)
    close(used(start).x, fresh(start).x)


def test_a_call_notices_a_new_limit_precision_or_need_for_a_gradient():
    sim = Mixer()
    start = sim.initial_state()
    sim(start), sim(start)
    sim.limit = 3.0
    with pytest.raises(dl.SimulationError, match="limit"):
        sim(start)
    sim.limit = 1e9
    sim.rate.requires_grad_()
    close(torch.autograd.grad(sim(start).x.sum(), sim.rate)[0], 16)
    with pytest.raises(TypeError, match="float64"):
        sim.double()(start)


def test_a_call_does_not_get_the_overrides_of_another_thread(monkeypatch):
    sim, holds = Mixer(), Snapshot.holds
    start = sim.initial_state()
    expected = sim(start).x

    def interrupted(*arguments, **keywords):
        dl.rollout(sim, start, 1, parameters={"rate": 7.0})
        return holds(*arguments, **keywords)

    monkeypatch.setattr(Snapshot, "holds", interrupted)
    close(sim(start).x, expected)


def test_a_call_notices_new_strides_of_a_vector():
    @dl.stage
    def push(now, next, p, i):
        next.x[i] = now.x[i] + p.force[i]

    sim = dl.Simulator(state={"x": [0.0, 0.0]}, parameters={"force": [1.0, 7.0]}, stages=[push.over(2)])
    start = sim.initial_state()
    assert sim(start).x.tolist() == [[1, 7]]
    sim.force.data = sim.force[:1].expand(2)
    assert sim(start).x.tolist() == [[1, 1]]


@pytest.mark.parametrize("is_own", [False, True])
def test_a_parameter_that_awaits_a_tapes_gradient_is_refused_and_not_cut_off(is_own):
    @ti.kernel
    def square(x: ti.types.ndarray(), y: ti.types.ndarray()):
        for i, j in x:
            y[i, j] = x[i, j] ** 2

    sim = Mixer()
    start, matrix = sim.initial_state(), sim.matrix if is_own else torch.zeros(2, 2)
    expected = sim(start).x
    with dl.Tape():
        close(sim(start).x, expected)
        square(torch.ones(2, 2, requires_grad=True), matrix)
        with pytest.raises(RuntimeError, match="no gradient until the tape ends"):
            dl.rollout(sim, start, 2, parameters=None if is_own else {"matrix": matrix})


def test_a_run_notices_a_global_that_only_a_written_adjoint_reads(monkeypatch):
    def scale_gradient(now, next, p, i, grad):
        grad.now.x[i] += GAIN * grad.next.x[i]

    @dl.stage(adjoint=scale_gradient)
    def hold(now, next, p, i):
        next.x[i] = now.x[i]

    sim = dl.Simulator(state={"x": [0.0]}, stages=[hold.over(1)])
    x = torch.ones(1, requires_grad=True)
    for gain in (1.0, 3.0):
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert torch.autograd.grad(sim(sim.initial_state(x=x)).x, x)[0] == gain

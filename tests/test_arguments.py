"""Every public argument that takes numbers keeps a gradient and a fraction, or refuses them by name."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch import nn

import difflab as dl
from difflab import controllers, simulators, vision
from difflab.controllers import MLP, Actor, FollowPath, Normaliser, Periodic, Steer, Task, Trot, Walk
from difflab.examples import CAT
from difflab.quantities import as_tensor
from difflab.simulators import (
    MPM,
    Articulated,
    Billiards,
    Box,
    Capsule,
    Cylinder,
    Electric,
    Fluid,
    HalfSpace,
    Legged,
    MassSpring,
    RigidBodies,
    Silhouette,
    Smoke,
    Sphere,
    Tank,
    Tool,
    Water,
)
from difflab.vision import Classifier, ParticleRenderer, VolumeRenderer, WaterRenderer, morphology
from tests.contract import assert_compiles
from tests.helpers import close, leaf

PAIR, ANCHORS = [[0.3, 0.4], [0.6, 0.5]], [[[0.0, 0.01], [0.02, 0.0]]]
SPRINGS = {"springs": [[0, 1]], "rest_length": [0.3], "ground": 0.0, "gravity": [0.0, -1.0]}
NETWORK, RANGE = {"observation_size": 2, "action_size": 2, "hidden": [3, 3]}, {"action_range": [-0.5, 2.0]}
CLOCK = "clock_period clock_harmonics dt substeps"
NOT_NUMBERS = {"dtype", "device", "boundary", "shape", "material", "obstacles", "path", "operation", "options"}
NOT_NUMBERS |= {"model", "integrator", "tools", "wall_velocity", "inputs", "observation", "impacts"}

# Each class, values for the arguments whose defaults will not do, and the arguments that have no gradient.
TABLE = [
    (Water, {"size": [6, 6], "paddles": PAIR, "gauges": [[1, 2]]}, f"size gauges {CLOCK}"),
    (Tank, {"size": [6, 6], "paddles": PAIR, "gauges": [[1, 2]]}, f"size gauges {CLOCK}"),
    (Smoke, {"size": [6, 6], "pressure_iterations": 2, "fans": PAIR}, "size pressure_iterations substeps"),
    (
        Fluid,
        {"size": [6, 6], "fans": PAIR, "force": [0.1, 0.0], "solid": 0.5, "tolerance": 1e-4, "substeps": 2},
        "size tolerance substeps",
    ),
    (MassSpring, {"points": PAIR, **SPRINGS}, f"points springs {CLOCK}"),
    (
        RigidBodies,
        {"positions": PAIR, "inertia": [1.0, 2.0], "angle": [0.0, 0.1], "layer": [0, 1], "max_contacts": 4, **SPRINGS}
        | {"joints": [[0, -1]], "joint_anchors": ANCHORS, "spring_anchors": ANCHORS},
        f"positions angle layer joints springs rounds max_contacts {CLOCK}",
    ),
    (Billiards, {"balls": 2, "walls": [0, 0, 1, 1], "rounds": 4}, "balls rounds dt substeps"),
    (Electric, {}, "start dt substeps"),
    (
        Articulated,
        {"model": CAT.with_name("cube.xml"), "timestep": 0.001, "body_mass": [0.0, 0.5], "gravity": [0.0, 0.0, -9.0]},
        "timestep substeps reach",
    ),
    (Legged, {"model": CAT.with_name("quadruped.xml"), "keyframe": None}, "dt push push_interval"),
    (
        MPM,
        {
            "particles": PAIR,
            "muscle": [0, 1],
            "fibre": [1, 0],
            "part": [0, 0],
            "friction_angle": 0.5,
            "viscosity": 0.01,
        },
        f"particles grid muscle part {CLOCK}",
    ),
    (
        ParticleRenderer,
        {"box": [1, 1], "links": [[0, 1]], "link_colour": [1, 0, 0], "link_anchors": ANCHORS, "centre": [0, 0]}
        | {"eye": None, "up": None, "field_of_view": None},
        "size links",
    ),
    (
        ParticleRenderer,
        {"eye": [0, 0, 3], "centre": [0, 0, 0], "links": [[0, 1]], "link_colour": [1, 0, 0]}
        | {"box": None, "link_anchors": None, "width": None},
        "size links",
    ),
    (VolumeRenderer, {"samples": 4}, "size samples"),
    (WaterRenderer, {"floor": [[[0.5, 1.0]]] * 3, "depth": 9.0, "attenuation": [0.1] * 3, "distance": 50.0}, ""),
    (MLP, NETWORK | RANGE, "observation_size action_size hidden action_range"),
    (Actor, NETWORK | {"limit": 0.5, "action_range": None}, "observation_size action_size hidden limit"),
    (Actor, NETWORK | RANGE | {"limit": None}, "observation_size action_size hidden action_range"),
    (Normaliser, {"size": 2}, "size"),
    (Periodic, {"action_size": 2, "period": 9} | RANGE, "action_size period harmonics goal_size action_range"),
    (Task, {"steps": 4}, "steps interval"),
    (Walk, {"steps": 4}, "steps shove interval"),
    (Steer, {"steps": 4, "speed": 0.5, "interval": 2}, "steps speed interval changes shove"),
    (Trot, {"steps": 4}, "steps least most"),
    (FollowPath, {"steps": 4}, "steps reach period dimensions"),
]
SHAPES = [
    (Box, {"low": [0.1, 0.1], "high": [0.3, 0.3]}),
    (Sphere, {"centre": [0.5, 0.5], "radius": 0.1}),
    (Capsule, {"start": [0.3, 0.5], "end": [0.6, 0.4], "radius": 0.1}),
    (Cylinder, {"start": [0.3, 0.5], "end": [0.6, 0.4], "radius": 0.1}),
    (HalfSpace, {"point": [0.5, 0.1], "normal": [0.1, 1.0]}),
    (Silhouette, {"path": CAT, "low": [0.1, 0.1], "high": [0.3, 0.3]}),
]
IN_MESSAGES = {"points": "default_x", "positions": "default_x", "particles": "default_x"}


def numeric_arguments(kind, samples):
    signature = inspect.signature(kind.__init__).parameters
    yield from ((name, value) for name, value in samples.items() if name not in signature)
    for name, declared in (item for item in signature.items() if item[1].kind != item[1].VAR_KEYWORD):
        value = samples.get(name, declared.default)
        if name not in (*NOT_NUMBERS, "self") and not isinstance(value, bool) and samples.get(name, 0) is not None:
            assert value not in (None, declared.empty), f"Give {kind.__name__}({name}) a sample."
            yield name, value


def cases(has_gradient):
    return [
        pytest.param(kind, samples, name, value, id=f"{kind.__name__}-{name}")
        for kind, samples, fixed in TABLE
        for name, value in numeric_arguments(kind, samples)
        if (name not in fixed.split()) == has_gradient
    ]


def holding(value, wrap):
    """`value` with its last number wrapped, and that tensor."""
    if not isinstance(value, list | tuple):
        return (tensor := wrap(torch.tensor(float(value)))), tensor
    last, tensor = holding(value[-1], wrap)
    return [*value[:-1], last], tensor


def whole(value, wrap):
    return (tensor := wrap(torch.tensor(value, dtype=torch.float32))), tensor


def build(kind, samples, **changes):
    return kind(**{name: value for name, value in samples.items() if value is not None} | changes)


def test_the_table_has_every_public_class():
    public = {getattr(module, name) for module in (simulators, controllers, vision) for name in module.__all__}
    left = set(filter(inspect.isclass, public)) - {row[0] for row in (*TABLE, *SHAPES)}
    left -= {simulators.FromScene, simulators.Scene}  # which are only subclassed
    # These have tests of their own.
    assert left == {controllers.Trainer, controllers.ActorCritic, controllers.ILQR, Classifier, Tool}


@pytest.mark.parametrize(("kind", "samples", "name", "value"), cases(has_gradient=True))
def test_a_physical_parameter_keeps_its_gradient(kind, samples, name, value):
    plain = build(kind, samples)
    expected = plain.parameter_values()[name]
    for form in (whole, holding):
        argument, learned = form(value, nn.Parameter)
        module = build(kind, samples, **{name: argument})
        assert [id(parameter) for parameter in module.parameters()] == [id(learned)]

        argument, tensor = form(value, torch.Tensor.requires_grad_)
        with pytest.raises(ValueError, match=f"{name} requires a gradient.*parameters="):
            build(kind, samples, **{name: argument})

        for values, source in (
            (module.parameter_values(), learned),
            (plain.parameter_values({name: argument}), tensor),
        ):
            close(values[name], expected, 1e-6)
            assert (torch.autograd.grad(values[name].sum(), source)[0] == 1).all()


@pytest.mark.parametrize(("kind", "samples", "name", "value"), cases(has_gradient=True))
def test_a_whole_number_makes_no_integer_parameter(kind, samples, name, value, monkeypatch):
    monkeypatch.setattr(kind, "check_parameters", lambda *_: None)  # few stay in range when rounded
    module = build(kind, samples, **{name: torch.tensor(value).round().long()})
    fraction = torch.full(np.shape(value), 0.25)
    close(module.parameter_values({name: fraction})[name][0], fraction)


@pytest.mark.parametrize(("kind", "samples", "name", "value"), cases(has_gradient=False))
def test_an_argument_without_a_gradient_refuses_one(kind, samples, name, value):
    word = IN_MESSAGES.get(name, "width" if kind in (MLP, Actor) and name in NETWORK else name.removeprefix("clock_"))
    for form in (whole, holding):
        for wrap in (nn.Parameter, torch.Tensor.requires_grad_):
            with pytest.raises((ValueError, TypeError), match=word):
                build(kind, samples, **{name: form(value, wrap)[0]})
    if np.asarray(value).dtype.kind == "i" and name != "gauges":  # which go to the nearest cell
        with pytest.raises((ValueError, TypeError), match=word):
            build(kind, samples, **{name: (np.asarray(value) + 0.25).tolist()})


@pytest.mark.parametrize(
    ("kind", "samples", "name"),
    [(kind, samples, name) for kind, samples in SHAPES for name in samples if name != "path"],
)
def test_a_shape_refuses_a_gradient_where_it_would_be_lost(kind, samples, name):
    points = torch.rand(200, 2)
    for form in (whole, holding):
        shape = kind(**samples | {name: form(samples[name], nn.Parameter)[0]})
        assert torch.equal(shape.contains(points), kind(**samples).contains(points))
        uses = [lambda shape: shape.fill(0.05)] * (kind is not HalfSpace)
        uses += [lambda shape: MPM(PAIR, obstacles=[shape])] * (kind is not Silhouette)
        for use in uses:
            with pytest.raises(ValueError, match=f"{name} of a {kind.__name__} requires a gradient"):
                use(shape)
            with torch.no_grad():
                use(shape)


def test_an_obstacle_with_an_outline_of_its_own_is_refused():
    class Ring(Sphere):
        def contains(self, points):
            return super().contains(points) & ~Sphere(self.centre, self.radius / 2).contains(points)

    ring = Ring((0.5, 0.5), 0.2)
    assert len(ring.fill(0.01)) == pytest.approx(0.75 * np.pi * 400, rel=0.02)
    with pytest.raises(TypeError, match=r"obstacles\[0\] overrides contains"):
        MPM(PAIR, obstacles=[ring])


@dl.stage
def grow(now, next, p, i):
    next.x[i] = now.x[i] * p.k + p.action[i]


def grower(**changes):
    made = {"state": {"x": [1.0, 2.0]}, "parameters": {"k": 2}, "action_size": 2, "dtype": torch.float64}
    return dl.Simulator(stages=[grow.over(2)], **made | changes)


IMAGE = torch.zeros(1, 1, 4, 4)


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("limit", lambda g: grower(limit=g)),
        ("default_x", lambda g: grower(state={"x": [1.0, g]})),
        ("Option mode", lambda g: grower(options={"mode": (1, g)})),
        ("table", lambda g: grower().register_constant("table", [1.0, g])),
        ("spacing", lambda g: Box((0, 0), (9, 9)).fill(g)),
        ("mass", lambda g: MassSpring.from_scene("walker", mass=[2 * g])),
        ("steps", lambda g: dl.rollout(sim := grower(), sim.initial_state(), g)),
        ("clock", lambda g: dl.rollout(sim := grower(), sim.initial_state().replace(clock=g), 1)),
        ("batch", lambda g: controllers.Trainer(grower(), MLP(2, 2), Walk(2), batch=g)),
        ("clip", lambda g: controllers.Trainer(grower(), MLP(2, 2), Walk(2)).train(1, clip=g)),
        ("decay", lambda g: controllers.Trainer(grower(), MLP(2, 2), Walk(2)).train(1, decay=g)),
        ("tolerance", lambda g: dl.gradcheck(torch.sin, IMAGE, tolerance=g)),
        ("crop_pct", lambda g: Classifier(nn.Flatten(), crop_pct=g)),
        ("footprint", lambda g: morphology.grey_erosion(IMAGE, footprint=[[1, g]])),
        ("footprint", lambda g: morphology.Morphology(morphology.grey_erosion, (1, 2), footprint=[[1, g]])),
        ("cval", lambda g: morphology.grey_erosion(IMAGE, 3, mode="constant", cval=g)),
        ("softness", lambda g: morphology.Morphology(morphology.grey_erosion, 3, softness=g)(IMAGE)),
    ],
)
def test_other_arguments_refuse_a_gradient(name, use):
    with pytest.raises((ValueError, TypeError), match=name):
        use(nn.Parameter(torch.tensor(1.0)))


@pytest.mark.parametrize(
    ("use", "slope"),
    [
        (lambda sim, start, g: dl.rollout(sim, sim.initial_state(x=[1.0, g]), 2).x[-1], 4),
        (lambda sim, start, g: dl.rollout(sim, sim.initial_state(x=[torch.stack([g, g]), (0, g)]), 1).x[-1], 6),
        (lambda sim, start, g: dl.rollout(sim, start.replace(x=[[1.0, g]]), 2).x[-1], 4),
        (lambda sim, start, g: dl.rollout(sim, start, 2, parameters={"k": [g]}).x[-1], 2 * 0.5 * 3),
        (lambda sim, start, g: dl.rollout(sim, start, 2, actions=[g.expand(1, 2), [[0, g]]]).x[-1], 2 * 2 + 1),
        (lambda sim, start, g: dl.rollout(sim, start, 1, policy=lambda s: s[:, 2:], goal=[[g, 3 * g]]).x[-1], 4),
        (lambda sim, start, g: sim(start, [[g, g]]).x, 2),
        (lambda sim, start, g: morphology.grey_dilation(IMAGE, structure=[[0, g]]), 16),
        (lambda sim, start, g: Classifier(nn.Flatten(), mean=(0, 0, g))(IMAGE.expand(1, 3, 4, 4)), -16),
    ],
)
def test_a_tensor_in_a_list_keeps_its_gradient(use, slope):
    sim, g = grower(), leaf(0.5)
    close(torch.autograd.grad(use(sim, sim.initial_state(), g).sum(), g)[0], slope)


def test_lists_compile_whole():
    sim, g, k = grower(), leaf(0.5), nn.Parameter(leaf(1.5))
    table = Electric(electrodes=[[1.0, k]], dtype=torch.float64)

    def loss():
        grown = dl.rollout(sim, sim.initial_state(x=[1.0, g]), 2, parameters={"k": [g]}).x.sum()
        return grown + dl.rollout(table, table.initial_state(), 3, actions=[[[g]]] * 3).x.sum()

    assert_compiles(loss, [g, k], "aot_eager")


@pytest.mark.parametrize("value", [2.7, [2.7], torch.tensor(2.7), leaf(2.0), [leaf(2.0)], 2**31, torch.nan])
def test_an_integer_is_never_rounded(value):
    sim = grower(parameters={"k": torch.tensor(2)}, state={"x": [1.0, 2.0], "turns": torch.tensor(0)})
    with pytest.raises(ValueError, match="k holds whole numbers"):
        sim.parameter_values({"k": value})
    with pytest.raises(ValueError, match="turns holds whole numbers"):
        sim.initial_state(turns=value)
    assert sim.parameter_values({"k": 3.0})["k"].tolist() == sim.initial_state(turns=[3]).turns.tolist() == [3]


@pytest.mark.parametrize("value", [torch.tensor(1j), [1, torch.tensor(1j)], np.array([1j]), [[1], leaf([1, 2])], "1"])
def test_what_is_no_array_of_real_numbers_is_refused(value):
    with pytest.raises(TypeError, match="mass must be a number"):
        as_tensor("mass", value, torch.float64, torch.device("cpu"))


@given(arrays.array_shapes(max_dims=4, min_side=2, max_side=3), st.randoms(use_true_random=False))
def test_any_nesting_converts_to_the_same_values_and_gradients(shape, random):
    source, weights = leaf(torch.randn(shape)), torch.randn(shape, dtype=torch.float64)
    kept = torch.zeros(shape)

    def nested(index):
        form = random.choice(["tensor", "array", "number", list, tuple, list, tuple])
        if form == "tensor":
            kept[index] = 1
            return source[index]
        if isinstance(form, str) or len(index) == len(shape):
            return (
                source[index].detach().numpy()
                if form == "array" and len(index) < len(shape)
                else source[index].tolist()
            )
        return form(nested((*index, place)) for place in range(shape[len(index)]))

    found = as_tensor("x", nested(()), torch.float64, torch.device("cpu"))
    close(found, source, 0)
    close(torch.autograd.grad((found * weights).sum() + 0 * source.sum(), source)[0], kept * weights)


class TestParameterInAList:
    @pytest.fixture
    def table(self):
        return Electric(electrodes=[[0.1, nn.Parameter(leaf(-1.0))]], damping=0)

    @staticmethod
    def end(table):
        return dl.rollout(table, table.initial_state(), 20, actions=torch.ones(20, 1, 1)).x[-1, 0, 0, 1]

    def test_it_trains(self, table):
        wanted = self.end(Electric(electrodes=[[0.1, -1.3]], damping=0, dtype=torch.float64))
        optimiser = torch.optim.LBFGS(table.parameters(), line_search_fn="strong_wolfe", tolerance_change=0)

        def loss():
            optimiser.zero_grad()
            (error := (self.end(table) - wanted).square()).backward()
            return error.detach()

        optimiser.step(loss)
        close(table.electrodes, [[0.1, -1.3]], 1e-4)

    def test_gradcheck_sees_it_as_part_of_the_whole(self, table):
        errors = dl.gradcheck(table, table.initial_state(), 3, actions=[[[leaf(1.0)]]] * 3)
        assert [name for name in errors if "electrodes" in name] == ["parameters.electrodes"]

    def test_copies_have_their_own(self, table):
        for twin in (copy.deepcopy(table), pickle.loads(pickle.dumps(table)), copy.deepcopy(table).float()):
            next(twin.parameters()).data += 3
            close(twin.electrodes, [[0.1, 2]], 1e-6)
        close(table.electrodes, [[0.1, -1]])

    def test_stored_values_go_both_ways_with_a_plain_simulator(self, table):
        plain = Electric(electrodes=[[0.2, 5.0]], dtype=torch.float64)
        table.load_state_dict(plain.state_dict())
        close(table.electrodes, [[0.2, 5]])
        next(table.parameters()).data += 1
        plain.load_state_dict(table.state_dict(), strict=False)
        close(plain.electrodes, [[0.2, 6]])

    def test_it_is_not_replaced_unnoticed(self, table):
        with pytest.raises(TypeError, match=r"electrodes\[0\]\[1\]"):
            table.electrodes = torch.zeros(1, 2)

    def test_one_may_serve_several_places(self):
        mass = nn.Parameter(torch.tensor([2.0]))
        for masses in ([mass, mass], nn.ParameterList([mass, mass])):
            robot = MassSpring(PAIR, mass=masses)
            assert len(list(robot.parameters())) == 1
            close(torch.autograd.grad(robot.mass.sum(), mass)[0], [2])


def test_a_buffer_that_became_a_parameter_changes_precision():
    table = Electric(mass=0.1)
    table.mass = nn.Parameter(table.mass)
    assert table.double().mass.dtype == torch.float64

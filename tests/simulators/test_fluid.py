"""`Fluid` under the contract, against an independent reference, and with what a user may get wrong."""

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import difflab as dl
from difflab.program.state import fields_of
from difflab.simulators import Fluid
from difflab.vision import VolumeRenderer
from tests.contract import SimulatorContract
from tests.helpers import close, leaf
from tests.simulators.fluid_reference import NAMES, Reference

CHANNEL = {"left": "inflow", "right": "open", "top": "no-slip", "bottom": "no-slip"}


def keywords_for(shape, boundary, seed=0):
    """With every parameter in play."""
    generator, axes = torch.Generator().manual_seed(seed), len(shape)

    def draw(*sizes):
        return torch.rand(sizes, generator=generator, dtype=torch.float64)

    velocities = {}
    for axis, pair in enumerate(NAMES[-axes:]):
        for name, inward in zip(pair, (1, -1), strict=True):
            if boundary.get(name) in ("no-slip", "inflow"):
                profile = 0.2 * draw(*shape[:axis], *shape[axis + 1 :], axes)
                profile[..., axis] *= inward * (boundary[name] == "inflow")
                velocities[name] = profile.tolist()
    return {
        "viscosity": 0.03,
        "boundary": boundary,
        "wall_velocity": velocities,
        "solid": (0.02 + 0.85 * draw(*shape) ** 6).tolist(),
        "force": (0.004 * draw(*shape, axes) - 0.002).tolist(),
        "buoyancy": 0.01,
        "source": (0.01 * draw(*shape)).tolist(),
        "fans": (draw(2, axes) * torch.tensor(shape)).tolist(),
        "fan_radius": 1.5,
    }


def random_fields(sim, batch):
    fields = {
        name: torch.randn_like(field.cpu().double()) for name, field in fields_of(sim.initial_state(batch)).items()
    }
    return {name: field.sigmoid() if name == "density" else 0.1 * field for name, field in fields.items()}


class Contract(SimulatorContract):
    steps, single_tolerance, substeps, actuated = 20, 1e-2, 1, False
    _known = None, None

    def make(self, **placement):
        options = {"substeps": self.substeps, "actuated": self.actuated}
        return Fluid(self.shape, **keywords_for(self.shape, self.boundary), **options, **placement)

    def renderer(self, sim):
        camera = VolumeRenderer(12, dtype=sim.dtype, device=sim.device)
        return lambda state: camera(state.density.view(-1, *(1, *self.shape)[-3:]))

    def start(self, sim, batch):
        return random_fields(sim, batch)

    def actions(self, sim, batch):
        return 0.02 * super().actions(sim, batch)

    def reference(self, sim, state, action, p):
        if self._known[0] is not p:
            self._known = p, Reference(self.shape, self.boundary, p, sim.substeps)
        return self._known[1].step(state, action)


class TestChannel(Contract):
    compiles_slowly = True
    shape, boundary, substeps = (7, 18), CHANNEL, 3


@pytest.mark.slow
class TestSealed(Contract):
    shape, boundary, substeps = (17, 19), {"left": "periodic", "right": "periodic", "top": "no-slip"}, 2


@pytest.mark.slow
class TestInThreeDimensions(Contract):
    shape, substeps = (3, 5, 6), 3
    boundary = {"front": "periodic", "back": "periodic", "top": "open", "bottom": "inflow", "left": "no-slip"} | {
        "right": "open"
    }


@st.composite
def boxes(draw, axes):
    shape, boundary = tuple(draw(st.integers(1, 11 if axes == 2 else 5)) for _ in range(axes)), {}
    kinds = st.sampled_from(["open", "walled", "no-slip", "inflow"])
    for pair in NAMES[-axes:]:
        boundary |= dict(zip(pair, draw(st.just(("periodic",) * 2) | st.tuples(kinds, kinds)), strict=True))
    if "open" not in boundary.values():
        boundary = {name: "no-slip" if kind == "inflow" else kind for name, kind in boundary.items()}
    return shape, boundary


def assert_equals_the_reference(shape, boundary, steps):
    contract = Contract()
    contract.shape, contract.boundary, contract.steps, contract.actuated = shape, boundary, steps, True
    sim = contract.make(dtype=torch.float64)
    values = {name: value.expand(2, *value.shape[1:]) for name, value in sim.parameter_values().items()}
    contract.reference_tolerance = 1e-8
    contract.test_values_and_gradients_match_plain_torch(
        sim, {**random_fields(sim, 2), "actions": contract.actions(sim, 2), **values}
    )


@pytest.mark.slow
@pytest.mark.parametrize("axes", [2, 3])
@settings(max_examples=20, phases=[Phase.generate])
@given(st.data())
def test_any_sides_of_any_box_equal_the_reference(axes, data):
    assert_equals_the_reference(*data.draw(boxes(axes)), steps=2)


def test_three_dimensions_equal_the_reference():
    assert_equals_the_reference(TestInThreeDimensions.shape, TestInThreeDimensions.boundary, steps=2)


def ball(shape, radius, sharpness=1e9):
    places = torch.cartesian_prod(*(torch.arange(side) - side / 2.1 for side in shape)).view(*shape, -1)
    return (sharpness * (radius - places.double().norm(dim=-1)) + 0.5).clamp(0, 1)


@pytest.mark.parametrize(
    ("shape", "boundary", "solid"),
    [
        ((14, 22), CHANNEL, "sharp"),
        pytest.param((24, 40), CHANNEL, "cut", marks=pytest.mark.slow),
        pytest.param((20, 20), {"top": "no-slip"}, "sharp", marks=pytest.mark.slow),
        pytest.param((10, 11, 14), CHANNEL, "cut", marks=pytest.mark.slow),
    ],
)
def test_every_gradient_over_a_hundred_steps_round_a_solid(shape, boundary, solid):
    """Shares of exactly 0 and 1 can move only one way, and a cell that is all solid has no pressure of its own."""
    sim = Fluid(shape, **keywords_for(shape, boundary) | {"solid": ball(shape, 3.2, 1e9 if solid == "sharp" else 1)})
    assert (sim.solid.min(), sim.solid.max()) == (0, 1)
    actions = 0.02 * torch.randn(100, 1, sim.action_size)
    errors = dl.gradcheck(sim, sim.initial_state(**random_fields(sim, 1)), 100, actions=actions, every=25)
    assert {"parameters.solid", "parameters.viscosity", "parameters.top_velocity"} <= errors.keys()


def test_a_clear_fluid_at_rest_has_gradients():
    dl.gradcheck(Fluid((7, 18), viscosity=0.05, boundary="no-slip"), steps=5)


@pytest.mark.parametrize("scale", [1e-25, 1e-12, 1e20])
def test_a_gradient_is_right_however_small_or_large_the_loss(scale):
    sim = Fluid((7, 18), viscosity=0.05, boundary="no-slip")
    velocity, weights = leaf(0.1 * torch.randn(7, 18, 2)).float(), torch.randn(7, 18, 2)
    loss = (dl.rollout(sim, sim.initial_state(velocity=velocity), 5).velocity[-1] * weights).sum()
    found, expected = (torch.autograd.grad(factor * loss, velocity, retain_graph=True)[0] for factor in (scale, 1))
    close(found / scale, expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("loss", [torch.sum, lambda field: field.square().sum()])
@pytest.mark.parametrize("field", ["pressure", "velocity"])
def test_a_sealed_box_converges_backwards_where_rounding_is_all_that_is_left(field, loss):
    """The pressure's sum is always 0, and the kinetic energy's gradient has no divergence."""
    found = []
    for dtype in (torch.float32, torch.float64):
        sim = Fluid(96, viscosity=0.1, boundary="no-slip", wall_velocity={"top": (0, 0.5)}, dtype=dtype)
        viscosity = torch.tensor([0.1], dtype=dtype, requires_grad=True)
        path = dl.rollout(sim, sim.initial_state(), 5, parameters={"viscosity": viscosity})
        found.append(float(torch.autograd.grad(loss(getattr(path, field)[-1]), viscosity)[0]))
    assert found[0] == pytest.approx(found[1], rel=1e-3, abs=1e-2)


def test_a_network_adds_a_force_at_each_step():
    sim = Fluid((7, 18), viscosity=0.03, boundary=CHANNEL, wall_velocity={"left": (0, 0.2)}, actuated=True)

    class Force(torch.nn.Conv2d):
        def forward(self, velocity):
            return 0.01 * super().forward(velocity.movedim(-1, 1)).movedim(1, -1).flatten(1)

    errors = dl.gradcheck(sim, steps=5, policy=Force(2, 2, 3, padding=1), observe=lambda state: state.velocity)
    assert "policy.weight" in errors


def test_a_sides_velocity_and_the_viscosity_can_be_learned():
    speed, viscosity = torch.nn.Parameter(torch.tensor(0.2)), torch.nn.Parameter(torch.tensor(0.05))
    sim = Fluid((7, 18), viscosity=viscosity, boundary=CHANNEL, wall_velocity={"left": (0, speed)})
    dl.rollout(sim, sim.initial_state(), 3).right_outflow[-1].sum().backward()
    assert len(list(sim.parameters())) == 2
    assert (speed.grad, viscosity.grad) == (pytest.approx(7, rel=1e-4), pytest.approx(0, abs=1e-4))


def test_a_flipped_mask_without_a_batch_axis_is_taken():
    mask, profile = torch.rand(7, 18).numpy() > 0.9, torch.linspace(0, 0.2, 7)[:, None] * torch.tensor([0, 1])
    built = Fluid((7, 18), boundary=CHANNEL, wall_velocity={"left": profile}, solid=mask[::-1])
    plain = Fluid((7, 18), boundary=CHANNEL, wall_velocity={"left": (0, 0.2)})
    given = {"left_velocity": profile[None], "solid": mask[::-1]}
    close(
        dl.rollout(plain, plain.initial_state(), 1, parameters=given).velocity[-1],
        built(built.initial_state()).velocity,
    )


def test_an_outlet_starts_with_the_stream():
    sim = Fluid((7, 18), boundary={"left": "inflow", "right": "open"}, wall_velocity={"left": (0, 0.3)})
    start = sim.initial_state(velocity=torch.tensor([0, 0.3]).expand(7, 18, 2))
    end = sim(start)
    close(end.velocity, start.velocity, 1e-6)
    assert end.pressure.abs().max() < 1e-6
    assert not sim.initial_state(velocity=start.velocity, right_outflow=torch.zeros(7)).right_outflow.any()


def test_a_step_that_is_too_fast_equals_one_with_more_substeps():
    wind, found = torch.tensor([1.0, 1.5]).expand(7, 18, 2), []
    for substeps, velocity in ((None, torch.stack([0.1 * wind, wind])), (8, wind)):
        solid = torch.nn.Parameter(0.7 * ball((7, 18), 2, 1))
        sim = Fluid((7, 18), viscosity=0.05, solid=solid, substeps=substeps)
        end = dl.rollout(sim, sim.initial_state(velocity=velocity), 3, checkpoint=2)[-1]
        found.append([end.velocity[-1], end.solid_force[-1], *torch.autograd.grad(end.solid_force[-1].sum(), solid)])
    for refined, expected in zip(*found, strict=True):
        close(refined, expected, 1e-9)


def test_a_speed_beyond_all_substeps_is_refused():
    sim, wind = Fluid((7, 18)), torch.tensor([0, 1e4]).expand(7, 18, 2)
    with pytest.raises(dl.SimulationError, match=r"step 1, in environment 1, .* lower speeds"):
        sim(sim.initial_state(velocity=torch.stack([0 * wind, wind])))


def test_substeps_follow_what_is_known_beforehand():
    assert Fluid(8).substeps == Fluid(8, viscosity=0.3).substeps == 1
    assert Fluid(8, viscosity=0.64).substeps == 3
    assert Fluid((8, 8, 8), viscosity=0.3).substeps == 2
    assert Fluid(8, boundary=CHANNEL, wall_velocity={"left": (0, 1)}).substeps == 2
    with pytest.raises(ValueError, match=r"0\.5 is unstable .* substeps=2"):
        dl.rollout(sim := Fluid(8), sim.initial_state(), 1, parameters={"viscosity": 0.5})


def test_an_inflow_with_no_way_out_is_named():
    sim = Fluid((7, 18), boundary=CHANNEL, wall_velocity={"left": (0, 0.2)})
    solid = torch.zeros(2, 7, 18)
    solid[1, :, 8] = 1
    with pytest.raises(ValueError, match="no way out"):
        dl.rollout(sim, sim.initial_state(2), 1, parameters={"solid": solid})


def test_each_sealed_region_may_let_out_what_it_lets_in():
    solid, speeds = torch.zeros(7, 18).index_fill(0, torch.tensor([3]), 1), torch.linspace(0.1, 0.3, 7)
    stream = torch.stack([0 * speeds, speeds], dim=-1).double()
    sides = {"boundary": {"left": "inflow", "right": "inflow"}, "wall_velocity": {"left": stream, "right": stream}}
    sim = Fluid((7, 18), viscosity=0.05, solid=solid, **sides)
    nearly = {"right_velocity": stream * (1 + 1e-4 * torch.tensor([1, 1, 1, 0, -1, -1, -1]))[:, None]}
    velocity = dl.rollout(sim, sim.initial_state(), 3, parameters=nearly).velocity[-1, 0]
    close(velocity[:3, :, 1].sum(0), stream[:3, 1].sum().expand(18), 1e-4)
    with pytest.raises(ValueError, match="no way out"):
        dl.rollout(sim, sim.initial_state(), 3, parameters={"right_velocity": stream.flip(0)})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"size": (4, 4, 4, 4)}, "size must be n"),
        ({"size": (2000, 2000, 2000)}, "at most"),
        ({"boundary": "noslip"}, "Choose from: periodic, walled, no-slip, open"),
        ({"boundary": {"front": "open"}}, "side of a 2-D fluid"),
        ({"boundary": {"left": "periodic"}}, "must both be"),
        ({"boundary": CHANNEL}, "Give its velocity"),
        ({"boundary": {"left": "inflow"}, "wall_velocity": {"left": (0, 0.1)}}, "no way out"),
        ({"wall_velocity": {"top": (0, 0.1)}}, "has no velocity"),
        ({"boundary": "no-slip", "wall_velocity": {"top": (0.1, 0)}}, "Rows come before columns"),
        ({"boundary": "no-slip", "wall_velocity": {"top": 0.1}}, r"top_velocity must have shape \(2,\)"),
        ({"boundary": "no-slip", "wall_velocity": (0, 0.1)}, "dict by side"),
        ({"solid": torch.full((8, 8), 255)}, "between 0 and 1"),
        ({"solid": torch.zeros(8, 9)}, r"shape \(8, 8\)"),
        ({"viscosity": -1}, "at least 0"),
        ({"viscosity": 1e4}, "Lengths are in cells"),
        ({"fans": [[1, 2, 3]]}, "row, column"),
        ({"tolerance": 0}, "greater than 0"),
    ],
)
def test_what_is_refused(keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Fluid(**{"size": 8, **keywords})

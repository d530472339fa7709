import itertools
import math
import random

import pytest
import torch
from torch import nn

import difflab as dl
from difflab.drawing import film
from difflab.simulators import MPM, Box, Capsule, Cylinder, HalfSpace, Sphere, Tool, shape_distance
from difflab.simulators.mpm import mass_properties, outlines, shapes, solids
from tests.helpers import close
from tests.simulators import mpm_cases, test_mpm

DIMENSIONS = pytest.mark.parametrize("d", [2, pytest.param(3, marks=pytest.mark.slow)])


class Contract(test_mpm.Contract):
    """A soft, driven tool pushes sand, liquid and plasticine against a thin wall, while a free box lands on them."""

    kinds, steps = ("sand", "liquid", "plastic"), 100

    def make(self, **placement):
        def at(*point):
            return list(point[: self.dimension])

        x = Box(at(0.35, 0.13, 0.44), at(0.6, 0.28, 0.56)).fill(1 / 32)
        self.materials = [self.kinds[i * 3 // len(x)] for i in range(len(x))]
        spread = 1 + 0.2 * torch.rand(3, len(x), generator=torch.Generator().manual_seed(0))
        pusher = [
            Sphere(at(0.29, 0.2, 0.51), 0.06),
            Capsule(at(0.3, 0.21, 0.45), at(0.32, 0.26, 0.52), 0.03),
            Cylinder(at(0.31, 0.14, 0.52), at(0.32, 0.18, 0.56), 0.03),
        ]
        tilt = 0.05 if self.dimension == 2 else (0.02, 0.1, 0.05)
        free = Box(at(0.44, 0.3, 0.45), at(0.55, 0.35, 0.55))
        return MPM(
            x.tolist(),
            grid=16,
            material=self.materials,
            density=spread[0].tolist(),
            friction_angle=(0.5 * spread[1]).tolist(),
            viscosity=(0.01 * spread[2]).tolist(),
            gravity=at(0.3, -2, 0.1),
            damping=0.3,
            obstacles=[Box(at(0.605, 0, 0), at(0.61, 0.2, 1))],
            obstacle_friction=0.2,
            tools=[
                Tool(pusher, softness=0.03, friction=0.4, pivot=at(0.28, 0.2, 0.5)),
                Tool([free], density=2, angle=tilt, pivot=at(0.5, 0.33, 0.49), softness=0.01),
            ],
            dt=0.004,
            substeps=2,
            **placement,
        )

    def start(self, sim, batch):
        fields = super().start(sim, batch) | {"tool_v": 0.05 * torch.randn(batch, *sim.default_tool_v.shape).double()}
        return fields | {"tool_spin": 0.5 * torch.randn(batch, *sim.default_tool_spin.shape).double()}

    def actions(self, sim, batch):
        return 0.2 * super().actions(sim, batch) + 0.1 * torch.eye(sim.action_size)[0]


@pytest.mark.slow
class TestFlat(Contract):
    dimension = 2


@pytest.mark.slow
class TestSolid(Contract):
    dimension, steps = 3, 51


def lump(d, tools, material="plastic", **keywords):
    keywords = {"grid": 16, "gravity": 0, "dt": 0.004, "substeps": 2, "dtype": torch.float64} | keywords
    return MPM(Sphere([0.5] * d, 0.11).fill(1 / 32), material=material, tools=tools, **keywords)


def momenta(sim, path):
    """Linear and angular, of the particles and one free tool whose pivot is its centre of mass."""
    kit, d = sim._toolkit, path.x.shape[3]
    x, v, centre, speed = path.x[:, 0], path.v[:, 0], path.tool_x[:, 0, 0], sim.tool_mass[0] * path.tool_v[:, 0, 0]
    turning = torch.einsum("p,tpij->tij", sim.mass, v[..., None] * x[:, :, None] + path.C[:, 0] / (4 * sim.grid**2))
    turning = turning + speed[..., None] * centre[:, None]
    kinds, ends, radii = shapes.described("", sim.tools[0].shape, d)
    inertia = (
        sim.tool_density[0] * mass_properties.bulk(kinds, solids.pieces_of(kinds, ends, radii), kit.owners).inertia
    )
    if d == 2:
        angular = (turning - turning.mT)[:, 1, 0] + inertia[0, 0] * path.tool_spin[:, 0, 0]
    else:
        R = outlines.rotations(path.tool_quaternion[:, 0, 0])
        angular = (turning - turning.mT)[:, [2, 0, 1], [1, 2, 0]]
        angular = angular + (R @ inertia[0, 0] @ R.mT @ path.tool_spin[:, 0, 0, :, None])[..., 0]
    return torch.einsum("p,tpi->ti", sim.mass, v) + speed, angular


@DIMENSIONS
@pytest.mark.parametrize("density", [0.02, 3])
def test_a_free_tool_and_the_material_keep_their_momentum(d, density):
    hammer = [
        Capsule([0.3, 0.45, 0.5][:d], [0.3, 0.6, 0.53][:d], 0.03),
        Box([0.2, 0.45, 0.48][:d], [0.27, 0.5, 0.55][:d]),
    ]
    sim = lump(d, [Tool(hammer, density=density, softness=0.02)])
    start = sim.initial_state(tool_v=[[0.4, 0.05, 0.02][:d]], tool_spin=[1.0] if d == 2 else [[0.5, -1, 2]])
    path = dl.rollout(sim, start, 150)
    linear, angular = momenta(sim, path)
    assert (path.tool_v[-1] - path.tool_v[0]).norm() > 0.1
    assert (linear - linear[0]).abs().max() < 1e-13 * linear[0].norm()
    close(angular, angular[0].expand_as(angular), 1e-9 if d == 2 else 1e-4)  # in 3-D, the barrier shifts a particle
    # The force is the mean over a step's substeps, so its sum is the whole change.
    close(sim.dt * path.tool_force.sum(0), sim.tool_mass[0] * (path.tool_v[-1] - path.tool_v[0]), 1e-10)


@DIMENSIONS
@pytest.mark.slow
def test_every_new_gradient_holds_over_200_steps_in_contact(d):
    """In each step, the driven tool touches the material, and the free ones touch it or the floor."""
    contract = type("Scene", (Contract,), {"dimension": d})()
    made = contract.make(dtype=torch.float64)
    roller = Tool(Cylinder([0.7, 0.17, 0.4][:d], [0.71, 0.3, 0.55][:d], 0.04), density=1.5)
    sim = MPM(
        made.default_x,
        grid=16,
        material=contract.materials,
        viscosity=0.01,
        tools=[*made.tools, roller],
        gravity=4,
        dt=0.002,
        dtype=torch.float64,
    )
    actions = 0.05 * torch.randn(200, 1, sim.action_size).double() + 0.1 * torch.eye(sim.action_size)[0]
    assert dl.rollout(sim, sim.initial_state(), 200, actions=actions).tool_force[1:, 0, 0].norm(dim=1).min() > 0
    errors = dl.gradcheck(sim, sim.initial_state(), 200, actions=actions, every=200)
    new = "tool_ends", "tool_radius", "tool_friction", "tool_softness", "tool_density", "viscosity", "friction_angle"
    assert {"actions", "state.tool_x", f"state.{sim._toolkit.turn}", *(f"parameters.{n}" for n in new)} <= errors.keys()


def test_the_gradient_to_a_tools_size_is_the_slope_of_large_changes_too():
    """Contact at nodes would give steps, and a gradient that is true only between them."""
    radius = nn.Parameter(torch.tensor(0.06, dtype=torch.float64))
    sim, actions = lump(2, [Tool(Sphere((0.28, 0.5), radius))], damping=5), torch.tensor([0.2, 0, 0]).expand(150, 1, 3)

    def pushed(**parameters):
        return dl.rollout(sim, sim.initial_state(), 150, actions=actions, parameters=parameters).x[-1, 0, :, 0].mean()

    pushed().backward()
    assert float(radius.grad) == pytest.approx(
        float(pushed(tool_radius=[0.07]) - pushed(tool_radius=[0.05])) / 0.02, rel=0.1
    )


@pytest.mark.parametrize("softness", [0, 0.2])
def test_only_a_soft_tool_has_a_gradient_before_it_touches(softness):
    sim = lump(2, [Tool(Sphere((0.2, 0.5), 0.06), softness=softness)])
    actions, place = torch.zeros(30, 1, 3, requires_grad=True), sim.default_tool_x.clone().requires_grad_()
    dl.rollout(sim, sim.initial_state(tool_x=place), 30, actions=actions).x[-1, 0, :, 0].mean().backward()
    assert torch.sign(actions.grad[:, 0, 0].sum()) == torch.sign(place.grad[0, 0]) == bool(softness)


@DIMENSIONS
@pytest.mark.parametrize("material", ["plastic", "liquid", "sand", "corotated"])
@pytest.mark.parametrize("steps", [50, 500])
def test_tools_that_crush_the_material_to_nothing_blow_nothing_up(d, material, steps):
    jaws = [Tool(Box([0.4, 0.25, 0.4][:d], [0.6, 0.36, 0.6][:d]), friction=1), Tool(Sphere([0.51, 0.73, 0.5][:d], 0.1))]
    sim = lump(d, jaws, material, grid=16, dt=0.004, substeps=1)
    actions = torch.zeros(steps + 100, 1, sim.action_size)
    actions[:steps, 0, [1, 1 + sim.action_size // 2]] = torch.tensor([0.2, -0.2]) / (steps * sim.dt)
    assert dl.rollout(sim, sim.initial_state(), len(actions), actions=actions).v.abs().max() < 2 * math.sqrt(30)


def test_a_driven_tray_feels_the_weight_on_it_and_where_it_is():
    tray = Tool(Box((0.2, 0.37), (0.8, 0.38)), pivot=(0.4, 0.37))
    sim = lump(2, [tray], gravity=5, damping=10, density=3, yield_strain=0.2)
    end = mpm_cases.run(sim, 4)[-1]
    weight = 5 * float(sim.mass.sum())
    assert end.tool_force[0, 0].tolist() == pytest.approx([0, -weight], abs=1e-3 * weight)
    assert float(end.tool_torque) == pytest.approx(-weight * float(end.x[0, :, 0].mean() - 0.4), rel=1e-2)
    close(sim.observe(end)[0, -3:], 0.05 * torch.cat([end.tool_force[0, 0], end.tool_torque[0]]))


def test_muscles_come_first_in_an_action_and_then_each_driven_tool():
    tools = [Tool(Sphere((0.1 + 0.2 * k, 0.9), 0.05), density=density) for k, density in enumerate([None, 1, None])]
    sim = lump(2, tools, muscle=0)
    end = sim(sim.initial_state(), torch.arange(7.0)[None])
    assert (end.tool_v[0].tolist(), end.tool_spin[0].tolist()) == ([[1, 2], [0, 0], [4, 5]], [3, 0, 6])
    assert sim.tool_mass.tolist() == pytest.approx([math.inf, math.pi * 0.05**2, math.inf])
    assert [bound.tolist() for bound in sim.action_range()] == [[-1] + [-math.inf] * 6, [1] + [math.inf] * 6]


@pytest.mark.slow
@pytest.mark.parametrize("density", [0.5, 0.75])
def test_a_box_floats_as_deep_as_archimedes_says(density):
    assert mpm_cases.floating_box(density) == pytest.approx(density, rel=0.05)


@pytest.mark.parametrize(("degrees", "acceleration"), [(0, 0), (20, 0), (35, 0.164)])
def test_a_free_box_rests_or_slides_on_an_obstacle(degrees, acceleration):
    turn = mpm_cases.turning(degrees)
    foot, middle = torch.tensor([0.7, 0.6]), torch.tensor([0.7, 0.6]) + 0.031 * turn[:, 1]
    box = Tool(
        Box((middle - 0.03).tolist(), (middle + 0.03).tolist()), density=1, angle=math.radians(degrees), friction=2
    )
    slope = HalfSpace(foot.tolist(), turn[:, 1].tolist())
    sim = MPM([[0.05, 0.95]], gravity=[0, -2], tools=[box], obstacles=[slope], obstacle_friction=0.5)
    along, above = ((mpm_cases.run(sim, 0.9, 3).tool_x[1:, 0, 0] - foot) @ turn).T
    assert float(along[0] - 2 * along[1] + along[2]) / 0.3**2 / -2 == pytest.approx(acceleration, abs=0.005)
    assert above.tolist() == pytest.approx([0.03] * 3, abs=2e-4)
    assert acceleration or abs(along[2] - along[0]) < 1e-3


def test_free_tools_stop_at_the_floor_the_walls_and_each_other():
    balls = [Tool(Sphere((0.2 + 0.2 * k, 0.3), 0.05), density=1 + k, friction=0) for k in range(2)]
    sim = MPM([[0.95, 0.95]], gravity=[-3, -9], tools=balls)
    close(mpm_cases.run(sim, 2).tool_x[-1, 0], [[0.05, 2 / 64 + 0.05], [0.15, 2 / 64 + 0.05]], 2e-3)


def test_a_state_dict_brings_a_tool_whole_or_is_refused():
    stored, other = (lump(2, [Tool(Sphere(centre, 0.05))]) for centre in ((0.33, 0.5), (0.8, 0.8)))
    other.load_state_dict(stored.state_dict())
    actions = torch.tensor([0.5, 0, 0]).expand(30, 1, 3)
    forces = [dl.rollout(sim, sim.initial_state(), 30, actions=actions).tool_force for sim in (stored, other)]
    assert forces[0].any()
    close(*forces, 0)
    (rod := lump(2, [Tool(Capsule((0.2, 0.2), (0.3, 0.2), 0.05))])).load_state_dict(stored.state_dict())
    with pytest.raises(ValueError, match="other kinds of shape"):
        rod(rod.initial_state())


def bulk_of(kinds, ends, radii):
    return mass_properties.bulk(kinds, solids.pieces_of(kinds, ends, radii), [0] * len(kinds))


def overlapping_shapes(d, draw):
    def shape():
        start, radius = [draw.uniform(0.35, 0.5) for _ in range(d)], draw.uniform(0.04, 0.1)
        end = [place + draw.uniform(0.08, 0.15) for place in start]
        return draw.choice(
            [Box(start, end), Sphere(start, radius), Capsule(start, end, radius), Cylinder(end, start, radius)]
        )

    return [shape() for _ in range(3)]


@pytest.mark.parametrize(("d", "seed"), [*((2, seed) for seed in range(8)), *((3, seed) for seed in range(4))])
def test_a_tools_mass_centre_and_inertia_are_those_of_its_points(d, seed):
    parts = overlapping_shapes(d, random.Random(seed))
    bulk = bulk_of(*shapes.described("", parts, d))
    points = 0.25 + 0.5 * torch.quasirandom.SobolEngine(d).draw(2**18, dtype=torch.float64)
    x = points[torch.stack([part.contains(points) for part in parts]).any(0)]
    second = (x - x.mean(0)).T @ (x - x.mean(0)) / len(x)
    assert float(bulk.volume) == pytest.approx(len(x) / len(points) * 0.5**d, rel=0.004)
    close(bulk.centre[0, 0], x.mean(0), 0.001)
    inertia = second.trace() * torch.eye(3) - second if d == 3 else second.trace()
    close(bulk.inertia[0, 0] / bulk.volume[0, 0], inertia, 0.005)


@DIMENSIONS
def test_the_mass_properties_of_overlapping_shapes_have_the_gradient_of_finite_differences(d):
    kinds, ends, radii = shapes.described("", overlapping_shapes(d, random.Random(d)), d)
    dl.gradcheck(lambda *sizes: torch.cat([part.flatten() for part in bulk_of(kinds, *sizes)[:3]]), ends, radii + 0.01)


def test_a_cross_gains_mass_only_where_it_grows_outside_itself():
    low = nn.Parameter(torch.tensor([0.3, 0.46], dtype=torch.float64))
    cross = Tool([Box(low, (0.7, 0.65)), Box((0.4, 0.35), (0.6, 0.75))], density=2)
    mass = lump(2, [cross]).tool_mass[0]
    assert mass.item() == pytest.approx(2 * (0.2 * 0.19 + 0.2 * 0.4))
    close(torch.autograd.grad(mass, low)[0], [-2 * 0.19, -2 * 0.2])


def test_a_rounded_box_lacks_its_corners_and_a_shape_given_twice_counts_once():
    sim = lump(2, [Tool(Box((0.1, 0.1), (0.3, 0.2)), density=1), Tool([Sphere((0.8, 0.8), 0.1)] * 2, density=1)])
    sim.tool_radius[0] = 0.05
    close(sim.tool_mass, [0.3 * 0.2 - (4 - math.pi) * 0.05**2, math.pi * 0.1**2])


def test_a_scene_file_gives_the_same_tools_as_python(tmp_path):
    (tmp_path / "tools.toml").write_text(
        'format = 1\nsimulator = "mpm"\ngrid = 16\nviscosity = 0.01\n'
        '[[body]]\ncapsule = [[0.4, 0.3], [0.6, 0.3]]\nradius = 0.1\nmaterial = "sand"\nfriction_angle = 0.6\n'
        "[[tool]]\ncentre = [0.2, 0.6]\nradius = 0.05\ndensity = 2\n"
        "[[tool]]\npivot = [0.7, 0.7]\nangle = 0.3\nsoftness = 0.01\n"
        "[[tool.shape]]\nbox = [[0.6, 0.6], [0.8, 0.62]]\n"
        "[[tool.shape]]\ncylinder = [[0.7, 0.6], [0.7, 0.8]]\nradius = 0.01\n"
    )
    spade = [Box((0.6, 0.6), (0.8, 0.62)), Cylinder((0.7, 0.6), (0.7, 0.8), 0.01)]
    tools = [Tool(Sphere((0.2, 0.6), 0.05), density=2), Tool(spade, pivot=(0.7, 0.7), angle=0.3, softness=0.01)]
    x = Capsule((0.4, 0.3), (0.6, 0.3), 0.1).fill(1 / 32)
    sim = MPM(x, grid=16, viscosity=0.01, material="sand", friction_angle=[0.6] * len(x), tools=tools)
    torch.testing.assert_close(MPM.from_scene(tmp_path / "tools.toml").state_dict(), sim.state_dict())
    (tmp_path / "tools.toml").write_text((tmp_path / "tools.toml").read_text().replace("radius = 0.01\n", ""))
    with pytest.raises(ValueError, match=r"tools\.toml.*\[\[tool\.shape\]\].*'radius'"):
        MPM.from_scene(tmp_path / "tools.toml")


def test_a_film_shows_a_tool_turning_where_it_is():
    sim = lump(2, [Tool(Box((0.3, 0.8), (0.7, 0.82)))])
    path = dl.rollout(
        sim, sim.initial_state(), 10, actions=torch.tensor([0, 0, math.pi / 2 / 0.04]).expand(10, 1, 3), every=10
    )
    for picture, aspect in zip(film.frames(sim, path), (20, 1 / 20), strict=True):
        pixels = torch.tensor(list(picture.tobytes())).view(picture.height, picture.width, 3)
        red = ((pixels[..., 0] > 100) & (pixels[..., 0] > 1.8 * pixels[..., 1])).nonzero().float()
        assert float(red[:, 1].std() / red[:, 0].std()) == pytest.approx(aspect, rel=0.2)


BALL = Sphere((0.2, 0.2), 0.05)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: lump(2, [BALL]), r"tools\[0\] is Sphere.*Give a Tool"),
        (lambda: Tool(HalfSpace((0, 0), (0, 1))), "A tool is a Sphere"),
        (lambda: lump(2, BALL), r"tools\[0\] is Sphere"),
        (lambda: lump(2, [Tool(Sphere((3, 3), 1), density=1)]), "free, and outside the unit box"),
        (
            lambda: (sim := lump(3, [Tool(Sphere([0.2] * 3, 0.1))]))(sim.initial_state(tool_quaternion=[[0] * 4])),
            "all zeros",
        ),
        (lambda: shape_distance(torch.ones(2, 4, 2), torch.ones(3, 4, 2)), "the same batch"),
        (lambda: Tool([]), "A tool is a Sphere"),
        (lambda: Tool(BALL, friction=[1, 2]), "friction must be one number"),
        (lambda: Capsule((0, 0), (0, 0), 1), "two different points"),
        (lambda: lump(3, [Tool(BALL)]), r"tools\[0\] is 2-D"),
        (lambda: lump(2, [Tool(BALL, density=0)]), "tool_density must be greater than 0"),
        (lambda: lump(2, [Tool(BALL, angle=[0, 0, 1])]), "angle of .* one finite number"),
        (
            lambda: lump(2, [Tool(BALL, pivot=nn.Parameter(torch.ones(2)))]),
            "pivot .* requires a gradient.*initial_state",
        ),
        (lambda: lump(2, [Tool(BALL)]).parameter_values({"tool_radius": [0.0]}), "a sphere, has no volume"),
        (lambda: lump(2, [], "sand", friction_angle=30), r"radians.*math\.radians\(30\)"),
        (lambda: lump(2, [], viscosity=5), "viscosity.*unstable.*substeps=35"),
        (lambda: shape_distance(torch.ones(4, 2), torch.ones(4, 3)), "2-D, but target is 3-D"),
        (lambda: shape_distance(torch.ones(4, 2), BALL), "target must be a tensor.*fill"),
    ],
)
def test_nonsense_is_refused(use, message):
    with pytest.raises((ValueError, TypeError), match=message):
        use()


@pytest.mark.parametrize("d", [2, 3])
def test_the_distance_between_shapes_needs_no_matching_and_pulls_from_afar(d):
    x = torch.rand(2, 30, d, dtype=torch.float64, requires_grad=True)
    shift = 5 * torch.randn(d).double()
    target = x.detach().repeat(1, 3, 1)[:, torch.randperm(90)]
    assert shape_distance(x, target).abs().max() < 1e-28
    far = shape_distance(x, target + shift)
    close(far, shift.square().sum().expand(2), 0.03)
    close(torch.autograd.grad(far.sum(), x)[0], (-2 * shift / 30).expand_as(x), 0.05)
    dl.gradcheck(shape_distance, x, torch.rand(47, d, dtype=torch.float64))


def test_along_a_line_the_distance_is_that_of_the_best_matching():
    ours, theirs = torch.rand(2, 6).double()
    best = min(float((ours - theirs[list(order)]).square().mean()) for order in itertools.permutations(range(6)))
    assert float(shape_distance(*(torch.stack([x, 0 * x], 1) for x in (ours, theirs)))) == pytest.approx(best)

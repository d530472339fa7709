"""What contact must keep, in any scene: energy, and a stack's rest."""

import pytest
import torch

import difflab as dl
from difflab.simulators import Billiards, MassSpring, RigidBodies
from tests.helpers import close, leaf
from tests.simulators.contact_scenes import energies

DOUBLE = {"dtype": torch.float64}
STANDING = {"gravity": (0, -9.81), "ground": 0.0, **DOUBLE}
KINDS = pytest.mark.parametrize("kind", [RigidBodies, Billiards])
# Each seed is a batch of 25 scenes, so the slow tests take 500.
SEEDS = pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 20), marks=pytest.mark.slow)], ids=["few", "many"]
)


@KINDS
@SEEDS
@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.float32, marks=pytest.mark.slow)])
def test_elastic_scenes_keep_their_energy(kind, seeds, dtype):
    for seed in seeds:
        energy = energies(kind, seed, 25, lambda draw: 1.0, lambda draw: 0.0, dtype=dtype)
        assert (energy / energy[0] - 1).abs().max() < 0.01, seed


@KINDS
@SEEDS
def test_rough_scenes_gain_no_energy(kind, seeds):
    def restitution(draw):
        return draw.choice([1, 1, draw.random(), 0])

    for seed in seeds:
        energy = energies(kind, seed, 25, restitution, lambda draw: draw.choice([draw.random(), 0.05, 2]))
        assert (energy / energy[0]).max() < 1.01, seed
        assert (energy.diff(dim=0) / energy[0]).max() < 0.01, seed
        assert (energy[-1] / energy[0]).min() < 0.9, seed


def test_a_spinning_stick_that_lands_flat_keeps_its_energy():
    stick = RigidBodies([[0, 0.0102]], size=(0.5, 0.02), restitution=1, **STANDING)
    path = dl.rollout(stick, stick.initial_state(angle=[0.0002], v=[[0, -1.776]], spin=[17.57]), 5)
    energy = path.v.square().sum(-1) / 2 + (0.25 + 0.0004) / 24 * path.spin**2 + 9.81 * path.x[..., 1]
    close(energy[-1], energy[0], 1e-3)


@pytest.mark.parametrize("gap", [1e-3, 1e-2])
def test_a_row_of_discs_passes_a_blow_on(gap):
    row = RigidBodies([[-0.4003, 0], [0, 0], [0.2 + gap, 0]], shape="disc", radius=0.1, restitution=1, **DOUBLE)
    path = dl.rollout(row, row.initial_state(v=[[1, 0], [0, 0], [0, 0]]), 300)
    close(path.v[-1, 0, :, 0], [0, 0, 1], 1e-6)


def test_a_corner_that_friction_drives_into_the_ground_stays_above_it():
    box = RigidBodies([[0, 0.06]], size=(0.116, 0.098), angle=0.14, friction=2, **STANDING)
    path = dl.rollout(box, box.initial_state(v=[[1.57, -0.1]], spin=[7]), 100)
    lowest = path.x[..., 1] - 0.058 * path.angle.sin().abs() - 0.049 * path.angle.cos().abs()
    assert lowest.min() > -1e-4


def planks(layers):
    widths = [(2.0, 1.0, 1.5)[k % 3] for k in range(layers)]
    places = [[0.05 * (k % 2), 0.009 + 0.018 * k] for k in range(layers)]
    return {"positions": places, "size": [(width, 0.018) for width in widths], "mass": widths}


def tower(layers):
    return {"positions": [[0.002 * (-1) ** k, 0.05 + 0.1 * k] for k in range(layers)]}


def pyramid(layers):
    rows = range(layers)
    return {"positions": [[0.105 * (k + row / 2), 0.05 + 0.1 * row] for row in rows for k in range(layers - row)]}


def heavy_on_light(layers):
    return tower(layers) | {"mass": [10.0**k for k in range(layers)]}


@pytest.mark.parametrize(
    ("build", "layers"), [(planks, 10), (planks, 25), (tower, 15), (pyramid, 6), (heavy_on_light, 3)]
)
@pytest.mark.parametrize("restitution", [0, pytest.param(0.5, marks=pytest.mark.slow), 1])
def test_a_stack_rests(build, layers, restitution, device):
    stack = RigidBodies(**build(layers), friction=0.6, restitution=restitution, device=device, **STANDING)
    with torch.no_grad():
        path = dl.rollout(stack, stack.initial_state(), 2500, every=10)
    assert (path.x - path.x[0]).abs().max() < 1e-3
    assert path.v[-50:].abs().max() < 1e-3


@pytest.mark.parametrize("dtype", [torch.float64, pytest.param(torch.float32, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("build", "layers"),
    [
        (tower, 60),
        (heavy_on_light, 6),
        *(pytest.param(*s, marks=pytest.mark.slow) for s in ((tower, 200), (planks, 60))),
    ],
)
def test_a_tall_stack_never_stirs(build, layers, dtype):
    stack = RigidBodies(**build(layers), friction=0.5, **STANDING | {"dtype": dtype})
    with torch.no_grad():
        path = dl.rollout(stack, stack.initial_state(2), 300, parameters={"restitution": torch.tensor([0.0, 1.0])})
    assert (path.x - path.x[0]).abs().max() < 1e-5


@pytest.mark.parametrize("gap", [1e-4, pytest.param(1e-3, marks=pytest.mark.slow)])
def test_a_tall_tower_with_gaps_settles_upright(gap):
    stack = RigidBodies([[0, 0.05 + 0.1 * k] for k in range(50)], friction=0.5, restitution=0.3, **STANDING)
    x = stack.default_x + gap * torch.arange(1, 51)[:, None] * torch.tensor([0, 1])
    with torch.no_grad():
        end = dl.rollout(stack, stack.initial_state(x=x), 400, every=400)[-1]
    assert (end.x - stack.default_x).abs().max() < 1e-3
    assert end.v.abs().max() < 1e-3


def tumbling(seed, dtype):
    """Thirty bodies that fall on each other, and the gradient of where they are once most have met."""
    torch.manual_seed(seed)
    places = [[0.16 * (k % 5) + 0.02 * (k // 5 % 2), 0.1 + 0.16 * (k // 5)] for k in range(30)]
    bodies = {"shape": ["box", "disc"] * 15, "angle": torch.randn(30), "friction": 0.5, "restitution": 0.3}
    pile = RigidBodies(places, **bodies, **STANDING | {"dtype": dtype})

    def end(v):
        return dl.rollout(pile, pile.initial_state(v=v), 170).x[-1].sum()

    v = torch.zeros(30, 2, dtype=dtype, requires_grad=True)
    return end, torch.autograd.grad(end(v), v)[0]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_a_tumbling_pile_has_the_gradient_of_finite_differences(seed):
    end, gradient = tumbling(seed, torch.float64)
    change = 1e-9 * torch.randn_like(gradient)
    assert float(end(change) - end(-change)) / 2 == pytest.approx(float((gradient * change).sum()), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_redundant_contacts_do_not_magnify_rounding_in_a_gradient(seed):
    """The pile is chaotic, so only the size of the two can agree."""
    single, double = (tumbling(seed, dtype)[1].norm() for dtype in (torch.float32, torch.float64))
    assert double / 10 < single < 10 * double


def test_a_pushed_stack_has_the_gradient_of_finite_differences(device):
    torch.manual_seed(1)
    stack = RigidBodies(**pyramid(2), mass=[1, 2, 6], friction=0.3, restitution=0.3, device=device, **STANDING)
    start = stack.initial_state(x=stack.default_x * 1.02, v=0.3 * torch.randn(3, 2), spin=torch.randn(3))
    assert "parameters.mass" in dl.gradcheck(stack, start, 150, every=150, tolerance=1e-4)


@pytest.mark.parametrize("kind", [RigidBodies, Billiards, MassSpring])
def test_restitution_has_its_slope_at_zero(kind):
    """A body that meets a floor at speed 1, and then flies for 0.3, ends 0.3 restitution above it."""
    sim = {
        RigidBodies: lambda: RigidBodies([[0, 0]], shape="disc", radius=0.1, ground=-0.1, dt=0.002, **DOUBLE),
        Billiards: lambda: Billiards(radius=0.1, walls=(-1, -0.1, 1, 1), dt=0.002, **DOUBLE),
        MassSpring: lambda: MassSpring([[0, 0]], ground=0, gravity=(0, 0), dt=0.002, **DOUBLE),
    }[kind]()
    restitution, start = leaf([0]), sim.initial_state(x=[[0, 0.1001]], v=[[0, -1]])
    dl.rollout(sim, start, 200, parameters={"restitution": restitution}).x[-1, 0, 0, 1].backward()
    close(restitution.grad, [0.2999], 1e-6)


def test_balls_of_any_sizes_keep_their_energy_and_their_distance(device):
    small = 0.1 * torch.cartesian_prod(torch.arange(20), torch.arange(20)).double()
    x = torch.cat([small, torch.tensor([[-2.2, 2], [1, -100.1]], **DOUBLE)])
    radius = torch.cat([0.04 * 0.1 ** torch.rand(400, **DOUBLE), torch.tensor([2, 100], **DOUBLE)])
    v = torch.cat([torch.randn(400, 2, **DOUBLE), torch.tensor([[0.5, 0], [0, 0]], **DOUBLE)])
    table = Billiards(radius=radius, mass=radius**2, device=device, **DOUBLE)
    path = dl.rollout(table, table.initial_state(x=x, v=v), 300, every=10)
    energy = (table.mass * path.v[:, 0].square().sum(-1)).sum(-1)
    close(energy, energy[0].expand(31), 1e-9)
    gaps = torch.cdist(path.x[:, 0], path.x[:, 0]).cpu() - radius - radius[:, None]
    assert gaps.triu(1).min() > -1e-6
    assert (path.v[-1, 0, -2:] != path.v[0, 0, -2:]).all()  # both large ones were hit

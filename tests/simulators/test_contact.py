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
@pytest.mark.parametrize("restitution", [0, 0.5, 1])
def test_a_stack_rests(build, layers, restitution, device):
    stack = RigidBodies(**build(layers), friction=0.6, restitution=restitution, device=device, **STANDING)
    with torch.no_grad():
        path = dl.rollout(stack, stack.initial_state(), 2500, every=10)
    assert (path.x - path.x[0]).abs().max() < 1e-3
    assert path.v[-50:].abs().max() < 1e-3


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

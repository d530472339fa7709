import math
from types import SimpleNamespace

import pytest
import taichi as ti
import torch
from PIL import Image, ImageDraw

import difflab as dl
from difflab.controllers import MLP
from difflab.simulation.job import Settings
from difflab.simulation.routes import stepper_for
from difflab.simulation.step_inputs import derive_inputs
from difflab.simulators import MPM, Box, HalfSpace, Silhouette, Sphere
from difflab.simulators.mpm import sparse_grid
from tests.contract import SimulatorContract
from tests.helpers import close
from tests.simulators import mpm_reference


def stiffening(F, R, mu, lam):
    return 2 * mu * (F - R) @ F.transpose() + lam * (F.determinant() ** 3 - 1) * ti.Matrix.identity(float, F.n)


class Contract(SimulatorContract):
    """A block thrown into a corner, between obstacles."""

    compiles_slowly = True
    steps, reference_tolerance, single_tolerance = 100, 1e-7, 2e-2

    def make(self, **placement):
        d, draw = self.dimension, torch.Generator().manual_seed(0)
        particles = Box([0.015, 0.14, 0.015][:d], [0.175, 0.28, 0.095][:d]).fill(1 / 32)
        count, pad = len(particles), [0.075] * (d - 2)
        self.materials = [self.kinds[i * len(self.kinds) // count] for i in range(count)]

        def about(value, *shape):
            return (value * (1 + 0.2 * torch.rand(count, *shape, generator=draw))).tolist()

        return MPM(
            particles.tolist(),
            grid=16,
            material=self.materials,
            youngs_modulus=about(15),
            poisson_ratio=about(0.2),
            density=about(1.5),
            yield_strain=about(0.02),
            muscle=torch.arange(count) % 3 - 1,
            muscle_strength=about(0.5),
            fibre=about(1, d),
            gravity=[-0.5, -2, 0.3][:d],
            damping=0.3,
            friction=0.4,
            wall_friction=0.1,
            obstacles=[Sphere([0.235, 0.2, *pad], 0.07), HalfSpace([-0.125, 0.36, *pad], [0.1, -1, *pad]), self.box][
                : self.obstacles
            ],
            obstacle_friction=[0.2, 0.3, 0.25][: self.obstacles] or 0,
            dt=0.002 * self.substeps,
            substeps=self.substeps,
            **placement,
        )

    def start(self, sim, batch):
        x = sim.default_x.cpu().double()
        n, d = x.shape
        noise = [torch.randn(batch, n, *shape, dtype=torch.float64) for shape in ([d], [d], [d, d], [d, d])]
        F = torch.eye(d) + 0.02 * noise[3]
        volume = sim.default_volume.cpu() * (0.9 + 0.2 * torch.rand(batch, n, dtype=torch.float64))
        return {"x": (x + 0.004 * noise[0]).abs(), "v": 0.1 * noise[1] - 0.1, "C": noise[2], "F": F, "volume": volume}

    def reference(self, sim, state, action, p):
        for number in range(sim.substeps):
            state = SimpleNamespace(**mpm_reference.substep(sim, self.materials, state, action, p, number))
        return vars(state)


class TestFlat(Contract):
    dimension, substeps, obstacles, box = 2, 1, 3, Box([0.045, 0.05], [0.105, 0.135])
    kinds = ("corotated", "neo-hookean", "liquid", "plastic", stiffening)


@pytest.mark.slow
class TestSolid(Contract):
    dimension, substeps, obstacles, box, steps = 3, 2, 2, None, 51
    kinds = TestFlat.kinds


def block(low=(0.4, 0.4), high=(0.6, 0.6), grid=32, **keywords):
    return MPM(Box(low, high).fill(0.5 / grid), grid=grid, dtype=torch.float64, **keywords)


def test_a_3d_solid_matches_plain_torch_in_value_and_gradient(device):
    sim = block([0.14] * 3, [0.27] * 3, 16, muscle=0, gravity=[0, -9, 0], dt=0.003, device=device)
    actions = torch.randn(60, 1, 1, dtype=torch.float64, device=device).requires_grad_()
    start, p = sim.initial_state(), type("p", (), {name: v[0] for name, v in sim.parameter_values().items()})
    own = SimpleNamespace(x=start.x[0], v=start.v[0], C=start.C[0], F=start.F[0])
    for action in actions[:, 0]:
        own = SimpleNamespace(**mpm_reference.substep(sim, ["corotated"] * len(sim.part), own, action, p))
    x = dl.rollout(sim, start, 60, actions=actions).x[-1, 0]
    close(x, own.x, 1e-9)
    close(*(torch.autograd.grad(end.square().sum(), actions)[0] for end in (x, own.x)), 1e-7)


def test_a_cloud_that_outgrows_its_grid_keeps_its_gradient():
    sim = MPM(Sphere((0.5, 0.5), 0.02).fill(1 / 512), grid=256, youngs_modulus=0, gravity=0, dtype=torch.float64)
    v = (100 * (sim.default_x - 0.5)).requires_grad_()
    start = sim.initial_state(v=v, C=100 * torch.eye(2).expand(len(v), 2, 2))
    ends = [dl.rollout(sim, start, 100, checkpoint=length).x[-1] for length in (None, 7)]
    assert (ends[0] - 0.5).norm(dim=2).max() > 0.15
    close(*ends)
    close(*(torch.autograd.grad(end.square().sum(), v, retain_graph=True)[0] for end in ends))


def test_a_block_pressed_into_a_wall_stays_in_the_box():
    sim = block((0, 0.4), (0.1, 0.5), 16, gravity=[-30, 0], youngs_modulus=5)
    start = sim.initial_state(x=sim.default_x - 0.0155 + 1e-3 * torch.rand_like(sim.default_x))
    assert dl.rollout(sim, start, 150).x.min() == 0
    dl.gradcheck(sim, start, 150)


def test_memory_follows_the_occupied_cells():
    def kept(grid):
        sim = MPM(0.5 + Box((0, 0), (10 / grid, 10 / grid)).fill(0.5 / grid), grid=grid, dt=1e-6)
        start = sim.initial_state()
        return stepper_for(sim, derive_inputs(sim, sim.parameter_values(), start), start, Settings()).bytes_per_step

    assert kept(8192) == kept(64)


def test_a_silhouette_stands_upright_whatever_its_ground(tmp_path):
    found = []
    for mode, ground, ink in (("L", 255, 0), ("L", 0, 255), ("RGBA", (0, 0, 0, 0), "white")):
        picture = Image.new(mode, (100, 80), ground)
        ImageDraw.Draw(picture).polygon([(20, 70), (80, 70), (20, 10)], ink)
        picture.save(tmp_path / "wedge.png")
        found.append(Silhouette(tmp_path / "wedge.png", (0.2, 0.2), (0.6, 0.6)).fill(0.005))
    assert all(torch.equal(points, found[0]) for points in found)
    assert len(found[0]) * 0.005**2 == pytest.approx(0.08, rel=0.04)
    assert found[0].mean(0).tolist() == pytest.approx([0.2 + 0.4 / 3] * 2, abs=0.005)


def test_a_scene_finds_a_picture_in_the_home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    picture = Image.new("L", (40, 40), 255)
    ImageDraw.Draw(picture).rectangle((10, 10, 29, 29), 0)
    picture.save(home / "square.png")
    body = 'picture = "~/square.png"\nbox = [[0.25, 0.25], [0.5, 0.5]]'
    (tmp_path / "scene.toml").write_text(f'format = 1\nsimulator = "mpm"\ngrid = 16\n[[body]]\n{body}\n')
    assert len(MPM.from_scene(tmp_path / "scene.toml").default_x) == 64


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"low": (0.9, 0.4), "high": (1.1, 0.6)}, r"\(1\.00\d*, .*outside the box.*from 0 to 1.*Move"),
        ({"youngs_modulus": -3}, "youngs_modulus must be .*at least 0, not -3"),
        ({"poisson_ratio": 0.5}, r"below 0\.5, not 0\.5.*0\.45"),
        ({"dt": 0.1}, r"crosses 17\.5 cells.*limit is.*substeps=30"),
        ({"density": 0}, "density must be greater than 0"),
        ({"material": "rubber"}, "corotated"),
        ({"fibre": [0, 0]}, "fibre"),
        ({"obstacles": [Sphere((0, 0, 0), 1)]}, "3-D, but the particles are 2-D"),
    ],
)
def test_nonsense_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        block(**keywords)


def test_a_run_that_cannot_fit_is_refused_before_it_starts():
    sim = block()
    with pytest.raises(ValueError, match=r"needs at least [\d,.]+ GB.*GB are free.*every="):
        dl.rollout(sim, sim.initial_state(1000), 10**7)


@pytest.mark.parametrize("executor", ["fused", "stepped"])
def test_a_block_that_would_jump_the_wall_is_reported(executor):
    sim = block((0.93, 0.5), (0.97, 0.54), 128)
    start = sim.initial_state(2)
    start.v[1, :, 0] = 50
    with pytest.raises(dl.SimulationError, match=r"step 1, in environment 1.*'x'.*substeps") as caught:
        dl.rollout(sim, start, 20, executor=executor)
    assert (caught.value.step, caught.value.environment, caught.value.field) == (1, 1, "x")


@pytest.mark.parametrize("dimension", [2, 3])
def test_a_free_body_conserves_momentum_and_angular_momentum(dimension):
    x = Sphere([0.5] * dimension, 0.12).fill(1 / 32)
    sim = MPM(x, grid=16, gravity=0, muscle=0, density=(1 + torch.rand(len(x))).double(), dt=0.003)
    start = sim.initial_state(v=0.3 * torch.randn_like(x), C=3 * torch.randn(len(x), dimension, dimension))
    path = dl.rollout(sim, start, 200, actions=torch.randn(200, 1, 1))
    momentum = torch.einsum("p,tpi->ti", sim.mass, path.v[:, 0])
    turning = path.v[:, 0, :, :, None] * path.x[:, 0, :, None] + path.C[:, 0] / (4 * 16**2)
    spin = torch.einsum("p,tpij->tij", sim.mass, turning - turning.mT)
    close(momentum, momentum[0].expand_as(momentum), 1e-11)
    close(spin, spin[0].expand_as(spin), 1e-10)
    # The grid holds all the mass: each particle falls freely, and the centre of mass with them.
    fallen = dl.rollout(sim, start, 20, parameters={"gravity": 2.0}).v[-1, 0, :, 1]
    close(sim.mass @ fallen, momentum[0, 1] - sim.mass.sum() * 2 * 20 * sim.dt, 1e-11)


@pytest.mark.parametrize("material", ["corotated", "neo-hookean"])
def test_a_bar_rings_at_its_first_frequency(material):
    sim = block((0.25, 0.47), (0.75, 0.53), 64, gravity=0, poisson_ratio=0, material=material)
    mode = torch.cos(math.pi * (sim.default_x[:, 0] - 0.25) / 0.5)
    path = dl.rollout(sim, sim.initial_state(v=0.01 * torch.stack([mode, 0 * mode], 1)), 1000)
    swing = path.v[:, 0, :, 0] @ mode
    crossings = (swing[1:] * swing[:-1] < 0).nonzero()[:, 0] * sim.dt
    assert float(0.5 / crossings.diff().mean()) == pytest.approx(math.sqrt(25) / (2 * 0.5), rel=0.03)


def test_a_column_of_liquid_settles_to_hydrostatic_pressure():
    bulk, weight = 200, 2 * 9.8
    sim = block((0, 2 / 32), (1, 0.5), material="liquid", youngs_modulus=1.5 * bulk, density=2, damping=30)
    last = dl.rollout(sim, sim.initial_state(), 1000, every=1000)[-1]
    pressure, depth = bulk * (1 - last.F[0].det()), 0.5 - sim.default_x[:, 1]  # the weight above has not changed
    for layer in (0.1, 0.2, 0.3):
        inside = (depth - layer).abs() < 1 / 32
        assert float(pressure[inside].mean()) == pytest.approx(weight * float(depth[inside].mean()), rel=0.05)


@pytest.mark.parametrize("friction", [0, 0.15, 0.3, 0.6, math.inf])
def test_a_block_on_a_tilt_slides_or_sticks(friction):
    sim = block((0.1, 2 / 64), (0.3, 6 / 64), 64, gravity=[2, -5], friction=friction, youngs_modulus=60)
    path = dl.rollout(sim, sim.initial_state(), 500, every=100)
    along = path.x[:, 0, :, 0].mean(1)
    acceleration = float(along[5] - 2 * along[3] + along[1]) / 0.2**2
    assert acceleration == pytest.approx(max(2 - 5 * friction, 0), abs=0.05)


def test_plastic_keeps_a_dent_that_a_solid_springs_back_from():
    heights = {}
    for material in ("corotated", "plastic"):
        sim = block((0.4, 2 / 32), (0.6, 0.3), material=material, gravity=0, damping=8, dt=0.002)
        x = dl.rollout(sim, sim.initial_state(v=torch.tensor([0, -2.0]).expand(len(sim.part), 2)), 600).x[:, 0, :, 1]
        heights[material] = float(x[-1].std() / x[0].std())
    assert heights["corotated"] == pytest.approx(1, abs=0.02)
    assert heights["plastic"] < 0.8


def test_a_shape_of_ones_own_refuses_a_gradient_in_any_attribute():
    class Rounded(Box):
        pass

    shape = Rounded((0.2, 0.2), (0.4, 0.4))
    vars(shape).update(label="block", rounding=[torch.tensor(0.1, requires_grad=True)])
    with pytest.raises(ValueError, match="The rounding of a Rounded requires a gradient"):
        shape.fill(0.05)


def test_shuffled_particles_are_sorted_with_no_change_to_results_or_gradients(monkeypatch):
    draw = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.rand(*shape, generator=draw, dtype=torch.float64)

    count = 300
    robot = MPM(
        0.1 + 0.8 * random(count, 2),
        grid=32,
        material=["liquid", "corotated", "plastic"] * (count // 3),
        youngs_modulus=10 + random(count),
        density=1 + random(count),
        yield_strain=0.01 * random(count),
        muscle=torch.arange(count) % 3 - 1,
        muscle_strength=random(count),
        fibre=random(count, 2),
    )
    policy = MLP(robot.observation_size, robot.action_size).double()
    x, v = 0.1 + 0.8 * random(2, count, 2), random(2, count, 2).requires_grad_()
    ratio, weights = (0.3 * random(1, count)).requires_grad_(), random(5, 2, count, 2)

    def run():
        start, given = robot.initial_state(x=x, v=v), {"poisson_ratio": ratio}
        path = dl.rollout(robot, start, 40, policy=policy, parameters=given, every=10, checkpoint=15)
        gradients = torch.autograd.grad((weights * path.x).sum(), [v, ratio, *policy.parameters()])
        return path.x, path.v, path.C, path.F, path.actions, *gradients

    plain = run()
    monkeypatch.setattr(sparse_grid, "WORTH_SORTING", count)
    pairs = list(zip(run(), plain, strict=True))
    assert not all(torch.equal(*pair) for pair in pairs)  # sums in another order
    for found, expected in pairs:
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-10)
    assert sparse_grid.keys_to_sort_by(Box([0.1, 0.1], [0.9, 0.9]).fill(1 / 64)[None], 32) is None


@pytest.mark.parametrize(("dimension", "grid"), [(2, 16), (2, 17), pytest.param(3, 9, marks=pytest.mark.slow)])
def test_a_dense_grid_gives_what_a_sparse_one_does(dimension, grid, device, monkeypatch):
    """The material fills the box, and presses on every wall."""

    def outcome():
        sim = MPM(
            x, grid=grid, material=["liquid", "corotated"] * (len(x) // 2), youngs_modulus=5, dt=1e-3, device=device
        )
        sim, v = sim.double(), (3 * (x - 0.5)).to(device, torch.float64).requires_grad_()
        end = dl.rollout(sim, sim.initial_state(v=v), 30)[-1]
        return len(sim._assembled_step(end).capacities), end.x, *torch.autograd.grad((end.x * end.v).sum(), v)

    x = Box([0.01] * dimension, [0.99] * dimension).fill(0.5 / grid)
    x = x[: len(x) // 2 * 2]
    dense = outcome()
    monkeypatch.setattr(sparse_grid, "_MOST_DENSE_NODES", 0)
    sparse = outcome()
    assert (dense[0], sparse[0]) == (0, 1)
    for pair in zip(dense[1:], sparse[1:], strict=True):
        close(*pair, 1e-9)

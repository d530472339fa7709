"""Each particle has a volume of its own, however it was packed."""

import pickle

import pytest
import torch

import difflab as dl
from difflab.drawing import film
from difflab.program.state import fields_of, make_state
from difflab.simulators import MPM, Box, Sphere, Tool
from difflab.simulators.mpm import packing
from tests.helpers import close
from tests.simulators.mpm_cases import run

FLOOR, DEPTH = 2 / 32, 6 / 32
slow = pytest.mark.slow


def layer(spacing, low=0.0, high=DEPTH):
    return Box((0, FLOOR + low), (1, FLOOR + high)).fill(spacing)


def squeezed(x, share):
    return torch.stack([x[:, 0], FLOOR + share * (x[:, 1] - FLOOR)], 1)


def tank(x, **keywords):
    return MPM(x, grid=32, material="liquid", youngs_modulus=400, friction=0, substeps=2, **keywords)


POOLS = {
    "coarse": lambda: layer(1 / 32),
    "fine": lambda: layer(1 / 96),
    "squeezed": lambda: squeezed(layer(1 / 64, high=DEPTH / 0.6), 0.6),
    "mixed": lambda: torch.cat([layer(1 / 96, high=DEPTH / 2), layer(1 / 32, low=DEPTH / 2)]),
    "scattered": lambda: torch.rand(1500, 2) * torch.tensor([1, DEPTH]) + torch.tensor([0, FLOOR]),
}


@pytest.mark.parametrize("name", ["coarse", "mixed", *(pytest.param(n, marks=slow) for n in ("fine", "scattered"))])
def test_a_pool_that_sloshes_keeps_its_depth_however_it_is_packed(name):
    sim = tank(x := POOLS[name]())
    start = sim.initial_state(v=torch.stack([0.5 * torch.sin(torch.pi * x[:, 0]), 0 * x[:, 0]], 1))
    settled = run(sim, 1, start=run(sim, 2, start=start)[-1], parameters={"damping": 6.0})
    assert 2 * float((settled.x[-1, 0, :, 1] - FLOOR) @ sim.mass / sim.mass.sum()) == pytest.approx(DEPTH, rel=0.04)


def test_each_environment_keeps_the_depth_that_it_was_given():
    sim, shares = tank(x := layer(1 / 64)), [1, 0.6, 1.3]
    start = sim.initial_state(x=torch.stack([squeezed(x, share) for share in shares]), v=x.flip(1) * torch.eye(2)[0])
    close(start.volume.sum(1), [DEPTH * share for share in shares], 1e-3)
    heights = run(sim, 2, 40, start).x[-10:, :, :, 1].mean((0, 2)) - FLOOR
    assert (2 * heights / DEPTH).tolist() == pytest.approx(shares, rel=0.04)


@pytest.mark.parametrize("jitter", [0, 0.3, None])
def test_a_thin_film_that_is_given_later_does_not_swell(jitter):
    x = layer(1 / 128, high=1 / 32)
    if jitter is None:
        x = torch.rand_like(x) * torch.tensor([1, 1 / 32]) + torch.tensor([0, FLOOR])
    else:
        x = x + jitter / 128 * (torch.rand_like(x) - 0.5)
    sim = tank(layer(1 / 64, high=4 / 32), damping=1)
    heights = run(sim, 2, start=sim.initial_state(x=x)).x[:, 0, :, 1].mean(1) - FLOOR
    assert float(heights[1] / heights[0]) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("d", [2, 3])
def test_the_volume_on_any_lattice_is_its_cells(d):
    x = Sphere([0.5] * d, 0.08).fill(1 / 64).double()
    for _ in range(5):
        shape = torch.linalg.qr(torch.randn(d, d))[0] * (0.5 + torch.rand(d)) @ (torch.eye(d) + 0.1 * torch.randn(d, d))
        found = packing.volumes((x - 0.5) @ shape.double().T + 0.5, 32)
        close(found, torch.full_like(found, abs(float(shape.det())) / 64**d), 1e-3)
    for spacing in (1 / 128, 1 / 192):
        boxes = (Box([0.25, low, 0.25][:d], [0.3125, low + 1 / 16, 0.3125][:d]) for low in (0.25, 0.3125))
        parts = {own: box.fill(own) for own, box in zip((1 / 64, spacing), boxes, strict=True)}
        expected = torch.cat([torch.full((len(part),), own**d) for own, part in parts.items()])
        close(packing.volumes(torch.cat(list(parts.values())), 32) / expected, torch.ones(len(expected)), 1e-3)
    sheet = Box([0.25] * d, [0.375, 0.25 + 1 / 128, 0.375][:d]).fill(1 / 128)
    assert packing.volumes(sheet, 32).tolist() == pytest.approx([128**-d] * len(sheet))


@pytest.mark.parametrize("d", [2, 3])
@pytest.mark.parametrize("thickness", [0.02, 0.3])
def test_a_scatter_has_the_volume_that_it_fills(d, thickness):
    sides = torch.tensor([0.3, thickness, 0.3][:d])
    assert float(packing.volumes(sides * torch.rand(3000, d), 32).sum()) == pytest.approx(float(sides.prod()), rel=0.05)


@pytest.mark.parametrize("d", [2, 3])
def test_where_two_fills_overlap_their_particles_share_the_space(d):
    parts = Box([0.25] * d, [0.5] * d), Sphere([0.5, 0.4, 0.4][:d], 0.12)
    x = torch.cat([part.fill(1 / 48) for part in parts])
    assert len(x.unique(dim=0)) < 0.95 * len(x)
    assert float(MPM(x, grid=32).mass.sum()) == pytest.approx(len(x.unique(dim=0)) / 48**d, rel=1e-3)


def test_stray_particles_are_like_those_of_the_nearest_body():
    x = torch.cat([Box((0.25, 0.25), (0.5, 0.5)).fill(1 / 80), torch.tensor([[0.9, 0.9], [0.8, 0.73]])])
    assert MPM(x, grid=32).mass[-3:].tolist() == pytest.approx([1 / 80**2] * 3, rel=0.01)


def test_particles_that_tell_nothing_of_their_packing_are_half_a_cell_wide():
    for x in (torch.rand(1, 2), torch.rand(3, 2), torch.zeros(50, 2), torch.zeros(50, 3)):
        assert packing.volumes(x, 32).tolist() == [64.0 ** -x.shape[1]] * len(x)


@pytest.mark.parametrize("tools", [[], [Tool(Sphere((0.9, 0.9), 0.02))]])
@pytest.mark.parametrize("spacing", [1 / 32, 1 / 64, 1 / 100])
def test_the_mass_is_the_density_times_the_space_that_is_filled(tools, spacing):
    sim = MPM(Box((0.25, 0.25), (0.75, 0.5)).fill(spacing), grid=32, density=3, tools=tools)
    assert float(sim.mass.sum()) == pytest.approx(3 * 0.125, rel=1e-5)


def test_solids_of_one_size_and_density_collide_as_equals_whatever_their_spacing():
    coarse, fine = Box((0.25, 0.5), (0.375, 0.625)).fill(1 / 64), Box((0.5, 0.5), (0.625, 0.625)).fill(1 / 128)
    sim = MPM(torch.cat([coarse, fine]), grid=32, gravity=0)
    v = torch.cat([torch.tensor([0.5, 0]).expand_as(coarse), torch.tensor([-0.5, 0]).expand_as(fine)])
    ends = run(sim, 0.3, start=sim.initial_state(v=v)).v[-1, 0, :, 0].split([len(coarse), len(fine)])
    assert ends[0].mean() < 0
    assert float(ends[0].mean() + ends[1].mean()) == pytest.approx(0, abs=1e-4)


def test_the_simulators_own_particles_keep_their_volumes_when_moved_jittered_or_splashed():
    sim = tank(x := Box((0, FLOOR), (0.3, 0.5)).fill(1 / 64))
    end = run(sim, 0.5)[-1]
    for fields in ({"x": x + 0.2}, {"x": x + 0.008 * torch.rand_like(x)}, {"x": x.flip(1)}, {"x": end.x, "F": end.F}):
        assert torch.equal(sim.initial_state(**fields).volume[0], sim.default_volume)


def test_a_small_change_of_places_changes_no_volume():
    """So the gradient to `x` lacks nothing."""
    for name in ("squeezed", "mixed", "scattered"):
        x = POOLS[name]().double().clamp(0.001, 0.999)
        sim = tank(Box((0, 0), (1, 1)).fill(1 / 64)[: len(x)], dtype=torch.float64)
        volumes = sim.initial_state(x=x + 1e-8 * torch.randn(2, *x.shape)).volume
        assert torch.equal(*volumes)


def test_volumes_are_measured_under_torch_func():
    sim = tank(x := layer(1 / 64))
    packed = torch.stack([x, squeezed(x, 0.5)])

    def total(x):
        return sim.initial_state(x=x).volume.sum() + 0 * x.sum()

    close(torch.func.vmap(torch.func.grad_and_value(total))(packed)[1], [DEPTH, DEPTH / 2], 1e-5)


def test_a_state_without_volumes_has_the_simulators():
    sim = pickle.loads(pickle.dumps(tank(POOLS["mixed"]())))
    start = sim.initial_state(v=0.2)
    bare = make_state({name: field for name, field in fields_of(start).items() if name != "volume"}, 0)
    path = dl.rollout(sim, bare, 50, every=50)
    close(path.x, dl.rollout(sim, start, 50, every=50).x, 1e-5)
    assert len(list(film.frames(sim, path))) == 2


def test_solids_alone_have_a_volume_in_their_state_only_if_given_one():
    sim = MPM(x := layer(1 / 64), grid=32)
    assert not hasattr(sim.initial_state(x=x), "volume")
    assert sim.initial_state(volume=1e-4).volume.shape == (1, len(x))
    with pytest.raises(ValueError, match="volume must be above 0, not 0"):
        sim(sim.initial_state(volume=0))

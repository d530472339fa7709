import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import difflab as dl
from difflab.simulators import Smoke
from difflab.vision import VolumeRenderer
from tests.contract import SimulatorContract
from tests.helpers import close, leaf


def sample(field, rows, columns, walled, crossing=None):
    """Bilinearly. Along the axis `crossing`, walls hold zeros; along others, the nearest value."""

    def at(*indices):
        inside = (indices[crossing] > 0) & (indices[crossing] < field.shape[crossing]) if crossing is not None else 1
        i, j = (k.clamp(0, n - 1) if walled else k % n for k, n in zip(indices, field.shape, strict=True))
        return field[i, j] * (inside if walled else 1)

    i, j = rows.floor().long(), columns.floor().long()
    return sum(
        at(i + a, j + b) * (1 - a + (2 * a - 1) * (rows - i)) * (1 - b + (2 * b - 1) * (columns - j))
        for a in (0, 1)
        for b in (0, 1)
    )


def outflow(velocity):
    return sum(velocity[..., k].roll(-1, k - 2) - velocity[..., k] for k in (0, 1))


def overlaps(shifts):
    """(line, cell, other): how much of each other cell lies between a cell's faces, once those are shifted."""
    size = shifts.shape[1]
    faces = torch.arange(size + 1).to(shifts) + torch.cat([shifts, shifts[:, :1]], 1)
    beyond = faces[..., None] - torch.arange(size).to(shifts)
    laps = (beyond / size).floor()
    return (laps + (beyond - size * laps).clamp(max=1)).diff(dim=1)


def carried(density, velocity, dt):
    strains = torch.stack([velocity[..., k].roll(-1, k) - velocity[..., k] for k in (0, 1)])
    needed = 1 + (dt * strains.abs() / 0.9 - 1).relu().norm(8)
    for number in range(int(needed.detach().ceil())):
        shifts = dt / needed * (needed - number).clamp(max=1) * velocity
        mass, shares = torch.einsum("ijk,ik->ij", overlaps(-shifts[..., 1]), density), overlaps(shifts[..., 0].T)
        density = torch.einsum("jik,ij->kj", shares / shares.sum(2, keepdim=True), mass)
    return density


class Contract(SimulatorContract):
    steps, single_tolerance = 60, 1e-2

    def make(self, **placement):
        source = 0.01 * torch.rand(7, 10, generator=torch.Generator().manual_seed(0))
        return Smoke(
            (7, 10),
            boundary=self.boundary,
            pressure_iterations=self.sweeps,
            buoyancy=0.02,
            source=source.tolist(),
            fans=[[1.2, 2.3], [4.6, 8.1]],
            fan_radius=1.5,
            substeps=self.substeps,
            **placement,
        )

    def renderer(self, sim):
        camera = VolumeRenderer(12, dtype=sim.dtype, device=sim.device)
        return lambda state: camera(state.density[:, None])

    @pytest.mark.slow
    @pytest.mark.parametrize("speed", [0, 0.1, 10])
    def test_tangents_agree_with_gradients(self, sim, given, speed):
        """At rest they are on a kink, and at speed a substep has several passes."""
        self.assert_tangents_agree(sim, given | {name: speed * given[name] for name in ("velocity", "actions")})

    def start(self, sim, batch):
        return {"velocity": torch.randn(batch, 7, 10, 2).double(), "density": torch.rand(batch, 7, 10).double()}

    def actions(self, sim, batch):
        return 0.2 * super().actions(sim, batch)

    def reference(self, sim, state, action, p):
        (velocity, density), walled, dt = (state.velocity, state.density), self.boundary == "walled", 1 / sim.substeps
        size, half = density.new_tensor(density.shape), torch.eye(2).to(density) / 2
        centres = torch.cartesian_prod(*map(torch.arange, density.shape)).view(7, 10, 2).to(density)

        def scalar(field, places):
            return sample(field, *places.unbind(2), walled)

        def flow(places):
            return torch.stack([sample(velocity[..., k], *(places + half[k]).unbind(2), walled, k) for k in (0, 1)], 2)

        def neighbours(field):
            return sum(scalar(field, centres + 2 * sign * half[k]) for k in (0, 1) for sign in (1, -1))

        for _ in range(sim.substeps):
            parts = []
            for k, faces in enumerate(centres - shift for shift in half):
                offset = faces[:, :, None] - p.fans
                offset = offset if walled else offset - size * (offset / size).round()
                force = torch.exp(-offset.square().sum(3) / (2 * p.fan_radius**2)) @ action[k::2]
                force = force - (k == 0) * p.buoyancy * scalar(density, faces)
                parts.append((flow(faces - dt * flow(faces))[..., k] + dt * force) * ~(walled & (faces[..., k] < 0)))
            divergence, pressure = outflow(torch.stack(parts, 2)), 0 * density
            for _ in range(self.sweeps or 0):
                pressure = (neighbours(pressure) - divergence) / 4
            if self.sweeps is None:
                if not hasattr(self, "inverse"):
                    units = torch.eye(70).to(density).view(70, 7, 10)
                    self.inverse = torch.stack([(neighbours(u) - 4 * u).flatten() for u in units]).pinverse(1e-10)
                pressure = (self.inverse @ divergence.flatten()).view(7, 10)
            velocity = torch.stack([parts[k] - pressure + scalar(pressure, centres - 2 * half[k]) for k in (0, 1)], 2)
            density = carried(density, velocity, dt) + dt * p.source
        return {"velocity": velocity, "density": density}


class TestPeriodicWithSweeps(Contract):
    compiles_slowly = True
    boundary, sweeps, substeps = "periodic", 6, 1


class TestWalledAndConverged(Contract):
    boundary, sweeps, substeps = "walled", None, 1


@pytest.mark.slow
class TestWalledWithSweeps(Contract):
    boundary, sweeps, substeps = "walled", 5, 2


@given(st.integers(1, 24), st.integers(1, 24), st.sampled_from(["periodic", "walled"]))
def test_the_converged_solve_leaves_no_divergence(rows, columns, boundary):
    sim = Smoke((rows, columns), boundary=boundary, buoyancy=0.3, dtype=torch.float64)
    start = sim.initial_state(velocity=3 * torch.randn(rows, columns, 2), density=torch.rand(rows, columns))
    velocity = dl.rollout(sim, start, 5).velocity[1:]
    assert outflow(velocity).abs().max() < 1e-12
    assert boundary == "periodic" or not (velocity[:, :, 0, :, 0].any() or velocity[:, :, :, 0, 1].any())


@pytest.mark.parametrize("speed", [0, 5, -5])
def test_a_uniform_wind_shifts_the_smoke_and_has_the_gradient_of_a_shift(speed):
    sim, smoke, weights = Smoke(23, dtype=torch.float64), leaf(torch.rand(23, 23)), torch.randn(23, 23).double()
    wind = leaf([speed, -speed])
    last = dl.rollout(sim, sim.initial_state(velocity=wind.expand(23, 23, 2), density=smoke), 400).density[-1, 0]
    close(last, smoke.roll((400 * speed, -400 * speed), (0, 1)), 1e-9)
    (last * weights).sum().backward()
    close(smoke.grad, weights.roll((-400 * speed, 400 * speed), (0, 1)), 1e-9)
    slopes = [(weights * (last.roll(1, k) - last.roll(-1, k))).sum() / 2 for k in (0, 1)]
    close(wind.grad, 400 * torch.stack(slopes), 1e-9)


@given(
    st.integers(1, 24),
    st.integers(1, 24),
    st.sampled_from(["periodic", "walled"]),
    st.sampled_from([0.01, 0.5, 3, 50, 1e4, 1e7]),
    st.integers(0, 2**31),
)
def test_at_any_speed_the_smoke_keeps_its_mass_and_its_bounds(rows, columns, boundary, speed, seed):
    sim, generator = Smoke((rows, columns), boundary=boundary, dtype=torch.float64), torch.Generator().manual_seed(seed)
    velocity = speed * torch.randn(rows, columns, 2, generator=generator)
    patchy = (torch.rand(rows, columns, generator=generator) < 0.3).double()
    start = sim.initial_state(velocity=velocity, density=torch.stack([patchy, torch.ones_like(patchy)]))
    density = dl.rollout(sim, start, 5).density
    close(density.sum((2, 3)), density[0].sum((1, 2)).expand(6, 2), 1e-8)
    assert 0 <= density.min() <= density.max() < 1 + 1e-6
    assert density[:, 1].min() > 1 - 1e-6


def puff(row, column, radius, size=64):
    rows, columns = torch.meshgrid(torch.arange(size) - row, torch.arange(size) - column, indexing="ij")
    return (rows**2 + columns**2 < radius**2).float()


@pytest.mark.parametrize("sweeps", [None, pytest.param(6, marks=pytest.mark.slow)])
def test_two_distant_puffs_each_keep_their_mass(sweeps):
    sim = Smoke(64, boundary="walled", buoyancy=0.02, pressure_iterations=sweeps, dtype=torch.float64)
    density = dl.rollout(sim, sim.initial_state(density=puff(52, 12, 5) + 0.2 * puff(40, 54, 3)), 40).density[:, 0]
    for half in density.split(32, 2):
        close(half.sum((1, 2)), half[0].sum().expand(41), 1e-9)
    assert density[-1, :48, :32].sum() > 0.3 * density[0, :, :32].sum()  # it rose


@pytest.mark.parametrize("speed", [3, 30])
def test_a_flow_that_needs_several_passes_carries_smoke_the_whole_way(speed):
    """Beside a calm stream lies a box of violent eddies."""
    stream = torch.zeros(32, 32, dtype=torch.float64)
    stream[20:28, 8:16] = speed / 10 * torch.randn(8, 8)
    eddies = torch.stack([stream.roll(-1, 1) - stream, stream - stream.roll(-1, 0)], dim=-1)
    sim, smoke = Smoke(32, dtype=torch.float64), puff(6, 10, 3, size=32)
    end = sim(sim.initial_state(velocity=eddies + torch.tensor([0, speed / 3]), density=smoke))
    centre = end.density[0].sum(0) @ torch.arange(32.0).double() / smoke.sum()
    assert centre == pytest.approx(10 + speed / 3, abs=0.1)


@pytest.mark.parametrize("violence", [30, 1e4, pytest.param(1e5, marks=pytest.mark.slow)])
def test_a_calm_stream_carries_smoke_the_whole_way_however_violent_a_distant_fan_is(violence):
    """In a narrow channel, the fan's eddies fade within a few widths."""
    sim = Smoke((160, 16), fans=[[120, 7.5]], fan_radius=1.0, dtype=torch.float64)
    smoke, push = torch.zeros(160, 16).double(), torch.tensor([[0, violence]]).double()
    smoke[40, 1] = 1
    end = sim(sim.initial_state(velocity=torch.tensor([0, 2]).expand(160, 16, 2), density=smoke), push)
    assert end.velocity[..., 1].diff(dim=2).abs().max() > 0.1 * violence
    assert end.density[0].sum(0) @ torch.arange(16.0).double() == pytest.approx(3, abs=1e-4)


@pytest.mark.slow
def test_a_strain_of_millions_is_refused_if_the_smoke_does_not_settle():
    sim, smoke = Smoke((64, 4), fans=[[48, 1.5]], fan_radius=1.0, dtype=torch.float64), torch.zeros(64, 4)
    smoke[16, 1] = 1
    start = sim.initial_state(velocity=torch.tensor([0, 2]).expand(64, 4, 2), density=smoke)
    with pytest.raises(dl.SimulationError, match="has not settled"):
        sim(start, torch.tensor([[0, 1e9]]).double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_eddies_of_any_violence_mix_the_smoke_evenly(dtype):
    sim, smoke = Smoke(16, dtype=dtype), puff(4, 4, 3, size=16)
    end = sim(sim.initial_state(velocity=1e9 * torch.randn(16, 16, 2), density=smoke))
    close(end.density, smoke.mean().expand(1, 16, 16), 1e-4)


@pytest.mark.parametrize("boundary", ["periodic", "walled"])
@pytest.mark.parametrize("speed", [2, 3, 5, 8, 40])
def test_any_number_of_passes_has_the_values_and_gradients_of_plain_torch(boundary, speed):
    sim, weights = Smoke((7, 10), boundary=boundary, dtype=torch.float64), torch.randn(7, 10).double()
    velocity, smoke = leaf(speed * torch.randn(7, 10, 2)), leaf(torch.rand(7, 10))
    end = sim(sim.initial_state(velocity=velocity, density=smoke))
    found, expected = end.density[0], carried(smoke, end.velocity[0], 1)
    close(found, expected)
    gradients = (
        torch.autograd.grad(result, [velocity, smoke], weights, retain_graph=True) for result in (found, expected)
    )
    for pair in zip(*gradients, strict=True):
        close(*pair, 1e-8)


def test_the_result_has_no_jump_where_another_pass_begins():
    sim, velocity, smoke = Smoke((7, 10), dtype=torch.float64), torch.randn(7, 10, 2), torch.rand(7, 10)
    speeds = torch.linspace(0.1, 2, 4000).view(-1, 1, 1, 1)
    changes = sim(sim.initial_state(velocity=speeds * velocity, density=smoke)).density.diff(dim=0)
    assert changes.abs().max() < 0.01


@pytest.mark.parametrize("boundary", ["periodic", "walled"])
@pytest.mark.parametrize("speed", [0, 4, 100])
def test_gradients_at_rest_and_over_many_passes(boundary, speed):
    sim = Smoke((7, 10), boundary=boundary, dtype=torch.float64)
    dl.gradcheck(sim, sim.initial_state(velocity=speed * torch.randn(7, 10, 2), density=torch.rand(7, 10)), 1)


def test_smoke_rises_from_a_source():
    source = torch.zeros(32, 32)
    source[26:29, 14:18] = 0.2
    sim = Smoke(32, boundary="walled", buoyancy=0.05, source=source)
    density = dl.rollout(sim, sim.initial_state(), 60).density[-1, 0]
    assert density.sum(1) @ torch.arange(32.0) / density.sum() < 20
    close(density, density.flip(1), 1e-3)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"boundary": "walls"}, "walled"), ({"pressure_iterations": -1}, "-1"), ({"source": [1, 2]}, r"\(8, 8\)")],
)
def test_nonsense_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        Smoke(8, **keywords)

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import difflab as dl
from difflab.simulators import Tank
from difflab.vision import WaterRenderer
from tests.contract import SimulatorContract
from tests.helpers import close

DOUBLE = {"dtype": torch.float64}


def frequency(k, depth, gravity=9.81, tension=0.0728, density=998.2):
    return np.sqrt((gravity * k + tension / density * k**3) * np.tanh(k * depth))


def by_fourier(tank, height, velocity, lift, p):
    """One step of the mirrored or periodic grid, by the exponential of each Fourier mode's matrix."""
    fields, (rows, columns) = torch.stack([height - lift, velocity]), tank.size
    for axis in (1, 2) if tank.boundary == "reflect" else ():
        fields = torch.cat([fields, fields.flip(axis)], axis)
    down, across = (2 * math.pi * torch.fft.fftfreq(n, **DOUBLE, device=height.device) for n in fields.shape[1:])
    k = torch.hypot(down[:, None], across) / p.cell
    restoring = (p.gravity * k + p.tension / p.density * k**3) * torch.tanh(k * p.depth)
    rates = torch.stack([0 * k, 0 * k + 1, -restoring * tank.dt**2, -4 * p.viscosity * k**2 * tank.dt], -1)
    matrix, scale = torch.matrix_exp(rates.unflatten(-1, (2, 2))), fields.new_tensor([1, tank.dt])[:, None, None]
    spectrum = torch.einsum("ijab,bij->aij", matrix.to(torch.complex128), torch.fft.fft2(scale * fields))
    after = torch.fft.ifft2(spectrum).real[:, :rows, :columns] / scale
    return {"height": after[0] + lift, "velocity": after[1]}


class TankContract(SimulatorContract):
    steps = 60

    def renderer(self, sim):
        camera = WaterRenderer(torch.rand(3, *sim.size), dtype=sim.dtype, device=sim.device)
        return lambda state: camera(state.height / 10)

    def start(self, sim, batch):
        return {"height": torch.randn(batch, *sim.size), "velocity": torch.randn(batch, *sim.size)}

    def reference(self, sim, state, action, p):
        cells = torch.stack(torch.meshgrid(*(torch.arange(n).to(action) for n in sim.size), indexing="ij"), dim=-1)
        distances = (cells - p.paddles[:, None, None]).square().sum(-1)
        lift = (action[:, None, None] * torch.exp(-distances / (2 * p.paddle_radius**2))).sum(0)
        return by_fourier(sim, state.height, state.velocity, lift, p)


class TestPaddledTank(TankContract):
    def make(self, **placement):
        return Tank((7, 10), cell=0.02, depth=0.03, viscosity=1e-5, paddles=3, **placement)


@pytest.mark.slow
class TestPeriodicTank(TankContract):
    def make(self, **placement):
        return Tank((6, 9), cell=0.01, depth=0.01, viscosity=1e-5, boundary="periodic", **placement)


@given(
    size=st.tuples(st.integers(1, 12), st.integers(1, 12)),
    boundary=st.sampled_from(["reflect", "periodic"]),
    viscosity=st.sampled_from([0.0, 1e-6, 1e-4, 1e-2]),
    dt=st.sampled_from([1e-4, 0.01, 0.3]),
    steps=st.integers(1, 7),
)
def test_any_rectangle_viscosity_and_step_is_exact(size, boundary, viscosity, dt, steps):
    options = {"cell": 0.004, "viscosity": viscosity, "boundary": boundary, **DOUBLE}
    tank, whole = Tank(size, dt=dt, **options), Tank(size, dt=dt * steps, **options)
    height, velocity = torch.randn(2, *size, **DOUBLE)
    found = dl.rollout(tank, tank.initial_state(height=height, velocity=velocity), steps, every=steps)[-1]
    expected = by_fourier(whole, height, velocity, 0, whole)
    close(found.height[0], expected["height"], 1e-8)
    close(found.velocity[0], expected["velocity"], 1e-8)


@pytest.mark.parametrize(("cell", "depth", "half_waves"), [(2e-4, 0.06, 16), (1e-3, 0.06, 8), (0.05, 0.01, 1)])
def test_a_standing_wave_swings_and_fades_as_theory_says(cell, depth, half_waves):
    """From ripples 1.6 mm long, to a wave 640 times as long as the water is deep."""
    k = math.pi * half_waves / (64 * cell)
    period = 2 * math.pi / frequency(k, depth)
    tank = Tank((3, 64), cell=cell, depth=depth, dt=period / 50)
    wave = 1e-5 * torch.cos(k * cell * (torch.arange(64) + 0.5)).expand(3, -1)
    swing = dl.rollout(tank, tank.initial_state(height=wave), 525).height[:, 0, 0, 0].double().numpy()
    before = np.flatnonzero(swing[:-1] * swing[1:] < 0)
    zeros = tank.dt * (before + swing[before] / (swing[before] - swing[before + 1]))
    assert 2 * np.diff(zeros).mean() == pytest.approx(period, rel=2e-4)
    assert swing[500] / swing[0] == pytest.approx(math.exp(-2 * 1.004e-6 * k**2 * 10 * period), rel=1e-3)


@pytest.mark.parametrize("wavelength", [0.006, 0.04])
def test_a_packet_moves_at_the_group_speed(wavelength):
    tank = Tank((1, 2048), cell=wavelength / 8, depth=0.02, dt=0.1, viscosity=0, boundary="periodic", **DOUBLE)
    x, k = wavelength / 8 * np.arange(2048), 2 * math.pi / wavelength
    packet = np.exp(-(((x - 60 * wavelength) / (10 * wavelength)) ** 2) + 1j * k * x)
    rates = frequency(np.abs(2 * math.pi * np.fft.fftfreq(2048, wavelength / 8)), 0.02)
    start = tank.initial_state(
        height=packet.real[None], velocity=np.fft.ifft(-1j * rates * np.fft.fft(packet)).real[None]
    )
    energy = dl.rollout(tank, start, 10, every=10).height[:, 0, 0].square().numpy()
    group_speed = (frequency(1.001 * k, 0.02) - frequency(0.999 * k, 0.02)) / (0.002 * k)
    assert np.diff(energy @ x / energy.sum(1))[0] == pytest.approx(group_speed, rel=2e-3)


def test_a_paddle_holds_the_surface_at_its_lift_and_keeps_the_volume():
    tank = Tank(33, viscosity=1e-4, paddles=[[16, 16]], dt=0.1, **DOUBLE)
    height = dl.rollout(tank, tank.initial_state(), 100, actions=torch.full((100, 1, 1), 1e-3, **DOUBLE)).height[:, 0]
    assert float(height[-1, 16, 16] - height[-1, 0, 0]) == pytest.approx(1e-3, rel=1e-5)
    assert height.mean((1, 2)).abs().max() < 1e-15


@pytest.mark.parametrize("viscosity", [1.004e-6, 3e-4], ids=["water", "oil, in which short waves creep"])
def test_gradients_of_real_sizes_match_finite_differences(viscosity):
    tank = Tank((24, 20), depth=0.004, viscosity=viscosity, paddles=2, **DOUBLE)
    start = tank.initial_state(height=1e-4 * torch.randn(2, 24, 20, **DOUBLE))
    errors = dl.gradcheck(tank, start, 100, actions=1e-3 * torch.randn(100, 2, 2, **DOUBLE), every=10, tolerance=1e-6)
    assert {f"parameters.{name}" for name in ("depth", "tension", "viscosity", "paddles")} <= errors.keys()


def test_bad_arguments_name_the_cause():
    with pytest.raises(ValueError, match="depth"):
        Tank(8, depth=0)
    with pytest.raises(ValueError, match="viscosity"):
        Tank(8, viscosity=-1e-6)
    with pytest.raises(ValueError, match="periodic"):
        Tank(8, boundary="fixed")


def test_its_renderer_follows_each_runs_lengths_with_their_gradients():
    tank, floor = Tank((8, 10), cell=0.002, **DOUBLE), torch.rand(3, 16, 20, **DOUBLE)
    depth = torch.tensor([0.01, 0.03], **DOUBLE, requires_grad=True)
    start = tank.initial_state(height=1e-4 * torch.randn(2, 8, 10, **DOUBLE))
    end = dl.rollout(tank, start, 2, parameters={"depth": depth})[-1]
    found = WaterRenderer.of(tank, floor)(end)
    expected = WaterRenderer(floor, pixel_size=0.001)(end.height, parameters={"depth": depth})
    close(found, expected)
    close(*(torch.autograd.grad(image.sum(), depth, retain_graph=True)[0] for image in (found, expected)))


def test_the_frequency_of_no_wave_spoils_no_gradient():
    tank = Tank(8, depth=torch.nn.Parameter(torch.tensor(0.06)))
    with_zero, without = (torch.autograd.grad(tank.frequency(k).sum(), tank.depth)[0] for k in ([0.0, 20], [20.0]))
    assert with_zero == without > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [({"paddles": [(100, 100)]}, "must lie in the tank"), ({"paddles": 4, "paddle_radius": 0.003}, "paddle_radius")],
)
def test_paddles_that_would_move_no_water_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Tank(32, **options)

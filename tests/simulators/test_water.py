import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import difflab as dl
from difflab.simulators import Water
from difflab.simulators.water import cell_passes, passes
from difflab.vision import WaterRenderer
from tests.contract import SimulatorContract
from tests.helpers import close, leaf

BOUNDARIES = ["reflect", "fixed", "periodic"]


def laplacian(height, boundary):
    mode = {"reflect": "replicate", "fixed": "constant", "periodic": "circular"}[boundary]
    p = nn.functional.pad(height[None], (1, 1, 1, 1), mode)[0]
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2] - 4 * height


class WaterContract(SimulatorContract):
    def renderer(self, sim):
        camera = WaterRenderer(torch.rand(3, *sim.size), dtype=sim.dtype, device=sim.device)
        return lambda state: camera(state.height / 10)

    def start(self, sim, batch):
        return {"height": torch.randn(batch, *sim.size), "velocity": 0.3 * torch.randn(batch, *sim.size)}

    def reference(self, sim, state, action, p):
        height, velocity, dt = state.height, state.velocity, 1 / sim.substeps
        cells = torch.stack(torch.meshgrid(*(torch.arange(n).to(height) for n in sim.size), indexing="ij"), dim=-1)
        distances = (cells - p.paddles[:, None, None]).square().sum(-1)
        lift = (action[:, None, None] * torch.exp(-distances / (2 * p.paddle_radius**2))).sum(0)
        decay = torch.exp(-p.damping * dt / 2)
        for _ in range(sim.substeps):
            velocity = decay * velocity + dt / 2 * p.courant**2 * laplacian(height - lift, sim.boundary)
            height = height + dt * velocity
            velocity = decay * (velocity + dt / 2 * p.courant**2 * laplacian(height - lift, sim.boundary))
        return {"height": height, "velocity": velocity}


class TestPaddledPool(WaterContract):
    def make(self, **placement):
        return Water((11, 19), damping=0.01, paddles=3, **placement)


class TestFixedEdges(WaterContract):
    def make(self, **placement):
        return Water((17, 14), courant=1.1, substeps=2, boundary="fixed", **placement)


@pytest.mark.slow
class TestPeriodic(WaterContract):
    def make(self, **placement):
        return Water((6, 33), courant=0.7, damping=0.02, boundary="periodic", **placement)


@given(
    size=st.tuples(st.integers(1, 20), st.integers(1, 40)),
    boundary=st.sampled_from(BOUNDARIES),
    substeps=st.integers(1, 3),
    every=st.integers(1, 9),
    paddles=st.sampled_from([0, 2]),
)
def test_the_stencil_equals_the_stages_on_any_rectangle(device, size, boundary, substeps, every, paddles):
    water = Water(size, boundary=boundary, damping=0.05, substeps=substeps, paddles=paddles, dtype=torch.float64)
    water, actions = water.to(device), torch.randn(12, 2, paddles).to(device)
    height, courant = leaf(torch.randn(2, *size), device), leaf([0.3, 0.6], device)
    keywords = {"actions": actions, "parameters": {"courant": courant}, "every": every}
    found = []
    for executor in ("fused", "stepped"):
        path = dl.rollout(water, water.initial_state(height=height), 12, executor=executor, **keywords)
        loss = path.height.sin().sum() + path.velocity.square().sum()
        found.append([path.height, path.velocity, *torch.autograd.grad(loss, [height, courant])])
    for ours, theirs in zip(*found, strict=True):
        close(ours, theirs)


@pytest.mark.parametrize(("boundary", "layers", "count"), [("fixed", 1, 4), ("reflect", 2, 5), ("periodic", 1, 3)])
def test_a_gpus_passes_equal_a_cpus(boundary, layers, count, device):
    inputs, weights, scales = torch.rand(2, 3, 2, 40, 33), 0.3 * torch.rand(2, layers, count, 3), torch.rand(2)
    found = cell_passes.run_frames(boundary, inputs.to(device), weights.to(device), scales.to(device), 3, 2)
    for own, expected in zip(found, passes.run_frames(boundary, inputs, weights, scales, 3, 2), strict=True):
        close(own.cpu(), expected, 1e-5)


@pytest.mark.parametrize("every", [1, 2, 3, 6])
@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_threads_that_share_a_pool_give_what_one_does(boundary, count, every, shared_by_threads, threads, monkeypatch):
    monkeypatch.setattr(passes, "_LEAST_BAND_CELLS", 1)
    water = Water((77, 19), boundary=boundary, damping=nn.Parameter(torch.tensor(0.05)), dtype=torch.float64)
    height = torch.randn(77, 19, dtype=torch.float64, requires_grad=True)

    def results():
        path = dl.rollout(water, water.initial_state(height=height), 6, every=every)
        loss = path.height.sin().sum() + path.velocity.square().sum()
        return [path.height, path.velocity, *torch.autograd.grad(loss, [height, water.damping])]

    threads(1)
    expected = results()
    with shared_by_threads():
        threads(count)
        assert passes._choose_tiling(1, 77, 19, 12, boundary).bands == count
        for ours, theirs in zip(results(), expected, strict=True):
            close(ours, theirs)


def test_an_unstable_courant_number_is_refused():
    with pytest.raises(ValueError, match=r"0\.8 is unstable: the limit is 0\.707.*substeps=2"):
        Water(16, courant=0.8)
    water = Water(16, courant=nn.Parameter(torch.tensor(0.707)))
    assert dl.rollout(water, water.initial_state(height=torch.randn(16, 16)), 2000).height.abs().max() < 20
    with torch.no_grad():
        water.courant += 0.01
    with pytest.raises(ValueError, match=r"0\.707"):
        water(water.initial_state())


@pytest.mark.parametrize("boundary", BOUNDARIES)
def test_a_standing_wave_converges_to_its_frequency_at_second_order(boundary):
    def error(side):
        cells = side - 1 if boundary == "fixed" else side  # fixed edges lie one cell outside the grid
        x = (torch.arange(cells, dtype=torch.float64) + (1 if boundary == "fixed" else 0.5)) / side
        wave = torch.sin if boundary == "fixed" else torch.cos
        mode = wave(2 * math.pi * x)[:, None] * wave(4 * math.pi * x)
        water = Water(cells, boundary=boundary, dtype=torch.float64)
        heights = dl.rollout(water, water.initial_state(height=mode), 2 * side).height[:, 0]
        frequency = 0.5 * math.hypot(2, 4) * math.pi / side
        return float((heights - mode * torch.cos(frequency * torch.arange(2 * side + 1.0))[:, None, None]).abs().max())

    coarse, middle, fine = map(error, (32, 64, 128))
    assert fine < 0.005
    assert (coarse / middle, middle / fine) == pytest.approx((4, 4), rel=0.05)


def test_damping_takes_energy_at_its_rate():
    water = Water(32, damping=0.01, boundary="periodic", dtype=torch.float64)
    wave = torch.cos(torch.arange(32.0) * math.pi / 4).expand(32, 32)
    heights = dl.rollout(water, water.initial_state(height=wave), 420).height
    assert float(heights[400:].abs().max()) == pytest.approx(math.exp(-0.01 / 2 * 400), rel=0.05)


@pytest.mark.parametrize("boundary", ["reflect", "periodic"])
def test_a_paddle_pulls_the_surface_to_its_action_and_conserves_volume(boundary):
    water = Water(48, paddles=[(20, 30)], damping=0.2, boundary=boundary, dtype=torch.float64)
    height = dl.rollout(water, water.initial_state(), 3000, actions=torch.full((3000, 1, 1), -2.0), every=3000).height[
        -1, 0
    ]
    assert float(height[20, 30] - height[44, 6]) == pytest.approx(-2, rel=1e-3)
    assert abs(float(height.sum())) < 1e-9


def test_the_observation_is_the_clock_and_the_gauges():
    water = Water((4, 6), gauges=[(0, 5), (3, 1)], clock_period=8, clock_harmonics=2)
    state = water.initial_state(height=torch.arange(24.0).view(4, 6)).replace(clock=10)
    close(water.observe(state), [[1, 0, 0, -1, 5, 19]], 1e-6)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"size": 0}, "size must be at least 1"),
        ({"size": (1, 2, 3)}, "rows, columns"),
        ({"size": 100_000}, "at most"),
        ({"boundary": "open"}, "reflect, fixed, periodic"),
        ({"damping": -1}, "damping must be finite and at least 0"),
        ({"courant": [0.1, 0.2]}, "one number"),
        ({"paddles": [1, 2, 3]}, "count or a list"),
        ({"gauges": [(0, 256)]}, "in the pool"),
        ({"courant": torch.tensor(0.5, requires_grad=True)}, "parameters="),
    ],
)
def test_bad_arguments_name_the_cure(keywords, message):
    with pytest.raises(ValueError, match=message):
        Water(**keywords)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_ten_thousand_steps_take_little_memory():
    command = [sys.executable, "-m", "benchmarks.first_call", "wave-10000", "cpu"]
    assert int(subprocess.check_output(command, cwd=Path(__file__).parents[2]).split()[-1]) < 500e6


@pytest.mark.parametrize("damping", [0.0013, 0.004, 0.02])
def test_level_water_stays_level_in_single_precision(damping, device):
    water, height = Water(8, damping=damping, device=device), torch.ones(8, 8, device=device, requires_grad=True)
    last = dl.rollout(water, water.initial_state(height=height), 5000).height[-1]
    close(last, torch.ones_like(last), 1e-5)
    close(torch.autograd.grad(last.sum(), height)[0], torch.ones_like(height), 1e-3)


@pytest.mark.parametrize("every", [5000, 1000])
def test_slight_damping_leaves_a_long_gradient_right_in_single_precision(every):
    torch.manual_seed(0)
    start, weight, found = 1 + torch.randn(2, 16, 16) / 10, 1 + torch.randn(16, 16), []
    for dtype in (torch.float32, torch.float64):
        water, height = Water(16, dtype=dtype), start.to(dtype, copy=True).requires_grad_()
        velocity, damping = torch.zeros_like(height, requires_grad=True), {"damping": torch.tensor([1e-4, 3e-5])}
        state = water.initial_state(height=height, velocity=velocity)
        path = dl.rollout(water, state, 5000, every=every, parameters=damping)
        found.append(torch.autograd.grad((weight * path.height).sum(), [height, velocity]))
    for single, double in zip(*found, strict=True):
        close(single.double(), double, 2e-3)


def test_a_lift_has_no_bounds():
    assert Water(8, paddles=2).action_range() == (-math.inf, math.inf)

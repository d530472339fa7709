import numpy as np
import pytest
import torch

import difflab as dl
from difflab.examples import beam, grains
from tests.helpers import close


def explicit_limit(nodes=16):
    """2 / the highest frequency, from the textbook's matrix of a frame element and the lumped masses."""
    h, area, moment = beam.LENGTH / nodes, beam.THICKNESS, beam.THICKNESS**3 / 12
    element, stiffness = np.zeros((6, 6)), np.zeros((3 * nodes + 3,) * 2)
    bending = [[12, 6 * h, -12, 6 * h], [6 * h, 4 * h * h, -6 * h, 2 * h * h]]
    bending += [[-12, -6 * h, 12, -6 * h], [6 * h, 2 * h * h, -6 * h, 4 * h * h]]
    element[np.ix_([0, 3], [0, 3])] = area / h * np.array([[1, -1], [-1, 1]])
    element[np.ix_([1, 2, 4, 5], [1, 2, 4, 5])] = moment / h**3 * np.array(bending)
    for k in range(0, 3 * nodes, 3):
        stiffness[k : k + 6, k : k + 6] += beam.MODULUS * element
    scale = beam.Beam(nodes).mass.flatten().numpy() ** -0.5
    return 2 / np.linalg.eigvalsh(scale[:, None] * stiffness[3:, 3:] * scale).max() ** 0.5


def test_the_beam_takes_long_steps_sags_as_theory_says_and_gives_its_stiffness_away(run):
    assert 100 * explicit_limit() <= beam.DT
    metrics = run("beam", "--no-video")["metrics"]
    assert metrics["modulus"] == pytest.approx(2.7e8, rel=0.01)
    assert metrics["sag"] == pytest.approx(1000 * 9.81 * 0.03 / (8 * 2.7e8 * 0.03**3 / 12), rel=0.03)


@pytest.mark.parametrize("modulus", [beam.MODULUS, beam.MODULUS / 10])  # which sags by half its length
def test_the_beams_gradient_equals_finite_differences(modulus):
    sim = beam.Beam(modulus=modulus)

    def tip(value):
        return (
            dl.rollout(sim, sim.initial_state(), beam.STEPS, parameters={"modulus": value})
            .x[:, 0, -1]
            .square()
            .sum(0)[1]
        )

    value = torch.tensor(modulus, dtype=torch.float64, requires_grad=True)
    slope = (tip(modulus * (1 + 1e-5)) - tip(modulus * (1 - 1e-5))) / 2e-5
    close(modulus * torch.autograd.grad(tip(value), value)[0], slope, 1e-6)
    dl.gradcheck(sim, steps=beam.STEPS, tolerance=1e-6)


def test_the_beam_says_when_newton_is_cut_short():
    sim = beam.Beam(iterations=1)
    with pytest.raises(dl.SimulationError, match="the solve for 'pose' did not converge"):
        dl.rollout(sim, sim.initial_state(), 10)


def test_the_grains_go_through_a_hoop_that_was_moved(run):
    result = run("grains", "--no-video", "--goal", "1.2", "0.25", "--seed", "11")
    x = np.load(result["folder"] / "trajectory.npz")["x"]
    assert (np.linalg.norm(x - (1.2, 0.25), axis=2).min(0) < 0.08).mean() >= 0.8
    assert result["initial_metrics"]["share_in_goal"] == 0


def test_the_grains_gradient_equals_that_of_all_pairs_in_torch():
    """Until they have left the ramp. So many contacts have too many kinks for finite differences."""
    sim = grains.Grains().double()
    x, v, radius, points = sim.default_x, sim.default_v, sim.radius, torch.cat([sim.top, sim.heights])

    def push(overlap, parting):
        return grains.STIFFNESS * overlap.relu() * (1 - grains.DAMPING * parting).relu()

    for _ in range(60 * 16):
        apart = x[:, None] - x
        distance = (apart.square().sum(2) + torch.eye(len(x))).sqrt()
        normal = apart / distance[..., None]
        force = push(radius[:, None] + radius - distance, (normal * (v[:, None] - v)).sum(2))[..., None] * normal
        t, curve = (x[:, :1] / 0.6).clamp(-0.05 / 0.6, 0.65 / 0.6), points[None]
        while curve.shape[1] > 2:  # de Casteljau
            curve = curve[:, :-1] + t * curve.diff()
        height, slope = (curve[:, :1] + t * curve.diff())[:, 0], 4 / 0.6 * curve.diff()[:, 0]
        up = torch.nn.functional.normalize(torch.stack([-slope, torch.ones_like(slope)], dim=1))
        by_ramp = (1 - (x[:, 0] - 0.6) / 0.05).clamp(0, 1) * push(
            radius - (x[:, 1] - height) * up[:, 1], (up * v).sum(1)
        )
        by_floor = push(radius - x[:, 1], v[:, 1])[:, None] * torch.stack([-v[:, 0].tanh(), torch.ones(len(x))], dim=1)
        v = v + 0.01 / 16 * (force.sum(1) + by_ramp[:, None] * up + by_floor - x.new_tensor([0, 9.81]))
        x = x + 0.01 / 16 * v
    found = dl.rollout(sim, sim.initial_state(), 60).x[-1, 0]
    close(found, x, 1e-8)
    close(*(torch.autograd.grad(end.square().sum(), sim.heights)[0] for end in (found, x)), 1e-6)

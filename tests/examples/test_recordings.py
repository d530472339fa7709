"""The models that the examples write are judged by MuJoCo, on the recordings that the fit did not see."""

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.examples import cube_toss, pendulum
from difflab.experiments import fitting
from tests.simulators.articulated.oracle import Run, converged


def simulated(m, recording, interval):
    substeps = round(interval / m.opt.timestep)
    assert substeps * m.opt.timestep == pytest.approx(interval)
    return Run(m, *np.split(recording[0], [m.nq]), np.zeros(((len(recording) - 1) * substeps, 0))).qpos[::substeps]


def fitted(result):
    return converged(mujoco.MjModel.from_xml_path(str(result["folder"] / "model.xml")))


@pytest.mark.slow
@pytest.mark.parametrize(("options", "most"), [(["--iterations", 0], 20), ([], 0.5)])
def test_the_pendulum(run, options, most):
    """The recording's authors fitted all these clips, and their values are off by 0.55°."""
    result = run("pendulum", "--no-video", *options)
    m, clips = fitted(result), np.load(cube_toss.DATA / "double_pendulum.npz")["state"][1::2].astype(float)
    hinges = clips - np.roll(clips, 1, 2) * [0, 1, 0, 1]
    errors = np.array([simulated(m, clip, 0.001).cumsum(1) for clip in hinges]) - clips[..., :2]
    assert np.degrees(np.sqrt(np.square(errors).mean())) == pytest.approx(result["metrics"]["unseen_degrees"], rel=1e-4)
    assert result["metrics"]["unseen_degrees"] < most
    assert options or m.body_pos[2, 2] == pytest.approx(0.1727, rel=0.01)
    assert result["reached_target"] == (not options)
    assert bool(result["parameters"]) == (not options)
    if not options:
        length, mass = (result["parameters"][f"first_{name}"] for name in ("length", "mass"))
        assert abs(length["value"] - 0.1727) < 2 * length["standard_error"] < 0.001
        assert mass["standard_error"] is None


@pytest.mark.slow
def test_the_pendulums_errors_hold_a_known_truth():
    """The true pendulum is a little different in each clip, and its recorded rates are noisy."""
    fit, holds = pendulum.FitPendulum(fitting.Options()).requires_grad_(False), []
    fit.improve()
    truth, weights = fit.reported(fit.unknowns()), fit.logarithms.clone()
    true_values, starts = fit.estimates(), fit.clips[0].clone()
    for _ in range(12):
        each = {name: value.expand(len(starts), *value.shape) for name, value in true_values.items()}
        each["body_inertia"] = each["body_inertia"] * (1 + 0.003 * torch.randn(len(starts), 3, 1))
        start = fit.robot.initial_state(qpos=starts[:, :2], qvel=starts[:, 2:])
        path = dl.rollout(fit.robot, start, len(fit.clips) - 1, parameters=each)
        fit.clips = torch.cat([path.qpos, path.qvel + 0.05 * torch.randn_like(path.qvel)], 2)
        fit.logarithms.copy_(weights)
        fit.improve()
        found = {name: pair for name, pair in fit.fitted_parameters().items() if name.endswith(("length", "moment"))}
        holds += [abs(value - truth[name]) < 2 * error < 0.1 for name, (value, error) in found.items()]
    assert np.mean(holds) > 0.9


@pytest.mark.parametrize(
    ("options", "most"), [(["--iterations", 1], (90, 35)), pytest.param([], (13.5, 18), marks=pytest.mark.slow)]
)
def test_the_cube(run, options, most):
    result = run("cube-toss", "--no-video", *options)
    m, recorded, errors = fitted(result), np.load(cube_toss.DATA / "cube_tosses.npz"), []
    for toss in np.split(recorded["state"].astype(float), recorded["lengths"].cumsum()[:-1])[1::2]:
        qpos = simulated(m, toss, 1 / 148)
        cosines = np.abs((qpos[:, 3:] * toss[:, 3:7]).sum(1)) / np.linalg.norm(toss[:, 3:7], axis=1)
        place = np.linalg.norm(qpos[:, :3] - toss[:, :3], axis=1).mean()
        errors.append([100 * place / 0.1048, np.degrees(2 * np.arccos(cosines.clip(max=1))).mean()])
    assert np.mean(errors, 0) == pytest.approx(
        [result["metrics"][f"unseen_{k}"] for k in ("percent", "degrees")], rel=0.03
    )
    assert (np.mean(errors, 0) < most).all()
    assert options or result["parameters"]["friction"]["standard_error"] < 0.01

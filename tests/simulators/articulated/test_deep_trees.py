"""Deep trees are solved without matrices where they can be, and move as in MuJoCo either way."""

import mujoco
import numpy as np
import pytest
import torch

from difflab.simulators import Articulated
from difflab.simulators.articulated import structure
from tests.helpers import close
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import random_model
from tests.simulators.articulated.test_against_mujoco import assert_agrees
from tests.simulators.articulated.test_precision import chain


@pytest.mark.slow
@pytest.mark.parametrize("integrator", ["EULER", "IMPLICITFAST", "RK4"])
def test_a_long_chain_with_limits_and_friction_loss_has_mujocos_motion_and_slopes(integrator):
    m = chain(30, damping=0.05, range=[-10, 10], frictionloss=0.01, armature=1e-3)
    m.opt.integrator = getattr(mujoco.mjtIntegrator, f"mjINT_{integrator}")
    m.geom_contype[:] = m.geom_conaffinity[:] = m.body_contype[:] = m.body_conaffinity[:] = 0
    run = oracle.wander(oracle.converged(m), 0, 100)
    robot = Articulated(m, impacts="exact", dtype=torch.float64)
    assert max(oracle.step_errors(robot, run).values()) < 1e-8
    assert oracle.gradient_error(m, robot, run, steps=20) < 1e-5


def test_a_chain_that_hits_itself_gains_its_matrix_on_the_way():
    m = oracle.converged(chain(30, damping=0.05))
    coil, closing = np.tile([2 * np.pi / 15.6, 0], 15), np.tile([3.0, 0], 15)
    run = oracle.Run(m, coil, closing, np.zeros((30, 0)))
    assert not run.constraints[0][-1]
    assert any(geoms for *_, geoms in run.constraints)
    robot = Articulated(m, impacts="exact", dtype=torch.float64)
    close(oracle.states_of(robot, coil, closing, run.ctrl[:, None])[:, 0], torch.tensor(run.states), 1e-7)
    assert oracle.gradient_error(m, robot, run, steps=30) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["humanoid", "ant", "swimmer"])
def test_branching_robots_are_right_by_the_same_algorithm(name, monkeypatch):
    monkeypatch.setattr(structure, "_DEEP", 1)
    assert_agrees(oracle.judge(oracle.gymnasium_model(name)))


@pytest.mark.slow
def test_random_models_are_too(monkeypatch):
    monkeypatch.setattr(structure, "_DEEP", 1)
    found = [oracle.judge(random_model(seed), seed) for seed in range(30)]
    for errors, tolerance in zip(zip(*found, strict=True), oracle.TOLERANCES, strict=True):
        judged = [error for error in errors if error is not None]
        assert len(judged) >= 15
        assert max(judged) < tolerance

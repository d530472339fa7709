"""float32 beside float64. `python -m tests.simulators.articulated.precision 0 200` judges random robots."""

import sys

import mujoco
import numpy as np
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import random_model

STEPS, BATCH, TOLERANCE = 20, 4, 1e-3


def harsh_model(seed):
    """Friction from 0 to 2, and masses over up to six decades. Half have no armature."""
    m, draw = random_model(seed), np.random.default_rng([seed, 1])
    friction = draw.choice([0, 10 ** draw.uniform(-5, 0), draw.uniform(0, 2), draw.uniform(0, 2)])
    m.geom_friction[:, 0] = friction * draw.uniform(0.5, 1, m.ngeom)
    m.pair_friction[:, :2] = friction
    factors = 10 ** (draw.choice([0.5, 1.5, 3, 3]) * draw.uniform(-1, 1, m.nbody))
    m.body_mass *= factors
    m.body_inertia *= factors[:, None]
    if seed % 4 < 2:
        m.dof_armature[m.dof_armature > 0] = 1e-9
    for name in ("dof_damping", "dof_frictionloss"):
        getattr(m, name)[:] *= np.minimum(factors, 1)[m.dof_bodyid]
    m.jnt_stiffness *= np.minimum(factors, 1)[m.jnt_bodyid]
    mujoco.mj_setConst(m, mujoco.MjData(m))
    return m


def starts(m, seed):
    """States from along a run of MuJoCo's, and controls, that float32 holds exactly."""
    run, draw = oracle.wander(m, seed, 50 * BATCH), np.random.default_rng(seed)
    is_sane = np.logical_and.accumulate(np.abs(run.states).max(1) < 1e3)
    chosen = np.linspace(0, is_sane.sum() - 1, BATCH + 1).astype(int)[:-1]
    ctrl = draw.uniform(-1, 1, (STEPS, BATCH, m.nu))
    return [torch.tensor(values).float() for values in (run.qpos[chosen], run.qvel[chosen], ctrl)]


def distance(found, expected):
    """The worst of all steps."""
    return float(((found - expected).abs().amax(-1) / expected.abs().amax(-1).clamp(min=1)).max())


def errors(m, given):
    """That of float32 from each start, unless float64 diverges, or moves as far once that start is rounded anew."""
    single, double = Articulated(m), Articulated(m, dtype=torch.float64)
    found = []
    for k in range(len(given[0])):
        qpos, qvel, ctrl = (values[..., k : k + 1, :] for values in given)
        try:
            expected = oracle.states_of(double, qpos, qvel, ctrl)
            error = distance(oracle.states_of(single, qpos, qvel, ctrl), expected)
        except dl.SimulationError:
            if _sensitivity(double, qpos, qvel, ctrl) < TOLERANCE:
                raise
            continue
        if error < TOLERANCE or _sensitivity(double, qpos, qvel, ctrl) < TOLERANCE:
            found.append(error)
    return found


def _sensitivity(double, qpos, qvel, ctrl):
    draw = torch.Generator().manual_seed(0)

    def nudged(values):
        noise = 2 * torch.rand(16, values.shape[1], generator=draw, device="cpu").double().to(values.device) - 1
        return torch.cat([values, values + 2.0**-23 * values.abs().clamp(min=1) * noise])

    try:
        states = oracle.states_of(double, nudged(qpos), nudged(qvel), ctrl)
    except dl.SimulationError:
        return np.inf
    return distance(states[:, 1:], states[:, :1])


def judge(seed):
    return errors(m := harsh_model(seed), starts(m, seed))


if __name__ == "__main__":
    judged = {seed: judge(seed) for seed in range(*map(int, sys.argv[1:]))}
    every = np.concatenate(list(judged.values()))
    print({seed: max(own) for seed, own in judged.items() if max(own, default=0) >= TOLERANCE})
    print(f"{len(every)} of {BATCH * len(judged)} starts: median {np.median(every):.1e}, worst {every.max():.1e}")

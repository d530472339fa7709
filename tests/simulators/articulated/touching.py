"""Two geoms in shallow contact, and the contacts that difflab finds between them."""

import mujoco
import numpy as np
import torch

import difflab as dl
from difflab.simulators import Articulated
from difflab.simulators.articulated.dynamics.integration import start_place
from difflab.simulators.articulated.model import derived
from difflab.simulators.articulated.step import StepBuilder, needed
from tests.simulators.articulated.oracle import converged
from tests.simulators.articulated.random_models import tag

MOST = 16
_STONE = np.random.default_rng(3).normal(size=(20, 3))
STONE = _STONE / np.linalg.norm(_STONE, axis=1, keepdims=True) * [0.1, 0.08, 0.06]


def geom(shape, size, **more):
    return tag("geom", type=shape, **({"mesh": "stone"} if shape == "mesh" else {"size": size}), **more)


def pair_model(base, tip, size=(0.1, 0.13, 0.07), vertices=STONE, **option):
    """The base stands at the origin, and the tip is free."""
    body = tag("body", tag("freejoint"), geom(tip, [0.05, 0.08, 0.06]))
    parts = (
        tag("option", **option),
        tag("asset", tag("mesh", name="stone", vertex=vertices)),
        tag("worldbody", geom(base, size), body),
    )
    return converged(mujoco.MjModel.from_xml_string(tag("mujoco", *parts)))


def touching(m, count, seed=0, deepest=0.004):
    """Random poses of the tip, each brought in along a line until it is a little way into the base."""
    draw, d, found = np.random.default_rng(seed), mujoco.MjData(m), []
    for _ in range(count):
        line, turn, depth = draw.normal(size=3), draw.normal(size=4), draw.uniform(0.1, 1) * deepest
        line[2] = abs(line[2]) + (m.geom_type[0] == 0)
        near, far, line = 0.0, 1.0, line / np.linalg.norm(line)
        for _ in range(20):
            d.qpos = np.r_[(near + far) / 2 * line, turn / np.linalg.norm(turn)]
            mujoco.mj_kinematics(m, d)
            is_apart = mujoco.mj_geomDistance(m, d, 0, 1, 1, None) > -depth
            near, far = (near, (near + far) / 2) if is_apart else ((near + far) / 2, far)
        found.append(d.qpos.copy())
    return np.array(found)


def deepest_by_mujoco(m, qpos):
    """The distance, and the normal toward the free geom."""
    d, ends = mujoco.MjData(m), np.zeros(6)
    d.qpos = qpos
    mujoco.mj_kinematics(m, d)
    distance = mujoco.mj_geomDistance(m, d, 0, 1, 1, ends)
    return distance, (ends[3:] - ends[:3]) / distance


@dl.stage
def report(now, next, p, c):
    if c < now.blocks:
        side = 2 * now.geoms[c, 0] - 1
        next.found[c, 0] = now.distance[c]
        for axis in dl.language.ti.static(range(3)):
            next.found[c, 1 + axis], next.found[c, 4 + axis] = side * now.normal[c, axis], now.point[c, axis]
    if c == 0:
        next.qpos[:], next.qvel[:] = now.qpos[:], now.qvel[:]


def contacts(m, qpos, dtype=torch.float64):
    """For each pose, rows of a distance, a normal toward the free geom and a point. Unused rows are zeros."""
    robot = Articulated(m, dtype=dtype)
    builder = StepBuilder(robot._model, robot._tables)
    found = derived.derive(robot._model, robot._tables, robot.parameter_values())
    probe = dl.Simulator(
        state={"qpos": m.qpos0, "qvel": np.zeros(m.nv), "found": np.zeros((MOST, 7))},
        stages=[
            start_place.over(m.nq),
            *needed([*builder.places(), *builder.velocities(), *builder.contacts("blocks")], {}),
            report.over(MOST),
        ],
        scratch=builder.scratch() | {"blocks_needed": dl.integers(), "needs_float64": dl.integers()},
        parameters={
            name: value[0] if value.is_floating_point() else value[0].int()
            for name, value in found.items()
            if name != "gravity"
        },
        dtype=dtype,
    )
    return probe(probe.initial_state(qpos=qpos)).found

"""Two geoms in shallow contact, and the contacts that difflab finds between them."""

import mujoco
import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.transform import Rotation

import difflab as dl
from difflab.simulators import Articulated
from difflab.simulators.articulated.dynamics.integration import start_place
from difflab.simulators.articulated.model import derived
from difflab.simulators.articulated.phases import needed
from difflab.simulators.articulated.step import StepBuilder
from tests.simulators.articulated.oracle import converged
from tests.simulators.articulated.random_models import tag

MOST = 16
_STONE = np.random.default_rng(3).normal(size=(20, 3))
STONE = _STONE / np.linalg.norm(_STONE, axis=1, keepdims=True) * [0.1, 0.08, 0.06]


def sole(corners, seed=0):
    """A prism whose two large faces have that many corners, unevenly spaced."""
    angles = np.sort(np.random.default_rng(seed).uniform(0, 2 * np.pi, corners))
    return np.array([(0.1 * np.cos(angle), 0.05 * np.sin(angle), z) for angle in angles for z in (-0.02, 0.02)])


def pebble(count, seed=0):
    points = np.random.default_rng(seed).normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True) * [0.1, 0.03, 0.06]


def geom(shape, size, **more):
    return tag("geom", type=shape, **({"mesh": "stone"} if shape == "mesh" else {"size": size}), **more)


def pair_model(base, tip, size=(0.1, 0.13, 0.07), vertices=STONE, margin=0, **option):
    """The base stands at the origin, and the tip is free."""
    body = tag("body", tag("freejoint"), geom(tip, [0.05, 0.08, 0.06]))
    parts = (
        tag("option", **option),
        tag("asset", tag("mesh", name="stone", vertex=vertices)),
        tag("worldbody", geom(base, size, margin=margin), body),
    )
    return converged(mujoco.MjModel.from_xml_string(tag("mujoco", *parts)))


def _brought_in(m, start, line, turn, depth):
    """The pose on a line at which the tip is that far into the base."""
    d, near, far = mujoco.MjData(m), 0.0, 1.0
    for _ in range(20):
        d.qpos = np.r_[start + (near + far) / 2 * line, turn]
        mujoco.mj_kinematics(m, d)
        is_apart = mujoco.mj_geomDistance(m, d, 0, 1, 1, None) > -depth
        near, far = (near, (near + far) / 2) if is_apart else ((near + far) / 2, far)
    return d.qpos.copy()


def touching(m, count, seed=0, deepest=0.004):
    """Random poses of the tip, each a little way into the base."""
    draw, found = np.random.default_rng(seed), []
    for _ in range(count):
        line, turn, depth = draw.normal(size=3), draw.normal(size=4), draw.uniform(0.1, 1) * deepest
        line[2] = abs(line[2]) + (m.geom_type[0] == 0)
        found.append(_brought_in(m, 0, line / np.linalg.norm(line), turn / np.linalg.norm(turn), depth))
    return np.array(found)


def lying(m, count, seed=0, deepest=0.004):
    """Poses in which a face, an edge or a side of the tip is within some degrees of flat on one of the base."""
    draw, found, cube = np.random.default_rng(seed), [], Rotation.create_group("O")
    for _ in range(count):
        side, rolled = cube[draw.integers(24)], draw.uniform(0, 1.5) * (draw.random() < 0.3)
        tilt = Rotation.from_rotvec(draw.normal(size=3) * draw.choice([0.003, 0.05]))
        turn = side * tilt * Rotation.from_euler("xz", [rolled, draw.uniform(0, 7)]) * cube[draw.integers(24)]
        start, line = side.apply([[*draw.uniform(-0.08, 0.08, 2), 0], [0, 0, 1]])
        found.append(_brought_in(m, start, line, turn.as_quat(scalar_first=True), draw.uniform(0.1, 1) * deepest))
    return np.array(found)


def contacts_by_mujoco(m, qpos):
    """As `contacts` gives them, without unused rows."""
    d = mujoco.MjData(m)
    d.qpos = qpos
    mujoco.mj_kinematics(m, d)
    mujoco.mj_collision(m, d)
    return np.c_[d.contact.dist, d.contact.frame[:, :3] * (2 * d.contact.geom[:, 1:] - 1), d.contact.pos]


def mismatch(found, expected):
    """The largest difference of two lists of contacts in any order, or infinity if their lengths differ."""
    found = found[found.any(1)]
    if len(found) != len(expected):
        return np.inf
    errors = np.abs(found[:, None] - expected).max(2)
    return errors[linear_sum_assignment(errors)].max(initial=0)


@dl.stage
def report(now, next, p, c):
    if c < now.blocks:
        side = 2 * now.geoms[c, 0] - 1
        next.found[c, 0] = now.distance[c]
        for axis in dl.language.ti.static(range(3)):
            next.found[c, 1 + axis], next.found[c, 4 + axis] = side * now.normal[c, axis], now.point[c, axis]
    if c == 0:
        next.qpos[:], next.qvel[:] = now.qpos[:], now.qvel[:]


def contacts(m, qpos, dtype=torch.float64, geom_size=None):
    """For each pose, rows of a distance, a normal toward the free geom and a point. Unused rows are zeros."""
    robot = Articulated(m, dtype=dtype)
    builder = StepBuilder(robot._model, robot._tables)
    found = derived.derive(robot._model, robot._tables, robot.parameter_values())
    sized = (
        {}
        if geom_size is None
        else derived.of_geoms(robot._tables, robot.parameter_values() | {"geom_size": geom_size[None]})
    )
    probe = dl.Simulator(
        state={"qpos": m.qpos0, "qvel": np.zeros(m.nv), "found": np.zeros((MOST, 7))},
        stages=[
            start_place.over(m.nq),
            *needed([*builder.places(), *builder.velocities(), *builder.contacts({})], {}),
            report.over(MOST),
        ],
        scratch=builder.scratch() | builder.shared_scratch(),
        parameters={
            name: value[0] if value.is_floating_point() else value[0].int()
            for name, value in found.items()
            if name != "gravity"
        },
        dtype=dtype,
    )
    parameters = {name: value[0] for name, value in sized.items() if name in ("geom_scale", "geom_round")}
    return dl.rollout(probe, probe.initial_state(qpos=qpos), 1, parameters=parameters).found[-1]

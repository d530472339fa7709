import itertools

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.simulators import Articulated
from tests.contract import assert_curvature_is_right
from tests.helpers import close
from tests.simulators.articulated import oracle
from tests.simulators.articulated.random_models import SHAPES, tag
from tests.simulators.articulated.random_sensors import forward

pytestmark = pytest.mark.slow
NAMES = "floor", *SHAPES, *(f"other_{shape}" for shape in SHAPES)
PAIRS = list(itertools.combinations(NAMES, 2))


def scene(*sensors):
    """Two of each shape, each on a free body. Only the meshes may collide, so that they have hulls."""

    def body(name):
        shape = name.removeprefix("other_")
        size = {"mesh": "stone", "conaffinity": 0} if shape == "mesh" else {"size": [0.05, 0.08, 0.11]}
        masks = {"contype": 2} if shape == "mesh" else {"contype": 0, "conaffinity": 0}
        site = tag("site", name=name, type="box", size=[0.02, 0.03, 0.04], pos=[0.1, 0, 0])
        return tag("body", tag("freejoint"), tag("geom", name=name, type=shape, **size, **masks), site, name=name)

    stone = tag("mesh", name="stone", vertex=np.random.default_rng(0).uniform(-0.1, 0.1, (20, 3)))
    world = tag("worldbody", tag("geom", name="floor", type="plane", size=[1, 1, 1]), *map(body, NAMES[1:]))
    m = mujoco.MjModel.from_xml_string(tag("mujoco", tag("asset", stone), world, tag("sensor", *sensors)))
    return oracle.converged(m), Articulated(m, dtype=torch.float64)


def scattered(count, seed=0):
    draw = np.random.default_rng(seed)
    places, turns = draw.uniform(-0.5, 0.5, (count, len(NAMES) - 1, 3)), draw.normal(size=(count, len(NAMES) - 1, 4))
    return np.concatenate([places, turns / np.linalg.norm(turns, axis=2, keepdims=True)], 2).reshape(count, -1)


def mujocos(m, qpos):
    numbers = [[m.geom(name).id for name in pair] for pair in PAIRS]
    states = (forward(m, own, 0, 0) for own in qpos)
    return np.array([[mujoco.mj_geomDistance(m, d, a, b, 10, None) for a, b in numbers] for d in states])


@pytest.mark.parametrize("alignment", [1, 1e-2, 1e-4, 0], ids="turned by {}".format)
def test_the_distance_of_any_two_shapes_is_mujocos(alignment):
    (m, robot), qpos = scene(), scattered(40)
    qpos = qpos.reshape(40, -1, 7) * ([1, 1, 1, 0] + [alignment] * 3) + [0, 0, 0, 1, 0, 0, 0]
    expected = mujocos(m, qpos := qpos.reshape(40, -1))
    found = robot.measure(robot.initial_state(qpos=qpos)).distance(*zip(*PAIRS, strict=True)).numpy()
    assert (expected < 0).sum() > 100
    assert (expected < -0.05).sum() > 10
    assert np.abs(found - expected).max() < 3e-6


def test_the_nearest_points_lie_on_both_shapes_also_where_faces_are_parallel():
    m, robot = scene(tag("fromto", geom1="other_box", geom2="box", cutoff=5))
    qpos = np.tile(m.qpos0, (20, 1))
    qpos[:, m.jnt_qposadr[2] :][:, :3] = np.random.default_rng(0).uniform([-0.15, -0.2, 0.3], [0.15, 0.2, 0.4], (20, 3))
    seen, size = robot.measure(robot.initial_state(qpos=qpos)), torch.tensor([0.05, 0.08, 0.11]).double()
    start, end = seen.sensordata.split(3, 1)
    close((end - start).norm(dim=1), seen.distance("box", "other_box"), 1e-9)
    for point in (start, end - seen.xpos[:, robot.index("body", "box")]):
        close((point.abs() / size).amax(1), torch.ones(20), 1e-6)


def test_sensors_between_bodies_and_sites_are_mujocos_and_have_all_derivatives():
    sides = [{"site1": "mesh", "body2": "cylinder"}, {"body1": "ellipsoid", "geom2": "capsule"}]
    sides += [{"geom1": "mesh", "geom2": "floor"}, {"site1": "box", "site2": "sphere"}]
    m, robot = scene(*(tag(kind, **own, cutoff=5) for own in sides for kind in ("distance", "normal", "fromto")))
    given = {"qpos": torch.tensor(scattered(3)), "size": robot.geom_size.expand(3, -1, -1).clone()}

    def readings(own):
        return robot.measure(robot.initial_state(qpos=own["qpos"]), parameters={"geom_size": own["size"]}).sensordata

    close(readings(given), np.stack([forward(m, own, 0, 0).sensordata for own in scattered(3)]), 1e-4)
    dl.gradcheck(lambda qpos: readings(given | {"qpos": qpos}), given["qpos"])
    assert_curvature_is_right(readings, given)


def test_wrong_geoms_are_refused():
    robot = scene()[1]
    seen = robot.measure(robot.initial_state())
    for first, second, why in [("floor", 0, "two planes"), (99, 0, "no geom 99"), ([1, 2], [3, 4, 5], "equally long")]:
        with pytest.raises(ValueError, match=why):
            seen.distance(first, second)

"""Finds a robot's feet, and a pose in which it stands on them. `m` is an MjModel with a plane, and `d` its data."""

from typing import Any, NamedTuple

import numpy as np

from difflab.simulators.articulated.model.loading import CAPSULE, PLANE, SPHERE

_NEAR, _SAME_SOLE = 0.15, 0.02  # shares of the trunk's height: from the lowest foot to any other, and within a foot
_CROUCH = 0.25  # a share of the legs' length
_FIRST_BEND, _LONGEST_TURN, _ITERATIONS = 0.3, 0.2, 50  # of the search for a crouch. Turns are in radians.
_UPRIGHT = 0.85  # the least cosine of the trunk's tilt
_FAR = 1e6  # m
_CURE = "Give it a <keyframe> in which it stands; for a URDF, in the MJCF that Articulated.save writes."


class Foot(NamedTuple):
    body: int
    geoms: list[int]
    point: Any  # in the body's frame: the centre of a round foot, or else where it touches
    gap: float  # to the floor


def floor_of(m: Any) -> int:
    return int(np.flatnonzero(m.geom_type == PLANE)[0])


def posed(mujoco: Any, m: Any, qpos: Any) -> Any:
    d = mujoco.MjData(m)
    d.qpos = qpos
    mujoco.mj_kinematics(m, d)
    mujoco.mj_comPos(m, d)
    return d


def _ancestors(m: Any, body: int) -> list[int]:
    return [parent, *_ancestors(m, parent)] if (parent := int(m.body_parentid[body])) else []


def find_feet(mujoco: Any, m: Any, d: Any) -> list[Foot]:
    """Of the lowest bodies, those that carry no other. The right ones come first, each side's from the rear."""
    trunk, floor = m.jnt_bodyid[0], floor_of(m)
    if d.xmat[trunk, 8] < _UPRIGHT:
        raise ValueError("its trunk's z axis must point up, and its x axis forward. Turn the trunk's frame.")
    can_touch = ((m.geom_contype | m.geom_conaffinity) != 0) | np.isin(np.arange(m.ngeom), [m.pair_geom1, m.pair_geom2])
    geoms = np.flatnonzero(can_touch & (m.body_rootid[m.geom_bodyid] == trunk))
    segments = np.zeros((len(geoms), 6))
    gaps = np.array([mujoco.mj_geomDistance(m, d, floor, g, _FAR, own) for g, own in zip(geoms, segments, strict=True)])
    is_round = np.isin(m.geom_type[geoms], (SPHERE, CAPSULE))
    points = segments[:, 3:] + np.outer(is_round * m.geom_size[geoms, 0], [0, 0, 1])
    height = d.xpos[trunk, 2] - d.geom_xpos[floor, 2] - gaps.min(initial=_FAR)
    bodies = set(m.geom_bodyid[geoms[gaps < gaps.min(initial=_FAR) + _NEAR * height]].tolist())
    if len(geoms) and m.body_weldid[m.geom_bodyid[geoms[gaps.argmin()]]] == trunk:
        raise ValueError(f"it lies on its trunk. {_CURE}")
    feet = []
    for body in bodies.difference(*(_ancestors(m, body) for body in bodies)):
        own = np.where(m.geom_bodyid[geoms] == body, gaps, np.inf)
        is_sole = own <= own.min() + _SAME_SOLE * height
        point = (points[is_sole].mean(0) - d.xpos[body]) @ d.xmat[body].reshape(3, 3)
        feet.append(Foot(body, geoms[is_sole].tolist(), point, float(own.min())))
    forward, left, _ = np.reshape([_seen_from(d, trunk, foot) for foot in feet], (-1, 3)).T
    if not feet or np.sign(left).sum():
        raise ValueError(
            f"it must stand on as many left feet as right ones, and has {(left > 0).sum()} and {(left < 0).sum()} "
            f"near the floor. {_CURE}"
        )
    return [feet[k] for k in np.lexsort([forward, left > 0])]


def _place_of(d: Any, foot: Foot) -> Any:
    return d.xpos[foot.body] + d.xmat[foot.body].reshape(3, 3) @ foot.point


def _seen_from(d: Any, trunk: int, foot: Foot) -> Any:
    return (_place_of(d, foot) - d.xpos[trunk]) @ d.xmat[trunk].reshape(3, 3)


def _within_limits(mujoco: Any, m: Any, qpos: Any) -> Any:
    joints = np.flatnonzero(m.jnt_limited & (m.jnt_type != mujoco.mjtJoint.mjJNT_BALL))
    limited = np.array(qpos)
    limited[m.jnt_qposadr[joints]] = limited[m.jnt_qposadr[joints]].clip(*m.jnt_range[joints].T)
    return limited


def crouch(mujoco: Any, m: Any) -> Any:
    """`qpos0`, with each foot raised by a share of its depth below the trunk. A straight leg could not lift it.

    By Gauss-Newton steps within the joints' limits. A knee that may bend either way points backward.
    """
    qpos, zero = _within_limits(mujoco, m, m.qpos0), posed(mujoco, m, m.qpos0)
    feet, trunk = find_feet(mujoco, m, posed(mujoco, m, qpos)), m.jnt_bodyid[0]
    if len(feet) == 2:
        raise ValueError(f"a biped's stance cannot be guessed. {_CURE}")
    targets = np.array([_place_of(zero, foot) for foot in feet])
    targets[:, 2] += _CROUCH * (zero.xpos[trunk, 2] - targets[:, 2])
    for foot in feet:
        knee = m.body_jntadr[m.body_weldid[foot.body]]
        qpos[m.jnt_qposadr[knee]] -= _FIRST_BEND * zero.xaxis[knee] @ zero.xmat[trunk, 1::3]
    jacobian = np.zeros((len(feet), 3, m.nv))
    for _ in range(_ITERATIONS):
        d = posed(mujoco, m, qpos)
        places = np.array([_place_of(d, foot) for foot in feet])
        for foot, place, rows in zip(feet, places, jacobian, strict=True):
            mujoco.mj_jac(m, d, rows, None, place, foot.body)
        jacobian[:, :, :6] = 0  # the trunk stays
        step, *_ = np.linalg.lstsq(jacobian.reshape(-1, m.nv), (targets - places).ravel(), rcond=1e-3)
        mujoco.mj_integratePos(m, qpos, step, _LONGEST_TURN / max(np.abs(step).max(), _LONGEST_TURN))
        qpos = _within_limits(mujoco, m, qpos)
    return qpos

"""Puts a floor under a robot whose file has none."""

from typing import Any

import numpy as np

_FAR = 1e6  # m
_CLEARANCE = 1e-5  # m. With none, rounding would decide which geoms touch in the first step.


def add_floor(mujoco: Any, spec: Any, lifts_robot: bool) -> None:
    """A plane at z = 0. If the robot reaches below that, it is lifted onto the plane, or else the plane is lowered.

    A free robot's keyframes were made for a plane at z = 0, so there both stay.
    """
    robots = list(spec.worldbody.bodies)
    names = {element.name for element in (*spec.bodies, *spec.geoms)}
    name = "" if "floor" in names else "floor"
    floor = spec.worldbody.add_body(name=name)  # a body of its own is in no <exclude>
    plane = floor.add_geom(name=name, type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 0.05], group=0)
    plane.contype = plane.conaffinity = 2**31 - 1
    plane.condim, plane.priority = 3, 0
    m = spec.compile()
    if m.nkey and m.njnt and m.jnt_type[0] == mujoco.mjtJoint.mjJNT_FREE:
        return
    d = mujoco.MjData(m)
    mujoco.mj_kinematics(m, d)
    moving = np.flatnonzero(((m.geom_contype | m.geom_conaffinity) != 0) & (m.body_weldid[m.geom_bodyid] != 0))
    depth = max([0, *(_CLEARANCE - mujoco.mj_geomDistance(m, d, plane.id, g, _FAR, None) for g in moving)])
    if lifts_robot:
        for body in robots:
            body.pos[2] += depth
    else:
        floor.pos[2] = -depth

"""Mends the contacts, limits and mimics that MuJoCo's defaults give a URDF. `m` is what the `spec` compiles to."""

from typing import Any

import numpy as np

_OVERLAP = 1e-4  # m. Links that are less deep in each other only touch, as closed fingers do.
_YIELD = 0.05  # the share of a joint's range by which its motor may strain a limit or a mimic
_MOST_IMPEDANCE = 0.999  # any more would cost float32 too many digits
_FINGER_TRAVEL = 0.1  # m: the most of a slide that counts as a finger's
_FINGER_IMPEDANCES = 0.99, _MOST_IMPEDANCE


def exclude_overlaps(mujoco: Any, spec: Any, m: Any) -> None:
    """Collision shapes often reach into each other around a joint, which their contact would jam.

    As in MoveIt, two links never touch if they overlap in the zero pose, or in the nearest one within the limits.
    """
    d, pairs = mujoco.MjData(m), set[tuple[int, int]]()
    limited = np.flatnonzero(m.jnt_limited)
    within_limits = m.qpos0.copy()
    within_limits[m.jnt_qposadr[limited]] = np.clip(0, *m.jnt_range[limited].T)
    for qpos in (m.qpos0, within_limits):
        d.qpos = qpos
        mujoco.mj_kinematics(m, d)
        mujoco.mj_collision(m, d)
        bodies = np.sort(m.geom_bodyid[d.contact.geom[d.contact.dist < -_OVERLAP]])
        pairs |= {(a, b) for a, b in bodies.tolist() if m.body_rootid[a] == m.body_rootid[b]}
    for first, second in sorted(pairs):
        spec.add_exclude(bodyname1=m.body(first).name, bodyname2=m.body(second).name)


def stiffen_constraints(spec: Any, m: Any) -> None:
    """They yield in step with the acceleration, so a strong motor would drive a light finger through them."""
    efforts, invweights = m.jnt_actfrcrange[:, 1] * m.jnt_actfrclimited, m.dof_invweight0[m.jnt_dofadr]
    allowed = _YIELD * np.where(m.jnt_limited, np.ptp(m.jnt_range, axis=1), 1)
    for k in np.flatnonzero(m.jnt_limited).tolist():
        joint = spec.joint(m.joint(k).name)
        _stiffen(joint.solimp_limit, joint.solref_limit[0], efforts[k] * invweights[k], allowed[k])
    for k, mimic in enumerate(spec.equalities):
        joints = [m.eq_obj1id[k], m.eq_obj2id[k]]
        _stiffen(mimic.solimp, mimic.solref[0], efforts[joints].max() * invweights[joints].sum(), allowed[joints[0]])


def harden_fingers(mujoco: Any, spec: Any, m: Any) -> None:
    """A contact yields as a limit does, so a gripper would close through a light object.

    A finger is a link on a joint with limits that either slides a short way or is one side of a mimic.
    """
    is_short_slide = (m.jnt_type == mujoco.mjtJoint.mjJNT_SLIDE) & (np.ptp(m.jnt_range, axis=1) <= _FINGER_TRAVEL)
    is_in_mimic = np.isin(np.arange(m.njnt), [m.eq_obj1id, m.eq_obj2id])
    fingers = m.jnt_bodyid[m.jnt_limited.astype(bool) & (is_short_slide | is_in_mimic)]
    for body in np.flatnonzero(np.isin(m.body_weldid, fingers)).tolist():
        for geom in spec.body(m.body(body).name).geoms:
            geom.solimp[:2], geom.priority = _FINGER_IMPEDANCES, 1  # or it would be averaged with an object's


def _stiffen(solimp: Any, time_constant: float, acceleration: float, allowed: float) -> None:
    """At rest, the violation is about the acceleration times the time constant squared, times 1 - the impedance."""
    unresisted = acceleration * time_constant**2
    if unresisted * (1 - solimp[1]) > allowed:
        solimp[1] = min(1 - allowed / unresisted, _MOST_IMPEDANCE)

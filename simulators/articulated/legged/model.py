"""Gives a legged robot's model what walking needs: a floor, a stance, servos and sensors."""

import copy
from typing import Any, NamedTuple

import numpy as np

from difflab.simulators.articulated.legged.stance import Foot, crouch, find_feet, floor_of, posed
from difflab.simulators.articulated.model.floor import add_floor
from difflab.simulators.articulated.model.inputs import keyframe_number
from difflab.simulators.articulated.model.loading import import_mujoco, opened_spec

STANCE = "stance"  # the keyframe
TRUNK_SENSORS = "trunk velocity", "trunk spin", "trunk up"  # each along the trunk's own axes
FOOT_READINGS = "place", "offset", "velocity", "force"
_TRUNK_SITE = "trunk frame"
_STIFFNESS = 1.4  # of a servo that takes a motor's place, over the robot's weight times its height, for each radian
_DAMPING_TIME = 0.02  # its damping and its joint's, over its stiffness, in seconds
_TOUCH_RADIUS = 0.2  # of the zone in which a foot feels, as a share of the robot's height
_SOFTNESS, _FIRST_IMPEDANCE = 0.01, 0.015  # the least depth over which a contact sets in, in metres; and from what


class LeggedModel(NamedTuple):
    model: Any  # an MjModel
    feet: list[Foot]
    observed: tuple[str, ...]  # sensors
    height: float  # of the trunk over the floor


def foot_sensors(reading: str, feet: int) -> list[str]:
    return [f"foot {k} {reading}" for k in range(feet)]


def prepare(source: Any, keyframe: str | int | None) -> LeggedModel:
    mujoco = import_mujoco()
    if isinstance(source, mujoco.MjModel):
        raise TypeError("Legged adds servos and sensors, which an MjModel cannot take. Give its file or its MjSpec.")
    with opened_spec(source, free_base=None) as spec:
        m = spec.compile()
        if not m.njnt or m.jnt_type[0] != mujoco.mjtJoint.mjJNT_FREE:
            raise ValueError("its first joint must be a <freejoint/> of its trunk. Add that to the file.")
        names = [m.key(k).name for k in range(m.nkey)]
        number = keyframe_number(names, keyframe or 0) if names or keyframe is not None else None
        key = spec.key(STANCE) or spec.add_key(name=STANCE)
        if not (m.geom_type == mujoco.mjtGeom.mjGEOM_PLANE).any():
            add_floor(mujoco, spec, lifts_robot=False)
        _name_joints(spec)
        m = spec.compile()
        qpos = crouch(mujoco, m) if number is None else m.key_qpos[number].copy()
        feet = find_feet(mujoco, m, d := posed(mujoco, m, qpos))
        qpos[2] -= min(foot.gap for foot in feet)
        height = float(qpos[2] - d.geom_xpos[floor_of(m), 2])
        bodies = spec.bodies
        _add_servos(mujoco, spec, m, _STIFFNESS * weight_of(m) * height)
        observed = _add_trunk_sensors(mujoco, spec, bodies[m.jnt_bodyid[0]]) + _add_joint_sensors(mujoco, spec)
        for k, foot in enumerate(feet):
            site = bodies[foot.body].add_site(name=f"foot {k} sole", pos=foot.point, size=[_TOUCH_RADIUS * height] * 3)
            site.type, site.group = mujoco.mjtGeom.mjGEOM_SPHERE, 5
            _add_foot_sensors(mujoco, spec, k, site.name)
        m = spec.compile()
        _hold(m, key.id, qpos)
    return LeggedModel(m, feet, observed, height)


def weight_of(m: Any) -> float:
    return float(m.body_subtreemass[m.jnt_bodyid[0]] * np.linalg.norm(m.opt.gravity))


def _name_joints(spec: Any) -> None:
    for number, joint in enumerate(spec.joints):
        joint.name = joint.name or f"joint {number}"


def _add_servos(mujoco: Any, spec: Any, m: Any, stiffness: float) -> None:
    """Each motor becomes one that is as strong. With no actuator at all, each hinge gets one."""
    hinge, on_joint = mujoco.mjtJoint.mjJNT_HINGE, mujoco.mjtTrn.mjTRN_JOINT
    if not m.nu:
        for joint in np.flatnonzero((m.jnt_type == hinge) & (m.body_rootid[m.jnt_bodyid] == m.jnt_bodyid[0])):
            motor = spec.add_actuator(name=m.joint(joint).name, target=m.joint(joint).name, trntype=on_joint)
            motor.set_to_motor()
        m = spec.compile()
    for k, actuator in enumerate(spec.actuators):
        joint, is_affine = m.actuator_trnid[k, 0], m.actuator_biastype[k] == mujoco.mjtBias.mjBIAS_AFFINE
        is_plain = m.actuator_trntype[k] == on_joint and m.actuator_gaintype[k] == mujoco.mjtGain.mjGAIN_FIXED
        is_motor = m.actuator_biastype[k] == mujoco.mjtBias.mjBIAS_NONE and not m.actuator_actnum[k]
        is_servo = is_affine and m.actuator_biasprm[k, 1] < 0 and actuator.dyntype != mujoco.mjtDyn.mjDYN_INTEGRATOR
        if not (is_plain and (is_motor or is_servo) and (is_servo or m.jnt_type[joint] == hinge)):
            raise ValueError(
                f"its actuator {actuator.name or k!r} is neither a <motor> on a hinge nor a <position> servo on a "
                "joint. Replace it with one."
            )
        if is_motor:
            damping = max(_DAMPING_TIME * stiffness - m.dof_damping[m.jnt_dofadr[joint]], 0)
            _make_servo(mujoco, actuator, m, k, stiffness, damping)
            spec.option.integrator = mujoco.mjtIntegrator.mjINT_IMPLICITFAST


def _make_servo(mujoco: Any, motor: Any, m: Any, k: int, stiffness: float, damping: float) -> None:
    """Its control is then the joint's angle, and the range of the motor's control becomes that of its force."""
    least, most = m.actuator_forcerange[k] if m.actuator_forcelimited[k] else (-np.inf, np.inf)
    if m.actuator_ctrllimited[k]:
        motor.forcerange = np.sort(m.actuator_gainprm[k, 0] * m.actuator_ctrlrange[k]).clip(least, most)
        motor.forcelimited = mujoco.mjtLimited.mjLIMITED_TRUE
    motor.ctrlrange, motor.ctrllimited = (0, 0), mujoco.mjtLimited.mjLIMITED_FALSE
    gear, motor.biastype = m.actuator_gear[k, 0], mujoco.mjtBias.mjBIAS_AFFINE
    motor.gainprm[0], motor.biasprm[:3] = stiffness / gear, (0, -stiffness / gear**2, -damping / gear**2)


def _hold(m: Any, key: int, qpos: Any) -> None:
    """The keyframe's controls are those at which no servo pulls."""
    lengths = m.actuator_gear[:, 0] * qpos[m.jnt_qposadr[m.actuator_trnid[:, 0]]]
    ctrl = -(m.actuator_biasprm[:, 0] + m.actuator_biasprm[:, 1] * lengths) / m.actuator_gainprm[:, 0]
    m.key_qpos[key], m.key_qvel[key], m.key_ctrl[key], m.key_act[key] = qpos, 0, ctrl, ctrl[m.actuator_actnum > 0]


def _add_sensor(mujoco: Any, spec: Any, name: str, kind: str, on: tuple[str, str], in_trunk: bool = False) -> None:
    """`on` is the kind of its object, and that one's name."""
    sensor = spec.add_sensor(name=name, type=getattr(mujoco.mjtSensor, f"mjSENS_{kind}"))
    sensor.objtype, sensor.objname = getattr(mujoco.mjtObj, f"mjOBJ_{on[0]}"), on[1]
    if in_trunk:
        sensor.reftype, sensor.refname = mujoco.mjtObj.mjOBJ_SITE, _TRUNK_SITE


def _add_trunk_sensors(mujoco: Any, spec: Any, trunk: Any) -> tuple[str, ...]:
    velocity, spin, up = TRUNK_SENSORS
    trunk.add_site(name=_TRUNK_SITE, pos=[0, 0, 0], quat=[1, 0, 0, 0], group=5)
    _add_sensor(mujoco, spec, velocity, "VELOCIMETER", ("SITE", _TRUNK_SITE))
    _add_sensor(mujoco, spec, spin, "GYRO", ("SITE", _TRUNK_SITE))
    _add_sensor(mujoco, spec, up, "FRAMEZAXIS", ("XBODY", "world"), in_trunk=True)
    return TRUNK_SENSORS


def _add_joint_sensors(mujoco: Any, spec: Any) -> tuple[str, ...]:
    """The positions and then the velocities of the joints that have a servo."""
    joints = dict.fromkeys(actuator.target for actuator in spec.actuators)
    sensors = {f"{kind.lower()} of {joint}": (kind, joint) for kind in ("JOINTPOS", "JOINTVEL") for joint in joints}
    for name, (kind, joint) in sensors.items():
        _add_sensor(mujoco, spec, name, kind, ("JOINT", joint))
    return tuple(sensors)


def _add_foot_sensors(mujoco: Any, spec: Any, k: int, site: str) -> None:
    for reading, kind in zip(FOOT_READINGS, ("FRAMEPOS", "FRAMEPOS", "FRAMELINVEL", "TOUCH"), strict=True):
        _add_sensor(mujoco, spec, f"foot {k} {reading}", kind, ("SITE", site), in_trunk=reading == "offset")


def softened(legged: LeggedModel) -> Any:
    """Only its feet touch, with plain friction, and gradually: no gradient sees a force that begins with a jump."""
    m = copy.copy(legged.model)
    is_foot = np.isin(np.arange(m.ngeom), [geom for foot in legged.feet for geom in foot.geoms])
    is_ground = m.body_rootid[m.geom_bodyid] != m.jnt_bodyid[0]
    is_ground &= (m.geom_contype | m.geom_conaffinity) != 0
    is_loose = is_ground & (m.body_weldid[m.geom_bodyid] != 0)  # such as a ball, which must not fall through the floor
    m.geom_contype, m.geom_conaffinity = is_foot | is_loose, is_ground
    m.body_contype = m.body_conaffinity = 1
    m.geom_condim = m.pair_dim = 3
    m.opt.cone, m.opt.impratio, m.opt.noslip_iterations = import_mujoco().mjtCone.mjCONE_PYRAMIDAL, 1, 0
    for solimp in (m.geom_solimp, m.pair_solimp):
        solimp[:, 0], solimp[:, 2] = _FIRST_IMPEDANCE, solimp[:, 2].clip(_SOFTNESS)
    return m

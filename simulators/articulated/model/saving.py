"""Saves a robot's parameters into the MJCF that it came from, or else into MJCF that is made from its model."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from difflab import storage
from difflab.simulators.articulated.dynamics.tree import BALL, FREE
from difflab.simulators.articulated.model import documents
from difflab.simulators.articulated.model.decompiling import Decompiler, member
from difflab.simulators.articulated.model.documents import Document
from difflab.simulators.articulated.model.invweights import ONLY_SLIDES
from difflab.simulators.articulated.model.loading import Model, using_mujoco
from difflab.simulators.articulated.model.transmission_kinds import IN_PARENT, ON_JOINT, ON_TENDON

Arrays = Mapping[str, Any]
_INERTIALS = "body_mass", "body_inertia", "body_ipos", "body_iquat"
_ROUNDS = 4  # a size changes a mass, and that a servo's damping
_SIZE_COUNTS = np.array([3, 0, 1, 2, 3, 2, 3, 0, 0])  # how many of its sizes each type of geom has


def save(m: Model, values: Arrays, path: storage.PathLike) -> Path:
    if Path(path).suffix.lower() == ".urdf":
        raise ValueError(
            f"A robot is saved as MJCF, and {path} would no longer be URDF. Name a file that ends in .xml."
        )
    values = _without_unused(m, values) | {"tendon_lengthspring": m.tendon_lengthspring}
    if "actuator_delay" in values:
        values["actuator_delay"] *= m.actuator_history[:, 0] > 0
    for name in values.keys() & {"actuator_armature", "actuator_damping"}:
        values[name] *= np.isin(m.actuator_trntype, (ON_JOINT, IN_PARENT, ON_TENDON))
    _refuse_unwritable(m, values)
    with using_mujoco("Nothing was saved, since MuJoCo would refuse these parameters") as mujoco:
        document = (m.document and _edited(mujoco, m, values)) or _decompiled(mujoco, m, values)
    documents.write(document, path)
    return storage.expanded(path)


def _without_unused(m: Model, given: Arrays) -> dict[str, Any]:
    """What has no part in the motion is as the compiler will make it."""
    values = {name: np.array(value) for name, value in given.items()}
    for name in ("body_pos", "body_quat", *_INERTIALS):
        values[name][0] = getattr(m, name)[0]
    for k in np.flatnonzero(m.jnt_type == FREE):
        home, body = m.qpos0[m.jnt_qposadr[k] :], m.jnt_bodyid[k]
        values["body_pos"][body], values["body_quat"][body] = home[:3], home[3:7]
    for name in ("body_pos", "body_quat"):
        values[name][m.body_mocapid >= 0] = getattr(m, name)[m.body_mocapid >= 0]
    for name in values.keys() & {"body_quat", "body_iquat", "geom_quat", "site_quat"}:
        values[name] /= np.linalg.norm(values[name], axis=1, keepdims=True)
    values["geom_size"] = np.where(_used_sizes(m), values["geom_size"], m.geom_size)
    inertia = values["body_inertia"]
    most = np.roll(inertia, 1, 1) + np.roll(inertia, 2, 1)
    values["body_inertia"] = np.where((inertia > most) & (inertia < most * (1 + 1e-6)), most * (1 - 1e-15), inertia)
    return values


def _used_sizes(m: Model) -> Any:
    return np.arange(3) < _SIZE_COUNTS[m.geom_type, None]


def _refuse_unwritable(m: Model, values: Arrays) -> None:
    for k, inertia in enumerate(values["body_inertia"]):
        if (2 * inertia > inertia.sum() * (1 + 1e-9)).any():
            raise ValueError(
                f"The body_inertia of {m.names['body'][k] or k!r} is {inertia}, which MuJoCo refuses: no body has "
                "a moment above the sum of the others. Fit the sides of a box, and compute the moments from those."
            )
    for k, kind in enumerate(m.jnt_type):
        joint, own = m.names["jnt"][k] or k, m.dof_jntid == k
        for name, value in values.items():
            if name.startswith("dof_") and (value[own] != value[own][0]).any():
                raise ValueError(
                    f"The dofs of joint {joint!r} differ in {name.removeprefix('dof_')}, and MJCF has one value for a "
                    "joint. Fit one number, and expand it to all of them."
                )
        if kind in (FREE, BALL) and values["jnt_stiffness"][k]:
            span = slice(m.jnt_qposadr[k], m.jnt_qposadr[k] + (7 if kind == FREE else 4))
            if not np.allclose(m.qpos_spring[span], m.qpos0[span] if kind == FREE else (1, 0, 0, 0), 0, 1e-12):
                raise ValueError(
                    f"The spring of joint {joint!r} rests in a qpos_spring that MJCF cannot give to a ball or free "
                    "joint. Turn or move its body instead, or save the MjModel with mujoco.mj_saveModel."
                )


def _array(compiled: Any, name: str) -> Any:
    return getattr(compiled.opt if name == "gravity" else compiled, name)


def _differing(compiled: Any, values: Arrays) -> list[str]:
    return [name for name, value in values.items() if not np.allclose(_array(compiled, name), value, 1e-12, 1e-15)]


def _edited(mujoco: Any, m: Model, values: Arrays) -> Document | None:
    """The robot's own MJCF, in which only what differs is rewritten. None if that has no place for a value."""
    document = Document(*m.document)
    with documents.opened(mujoco, document) as spec:
        spec.option.timestep, spec.option.integrator = m.timestep, member(mujoco.mjtIntegrator, m.integrator)
        try:
            for _ in range(_ROUNDS):  # the compiler derives some values from others, so those are then written too
                compiled = spec.compile()
                if set(_differing(compiled, values)) & set(_INERTIALS):
                    _stop_adjusting_inertias(mujoco, spec.compiler)
                    compiled = spec.compile()
                names = _differing(compiled, values)
                if not names:
                    keeps_rule = np.array_equal(compiled.body_simple == ONLY_SLIDES, m.body_simple == ONLY_SLIDES)
                    return document._replace(text=documents.text_of(spec)) if keeps_rule else None
                for name in names:
                    array = _array(compiled, name)
                    np.copyto(array, values[name], where=~np.isclose(array, values[name], 1e-13, 1e-16))
                spec.copy_back(compiled)
                _copy_the_rest(spec, values, names)
        except ValueError:
            pass
    return None


def _copy_the_rest(spec: Any, values: Arrays, names: Collection[str]) -> None:
    """`copy_back` passes over these."""
    for name, elements in (("body_gravcomp", spec.bodies), ("actuator_delay", spec.actuators)):
        for element in elements if name in names else ():
            setattr(element, name.partition("_")[2], values[name][element.id])


def _stop_adjusting_inertias(mujoco: Any, compiler: Any) -> None:
    compiler.settotalmass, compiler.boundmass, compiler.boundinertia, compiler.balanceinertia = -1, 0, 0, False
    if compiler.inertiafromgeom == mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_TRUE:
        compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_AUTO


def _decompiled(mujoco: Any, m: Model, values: Arrays) -> Document:
    decompiler = Decompiler(mujoco, Model(**vars(m) | dict(values)))
    spec = decompiler.decompile()
    with documents.unpacked(decompiler.contents) as spec.modelfiledir:
        document = Document(documents.text_of(spec), decompiler.contents, {})
    with documents.opened(mujoco, document) as written:
        compiled = written.compile()
    for name in _differing(compiled, {"actuator_biasprm": values["actuator_biasprm"]}):
        raise ValueError(f"it takes a servo's {name} for a dampratio where the third number is positive")
    return document

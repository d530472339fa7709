"""The features of MuJoCo that would change a robot's motion, and that difflab lacks."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from difflab.simulators.articulated.model.transmission_kinds import (
    ADHESION,
    IN_PARENT,
    INTRICATE,
    ON_TENDON,
    PID,
    is_intricate,
    is_spatial,
    pid_activations,
)

_HARMLESS = {"energy", "fwdinv", "invdiscrete"}  # flags that only add to what MuJoCo reports
_ATTRIBUTES = {  # that must be zero: MuJoCo's array, and its name in a file
    "jnt_stiffnesspoly": "polynomial stiffness",
    "jnt_springyield": "springyield",
    "dof_dampingpoly": "polynomial damping",
    "geom_surfacevel": "surfacevel",
    "geom_adhesion": "adhesion",
    "pair_adhesion": "adhesion",
    "tendon_stiffnesspoly": "polynomial stiffness",
    "tendon_dampingpoly": "polynomial damping",
    "tendon_springyield": "springyield",
    "tendon_actfrclimited": "a tendon's actuatorfrcrange",
    "actuator_dampingpoly": "polynomial damping",
}
_FREE, _BALL, _HINGE = 0, 1, 3  # MuJoCo's numbers
INTEGRATORS = "Euler", "implicitfast", "RK4"
MOST_DOFS, MOST_GEOMS = 2048, 2048  # a tree's mass matrix is dense, and each pair of geoms has a row in tables


def refuse_unsupported(mujoco: Any, m: Any, model: Any, enabled: Collection[str], what: str) -> None:
    """`m` is the MjModel, and `model` difflab's copy."""
    if found := list(dict.fromkeys([*_options(m, model, enabled), *_elements(mujoco, m, model)])):
        raise ValueError(
            f"{what} uses what Articulated does not simulate: {'; '.join(found)}. Take that out of the model."
        )
    if _has_unlinked_rotor(m):
        raise ValueError(
            f"{what} has an actuator whose armature or damping was set after compiling. MuJoCo does not simulate that "
            "until its constants follow. Call mujoco.mj_setConst first."
        )
    if not m.nv:
        raise ValueError(f"{what} has no joint, so nothing can move. Give a body a joint, or a URDF free_base=True.")
    colliding = np.count_nonzero(m.geom_contype | m.geom_conaffinity)
    dofs = np.bincount(m.dof_treeid).max()
    if dofs > MOST_DOFS or colliding > MOST_GEOMS:
        raise ValueError(
            f"{what} has {dofs:,} degrees of freedom in one tree and {colliding:,} geoms that collide. The limits "
            f"are {MOST_DOFS:,} and {MOST_GEOMS:,}. Simulate separate robots as a batch."
        )


def _has_unlinked_rotor(m: Any) -> bool:
    has_rotor, target = (m.actuator_armature != 0) | (m.actuator_damping != 0), m.actuator_trnid[:, 0]
    joints, tendons = has_rotor & (m.actuator_trntype <= IN_PARENT), has_rotor & (m.actuator_trntype == ON_TENDON)
    return -1 in m.jnt_actuatorid[target[joints]] or -1 in m.tendon_actuatorid[target[tendons]]


def _options(m: Any, model: Any, enabled: Collection[str]) -> Iterator[str]:
    if model.integrator not in INTEGRATORS:
        yield f"the integrator {model.integrator} (or pass integrator='implicitfast')"
    yield from (f"the flag {name}" for name in sorted(set(enabled) - _HARMLESS))
    for count, name in ((m.nflex, "a flex"), (m.nplugin, "a plugin")):
        yield from [name] * bool(count)


def _elements(mujoco: Any, m: Any, model: Any) -> Iterator[str]:
    def others(what: str, kind: str, enum: Any, values: Any, known: str, matters: Any = True) -> Iterator[str]:
        for name, value in enum.__members__.items():
            if (own := name.partition("_")[2].lower()) and own not in known.split():
                yield from _first(model, what.format(own), kind, (values == int(value)) & matters)

    for array, what in _ATTRIBUTES.items():
        yield from _first(model, what, array.partition("_")[0], getattr(m, array))
    if m.opt.density or m.opt.viscosity:
        yield from _first(model, 'fluidshape="ellipsoid"', "geom", m.geom_fluid[:, 0])
    collides = ((m.geom_contype | m.geom_conaffinity) != 0) | np.isin(np.arange(m.ngeom), [m.pair_geom1, m.pair_geom2])
    shapes = "plane hfield sphere capsule ellipsoid cylinder box mesh"
    yield from others("a geom of type {}", "geom", mujoco.mjtGeom, m.geom_type, shapes, collides)
    yield from others("a {} equality", "eq", mujoco.mjtEq, m.eq_type, "connect weld joint tendon", m.eq_active0 != 0)
    transmissions = "joint jointinparent tendon site slidercrank body"
    yield from others("a {} transmission", "actuator", mujoco.mjtTrn, m.actuator_trntype, transmissions)
    dynamics = "none integrator filter filterexact muscle pid"
    yield from others("dyntype {}", "actuator", mujoco.mjtDyn, m.actuator_dyntype, dynamics)
    is_single = m.actuator_dyntype != mujoco.mjtDyn.mjDYN_NONE
    is_irregular = m.actuator_actnum != np.where(m.actuator_gaintype == PID, pid_activations(m).sum(1), is_single)
    yield from _first(model, "an actdim that is not its dyntype's", "actuator", is_irregular)
    yield from others("gaintype {}", "actuator", mujoco.mjtGain, m.actuator_gaintype, "fixed affine muscle pid")
    yield from others("biastype {}", "actuator", mujoco.mjtBias, m.actuator_biastype, "none affine muscle")
    kinds, targets = mujoco.mjtTrn, m.actuator_trnid[:, 0]
    in_parent = m.actuator_trntype == kinds.mjTRN_JOINTINPARENT
    on_ball, on_free = (np.isin(targets, np.flatnonzero(m.jnt_type == kind)) for kind in (_BALL, _FREE))
    yield from _first(model, "jointinparent on a ball or free joint", "actuator", in_parent & (on_ball | on_free))
    is_skewed = (m.jnt_type == _HINGE) & (np.abs(np.linalg.norm(m.jnt_axis, axis=1) - 1) > 1e-6)
    yield from _first(model, "a hinge whose axis is no unit vector", "jnt", is_skewed)
    is_driven = np.isin(np.arange(m.ntendon), targets[m.actuator_trntype == kinds.mjTRN_TENDON])
    is_coupling = (m.eq_type == mujoco.mjtEq.mjEQ_TENDON) & (m.eq_active0 != 0)
    is_held = np.isin(np.arange(m.ntendon), [m.eq_obj1id[is_coupling], m.eq_obj2id[is_coupling]])
    yield from _first(model, INTRICATE, "tendon", ((m.tendon_limited != 0) | is_driven | is_held) & is_intricate(model))
    for name, kind, what, entries in _unsimulated_entries(model):
        yield from _first(model, what, kind, entries & (getattr(m, name) != 0))


def _first(model: Any, what: str, kind: str, is_so: Any) -> list[str]:
    """`what`, with the name of the first element that `is_so`. Or nothing."""
    places = np.flatnonzero(np.any(is_so, axis=tuple(range(1, np.ndim(is_so)))))[:1]
    return [
        f"{what} ({model.names[kind][k]!r})" if model.names.get(kind) and model.names[kind][k] else what for k in places
    ]


def _unsimulated_entries(model: Any) -> list[tuple[str, str, str, Any]]:
    """For some parameters: the name, its kind of element, a feature, and the entries that switch it on unless 0."""
    number = np.arange(model.actuator_gainprm.shape[1])
    is_implicit = (model.actuator_trntype == ADHESION) & (model.integrator == "implicitfast")
    damped = "actuator", "adhesion that depends on velocity, under implicitfast"
    lacks_slew, lacks_integral = (model.actuator_gaintype == PID) & ~pid_activations(model).T
    spatial_tendons, spatial = np.flatnonzero(is_spatial(model)), "the armature of a spatial tendon"
    on_spatial = (model.actuator_trntype == ON_TENDON) & np.isin(model.actuator_trnid[:, 0], spatial_tendons)
    return [
        ("tendon_armature", "tendon", spatial, is_spatial(model)),
        ("actuator_armature", "actuator", spatial, on_spatial),
        *(
            (f"tendon_{own}", "tendon", INTRICATE, is_intricate(model))
            for own in ("stiffness", "damping", "frictionloss")
        ),
        ("actuator_gainprm", *damped, np.outer(is_implicit & (model.actuator_gaintype != 0), number == 2)),
        ("actuator_biasprm", *damped, np.outer(is_implicit & (model.actuator_biastype != 0), number == 2)),
        ("actuator_dynprm", "actuator", "a slewmax without an activation", np.outer(lacks_slew, number == 1)),
        ("actuator_gainprm", "actuator", "a ki without an activation", np.outer(lacks_integral, number == 0)),
    ]


def refuse_parameters(model: Any, values: Mapping[str, Tensor]) -> None:
    """Values that would be refused in a file. Each has a leading axis."""
    for name, kind, what, entries in _unsimulated_entries(model):
        if entries.any() and name in values:
            for found in _first(model, what, kind, entries & (values[name] != 0).any(0).cpu().numpy()):
                raise ValueError(f"{name} asks for what Articulated does not simulate: {found}. Leave that entry at 0.")

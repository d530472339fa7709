"""Has MuJoCo compile a robot, and copies out what difflab needs. Nothing else in difflab uses MuJoCo."""

import logging
import os
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from difflab.simulators.articulated.model.refusals import refuse_unsupported

Model = (
    types.SimpleNamespace
)  # arrays and options under MuJoCo's names. Unlike an MjModel, its pickle outlives a version.

PLANE, SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX, MESH = 0, 2, 3, 4, 5, 6, 7  # MuJoCo's numbers
_ARRAYS = {
    "body": "parentid weldid jntadr jntnum dofadr dofnum simple pos quat ipos iquat mass inertia",
    "jnt": "type qposadr dofadr bodyid pos axis limited range margin solref solimp stiffness actfrclimited actfrcrange",
    "dof": "bodyid jntid parentid treeid armature damping frictionloss solref solimp",
    "geom": "type bodyid dataid contype conaffinity condim priority group pos quat size friction "
    "solref solimp margin gap",
    "site": "bodyid pos quat",
    "mesh": "vertadr vertnum vert faceadr facenum face polyadr polynum polynormal polyvertadr polyvertnum polyvert",
    "pair": "geom1 geom2 dim friction solref solreffriction solimp margin gap",
    "exclude": "signature",
    "eq": "type objtype obj1id obj2id active0 data solref solimp",
    "tendon": "adr num limited range margin solref_lim solimp_lim frictionloss solref_fri solimp_fri stiffness damping "
    "lengthspring",
    "wrap": "type objid prm",
    "actuator": "trntype trnid group gear gaintype gainprm biastype biasprm ctrllimited ctrlrange "
    "forcelimited forcerange",
}
_NAMED = {"body": "BODY", "jnt": "JOINT", "geom": "GEOM", "site": "SITE", "tendon": "TENDON", "actuator": "ACTUATOR"}
_OPTIONS = ("timestep", "gravity", "wind", "density", "viscosity", "impratio", "disableactuator")
_GREY = 0.5, 0.5, 0.5, 1  # a geom of any other colour keeps it over its material's
_INTEGRATORS = {"EULER": "Euler", "RK4": "RK4", "IMPLICITFAST": "implicitfast"}

_log = logging.getLogger("difflab")


def _mujoco() -> Any:
    try:
        import mujoco
    except ImportError as error:
        raise ImportError("Articulated reads robots with MuJoCo. Install it: pip install 'difflab[robots]'") from error
    return mujoco


def load(source: Any, options: Mapping[str, Any]) -> Model:
    """`options` replace the model's."""
    mujoco = _mujoco()
    if isinstance(source, mujoco.MjModel):
        return _copied(mujoco, source, options, "This model")
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"A robot is the path of an MJCF or URDF file, or a mujoco.MjModel, not a {type(source).__name__}."
        )
    if str(source).lstrip().startswith("<"):
        raise ValueError("Give a file's path, not its text. For text, pass mujoco.MjModel.from_xml_string(text).")
    if not (path := Path(source).expanduser()).is_file():
        raise FileNotFoundError(f"There is no file {path}. Give the path of an MJCF or URDF file.")
    if path.suffix.lower() == ".toml":
        raise ValueError(
            f"{path} is a scene, not MJCF or URDF. Open it with the from_scene of the simulator that it names."
        )
    if path.suffix.lower() == ".mjb":
        raise ValueError(f"{path} is a compiled model. Pass mujoco.MjModel.from_binary_path(path).")
    return _copied(mujoco, _compiled("from_xml_path", str(path), f"MuJoCo cannot load {path}"), options, str(path))


def check_mjcf(text: bytes) -> None:
    _compiled("from_xml_string", text.decode(), "Nothing was saved, since MuJoCo would refuse these parameters")


def _compiled(method: str, source: str, failure: str) -> Any:
    mujoco = _mujoco()
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(handler or _log.info)  # or it would write a log into the working directory
    try:
        return getattr(mujoco.MjModel, method)(source)
    except ValueError as error:
        raise ValueError(f"{failure}: {str(error).strip()}") from None
    finally:
        mujoco.set_mju_user_warning(handler)


def _copied(mujoco: Any, m: Any, options: Mapping[str, Any], what: str) -> Model:
    def word(enum: Any, value: int) -> str:
        return str(enum(int(value)).name).partition("_")[2]

    def flags(enum: Any, bits: int) -> set[str]:
        return {
            name.partition("_")[2].lower() for name, bit in enum.__members__.items() if "_" in name and bits & int(bit)
        }

    names = [f"{kind}_{name}" for kind, fields in _ARRAYS.items() for name in fields.split()]
    model = Model(**{name: np.array(getattr(m, name)) for name in (*names, "qpos0", "qpos_spring")})
    vars(model).update({name: np.array(getattr(m.opt, name)) for name in _OPTIONS})
    model.names = {
        kind: [
            mujoco.mj_id2name(m, getattr(mujoco.mjtObj, f"mjOBJ_{own}"), k) or "" for k in range(getattr(m, f"n{kind}"))
        ]
        for kind, own in _NAMED.items()
    }
    has_material = (m.geom_matid >= 0) & (m.geom_rgba == _GREY).all(1)
    model.geom_rgba = np.array(m.geom_rgba)
    model.geom_rgba[has_material] = m.mat_rgba[m.geom_matid[has_material]]
    model.disabled = flags(mujoco.mjtDisableBit, m.opt.disableflags)
    integrator = word(mujoco.mjtIntegrator, m.opt.integrator)
    model.integrator = _INTEGRATORS.get(integrator, integrator.lower())
    for name, enum in (("cone", mujoco.mjtCone), ("solmix", mujoco.mjtSolMix), ("fricmix", mujoco.mjtFricMix)):
        setattr(model, name, word(enum, getattr(m.opt, name)).lower())
    vars(model).update(options)
    refuse_unsupported(mujoco, m, model, flags(mujoco.mjtEnableBit, m.opt.enableflags), what)
    return model

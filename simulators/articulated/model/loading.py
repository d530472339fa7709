"""Has MuJoCo compile a robot, and copies out what difflab needs. A simulation does not use MuJoCo."""

import contextlib
import copy
import logging
import os
import tempfile
import types
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from difflab.simulators.articulated.model import documents, urdf
from difflab.simulators.articulated.model.floor import add_floor
from difflab.simulators.articulated.model.refusals import refuse_unsupported

Model = (
    types.SimpleNamespace
)  # arrays and options under MuJoCo's names. Unlike an MjModel, its pickle outlives a version.

PLANE, HEIGHT_FIELD, SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX, MESH = range(8)  # MuJoCo's numbers
_SPELT_OUT = "body geom site light mesh skin hfield pair exclude tendon actuator sensor numeric text tuple key"
_SHORTENED = {"jnt": "JOINT", "cam": "CAMERA", "tex": "TEXTURE", "mat": "MATERIAL", "eq": "EQUALITY"}
# Of elements: how their arrays' names begin, and their word in `mjtObj`.
KINDS = {kind: kind.upper() for kind in _SPELT_OUT.split()} | _SHORTENED
_INVWEIGHTS = "body_invweight0", "dof_invweight0", "tendon_invweight0", "actuator_acc0"
_OPTIONS = ("timestep", "gravity", "wind", "density", "viscosity", "impratio", "disableactuator")
_GREY = 0.5, 0.5, 0.5, 1  # a geom of any other colour keeps it over its material's
_INTEGRATORS = {"EULER": "Euler", "RK4": "RK4", "IMPLICITFAST": "implicitfast"}

_log = logging.getLogger("difflab")


def import_mujoco() -> Any:
    try:
        import mujoco
    except ImportError as error:
        raise ImportError("Articulated reads robots with MuJoCo. Install it: pip install 'difflab[robots]'") from error
    return mujoco


@contextlib.contextmanager
def using_mujoco(failure: str) -> Iterator[Any]:
    """Yields the module, whose errors then begin with `failure`."""
    mujoco = import_mujoco()
    handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(handler or _log.info)  # or it would write a log into the working directory
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of what it deprecates in the file
            yield mujoco
    except (ValueError, mujoco.FatalError) as error:
        raise ValueError(f"{failure}: {str(error).strip()}") from None
    finally:
        mujoco.set_mju_user_warning(handler)


def load(source: Any, options: Mapping[str, Any], free_base: bool = False, floor: bool = False) -> Model:
    """`options` replace the model's."""
    with using_mujoco("MuJoCo cannot use this model") as mujoco:
        recomputed = _recomputed(mujoco, source) if isinstance(source, mujoco.MjModel) else None
    if recomputed is not None:
        if free_base or floor:
            raise ValueError("free_base and floor cannot change a compiled MjModel. Give its file, or its MjSpec.")
        return _copied(mujoco, source, {**options, "recomputed": recomputed, "document": None}, "This model")
    is_spec = isinstance(source, mujoco.MjSpec)
    with opened_spec(source, free_base) as spec:
        if floor:
            add_floor(mujoco, spec, lifts_robot=free_base)
        m = spec.compile()
        document = None if is_spec else documents.of_spec(spec, m)
    more = {**options, "recomputed": {}, "document": document and tuple(document)}
    return _copied(mujoco, m, more, "This model" if is_spec else str(source))


@contextlib.contextmanager
def opened_spec(source: Any, free_base: bool | None) -> Iterator[Any]:
    """Yields an MjSpec of a file, or a copy of an MjSpec, which can be changed and compiled meanwhile.

    If `free_base` is None, a URDF's base is freed, and any other model stays as it is.
    """
    mujoco = import_mujoco()
    path = None if isinstance(source, mujoco.MjSpec) else _checked_path(source)
    is_urdf = path is not None and urdf.is_urdf(path)
    if free_base and not is_urdf:
        raise ValueError(f"free_base is for URDF. In {path or 'an MjSpec'}, give the base a <freejoint/>.")
    with using_mujoco(f"Cannot load {path or 'this MjSpec'}"), tempfile.TemporaryDirectory() as scratch:
        if path is None:
            yield source.copy()
        elif is_urdf:
            yield urdf.read_urdf(mujoco, path.parent.resolve() / path.name, Path(scratch), free_base is not False)
        else:
            yield mujoco.MjSpec.from_file(str(path.absolute()))


def _checked_path(source: Any) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"A robot is the path of an MJCF or URDF file, an MjModel or an MjSpec, not a {type(source).__name__}."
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
    return path


def _recomputed(mujoco: Any, m: Any) -> dict[str, Any]:
    """What `mj_setConst` would change in an edited model, as it would then be. `mj_step` takes it as it is."""
    settled = copy.copy(m)
    try:
        mujoco.mj_setConst(settled, mujoco.MjData(settled))
    except mujoco.FatalError:  # MuJoCo cannot move a simple body's centre of mass, as difflab can
        if m.neq:
            raise
        return {}
    # With a simple body's mass out of date, `mj_step` breaks Newton's law, and its invweights are not worth following.
    is_outdated = (settled.dof_M0 != m.dof_M0)[m.dof_simplenum > 0].any()
    names = "eq_data", "tendon_length0", *_INVWEIGHTS * (not is_outdated)
    arrays = {name: np.array(getattr(settled, name)) for name in names}
    return {name: array for name, array in arrays.items() if not np.array_equal(array, getattr(m, name))}


def _settings(struct: Any) -> dict[str, Any]:
    """A struct of options as plain data."""
    fields = {name: getattr(struct, name) for name in dir(struct) if name[0].islower() and name != "meaninertia"}
    is_plain = {name: isinstance(field, int | float | np.ndarray) for name, field in fields.items()}
    return {name: copy.copy(field) if is_plain[name] else _settings(field) for name, field in fields.items()}


def _copied(mujoco: Any, m: Any, more: Mapping[str, Any], what: str) -> Model:
    def word(enum: Any, value: int) -> str:
        return str(enum(int(value)).name).partition("_")[2]

    def flags(enum: Any, bits: int) -> set[str]:
        return {
            name.partition("_")[2].lower() for name, bit in enum.__members__.items() if "_" in name and bits & int(bit)
        }

    names = [name for name in dir(m) if "_" in name and name.partition("_")[0] in (*KINDS, "dof", "wrap")]
    model = Model(**{name: copy.copy(getattr(m, name)) for name in (*names, "qpos0", "qpos_spring")})
    vars(model).update({name: np.array(getattr(m.opt, name)) for name in _OPTIONS})
    model.names = {
        kind: [
            mujoco.mj_id2name(m, getattr(mujoco.mjtObj, f"mjOBJ_{own}"), k) or "" for k in range(getattr(m, f"n{kind}"))
        ]
        for kind, own in KINDS.items()
    }
    model.settings = {
        "modelname": m.names.partition(b"\0")[0].decode(),
        "nuserdata": m.nuserdata,
        "memory": m.narena,
        **{name: _settings(struct) for name, struct in (("option", m.opt), ("visual", m.vis), ("stat", m.stat))},
    }
    has_material = (m.geom_matid >= 0) & (m.geom_rgba == _GREY).all(1)
    model.geom_colour = np.array(m.geom_rgba)
    model.geom_colour[has_material] = m.mat_rgba[m.geom_matid[has_material]]
    model.sensor_kinds = [word(mujoco.mjtSensor, kind).lower() for kind in m.sensor_type]
    model.body_gravcomp *= m.flg_gravcomp  # `mj_step` passes over an edit until that is set
    model.disabled = flags(mujoco.mjtDisableBit, m.opt.disableflags)
    integrator = word(mujoco.mjtIntegrator, m.opt.integrator)
    model.integrator = _INTEGRATORS.get(integrator, integrator.lower())
    for name, enum in (("cone", mujoco.mjtCone), ("solmix", mujoco.mjtSolMix), ("fricmix", mujoco.mjtFricMix)):
        setattr(model, name, word(enum, getattr(m.opt, name)).lower())
    vars(model).update(more)
    refuse_unsupported(mujoco, m, model, flags(mujoco.mjtEnableBit, m.opt.enableflags), what)
    return model

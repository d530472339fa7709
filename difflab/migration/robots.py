"""The second release's pickle of an `Articulated` holds only those arrays of its model that move or colour it."""

import types
from typing import Any

import numpy as np


def attributes(stored: dict[str, Any]) -> dict[str, Any]:
    """Its gradient was the exact one, and stays so."""
    return {"_impacts": "exact", "_reaches": np.zeros(len(stored["_model"].body_mass))} | stored


def model(stored: types.SimpleNamespace) -> types.SimpleNamespace:
    if hasattr(stored, "settings"):
        return stored
    meshes, masks = len(stored.mesh_vertadr), {}
    for name in ("contype", "conaffinity"):
        masks[f"body_{name}"] = of_bodies = np.zeros(len(stored.body_mass), np.int32)
        np.bitwise_or.at(of_bodies, stored.geom_bodyid, getattr(stored, f"geom_{name}"))
    lacking = "cam", "light", "skin", "hfield", "tex", "mat", "sensor", "numeric", "text", "tuple", "key"
    counts = dict.fromkeys(lacking, 0)
    counts |= {"mesh": meshes, "pair": len(stored.pair_dim), "eq": len(stored.eq_type)}
    counts |= {"exclude": len(stored.exclude_signature)}
    added = {
        "names": stored.names | {kind: [""] * count for kind, count in counts.items()},
        "settings": {},
        "recomputed": {},
        "document": None,
        "geom_colour": stored.geom_rgba,
        "mesh_graphadr": np.full(meshes, -1),
        "mesh_pos": np.zeros((meshes, 3)),
        "mesh_quat": np.tile([1.0, 0, 0, 0], (meshes, 1)),
        "mesh_texcoordnum": np.zeros(meshes, np.int32),
    }
    return types.SimpleNamespace(**vars(stored) | masks | added | _without_later_features(stored))


def _without_later_features(stored: types.SimpleNamespace) -> dict[str, Any]:
    """That release refused mocap bodies, gravity compensation, activations, delays and tendons that pull."""
    bodies, actuators = len(stored.body_mass), len(stored.actuator_gear)
    return {
        "inputs": ("ctrl",),
        "optional": (),
        "body_mocapid": np.full(bodies, -1),
        "body_gravcomp": np.zeros(bodies),
        "wrap_capstan": np.zeros(len(stored.wrap_type)),
        "tendon_length0": np.zeros(len(stored.tendon_adr)),
        "actuator_dyntype": np.zeros(actuators, np.int32),
        "actuator_dynprm": np.eye(1, 10).repeat(actuators, 0),
        "actuator_actadr": np.full(actuators, -1),
        "actuator_actnum": np.zeros(actuators, np.int32),
        "actuator_ctrladr": np.arange(actuators),
        "actuator_actlimited": np.zeros(actuators, bool),
        "actuator_actearly": np.zeros(actuators, bool),
        "actuator_history": np.zeros((actuators, 2), np.int32),
        **{f"actuator_{name}": np.zeros((actuators, 2)) for name in ("actrange", "lengthrange")},
        **{f"actuator_{name}": np.zeros(actuators) for name in ("cranklength", "delay", "armature", "damping")},
        "tendon_armature": np.zeros(len(stored.tendon_adr)),
    }


def add_stored_sites(robot: Any, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """A hook for `load_state_dict`. The places of a spatial tendon's sites were no parameter."""
    state_dict.setdefault(prefix + "site_pos", robot.site_pos.detach())

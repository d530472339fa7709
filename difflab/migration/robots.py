"""The second release's pickle of an `Articulated` holds only those arrays of its model that move or colour it."""

import types

import numpy as np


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
    return types.SimpleNamespace(**vars(stored) | masks | added)

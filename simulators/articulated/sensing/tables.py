"""What the stages that sense find in `p`, beyond what the step has."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import normalize

from difflab.simulators.articulated.model.loading import Model
from difflab.simulators.articulated.model.poses import like
from difflab.simulators.articulated.model.topology import Tables, starts
from difflab.simulators.elements import joined

BODY, XBODY, GEOM, SITE, CAMERA = 1, 2, 5, 6, 7  # MuJoCo's numbers for objects. A BODY's frame is that of its inertia.


def _frame_bodies(m: Model) -> dict[int, Any]:
    bodies = np.arange(len(m.body_mass))
    cameras = m.cam_bodyid if m.names["cam"] else bodies[:0]
    return {XBODY: bodies, BODY: bodies, GEOM: m.geom_bodyid, SITE: m.site_bodyid, CAMERA: cameras}


def frames_of(m: Model, kind: int) -> range:
    """The numbers of the frames of all objects of one kind."""
    bodies = _frame_bodies(m)
    bounds = dict(zip(bodies, itertools.pairwise(starts(bodies.values()).tolist()), strict=True))
    return range(*bounds[kind])


def frame_tables(m: Model) -> Tables:
    bodies = np.concatenate([*_frame_bodies(m).values()])
    shapes = np.zeros(len(bodies), int)
    shapes[frames_of(m, GEOM)], shapes[frames_of(m, SITE)] = m.geom_type, m.site_type
    return {"frame_body": bodies, "frame_shape": shapes}


def frame_values(m: Model, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    def own(name: str) -> Tensor:
        return values[name] if name in values else like(values["body_pos"], getattr(m, name))[None]

    def of_all(suffix: str, default: list[int]) -> Tensor:
        bodies = like(values["body_pos"], np.tile(default, (1, len(m.body_mass), 1)))
        prefixes = "body_i", "geom_", "site_", *["cam_"] * bool(m.names["cam"])
        return joined([bodies, *(own(prefix + suffix) for prefix in prefixes)])

    before = values["body_pos"].new_zeros(1, frames_of(m, GEOM).start, 3)
    return {
        "frame_pos": of_all("pos", [0, 0, 0]),
        "frame_quat": normalize(of_all("quat", [1, 0, 0, 0]), dim=-1),
        "frame_size": joined([before, own("geom_size"), own("site_size")]),
    }


def body_tables(m: Model) -> Tables:
    return {"body_parent": m.body_parentid, "body_root": m.body_rootid}


def geom_tables(m: Model, t: Tables) -> Tables:
    """Of the geoms that collide, by their numbers in the stages."""
    own = t["_geoms"]
    return {
        "geom_number": own,
        "geom_body": m.geom_bodyid[own],
        "geom_order": m.geom_type[own] * len(m.geom_type) + own,
    }


def in_subtree(m: Model, root: int) -> Any:
    """For each body."""
    is_in = np.arange(len(m.body_mass)) == root
    for body in range(root + 1, len(is_in)):
        is_in[body] = is_in[m.body_parentid[body]]
    return is_in


def taxels_of(m: Model, mesh: int) -> Any:
    """For each vertex, its place and its two tangents, which are zero unless it has three normals."""
    count, taxels = m.mesh_vertnum[mesh], np.zeros((m.mesh_vertnum[mesh], 3, 3))
    if m.mesh_normalnum[mesh] == 3 * count:
        taxels[:] = m.mesh_normal[m.mesh_normaladr[mesh] :][: 3 * count].reshape(count, 3, 3)
    taxels[:, 0] = m.mesh_vert[m.mesh_vertadr[mesh] :][:count]
    return taxels

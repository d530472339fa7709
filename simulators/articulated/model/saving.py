"""Writes a robot as one MJCF file, from which MuJoCo compiles the same model.

Every value is explicit and has all its digits, so nothing is left to defaults, `inertiafromgeom` or `settotalmass`.
"""

from collections.abc import Sequence
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from difflab.simulators.articulated.dynamics.tree import BALL, FREE
from difflab.simulators.articulated.model.geoms import hull_of
from difflab.simulators.articulated.model.loading import MESH, Model
from difflab.simulators.articulated.model.topology import COUPLING, JOINT_WRAP, SITE, TENDON, WELD

_JOINTS = "free", "ball", "slide", "hinge"
_GEOMS = "plane", None, "sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh", None
_ATTRIBUTES = {  # an array's name after its element's, and the attribute if that differs
    "body": "pos quat",
    "jnt": "stiffness",
    "dof": "armature damping frictionloss solref=solreffriction solimp=solimpfriction",
    "geom": "pos quat size contype conaffinity condim priority group friction solref solimp margin gap rgba",
    "site": "pos quat",
    "pair": "dim=condim friction solref solreffriction solimp margin gap",
    "eq": "active0=active solref solimp",
    "tendon": "limited range margin solref_lim=solreflimit solimp_lim=solimplimit frictionloss "
    "solref_fri=solreffriction solimp_fri=solimpfriction stiffness damping lengthspring=springlength",
    "actuator": "group gear gainprm biasprm ctrllimited ctrlrange forcelimited forcerange",
}
_OF_BOUNDED_JOINTS = "pos axis limited range margin solref=solreflimit solimp=solimplimit"
_OF_SCALAR_JOINTS = "actfrclimited=actuatorfrclimited actfrcrange=actuatorfrcrange"


def _add(parent: Element, tag: str, **attributes: Any) -> Element:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else " ".join(str(n).lower() for n in np.ravel(value).tolist())

    return ElementTree.SubElement(parent, tag, {name: text(value) for name, value in attributes.items()})


def _unique(kind: str, names: Sequence[str]) -> list[str]:
    """Whatever is referred to needs a name."""
    spare = (name for k in range(2 * len(names)) if (name := f"{kind}{k}") not in names)
    return [name or next(spare) for name in names]


class _Writer:
    def __init__(self, m: Model) -> None:
        self.m, self.root = m, Element("mujoco")
        self.names = {kind: _unique(kind, names) for kind, names in m.names.items()}
        self.geoms = [g for g, kind in enumerate(m.geom_type) if _GEOMS[kind]]

    def of(self, kind: str, k: Any, fields: str | None = None) -> dict[str, Any]:
        pairs = (field.partition("=") for field in (fields or _ATTRIBUTES[kind]).split())
        named = {"name": self.names[kind][k]} if kind in self.names else {}
        return named | {attribute or field: getattr(self.m, f"{kind}_{field}")[k] for field, _, attribute in pairs}

    def options(self) -> None:
        m = self.m
        _add(self.root, "compiler", angle="radian", inertiafromgeom="false", autolimits="false")
        words = (
            "timestep",
            "gravity",
            "wind",
            "density",
            "viscosity",
            "impratio",
            "integrator",
            "cone",
            "solmix",
            "fricmix",
        )
        groups = [group for group in range(31) if m.disableactuator >> group & 1]
        own = {word: getattr(m, word) for word in words} | ({"actuatorgroupdisable": groups} if groups else {})
        _add(_add(self.root, "option", **own), "flag", **dict.fromkeys(sorted(m.disabled), "disable"))

    def meshes(self) -> None:
        m, assets = self.m, _add(self.root, "asset")
        for k in np.unique(m.geom_dataid[m.geom_type == MESH]):
            vertices, faces = m.mesh_vert[m.mesh_vertadr[k] :][: m.mesh_vertnum[k]], m.mesh_face[m.mesh_faceadr[k] :]
            own = {"vertex": vertices, "face": faces[: m.mesh_facenum[k]]}
            if m.mesh_polynum[k]:
                hull = hull_of(m, MESH, k)
                beyond = max((vertices @ normal).max() - (hull.vertices @ normal).max() for normal, _ in hull.faces)
                own = {"vertex": hull.vertices} if beyond > 1e-5 * np.ptp(vertices) else own  # by `maxhullvert`
            # MuJoCo centres a mesh on its volume, as this one already is. A flat one has none.
            is_flat = np.ptp(own["vertex"], axis=0).prod() < 1e-12
            _add(assets, "mesh", name=f"mesh{k}", **own, **({"inertia": "shell"} if is_flat else {}))

    def bodies(self) -> None:
        m, bodies = self.m, [_add(self.root, "worldbody")]
        for k in range(1, len(m.body_mass)):
            simple = {} if m.body_simple[k] else {"simple": "false"}
            bodies.append(_add(bodies[m.body_parentid[k]], "body", **self.of("body", k), **simple))
            inertia = m.body_inertia[k]
            if (2 * inertia > inertia.sum() * (1 + 1e-9)).any():
                raise ValueError(
                    f"The body_inertia of {self.names['body'][k]!r} is {inertia}, which MuJoCo refuses: no body has "
                    "a moment above the sum of the others. Fit the sides of a box, and compute the moments from those."
                )
            inertia = np.minimum(inertia, (np.roll(inertia, 1) + np.roll(inertia, 2)) * (1 - 1e-15))
            _add(
                bodies[k],
                "inertial",
                pos=m.body_ipos[k],
                quat=m.body_iquat[k],
                mass=m.body_mass[k],
                diaginertia=inertia,
            )
        for k in range(len(m.jnt_type)):
            self.joint(bodies[m.jnt_bodyid[k]], k)
        for k in self.geoms:
            mesh = {"mesh": f"mesh{m.geom_dataid[k]}"} if m.geom_type[k] == MESH else {}
            _add(bodies[m.geom_bodyid[k]], "geom", type=_GEOMS[m.geom_type[k]], **self.of("geom", k), **mesh)
        for k, body in enumerate(m.site_bodyid):
            _add(bodies[body], "site", **self.of("site", k))

    def joint(self, body: Element, k: int) -> None:
        m, kind, first = self.m, self.m.jnt_type[k], self.m.jnt_dofadr[k]
        own = self.of("jnt", k) | self.of("dof", first)
        for d in np.flatnonzero(m.dof_jntid == k):
            for name in (name for name, value in self.of("dof", d).items() if np.any(value != own[name])):
                raise ValueError(
                    f"The dofs of joint {own['name']!r} differ in {name}, and MJCF has one value for a joint. "
                    "Fit one number, and expand it to all of them."
                )
        own |= self.of("jnt", k, _OF_BOUNDED_JOINTS) if kind != FREE else {}
        if kind > BALL:
            place = m.jnt_qposadr[k]
            own |= self.of("jnt", k, _OF_SCALAR_JOINTS) | {"ref": m.qpos0[place], "springref": m.qpos_spring[place]}
        _add(body, "joint", type=_JOINTS[kind], **own)

    def contacts(self) -> None:
        m, contact, geoms, bodies = self.m, _add(self.root, "contact"), self.names["geom"], self.names["body"]
        for k in range(len(m.pair_dim)):
            _add(contact, "pair", geom1=geoms[m.pair_geom1[k]], geom2=geoms[m.pair_geom2[k]], **self.of("pair", k))
        for signature in m.exclude_signature:
            _add(contact, "exclude", body1=bodies[signature >> 16], body2=bodies[signature & 0xFFFF])

    def equalities(self) -> None:
        m, parent = self.m, _add(self.root, "equality")
        for k in np.flatnonzero(m.eq_type <= COUPLING):
            kind, data, is_of_sites = m.eq_type[k], m.eq_data[k], m.eq_objtype[k] == SITE
            word = "joint" if kind == COUPLING else "site" if is_of_sites else "body"
            names, objects = self.names["jnt" if kind == COUPLING else word], (m.eq_obj1id[k], m.eq_obj2id[k])
            own: dict[str, Any] = {f"{word}{side}": names[n] for side, n in enumerate(objects, 1) if n >= 0}
            own |= {"polycoef": data[:5]} if kind == COUPLING else {} if is_of_sites else {"anchor": data[:3]}
            if kind == WELD:
                own |= {"torquescale": data[10]} | ({} if is_of_sites or data[11] else {"relpose": data[3:10]})
            _add(parent, ("connect", "weld", "joint")[kind], **own, **self.of("eq", k))

    def transmissions(self) -> None:
        m, tendons, actuators = self.m, _add(self.root, "tendon"), _add(self.root, "actuator")
        for k in np.flatnonzero(m.wrap_type[m.tendon_adr] == JOINT_WRAP):
            tendon = _add(tendons, "fixed", **self.of("tendon", k))
            for part in range(m.tendon_adr[k], m.tendon_adr[k] + m.tendon_num[k]):
                _add(tendon, "joint", joint=self.names["jnt"][m.wrap_objid[part]], coef=m.wrap_prm[part])
        for k in np.arange(len(m.actuator_trnid)):
            target = m.actuator_trnid[k, 0]
            own = (
                {"tendon": self.names["tendon"][target]}
                if m.actuator_trntype[k] == TENDON
                else {"joint": self.names["jnt"][target]}
            )
            own |= {
                "gaintype": ("fixed", "affine")[m.actuator_gaintype[k]],
                "biastype": ("none", "affine")[m.actuator_biastype[k]],
            }
            _add(actuators, "general", **own, **self.of("actuator", k))


def as_mjcf(m: Model) -> bytes:
    writer = _Writer(m)
    for part in (
        writer.options,
        writer.meshes,
        writer.bodies,
        writer.contacts,
        writer.equalities,
        writer.transmissions,
    ):
        part()
    writer.root[:] = [section for section in writer.root if len(section) or section.attrib]
    ElementTree.indent(writer.root)
    return bytes(ElementTree.tostring(writer.root, encoding="utf-8")) + b"\n"

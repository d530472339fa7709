"""Builds an MjSpec from a compiled model, which MuJoCo cannot do. It compiles to the same model again.

Every value is explicit, so nothing is left to defaults, `inertiafromgeom` or `settotalmass`.
"""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image

from difflab.simulators.articulated.dynamics.tree import BALL, FREE
from difflab.simulators.articulated.model import documents
from difflab.simulators.articulated.model.hulls import hull_of
from difflab.simulators.articulated.model.loading import HEIGHT_FIELD, KINDS, MESH, Model
from difflab.simulators.articulated.model.topology import CONNECT, SITE, WELD
from difflab.simulators.articulated.model.transmission_kinds import (
    ADHESION,
    CRANK,
    JOINT_WRAP,
    ON_SITE,
    ON_TENDON,
    PID,
    PULLEY_WRAP,
    SITE_WRAP,
)

_FIELDS = {  # each array's name after its kind's, and the spec's name for it if that differs
    "body": "pos quat ipos iquat mass inertia gravcomp user=userdata",
    "jnt": "type group pos axis limited range margin stiffness solref=solref_limit solimp=solimp_limit "
    "actfrclimited actfrcrange actgravcomp user=userdata",
    "dof": "armature damping frictionloss solref=solref_friction solimp=solimp_friction",
    "geom": "type pos quat size contype conaffinity condim priority group friction solref solimp margin gap rgba "
    "castshadow matid=material user=userdata",
    "site": "type pos quat size group rgba matid=material user=userdata",
    "cam": "mode pos quat fovy ipd resolution output distortion projection=proj sensorsize=sensor_size "
    "targetbodyid=targetbody user=userdata",
    "light": "mode type pos dir active ambient attenuation bulbradius castshadow cutoff diffuse exponent intensity "
    "range softness specular targetbodyid=targetbody texid=texture",
    "mesh": "",
    "hfield": "nrow ncol size",
    "tex": "type colorspace nchannel",
    "mat": "emission metallic reflectance rgba roughness shininess specular texrepeat texuniform",
    "skin": "group inflate rgba matid=material",
    "pair": "dim=condim friction solref solreffriction solimp margin gap geom1=geomname1 geom2=geomname2",
    "exclude": "",
    "eq": "type data active0=active solref solimp",
    "tendon": "limited range margin solref_lim=solref_limit solimp_lim=solimp_limit frictionloss stiffness damping "
    "solref_fri=solref_friction solimp_fri=solimp_friction lengthspring=springlength group rgba width matid=material "
    "armature user=userdata",
    "actuator": "trntype gaintype biastype group gear gainprm biasprm dynprm forcelimited "
    "forcerange ctrlspec lengthrange dyntype actlimited actrange actearly cranklength delay armature damping "
    "user=userdata",
    "sensor": "type objtype reftype datatype needstage dim cutoff noise delay interval intprm user=userdata",
    "numeric": "size",
    "text": "",
    "tuple": "",
    "key": "time qpos qvel act mpos mquat ctrl",
}
_NAMING = {"matid": "mat", "texid": "tex", "targetbodyid": "body", "geom1": "geom", "geom2": "geom"}  # by number
_ADDERS = {"jnt": "joint", "cam": "camera", "tex": "texture", "mat": "material", "eq": "equality"}
_TARGETS = {CRANK: "site", ON_TENDON: "tendon", ON_SITE: "site", ADHESION: "body"}  # of transmissions, but for joints


def _assign(target: Any, name: str, value: Any) -> None:
    """In the type that the field has. A number fills the first place of a polynomial."""
    old = getattr(target, name)
    if isinstance(value, Mapping):
        for inner in value:
            _assign(old, inner, value[inner])
    elif isinstance(old, np.ndarray) and np.ndim(value) == 0:
        old[0] = value
    else:
        setattr(target, name, np.ravel(value).tolist() if np.ndim(value) else type(old)(np.asarray(value).item()))


def _part(array: Any, first: int, count: int) -> Any:
    return array[first : first + count].ravel().tolist()


class Decompiler:
    """`contents` gets the files that the spec names."""

    def __init__(self, mujoco: Any, m: Model) -> None:
        self.mujoco, self.m, self.spec = mujoco, m, mujoco.MjSpec()
        self.contents: dict[str, bytes] = {}
        self.elements: dict[str, dict[int, Any]] = {kind: {} for kind in KINDS}
        self.names = {kind: list(names) for kind, names in m.names.items()}
        self.names["body"][0] = "world"

    def decompile(self) -> Any:
        self.options()
        self.bodies()
        self.joints()
        self.shapes()
        self.cameras_and_lights()
        self.meshes()
        self.textures()
        self.skins()
        self.contacts()
        self.equalities()
        self.tendons()
        self.actuators()
        self.sensors()
        self.custom_data()
        for kind, elements in self.elements.items():
            for k, element in elements.items():
                element.name = self.names[kind][k]
        return self.spec

    def name(self, kind: str, k: int) -> str:
        """Whatever is referred to needs one."""
        names = self.names[kind]
        if k >= 0 and not names[k]:
            names[k] = next(name for n in range(k, k + len(names) + 1) if (name := f"{kind}{n}") not in names)
        return names[k] if k >= 0 else ""

    def name_of_object(self, object_type: int, k: int) -> str:
        word = self.mujoco.mjtObj(int(object_type)).name.removeprefix("mjOBJ_").replace("XBODY", "BODY")
        return "" if k < 0 else self.name(next(kind for kind, own in KINDS.items() if own == word), k)

    def fill(self, element: Any, kind: str, k: int) -> None:
        for field, _, attribute in (entry.partition("=") for entry in _FIELDS[kind].split()):
            if hasattr(self.m, f"{kind}_{field}"):  # an old pickle has only what moves the robot
                value = getattr(self.m, f"{kind}_{field}")[k]
                _assign(element, attribute or field, self.name(_NAMING[field], value) if field in _NAMING else value)

    def added(self, kind: str, numbers: Sequence[int] | None = None) -> Iterator[tuple[int, Any]]:
        """Adds each element of a kind, to its body if it has one."""
        bodies = self.m.body_parentid if kind == "body" else getattr(self.m, f"{kind}_bodyid", None)
        for k in range(len(self.names[kind])) if numbers is None else numbers:
            parent = self.spec if bodies is None else self.elements["body"].get(bodies[k], self.spec.worldbody)
            self.elements[kind][k] = element = getattr(parent, f"add_{_ADDERS.get(kind, kind)}")()
            self.fill(element, kind, k)
            yield k, element

    def options(self) -> None:
        m, mujoco, option = self.m, self.mujoco, self.spec.option
        for name, value in m.settings.items():
            _assign(self.spec, name, value)
        for name in ("timestep", "gravity", "wind", "density", "viscosity", "impratio", "disableactuator"):
            _assign(option, name, getattr(m, name))
        enums = mujoco.mjtIntegrator, mujoco.mjtCone, mujoco.mjtSolMix, mujoco.mjtFricMix
        for name, enum in zip(("integrator", "cone", "solmix", "fricmix"), enums, strict=True):
            setattr(option, name, member(enum, getattr(m, name)))
        option.disableflags = sum(member(mujoco.mjtDisableBit, flag) for flag in m.disabled)
        self.spec.compiler.degree = False
        self.spec.compiler.inertiafromgeom = mujoco.mjtInertiaFromGeom.mjINERTIAFROMGEOM_FALSE

    def bodies(self) -> None:
        for k, body in self.added("body", range(1, len(self.m.body_mass))):
            body.explicitinertial, body.mocap = True, self.m.body_mocapid[k] >= 0
            if not self.m.body_simple[k]:
                body.simple = False

    def joints(self) -> None:
        m = self.m
        for k, joint in self.added("jnt"):
            self.fill(joint, "dof", m.jnt_dofadr[k])
            if m.jnt_type[k] not in (FREE, BALL):
                joint.ref, joint.springref = m.qpos0[m.jnt_qposadr[k]], m.qpos_spring[m.jnt_qposadr[k]]

    def shapes(self) -> None:
        m = self.m
        has_data = (m.geom_type != HEIGHT_FIELD) | bool(self.names["hfield"])
        for k, geom in self.added("geom", np.flatnonzero(has_data).tolist()):
            if m.geom_type[k] == HEIGHT_FIELD:
                geom.hfieldname = self.name("hfield", m.geom_dataid[k])
            elif m.geom_type[k] >= MESH:
                self.give_mesh(geom, m.geom_dataid[k])
        for k, site in self.added("site"):
            if int(site.type) == MESH:
                self.give_mesh(site, m.site_dataid[k])
        for k, field in self.added("hfield"):
            self.name("hfield", k)
            field.userdata = _part(m.hfield_data, m.hfield_adr[k], m.hfield_nrow[k] * m.hfield_ncol[k])

    def give_mesh(self, shape: Any, mesh: int) -> None:
        """The compiler has put the mesh's own frame into the shape's pose, and will again."""
        place, turn = np.zeros(3), np.zeros(4)
        self.mujoco.mju_negPose(place, turn, self.m.mesh_pos[mesh], self.m.mesh_quat[mesh])
        self.mujoco.mju_mulPose(shape.pos, shape.quat, shape.pos.copy(), shape.quat.copy(), place, turn)
        shape.meshname = self.name("mesh", mesh)

    def cameras_and_lights(self) -> None:
        for k, camera in self.added("cam"):
            if self.m.cam_sensorsize[k].any():
                camera.focal_length, camera.principal_length = self.m.cam_intrinsic[k].reshape(2, 2)
        list(self.added("light"))

    def meshes(self) -> None:
        m = self.m
        for k, mesh in self.added("mesh"):
            self.name("mesh", k)
            axes, faces = np.zeros(9), (m.mesh_faceadr[k], m.mesh_facenum[k])
            self.mujoco.mju_quat2Mat(axes, m.mesh_quat[k])
            vertices = m.mesh_vert[m.mesh_vertadr[k] :][: m.mesh_vertnum[k]]
            mesh.uservert = (m.mesh_pos[k] + vertices @ axes.reshape(3, 3).T).ravel().tolist()
            mesh.userface = _part(m.mesh_face, *faces)
            if m.mesh_texcoordnum[k]:
                mesh.usertexcoord = _part(m.mesh_texcoord, m.mesh_texcoordadr[k], m.mesh_texcoordnum[k])
                mesh.userfacetexcoord = _part(m.mesh_facetexcoord, *faces)
            if np.ptp(vertices, axis=0).prod() < 1e-12:  # it has no volume to be centred on
                mesh.inertia = self.mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
            if m.mesh_polynum[k]:
                hull = hull_of(m, MESH, k)
                beyond = max((vertices @ normal).max() - (hull.vertices @ normal).max() for normal in hull.normals)
                mesh.maxhullvert = len(hull.vertices) if beyond > 1e-5 * np.ptp(vertices) else -1

    def textures(self) -> None:
        """MJCF has no pixels, so each is a PNG file. A cube's six sides lie below each other."""
        m = self.m
        for k, texture in self.added("tex"):
            shape, picture = (m.tex_height[k], m.tex_width[k], m.tex_nchannel[k]), io.BytesIO()
            if m.tex_adr[k] < 0:
                raise ValueError(f"The model has no pixels of texture {self.name('tex', k)!r}. Load the robot's file.")
            pixels = m.tex_data[m.tex_adr[k] :][: np.prod(shape)].reshape(shape)
            PIL.Image.fromarray(pixels if shape[2] > 1 else pixels[..., 0]).save(picture, "PNG")
            texture.file = documents.file_name("texture.png", picture.getvalue())
            self.contents[texture.file] = picture.getvalue()
            if m.tex_type[k] == self.mujoco.mjtTexture.mjTEXTURE_2D:
                self.name("tex", k)
            elif shape[0] != shape[1]:
                texture.gridsize, texture.gridlayout = [6, 1], "RLUDFB"
        for k, material in self.added("mat"):
            material.textures = [self.name("tex", texture) for texture in m.mat_texid[k]]
            self.name("mat", k)

    def skins(self) -> None:
        m = self.m
        for k, skin in self.added("skin"):
            skin.vert = _part(m.skin_vert, m.skin_vertadr[k], m.skin_vertnum[k])
            skin.face = _part(m.skin_face, m.skin_faceadr[k], m.skin_facenum[k])
            if m.skin_texcoordadr[k] >= 0:
                skin.texcoord = _part(m.skin_texcoord, m.skin_texcoordadr[k], m.skin_vertnum[k])
            bones = m.skin_boneadr[k], m.skin_bonenum[k]
            skin.bodyname = [self.name("body", body) for body in _part(m.skin_bonebodyid, *bones)]
            skin.bindpos, skin.bindquat = _part(m.skin_bonebindpos, *bones), _part(m.skin_bonebindquat, *bones)
            spans = list(zip(_part(m.skin_bonevertadr, *bones), _part(m.skin_bonevertnum, *bones), strict=True))
            skin.vertid = [_part(m.skin_bonevertid, *span) for span in spans]
            skin.vertweight = [_part(m.skin_bonevertweight, *span) for span in spans]

    def contacts(self) -> None:
        list(self.added("pair"))
        for k, exclude in self.added("exclude"):
            first, second = divmod(int(self.m.exclude_signature[k]), 1 << 16)
            exclude.bodyname1, exclude.bodyname2 = self.name("body", first), self.name("body", second)

    def equalities(self) -> None:
        m, types = self.m, self.mujoco.mjtObj
        for k, equality in self.added("eq"):
            kind = ("site" if m.eq_objtype[k] == SITE else "body", "jnt", "tendon")[max(m.eq_type[k] - WELD, 0)]
            objects = m.eq_obj1id[k], m.eq_obj2id[k]
            equality.objtype = getattr(types, f"mjOBJ_{KINDS[kind]}")
            equality.name1, equality.name2 = (self.name(kind, own) for own in objects)
            is_edited = not np.allclose(m.eq_data[k], m.recomputed.get("eq_data", m.eq_data)[k], rtol=0, atol=1e-12)
            if m.eq_type[k] == WELD:
                equality.data[6:10] *= is_edited or not m.eq_data[k, 11]  # with zeros, it follows from qpos0
                equality.data[11] = 0
            elif m.eq_type[k] == CONNECT and is_edited:  # only sites can give both anchors
                equality.objtype = types.mjOBJ_SITE
                equality.name1, equality.name2 = names = [f"connect{k}_anchor{side}" for side in (1, 2)]
                for name, body, anchor in zip(names, objects, m.eq_data[k, :6].reshape(2, 3), strict=True):
                    self.elements["body"].get(body, self.spec.worldbody).add_site(name=name, pos=anchor)

    def tendons(self) -> None:
        m = self.m
        for k, tendon in self.added("tendon"):
            for part in range(m.tendon_adr[k], m.tendon_adr[k] + m.tendon_num[k]):
                kind, target, number = m.wrap_type[part], m.wrap_objid[part], m.wrap_prm[part]
                if kind == JOINT_WRAP:
                    tendon.wrap_joint(self.name("jnt", target), number)
                elif kind == PULLEY_WRAP:
                    tendon.wrap_pulley(number)
                elif kind == SITE_WRAP:
                    tendon.wrap_site(self.name("site", target))
                else:
                    tendon.wrap_geom(self.name("geom", target), self.name("site", int(number)))

    def actuators(self) -> None:
        m = self.m
        for k, actuator in self.added("actuator"):
            kind, (target, site) = m.actuator_trntype[k], m.actuator_trnid[k]
            actuator.target = self.name(_TARGETS.get(kind, "jnt"), target)
            actuator.nsample, actuator.interp = m.actuator_history[k].tolist()
            self.limit_controls(actuator, k)
            if kind in (CRANK, ON_SITE):
                setattr(actuator, "slidersite" if kind == CRANK else "refsite", self.name("site", site))

    def limit_controls(self, actuator: Any, k: int) -> None:
        """The ranges of a `pid`'s velocity and force count wherever they are not empty."""
        m, first = self.m, self.m.actuator_ctrladr[k]
        actuator.ctrllimited, actuator.ctrlrange = int(m.actuator_ctrllimited[first]), m.actuator_ctrlrange[first]
        if m.actuator_gaintype[k] == PID:
            names = [name for bit, name in enumerate(("ctrl", "vel", "ff")) if m.actuator_ctrlspec[k] >> bit & 1]
            for control, name in enumerate(names, first):
                setattr(actuator, f"{name}range", m.actuator_ctrlrange[control] * m.actuator_ctrllimited[control])

    def sensors(self) -> None:
        m = self.m
        for k, sensor in self.added("sensor"):
            sensor.objname = self.name_of_object(m.sensor_objtype[k], m.sensor_objid[k])
            sensor.refname = self.name_of_object(m.sensor_reftype[k], m.sensor_refid[k])
            sensor.nsample, sensor.interp = m.sensor_history[k].tolist()

    def custom_data(self) -> None:
        m = self.m
        for k, numeric in self.added("numeric"):
            numeric.data = _part(m.numeric_data, m.numeric_adr[k], m.numeric_size[k])
        for k, text in self.added("text"):
            text.data = m.text_data[m.text_adr[k] :][: m.text_size[k] - 1].decode()
        for k, entries in self.added("tuple"):
            span = m.tuple_adr[k], m.tuple_size[k]
            types, numbers = _part(m.tuple_objtype, *span), _part(m.tuple_objid, *span)
            entries.objtype, entries.objprm = types, _part(m.tuple_objprm, *span)
            entries.objname = list(map(self.name_of_object, types, numbers))
        list(self.added("key"))


def member(enum: Any, word: str) -> int:
    """The number of one of MuJoCo's constants, by its name after the prefix."""
    return next(int(own) for name, own in enum.__members__.items() if name.partition("_")[2] == word.upper())

"""Reads URDF as ROS means it. MuJoCo parses the links and joints, and this mends what it would refuse or leave out."""

import functools
import itertools
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

import numpy as np

from difflab.simulators.articulated.model.mesh_files import convert_mesh, find_mesh
from difflab.simulators.articulated.model.urdf_constraints import exclude_overlaps, harden_fingers, stiffen_constraints

_NEGLIGIBLE_MASS = 1e-9  # kg, for a link that only joins two joints. MuJoCo refuses none at all.
_STAND_IN_MASS, _STAND_IN_RADIUS = 1e-2, 1e-2  # kg and m, for a joint that would otherwise move nothing
_POINT_RADIUS = 1e-4  # m: the least extent of a link's mass along any axis
_LEAST_MOMENT = 1e-13  # MuJoCo refuses any much smaller
_HIDDEN_GROUP = 3
_SIZES = {"box": "size", "cylinder": "radius length", "capsule": "radius", "sphere": "radius", "mesh": ""}
_KNOWN_SHAPES = "box, cylinder, capsule, sphere or mesh"
_MOMENTS = {"ixx": (0, 0), "iyy": (1, 1), "izz": (2, 2), "ixy": (0, 1), "ixz": (0, 2), "iyz": (1, 2)}
_DRIVEN = "joint", "gap_joint", "flexJoint", "rollJoint", "leftJoint", "rightJoint"  # a transmission's tags

_log = logging.getLogger("difflab")


def is_urdf(path: Path) -> bool:
    first_tag = re.search(rb"<([A-Za-z][\w:]*)", _without_comments(path))
    return first_tag is not None and first_tag[1] == b"robot"


def read_urdf(mujoco: Any, path: Path, scratch: Path, has_free_base: bool) -> Any:
    """Returns an MjSpec. Converted meshes go into the folder `scratch`, which must last until that is compiled."""
    robot = _parse(path)
    _mend_limits(robot)
    _mend_shapes(robot)
    _float_in_world(robot)
    compiler = _child(_child(robot, "mujoco"), "compiler")
    _resolve_meshes(robot, path, compiler.attrib.pop("meshdir", ""), scratch)
    compiler.attrib |= {"fusestatic": "false", "strippath": "false"}
    compiler.attrib.setdefault("discardvisual", "false")
    if compiler.get("balanceinertia") != "true":
        for link in robot.findall("link"):
            _mend_inertia(link)
    spec = mujoco.MjSpec.from_string(ElementTree.tostring(robot, encoding="unicode"))
    spec.modelfiledir = f"{path.parent}/"
    if has_free_base:
        _free_base(spec)
    _give_masses(spec)
    _hide_collision_shapes(spec)
    _allow_open_meshes(mujoco, spec)
    _exclude_base_contacts(spec)
    _add_motors(mujoco, spec, robot)
    m = spec.compile()
    exclude_overlaps(mujoco, spec, m)
    stiffen_constraints(spec, m)
    harden_fingers(mujoco, spec, m)
    return spec


def _without_comments(path: Path) -> bytes:
    """Their lines stay, for the numbers in errors."""
    text = re.sub(rb"(?s)<!--.*?-->", lambda comment: b"\n" * comment[0].count(b"\n"), path.read_bytes())
    return text.strip(b"\0 \t\r\n")


def _parse(path: Path) -> Element:
    """Without namespaces, since Gazebo's tags have prefixes that no file declares."""
    builder, parser = ElementTree.TreeBuilder(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = builder.start, builder.end
    parser.CharacterDataHandler = builder.data
    try:
        parser.Parse(_without_comments(path), True)
    except expat.ExpatError as error:
        raise ValueError(f"it is not well-formed XML: {error}") from None
    robot = builder.close()
    values = (value for element in robot.findall("link//*") + robot.findall("joint//*") for _, value in element.items())
    if path.suffix == ".xacro" or any("${" in value for value in values):
        raise ValueError(f"it has xacro's macros. Expand them first: xacro {path.name} > robot.urdf")
    if robot.find("link") is None:
        raise ValueError("it has no <link>. Give the URDF that describes the robot's links and joints.")
    for element in robot.findall("link//*") + robot.findall("joint//*"):
        _tidy_numbers(element)
    for joint in robot.findall("joint"):
        for repeated in [part for part in joint if part is not joint.find(part.tag)]:
            joint.remove(repeated)  # the first counts, as in ROS
    return robot


def _tidy_numbers(element: Element) -> None:
    """What other readers let pass: commas, a point too many, a fourth number, and the default of an `optenv`."""
    for name in {"xyz", "rpy", "scale", "lower", "upper"} & element.attrib.keys():
        text = re.sub(r"\$\(optenv \w+ ([^)]*)\)", r"\1", element.attrib[name])
        element.set(name, " ".join(number.rstrip(".") for number in text.replace(",", " ").split()[:3]))


def _mend_limits(robot: Element) -> None:
    """A bound that is left out is 0, and an effort that is not positive is no limit."""
    for joint in robot.findall("joint[limit]"):
        limit = _child(joint, "limit")
        if {"lower", "upper"} & limit.attrib.keys():
            if joint.get("type") == "spherical":
                raise ValueError(f"the spherical joint {joint.get('name')!r} has bounds. Remove its lower and upper.")
            limit.attrib = {"lower": "0", "upper": "0"} | limit.attrib
        if float(limit.get("effort", 0)) < 0:
            del limit.attrib["effort"]


def _mend_shapes(robot: Element) -> None:
    """Leaves out those that have no extent, and any name that an earlier one has."""
    names = set[str]()
    for link in robot.findall("link"):
        for part in [part for part in link if part.tag in ("visual", "collision")]:
            shape = part.find("geometry/*")
            if shape is not None and shape.tag not in _SIZES and part.tag == "collision":
                raise ValueError(f"the link {link.get('name')!r} collides as a <{shape.tag}>. Use a {_KNOWN_SHAPES}.")
            if shape is None or shape.tag not in _SIZES or not any(_sizes_of(shape)):
                link.remove(part)
            elif (name := part.get("name")) in names:
                del part.attrib["name"]
            elif name is not None:
                names.add(name)


def _sizes_of(shape: Element) -> list[float]:
    """A mesh has its own. One that is missing is left for MuJoCo to report."""
    return [float(size) for name in _SIZES[shape.tag].split() for size in shape.get(name, "1").split()] or [1]


def _float_in_world(robot: Element) -> None:
    """MuJoCo takes a floating joint only from the link "world". A root such as "odom" becomes that."""
    children = {child.get("link") for child in robot.findall("joint/child")}
    roots = {parent.get("link") for parent in robot.findall("joint[@type='floating']/parent")} - children
    if len(roots) == 1 and robot.find("link[@name='world']") is None:
        for tag, attribute in (("link", "name"), ("joint/parent", "link")):
            for element in robot.findall(tag):
                if element.get(attribute) in roots:
                    element.set(attribute, "world")


def _child(parent: Element, tag: str) -> Element:
    found = parent.find(tag)
    return ElementTree.SubElement(parent, tag) if found is None else found


def _resolve_meshes(robot: Element, path: Path, meshdir: str, scratch: Path) -> None:
    """A visual that cannot be had is left out, since it has no part in the motion."""

    @functools.cache
    def resolve(name: str) -> str:
        return str(convert_mesh(find_mesh(name, path, meshdir), scratch))

    for mesh in robot.findall("link/collision/geometry/mesh"):
        mesh.set("filename", resolve(mesh.get("filename", "")))
    failures = []
    for link in robot.findall("link"):
        for visual in link.findall("visual"):
            try:
                for mesh in visual.findall("geometry/mesh"):
                    mesh.set("filename", resolve(mesh.get("filename", "")))
            except (OSError, ValueError, ImportError) as error:
                failures.append(error)
                link.remove(visual)
    if failures:
        _log.warning("%d visuals are left out, which does not change the motion. %s", len(failures), failures[0])


def _mend_inertia(link: Element) -> None:
    """Raises the moments to the least that a body can have: its mass has some extent along each principal axis."""
    inertial = link.find("inertial")
    if inertial is None:
        return
    mass, inertia = float(_child(inertial, "mass").get("value", 0)), _child(inertial, "inertia")
    if mass == 0:
        link.remove(inertial)
        return
    tensor = np.zeros((3, 3))
    for name, (i, j) in _MOMENTS.items():
        tensor[i, j] = tensor[j, i] = float(inertia.get(name, 0))
    moments, axes = np.linalg.eigh(tensor)
    extents = moments.sum() / 2 - moments
    if extents.min() < 0 or moments.min() < _LEAST_MOMENT:
        _log.info("No body has the inertia of the link %r, so its smaller moments are raised.", link.get("name"))
        extents = np.maximum(extents, max(mass * _POINT_RADIUS**2, _LEAST_MOMENT))
        tensor = axes * (extents.sum() - extents) @ axes.T
    inertia.attrib = {name: repr(float(tensor[index])) for name, index in _MOMENTS.items()}


def _free_base(spec: Any) -> None:
    """A link that is called "world" stays, and what is fixed to it comes loose."""
    bases = spec.worldbody.bodies
    if len(bases) != 1 or (bases[0].joints and len(bases[0].joints) + len(spec.worldbody.geoms) > 1):
        raise ValueError("free_base needs one link that carries all others. Remove the link 'world' and its joints.")
    if not bases[0].joints:
        bases[0].add_freejoint()
    elif bases[0].joints[0].type.name != "mjJNT_FREE":
        raise ValueError(f"free_base cannot free {bases[0].name!r}, which has a joint to the link 'world'.")


def _give_masses(spec: Any) -> None:
    """A link with no inertial has no mass. But a joint must move some, which then comes from the collision shapes."""

    def visit(body: Any, weighs_shapes: bool) -> None:
        if body.joints:
            weighs_shapes |= not any(own.mass > 0 for own in (body, *body.find_all("body")))
        if not body.mass > 0 and not (weighs_shapes and _collides(body)):
            is_empty = weighs_shapes and not any(map(_collides, body.find_all("body")))
            mass = (_STAND_IN_MASS if is_empty else _NEGLIGIBLE_MASS) * bool(body.joints)
            body.mass, body.inertia, body.ipos = mass, [mass * _STAND_IN_RADIUS**2] * 3, [0, 0, 0]
            body.explicitinertial = True
        for child in body.bodies:
            visit(child, weighs_shapes)

    for base in spec.worldbody.bodies:
        visit(base, False)


def _collides(body: Any) -> bool:
    return any(geom.contype for geom in body.geoms)


def _hide_collision_shapes(spec: Any) -> None:
    """Those of each link that has a visual."""
    for body in spec.bodies:
        if not spec.compiler.discardvisual and not all(geom.contype for geom in body.geoms):
            for geom in body.geoms:
                geom.group = _HIDDEN_GROUP if geom.contype else geom.group


def _allow_open_meshes(mujoco: Any, spec: Any) -> None:
    """MuJoCo needs a mesh's volume only to weigh it."""
    weighed = {
        geom.meshname for body in spec.bodies if not body.explicitinertial for geom in body.geoms if geom.contype
    }
    for mesh in spec.meshes:
        if mesh.name not in weighed:
            mesh.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL


def _fixed_to(body: Any) -> Iterator[Any]:
    """The body, and all beyond it that no joint moves against it."""
    yield body
    for child in body.bodies:
        if not child.joints:
            yield from _fixed_to(child)


def _exclude_base_contacts(spec: Any) -> None:
    """MuJoCo filters out a link's contacts with its parent, unless that is fixed to the world."""
    base = list(_fixed_to(spec.worldbody))
    jointed = [child for body in base for child in body.bodies if child.joints]
    hinged = [body for body in jointed if body.joints[0].type.name != "mjJNT_FREE"]
    first_links = [own for body in hinged for own in _fixed_to(body)]
    for fixed, moving in itertools.product(filter(_collides, base), filter(_collides, first_links)):
        spec.add_exclude(bodyname1=fixed.name, bodyname2=moving.name)


def _add_motors(mujoco: Any, spec: Any, robot: Element) -> None:
    """In the order of the coordinates, each with its joint's name."""
    transmissions = list(robot.iter("transmission"))
    driven = {part.get("name") for transmission in transmissions for part in transmission if part.tag in _DRIVEN}
    elements = {element.get("name"): element for element in robot.findall("joint")}
    for joint in spec.worldbody.find_all("joint"):
        element = elements.get(joint.name)
        if element is None or element.get("type") not in ("revolute", "continuous", "prismatic"):
            continue
        effort = float(_child(element, "limit").get("effort", 0))
        if joint.name in driven if transmissions else effort > 0 and element.find("mimic") is None:
            motor = spec.add_actuator(name=joint.name, target=joint.name, trntype=mujoco.mjtTrn.mjTRN_JOINT)
            if effort > 0:
                motor.ctrlrange, motor.ctrllimited = (-effort, effort), mujoco.mjtLimited.mjLIMITED_TRUE

"""Finds the file of a mesh that a URDF names, and converts it if MuJoCo cannot read it."""

import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

_MOST_STL_FACES = 200_000  # MuJoCo's limit
_STL_HEADER, _STL_FACE = 84, 50  # bytes


def find_mesh(name: str, urdf: Path, meshdir: str) -> Path:
    """`meshdir` is that of the URDF's own <mujoco> element, or empty."""
    for path in _possible_paths(name.replace("\\", "/"), urdf.parent, meshdir):
        if path.is_file():
            return path
    cure = "Put its package beside the URDF's, or in ROS_PACKAGE_PATH" if "://" in name else "Correct its path"
    raise FileNotFoundError(f"{urdf} names the mesh {name}, which is not there. {cure}.")


def _possible_paths(name: str, folder: Path, meshdir: str) -> Iterator[Path]:
    name = re.sub(r"^(file://)?\$\(find ([^)]+)\)", r"package://\2", name)
    scheme, _, path = name.rpartition("://")
    if scheme in ("package", "model"):
        package, _, inner = path.lstrip("/").partition("/")
        yield from (root / inner for root in _package_roots(package, folder))
    else:
        yield folder / meshdir / path
        yield folder / meshdir / unquote(path)
        yield from (above / path for above in (folder, *folder.parents))
    if meshdir:
        yield folder / meshdir / Path(path).name


def _package_roots(package: str, folder: Path) -> Iterator[Path]:
    """Around the URDF, and then where ROS looks. Last come the folders that may be the package under another name."""
    above = folder, *folder.parents
    yield from (own for own in above if _package_name(own) == package)
    yield from (own / package for own in above)
    for variable, inner in (("ROS_PACKAGE_PATH", ""), ("AMENT_PREFIX_PATH", "share")):
        for entry in filter(None, os.environ.get(variable, "").split(os.pathsep)):
            root = Path(entry, inner).absolute()
            yield root / package
            yield from (own.parent for own in root.rglob("package.xml") if _package_name(own.parent) == package)
    yield from (own for own in above if _package_name(own) is None)


def _package_name(folder: Path) -> str | None:
    try:
        found = re.search(rb"<name>\s*(\S+?)\s*</name>", (folder / "package.xml").read_bytes())
    except OSError:
        return None
    return found[1].decode() if found else None


def convert_mesh(path: Path, folder: Path) -> Path:
    """The file itself if MuJoCo reads it, or else a copy in `folder`, in metres."""
    if path.suffix.lower() == ".msh" or _is_plain_obj(path) or _is_small_binary_stl(path):
        return path
    try:
        import trimesh
    except ImportError as error:
        raise ImportError(f"{path} is read with trimesh. Install it: pip install 'difflab[robots]'") from error
    try:
        scene = trimesh.load_scene(path, skip_materials=True, process=False)
        mesh = scene.to_mesh()
    except Exception as error:  # each format's reader has its own
        raise ValueError(f"The mesh {path} cannot be read ({error!r}). Export it as STL or OBJ.") from error
    if len(mesh.faces) < 2:
        raise ValueError(f"The mesh {path} has no surface. Export it again, as triangles.")
    if scene.units:
        mesh.apply_scale(trimesh.units.unit_conversion(scene.units, "meters"))
    suffix = ".stl" if len(mesh.faces) <= _MOST_STL_FACES else ".obj"
    copy = folder / hashlib.sha256(os.fsencode(path)).hexdigest() / (path.stem + suffix)
    copy.parent.mkdir(exist_ok=True)
    mesh.export(copy)
    return copy


def _is_plain_obj(path: Path) -> bool:
    """MuJoCo reads the faces of only the first object or group, and none if only some have normals."""
    if path.suffix.lower() != ".obj":
        return False
    text = path.read_bytes()
    faces = text[text.find(b"\nf ") : text.rfind(b"\nf ")]
    return not re.search(rb"\n[og]\s", faces) and not (b"/" in faces and re.search(rb"\nf [^/\n]*\n", faces))


def _is_small_binary_stl(path: Path) -> bool:
    with path.open("rb") as file:
        faces = int.from_bytes(file.read(_STL_HEADER)[-4:], "little")
    is_binary = path.stat().st_size == _STL_HEADER + _STL_FACE * faces
    return path.suffix.lower() == ".stl" and is_binary and 0 < faces <= _MOST_STL_FACES

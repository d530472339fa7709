"""A model's MJCF together with the files that it names, so that it can be saved anywhere, whatever becomes of those."""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from difflab import storage
from difflab.simulators.articulated.model.comments import carry_comments

_PATHS = {"mesh": "mesh_pathadr", "hfield": "hfield_pathadr", "skin": "skin_pathadr", "texture": "tex_pathadr"}


class Document(NamedTuple):
    text: str  # which names each file by its key here
    contents: Mapping[str, bytes]
    places: Mapping[str, str]  # where each file was, from the folder of the MJCF


def file_name(name: str, content: bytes) -> str:
    """Files that differ get different names, so that none replaces one that another model uses."""
    return f"{Path(name).stem}-{hashlib.sha256(content).hexdigest()[:8]}{Path(name).suffix}"


def text_of(spec: Any) -> str:
    """As it was written, with all digits."""
    spec.compiler.savecompiled = spec.compiler.savecanonical = False
    return str(spec.to_xml())


def of_spec(spec: Any, m: Any) -> Document | None:
    """`m` is what it compiled to. None if one MJCF file cannot say the same, as with some attached models."""
    folder, contents, places = Path(spec.modelfiledir), {}, {}
    try:
        root = _parsed(text_of(spec))
        for tag, number, element, attribute in _references(root):
            path = folder / spec.compiler.texturedir / element.attrib[attribute]  # of a cube's side
            if attribute == "file":
                path = Path(m.paths[getattr(m, _PATHS[tag])[number] :].partition(b"\0")[0].decode())
            content = path.read_bytes()
            element.attrib[attribute] = name = file_name(path.name, content)
            contents[name], places[name] = content, Path(os.path.relpath(path, folder)).as_posix()
    except (ValueError, OSError):
        return None
    for compiler in root.iter("compiler"):
        for attribute in ("meshdir", "texturedir", "assetdir", "strippath"):
            compiler.attrib.pop(attribute, None)
    return Document(_printed(root), contents, places)


@contextlib.contextmanager
def unpacked(contents: Mapping[str, bytes]) -> Iterator[str]:
    """Yields a folder that has these files meanwhile."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in contents.items():
            Path(folder, name).write_bytes(content)
        yield folder + os.sep


@contextlib.contextmanager
def opened(mujoco: Any, document: Document) -> Iterator[Any]:
    """Yields its MjSpec, which can be compiled meanwhile."""
    spec = mujoco.MjSpec.from_string(document.text)
    with unpacked(document.contents) as spec.modelfiledir:
        yield spec


def write(document: Document, path: storage.PathLike) -> None:
    """A file that is still at its place, from the new folder, stays there. The others go into a folder beside it."""
    target, root = storage.destination(path), _parsed(document.text)
    for _, _, element, attribute in _references(root):
        name = element.attrib[attribute]
        content, place = document.contents[name], document.places.get(name)
        if place is None or not _holds(target.parent / place, content):
            place = f"{target.stem}_assets/{name}"
            (target.parent / place).parent.mkdir(exist_ok=True)
            with storage.atomically(target.parent / place) as partial:
                partial.write_bytes(content)
        element.attrib[attribute] = place
    with contextlib.suppress(FileNotFoundError, ElementTree.ParseError):
        carry_comments(_parsed_whole(target.read_bytes()), root)
    with storage.atomically(path) as partial:
        partial.write_bytes(_printed(root).encode())


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content


def _references(root: Element) -> Iterator[tuple[str, int, Element, str]]:
    """Each attribute that names a file, after its element's tag, its number among those, and the element."""
    for tag in _PATHS:
        for number, element in enumerate(root.findall(f"asset/{tag}") + root.findall(f"deformable/{tag}")):
            yield from ((tag, number, element, name) for name in list(element.attrib) if name.startswith("file"))


def _parsed(text: str | bytes) -> Element:
    return ElementTree.fromstring(text, ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True)))


def _parsed_whole(content: bytes) -> Element:
    """With any comments that stand before or after its root, such as a licence, as the first within it."""
    parser: ElementTree.XMLPullParser[Element] = ElementTree.XMLPullParser(["start", "end", "comment"])
    parser.feed(content)
    root, depth, outside = _parsed(content), 0, list[Element]()
    for event, element in cast(Iterator[tuple[str, Element]], parser.read_events()):
        depth += {"start": 1, "end": -1}.get(event, 0)
        outside += [element] * (event == "comment" and not depth)
    root[:0] = outside
    return root


def _printed(root: Element) -> str:
    return ElementTree.tostring(root, encoding="unicode") + "\n"

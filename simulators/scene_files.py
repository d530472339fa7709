"""Scenes: TOML files that describe one simulator, read with errors that name the file, the key and the cure."""

import contextlib
import os
import tomllib
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import pydantic
from pydantic import Field

from difflab import arguments, storage
from difflab.errors import RangeError

FORMAT = 1
MAX_BYTES = 2**23
_BUILT_IN = Path(__file__).parent / "scenes"

Number = Annotated[float, Field(allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Pair = Annotated[list[Number], Field(min_length=2, max_length=2)]
Vector = Annotated[list[Number], Field(min_length=2, max_length=3)]
Friction = Annotated[float, Field(ge=0)]
Indices = Annotated[list[int], Field(min_length=2, max_length=2)]


class Table(pydantic.BaseModel):
    """Strict, so that "1" or true is not taken for a number. A key left out keeps the constructor's default."""

    model_config = pydantic.ConfigDict(extra="forbid", strict=True, defer_build=True)


class Scene(Table):
    """The keys of a simulator's scene files, as a pydantic model. `kind` is what they give as `simulator`."""

    kind: ClassVar[str]
    _shaping: ClassVar[tuple[str, ...]] = ()  # keys that others are computed from, so a change to one comes first
    _folder: Path

    format: int
    simulator: str
    dt: Positive | None = None
    substeps: Annotated[int, Field(ge=1)] | None = None

    def keywords(self) -> dict[str, Any]:
        """The simulator's arguments."""
        return self.model_dump(exclude_none=True, exclude={"format", "simulator"})

    def files(self) -> list[Path]:
        """Those that it names, from its own folder."""
        return []


class ClockedScene(Scene):
    damping: NonNegative | None = None
    clock_period: Annotated[int, Field(ge=1)] | None = None
    clock_harmonics: Annotated[int, Field(ge=0, le=1000)] | None = None


class BodyScene(ClockedScene):
    """What bodies on a ground have in common."""

    ground: Number | None = None
    friction: Friction | None = None
    restitution: Annotated[Number, Field(ge=0, le=1)] | None = None


class FromScene:
    """Gives a simulator scene files: `class Mine(FromScene, dl.Simulator, scene=MyScene)`."""

    _scene_type: ClassVar[type[Scene]]

    def __init_subclass__(cls, scene: type[Scene] | None = None, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if scene is not None:
            cls._scene_type = scene

    @classmethod
    def from_scene(cls, scene: str | os.PathLike[str], **changes: Any) -> Self:
        """Build from a built-in scene's name or a TOML file. `changes` replace its values, or set dtype and device."""
        path = _locate(scene, cls._scene_type.kind)
        with _blaming(path):
            return cls(**_read(path, cls._scene_type, changes).keywords() | changes)

    @classmethod
    def scenes(cls) -> list[str]:
        """The names of the built-in scenes."""
        return _names(cls._scene_type.kind)

    @classmethod
    def _files_named_in(cls, path: Path) -> list[Path]:
        with _blaming(path):
            return _read(path, cls._scene_type, {}).files()


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        kind = RangeError if isinstance(error, RangeError) else ValueError
        raise kind(str(error) if str(error).startswith(str(path)) else f"{path}: {error}") from None


def _names(kind: str) -> list[str]:
    return sorted(path.stem for path in (_BUILT_IN / kind).glob("*.toml"))


def _locate(scene: str | os.PathLike[str], kind: str) -> Path:
    if isinstance(scene, str) and scene in _names(kind):
        return _BUILT_IN / kind / f"{scene}.toml"
    path = storage.expanded(scene)
    if not path.is_file():
        others = f", or one of: {', '.join(_names(kind))}" if _names(kind) else ""
        for folder in (folder for folder in _BUILT_IN.iterdir() if str(scene) in _names(folder.name)):
            others += f". That name is a scene for the simulator {folder.name!r}"
        raise FileNotFoundError(
            f"There is no scene {str(scene)!r}.{storage.missing_folder(path)} Give a TOML file{others}."
        )
    return path


def _read(path: Path, schema: type[Scene], changes: Mapping[str, Any]) -> Scene:
    with path.open("rb") as file:
        if file.read(1024).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise ValueError("this is XML, and a scene is TOML. For a robot in MJCF or URDF, use Articulated(file).")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"the file is larger than {MAX_BYTES >> 20} MB. Build so large a simulator from arrays.")
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text, as TOML must be. Save it with the encoding UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"this is not valid TOML: {error}. Correct that line.") from None
    storage.check_format(content.get("format"), FORMAT, path)
    if content.get("simulator") != schema.kind:
        found = f"is {content['simulator']!r}" if "simulator" in content else "is missing"
        raise ValueError(f"'simulator' {found}. A scene for this simulator says simulator = \"{schema.kind}\".")
    try:
        scene = schema.model_validate(content | {key: changes[key] for key in schema._shaping if key in changes})
    except pydantic.ValidationError as error:
        raise ValueError(_explain(error, schema)) from None
    scene._folder = path.parent
    return scene


def _explain(error: pydantic.ValidationError, schema: type[Table]) -> str:
    # A misspelt key also makes the right one missing; of a union's errors, the deepest is the one that was meant.
    problem = max(
        error.errors(), key=lambda e: (e["type"] == "extra_forbidden", not e["type"].endswith("_type"), len(e["loc"]))
    )
    key, table = "", schema
    for part in problem["loc"]:
        if isinstance(part, int):
            key += f"[{part}]"
        elif part in table.model_fields:
            key, table = f"{key}.{part}", next(_tables(table.model_fields[part].annotation), table)
        elif problem["type"] == "extra_forbidden":
            return (
                f"unknown key '{f'{key}.{part}'[1:]}'. The nearest are: {arguments.nearest(part, table.model_fields)}."
            )
    if problem["type"] == "missing":
        return f"the key '{key[1:]}' is missing. Add it."
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "list_type" and isinstance(problem["input"], dict):
        return f"'{key[1:]}' is one table, but there may be several. Put its name in double brackets, [[like this]]."
    return f"'{key[1:]}' is {problem['input']!r:.60}. {problem['msg']}."


def _tables(annotation: Any) -> Iterator[type[Table]]:
    if isinstance(annotation, type) and issubclass(annotation, Table):
        yield annotation
    for part in typing.get_args(annotation):
        yield from _tables(part)

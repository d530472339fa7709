"""The manual mentions every public name, argument and scene key."""

import importlib
import inspect
import re
from pathlib import Path

import torch

from difflab.program.stages import Stage, Sweep
from difflab.simulators import MPM, Electric, MassSpring, RigidBodies
from difflab.simulators.scene_files import _tables

MODULES = [
    "",
    ".simulators",
    ".controllers",
    ".controllers.gym",
    ".vision",
    ".vision.morphology",
    ".attacks",
    ".examples",
    ".language",
]
MADE_BY_DIFFLAB = ("State", "Trajectory", "Stage", "Tape", "AttackResult")  # or with no arguments


def arguments_of(name, function):
    for place, parameter in enumerate(p for p in inspect.signature(function).parameters.values() if p.name != "self"):
        bare = parameter.replace(annotation=parameter.empty)
        yield f"{name}({bare})" + (f" at {place}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else "")


def lines_of(name, thing):
    yield name
    if inspect.isroutine(thing):
        yield from arguments_of(name, thing)
    elif inspect.isclass(thing) and thing.__module__.startswith("difflab"):
        own = [base for base in thing.__mro__ if base.__module__.startswith("difflab")]
        if thing.__name__ not in MADE_BY_DIFFLAB and any("__init__" in vars(base) for base in own):
            yield from arguments_of(name, thing.__init__)
        # What a class has from a public base is listed there.
        inherited = {key for base in own[1:] if base.__name__ in ("Simulator", "Task") for key in dir(base)}
        inherited |= {"extra_repr", "train"} if issubclass(thing, torch.nn.Module) else set()
        for key in sorted({key for base in own for key in vars(base)} - inherited):
            if not key.startswith(("_", "model_")):  # the second is pydantic's
                yield from lines_of(f"{name}.{key}", getattr(thing, key))


def keys_of(prefix, table):
    for key, field in table.model_fields.items():
        yield prefix + key
        for inner in _tables(field.annotation):
            yield from keys_of(f"{prefix}{key}.", inner)


def surface():
    for module in (importlib.import_module(f"difflab{name}") for name in MODULES):
        for name in module.__all__:
            yield from lines_of(f"{module.__name__}.{name}", getattr(module, name))
    yield from lines_of("Stage", Stage)
    yield from lines_of("Stage.over(...).bind", Sweep.bind)
    yield from lines_of("Stage.over(...).as_surrogate", Sweep.as_surrogate)
    for kind in (MassSpring, RigidBodies, Electric, MPM):
        yield from (f"scene {kind._scene_type.kind} {name}" for name in kind.scenes())
        yield from keys_of(f"scene {kind._scene_type.kind}: ", kind._scene_type)


def test_the_manual_mentions_each():
    pages = (Path(__file__).parents[1] / "docs").glob("*.md")
    code = re.findall(r"`[^`]+`", "\n".join(page.read_text(encoding="utf-8") for page in pages).replace("```", "`"))
    words = set(re.findall(r"\w+", " ".join(code)))
    last_words = {re.findall(r"\w+", re.split(r"=|\)", line)[0])[-1]: line for line in surface()}
    assert [line for word, line in last_words.items() if word not in words | {"args", "kwargs"}] == []

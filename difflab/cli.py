"""The `difflab` command. It imports torch only once an example is to run."""

import argparse
import ast
import contextlib
import gc
import importlib
import importlib.resources
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from difflab import arguments
from difflab.errors import SimulationError

if TYPE_CHECKING:
    from difflab.experiments.experiment import Example


def main(words: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="difflab", description="Differentiable simulation and rendering.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list", help="name the examples")
    run = commands.add_parser("run", help="optimise an example; `difflab run EXAMPLE --help` gives its options")
    run.add_argument("example")
    run.add_argument("options", nargs=argparse.REMAINDER)
    for name, purpose in (("resume", "continue a run that was stopped"), ("replay", "draw a run's video again")):
        commands.add_parser(name, help=purpose).add_argument("folder", type=Path)
    given = parser.parse_args(words)
    with _as_a_command():
        if given.command == "list":
            for name, summary in examples().items():
                print(f"{name:18}{summary}")
        elif given.command == "run":
            _start(experiment(given.example), given.options, f"difflab run {given.example}")
        else:
            _reopen(given.folder, is_replay=given.command == "replay")


def run_script(kind: "type[Example]") -> None:
    """Run an example's file by itself, with the options of `difflab run`."""
    with _as_a_command():
        _start(kind, sys.argv[1:], program=None)


def examples() -> dict[str, str]:
    """Each example's name and the first line of its docstring, read without importing it."""
    files = sorted(importlib.resources.files("difflab.examples").iterdir(), key=lambda file: file.name)
    return {
        file.name.removesuffix(".py").replace("_", "-"): str(
            ast.get_docstring(ast.parse(file.read_bytes()))
        ).splitlines()[0]
        for file in files
        if file.name.endswith(".py") and not file.name.startswith("_")
    }


def experiment(name: str) -> "type[Example]":
    arguments.one_of("example", name.replace("_", "-"), examples())
    module = importlib.import_module(f"difflab.examples.{name.replace('-', '_')}")
    own = (thing for thing in vars(module).values() if getattr(thing, "__module__", None) == module.__name__)
    kind: type[Example] = next(thing for thing in own if hasattr(thing, "options_type"))
    return kind


def _start(kind: "type[Example]", words: Sequence[str], program: str | None) -> None:
    import tyro

    from difflab import processes
    from difflab.experiments import runner

    description = sys.modules[kind.__module__].__doc__
    options = tyro.cli(kind.options_type(), args=words, prog=program, description=description)
    with processes.joined():
        runner.start(kind, options)


def _reopen(folder: Path, is_replay: bool) -> None:
    import pydantic

    from difflab import processes, storage
    from difflab.experiments import run_folder, runner

    folder = storage.expanded(folder)
    with processes.joined(), contextlib.ExitStack() as held:
        is_first = processes.is_first()
        name, config = processes.from_first(held.enter_context(run_folder.reopened(folder)) if is_first else ("", {}))
        kind = experiment(name)
        options = pydantic.TypeAdapter(kind.options_type()).validate_python(
            config | {"device": "cpu"} if is_replay else config
        )
        (runner.replay if is_replay else runner.resume)(kind, options, folder if is_first else None)


@contextlib.contextmanager
def _as_a_command() -> Iterator[None]:
    """Turn what a user can put right into one line and an exit code."""
    os.environ.setdefault(
        "OMP_WAIT_POLICY", "PASSIVE"
    )  # or torch's idle threads spin on the cores that the video's encoder needs
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.getLogger("huggingface_hub").setLevel(os.environ["HF_HUB_VERBOSITY"].upper())
    thresholds = gc.get_threshold()
    gc.set_threshold(*thresholds[:2], 1000)  # full collections during imports and compilation free almost nothing
    try:
        yield
    except (ValueError, OSError, SimulationError) as error:
        sys.exit(f"difflab: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.set_threshold(*thresholds)

"""Runs the DiffTaichi paper's experiments, and writes one page with each result beside the paper's."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import imageio.v3 as imageio
import tyro
from PIL import Image

from difflab import arguments
from difflab.experiments import run_folder

_WIDTH, _FILM_WIDTH, _FILM_FRAMES = 800, 400, 48


class Row(NamedTuple):
    title: str
    paper: str
    difference: str
    options: tuple[str, ...] = ()


ROWS = {
    "elastic": Row(
        "Elastic solid",
        "A soft robot walks after 80 iterations of 1,024 steps.",
        "A body of our own on a grid of 64, whose policy senses it.",
    ),
    "elastic-3d": Row(
        "Elastic solid in 3-D",
        "A four-legged robot walks after 40 iterations.",
        "A grid of 32, to suit a CPU; `--full` doubles it.",
    ),
    "liquid": Row(
        "Liquid",
        "A robot moves through liquid after 450 iterations.",
        "40 iterations on a grid of 32; `--full` doubles it.",
    ),
    "smoke": Row(
        "Smoke",
        "A first velocity forms a picture, with 110 by 110 cells, 100 steps and 6 Jacobi sweeps.",
        "The same sizes, on a staggered grid, with a picture of our own.",
    ),
    "wave": Row("Height field", "Waves form a picture after 180 iterations.", "The picture is a photo."),
    "rigid-body": Row(
        "Rigid bodies",
        "A robot walks after 20 iterations of 2,048 steps.",
        "A robot of our own with pin joints; 100 iterations, with the gradient cut every 512 steps.",
    ),
    "mass-spring": Row(
        "Springs",
        "A robot walks after 20 iterations of 682 steps.",
        "A robot of our own; 100 iterations, with the gradient cut every 171 steps.",
    ),
    "billiards": Row(
        "Billiards",
        "One shot puts a ball on a goal after 100 iterations.",
        "Impacts have exact times, and the gradient starts from the best 16 of 1,024 aims.",
    ),
    "electric": Row(
        "Electric field",
        "Eight electrodes make a ball follow a goal. The script runs 200,000 episodes.",
        "4,800 episodes in batches of 16, on curved paths, with softened charges.",
    ),
    "volume": Row(
        "Volume renderer",
        "The script recovers a density of 128³ voxels from 7 views of 512² pixels, in 100 iterations.",
        "40³ voxels with colour and absorption, from 24 views of 64² pixels, scored on other views.",
    ),
    "water-attack": Row(
        "Water renderer and adversarial attack",
        "Ripples over a squirrel make VGG-16 see a goldfish, at 99.91%.",
        "A cat stands in for the squirrel. The ripples must be gentle and smooth, and light is summed linearly.",
        ("--model", "vgg16.tv_in1k"),
    ),
}

_INTRODUCTION = """# Reproduction

`scripts/reproduce` wrote this page. It runs the ten simulators of the DiffTaichi paper (Hu et al., ICLR 2020) and its
adversarial attack, each as `difflab run NAME` with its defaults. What the paper reports is from its authors'
[repository](https://github.com/taichi-dev/difftaichi), which mostly shows results as videos, so the targets are
difflab's own. A time covers setting up, loading or compiling kernels and optimising, but not drawing.
The machine: {machine}.
"""


def main(
    examples: tyro.conf.Positional[tuple[str, ...]] = (),
    runs: Path = Path("runs/reproduction"),
    page: Path | None = None,
    device: str = "cpu",
) -> None:
    """Takes about a quarter of an hour on two cores. Run it again to go on after a stop.

    Args:
        examples: By default, all.
        runs: Where to keep the run folders.
        page: The folder for index.md and its pictures. By default, the same.
        device: cpu or cuda.
    """
    for name in examples:
        arguments.one_of("experiment", name, ROWS)
    (page := page or runs).mkdir(parents=True, exist_ok=True)
    results = {name: _result(name, runs / name, device) for name in examples or ROWS}
    machine = f"{os.cpu_count()} {platform.machine()} cores, on device `{device}`"
    lines = [_INTRODUCTION.format(machine=machine), "| Experiment | Target | Iterations | Time |", "|---|---|---|---|"]
    lines += [_summary(name, result) for name, result in results.items()]
    for name, result in results.items():
        lines += _section(name, result, runs / name, page)
    (page / "index.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(f"The page is {page / 'index.md'}")
    if missed := [name for name, result in results.items() if not (result and result["reached_target"])]:
        print(f"Short of their targets: {', '.join(missed)}.")


def _result(name: str, folder: Path, device: str) -> dict[str, Any] | None:
    """None if the run failed, which it has said itself."""
    if not (folder / run_folder.VIDEO).exists():
        is_begun = (folder / run_folder.SETTINGS).exists()
        start = ["run", name, *ROWS[name].options, "--out", str(folder), "--device", device]
        words = ["resume", str(folder)] if is_begun else start
        print(f"difflab {' '.join(words)}", flush=True)
        if subprocess.run([sys.executable, "-m", "difflab", *words], check=False).returncode:
            return None
    result: dict[str, Any] = json.loads((folder / run_folder.RESULT).read_bytes())
    return result


def _summary(name: str, result: Mapping[str, Any] | None) -> str:
    if result is None:
        return f"| {ROWS[name].title} | **Failed to run** | | |"
    target = "Reached" if result["reached_target"] else "**Missed**"
    return f"| {ROWS[name].title} | {target} | {result['iterations']} | {result['seconds']:.0f} s |"


def _section(name: str, result: Mapping[str, Any] | None, folder: Path, page: Path) -> list[str]:
    row = ROWS[name]
    lines = ["", f"## {row.title}", ""]
    if result is not None:
        _narrowed(Image.open(folder / run_folder.PICTURE), _WIDTH).save(page / f"{name}.jpg", quality=85)
        _save_film(folder / run_folder.VIDEO, page / f"{name}.webp")
        lines += [f"![Before and after]({name}.jpg)", ""]
        lines += [f"- **`difflab run {' '.join((name, *row.options))}`:** {result['verdict']} [Film]({name}.webp)."]
    return [*lines, f"- **The paper:** {row.paper}", f"- **What differs:** {row.difference}"]


def _save_film(video: Path, path: Path) -> None:
    frames = [_narrowed(Image.fromarray(frame), _FILM_WIDTH) for frame in imageio.imiter(video)]
    first, *rest = frames[:: max(1, len(frames) // _FILM_FRAMES)]
    first.save(path, save_all=True, append_images=rest, duration=100, loop=0, quality=55)


def _narrowed(picture: Image.Image, width: int) -> Image.Image:
    picture.thumbnail((width, picture.height))
    return picture


if __name__ == "__main__":
    tyro.cli(main, prog="scripts/reproduce")

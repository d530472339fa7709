"""Attack every photo in a folder at several limits on the slope, beside random ripples, and try other models too."""

import dataclasses
import hashlib
import os
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor
from tqdm.auto import tqdm

from difflab import arguments, cli, storage
from difflab.attacks import water_attack
from difflab.attacks.victims import Victim, under_flat_water
from difflab.drawing import panels, plots
from difflab.experiments import attack, experiment, run_folder
from difflab.experiments.survey import Ledger, Row, Survey, write_table
from difflab.optimisation import seeded
from difflab.vision import Classifier, WaterRenderer, load_photo
from difflab.vision.classifier import timm_name
from difflab.vision.photo import to_picture
from difflab.vision.ripples import steepness

_TABLE, _UNREAD, _PLOT, _IMAGES = "results.csv", "unreadable.csv", "success.png", "images"
_BATCH, _RANDOM, _TRANSFER = 8, "random", "fools "


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options(experiment.Options):
    folder: tyro.conf.Positional[Path]
    """The photos, in it and in its subfolders."""
    iterations: int = 100
    """The most for each photo at each limit."""
    learning_rate: float = 0.015
    slopes: tuple[float, ...] = (0.001, 0.002, 0.004, 0.01, 0.025, 0.1, 0.4)
    """The limits on the slope to try."""
    target: str = attack.NO_TARGET
    """"none" for any wrong class, "random" for one drawn for each photo, or a class's name or index."""
    model: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """A classifier: a timm model's name, or a folder. Repeat it to fool several. By default, ResNet-18."""
    unseen_model: tyro.conf.UseAppendAction[tuple[str, ...]] = ()
    """One that is not attacked, to try the pictures on. Repeat it for more. By default a ResNet; or "none"."""
    confidence: float = 0.5
    """The probability at which a photo's attack stops."""
    robust: bool = False
    """Train on pictures that are turned, cropped, lit and compressed."""
    baseline_trials: int = 4
    """How many random surfaces with the same spectrum to try for each attack."""
    size: int = attack.SIZE
    """Photos are cropped to a square, and resized to this side."""

    def __post_init__(self) -> None:
        """A run may be resumed from elsewhere."""
        object.__setattr__(self, "folder", storage.expanded(self.folder).absolute())
        object.__setattr__(self, "slopes", tuple(sorted(set(self.slopes))))
        for option in ("model", "unseen_model"):
            object.__setattr__(self, option, tuple(map(timm_name, getattr(self, option))))

    def check(self) -> None:
        super().check()
        arguments.count("--size", self.size, least=16, most=2048)
        arguments.count("--baseline-trials", self.baseline_trials)
        if not self.folder.is_dir():
            raise NotADirectoryError(f"{self.folder} is no folder. For one photo, run water-attack --photo.")
        if not self.slopes or not all(0 < slope <= 10 for slope in self.slopes):
            raise ValueError(f"--slopes must be above 0 and at most 10, as in 0.1 0.2 0.4, not {self.slopes}.")
        if attacked := set(self.unseen_model) & set(self.model or attack.RESNETS[:1]):
            raise ValueError(f"--unseen-model {min(attacked)} is attacked. Name another.")


class WaterBenchmark(Survey):
    outputs = (_TABLE, _UNREAD, _PLOT, _IMAGES)

    def __init__(self, options: Options) -> None:
        self.options, names = options, options.model or attack.RESNETS[:1]
        others = [name for name in options.unseen_model or [attack.spare_model(names)] if name not in (None, "none")]
        self.models = [Classifier(name).to(options.device) for name in names]
        self.others = {name: Classifier(name).to(options.device) for name in others if name}

    def finish(self, folder: Path) -> None:
        ledger, unread, files = Ledger(folder), dict[str, str](), list(_files(self.options.folder))
        done, present = {(row["photo"], row["checksum"], row["slope_limit"]): row for row in ledger.rows}, []
        for start in tqdm(range(0, len(files), _BATCH), unit="batch", leave=False):
            photos = dict[tuple[str, str], Tensor]()  # by name and checksum
            for name in files[start : start + _BATCH]:
                try:
                    photo = load_photo(self.options.folder / name, self.options.size)
                    photos[name, _checksum(photo)] = photo
                except (ValueError, OSError) as error:
                    unread[name] = str(error)
            for slope in self.options.slopes:
                if left := [key for key in photos if (*key, slope) not in done]:
                    batch = torch.stack([photos[key] for key in left]).to(self.options.device)
                    ledger.add(rows := self.attack([name for name, _ in left], batch, slope, folder))
                    done |= {(*key, slope): row for key, row in zip(left, rows, strict=True)}
                present += [done[*key, slope] for key in photos]
        if not present:
            raise ValueError(
                f"{self.options.folder} holds no photo that can be read. {next(iter(unread.values()), '')}"
            )
        self.report(sorted(present, key=lambda row: (row["photo"], row["slope_limit"])), unread, folder)

    def attack(self, names: Sequence[str], photos: Tensor, slope: float, folder: Path) -> list[Row]:
        options, first, everyone = self.options, self.models[0], torch.arange(len(names))
        flat = under_flat_water(WaterRenderer(photos[0]), photos)
        own, sums = Victim(first, None, photos, flat), list(map(_checksum, photos))
        targets: Any = None if attack.means(options.target, attack.NO_TARGET, first) else options.target
        if attack.means(options.target, _RANDOM, first):
            targets = _drawn(own, names, options.seed)
        settings = ("confidence", "robust", "iterations", "learning_rate", "baseline_trials", "seed")
        found = water_attack(
            photos, self.models, targets, max_slope=slope, **{s: getattr(options, s) for s in settings}
        )
        columns = {
            "photo": names,
            "slope_limit": [slope] * len(names),
            "fooled": found.fooled.int().tolist(),
            "confidence": found.confidence.tolist(),
            "iterations": found.iterations.tolist(),
            "max_slope": steepness(found.heights).amax((1, 2)).tolist(),
            "photo_class": map(first.class_name, own.photo_classes.tolist()),
            "flat_water_class": map(first.class_name, own.flat_classes.tolist()),
            "target": map(first.class_name, targets) if isinstance(targets, list) else [targets or ""] * len(names),
            "class": map(first.class_name, found.classes.tolist()),
            "random_baseline": found.baseline.tolist(),
            "image": [f"{_IMAGES}/{_digest(name)}-{own}-{slope!r}.png" for name, own in zip(names, sums, strict=True)],
            "checksum": sums,
        }
        for model, other in self.others.items():
            columns[_TRANSFER + model] = (
                Victim(other, targets, photos, flat).judge(found.images, everyone).fooled.int().tolist()
            )
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        (folder / _IMAGES).mkdir(exist_ok=True)
        for row, image in zip(rows, found.images, strict=True):
            panels.save(to_picture(image), folder / row["image"])
        return list(rows)

    def report(self, rows: Sequence[Row], unread: dict[str, str], folder: Path) -> None:
        slopes, count = self.options.slopes, len({row["photo"] for row in rows})
        labels = {"fooled": "attack", "random_baseline": "random ripples, same spectrum"}
        labels |= {_TRANSFER + model: f"transfer to {Path(model).name}" for model in self.others}
        shares = {
            column: [statistics.fmean(row[column] for row in rows if row["slope_limit"] == slope) for slope in slopes]
            for column in labels
        }
        half = next((slope for slope, share in zip(slopes, shares["fooled"], strict=True) if share >= 0.5), None)
        sentence = (
            f"At a slope of {slopes[-1]:g} the attack fools {shares['fooled'][-1]:.0%} of {count} photos, and random "
            f"ripples {shares['random_baseline'][-1]:.0%}. "
        ) + (f"The least limit tried that fools half is {half:g}." if half else "No limit fools half.")
        write_table(folder / _TABLE, list(rows[0]), rows)
        write_table(
            folder / _UNREAD, ["file", "reason"], ({"file": name, "reason": why} for name, why in unread.items())
        )
        curves = {labels[column]: values for column, values in shares.items()}
        panels.save(plots.shares(f"{count} photos", "limit on the slope", "fooled", slopes, curves), folder / _PLOT)
        metrics = {
            "photos": count,
            "slopes": slopes,
            **shares,
            "least_slope_for_half": half,
            "unreadable": list(unread),
        }
        result = {"example": self.name(), "config": run_folder.recorded_config(folder), "verdict": sentence}
        run_folder.write_json(folder / run_folder.RESULT, {**result, "metrics": metrics})
        for name in unread:
            print(f"Passed over, as it cannot be read: {name!r}")
        print(f"{sentence}\nResults are in {folder}")


def _files(root: Path) -> Iterator[str]:
    """Without hidden files, and without any run folder, whose pictures are results."""
    for place, folders, names in os.walk(root):
        is_run = run_folder.SETTINGS in names and Path(place) != root
        folders[:] = sorted(name for name in folders if not (is_run or name.startswith(".")))
        files = (Path(place, name) for name in sorted(names) if not (is_run or name.startswith(".")))
        yield from (file.relative_to(root).as_posix() for file in files if file.is_file() or not file.exists())


def _digest(name: str) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:12]


def _checksum(photo: Tensor) -> str:
    return hashlib.sha256(to_picture(photo).tobytes()).hexdigest()[:12]


def _drawn(untargeted: Victim, names: Sequence[str], seed: int) -> list[int]:
    """A wrong class for each photo, which follows from its name, and so not from the other files."""
    generators = (seeded(seed, int(_digest(name), 16)) for name in names)
    allowed = untargeted.counts.cpu().clone()
    allowed[torch.arange(len(names)), untargeted.flat_classes.cpu()] |= ~allowed.any(1)  # if there is no third class
    pairs = zip(allowed, generators, strict=True)
    return [int((counts * torch.rand(len(counts), generator=generator)).argmax()) for counts, generator in pairs]


if __name__ == "__main__":
    cli.run_script(WaterBenchmark)

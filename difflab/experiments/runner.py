"""Takes an experiment from its options to a finished run folder."""

import dataclasses
import functools
import math
import shlex
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from difflab import processes, storage
from difflab.checkpoints import Checkpoint
from difflab.drawing import panels
from difflab.experiments import run_folder
from difflab.experiments.experiment import Estimates, Example, Experiment, Metrics, Options
from difflab.experiments.survey import Survey
from difflab.optimisation import Optimisation

_Result = TypeVar("_Result")


def start(kind: type[Example], options: Options) -> None:
    options = dataclasses.replace(options, out=options.out and storage.expanded(options.out))
    options.check()
    if not processes.is_first():
        return _finish(kind, options, None)
    config = dataclasses.asdict(options)
    if options.out and issubclass(kind, Survey) and run_folder.holds(options.out, kind.name(), config):
        with run_folder.reopened(options.out):
            return _finish(kind, options, options.out)
    named = {option: storage.expanded(config[option]) for option in kind.inputs if config[option] is not None}
    inputs = {name: functools.partial(kind.copy_input, name, path) for name, path in named.items() if path.is_file()}
    with run_folder.created(options.out, kind.name(), config, inputs, kind.outputs) as folder:
        _finish(kind, options, folder)


def resume(kind: type[Example], options: Options, folder: Path | None) -> None:
    options.check()
    _finish(kind, options, folder)


def replay(kind: type[Example], options: Options, folder: Path | None) -> None:
    if not issubclass(kind, Experiment):
        raise ValueError(f"{kind.name()} has no weights to replay. `difflab resume` writes its results again.")
    options.check()
    run = Run(kind, options, folder)
    if folder is not None:
        run.draw_video(folder)
        print(f"The video is {folder / run_folder.VIDEO}")


def _finish(kind: type[Example], options: Options, folder: Path | None) -> None:
    if processes.count() > 1 and not kind.splits_batch:
        raise ValueError(f"{kind.name()} has no batch to split between processes. Run it without torchrun.")
    processes.select_own_gpu(options.device)
    if issubclass(kind, Experiment):
        return Run(kind, options, folder).finish()
    assert issubclass(kind, Survey)
    assert folder is not None
    try:
        kind(options).finish(folder)
    except KeyboardInterrupt:
        _say_how_to_resume(folder)
        raise


def _say_how_to_resume(folder: Path) -> None:
    print(f"To go on: difflab resume {shlex.quote(str(folder))}")


def _print_estimates(fitted: Estimates) -> None:
    for name, (value, error) in fitted.items():
        precision = f"± {error:.2g}" if math.isfinite(error) else "(the data do not determine it)"
        print(f"{name:{max(map(len, fitted))}}  {value:.5g} {precision}")


class Run:
    """An experiment and its optimisation, as far as the folder's checkpoint has got. Only one process has a folder."""

    def __init__(self, kind: type[Experiment], options: Options, folder: Path | None) -> None:
        self._started, self._options, self._folder = time.perf_counter(), options, folder
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(options.seed)
            self._experiment = experiment = kind(options).to(options.device)
        self._optimisation = Optimisation(
            experiment,
            experiment.loss,
            experiment.optimiser(),
            iterations=options.iterations,
            seed=options.seed,
            clip=experiment.clip,
            decay=experiment.decay,
            is_noisy=experiment.is_noisy,
            is_shared=True,
            companion=experiment.companion(),
        )
        self._milestones: dict[str, Metrics] = {}
        self._reached_at: dict[str, float] = {}  # the seconds at each of those
        self._checkpoint = Checkpoint(folder and folder / run_folder.CHECKPOINT, self._optimisation)
        if checkpoint := self._checkpoint.resume():
            self._started -= checkpoint["seconds"]
            self._milestones = checkpoint["milestones"]
            self._reached_at = checkpoint.get("reached_at", {})

    @property
    def _seconds(self) -> float:
        return time.perf_counter() - self._started

    def finish(self) -> None:
        """Optimise, and write the results. After Ctrl-C, write them and then raise it again."""
        experiment, optimisation, folder = self._experiment, self._optimisation, self._folder
        if folder is None:
            return optimisation.run(experiment.is_solved, progress=False)
        optimisation.run(experiment.is_solved, self._after_step)
        before, after = self._before_and_after(experiment.measure)
        after = {**after, **self._milestones}
        reached, sentence = experiment.verdict(before, after)
        with torch.no_grad():
            experiment.save(folder)
            fitted = experiment.fitted_parameters() if optimisation.ending == experiment.full_ending else {}
        result: dict[str, Any] = {
            "example": experiment.name(),
            "config": run_folder.recorded_config(folder),
            "iterations": optimisation.steps,
            "initial_loss": optimisation.losses[0],
            "final_loss": optimisation.best_loss,
            "seconds": round(self._seconds, 2),
            "milestone_seconds": self._reached_at,
            "ending": optimisation.ending,
            "reached_target": reached,
            "verdict": sentence,
            "metrics": after,
            "initial_metrics": before,
            "parameters": {
                name: {"value": value, "standard_error": error if math.isfinite(error) else None}
                for name, (value, error) in fitted.items()
            },
            "losses": optimisation.losses,
        }
        run_folder.write_json(folder / run_folder.RESULT, result)
        panels.save(experiment.plot(optimisation.losses, before, after), folder / run_folder.LOSS_PLOT)
        panels.save(panels.before_and_after(*self._before_and_after(experiment.picture)), folder / run_folder.PICTURE)
        if not self._options.no_video and optimisation.ending != "interrupted":
            self.draw_video(folder)
        if optimisation.ending in ("diverged", "interrupted"):
            print(f"{optimisation.ending.capitalize()}: the best result so far is kept. {optimisation.cause}".strip())
        _print_estimates(fitted)
        print(f"Target {'reached' if reached else 'missed'} after {optimisation.steps} iterations. {sentence}")
        print(f"Results are in {folder}")
        if optimisation.ending == "interrupted":
            _say_how_to_resume(folder)
            raise KeyboardInterrupt

    @torch.no_grad()
    def draw_video(self, folder: Path) -> None:
        if not self._optimisation.losses:
            raise ValueError(f"{folder} has no checkpoint yet. Continue it with `difflab resume`.")
        self._optimisation.load(self._optimisation.initial)
        before = list(self._experiment.frames())
        self._optimisation.load(self._optimisation.best)
        frames = map(panels.before_and_after, before, self._experiment.frames())  # encoded while they are drawn
        panels.save_video(frames, folder / run_folder.VIDEO, self._experiment.frame_rate)

    @torch.no_grad()
    def _before_and_after(self, look: Callable[[], _Result]) -> tuple[_Result, _Result]:
        self._optimisation.load(self._optimisation.initial)
        before = look()
        self._optimisation.load(self._optimisation.best)
        return before, look()

    def _after_step(self) -> None:
        experiment, optimisation = self._experiment, self._optimisation
        steps = optimisation.steps if optimisation.ending else len(optimisation.losses)
        if experiment.chosen_by if optimisation.ending else steps in experiment.milestones:
            with torch.no_grad():
                self._milestones[name := f"after_{steps}_iterations"] = metrics = experiment.measure_on_the_way()
            self._reached_at[name] = round(self._seconds, 2)
            if experiment.chosen_by:
                optimisation.nominate(metrics[experiment.chosen_by])
        self._checkpoint.save_if_due(seconds=self._seconds, milestones=self._milestones, reached_at=self._reached_at)

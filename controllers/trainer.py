"""`Trainer`: a policy, a simulator and a task, in the optimisation loop."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import difflab as dl
from difflab import arguments, processes, storage
from difflab.controllers.draws import Parameters
from difflab.controllers.episodes import Episodes
from difflab.controllers.setting import OnDivergence, Setting
from difflab.controllers.tasks import Task
from difflab.controllers.training import Callback, Training


class Trainer(Training):
    """Trains any `nn.Module` by the gradient of a task's loss through the simulator.

    An iteration runs each environment for the task's steps. One that the task ends starts again at once.

    Args:
        batch: The episodes of one iteration, each with a start and a goal of its own.
        truncate: Cut the gradient after every so many steps, which bounds memory and chaos. It must be a
            multiple of the task's interval.
        clip_to_median: As for `rollout`, so that one chaotic episode cannot swamp the batch.
        memory: For a recurrent policy: from a batch size to the first hidden state.
        observe: As for `rollout`.
        seed: Decides the episodes.
        distributed: Split the batch between the processes of `torch.distributed`, and average their gradients.
        parameters: Physical parameters, as for `rollout`, or a function of (batch, generator) that draws them for each
            episode. An `nn.Parameter` among them is learned, and so are the function's weights if it is a module.
        on_divergence: "end" ends an environment that diverges, counts it in `diverged`, and leaves it out of the loss
            from the last cut of the gradient to the next.
    """

    _clip_to_median: float | None = None

    def __init__(
        self,
        sim: dl.Simulator,
        policy: nn.Module,
        task: Task,
        *,
        batch: int = 4,
        truncate: int | None = None,
        clip_to_median: float | None = None,
        memory: Callable[[int], Any] | None = None,
        observe: Callable[[dl.State], Tensor] | None = None,
        seed: int = 0,
        distributed: bool = False,
        parameters: Parameters = None,
        on_divergence: OnDivergence = "raise",
    ) -> None:
        super().__init__(
            Setting(sim, task, parameters, observe, on_divergence, memory), policy, batch, seed, distributed
        )
        self._clip_to_median = clip_to_median
        self._truncate = None if truncate is None else arguments.count("truncate", truncate)
        if self._truncate is not None and self._truncate % task.interval:
            raise ValueError(f"truncate must be a multiple of the task's interval, {task.interval}, not {truncate}.")

    def train(
        self,
        iterations: int,
        optimiser: torch.optim.Optimizer | None = None,
        *,
        clip: float | None = 1.0,
        decay: float = 0.1,
        progress: bool = True,
        callback: Callback | None = None,
        checkpoint: storage.PathLike | None = None,
    ) -> list[float]:
        """Step the optimiser, by default Adam at 0.01. Returns the loss before each step and after the last.

        A divergence warns, and Ctrl-C is raised again; both leave the best weights so far in the policy.

        Args:
            clip: The largest norm of the gradient.
            decay: The share of the learning rate left at the end, reached along a half cosine.
            callback: Is called after each step, with the steps so far and the loss before that one. It may edit the
                weights, and stops training by returning True.
            checkpoint: A file to keep up to date, and to go on from if it exists.
        """
        return self._optimise(
            iterations,
            optimiser or torch.optim.Adam(self._default_weights(), 0.01),
            clip=clip,
            decay=decay,
            progress=progress,
            callback=callback,
            checkpoint=checkpoint,
            companion=None,
            is_noisy=self.task.is_noisy or callable(self._parameters) or self._on_divergence == "end",
        )

    def losses(self, generator: torch.Generator) -> Iterator[Tensor]:
        """For a loop of your own: the mean loss of one batch, in terms that can each be differentiated and freed."""
        episodes = Episodes(self._setting(), self._batch, generator, self._part)
        scale = (1 if self._part is None else processes.count()) / self._batch
        for first in range(0, self.task.steps, self._window()):
            before, steps = episodes.diverged, min(self._window(), self.task.steps - first)
            cost = episodes.run(self.policy, steps, clip_to_median=self._clip_to_median).cost
            self.diverged += episodes.diverged - before
            yield scale * cost.sum()

    def _window(self) -> int:
        return self._truncate or self.task.steps

    def _options(self) -> dict[str, object]:
        clipping = {} if self._clip_to_median is None else {"clip_to_median": self._clip_to_median}
        return {"truncate": self._window(), **clipping}

"""`Trainer`: a policy, a simulator and a task, in the optimisation loop."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import difflab as dl
from difflab import arguments, processes
from difflab.controllers.tasks import Task
from difflab.engine.backend.torch_internals import pytree
from difflab.engine.model.quantities import number
from difflab.optimisation import Optimisation, held_out, seeded


class Trainer:
    """Trains any `nn.Module` by the gradient of a task's loss through the simulator.

    Args:
        batch: The episodes of one iteration, each with a start and a goal of its own.
        truncate: Cut the gradient after every so many steps, which bounds memory and chaos. It must be a
            multiple of the task's interval.
        memory: For a recurrent policy: from a batch size to the first hidden state.
        observe: As for `rollout`.
        seed: Decides the episodes.
        distributed: Split the batch between the processes of `torch.distributed`, and average their gradients.
    """

    def __init__(
        self,
        sim: dl.Simulator,
        policy: nn.Module,
        task: Task,
        *,
        batch: int = 4,
        truncate: int | None = None,
        memory: Callable[[int], Any] | None = None,
        observe: Callable[[dl.State], Tensor] | None = None,
        seed: int = 0,
        distributed: bool = False,
    ) -> None:
        self.sim, self.policy, self.task = sim, policy, task
        self._batch = arguments.count("batch", batch)
        self._seed = arguments.count("seed", seed, least=0, most=arguments.MOST_SEED)
        self._truncate = None if truncate is None else arguments.count("truncate", truncate)
        if self._truncate is not None and self._truncate % task.interval:
            raise ValueError(f"truncate must be a multiple of the task's interval, {task.interval}, not {truncate}.")
        self._memory, self._observe, self._trainings = memory, observe, 0
        self._part = processes.own_part(self._batch) if distributed else None

    def train(
        self,
        iterations: int,
        optimiser: torch.optim.Optimizer | None = None,
        *,
        clip: float | None = 1.0,
        decay: float = 0.1,
        progress: bool = True,
    ) -> list[float]:
        """Step the optimiser, by default Adam at 0.01. Returns the loss before each step and after the last.

        A divergence warns, and Ctrl-C is raised again; both leave the best weights so far in the policy.

        Args:
            clip: The largest norm of the gradient.
            decay: The share of the learning rate left at the end, reached along a half cosine.
        """
        parts = self.policy, self.sim, self.task, self._observe, self._memory
        optimisation = Optimisation(
            nn.ModuleList(part for part in parts if isinstance(part, nn.Module)),
            self.losses,
            optimiser or torch.optim.Adam(self.policy.parameters(), 0.01),
            iterations=arguments.count("iterations", iterations, least=0),
            seed=seeded(self._seed, self._trainings).initial_seed(),  # training on must not repeat the episodes
            clip=None if clip is None else number("clip", clip),
            decay=number("decay", decay),
            is_noisy=self.task.is_noisy,
            is_shared=self._part is not None,
        )
        self._trainings += 1
        optimisation.run(progress=progress)
        if optimisation.ending == "interrupted":
            raise KeyboardInterrupt
        if optimisation.ending == "diverged":
            message = f"Training diverged after {optimisation.steps} iterations. {optimisation.cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return optimisation.losses

    def evaluate(self, episodes: int = 32) -> float:
        """The mean loss on episodes that training never draws. They are the same at every call."""
        modes = {module: module.training for module in self.policy.modules()}
        self.policy.eval()
        try:
            with torch.no_grad():
                return float(sum(self._losses(arguments.count("episodes", episodes), held_out(self._seed))))
        finally:
            for module, mode in modes.items():
                module.training = mode
            torch.clear_autocast_cache()  # it now holds copies of the weights that have no gradient

    def losses(self, generator: torch.Generator) -> Iterator[Tensor]:
        """For a loop of your own: the mean loss of one batch, in terms that can each be differentiated and freed."""
        return self._losses(self._batch, generator, self._part)

    def _losses(self, batch: int, generator: torch.Generator, part: slice | None = None) -> Iterator[Tensor]:
        sim, task, length = self.sim, self.task, self._truncate or self.task.steps
        draw, before = functools.partial(self._episodes, batch, part), generator.get_state()
        (state, goals), scale = draw(generator), 1 / batch
        if part is not None:
            batch, scale = part.stop - part.start, processes.count() / batch
        memory = self._memory and self._memory(batch)
        for first in range(0, task.steps, length):
            if first and goals is not None and goals.requires_grad:  # the last term's backward pass freed their graph
                _, goals = draw(torch.Generator().set_state(before))
            goal = None if goals is None else goals[first : first + length]
            path = dl.rollout(
                sim,
                state,
                min(length, task.steps - first),
                policy=self.policy,
                observe=self._observe,
                goal=goal,
                memory=memory,
                every=task.interval,
            )
            cost = task.cost(sim, path, goal)
            if cost.shape != (len(path) - 1, batch):
                raise ValueError(
                    f"{type(task).__name__}.cost must have shape (intervals, batch) = {(len(path) - 1, batch)}, "
                    f"not {tuple(cost.shape)}."
                )
            yield scale * cost.sum()
            state, memory = path[-1].detach(), pytree.tree_map_only(Tensor, Tensor.detach, path.memory)

    def _episodes(self, batch: int, part: slice | None, generator: torch.Generator) -> tuple[dl.State, Tensor | None]:
        """Every process draws the whole batch, so that the episodes are those of one process."""
        state = self.task.start(self.sim, batch, generator)
        goals = self.task.goal(self.sim, state, generator)
        if part is None:
            return state, goals
        return pytree.tree_map(lambda field: field[part], state), None if goals is None else goals[:, part]

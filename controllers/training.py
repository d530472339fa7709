"""What the trainers share: their arguments, their way into the optimisation loop, and their evaluation."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import difflab as dl
from difflab import arguments, descriptions, migration, processes, storage
from difflab.checkpoints import Checkpoint
from difflab.controllers import draws
from difflab.controllers.episodes import Episodes
from difflab.controllers.setting import Setting
from difflab.interfaces.policies import StagedPolicy, offer_range
from difflab.interfaces.states import check_batch
from difflab.optimisation import Companion, Optimisation, held_out, seeded
from difflab.quantities import number
from difflab.torch_modes import training_modes_kept

Callback = Callable[[int, float], bool | None]


class Training:
    diverged = 0  # how many episodes of training this process has ended for that

    def __init__(self, setting: Setting, policy: nn.Module, batch: int, seed: int, distributed: bool) -> None:
        if isinstance(policy, dl.Simulator) or isinstance(setting.task, type):
            raise TypeError(
                "A trainer takes a simulator, then a policy, and then a task that is built, as Walk(500) is."
            )
        self.sim, self.policy, self.task = setting.sim, policy, setting.task
        self._parameters, self._observe, self._memory = setting.parameters, setting.observe, setting.memory
        self._on_divergence = setting.checked().on_divergence
        draws.learned(self._parameters)
        self._batch = arguments.count("batch", batch)
        check_batch(self.sim._defaults({}), self._batch)  # before anything is drawn for each episode
        self._seed, self._trainings = arguments.count("seed", seed, least=0, most=arguments.MOST_SEED), 0
        self._part = processes.own_part(self._batch) if distributed else None
        offer_range(self.sim, policy)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migration.trainer_state(state))

    def losses(self, generator: torch.Generator) -> Iterator[Tensor]:
        raise NotImplementedError

    def evaluate(self, episodes: int = 32) -> float:
        """The mean loss on episodes that training never draws. They are the same at every call."""
        try:
            with training_modes_kept([self.policy]), torch.no_grad():
                if isinstance(self.policy, nn.Module):
                    self.policy.eval()
                return self._held_out_loss(arguments.count("episodes", episodes))
        finally:
            torch.clear_autocast_cache()  # it now holds copies of the weights that have no gradient

    def _held_out_loss(self, count: int) -> float:
        """Each environment's first episode, to its end. A divergence always raises: that episode has no loss."""
        episodes = Episodes(self._setting()._replace(on_divergence="raise"), count, held_out(self._seed))
        total, is_first = 0.0, torch.ones(count, dtype=torch.bool, device="cpu")
        while is_first.any():
            _, cost, windows = episodes.run(self.policy, min(self._window(), self.task.steps - episodes.key))
            is_over = torch.cat([window.is_over for window in windows])
            counts = is_first & (is_over.cumsum(0) == is_over)
            total, is_first = total + float(cost.cpu()[counts].sum()), is_first & ~is_over.any(0)
        return total / count

    def _window(self) -> int:
        """The steps between cuts of the gradient."""
        raise NotImplementedError

    def _setting(self) -> Setting:
        return Setting(self.sim, self.task, self._parameters, self._observe, self._on_divergence, self._memory)

    def _options(self) -> dict[str, object]:
        """The arguments of this kind of trainer."""
        raise NotImplementedError

    def _description(self, optimiser: torch.optim.Optimizer) -> descriptions.Description:
        """All that decides the training, but for the optimiser's weights."""
        trained = [weight for group in optimiser.param_groups for weight in group["params"]]
        objects = {"trainer": type(self).__name__, "optimiser": type(optimiser).__name__, "policy": self.policy}
        return descriptions.describe(objects | self._setting()._asdict() | self._options(), trained)

    def _fixed_tensors(self, optimisation: Optimisation) -> dict[str, Tensor]:
        """The policy's frozen weights and buffers. A checkpoint keeps them, since running may change them."""
        if not isinstance(self.policy, nn.Module):
            return {}
        kept: set[Tensor | None] = {
            *optimisation.changing_tensors().values(),
            *self.sim.parameters(),
            *self.sim.buffers(),
        }
        kept |= {
            getattr(part, "action_range", None) for part in self.policy.modules() if isinstance(part, StagedPolicy)
        }
        stored = self.policy.state_dict(keep_vars=True)
        own = itertools.chain(self.policy.named_parameters(), self.policy.named_buffers())
        return {name: one for name, one in own if name in stored and one not in kept and storage.is_plain(one)}

    def _default_weights(self) -> list[nn.Parameter]:
        if callable(self._parameters) and not isinstance(self._parameters, nn.Module):
            drawn = draws.Draws(self.sim, self.task, self._parameters, self._batch, slice(None), held_out(self._seed))
            if any(value.requires_grad for value in (drawn[0].values | drawn.fixed_values()).values()):
                raise ValueError(
                    "parameters uses weights that the default optimiser cannot find. Make it an nn.Module that owns "
                    "them, or pass an optimiser."
                )
        return list(nn.ModuleList([self.policy, draws.learned(self._parameters)]).parameters())

    def _optimise(
        self,
        iterations: int,
        optimiser: torch.optim.Optimizer,
        *,
        clip: float | None,
        decay: float,
        progress: bool,
        callback: Callback | None,
        checkpoint: storage.PathLike | None,
        companion: Companion | None,
        is_noisy: bool,
    ) -> list[float]:
        parts: tuple[Any, ...] = (
            self.policy,
            self.sim,
            self.task,
            self._observe,
            self._memory,
            draws.learned(self._parameters),
        )
        optimisation = Optimisation(
            nn.ModuleList(part for part in parts if isinstance(part, nn.Module)),
            self.losses,
            optimiser,
            iterations=arguments.count("iterations", iterations, least=0),
            seed=seeded(self._seed, self._trainings).initial_seed(),  # training on must not repeat the episodes
            clip=None if clip is None else number("clip", clip),
            decay=number("decay", decay),
            is_noisy=is_noisy,
            is_shared=self._part is not None,
            companion=companion,
        )
        file = None
        if checkpoint is not None:
            rates = [float(group["lr"]) for group in optimiser.param_groups]
            tuning = descriptions.describe({"learning rates": rates, "clip": clip, "decay": decay})
            file = Checkpoint(checkpoint, optimisation, lambda: self._description(optimiser), tuning)
            found = file.resume(iterations=iterations, batch=self._batch, seed=self._seed, trainings=self._trainings)
            fixed = self._fixed_tensors(optimisation)
            for name in fixed.keys() & found.get("fixed", {}).keys():
                fixed[name].detach().copy_(found["fixed"][name])
        self._trainings += 1

        def after_step() -> None:
            if callback is not None and optimisation.ending is None:
                optimisation.intervene(lambda: callback(len(optimisation.losses), optimisation.losses[-1]))
            if file is not None:
                file.save_if_due(fixed={name: own.detach() for name, own in self._fixed_tensors(optimisation).items()})

        optimisation.run(after_step=after_step, progress=progress)
        if optimisation.ending == "interrupted":
            raise KeyboardInterrupt
        if optimisation.ending == "diverged":
            message = f"Training diverged after {optimisation.steps} iterations. {optimisation.cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return optimisation.losses

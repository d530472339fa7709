"""`ActorCritic`: the simulator's gradient for a few steps, and a learned value for all that follow."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

import difflab as dl
from difflab import arguments, processes, storage
from difflab.controllers.actor import Normaliser
from difflab.controllers.critic import Critic, Experience, returns
from difflab.controllers.draws import Parameters
from difflab.controllers.episodes import Episodes
from difflab.controllers.exploring import Exploring
from difflab.controllers.setting import OnDivergence, Setting
from difflab.controllers.tasks import Task
from difflab.controllers.training import Callback, Training
from difflab.controllers.window import Window
from difflab.interfaces.policies import StagedPolicy, offer_range
from difflab.optimisation import half_cosine, own_random_numbers, seeded
from difflab.quantities import size
from difflab.torch_internals import pytree
from difflab.torch_modes import outside_inference

_LEAST_CRITIC_RATE = 0.3  # as a share of its first: its target moves for as long as the policy does
# With much more on its actions, a policy learns to shuffle on the noise itself, and stands still without it.
_ACTION_NOISE, _OWN_NOISE = 0.02, (0.2, 0.1)


class _Lesson(NamedTuple):
    """What one process's part of an iteration has to teach."""

    experience: Experience
    received: dict[str, Tensor]  # by each of the policy's normalisers
    episodes: dict[str, Any] | None  # where they stand, if other processes need to know


class ActorCritic(Training):
    """The short-horizon actor-critic (SHAC) of Xu et al. (2022), for episodes that are long, rough or end early.

    An iteration takes `horizon` more steps of running episodes. The policy descends the gradient of
    Σ γ^t cost[t] + γ^horizon V(observation) through them, and then the critic V learns from the latest experience.

    A policy explores by normal noise on its actions, unless it has a method `explore(observation, noise=)` that
    returns the action and a penalty, (batch,), as `Actor` has. Any memory comes second in both.

    Args:
        horizon: A multiple of the task's interval, as the task's steps must be.
        discount: γ, for each of the task's intervals.
        trace: λ of the critic's TD(λ) returns.
        noise: The deviation of the exploring noise, or its first and last. By default 0.02 of half the actions' range,
            and (0.2, 0.1) for a policy's own `explore`.
        clip_to_median: As for `rollout`. None keeps the gradient unbiased.
        critic_hidden: The widths of the critic's layers.
        critic_updates: In each iteration, of 256 intervals each.
        replay: How many of the latest intervals, over all environments, the critic learns from.
        batch, memory, observe, seed, distributed, parameters, on_divergence: As for `Trainer`.

    Attributes:
        environment_steps: Those that training has taken in all environments and processes, but for any reruns.
    """

    def __init__(
        self,
        sim: dl.Simulator,
        policy: nn.Module,
        task: Task,
        *,
        batch: int = 16,
        horizon: int = 32,
        discount: float = 0.99,
        trace: float = 0.9,
        noise: float | tuple[float, float] | None = None,
        clip_to_median: float | None = 4.0,
        critic_hidden: Sequence[int] = (128, 128),
        critic_learning_rate: float = 0.003,
        critic_updates: int = 16,
        replay: int = 50_000,
        memory: Callable[[int], Any] | None = None,
        observe: Callable[[dl.State], Tensor] | None = None,
        seed: int = 0,
        distributed: bool = False,
        parameters: Parameters = None,
        on_divergence: OnDivergence = "end",
    ) -> None:
        super().__init__(
            Setting(sim, task, parameters, observe, on_divergence, memory), policy, batch, seed, distributed
        )
        self._horizon = arguments.count("horizon", horizon)
        if self._horizon % task.interval or task.steps % task.interval:
            raise ValueError(
                f"The horizon ({horizon}) and the task's steps ({task.steps}) must be multiples of its interval, "
                f"{task.interval}."
            )
        self._setting().check_actions()
        if noise is None:
            noise = _OWN_NOISE if hasattr(policy, "explore") else _ACTION_NOISE
        first, last = noise if isinstance(noise, Sequence) and len(noise) == 2 else (noise, noise)
        self._noises = size("noise", first), size("noise", last)
        self._discount, self._trace = size("discount", discount, below=1), size("trace", trace, most=1)
        self._clip_to_median, self._critic_hidden = clip_to_median, list(critic_hidden)
        self._critic_rate = size("critic_learning_rate", critic_learning_rate)
        self._updates, self._replay = (
            arguments.count("critic_updates", critic_updates),
            arguments.count("replay", replay),
        )
        self._progress, self._snapshots = 0.0, list[Any]()
        self._lesson: _Lesson | None = None
        self.environment_steps = 0

    def train(
        self,
        iterations: int,
        optimiser: torch.optim.Optimizer | None = None,
        *,
        clip: float | None = 1.0,
        decay: float = 0.05,
        progress: bool = True,
        callback: Callback | None = None,
        checkpoint: storage.PathLike | None = None,
    ) -> list[float]:
        """As `Trainer.train`, by default with Adam at 0.002. The latest weights are always the ones kept.

        Each loss is what an episode of the task's steps would cost at the rate of that iteration, noise included.
        """
        self._progress = 0.0
        return self._optimise(
            iterations,
            optimiser or torch.optim.Adam(self._default_weights(), 0.002),
            clip=clip,
            decay=decay,
            progress=progress,
            callback=callback,
            checkpoint=checkpoint,
            companion=self,
            is_noisy=True,
        )

    def losses(self, generator: torch.Generator) -> Iterator[Tensor]:
        """For a loop of your own: the next horizon's loss. Differentiate it, step, and then call `update`."""
        if not self._episodes.are_of(self.sim, self.task):  # replaced, as in a curriculum. The critic learns on.
            del self._episodes
        (first, last), episodes, critic = self._noises, self._episodes, self._critic
        offer_range(self.sim, self.policy)
        policy, before = Exploring(self.policy, first + (last - first) * self._progress, self.sim), episodes.diverged
        stream = seeded(
            int(torch.randint(2**62, (), generator=generator, device="cpu")), (self._part or slice(0, 0)).start
        )
        with own_random_numbers(stream), policy.listening():
            rows, cost, (window,) = episodes.run(
                policy, self._horizon, clip_to_median=self._clip_to_median, observe=self._policy_view()
            )
        self.diverged += episodes.diverged - before
        self.environment_steps += self._horizon * self._batch
        now = self._experience(window, cost)
        penalty, received = window.extras(slice(-Exploring.OWN_EXTRAS, None))

        # Each run of intervals, up to an episode's end or the horizon, has one return: the one at its start.
        is_last = now.is_over.clone()
        is_last[-1] = True
        goes_on = is_last & ~now.has_ended
        following = torch.zeros_like(now.cost).masked_scatter(goes_on, critic(now.after[goes_on]).to(now.cost))
        total = returns(now.cost, following, is_last, self._discount, trace=1)[is_last.roll(1, 0)].sum()
        objective = total / (now.cost.numel() * critic.cost_scale) + penalty.mean()

        whole = Experience(*(_among(rows, part.detach(), len(episodes.cohort.taken)) for part in now))
        self._lesson = _Lesson(whole, received, episodes.snapshot() if self._is_shared else None)
        yield objective - objective.detach() + now.cost.detach().mean() * (self.task.steps // self.task.interval)

    def update(self, progress: float) -> None:
        """Learn the critic and the statistics from the last `losses`. `progress`, from 0 to 1, sets the noise."""
        if self._lesson is None:
            raise RuntimeError("There is nothing new to learn from. Call losses() before each update().")
        self._progress, device = size("progress", progress, most=1), self.sim.device
        lessons, self._lesson = [self._lesson], None
        if self._is_shared:  # every process learns the same from all of it, so they need exchange nothing more
            lessons = processes.gathered(pytree.tree_map_only(Tensor, Tensor.cpu, lessons[0]))
            self._snapshots = [lesson.episodes for lesson in lessons]
        parts = zip(*(lesson.experience for lesson in lessons), strict=True)
        self._critic.remember(Experience(*(torch.cat(part, 1).to(device) for part in parts)))
        with torch.enable_grad():
            self._critic.learn(self._updates, max(half_cosine(progress), _LEAST_CRITIC_RATE))
        for lesson in lessons:
            for name, samples in lesson.received.items():
                normaliser = cast(Normaliser, self.policy.get_submodule(name))
                normaliser.update(normaliser._tamed(samples))

    def state_dict(self) -> dict[str, Any]:
        """All that training needs to go on after an `update`, but for the policy and its optimiser."""
        episodes = self._snapshots if self._is_shared else [self._episodes.snapshot()]
        counts = {"progress": self._progress, "environment_steps": self.environment_steps}
        return {"critic": self._critic.state_dict(), "episodes": episodes, **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._critic.load_state_dict(state["critic"])
        self._progress, self.environment_steps = state["progress"], state["environment_steps"]
        if state["episodes"]:
            self._episodes.restore(state["episodes"])
            self._snapshots, self.diverged = list(state["episodes"]), self._episodes.diverged

    @property
    def _is_shared(self) -> bool:
        return self._part is not None and processes.count() > 1

    @functools.cached_property
    def _episodes(self) -> Episodes:
        """Made on first use, when the simulator is on its device. The first ones are cut to different lengths."""
        episodes, interval = (
            Episodes(self._setting(), self._batch, seeded(self._seed, 0, 2), self._part),
            self.task.interval,
        )
        shares = torch.arange(1, self._batch + 1, device="cpu")[self._part or slice(None)] / self._batch
        episodes.cohort = episodes.cohort._replace(
            limits=interval * (shares * (self.task.steps // interval)).ceil().long()
        )
        return episodes

    @functools.cached_property
    def _critic(self) -> Critic:
        episodes = self._episodes
        with own_random_numbers(seeded(self._seed, 0, 3)), outside_inference():
            seen = episodes.seen().to(self.sim.dtype)
            settings = self._critic_hidden, self._discount, self._trace, self._critic_rate, self._replay
            return Critic(seen[:1].expand(self._batch, -1), *settings)

    def _window(self) -> int:
        return self.task.steps

    def _options(self) -> dict[str, object]:
        return {
            "horizon": self._horizon,
            "discount": self._discount,
            "trace": self._trace,
            "noise": self._noises,
            "clip_to_median": self._clip_to_median,
            "critic_hidden": self._critic_hidden,
            "critic_learning_rate": self._critic_rate,
            "critic_updates": self._updates,
            "replay": self._replay,
        }

    def _policy_view(self) -> Callable[[dl.State], Tensor] | None:
        """`Periodic` sees only its clock. The critic always has the observation."""
        return self._observe or (self.policy._observer() if isinstance(self.policy, StagedPolicy) else None)

    def _experience(self, window: Window, cost: Tensor) -> Experience:
        before, after = (seen.to(self.sim.dtype) for seen in window.observations())
        has_ended, is_over = torch.stack([window.has_ended, window.is_over]).to(after.device)
        return Experience(before, after, cost.to(after), has_ended, is_over, torch.ones_like(is_over))


def _among(rows: Tensor, part: Tensor, batch: int) -> Tensor:
    """(intervals, rows, ...) in a whole batch, with zeros for the others."""
    if len(rows) == batch:
        return part
    return part.new_zeros(len(part), batch, *part.shape[2:]).index_copy(1, rows.to(part.device), part)

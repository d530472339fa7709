"""The one optimisation loop."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from difflab import processes
from difflab.errors import RangeError, SimulationError
from difflab.interfaces.policies import StagedPolicy
from difflab.torch_modes import full_precision, outside_inference

# A loss, or terms of one, each of which is differentiated and freed before the next is computed.
Objective = Callable[[torch.Generator], Tensor | Iterable[Tensor]]
Ending = Literal["finished", "solved", "diverged", "interrupted"]
Weights = dict[str, Tensor]


def seeded(*keys: int) -> torch.Generator:
    """A random stream of its own for each list of keys."""
    return torch.Generator().manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))


def held_out(seed: int) -> torch.Generator:
    """A stream for testing, which no iteration draws."""
    return seeded(seed, 0, 1)


def half_cosine(progress: float) -> float:
    """Falls from 1 to 0 as `progress` rises from 0 to 1."""
    return (1 + math.cos(math.pi * progress)) / 2


class Companion(Protocol):
    """What an objective carries from one iteration to the next, and learns on its own: a critic, say."""

    def update(self, progress: float) -> None:
        """Follows each step of the optimiser, in all processes or in none. `progress` is 1 after the last."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Optimisation:
    """Steps an optimiser on a module's weights, and remembers the best of them.

    Each iteration's random numbers follow from the seed and its number, so a run that is restored with
    `load_state_dict` goes on exactly as it would have.

    Args:
        clip: The largest norm of the gradient.
        decay: The share of the learning rate left at the end, reached along a half cosine.
        is_noisy: The objective draws its own test each time, so a low loss may be luck. A run that finishes
            then keeps its last weights instead.
        is_shared: Other processes do the same with other parts of a batch, and all take the mean gradient.
        companion: Its state is saved with the weights. They go together, so the latest count as the best, unless
            some are `nominate`d.
    """

    @outside_inference()
    def __init__(
        self,
        module: nn.Module,
        objective: Objective,
        optimiser: torch.optim.Optimizer,
        *,
        iterations: int,
        seed: int = 0,
        clip: float | None = None,
        decay: float = 1.0,
        is_noisy: bool = False,
        is_shared: bool = False,
        companion: Companion | None = None,
    ) -> None:
        if isinstance(optimiser, type) or not hasattr(optimiser, "param_groups"):
            raise TypeError(
                f"An optimiser is built as in torch.optim.Adam(policy.parameters(), 0.01), not {optimiser}."
            )
        self._companion = companion
        self._module, self._objective, self._optimiser = module, objective, optimiser
        self._iterations, self._seed, self._clip, self._decay = iterations, seed, clip, decay
        self._is_noisy, self.is_shared = is_noisy, is_shared and processes.count() > 1
        self._rates = [group["lr"] for group in optimiser.param_groups]
        self._trained = [weight for group in optimiser.param_groups for weight in group["params"]]
        owned = set(map(id, module.parameters()))
        self._outside = {
            f"optimiser weight {n}": weight for n, weight in enumerate(self._trained) if id(weight) not in owned
        }
        if self.is_shared:
            self.load(processes.from_first({name: weight.cpu() for name, weight in self._weights().items()}))
        self._sound: list[Tensor] = []  # their values when the objective last ran
        self.losses: list[float] = []  # losses[n] is after n steps
        self.initial = self.best = self._latest = self._weights()
        self.best_loss = math.inf
        self._best_score: float | None = None  # of those that were nominated
        self.ending: Ending | None = None
        self.cause = ""

    @property
    def steps(self) -> int:
        return max(len(self.losses) - 1, 0)

    @outside_inference()
    def run(
        self,
        is_solved: Callable[[], bool] = lambda: False,
        after_step: Callable[[], None] = lambda: None,
        progress: bool = True,
    ) -> None:
        """Optimise until the last iteration, a solution, a divergence or Ctrl-C, and leave the best weights.

        A weight that leaves its range is a divergence. Any other error is the caller's, and is raised.
        """
        bar = tqdm(total=self._iterations, initial=self.steps, disable=not progress, leave=False, mininterval=0.5)
        try:
            with bar:
                while self.ending is None:
                    self._iterate(is_solved)
                    try:
                        after_step()
                    except RangeError as error:  # it is the first to try the new weights
                        raise _divergence(error) from error
                    bar.set_postfix(loss=f"{self.losses[-1]:.4g}", refresh=False)
                    bar.update(self.ending is None)
        except (SimulationError, KeyboardInterrupt) as error:
            if not self.losses:
                raise
            self.ending = "interrupted" if isinstance(error, KeyboardInterrupt) else "diverged"
            self.cause = str(error)
        finally:
            for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
                group["lr"] = rate  # the optimiser may be the user's, and be used again
        self.load(self.best)

    def intervene(self, action: Callable[[], object]) -> None:
        """In `after_step`: `action` may edit the weights. If it returns True in any process, they are the last."""
        wishes = [bool(action())]
        if any(processes.gathered(wishes[0]) if self.is_shared else wishes):
            self._iterations = len(self.losses)
        self._latest = self._weights()

    def nominate(self, score: float) -> None:
        """In `after_step`: the present weights have this score. From now on, the best are those of the highest."""
        if self._best_score is None or score >= self._best_score:
            self.best, self.best_loss, self._best_score = self._latest, self.losses[-1], score

    def load(self, weights: Mapping[str, Tensor]) -> None:
        tensors = itertools.chain(
            self._module.named_parameters(remove_duplicate=False),
            self._module.named_buffers(remove_duplicate=False),
            self._outside.items(),
        )
        for name, tensor in tensors:
            if name in weights:
                tensor.detach().copy_(weights[name])
        torch.clear_autocast_cache()

    def state_dict(self) -> dict[str, Any]:
        """Whole only between iterations: in `after_step`."""
        kept = {name: getattr(self, name) for name in ("losses", "initial", "best", "best_loss", "ending")}
        kept["best_score"] = self._best_score
        kept |= {} if self._companion is None else {"companion": self._companion.state_dict()}
        ranges = {name: getattr(policy, "action_range", None) for name, policy in self._policies().items()}
        return kept | {"latest": self._latest, "optimiser": self._optimiser.state_dict(), "action_ranges": ranges}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if shapes_of(state["latest"]) != shapes_of(self._latest):
            raise ValueError("The checkpoint's weights do not fit this run. Restore its options and inputs.")
        if ("companion" in state) != (self._companion is not None):
            raise ValueError("The checkpoint is of another kind of trainer. Use that kind, or name another file.")
        for name, policy in self._policies().items():
            policy._set_range(state.get("action_ranges", {}).get(name))
        self.losses, self.initial, self.best = state["losses"], state["initial"], state["best"]
        self.best_loss, self.ending, self._latest = state["best_loss"], state["ending"], state["latest"]
        self._best_score = state.get("best_score")
        self._optimiser.load_state_dict(state["optimiser"])
        self.load(self.best)
        self._sound = [weight.detach().clone() for weight in self._trained]
        self.load(self._latest)
        if self._companion is not None:
            self._companion.load_state_dict(state["companion"])

    def _iterate(self, is_solved: Callable[[], bool]) -> None:
        step = len(self.losses)
        is_last = step >= self._iterations
        loss = self._evaluate(step, with_gradient=not is_last and getattr(self._optimiser, "needs_gradient", True))
        solved = is_solved()
        is_better = loss < self.best_loss or (is_last and self._is_noisy) or self._companion is not None
        if solved or (is_better and self._best_score is None):
            self.best, self.best_loss = self._latest, loss
        self.losses.append(loss)
        if solved or is_last:
            self.ending = "solved" if solved else "finished"
            return
        share = self._decay + (1 - self._decay) * half_cosine(step / self._iterations)
        for group, rate in zip(self._optimiser.param_groups, self._rates, strict=True):
            group["lr"] = rate * share
        known = [loss]  # L-BFGS asks again and again; the others ask once
        self._optimiser.step(lambda: known.pop() if known else self._evaluate(step, with_gradient=True))
        if self._companion is not None:
            with own_random_numbers(seeded(self._seed, step, 2)):
                self._companion.update((step + 1) / self._iterations)
        self._latest = self._weights()

    def _evaluate(self, step: int, with_gradient: bool) -> float:
        self._optimiser.zero_grad()
        try:
            total = self._loss_in_range(step, with_gradient)
        except Exception as error:
            if self.is_shared:
                processes.averaged(error, self._trained)
            raise
        if self.is_shared:
            total = processes.averaged(total, self._trained)
        if not math.isfinite(total):
            raise SimulationError(f"The loss became {total}. Lower the learning rate.")
        if with_gradient:
            gradients = [weight.grad for weight in self._trained if weight.grad is not None]
            if not gradients and not step:
                raise ValueError(
                    "The optimiser's weights get no gradient, so nothing would be learned. "
                    "Give it the parameters of the policy that is being trained."
                )
            norm = nn.utils.get_total_norm([gradient.double() for gradient in gradients])
            if not norm.isfinite():
                raise SimulationError("The gradient is not finite. Lower the learning rate, or shorten the rollout.")
            if self._clip is not None:
                nn.utils.clip_grads_with_norm_(self._trained, self._clip, norm)
        return total

    def _loss_in_range(self, step: int, with_gradient: bool) -> float:
        """A value out of range is a divergence if the weights moved it there: if the ones before them still work."""
        present = [weight.detach().clone() for weight in self._trained]
        try:
            total = self._loss(step, with_gradient)
        except RangeError as error:
            if not self._sound:
                raise
            try:
                self._assign(self._sound)
                self._loss(step, with_gradient=False)
            finally:
                self._assign(present)
            raise _divergence(error) from error
        self._sound = present
        return total

    @torch.no_grad()
    def _assign(self, values: list[Tensor]) -> None:
        for weight, value in zip(self._trained, values, strict=True):
            weight.copy_(value)

    def _loss(self, step: int, with_gradient: bool) -> float:
        torch.clear_autocast_cache()  # it would keep the weights of the first iteration, or some without gradients
        total, generator = 0.0, seeded(self._seed, step)
        with torch.set_grad_enabled(with_gradient), own_random_numbers(generator):
            loss = self._objective(generator)
            for term in [loss] if isinstance(loss, Tensor) else loss:
                total += float(term.detach())
                if with_gradient:
                    if not term.requires_grad:
                        raise RuntimeError(
                            "No gradient leads from the loss back to any weight. Look in it for a comparison, a "
                            "rounding, a detach or torch.no_grad, and use a smooth function of the state instead."
                        )
                    with full_precision(term.device):  # each op's backward has the type of its forward
                        term.backward()
        return total

    def _policies(self) -> dict[str, StagedPolicy]:
        return {name: part for name, part in self._module.named_modules() if isinstance(part, StagedPolicy)}

    def _weights(self) -> Weights:
        return {name: value.detach().clone() for name, value in self.changing_tensors().items()}

    def changing_tensors(self) -> Weights:
        """What training can change: parameters that have gradients, their modules' buffers, and the optimiser's own."""
        weights: Weights = dict(self._outside)
        for prefix, part in self._module.named_modules():
            trained = {
                name: value for name, value in part.named_parameters(prefix, recurse=False) if value.requires_grad
            }
            if trained or (part.training and getattr(part, "track_running_stats", False)):
                weights |= trained | dict(part.named_buffers(prefix, recurse=False))
        return weights


def shapes_of(weights: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def _divergence(error: RangeError) -> SimulationError:
    return SimulationError(f"{error} Training led there: bound the value, or lower the learning rate.")


@contextlib.contextmanager
def own_random_numbers(generator: torch.Generator) -> Iterator[None]:
    """Seeds the global generators for a while: dropout and the like draw from those."""
    seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
    with torch.random.fork_rng(devices=[0] * torch.cuda.is_initialized()):
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(seed)
        yield

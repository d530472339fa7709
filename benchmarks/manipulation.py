"""`python -m benchmarks.manipulation`: `sculpt` and `pour` by their gradients, and by CMA-ES with as many rollouts.

Both start from the same plan and minimise the same loss. CMA-ES has no use for soft tools, so its are hard throughout.
"""

from collections.abc import Callable
from functools import partial

import cma
import torch
import tyro
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import difflab as dl
from difflab.examples import pour, sculpt
from difflab.experiments.experiment import Experiment
from difflab.optimisation import Optimisation

_SPREADS = 0.1, 0.3  # CMA-ES's first step sizes, of which the better counts


def by_gradient(experiment: Experiment, iterations: int) -> int:
    """Returns the rollouts that it took."""
    keywords = {"clip": experiment.clip, "decay": experiment.decay, "companion": experiment.companion()}
    run = Optimisation(experiment, experiment.loss, experiment.optimiser(), iterations=iterations, **keywords)  # type: ignore[arg-type]
    run.run(experiment.is_solved, progress=False)
    return len(run.losses)


@torch.no_grad()
def by_evolution(experiment: Experiment, rollouts: int, spread: float) -> None:
    def loss(plan: object) -> float:
        vector_to_parameters(torch.tensor(plan, dtype=torch.float32), experiment.parameters())
        try:
            return float(torch.as_tensor(experiment.loss(torch.Generator())))
        except dl.SimulationError:  # a plan so wild that the simulation diverges
            return 1e6

    if companion := experiment.companion():
        companion.update(1)
    start = parameters_to_vector(experiment.parameters()).tolist()
    search = cma.CMAEvolutionStrategy(start, spread, {"seed": 1, "verbose": -9})
    while search.countevals < rollouts:
        plans = search.ask()
        search.tell(plans, [loss(plan) for plan in plans])
    loss(search.result.xbest)


def compare(name: str, make: Callable[[], Experiment], iterations: int, metric: str) -> None:
    rollouts, found = by_gradient(ours := make(), iterations), []
    for spread in _SPREADS:
        by_evolution(peer := make(), rollouts, spread)
        with torch.no_grad():
            found.append(f"{peer.measure()[metric]:.3f} from a spread of {spread}")
    with torch.no_grad():
        print(
            f"{name}, {rollouts} rollouts: {metric} {ours.measure()[metric]:.3f}. CMA-ES: {', '.join(found)}",
            flush=True,
        )


def main(examples: tuple[str, ...] = ("sculpt", "pour"), /) -> None:
    for target in ("bone", "boomerang", "star") if "sculpt" in examples else ():
        shaping = sculpt.Options(target=target)
        compare(target, partial(sculpt.Sculpt, shaping), shaping.iterations, "overlap")
    for share in (0.25, 0.5, 0.75) if "pour" in examples else ():
        pouring = pour.Options(share=share)
        compare(f"{share:.0%}", partial(pour.Pour, pouring), pouring.iterations, "poured")


if __name__ == "__main__":
    tyro.cli(main)

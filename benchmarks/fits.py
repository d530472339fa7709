"""Least squares beside gradient descent, and how often standard errors hold the truth: `python -m benchmarks.fits`."""

import functools
import time
from collections.abc import Callable

import torch
import tyro
from torch import Tensor

from difflab.examples import beam, cube_toss, custom_simulator, identify, pendulum
from difflab.experiments import fitting
from difflab.optimisation import Optimisation

# The cube's unknowns, as fitted to the real tosses.
_CUBE = [-0.7653, 1.0243, 1.3970, -1.5156, -0.1570, -0.0486, 0.5969, 0.6626, -0.6677, 0.7848, -1.0084]


def by_least_squares(example: fitting.LeastSquares) -> None:
    Optimisation(example, example.loss, example.optimiser(), iterations=10).run(example.is_solved, progress=False)


def by_adam(example: fitting.LeastSquares, iterations: int, rate: float, betas: tuple[float, float]) -> None:
    optimiser = torch.optim.Adam(example.parameters(), rate, betas)
    Optimisation(example, example.loss, optimiser, iterations=iterations, decay=0.1).run(progress=False)


def by_lbfgs(example: pendulum.FitPendulum) -> None:
    """On whole clips and short pieces at once."""
    seen = example.clips[:: pendulum.STRIDE, 0::2]
    pieces = seen.unfold(0, pendulum.PIECE, 2 * pendulum.PIECE).flatten(0, 1).permute(2, 0, 1)

    def loss(generator: torch.Generator) -> Tensor:
        whole, short = example.residuals(example.unknowns()), example.misses(example.coarse, pieces)
        return (whole.square().mean() + 3 * short.square().mean()).log()

    optimiser = torch.optim.LBFGS(example.parameters(), max_iter=10, max_eval=20, line_search_fn="strong_wolfe")
    Optimisation(example, loss, optimiser, iterations=12).run(progress=False)


def compare(example: fitting.LeastSquares, metric: str, descent: Callable[..., None]) -> None:
    """Each after a first run."""
    start = {name: weight.clone() for name, weight in example.state_dict().items()}
    for method, fit in (("least squares", by_least_squares), ("descent", descent)):
        for _ in range(2):
            example.load_state_dict(start)
            before = time.perf_counter()
            fit(example)
            seconds = time.perf_counter() - before
        with torch.no_grad():
            print(f"{example.name()} by {method}: {seconds:.2f} s, {metric} {example.measure()[metric]:.3g}")


def synthetic_cube(seed: int) -> cube_toss.FitCube:
    """Tosses of a known cube, whose true starts differ from the recorded ones enough to fit as badly as real ones."""
    cube, generator = cube_toss.FitCube(cube_toss.Options()), torch.Generator().manual_seed(100 + seed)
    noise = 2 * torch.randn(cube.tosses.shape[1], 6, generator=generator) * torch.tensor(cube_toss.NOISE)
    with torch.no_grad():
        cube.tosses[1:, :, :7] = cube.toss(slice(None), torch.tensor([_CUBE]), noise).qpos[1:]
    return cube


def cover_cube(sets: int) -> None:
    holds: list[bool] = []
    for seed in range(sets):
        cube = synthetic_cube(seed)
        keywords = {"iterations": cube_toss.Options.iterations, "decay": cube.decay, "is_noisy": True}
        Optimisation(cube, cube.loss, cube.optimiser(), **keywords).run(progress=False)  # type: ignore[arg-type]
        with torch.no_grad():
            truth, found = cube.reported({"unknowns": torch.tensor(_CUBE)}), cube.fitted_parameters()
        holds += [abs(value - float(truth[name])) < 2 * error for name, (value, error) in found.items()]
    print(f"cube-toss: two standard errors hold the truth for {sum(holds)} of {len(holds)} values")


def main(cube_sets: int = 8) -> None:
    """`cube_sets` is how many synthetic sets of tosses to fit, at about 20 seconds each."""
    torch.set_num_threads(1)
    options, quick = fitting.Options(), functools.partial(by_adam, betas=(0.5, 0.9))
    compare(pendulum.FitPendulum(options), "unseen_degrees", by_lbfgs)
    compare(identify.Identify(identify.Options()), "relative_error", lambda example: quick(example, 60, 0.1))
    compare(beam.FitBeam(options), "relative_error", lambda example: quick(example, 40, 0.05))
    compare(custom_simulator.FitChain(options), "relative_error", lambda chain: by_adam(chain, 200, 0.05, (0.9, 0.999)))
    cover_cube(cube_sets)


if __name__ == "__main__":
    tyro.cli(main)

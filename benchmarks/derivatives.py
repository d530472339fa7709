"""`python -m benchmarks.derivatives`: a tangent over the forward run, and a second derivative over the gradient."""

import functools
from collections.abc import Callable

import torch
import tyro
from torch.autograd import forward_ad

from benchmarks import fluids, measure, robots
from benchmarks.measure import GradientJob, Result
from benchmarks.workloads import OURS

_PAIRS = 7
JOBS: dict[str, Callable[[], object]] = {
    **{
        name: functools.partial(OURS[name], "cpu")
        for name in ("wave", "smoke", "walker", "walker-64", "soft", "cloth-64")
    },
    **{name: functools.partial(robots.gradient_job, path) for name, path in robots.ROBOTS.items()},
    "fluid": functools.partial(fluids.gradient_job, (128, 128)),
}


def _tangent(job: GradientJob) -> Result:
    with torch.no_grad(), forward_ad.dual_level():
        for leaf in job.leaves:
            leaf += forward_ad.make_dual(torch.zeros_like(leaf), torch.ones_like(leaf))
        return [forward_ad.unpack_dual(job.loss()).tangent.numpy()]


def _product(job: GradientJob) -> Result:
    gradients = torch.autograd.grad(job.loss(), job.leaves, create_graph=True)
    return [own.numpy() for own in torch.autograd.grad(gradients, job.leaves, [*map(torch.ones_like, gradients)])]


def main(workloads: tyro.conf.Positional[tuple[str, ...]] = tuple(JOBS)) -> None:
    """On one thread."""
    torch.set_num_threads(1)
    for name in workloads:
        job = JOBS[name]()
        assert isinstance(job, GradientJob)
        pairs = (job.forward, functools.partial(_tangent, job)), (job, functools.partial(_product, job))
        for run in (run for pair in pairs for run in pair):
            run()
        (forward, _, tangent), (gradient, _, product) = (measure.race(*pair, _PAIRS) for pair in pairs)
        print(
            f"{name}: a tangent takes {tangent:.2f} forward runs of {1e3 * forward:.1f} ms, and a Hessian-vector "
            f"product {product:.2f} gradients of {1e3 * gradient:.1f} ms."
        )


if __name__ == "__main__":
    tyro.cli(main)

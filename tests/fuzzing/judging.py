"""Runs a program through difflab's public interface, and compares that with its plain reading."""

import contextlib
import functools
import types

import numpy as np
import taichi as ti
import torch
from torch.autograd import forward_ad

import difflab as dl
from tests.fuzzing.loop_statements import ROW
from tests.fuzzing.programs import ROWS
from tests.fuzzing.reading import ChaosError, read, scratch_shapes
from tests.helpers import defined, sharing_by_threads

FAILURES = "wrong", "crashed"

_DECORATORS = "op", "stage", "bookkeeping"
_FAIR_REFUSAL = "stage pin does not stop its gradient"  # bookkeeping has assigned over what a stage wrote


def judge(program):
    """Returns a verdict, and the errors or the message.

    Besides the `FAILURES`, it may be "right", "refused" for the one fair reason, or too "chaotic" to be run.
    """
    random, batch, size = np.random.default_rng(program.seed), program.settings.get("batch", 1), program.size
    inputs = random.uniform(0.1, 1.0, (2, batch, size))
    count = batch if program.settings.get("has_own_indices") else 1
    gathers = np.stack(
        [random.integers(size, size=size) if program.seed % 2 else random.permutation(size) for _ in range(count)]
    )
    direction = random.normal(size=inputs.shape)
    try:
        values, slopes, curvatures = read(program, inputs, direction, np.broadcast_to(gathers, (batch, size)))
    except ChaosError:
        return "chaotic", ""
    weights = random.normal(size=len(values))
    try:
        results, gradient, tangent, product = _run(program, inputs, gathers, weights, direction)
    except Exception as error:
        return "refused" if _FAIR_REFUSAL in str(error) else "crashed", f"{type(error).__name__}: {error}"
    value_error = np.abs(results - values).max() / (1 + np.abs(values).max())
    gradient_error = abs((gradient * direction).sum() - weights @ slopes) / (1 + np.linalg.norm(slopes))
    tangent_error = np.abs(tangent - slopes).max() / (1 + np.linalg.norm(slopes))
    tangent_error *= "no_grad" not in program.source  # which, as in torch, stops no tangent
    second = curvatures * np.cos(values + weights) - slopes**2 * np.sin(values + weights)
    second_error = (
        0 if product is None else abs((product * direction).sum() - second.sum()) / (1 + np.abs(second).sum())
    )
    is_right = value_error < 1e-9 and gradient_error < 1e-9 and tangent_error < 1e-9 and second_error < 1e-9
    errors = f"values {value_error:.0e}, gradient {gradient_error:.0e}, tangent {tangent_error:.0e}"
    errors += f", second derivative {second_error:.0e}"
    return "right" if is_right else "wrong", errors


def _run(program, inputs, gathers, weights, direction):
    """The results, the gradient of their weighted sum, their tangent, and a Hessian-vector product if it has one."""
    checks = {name: functools.partial(getattr(dl, name), check_indices=program.check_indices) for name in _DECORATORS}
    names = defined(program.source, dl=types.SimpleNamespace(**checks), A=ti.types.ndarray(), no_grad=torch.no_grad)

    def results_of(given):
        results = _RUNNERS[program.kind](names, program.settings, *given, torch.tensor(gathers).int())
        return torch.cat([result.flatten() for result in results])

    leaves = torch.tensor(inputs, requires_grad=True)
    with sharing_by_threads() if program.has_threads else contextlib.nullcontext():
        results = results_of(leaves)
        (gradient,) = torch.autograd.grad(results @ torch.tensor(weights) + 0 * leaves.sum(), leaves)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(torch.tensor(inputs), torch.tensor(direction))
            tangent = forward_ad.unpack_dual(results_of(dual) + 0 * dual.sum()).tangent
        product = None if program.kind == "tape" else _hessian_product(results_of, inputs, weights, direction, program)
    return results.detach().numpy(), gradient.numpy(), tangent.numpy(), product


def _hessian_product(results_of, inputs, weights, direction, program):
    """Of the sum of sin(result + weight). By the seed, it is a gradient's gradient or its tangent."""

    def loss(given):
        return (results_of(given) + torch.tensor(weights)).sin().sum() + 0 * given.square().sum()

    point, direction = torch.tensor(inputs), torch.tensor(direction)
    if program.seed // 3 % 2:
        return torch.autograd.functional.vhp(loss, point, direction)[1].numpy()
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(loss(forward_ad.make_dual(point.requires_grad_(), direction)), point)
        return forward_ad.unpack_dual(gradient).tangent.detach().numpy()


def _op(names, settings, x, u, gathers):
    x, outputs = x[0], {"y": "x", "z": "x", "r": lambda x, *_: (len(x), ROW)}
    return names["dl"].op(outputs=outputs)(names["kernel"])(x, x if settings["is_aliased"] else u[0], gathers[0])


def _tape(names, settings, x, u, gathers):
    size = x.shape[1]
    h, f, e, r = torch.cat([x, x.new_zeros(ROWS - 1, size)]), x.new_zeros(size), x[0] * u[0], x.new_zeros(size, ROW)
    with dl.Tape():
        names["run"](h, f, e, u[0], gathers[0], r, torch.zeros_like(gathers[0]))
    return h, f, e, r


def _stages(names, settings, x, u, gathers):
    sim = dl.Simulator(
        state={"x": x[0].detach()},
        scratch=scratch_shapes(x.shape[1]) | {"tally": gathers[0]},
        parameters={"u": u[0].detach(), "g": gathers[0]},
        stages=[names[name].over(*extent, in_order=in_order) for name, extent, in_order in settings["sweeps"]],
        substeps=settings["substeps"],
    )
    start, parameters = sim.initial_state(x=x), {"u": u} | ({"g": gathers} if len(gathers) > 1 else {})
    return [dl.rollout(sim, start, settings["steps"], parameters=parameters, executor=settings["executor"]).x[-1]]


_RUNNERS = {"op": _op, "tape": _tape, "stages": _stages}

"""Runs a program through difflab's public interface, and compares that with its plain reading."""

import numpy as np
import taichi as ti
import torch

import difflab as dl
from tests.fuzzing.programs import ROWS, N
from tests.fuzzing.reading import read
from tests.helpers import defined


def judge(program):
    """Returns "right", "wrong" or "refused", and the errors or the message."""
    random = np.random.default_rng(program.seed)
    x, u = random.uniform(0.1, 1.0, (2, program.settings.get("batch", 1), N))
    gather = random.integers(N, size=N) if program.seed % 2 else random.permutation(N)
    values, jacobian = read(program, x, u, gather)
    weights = random.normal(size=len(values))
    inputs = torch.tensor(np.stack([x, u]), requires_grad=True)
    try:
        results = _RUNNERS[program.kind](_loaded(program), program.settings, *inputs, torch.tensor(gather).int())
        loss = results.flatten() @ torch.tensor(weights) + 0 * inputs.sum()
        (gradient,) = torch.autograd.grad(loss, inputs)
    except (ValueError, RuntimeError) as refusal:
        return "refused", str(refusal)
    pairs = (results.detach(), values), (gradient, weights @ jacobian)
    errors = [float(np.abs(ours.numpy().ravel() - right).max() / (1 + np.abs(right).max())) for ours, right in pairs]
    return "right" if all(error < 1e-9 for error in errors) else "wrong", "values {:.0e}, gradient {:.0e}".format(
        *errors
    )


def _loaded(program):
    return defined(program.source, dl=dl, A=ti.types.ndarray(), no_grad=torch.no_grad)


def _op(names, settings, x, u, gather):
    x = x[0]
    return torch.stack(
        dl.op(outputs={"y": "x", "z": "x"})(names["kernel"])(x, x if settings["is_aliased"] else u[0], gather)
    )


def _tape(names, settings, x, u, gather):
    h, f, e = torch.cat([x, x.new_zeros(ROWS - 1, N)]), x.new_zeros(N), x[0] * u[0]
    with dl.Tape():
        names["run"](h, f, e, u[0], gather)
    return torch.cat([h, f[None], e[None]])


def _stages(names, settings, x, u, gather):
    sim = dl.Simulator(
        state={"x": x[0].detach()},
        scratch={"f": N, "e": N, "w": (N, 2), "c": (N, 4)},
        parameters={"u": u[0].detach(), "g": gather},
        stages=[names[name].over(*extent, in_order=in_order) for name, extent, in_order in settings["sweeps"]],
        substeps=settings["substeps"],
    )
    start = sim.initial_state(x=x)
    return dl.rollout(sim, start, settings["steps"], parameters={"u": u}, executor=settings["executor"]).x[-1]


_RUNNERS = {"op": _op, "tape": _tape, "stages": _stages}

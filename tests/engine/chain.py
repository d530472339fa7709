"""A chain of driven springs, and variants of it that use every kind of stage."""

import torch

import difflab as dl

N = 6


@dl.stage
def pull(now, next, p, i):
    stretch = now.x[i + 1] - now.x[i] - p.rest_length
    force = p.stiffness * (stretch + stretch**3) + p.action[i]
    now.force[i] += force
    now.force[i + 1] -= force


@dl.stage
def advance(now, next, p, i):
    v = now.v[i] + p.dt * now.force[i]
    next.v[i] = v
    next.x[i] = now.x[i] + p.dt * v


@dl.array_stage
def pull_all(now, next, p):
    stretch = now.x.diff() - p.rest_length[:, None]
    force = p.stiffness[:, None] * (stretch + stretch**3) + p.action
    now.force = torch.nn.functional.pad(force, (1, 1)).diff()


def advance_adjoint(now, next, p, i, grad):
    by_v = grad.next.v[i] + p.dt * grad.next.x[i]
    grad.now.x[i] += grad.next.x[i]
    grad.now.v[i] += by_v
    grad.now.force[i] += p.dt * by_v


@dl.stage(adjoint=advance_adjoint)
def advance_by_hand(now, next, p, i):
    v = now.v[i] + p.dt * now.force[i]
    next.v[i] = v
    next.x[i] = now.x[i] + p.dt * v


def advance_all_adjoint(now, next, p, grad):
    by_v = grad.next.v + p.dt * grad.next.x
    grad.now.x += grad.next.x
    grad.now.v += by_v
    grad.now.force += p.dt * by_v


@dl.array_stage(adjoint=advance_all_adjoint)
def advance_all(now, next, p):
    next.v = now.v + p.dt * now.force
    next.x = now.x + p.dt * next.v


@dl.bookkeeping
def list_taut(now, next, p):
    for i in range(N - 1):
        if now.x[i + 1] - now.x[i] > p.rest_length:
            now.taut[now.count] = i
            now.count += 1


@dl.stage
def pull_taut(now, next, p, k):
    i = now.taut[k]
    force = p.stiffness * (now.x[i + 1] - now.x[i] - p.rest_length) + p.action[i] * (
        now.x[i + 1] - now.x[i] - p.rest_length
    )
    now.force[i] += force
    now.force[i + 1] -= force


def chain(stages=None, stiffness=100.0, **keywords):
    return dl.Simulator(
        state={"x": [0.11 * i for i in range(N)], "v": [0.0] * N},
        scratch={"force": (N,), "taut": torch.zeros(N, dtype=torch.int32), "count": torch.tensor(0)},
        parameters={"stiffness": stiffness, "rest_length": 0.1},
        stages=stages or [pull.over(N - 1), advance.over(N)],
        **{"action_size": N - 1, "dt": 0.004, "dtype": torch.float64, **keywords},
    )

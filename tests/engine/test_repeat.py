"""`dl.Repeat`, and a `dl.Solve` that iterates both ways, on a rod whose matrix is not symmetric."""

import pytest
import taichi as ti
import torch

import difflab as dl
from tests.contract import SimulatorContract
from tests.helpers import close

N = 37


@dl.stage
def balance(now, next, p, i):
    """Implicit Euler for u' = action - speed (u - the one before it)."""
    before = now.after[(i + N - 1) % N]
    now.imbalance[i] = now.after[i] - now.u[i] - p.action[0] + p.speed * (now.after[i] - before)


@dl.stage
def advance(now, next, p, i):
    next.u[i] = now.after[i]


@dl.bookkeeping
def begin(now, next, p, i):
    now.x[i] = 0
    now.b[i] = now.given[i] + p.pushed * p.action[0]


@dl.bookkeeping
def forget(now, next, p):
    now.change, now.size = 0, 0


@dl.bookkeeping
def sweep(now, next, p, i):
    now.better[i] = (now.b[i] + p.speed * now.x[(i + N + p.upwind) % N]) / (1 + p.speed)


@dl.bookkeeping
def keep(now, next, p, i):
    now.change += abs(now.better[i] - now.x[i])
    now.size += abs(now.better[i])
    now.x[i] = now.better[i]


@dl.bookkeeping
def judge(now, next, p):
    is_single = now.size + 1e-10 * now.size == now.size
    now.is_solved = int(now.change <= ti.max(p.accuracy, 1e-6 * is_single) * now.size)


def jacobi(given, x, upwind, most=2000):
    rounds = [forget, sweep.over(N).bind(x=x, upwind=upwind), keep.over(N).bind(x=x), judge]
    return [
        begin.over(N).bind(given=given, x=x, pushed=int(upwind < 0)),
        dl.Repeat(rounds, until="is_solved", most=most),
    ]


def rod(
    forward=2000, backward=2000, way="substitute", given="right_side", accuracy=1e-13, better=dl.transient, **placement
):
    transposed = {way: jacobi(given, "solution", 1, backward)}
    tolerance = None if way == "substitute" else 1e-6
    solve = dl.Solve(
        "after",
        "imbalance",
        find=jacobi("u", "after", -1, forward),
        stages=balance.over(N),
        tolerance=tolerance,
        **transposed,
    )
    work = {"b": dl.transient(N), "better": better(N), "change": dl.transient(()), "size": dl.transient(())}
    return dl.Simulator(
        state={"u": torch.zeros(N)},
        scratch={"after": N, "imbalance": N, **work},
        parameters={"speed": 2.0},
        options={"accuracy": accuracy},
        stages=[solve, advance.over(N)],
        action_size=1,
        **placement,
    )


class TestRod(SimulatorContract):
    steps, compiles_slowly = 20, True

    def make(self, **placement):
        return rod(**placement)

    def renderer(self, sim):
        return lambda state: state.u

    def start(self, sim, batch):
        return {"u": torch.randn(batch, N, dtype=torch.float64)}

    def reference(self, sim, state, action, p):
        eye = torch.eye(N).to(action)
        return {"u": torch.linalg.solve(eye + p.speed * (eye - eye.roll(1, 0)), state.u + action)}


def gradient(sim, speeds, **keywords):
    u = torch.arange(N).to(speeds).cos().expand(len(speeds), N).clone().requires_grad_()
    last = dl.rollout(sim, sim.initial_state(u=u), 3, parameters={"speed": speeds}, **keywords).u[-1]
    return last.detach(), torch.autograd.grad(last.sin().sum(), u)[0]


@pytest.mark.parametrize(("batch", "executor"), [(2, "fused"), (19, "fused"), (3, "stepped")])
def test_each_environment_stops_by_itself(batch, executor, device):
    """At this accuracy one more round would show. 19 are lanes."""
    sim = rod(accuracy=1e-2, dtype=torch.float64, device=device)
    speeds = torch.logspace(-1, 1, batch, dtype=torch.float64, device=device)
    alone = [gradient(sim, speed[None]) for speed in speeds]
    for found, expected in zip(gradient(sim, speeds, executor=executor), zip(*alone, strict=True), strict=True):
        close(found, torch.cat(expected), 1e-12)


@pytest.mark.parametrize("executor", ["fused", "stepped"])
@pytest.mark.parametrize(("limit", "words"), [("forward", "At step 1"), ("backward", "In the backward pass of step 3")])
def test_too_few_rounds_raise(limit, words, executor, device):
    sim = rod(**{limit: 30}, dtype=torch.float64, device=device)
    with pytest.raises(dl.SimulationError, match=f"{words}, in environment 1, 'is_solved' was not set in time"):
        gradient(sim, torch.tensor([0.01, 5], dtype=torch.float64, device=device), executor=executor)


@pytest.mark.parametrize("keywords", [{"way": "inverse"}, {"given": "grad.after"}])
def test_other_ways_back_agree(keywords):
    speeds = torch.tensor([0.5, 2], dtype=torch.float64)
    close(*(gradient(rod(**own, dtype=torch.float64), speeds)[1] for own in (keywords, {})), 1e-9)


@dl.stage
def cubic(now, next, p, i):
    now.imbalance[i] = now.after[i] ** 3 + 2 * now.after[i] - now.u[i]


@dl.bookkeeping
def newton(now, next, p, i):
    for _ in range(30):
        now.after[i] -= (now.after[i] ** 3 + 2 * now.after[i] - now.u[i]) / (3 * now.after[i] ** 2 + 2)


@dl.bookkeeping
def divide(now, next, p, i):
    now.solution[i] = now.right_side[i] / (3 * now.after[i] ** 2 + 2)


@pytest.mark.parametrize("executor", ["fused", "stepped"])
def test_a_substitute_sees_the_unknown_beside_its_gradient(executor, device):
    solve = dl.Solve(
        "after", "imbalance", find=newton.over(N), stages=cubic.over(N), tolerance=1e-9, substitute=divide.over(N)
    )
    sim = dl.Simulator(
        state={"u": 3 * torch.randn(N)}, scratch={"after": N, "imbalance": N}, stages=[solve, advance.over(N)]
    )
    dl.gradcheck(sim.to(device), steps=2, executor=executor)


@dl.bookkeeping
def count_cells(now, next, p):
    now.cells = N


@dl.stage
def advance_as_far_as_there_is_room(now, next, p, i):
    next.u[i] = now.after[ti.min(i, now.after.shape[0] - 1)]


def test_the_unknown_may_grow_if_stages_substitute():
    room = dl.capacity("cells")

    def rod_with(**way_back):
        solve = dl.Solve("after", "imbalance", find=newton.over(room), stages=cubic.over(room), **way_back)
        stages = [count_cells, solve, advance_as_far_as_there_is_room.over(N)]
        return dl.Simulator(state={"u": 3 * torch.randn(N)}, scratch={"after": room, "imbalance": room}, stages=stages)

    sim = rod_with(tolerance=None, substitute=divide.over(room))
    start = sim.initial_state()
    after = sim(start).u
    close(after**3 + 2 * after, start.u, 1e-5)
    dl.gradcheck(sim, steps=2)
    with pytest.raises(ValueError, match="fixed shapes"):
        rod_with(tolerance=1e-4)


def test_a_substitute_may_not_read_what_has_no_history():
    find = [newton.over(N), begin.over(N).bind(given="after", x="other", pushed=0)]
    solve = dl.Solve(
        "after", "imbalance", find=find, stages=cubic.over(N), tolerance=1e-4, substitute=divide.over(N).bind(after="b")
    )
    scratch = {"after": N, "imbalance": N, "other": N, "b": dl.transient(N)}
    sim = dl.Simulator(state={"u": torch.ones(N)}, scratch=scratch, stages=[solve, advance.over(N)], action_size=1)
    with pytest.raises(ValueError, match=r"uses now\.b in the backward pass"):
        sim(sim.initial_state(u=torch.ones(N, requires_grad=True)))


def test_what_is_refused():
    with pytest.raises(ValueError, match="only the substitute"):
        dl.Simulator(state={"u": torch.ones(N)}, stages=[advance.over(N).bind(after="grad.u")])
    with pytest.raises(TypeError, match="advance cannot be repeated"):
        dl.Repeat([advance.over(N)], until="done")
    with pytest.raises(TypeError, match="A Repeat cannot be repeated"):
        dl.Repeat([dl.Repeat([judge], until="is_solved")], until="done")
    with pytest.raises(ValueError, match="needs a substitute"):
        dl.Solve("after", "imbalance", find=judge, stages=balance.over(N), tolerance=None)
    with pytest.raises(ValueError, match="gradient of 'heat'"):
        rod(given="grad.heat")
    with pytest.raises(ValueError, match=r"sweep writes now\.better in the backward pass"):
        gradient(rod(better=int, dtype=torch.float64), torch.ones(1, dtype=torch.float64))


@dl.stage
def weigh(now, next, p, i):
    now.imbalance[i] = (2 + i) * now.after[i] - now.u[i]


@dl.bookkeeping
def unweigh(now, next, p, i):
    now.x[i] = now.given[i] / (2 + i)


@pytest.mark.parametrize("given", ["right_side", "grad.after"])
def test_a_symmetric_solve_carries_each_of_several_tangents(given, device):
    find, substitute = unweigh.over(N).bind(given="u", x="after"), unweigh.over(N).bind(given=given, x="solution")
    options = {"tolerance": None, "substitute": [substitute], "symmetric": True}
    solve = dl.Solve("after", "imbalance", find=find, stages=weigh.over(N), **options)
    scratch, stages = {"after": N, "imbalance": N}, [solve, advance.over(N)]
    sim = dl.Simulator(state={"u": torch.ones(N)}, scratch=scratch, stages=stages, device=device)
    start, tangents = sim.initial_state(32), torch.randn(3, 32, N).to(device)  # so many that the three share a run

    def push(tangent):
        return torch.func.jvp(lambda u: sim(start.replace(u=u)).u, (start.u.clone(),), (tangent,))[1]

    close(torch.vmap(push)(tangents), tangents / (2 + torch.arange(N, device=device)))

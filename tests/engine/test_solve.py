"""`dl.Solve` against autograd through a dense Newton iteration, on a system that is nonlinear and not symmetric."""

import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import difflab as dl
from difflab.language import func
from difflab.runtime.gmres import solve
from tests.contract import SimulatorContract
from tests.helpers import close

N = 7


@dl.stage
def flow(now, next, p, i):
    """Implicit Euler for u' = action - u^3 - upwind advection."""
    now.flux[i] = p.speed * now.after[i]


@dl.stage
def balance(now, next, p, i):
    change = p.action[0] - now.after[i] ** 3 - now.flux[i] + now.flux[(i + N - 1) % N]
    now.imbalance[i] = now.after[i] - now.u[i] - p.dt * change


@dl.stage
def advance(now, next, p, i):
    next.u[i] = now.after[i]
    next.carried[i] = now.carried[i] + p.dt * now.flux[i]  # which the residual's stages wrote


@dl.bookkeeping
def relax(now, next, p):
    """Gauss-Seidel, with one Newton step a cell."""
    for i in range(N):
        now.after[i] = now.u[i]
    for _ in range(p.sweeps):
        for i in range(N):
            u = now.after[i]
            change = p.action[0] - u**3 - p.speed * (u - now.after[(i + N - 1) % N])
            now.after[i] = u - (u - now.u[i] - p.dt * change) / (1 + p.dt * (3 * u * u + p.speed))


def newton(u, action, speed, dt):
    after, shift = u, torch.eye(N).to(u).roll(1, 0)
    speed, matrix = speed[..., None], torch.eye(N).to(u) - shift
    for _ in range(12):
        residual = after - u - dt * (action - after**3 - speed * (after - after.roll(1, -1)))
        slope = torch.diag_embed(1 + 3 * dt * after**2) + dt * speed[..., None] * matrix
        after = after - torch.linalg.solve(slope, residual[..., None])[..., 0]
    return after


@dl.array_stage
def newton_in_torch(now, next, p):
    now.after = newton(now.u, p.action, p.speed, p.dt) + torch.zeros_like(now.after)  # which it may read


@dl.bookkeeping
def divide(now, next, p, i):
    now.solution[i] = now.right_side[i] / (1 + p.dt * (3 * now.after[i] ** 2 + p.speed))


@dl.array_stage
def mislead(now, next, p):
    now.solution = -3 * now.right_side.flip(1)


@dl.array_stage
def balance_in_torch(now, next, p):
    now.flux = p.speed[:, None] * now.after
    now.imbalance = now.after - now.u - p.dt * (p.action - now.after**3 - now.flux + now.flux.roll(1, 1))


@dl.stage
def rescale(now, next, p, i):
    """It overwrites what it read, and so gets a journal."""
    now.imbalance[i] = now.imbalance[i] * (1 + p.speed)


@dl.stage
def accumulate(now, next, p, i):
    """It runs in order."""
    now.imbalance[i + 1] = now.imbalance[i + 1] + now.imbalance[i] / 2


def ring(sweeps=40, tolerance=1e-5, substeps=1, dtype=torch.float64, device=None, **parts):
    parts = {"find": [relax.over().bind(sweeps=sweeps)], "stages": [flow.over(N), balance.over(N)], **parts}
    return dl.Simulator(
        state={"u": torch.arange(N).cos().tolist(), "carried": [0.0] * N},
        scratch=dict.fromkeys(("after", "flux", "imbalance"), N),
        parameters={"speed": 2.0},
        stages=[dl.Solve("after", "imbalance", tolerance=tolerance, **parts), advance.over(N)],
        action_size=1,
        dt=0.3,
        substeps=substeps,
        dtype=dtype,
        device=device,
    )


class TestSolve(SimulatorContract):
    steps, compiles_slowly = 60, True

    def make(self, **placement):
        return ring(**placement)

    def start(self, sim, batch):
        return {name: torch.randn(batch, N, dtype=torch.float64) for name in ("u", "carried")}

    def reference(self, sim, state, action, p):
        after = newton(state.u, action, p.speed, sim.dt)
        return {"u": after, "carried": state.carried + sim.dt * p.speed * after}

    def renderer(self, sim):
        return lambda state: state.u[:, None, None]


def gradients(sim, **keywords):
    actions = torch.arange(20.0).view(10, 2, 1).sin().double().requires_grad_()
    speed = torch.tensor([1.0, 3.0], dtype=torch.float64, requires_grad=True)
    path = dl.rollout(sim, sim.initial_state(2), 10, actions=actions, parameters={"speed": speed}, **keywords)
    loss = (path.u * path.carried).sum()
    first, second = (torch.autograd.grad(loss, [actions, speed], retain_graph=True) for _ in range(2))
    close(first[0], second[0])
    return torch.cat([gradient.flatten() for gradient in first])


@pytest.mark.parametrize(
    "parts",
    [
        {"find": [newton_in_torch]},
        {"find": [newton_in_torch], "stages": [balance_in_torch]},
        {"inverse": [divide.over(N)]},
        {"inverse": [mislead]},
        {"stages": [flow.over(N), balance.over(N), rescale.over(N)]},
        {"stages": [flow.over(N), balance.over(N), accumulate.over(N - 1)]},
    ],
)
def test_the_gradient_is_the_same_however_it_is_found(parts):
    close(gradients(ring(substeps=2, **parts)), gradients(ring(substeps=2)))


def test_the_forward_pass_is_one_kernel_whose_memory_ignores_the_iterations(caplog):
    def kept(sweeps):
        sim, sizes = ring(sweeps, inverse=[divide.over(N)]), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
            dl.rollout(sim, sim.initial_state(u=torch.ones(N, requires_grad=True)), 20)
        return sum(sizes)

    with caplog.at_level("DEBUG", "difflab"):
        assert kept(41) == kept(4100) > 0
    assert "Forward: relax, flow, balance, _check_residual, advance." in caplog.text


def test_a_solve_that_falls_short_says_where():
    sim = ring(sweeps=2)
    start = sim.initial_state(u=torch.stack([torch.zeros(N), torch.arange(N).cos()])).replace(clock=4)
    with pytest.raises(dl.SimulationError, match="step 5, in environment 1, the solve for 'after' did not converge"):
        dl.rollout(sim, start, 3)
    with pytest.raises(dl.SimulationError, match=r"Its magnitude is \d.* indexed 'now.\w+' out of range"):
        dl.rollout(ring(sweeps=2, stages=[flow.over(N + 1), balance.over(N)]), start, 3)


@dl.bookkeeping
def guess_one(now, next, p):
    now.root = 1


@dl.stage
def square(now, next, p):
    now.miss = (now.root - now.u[0]) ** 2 + p.odd * now.u[1] ** 0.5


@dl.stage
def keep_root(now, next, p):
    next.u[0], next.u[1] = now.root, now.u[1]


def lone(stages=(square,), find=(guess_one,)):
    solve = dl.Solve("root", "miss", find=find, stages=stages, tolerance=1e-6)
    scratch = {"root": (), "miss": (), "work": ()}
    return dl.Simulator(state={"u": [1.0, 1.0]}, scratch=scratch, parameters={"odd": 0.0}, stages=[solve, keep_root])


def test_a_singular_derivative_is_refused_and_so_is_a_residual_of_nan():
    sim = lone()
    path = dl.rollout(sim, sim.initial_state(u=torch.ones(2, requires_grad=True)), 1)
    with pytest.raises(dl.SimulationError, match=r"gradient of 'root' did not converge.* singular"):
        path.u[-1].sum().backward()
    with pytest.raises(dl.SimulationError, match="did not converge"):
        dl.rollout(sim, sim.initial_state(u=[1.0, -1.0]), 1)


def test_a_residual_may_not_lean_on_what_has_no_gradient():
    @dl.bookkeeping
    def assemble(now, next, p):
        now.work = 2 * now.u[0]
        now.root = now.work

    @dl.stage
    def compare(now, next, p):
        now.miss = now.root - now.work

    sim = lone([compare], [assemble])
    with pytest.raises(ValueError, match=r"now\.work needs a gradient, and has none"):
        dl.rollout(sim, sim.initial_state(u=torch.ones(2, requires_grad=True)), 1)


@dl.bookkeeping
def copy_state(now, next, p):
    now.root, next.u[1] = 1, now.u[1]


@dl.stage
def compare_with_state(now, next, p):
    now.miss = now.root - now.u[0]


@dl.stage
def keep_only_root(now, next, p):
    next.u[0] = now.root


@pytest.mark.parametrize(
    ("find", "after", "miss", "message"),
    [
        (copy_state, [], (), r"next\.u needs a gradient"),
        (guess_one, [guess_one], (), r"guess_one changes now\.root"),
        (guess_one, [], dl.transient(()), "needs the history of miss"),
    ],
)
def test_what_would_lose_the_gradient_is_refused(find, after, miss, message):
    solve = dl.Solve("root", "miss", find=find, stages=compare_with_state, tolerance=1e-6)
    sim = dl.Simulator(
        state={"u": [1.0, 1.0]}, scratch={"root": (), "miss": miss}, stages=[solve, *after, keep_only_root]
    )
    with pytest.raises(ValueError, match=message):
        dl.gradcheck(sim, steps=2)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"find": [advance.over(N)]}, "Make advance a @dl.bookkeeping"),
        ({"find": []}, "a stage in find"),
        ({"stages": [dl.Step()]}, "holds only stages"),
        ({"tolerance": 0}, "must be positive"),
    ],
)
def test_bad_arguments(parts, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ring(**parts)


def test_two_large_solves_in_a_row_need_no_inverse():
    """Each undoes 1 + diffusion, in 300 unknowns."""

    @dl.array_stage
    def divide_modes(now, next, p):
        wave = torch.fft.rfftfreq(300, dtype=torch.float64) * torch.pi
        now.new = torch.fft.irfft(torch.fft.rfft(now.old) / (1 + 4 * p.rate[:, None] * wave.sin() ** 2))

    @dl.stage
    def diffuse(now, next, p, i):
        around = now.new[(i + 1) % 300] + now.new[(i + 299) % 300]
        now.miss[i] = now.new[i] - p.rate * (around - 2 * now.new[i]) - now.old[i]

    @dl.stage
    def keep(now, next, p, i):
        next.u[i] = now.second[i] + now.first[i] ** 2 / 10

    def solve(old, new):
        find, check = (
            sweep.bind(old=old, new=new, miss=f"{new}_miss") for sweep in (divide_modes.over(), diffuse.over(300))
        )
        return dl.Solve(new, f"{new}_miss", find=[find], stages=[check], tolerance=1e-9)

    sim = dl.Simulator(
        state={"u": torch.randn(300)},
        scratch=dict.fromkeys(("first", "second", "first_miss", "second_miss"), 300),
        parameters={"rate": 50.0},
        stages=[solve("u", "first"), solve("first", "second"), keep.over(300)],
    )
    dl.gradcheck(sim, sim.initial_state(u=torch.randn(2, 300)), 3, tolerance=1e-6)


def test_it_is_pickled_with_its_simulator():
    close(gradients(pickle.loads(pickle.dumps(ring()))), gradients(ring()))


@given(st.integers(1, 60), st.sampled_from(["general", "saddle", "stiff"]), st.booleans(), st.integers(0, 10**6))
def test_gmres_equals_a_direct_solve(n, kind, is_single, seed):
    torch.manual_seed(seed)
    left, right = torch.linalg.qr(torch.randn(2, 4, n, n, dtype=torch.float64))[0]
    values = torch.logspace(0, 1 if is_single else 7, n) if kind == "stiff" else 1 + torch.rand(n)
    values = values * (-1) ** torch.arange(n) if kind == "saddle" else values
    matrix = left * values @ (right if kind == "general" else left).mT
    matrix[1] = torch.eye(n)  # which is done long before the others
    b = torch.randn(4, n, dtype=torch.float64) * torch.tensor([1e-20, 1, 0, 1e10])[:, None]
    dtype = torch.float32 if is_single else torch.float64
    found, errors = solve(lambda x: (matrix.to(dtype) @ x[..., None])[..., 0], b.to(dtype), None)
    assert errors is None
    for pair in zip(found.double(), torch.linalg.solve(matrix, b), strict=True):
        assert (pair[0] - pair[1]).norm() <= (1e-4 if is_single else 1e-8) * pair[1].norm()


@func
def round_the_ring(now: dl.Frame, p: dl.Frame, vector: dl.Frame):
    """Solves diagonal[i] x[i] - c x[i + 1] = vector[i], which is the transpose, by sweeps that converge."""
    given, c = vector[:], p.dt * p.speed
    for _ in range(200):
        for i in range(N):
            vector[i] = (given[i] + c * vector[(i + 1) % N]) / (1 + c + 3 * p.dt * now.after[i] ** 2)


@dl.bookkeeping
def allow(now, next, p):
    now.allowed = p.share * abs(now.u[:]).max()


@dl.stage
def take(now, next, p, i):
    next.u[i], next.carried[i] = now.after[i], now.carried[i] + p.dt * p.speed * now.after[i]


def substituted(share=1e-9, ending=take):
    find, stages = [allow.bind(share=share), relax.bind(sweeps=40)], [flow.over(N), balance.over(N)]
    solved = dl.Solve("after", "imbalance", find=find, stages=stages, tolerance="allowed", substitute=round_the_ring)
    return dl.Simulator(
        state={"u": torch.arange(N).cos().tolist(), "carried": [0.0] * N},
        scratch=dict.fromkeys(("after", "flux", "imbalance"), N) | {"allowed": ()},
        parameters={"speed": 2.0},
        stages=[solved, ending.over(N)],
        action_size=1,
        dt=0.3,
        substeps=2,
        dtype=torch.float64,
    )


@pytest.mark.parametrize("executor", ["fused", "stepped"])
def test_a_substitution_gives_the_same_gradient(executor):
    close(gradients(substituted(), executor=executor), gradients(ring(substeps=2)))


def test_a_substitution_keeps_the_backward_pass_in_one_launch(caplog):
    with caplog.at_level("DEBUG", "difflab"):
        gradients(substituted(share=2e-9))
    assert "Backward: take, _substitute, balance, flow." in caplog.text


def test_a_tolerance_in_a_field_is_kept_to_and_a_substitution_is_refused_where_it_would_be_wrong():
    with pytest.raises(dl.SimulationError, match="'imbalance' must be within allowed of zero"):
        gradients(substituted(share=1e-30))
    with pytest.raises(ValueError, match=r"writes now\.flux, which is used outside it"):
        gradients(substituted(ending=advance))
    with pytest.raises(ValueError, match=r"must be a @ti\.func"):
        ring(substitute=newton)

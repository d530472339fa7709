"""Forward mode, by each of torch's ways to ask for it. Each contract also sets it beside reverse mode."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import taichi as ti
import torch
from torch import func
from torch.autograd import forward_ad
from torch.autograd.functional import jacobian

import difflab as dl
from difflab.controllers import MLP
from difflab.simulators import MassSpring
from difflab.vision import morphology
from tests.contract import assert_modes_agree
from tests.engine.test_statements import kernel_with, op_with
from tests.helpers import close

DOUBLE = {"dtype": torch.float64}


@dl.stage
def grow(now, next, p, i):
    next.x[i] = now.x[i] + p.dt * p.rate * now.x[i] * (1 - now.x[i]) + p.action[0]


def logistic(stages=(), **keywords):
    state, stages = {"x": torch.zeros(3)}, stages or [grow.over(3)]
    return dl.Simulator(
        state=state, parameters={"rate": 2.0}, stages=stages, dt=0.01, action_size=1, **DOUBLE, **keywords
    )


def by_torch(x, rate, steps=300):
    for _ in range(steps):
        x = x + 0.01 * rate * x * (1 - x)
    return x


def end_of(sim, steps=300, **keywords):
    return lambda x, rate: dl.rollout(sim, sim.initial_state(x=x), steps, parameters={"rate": rate}, **keywords).x[
        -1, 0
    ]


def point():
    return torch.rand(3, **DOUBLE), torch.tensor(1.5, **DOUBLE)


def by_duals(function, primals, tangents):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(*map(forward_ad.make_dual, primals, tangents))))


@pytest.mark.parametrize("keywords", [{}, {"checkpoint": 7, "every": 50}, {"executor": "stepped"}, {"clip": 1e-3}])
@pytest.mark.parametrize("push", [func.jvp, by_duals])
def test_a_rollouts_tangent_is_torchs(push, keywords):
    primals, tangents = point(), point()
    for pair in zip(
        push(end_of(logistic(), **keywords), primals, tangents), push(by_torch, primals, tangents), strict=True
    ):
        close(*pair, 1e-12)


@pytest.mark.parametrize(
    "take",
    [
        lambda f, x: func.jacfwd(f, (0, 1))(*x),
        lambda f, x: jacobian(f, x, vectorize=True),
        lambda f, x: jacobian(f, x, vectorize=True, strategy="forward-mode"),
        lambda f, x: func.vmap(func.jacfwd(f, (0, 1)), (0, None))(torch.stack([x[0], x[0] / 2]), x[1]),
        lambda f, x: func.jacfwd(func.vmap(f, (0, None)), (0, 1))(torch.stack([x[0], x[0] / 2]), x[1]),
    ],
    ids=["jacfwd", "vectorised", "vectorised forward", "vmap of jacfwd", "jacfwd of vmap"],
)
def test_a_jacobian_is_torchs(take):
    primals = point()
    for pair in zip(take(end_of(logistic()), primals), take(by_torch, primals), strict=True):
        close(*pair, 1e-12)


def test_tangents_share_one_run(capsys):
    @dl.bookkeeping
    def tell(now, next, p):
        print("ran")

    func.jacfwd(end_of(logistic([tell, grow.over(3)]), steps=2), (0, 1))(*point())
    assert capsys.readouterr().out == "ran\n" * 2


def test_tangents_meet_the_random_numbers_of_a_plain_run():
    @dl.stage
    def scale(now, next, p, i):
        next.x[i] = now.x[i] * ti.random()

    end, (x, rate) = end_of(logistic([scale.over(3)]), steps=4), point()
    torch.manual_seed(1)
    expected = end(x, rate) / x
    torch.manual_seed(1)
    close(func.jacfwd(end)(x, rate), expected.diag(), 1e-12)


@pytest.mark.parametrize("is_traced", [True, False])
def test_tangents_reach_and_pass_through_a_policy(is_traced):
    sim = MassSpring.from_scene("walker", **DOUBLE)
    policy, start = MLP(sim.observation_size, sim.action_size, hidden=4).double(), sim.initial_state(2)
    holder = torch.nn.Module()
    holder.policy, observe = policy, None if is_traced else lambda state: sim.observe(state)
    holder.forward = lambda v: dl.rollout(sim, start.replace(v=v), 20, policy=policy, observe=observe).x[-1]
    weights, v = dict(holder.named_parameters()), torch.randn_like(start.v)
    assert_modes_agree(lambda given: func.functional_call(holder, given, (v,)), weights)
    assert_modes_agree(lambda given: holder(given["v"]), {"v": v})


def test_a_run_that_stops_early_has_its_tangent():
    primals, tangents = (torch.full((3,), 0.1, **DOUBLE), point()[1]), point()
    found = by_duals(end_of(logistic(), until=lambda state: state.x[:, 0] > 0.2), primals, tangents)
    steps = next(n for n in range(300) if by_torch(*primals, n)[0] > 0.2)
    close(found[1], func.jvp(lambda *given: by_torch(*given, steps), primals, tangents)[1], 1e-12)


@pytest.mark.parametrize("push", [func.jvp, by_duals])
def test_a_result_and_its_tangent_have_gradients(push):
    (x, rate), tangents = point(), point()
    result, tangent = push(end_of(logistic()), (x.requires_grad_(), rate), tangents)
    for pair in zip((result, tangent), func.jvp(by_torch, (x, rate), tangents), strict=True):
        close(*pair, 1e-12)
        close(*(torch.autograd.grad(own.sum(), x, retain_graph=True)[0] for own in pair), 1e-12)


def test_an_infinite_tangent_is_named_and_a_large_one_is_no_blow_up():
    @dl.stage
    def root(now, next, p, i):
        next.x[i] = ti.sqrt(now.x[i])

    end, rate = end_of(logistic([root.over(3)], limit=10.0), steps=1), point()[1]
    close(func.jacfwd(end)(torch.full((3,), 1e-8, **DOUBLE), rate), 5000 * torch.eye(3, **DOUBLE))
    with pytest.raises(dl.SimulationError, match="The tangent of 'x' became inf at step 1, in environment 0"):
        func.jacfwd(end)(torch.zeros(3, **DOUBLE), rate)


def test_an_array_stage_that_torch_cannot_follow_is_refused():
    def adjoint(now, next, p, grad):
        grad.now.x += grad.next.x * (1 + 2 * now.x)

    @dl.array_stage(adjoint=adjoint)
    def square(now, next, p):
        next.x = now.x + torch.from_numpy(now.x.detach().numpy() ** 2)

    with pytest.raises(ValueError, match="differentiates stage square itself"):
        func.jacfwd(end_of(logistic([square]), steps=2))(*point())


def test_an_op_with_a_loop_and_an_overwrite(device):
    lines = "y[i] = x[i]", "while y[i] < 3:", "    y[i] = y[i] * 1.5 + ti.sin(x[i])"
    op, x = op_with(*lines), torch.rand(20, **DOUBLE).to(device) + 0.1
    close(func.jacfwd(op)(x), func.jacrev(op)(x), 1e-12)


@pytest.mark.parametrize("decompose", ["ti.polar_decompose(F)[0]", "(U @ (S * S) @ V.transpose())"])
def test_a_decomposition_has_its_tangent_at_rest(decompose):
    lines = ["F = ti.Matrix([[x[3 * m + n] for n in ti.static(range(3))] for m in ti.static(range(3))])"]
    op = op_with(*lines, "U, S, V = ti.svd(F)", f"y[i] = {decompose}[i // 3, i % 3]")
    rest, direction = torch.eye(3, **DOUBLE).flatten(), torch.randn(9, **DOUBLE)
    close(
        func.jvp(op, (rest,), (direction,))[1], (op(rest + 1e-5 * direction) - op(rest - 1e-5 * direction)) / 2e-5, 1e-6
    )


@pytest.mark.parametrize("wants_gradient", [False, True])
def test_a_tape_carries_tangents_through_slices_and_overwrites(wants_gradient):
    advance = ti.kernel(kernel_with("y[i] = ti.sin(x[i])", "y[i] = y[i] * y[i] + x[i]"))

    def on_tape(x):
        history = torch.zeros(5, 3, **DOUBLE)
        history[0] = x
        with dl.Tape():
            for t in range(4):
                advance(history[t], history[t + 1])
        return history[-1]

    def in_torch(x):
        for _ in range(4):
            x = x.sin() ** 2 + x
        return x

    x, direction = point()[0].requires_grad_(wants_gradient), point()[0]
    (result, tangent), expected = (by_duals(function, [x], [direction]) for function in (on_tape, in_torch))
    close(tangent, expected[1], 1e-12)
    close(func.jvp(on_tape, (x.detach(),), (direction,))[1], expected[1], 1e-12)
    close(func.jacfwd(on_tape)(x.detach()), func.jacfwd(in_torch)(x), 1e-12)
    if wants_gradient:
        with pytest.raises(RuntimeError, match="Detach 'x'"):
            func.jacfwd(on_tape)(x)
        close(*(torch.autograd.grad(own.sum(), x)[0] for own in (result, expected[0])), 1e-12)
        with pytest.raises(RuntimeError, match="A Tape has no second derivatives"):
            tangent.sum().backward()


def test_jacfwd_follows_a_tape_among_ops_and_torch_code(device):
    scale, cube = ti.kernel(kernel_with("y[i] = y[i] * x[0] + x[i]")), op_with("y[i] = x[i] ** 3")

    def on_tape(x):
        first, second = torch.ones_like(x), torch.zeros(3, **DOUBLE, device=device)
        with dl.Tape():
            scale(x, first)
            scale(cube(first.sin()), second)
            scale(torch.full_like(x.detach(), 2.0), second)
        return second

    x = point()[0].to(device)
    close(func.jacfwd(on_tape)(x), func.jacfwd(lambda x: 2 * (x[0] + x).sin() ** 3 + 2)(x), 1e-12)


@pytest.mark.parametrize("softness", [0.0, 0.1])
def test_morphology_shares_a_tangent_between_ties(softness):
    image = torch.randint(3, (1, 1, 5, 6)).double()

    def erode(image):
        return morphology.grey_erosion(image, size=(3, 3), softness=softness)

    close(func.jacfwd(erode)(image), func.jacrev(erode)(image), 1e-12)


@pytest.mark.parametrize("piece", [1, 2**12, 2**26])
@pytest.mark.parametrize("ratio", [0, 100], ids=["reverse", "forward"])
def test_linearise_gives_jacobians_to_parameters_in_any_pieces(monkeypatch, piece, ratio):
    monkeypatch.setattr("difflab.simulation.linearisation._PIECE_BYTES", piece)
    monkeypatch.setattr("difflab.simulation.linearisation._ROW_OVER_COLUMN", ratio)
    sim, x, rate = logistic(), torch.rand(50, 3, **DOUBLE), torch.rand(50, **DOUBLE)
    found = dl.linearise(sim, sim.initial_state(x=x), parameters={"rate": rate}, by_parameters=["rate"])
    close(found[0], (1 + 0.01 * rate[:, None] * (1 - 2 * x)).diag_embed(), 1e-12)
    close(found[1], torch.ones(50, 3, 1, **DOUBLE))
    close(found[2], (0.01 * x * (1 - x))[..., None], 1e-12)


def test_work_that_derive_leaves_out_for_a_zero_has_its_tangent():
    sim = MassSpring.from_scene("walker", dashpot=0.0, **DOUBLE)
    start = sim.initial_state(v=torch.randn_like(sim.initial_state().v))
    assert_modes_agree(lambda given: dl.rollout(sim, start, 5, parameters=given).x[-1], {"dashpot": sim.dashpot})


def test_a_tangent_that_would_be_lost_is_refused():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.tensor(1.0, **DOUBLE), torch.tensor(1.0, **DOUBLE))
        with pytest.raises(ValueError, match="mass has a tangent, which would be lost"):
            MassSpring.from_scene("walker", mass=dual)

        @dl.array_stage
        def scale(now, next, p):
            next.x = dual * now.x

        with pytest.raises(ValueError, match="uses an outside tensor"):
            end_of(logistic([scale]), steps=1)(*point())


def deriving(derive):
    sim = logistic()
    sim.__class__ = type("Deriving", (dl.Simulator,), {"derive": lambda self, values, shapes: derive(values)})
    return sim


@pytest.mark.parametrize("push", [func.jvp, by_duals])
def test_a_tangent_may_have_another_type(push):
    primals, tangents = point(), (torch.ones(3), torch.ones(()))
    expected = func.jvp(by_torch, primals, tuple(own.double() for own in tangents))[1]
    close(push(end_of(logistic()), primals, tangents)[1], expected, 1e-12)
    close(push(op_with("y[i] = x[i] ** 2"), primals[:1], tangents[:1])[1], 2 * primals[0])


@pytest.mark.parametrize(
    "derive",
    [
        lambda p: {"rate": p["rate"].sum()[None]},
        lambda p: {"rate": p["rate"].mean()[None]},
        lambda p: {"rate": 1 * p["rate"]},
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_derive_may_join_environments(derive, mode):
    primals = point()
    expected = func.jacrev(by_torch, (0, 1))(*primals)
    with mode():
        for pair in zip(func.jacfwd(end_of(deriving(derive)), (0, 1))(*primals), expected, strict=True):
            close(*pair, 1e-12)
    close(jacobian(end_of(deriving(derive)), primals, vectorize=True, strategy="forward-mode")[1], expected[1], 1e-12)


@pytest.mark.parametrize("place", ["derive", "stage"])
def test_an_outside_tensor_with_a_tangent_is_refused_under_jacfwd(place):
    primals = point()

    def end(gain):
        @dl.array_stage
        def scale(now, next, p):
            next.x = gain * now.x

        sim = logistic([scale]) if place == "stage" else deriving(lambda p: {"rate": gain * p["rate"]})
        return end_of(sim, steps=2)(*primals)

    with pytest.raises(ValueError, match="uses an outside tensor"):
        func.jacfwd(end)(point()[1])


def test_forward_mode_is_refused_under_torch_compile():
    with pytest.raises(Exception, match=r"no forward mode under torch\.compile"):
        torch.compile(func.jacfwd(op_with("y[i] = x[i] ** 2")), backend="eager")(point()[0])


def test_linearise_works_in_threads_and_among_tangents():
    sim = logistic()
    state = sim.initial_state(x=point()[0])
    expected = (1 + 0.02 * (1 - 2 * state.x)).diag_embed()
    with ThreadPoolExecutor(2) as pool:
        for found in pool.map(lambda _: dl.linearise(sim, state)[0], range(40)):
            close(found, expected, 1e-12)
    with forward_ad.dual_level():
        close(dl.linearise(sim, state)[0], expected, 1e-12)

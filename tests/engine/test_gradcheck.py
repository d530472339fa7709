import numpy as np
import pytest
import taichi as ti
import torch
from torch import nn

import difflab as dl
from difflab.controllers import MLP
from tests.engine import chain as c
from tests.engine.chain import N, chain

Array = ti.types.ndarray()


def slightly_wrong(now, next, p, i, grad):
    by_v = grad.next.v[i] + p.dt * grad.next.x[i]
    grad.now.x[i] += grad.next.x[i]
    grad.now.v[i] += by_v
    grad.now.force[i] += 1.001 * p.dt * by_v


def resist(now, next, p, i):
    now.force[i] -= now.v[i]


def forgets_the_force(now, next, p, grad):
    grad.now.x += grad.next.x
    grad.now.v += grad.next.v + p.dt * grad.next.x


@pytest.mark.parametrize(
    ("stage", "name"),
    [
        (dl.stage(c.advance.__wrapped__, adjoint=slightly_wrong).over(N), "advance"),
        (dl.array_stage(c.advance_all.__wrapped__, adjoint=forgets_the_force), "advance_all"),
    ],
)
def test_a_wrong_stage_is_caught_and_named(device, stage, name):
    with pytest.raises(dl.GradientError, match=f"stage '{name}' is wrong for now.force\\. "):
        dl.gradcheck(chain([c.pull.over(N - 1), stage], dtype=torch.float32, device=device), steps=50)


@pytest.mark.parametrize("kind", ["kink", "jump"])
def test_a_right_stage_that_is_not_smooth_is_not_blamed_for_a_wrong_one(kind):
    @dl.stage
    def rectify(now, next, p, i):  # of a field that stays zero, as the mass of an empty cell does
        now.force[i] += ti.max(now.idle[i], 0) if ti.static(p.is_kink) else ti.select(now.idle[i] > 0, 1.0, 0.0)

    state, wrong = {"x": torch.rand(N), "v": torch.rand(N)}, dl.stage(c.advance.__wrapped__, adjoint=slightly_wrong)
    fields = {"scratch": {"force": N, "idle": N}, "options": {"is_kink": kind == "kink"}, "dt": 0.1}
    drag = dl.stage(resist).over(N)
    with pytest.raises(dl.GradientError, match=r"^The adjoint of stage 'advance' is wrong for now\.force\. "):
        dl.gradcheck(dl.Simulator(state=state, stages=[drag, rectify.over(N), wrong.over(N)], **fields))


def test_a_missing_gradient_is_explained_in_a_step_that_outgrows_a_capacity():
    @dl.bookkeeping
    def count_and_push(now, next, p):
        now.pairs, now.force[0] = 1000, now.x[0]

    scratch, stages = {"force": N, "pair": (dl.capacity("pairs", 1),)}, [count_and_push, c.advance.over(N)]
    sim = dl.Simulator(state={"x": torch.rand(N), "v": torch.rand(N)}, scratch=scratch, stages=stages, dt=0.1)
    with pytest.raises(dl.GradientError, match="a float written by a bookkeeping stage"):
        dl.gradcheck(sim)


def test_a_kink_is_called_a_kink():
    @dl.stage
    def rectify(now, next, p, i):
        next.x[i] = now.x[i] if now.x[i] > 0 else 0.0

    with pytest.raises(dl.GradientError, match=r"No stage .* is wrong.* not judged: stage 'rectify' for now\.x\. "):
        dl.gradcheck(dl.Simulator(state={"x": [0.0, 1.0]}, stages=[rectify.over(2)]), steps=1)


def test_a_wrong_op_is_named_among_right_ones():
    def product(a: Array, b: Array, y: Array):
        for i in a:
            y[i] = a[i] * b[i]

    def misses_b(a: Array, b: Array, y: Array, da: Array, db: Array, dy: Array):
        for i in a:
            da[i] += b[i] * dy[i]

    right, wrong = dl.op(outputs={"y": "a"})(product), dl.op(outputs={"y": "a"}, adjoint=misses_b)(product)
    assert max(dl.gradcheck(lambda x: right(x, x.sin()), torch.randn(4)).values()) < 1e-7
    with pytest.raises(dl.GradientError, match=r"kernel 'product' is wrong for b\."):
        dl.gradcheck(lambda x: wrong(right(x, x), x.sin()), torch.randn(4))


def test_a_float32_simulator_inside_a_function_is_named_and_no_stage():
    def check(sim):
        dl.gradcheck(
            lambda k: dl.rollout(sim, sim.initial_state(), 50, parameters={"stiffness": k}).v[-1],
            torch.tensor(90.0),
            tolerance=1e-7,
        )

    check(chain(dtype=torch.float64))
    with pytest.raises(dl.GradientError, match=r"^The function runs a simulator.* in float32"):
        check(chain(dtype=torch.float32))


def test_a_missing_gradient_is_caught():
    with pytest.raises(dl.GradientError, match="a detach"):
        dl.gradcheck(lambda x: x.detach().sin(), torch.randn(4))


def test_a_policy_is_checked_and_nothing_is_disturbed():
    sim = chain(dtype=torch.float32)
    policy = nn.Sequential(nn.Linear(2 * N + 1, N - 1), nn.Dropout(0.2))
    goal, random_state = torch.ones(1, 1), torch.get_rng_state()
    errors = dl.gradcheck(sim, policy=policy, goal=goal)
    assert {"policy.0.weight", "policy.0.bias", "goal", "state.x", "parameters.stiffness"} <= errors.keys()
    assert (sim.dtype, policy[0].weight.dtype, policy[0].weight.grad) == (torch.float32, torch.float32, None)
    assert torch.equal(torch.get_rng_state(), random_state)


def test_there_must_be_something_to_check():
    with pytest.raises(ValueError, match="nothing to check"):
        dl.gradcheck(lambda n: n + 1, torch.tensor([1]))


def test_ordered_sweeps_and_policy_stages_are_not_blamed_for_a_later_stage(device):
    @dl.stage
    def begin(now, next, p):
        now.sums[0] = now.x[0] + p.action[0]

    @dl.stage
    def carry(now, next, p, i):
        now.sums[i + 1] = ti.sin(now.sums[i]) + now.x[i]

    def doubled(now, next, p, i, grad):
        grad.now.sums[i + 1] += 2 * grad.next.x[i]

    @dl.stage(adjoint=doubled)
    def finish(now, next, p, i):
        next.x[i] = now.sums[i + 1]

    stages = [begin, carry.over(3, in_order=True), finish.over(3)]
    sim = dl.Simulator(state={"x": torch.rand(3)}, scratch={"sums": 4}, stages=stages, action_size=1, device=device)
    with pytest.raises(dl.GradientError, match="stage 'finish' is wrong"):
        dl.gradcheck(sim, steps=3, policy=MLP(3, 1).to(device))


def test_blame_passes_an_ordered_stage_whose_batch_shares_a_parameter(device):
    @dl.stage
    def accumulate(now, next, p, i):
        now.sums[i + 1] = p.decay[0] * now.sums[i] + now.x[i]

    def doubled(now, next, p, i, grad):
        grad.now.sums[i + 1] += 2 * grad.next.x[i]

    @dl.stage(adjoint=doubled)
    def copy(now, next, p, i):
        next.x[i] = now.sums[i + 1]

    stages = [accumulate.over(4, in_order=True), copy.over(4)]
    fields = {"state": {"x": [1.0] * 4}, "scratch": {"sums": (5,)}, "parameters": {"decay": [0.5]}}
    sim = dl.Simulator(**fields, stages=stages, dt=1, device=device)
    with pytest.raises(dl.GradientError, match=r"stage 'copy' is wrong for now\.sums\. "):
        dl.gradcheck(sim, sim.initial_state(64), 3)


def test_a_wrong_kernel_on_a_tape_is_named():
    @ti.kernel
    def square(t: int, x: Array, f: Array):
        for i in f:
            f[i] = x[t, i] ** 2

    def advance(t: int, x: Array, f: Array):
        for i in f:
            x[t + 1, i] += x[t, i] + 0.01 * f[i]

    def misses_f(t: int, x: Array, f: Array, dx: Array, df: Array):
        for i in f:
            dx[t, i] += dx[t + 1, i]

    def run(start):
        x, f = torch.cat([start[None], start.new_zeros(10, 3)]), torch.zeros_like(start)
        with dl.Tape() as tape:
            for t in range(10):
                square(t, x, f)
                tape.launch(advance, t, x, f, adjoint=misses_f)
        return x[-1]

    with pytest.raises(dl.GradientError, match=r"kernel 'advance' is wrong for f\."):
        dl.gradcheck(run, torch.rand(3))


def sine(tangent=1.0, backward=torch.cos):
    """With so many times the right tangent, or with none."""

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            ctx.save_for_forward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, seed):
            return seed * backward(*ctx.saved_tensors)

    if tangent is not None:
        Sine.jvp = staticmethod(lambda ctx, change: tangent * change * ctx.saved_tensors[0].cos())
    return Sine.apply


def test_a_wrong_tangent_of_a_weak_input_is_caught_and_its_mode_is_named():
    def check(function, **keywords):
        return dl.gradcheck(lambda x, y: x.exp() + 0.01 * function(y), torch.rand(4), torch.rand(4), **keywords)

    check(sine(), forward_mode=True)
    check(sine(1.001), forward_mode=False)
    with pytest.raises(dl.GradientError, match=r"forward mode is wrong.* the jvp .*differences: inputs\[1\]: [^;]*$"):
        check(sine(1.001))
    with pytest.raises(dl.GradientError, match="In reverse mode"):
        check(sine(backward=torch.sin))


def adds_slope(now, next, p, grad):
    grad.now.x += grad.next.x * now.x.cos()


@dl.array_stage(adjoint=adds_slope)
def in_numpy(now, next, p):
    next.x = torch.from_numpy(np.sin(now.x.detach().numpy()))


@dl.bookkeeping
def find_root(now, next, p, i):
    now.root[i] = ti.sqrt(now.x[i])


def implicitly(now, next, p, i, grad):
    grad.now.x[i] += grad.next.x[i] / (2 * now.root[i])


@dl.stage(adjoint=implicitly)
def take_root(now, next, p, i):
    next.x[i] = now.root[i] + 0 * now.x[i]


def mean_slope(now, next, p, i, grad):
    grad.now.x[i] += grad.next.x[i] * ti.select(now.x[i] == 0, 0.5, ti.select(now.x[i] > 0, 1.0, 0.0))


@dl.stage(adjoint=mean_slope)
def rectify_evenly(now, next, p, i):
    next.x[i] = now.x[i] if now.x[i] > 0 else 0.0


def of_two(*stages, x=(0.5, 2.0)):
    return dl.Simulator(state={"x": list(x)}, scratch={"root": 2}, stages=stages)


def root_by_an_op():
    def take(x: Array, root: Array, y: Array):
        for i in x:
            y[i] = root[i] + 0 * x[i]

    def adjoint(x: Array, root: Array, y: Array, dx: Array, droot: Array, dy: Array):
        for i in x:
            dx[i] += dy[i] / (2 * root[i])

    op = dl.op(outputs={"y": "x"}, adjoint=adjoint)(take)
    return lambda x: op(x, x.detach().sqrt()), torch.rand(3) + 1


REVERSE_ONLY = {
    "no jvp": (lambda: (sine(None), torch.rand(3)), "forward mode is refused, and so not checked.* jvp"),
    "NumPy": (lambda: [of_two(in_numpy)], "forward mode is refused.* stage in_numpy itself"),
    "a stage's adjoint": (
        lambda: [of_two(find_root.over(2), take_root.over(2))],
        r"forward mode is wrong.* stage 'take_root' itself.* for now\.\w+.* tangent_from_adjoint=True",
    ),
    "a kink": (lambda: [of_two(rectify_evenly.over(2), x=(0.0, 1.0)), None, 1], "stage 'rectify_evenly' itself"),
    "an op's adjoint": (root_by_an_op, "forward mode is wrong.* kernel 'take' itself.* for x"),
}


@pytest.mark.parametrize("case", REVERSE_ONLY)
def test_code_for_reverse_mode_alone_passes_with_a_warning_unless_tangents_are_required(case):
    make, message = REVERSE_ONLY[case]
    given = make()
    with pytest.warns(UserWarning, match=message) as warned:
        assert max(dl.gradcheck(*given).values()) < 1e-5
    assert [own.filename for own in warned] == [__file__]
    with pytest.raises(dl.GradientError, match=message):
        dl.gradcheck(*given, forward_mode=True)


def test_the_cure_that_the_warning_gives_works():
    cured = dl.stage(take_root.__wrapped__, adjoint=implicitly, tangent_from_adjoint=True)
    dl.gradcheck(of_two(find_root.over(2), cured.over(2)), forward_mode=True)


def test_second_derivatives_are_checked_in_both_modes_and_only_on_request():
    assert max(dl.gradcheck(chain(), steps=5, forward_mode=True, second_order=True).values()) < 1e-5
    dl.gradcheck(lambda x, n: 2 * x, torch.rand(3), torch.tensor(1), forward_mode=True, second_order=True)
    flat, x = sine(backward=lambda x: x.detach().cos()), torch.rand(3)
    dl.gradcheck(flat, x)
    with pytest.raises(dl.GradientError, match=r"second derivatives are wrong.* a detach.* In second order"):
        dl.gradcheck(flat, x, second_order=True)
    with pytest.raises(dl.GradientError, match="forward mode over reverse is wrong"):
        dl.gradcheck(sine(backward=lambda x: sine(2.0)(x + torch.pi / 2)), x, second_order=True)


def test_a_second_derivative_that_is_refused_or_on_a_kink_is_called_so():
    with pytest.raises(dl.GradientError, match=r"second derivatives are refused.*find_root"):
        dl.gradcheck(of_two(find_root.over(2), refine_root.over(2).bind(rounds=1)), steps=2, second_order=True)
    with pytest.raises(dl.GradientError, match="The gradient has a kink"):
        dl.gradcheck(lambda x: x + x.relu().square(), torch.zeros(3), second_order=True)


@dl.stage
def refine_root(now, next, p, i):
    root = now.root[i]
    for _ in range(p.rounds):
        root = (root + now.x[i] / root) / 2
    next.x[i] = root


def test_a_root_with_one_newton_step_is_blamed_for_its_second_derivative():
    def check(rounds):
        vouched = dl.bookkeeping(find_root.__wrapped__, second_order=True)
        dl.gradcheck(of_two(vouched.over(2), refine_root.over(2).bind(rounds=rounds)), steps=2, second_order=True)

    check(2)
    with pytest.raises(dl.GradientError, match="a root that stage 'find_root' finds has two Newton steps"):
        check(1)


def test_a_kernel_whose_adjoint_is_right_only_at_the_point_is_named():
    def exponential(x: Array, y: Array):
        for i in x:
            y[i] = ti.exp(x[i])

    def at_zero(x: Array, y: Array, dx: Array, dy: Array):
        for i in x:
            dx[i] += dy[i]

    op = dl.op(outputs={"y": "x"}, adjoint=at_zero)(exponential)
    with pytest.raises(dl.GradientError, match="The second derivative of kernel 'exponential' is wrong for x"):
        dl.gradcheck(op, torch.zeros(3), second_order=True)

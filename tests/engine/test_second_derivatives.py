"""Second derivatives, by each of torch's ways to ask for them. Each contract also sets them beside differences."""

import pytest
import taichi as ti
import torch
from torch import func
from torch.autograd import forward_ad, functional

import difflab as dl
from difflab.controllers import MLP
from difflab.language import func as kernel_function
from difflab.simulators import Billiards, MassSpring, RigidBodies, Tank, Water
from difflab.vision import morphology
from tests.contract import assert_curvature_is_right
from tests.engine import test_solve as solving
from tests.engine.test_forward_mode import DOUBLE, by_torch, end_of, grow, logistic
from tests.engine.test_statements import kernel_with, op_with
from tests.helpers import close


def loss_of(end, steps=None):
    """Of four numbers: the state and the rate."""
    return lambda z: (end(z[:3], z[3] + 1) if steps is None else end(z[:3], z[3] + 1, steps)).square().sum()


def by_duals(loss):
    def column(z, direction):
        with forward_ad.dual_level():
            leaf = z.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(loss(forward_ad.make_dual(leaf, direction)), leaf)
            return forward_ad.unpack_dual(gradient).tangent

    return lambda z: torch.stack([column(z, direction) for direction in torch.eye(len(z)).to(z)])


def by_products(product):
    return lambda loss: lambda z: torch.stack([product(loss, z, row)[1] for row in torch.eye(len(z)).to(z)])


WAYS = {
    "func.hessian": func.hessian,
    "jacrev of jacrev": lambda loss: func.jacrev(func.jacrev(loss)),
    "jacrev of jacfwd": lambda loss: func.jacrev(func.jacfwd(loss)),
    "jacfwd of grad": lambda loss: func.jacfwd(func.grad(loss)),
    "vmap of hessian": lambda loss: lambda z: func.vmap(func.hessian(loss))(torch.stack([z / 2, z]))[1],
    "hessian": lambda loss: lambda z: functional.hessian(loss, z),
    "vectorised": lambda loss: lambda z: functional.hessian(loss, z, vectorize=True),
    "vectorised forward": lambda loss: (
        lambda z: functional.hessian(loss, z, vectorize=True, outer_jacobian_strategy="forward-mode")
    ),
    "hvp": by_products(functional.hvp),
    "vhp": by_products(functional.vhp),
    "duals": by_duals,
}
BOTH_WAYS = pytest.mark.parametrize("way", ["func.hessian", "hessian"])


@pytest.mark.parametrize("way", WAYS)
def test_a_rollouts_hessian_is_torchs(way):
    z = torch.rand(4, **DOUBLE)
    close(WAYS[way](loss_of(end_of(logistic(), 100)))(z), func.hessian(loss_of(by_torch, 100))(z), 1e-12)


@pytest.mark.parametrize("way", WAYS)
def test_an_ops_hessian_is_torchs(way):
    z, op = torch.rand(4, **DOUBLE), op_with("y[i] = ti.sin(x[i]) * x[(i + 1) % 4]")
    expected = func.hessian(lambda z: (z.sin() * z.roll(-1)).square().sum())(z)
    close(WAYS[way](lambda z: op(z).square().sum())(z), expected, 1e-12)


@BOTH_WAYS
@pytest.mark.parametrize("keywords", [{"checkpoint": 7, "every": 30}, {"executor": "stepped"}])
def test_it_is_the_same_by_any_route(way, keywords, device):
    z = torch.rand(4, **DOUBLE).to(device)
    loss = loss_of(end_of(logistic(device=device), 40, **keywords))
    close(WAYS[way](loss)(z), func.hessian(loss_of(by_torch, 40))(z), 1e-12)


@BOTH_WAYS
def test_a_run_that_stops_early_has_its_hessian(way):
    z = torch.tensor([0.1, 0.3, 0.2, 0.5], **DOUBLE)
    loss = loss_of(end_of(logistic(), until=lambda state: state.x[:, 0] > 0.12))
    steps = next(n for n in range(300) if by_torch(z[:3], z[3] + 1, n)[0] > 0.12)
    close(WAYS[way](loss)(z), func.hessian(loss_of(by_torch, steps))(z), 1e-12)


@BOTH_WAYS
def test_at_a_minimum_the_seeds_are_zero_and_their_tangents_are_not(way):
    z, op = torch.rand(4, **DOUBLE) + 1, op_with("y[i] = ti.sqrt(x[i]) / x[0]")
    slopes = func.jacrev(op)(z)
    close(WAYS[way](lambda own: (op(own) - op(z)).square().sum() / 2)(z), slopes.T @ slopes, 1e-12)


def test_a_loss_on_a_gradient_trains():
    found = []
    for loss in (loss_of(end_of(logistic(), 50)), loss_of(by_torch, 50)):
        z = torch.linspace(0.2, 0.8, 4, **DOUBLE).requires_grad_()
        (gradient,) = torch.autograd.grad(value := loss(z), z, create_graph=True)
        (value + gradient.square().sum()).backward()
        found.append(z.grad)
    close(*found, 1e-12)


@pytest.mark.parametrize("is_traced", [True, False])
def test_it_reaches_and_passes_through_a_policy(is_traced):
    sim = MassSpring.from_scene("walker", **DOUBLE)
    policy, start = MLP(sim.observation_size, sim.action_size, hidden=4).double(), sim.initial_state(2)
    holder = torch.nn.Module()
    holder.policy, observe = policy, None if is_traced else lambda state: sim.observe(state)

    def run(v):
        path = dl.rollout(sim, start.replace(v=v), 40, policy=policy, observe=observe)
        return torch.cat([path.x[-1].flatten(), path.actions.flatten()])

    holder.forward, weights = run, dict(holder.named_parameters())
    given = weights | {"v": torch.randn_like(start.v)}
    assert_curvature_is_right(lambda own: func.functional_call(holder, {k: own[k] for k in weights}, own["v"]), given)


def test_loops_and_overwrites(device):
    lines = ["y[i] = x[i]", "total = 0.0", "while y[i] < 3:", "    y[i] = y[i] * 1.5 + ti.sin(x[i])"]
    lines += ["    for k in range(i):", "        total = ti.tanh(total + x[k] * y[i])", "y[i] *= total"]
    op, x = op_with(*lines), torch.rand(20, **DOUBLE).to(device) + 0.1
    assert_curvature_is_right(lambda given: op(given["x"]), {"x": x})


@dl.array_stage
def grow_in_torch(now, next, p):
    next.x = now.x + p.dt * p.rate[:, None] * now.x * (1 - now.x)


def grow_adjoint(now, next, p, i, grad):
    grad.now.x[i] += grad.next.x[i] * (1 + p.dt * p.rate * (1 - 2 * now.x[i]))


def finish_rate(now, next, p, grad):
    return p.dt * (grad.next.x * now.x * (1 - now.x)).sum((1, 2))


@dl.stage(adjoint=grow_adjoint, finish={"rate": finish_rate})
def grow_with_finish(now, next, p, i):
    next.x[i] += now.x[i] + p.dt * p.rate * now.x[i] * (1 - now.x[i])


@dl.stage
def grow_in_place(now, next, p, i):
    next.x[i] = now.x[i]
    next.x[i] = next.x[i] * (1 + p.dt * p.rate * (1 - next.x[i]))


@BOTH_WAYS
@pytest.mark.parametrize("stage", [grow_in_torch, grow_with_finish.over(3), grow_in_place.over(3)])
def test_each_kind_of_stage(way, stage):
    z = torch.rand(4, **DOUBLE)
    close(WAYS[way](loss_of(end_of(logistic([stage]), 10)))(z), func.hessian(loss_of(by_torch, 10))(z), 1e-12)


def grow_all_adjoint(now, next, p, grad):
    grad.now.x += grad.next.x * (1 + p.dt * p.rate[:, None] * (1 - 2 * now.x))
    grad.p.rate += p.dt * (grad.next.x * now.x * (1 - now.x)).sum(1)


@dl.array_stage(adjoint=grow_all_adjoint)
def grow_all(now, next, p):
    next.x = now.x + p.dt * p.rate[:, None] * now.x * (1 - now.x)


@pytest.mark.parametrize("way", ["vectorised", "vectorised forward"])
def test_an_array_stage_with_its_own_adjoint_can_be_vectorised(way):
    z = torch.rand(4, **DOUBLE)
    close(WAYS[way](loss_of(end_of(logistic([grow_all]), 5)))(z), func.hessian(loss_of(by_torch, 5))(z), 1e-12)


@dl.stage
def preload(now, next, p, i):
    now.imbalance[i] = -ti.sin(now.u[i])


@dl.stage
def add_cube(now, next, p, i):
    now.flux[i] += now.after[i] ** 2
    now.imbalance[i] += p.speed * now.after[i] * (1 + now.flux[i])


@dl.bookkeeping
def find_root(now, next, p, i):
    root = 0.0
    for _ in range(20):
        root -= (p.speed * (root + root**3) - ti.sin(now.u[i])) / (p.speed * (1 + 3 * root**2))
    now.after[i] = root


@kernel_function
def by_slope(now: dl.Frame, p: dl.Frame, vector: dl.Frame):
    for i in range(solving.N):
        vector[i] /= p.speed * (1 + 3 * now.after[i] ** 2)


@dl.bookkeeping
def divide_by_slope(now, next, p, i):
    now.solution[i] = now.right_side[i] / (p.speed * (1 + 3 * now.after[i] ** 2))


@dl.stage
def take_root(now, next, p, i):
    next.u[i] = now.u[i] + now.after[i]


@pytest.mark.parametrize("substitute", [None, by_slope, [divide_by_slope.over(solving.N)]])
def test_a_solve_whose_residual_adds_to_an_earlier_stages_field(substitute):
    n = solving.N
    parts = {"find": find_root.over(n), "stages": add_cube.over(n), "substitute": substitute}
    sim = dl.Simulator(
        state={"u": torch.zeros(n)},
        scratch=dict.fromkeys(("after", "flux", "imbalance"), n),
        parameters={"speed": 2.0},
        stages=[preload.over(n), dl.Solve("after", "imbalance", tolerance=1e-12, **parts), take_root.over(n)],
        **DOUBLE,
    )

    def end(given):
        return dl.rollout(sim, sim.initial_state(u=given["u"]), 4, parameters={"speed": given["speed"]}).u[-1]

    assert_curvature_is_right(end, {"u": torch.randn(2, n, **DOUBLE), "speed": torch.tensor([2.0, 3.0], **DOUBLE)})


@pytest.mark.parametrize("parts", [{}, {"stages": solving.balance_in_torch, "find": solving.newton_in_torch}])
def test_a_solve_whose_residual_is_read_later(parts):
    sim = solving.ring(tolerance=1e-12, **parts)

    def end(given):
        path = dl.rollout(sim, sim.initial_state(u=given["u"]), 3, parameters={"speed": given["speed"]})
        return path.u[-1] * path.carried[-1]

    assert_curvature_is_right(end, {"u": torch.randn(2, solving.N, **DOUBLE), "speed": torch.ones(2, **DOUBLE)})


def square_root(second_order):
    @dl.bookkeeping(second_order=second_order)
    def search(now, next, p, i):
        now.root[i] = ti.sqrt(now.x[i])

    @dl.stage
    def correct(now, next, p, i):
        root = now.root[i] - (now.root[i] ** 2 - now.x[i]) / (2 * now.root[i])
        next.x[i] = root - dl.second_order_term((root**2 - now.x[i]) / (2 * root))

    return end_of(logistic([search.over(3), correct.over(3)], scratch={"root": 3}), steps=1)


def test_a_root_from_bookkeeping_needs_a_second_newton_step_and_a_word():
    z = torch.rand(4, **DOUBLE) + 1
    found = functional.hessian(lambda z: square_root(True)(z[:3], z[3]).sum(), z)
    close(found, func.hessian(lambda z: z[:3].sqrt().sum())(z), 1e-12)
    with pytest.raises(
        RuntimeError, match=r"Stage correct has no exact second .* root from the bookkeeping stage search"
    ):
        functional.hessian(loss_of(square_root(False)), z)


MATRIX = "F = ti.Matrix([[x[3 * m + n] for n in ti.static(range(3))] for m in ti.static(range(3))])"


@pytest.mark.parametrize("strain", [0, 0.3])
def test_a_polar_decomposition(strain):
    op = op_with(MATRIX, "R, S = ti.polar_decompose(F)", "y[i] = (R + 2 * S)[i // 3, i % 3]")
    rest, change = torch.eye(3, **DOUBLE).flatten(), torch.randn(9, **DOUBLE)
    assert_curvature_is_right(lambda given: op(rest + given["x"] - (1 - strain) * change), {"x": change})


@pytest.mark.parametrize("softness", [0.0, 0.1])
def test_morphology(softness):
    given = {"image": torch.rand(1, 1, 5, 6, **DOUBLE), "structure": torch.rand(3, 2, **DOUBLE)}
    assert_curvature_is_right(
        lambda own: morphology.grey_erosion(own["image"], structure=own["structure"], softness=softness), given
    )


def skipping_adjoint(now, next, p, i, grad):
    if grad.next.x[i] != 0:
        grad.now.x[i] += 2 * now.x[i] * grad.next.x[i]


@dl.stage(adjoint=skipping_adjoint)
def square(now, next, p, i):
    next.x[i] = now.x[i] ** 2


@dl.stage
def stretch(now, next, p):
    _, values, _ = ti.svd(ti.Matrix([[now.x[0], now.x[1]], [0.0, now.x[2]]]))
    next.x[0] = values[0, 0]


def on_tape(z):
    result = torch.zeros_like(z)
    with dl.Tape():
        ti.kernel(kernel_with("y[i] = x[i] ** 3"))(z, result)
    return result.sum()


def straight_through(x: ti.types.ndarray(), y: ti.types.ndarray(), dx: ti.types.ndarray(), dy: ti.types.ndarray()):
    for i in x:
        dx[i] += dy[i]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: loss_of(end_of(logistic([square.over(3)]), 2)), "Stage square has no exact .* add and scale"),
        (lambda: loss_of(end_of(logistic([stretch]), 2)), r"Stage stretch has no exact .*ti\.svd"),
        (lambda: lambda z: op_with(MATRIX, "y[i] = ti.svd(F)[1][0, 0]")(z.repeat(3)).sum(), r"Kernel kernel .*ti\.svd"),
        (lambda: loss_of(end_of(logistic(), 2, clip=1.0)), "Leave out clip="),
        (lambda: on_tape, "A Tape has no second derivatives"),
        (
            lambda: (
                lambda z: dl.op(outputs={"y": "x"}, adjoint=straight_through)(kernel_with("y[i] = x[i] ** 3"))(z).sum()
            ),
            "its adjoint gives 'x' another gradient",
        ),
    ],
)
def test_what_would_not_be_exact_is_refused(make, message):
    z = torch.rand(4, **DOUBLE).requires_grad_()
    (gradient,) = torch.autograd.grad(make()(z), z, create_graph=True)
    with pytest.raises(RuntimeError, match=message):
        gradient.sum().backward()


def spike_adjoint(now, next, p, i, grad):
    grad.now.x[i] += grad.next.x[i] * (1 + now.x[(i + 1) % 3] / (1 + now.x[i] ** 2))
    grad.now.x[(i + 1) % 3] += grad.next.x[i] * ti.select(now.x[i] > 0, 1.0, 0.0)


@dl.stage(adjoint=spike_adjoint)
def spike(now, next, p, i):
    next.x[i] = now.x[i] + ti.select(now.x[i] > 0, 1.0, 0.0) * now.x[(i + 1) % 3]


@pytest.mark.parametrize("way", ["hessian", "jacrev of jacrev"])
def test_a_surrogate_gradient_has_no_hessian(way):
    with pytest.raises(RuntimeError, match="adjoint of spike disagrees"):
        WAYS[way](loss_of(end_of(logistic([spike.over(3)]), 3)))(torch.tensor([0.3, -0.2, 0.5, 0.1], **DOUBLE))


@dl.stage
def grow_at_random(now, next, p, i):
    next.x[i] = now.x[i] + ti.random() * now.x[i] * now.x[(i + 1) % 3]


@pytest.mark.parametrize("way", ["func.hessian", "jacrev of jacrev", "jacrev of jacfwd"])
def test_a_transform_meets_the_random_numbers_of_its_run(way):
    loss, z = loss_of(end_of(logistic([grow_at_random.over(3)]), 3)), torch.rand(4, **DOUBLE)

    def seeded(hessian):
        torch.manual_seed(0)
        return hessian(loss)(z), torch.rand(3)

    for found, expected in zip(seeded(WAYS[way]), seeded(WAYS["hessian"]), strict=True):
        assert torch.allclose(found, expected)


def test_a_clip_between_hooked_steps_is_refused():
    sim = logistic([grow.over(3)])
    sim.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="Leave out clip="):
        functional.hessian(loss_of(end_of(sim, 2, clip=1.0)), torch.rand(4, **DOUBLE))


@pytest.mark.parametrize(
    ("take", "message"),
    [
        (lambda f: func.jacfwd(func.jacfwd(f)), "no forward mode over forward mode"),
        (lambda f: func.jacfwd(func.hessian(f)), "no forward mode over forward mode|no third derivatives"),
        (lambda f: func.jacrev(func.hessian(f)), "no third derivatives"),
        (lambda f: func.jacfwd(func.jacrev(func.grad(f))), "no third derivatives"),
        (lambda f: lambda z: functional.hessian(f, z.requires_grad_(), create_graph=True).sum().backward(), "no third"),
    ],
)
def test_further_derivatives_are_refused(take, message):
    with pytest.raises(RuntimeError, match=message):
        take(loss_of(end_of(logistic(), 2)))(torch.rand(4, **DOUBLE))


@pytest.mark.parametrize("kind", ["billiards", pytest.param("rigid bodies", marks=pytest.mark.slow)])
def test_a_ball_that_bounces_under_gravity_has_its_closed_form(kind):
    """It falls from a height with some speed, and bounces once."""
    radius, steps, dt = 0.05, 50, 0.01
    if kind == "billiards":
        sim = Billiards(radius=radius, walls=[0, 0, 1, 9], dt=dt, **DOUBLE)
    else:
        sim = RigidBodies(
            [[0.5, 0.5]], shape="disc", radius=radius, ground=0.0, friction=0.0, damping=0.0, dt=dt, **DOUBLE
        )

    def simulated(z):
        height, speed, gravity, restitution = z
        x, v, down = (own * z.new_tensor([[0, 1]]) for own in (height, speed, -gravity))
        x = x + z.new_tensor([0.5, 0])
        parameters = {"gravity": down, "restitution": restitution}
        return dl.rollout(sim, sim.initial_state(x=x, v=v), steps, parameters=parameters).x[-1, 0, 0, 1]

    def closed_form(z):
        height, speed, gravity, restitution = z
        arrival = (speed**2 + 2 * gravity * (height - radius)).sqrt()
        left = steps * dt - (speed + arrival) / gravity
        return radius + restitution * arrival * left - gravity / 2 * left**2

    z = torch.tensor([0.5, 0.3, 9.0, 0.8], **DOUBLE)
    close(functional.hessian(simulated, z), func.hessian(closed_form)(z), 1e-9)


@pytest.mark.parametrize("make", [lambda: Water((6, 7), damping=0.1, **DOUBLE), lambda: Tank((6, 8), **DOUBLE)])
def test_an_operation_has_the_second_derivatives_of_its_stages(make):
    sim = make()
    height = torch.randn_like(sim.initial_state().height)

    def loss(executor):
        return lambda own: (
            dl.rollout(sim, sim.initial_state(height=own), 30, every=7, executor=executor).height.sin().sum()
        )

    direction = torch.randn_like(height)
    expected = functional.vhp(loss("stepped"), height, direction)[1]
    close(functional.vhp(loss("auto"), height, direction)[1], expected, 1e-9)
    close(func.jvp(func.grad(loss("auto")), (height,), (direction,))[1], expected, 1e-9)
    close(func.grad(lambda own: func.jvp(loss("auto"), (own,), (direction,))[1])(height), expected, 1e-9)

"""`ILQR`, beside Riccati's recursion and SciPy's optimisers."""

import math

import numpy as np
import pytest
import scipy.optimize
import taichi as ti
import torch
from hypothesis import given, strategies

import difflab as dl
from difflab.controllers import ILQR, ilqr_box
from difflab.simulators import Articulated
from tests.engine.test_linearise import Pendulum
from tests.helpers import close

DOUBLE, FREE = {"dtype": torch.float64}, (-math.inf, math.inf)
N, M, STEPS = 4, 2, 12


@dl.stage
def mix(now, next, p, i):
    for j in range(N):
        next.x[i] += p.A[i, j] * now.x[j]
    for j in range(M):
        next.x[i] += p.B[i, j] * p.action[j]
    next.x[i] += p.wind * p.time


def linear(wind=0.0, **keywords):
    """It is unstable."""
    parameters = {"A": torch.eye(N) + 0.15 * torch.randn(N, N), "B": torch.randn(N, M), "wind": wind}
    given = {"state": {"x": torch.zeros(N)}, "action_size": M, **DOUBLE} | keywords
    return dl.Simulator(parameters=parameters, stages=[mix.over(N)], **given)


def effort(state, action):
    return state.x.square().sum(1) + 0.5 * action.square().sum(1)


def miss(state):
    return 10 * state.x.square().sum(1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_a_linear_system_gets_riccatis_solution_in_one_step(dtype, tolerance, device):
    sim, x = linear(dtype=dtype, device=device), torch.randn(3, N, **DOUBLE)
    plan = ILQR(sim, effort, STEPS, final_cost=miss, action_range=FREE).solve(sim.initial_state(x=x))
    A, B, P, gains = sim.A.double().cpu(), sim.B.double().cpu(), 10 * torch.eye(N, **DOUBLE), []
    for _ in range(STEPS):
        gains.insert(0, -torch.linalg.solve(0.5 * torch.eye(M) + B.T @ P @ B, B.T @ P @ A))
        P = torch.eye(N) + A.T @ P @ (A + B @ gains[0])
    close(plan.cost, (x @ P * x).sum(1), tolerance)
    close(plan.gains, torch.stack(gains)[:, None].expand(-1, 3, -1, -1), tolerance)
    close(plan.path.actions[0], x @ gains[0].T, tolerance)
    close(plan.path.x, dl.rollout(sim, plan.path[0], STEPS, actions=plan.path.actions).x, tolerance)
    assert plan.iterations == 2
    assert plan.is_converged.all()


def optimum(total, guess, low, high):
    """SciPy's, with the gradient of a rollout."""

    def with_gradient(flat):
        actions = torch.tensor(flat).view_as(guess).requires_grad_()
        value = total(actions)
        return value.item(), torch.autograd.grad(value, actions)[0].flatten().numpy()

    bounds = scipy.optimize.Bounds(*(np.broadcast_to(end, guess.shape).ravel() for end in (low, high)))
    options = {"ftol": 1e-15, "gtol": 1e-10, "maxcor": 30}
    found = scipy.optimize.minimize(with_gradient, guess.flatten(), jac=True, bounds=bounds, options=options)
    return found.fun, torch.tensor(found.x).view_as(guess)


def test_active_limits_a_moving_goal_and_a_model_that_reads_the_time():
    sim, limits = linear(wind=0.01), ([-1.0, -0.3], [0.8, math.inf])
    start, goal = sim.initial_state(x=torch.randn(N)).replace(clock=5), torch.randn(STEPS + 1, 1, N, **DOUBLE)

    def cost(state, action, goal):
        return (state.x - goal).square().sum(1) * dl.age(state) + action.square().sum(1) + action[:, 0] * state.x[:, 1]

    def final_cost(state, goal):
        return (state.x - goal).square().sum(1) * state.clock

    def total(actions):
        path = dl.rollout(sim, start, STEPS, actions=actions)
        return sum(cost(path[t], actions[t], goal[t]) for t in range(STEPS)) + final_cost(path[-1], goal[-1])

    plan = ILQR(sim, cost, STEPS, final_cost=final_cost, action_range=limits, tolerance=1e-14).solve(start, goal=goal)
    least, actions = optimum(total, torch.full((STEPS, 1, M), 0.1, **DOUBLE), *limits)
    is_held = (actions == torch.tensor(limits, **DOUBLE)[:, None, None]).any(0)
    assert 4 < is_held.sum() < STEPS * M - 4
    close(plan.cost, [least], 1e-11)
    close(plan.path.actions, actions, 1e-5)
    assert not plan.gains[is_held].any()
    assert plan.path.steps.tolist() == list(range(5, 6 + STEPS))


@given(strategies.integers(0, 10**6), strategies.integers(1, 7))
def test_the_box_qp_is_bounded_least_squares(seed, size):
    torch.manual_seed(seed)
    root = torch.randn(9, 3 + size, **DOUBLE) * 10 ** (2 * torch.rand(3 + size) - 1)
    low, high = (sign * torch.tensor([0, 0.1, 1, math.inf], **DOUBLE)[torch.randint(4, (size,))] for sign in (-1, 1))
    high += 1e-3 * (low == high)  # SciPy wants room
    law = ilqr_box.feedback((root.T @ root)[None], low[None], high[None], torch.zeros(1, **DOUBLE))[0, 3:]
    expected = scipy.optimize.lsq_linear(root[:, 3:], -root[:, 0], (low, high), method="bvls", tol=1e-14)
    close(law[:, 0], expected.x, 1e-6)
    is_free = torch.tensor(expected.active_mask == 0)
    close(law[is_free, 1:], -root[:, 3:][:, is_free].pinverse() @ root[:, 1:3], 1e-6)
    assert not law[~is_free, 1:].any()


@dl.stage
def hang(now, next, p):
    spin = now.spin + p.dt * (p.action[0] - p.gravity * ti.cos(now.angle))
    next.spin, next.angle = spin, now.angle + p.dt * spin


def by_angle(**keywords):
    state = {"spin": 0.0, "angle": 0.3 - math.pi / 2}
    return dl.Simulator(state=state, parameters={"gravity": 9.8}, stages=[hang], action_size=1, dt=0.1, **keywords)


def height_by_angle(state, action):
    return 1 - state.angle.sin() + 0.01 * state.spin**2 + 0.002 * action[:, 0] ** 2


def test_a_swing_with_too_weak_a_motor_ends_at_a_local_optimum():
    sim = by_angle(**DOUBLE)
    plan = ILQR(sim, height_by_angle, 50, action_range=(-4, 4), tolerance=1e-12, iterations=300).solve(
        sim.initial_state()
    )

    def total(actions):
        path = dl.rollout(sim, sim.initial_state(), 50, actions=actions)
        return height_by_angle(sim.initial_state(spin=path.spin[:-1, 0], angle=path.angle[:-1, 0]), actions[:, 0]).sum()

    assert plan.is_converged.all()
    assert plan.path.angle[-1].sin() > 0.99
    assert (plan.path.actions.abs() == 4).sum() > 10
    close(plan.cost, [optimum(total, plan.path.actions, -4, 4)[0]], 1e-9)


def test_a_tangent_space_gives_the_iterates_of_minimal_coordinates():
    circle, line = Pendulum(), by_angle(**DOUBLE)  # whose angle is a quarter turn less
    costs = (
        lambda state, action: 1 - state.arm[:, 0] + 0.01 * state.spin**2 + 0.002 * action[:, 0] ** 2,
        lambda state, action: 1 + state.angle.sin() + 0.01 * state.spin**2 + 0.002 * action[:, 0] ** 2,
    )
    starts = circle.initial_state(arm=[math.cos(0.5), math.sin(0.5)]), line.initial_state(angle=0.5 - math.pi / 2)
    ours, theirs = (
        ILQR(sim, cost, 20).solve(start) for sim, cost, start in zip((circle, line), costs, starts, strict=True)
    )
    assert ours.iterations == theirs.iterations
    assert ours.path.actions.abs().max() == 1  # the simulator's range
    close(ours.cost, theirs.cost, 1e-6)
    close(ours.gains[..., 0], theirs.gains[..., 0], 1e-3)


def test_each_environment_is_solved_as_if_alone():
    sim, angles, gravity = by_angle(**DOUBLE), torch.tensor([1.5, -1.0, 0.2], **DOUBLE), torch.tensor([9.8, 5.0, 2.0])
    planner = ILQR(sim, height_by_angle, 15, action_range=(-4, 4))
    together = planner.solve(sim.initial_state(angle=angles), parameters={"gravity": gravity})
    alone = [
        planner.solve(sim.initial_state(angle=a), parameters={"gravity": g})
        for a, g in zip(angles, gravity, strict=True)
    ]
    assert len({plan.iterations for plan in alone}) > 1
    close(together.path.actions, torch.cat([plan.path.actions for plan in alone], 1), 1e-9)
    close(together.gains, torch.cat([plan.gains for plan in alone], 1), 1e-9)
    close(dl.parameters_of(sim, together.path)["gravity"], gravity)


def test_trials_that_diverge_are_passed_over():
    sim = linear(limit=50)  # a cost that is nearly linear asks for an enormous step

    def cost(state, action):
        return (1e-2 + (state.x - 2).square()).sqrt().sum(1) + 1e-4 * action.square().sum(1)

    class Counting(ILQR):
        failures = 0

        def step(self, *given):
            try:
                return super().step(*given)
            except dl.SimulationError:
                self.failures += 1
                raise

    planner = Counting(sim, cost, 4, action_range=FREE, tolerance=1e-10)
    plan = planner.solve(sim.initial_state())
    assert planner.failures
    sim.limit = 1e12
    close(plan.cost, planner.solve(sim.initial_state()).cost, 1e-6)


def test_a_linear_cost_goes_to_the_limits():
    sim = linear()
    plan = ILQR(sim, lambda state, action: state.x[:, 0], 3).solve(sim.initial_state())
    close(plan.path.actions[:, 0], torch.stack([-((sim.A + torch.eye(N)) @ sim.B)[0], -sim.B[0], 0 * sim.B[0]]).sign())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_as_a_policy_it_holds_up_a_plant_that_is_not_its_model(mode):
    plant = by_angle()
    planner = ILQR(by_angle(), height_by_angle, 12, action_range=(-8, 8), iterations=1)
    with mode():
        start, heavier = plant.initial_state(angle=[1.0, 2.0]), {"gravity": 11.0}
        path = dl.rollout(plant, start, 25, policy=planner, observe=lambda state: state, parameters=heavier)
    close(path.angle[-1], [math.pi / 2] * 2, 1e-3)


def test_a_call_starts_from_the_rest_of_the_last_plan():
    sim = linear()
    planner = ILQR(sim, effort, STEPS, final_cost=miss, action_range=FREE)
    state = sim.initial_state(x=torch.randn(2, N))
    state, first = sim(state, planner(state)), planner.plan
    close(planner(state, iterations=0), first.path.actions[1])
    planner.plan, pushed = first, state.replace(x=state.x + 1)
    close(planner(pushed, iterations=0), first.path.actions[1] + first.gains[1].sum(2))
    assert not planner(sim.initial_state(x=torch.ones(3, N)), iterations=0).any()
    planner.plan = first
    planner.reset()
    assert not planner(state, iterations=0).any()


@pytest.mark.slow
def test_a_free_body_turns_half_round(tmp_path):
    motors = "".join(f'<motor joint="j" gear="0 0 0 {gear}" ctrlrange="-1 1"/>' for gear in ("1 0 0", "0 1 0", "0 0 1"))
    body = '<body><freejoint name="j"/><geom type="box" size=".1 .15 .2"/></body>'
    (tmp_path / "box.xml").write_text(f"<mujoco><worldbody>{body}</worldbody><actuator>{motors}</actuator></mujoco>")
    sim = Articulated(tmp_path / "box.xml", timestep=0.05, gravity=[0, 0, 0], **DOUBLE)
    goal = torch.nn.functional.normalize(torch.tensor([0.1, 1, -2, 1], **DOUBLE), dim=0)

    def arrival(state):
        return 1000 * (1 - (state.qpos[:, 3:] @ goal) ** 2) + 100 * state.qvel.square().sum(1)

    plan = ILQR(sim, lambda state, action: 0.01 * action.square().sum(1), 60, final_cost=arrival).solve(
        sim.initial_state()
    )
    assert plan.is_converged.all()
    assert (plan.path.qpos[-1, 0, 3:] @ goal).abs() > 0.9999


@pytest.mark.parametrize(
    ("built", "solved", "message"),
    [
        ({"sim": "robot.xml"}, {}, "takes a simulator"),
        ({"cost": 3}, {}, "cost must be a function"),
        ({"horizon": 0}, {}, "horizon must be at least 1"),
        ({"action_range": (1, -1)}, {}, "No action lies from"),
        ({"tolerance": -1}, {}, "tolerance must be"),
        (
            {"cost": lambda state, action: action.sum()},
            {},
            r"one number for each state of its batch, \(3,\), not shape \(\)",
        ),
        ({"cost": lambda state, action: action.detach().sum(1)}, {}, "cost has no gradient"),
        ({"cost": lambda state, action: action.sum(1).log()}, {}, "first guess is not finite at step 0"),
        ({"final_cost": lambda state: state.x.sum(1).sqrt()}, {}, "gradient of final_cost is not finite at step 3"),
        ({}, {"state": torch.zeros(1, N)}, "observe=lambda state: state"),
        ({}, {"actions": torch.zeros(3, M)}, r"\(horizon, batch, action_size\) = \(3, 1, 2\)"),
        ({}, {"actions": torch.full((3, 1, M), math.nan)}, "action at step 0 is not finite"),
        ({}, {"goal": torch.zeros(3, 1, 2)}, r"\(horizon \+ 1, batch, k\) = \(4, 1, k\)"),
        ({}, {"parameters": {"mass": 1}}, "Unknown parameter 'mass'"),
    ],
)
def test_bad_input_is_named(built, solved, message):
    sim = linear()
    with pytest.raises((TypeError, ValueError, dl.SimulationError), match=message):
        ILQR(**{"sim": sim, "cost": effort, "horizon": 3} | built).solve(**{"state": sim.initial_state()} | solved)

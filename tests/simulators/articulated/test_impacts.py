"""The gradient that follows the trend, beside lines fitted to MuJoCo's outcomes."""

import itertools
import pickle

import mujoco
import numpy as np
import pytest
import torch

import difflab as dl
from benchmarks import impact_tasks
from benchmarks import impacts as judge
from benchmarks.impact_scenes import FAMILIES, Scene, draw_scene
from difflab.simulators import Articulated
from tests.contract import assert_modes_agree

DOUBLE = {"dtype": torch.float64}
BALL = """<mujoco><option gravity="0 0 {gravity}"/><worldbody><geom type="plane" size="1 1 1"/><body pos="0 0 0.05">
  <joint type="slide" axis="0 0 1"/><geom size="0.05" priority="1" solref="{solref}"/></body></worldbody></mujoco>"""
STOP = """<mujoco><option gravity="0 0 {gravity}"/><worldbody><body>
  <joint type="slide" axis="0 0 1" range="0 9" solreflimit="{solref}"/><geom size="0.05"/>
</body></worldbody></mujoco>"""


def ball(text=BALL, solref="0.02 1", gravity=-9.81):
    return mujoco.MjModel.from_xml_string(text.format(solref=solref, gravity=gravity))


def over_trend(scene):
    """Each gradient, over the slope of a line through MuJoCo's outcomes, however tall their teeth are."""
    changes = scene.span * np.linspace(-1, 1, 200)
    return judge.find_slopes(scene) / np.polyfit(changes, [judge.run_mujoco(scene, x)[0] for x in changes], 1)[0]


def rebound(m, varied, entry, span):
    """For the height long after a bounce."""
    scene = Scene(m, np.array([0.1]), np.array([-1.3]), np.zeros(0), 300, varied, entry, span, 0)
    return over_trend(scene)


def gradients(robot, start, steps, **options):
    leaves = {name: getattr(start, name).clone().requires_grad_() for name in ("qpos", "qvel")}
    path = dl.rollout(robot, start.replace(**leaves), steps, **options)
    return path, torch.cat(torch.autograd.grad(path.qpos[-1].sum(), list(leaves.values())), 1)


def tossed(scene, batch=3, **options):
    robot = Articulated(scene.model, **DOUBLE | options)
    qvel = scene.qvel + 0.1 * np.random.default_rng(0).normal(size=(batch, len(scene.qvel)))
    return robot, robot.initial_state(qpos=scene.qpos, qvel=qvel)


@pytest.mark.parametrize("text", [BALL, pytest.param(STOP, marks=pytest.mark.slow)], ids=["floor", "limit"])
@pytest.mark.parametrize("solref", ["0.02 1", "0.02 0.25", "-3000 0"])
def test_a_bounce_has_the_slope_of_its_trend(text, solref):
    for varied, span in ("qpos", 0.06), ("qvel", 0.4):
        assert abs(rebound(ball(text, solref, gravity=0), varied, (0,), span) - 1).max() < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "name", "row"), [(BALL, "geom_solref", 1), (STOP, "jnt_solref", 0)], ids=["floor", "limit"]
)
@pytest.mark.parametrize(
    ("solref", "column", "span"),
    [
        *(("0.02 1", 0, 0.004), ("0.02 1", 1, 0.1), ("0.02 0.5", 0, 0.004), ("0.02 0.4", 1, 0.08)),
        *(("0.02 0.1", 1, 0.03), ("-3000 -10", 0, 600), ("-3000 -10", 1, 3), ("-10000 0", 0, 2000)),
    ],
)
def test_so_it_has_to_its_softness(text, name, row, solref, column, span):
    ratios = rebound(ball(text, solref, gravity=0), name, (row, column), span)
    assert ratios.min() > 0
    assert ratios.mean() == pytest.approx(1, abs=0.3)


def judged(family):
    cases = itertools.islice(judge.draw_cases(family), 8)
    return np.concatenate([judge.find_slopes(case.scene) / case.trend for case in cases])


@pytest.mark.slow
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "Pushes"])
def test_the_judges_first_scenes(family):
    ratios = judged(family)
    assert (ratios > 0).mean() > 0.9
    assert np.median(abs(ratios - 1)) < 0.3


@pytest.mark.slow
def test_the_chatter_of_a_pushed_body_does_not_blow_the_gradient_up():
    """Secants through all of it would give a million times the trend."""
    assert abs(judged("Pushes")).max() < 100


@pytest.mark.slow
@pytest.mark.parametrize("friction", [0, 0.001])
def test_a_box_that_tumbles_on_ice_glides_as_in_flight(friction):
    """A thin pyramid is very stiff, so the last substep's forces are huge until its search has converged."""
    m = mujoco.MjModel.from_xml_string(f"""<mujoco><default><geom friction="{friction}"/></default><worldbody>
      <geom type="plane" size="1 1 1"/><body pos="0 0 0.04"><freejoint/><geom type="box" size="0.05 0.04 0.03"/></body>
    </worldbody></mujoco>""")
    box, steps = Articulated(m, **DOUBLE), 120
    qvel = torch.tensor(np.random.default_rng(0).normal(size=(128, 6)), requires_grad=True)
    end = dl.rollout(box, box.initial_state(qvel=qvel), steps).qpos[-1]
    (gradient,) = torch.autograd.grad(end[:, :3].sum(), qvel)
    assert gradient.abs().max() < 2 * steps * box.dt


@pytest.mark.slow
@pytest.mark.parametrize("name", impact_tasks.TASKS)
def test_descent_solves_a_task_from_random_starts(name):
    task = impact_tasks.TASKS[name]
    assert task.succeeds(impact_tasks.descend(task, task.draw_starts(seed=2), "trend")).float().mean() >= 0.9


@pytest.mark.parametrize(("height", "steps", "tolerance"), [(1.0, 50, 0), (-3.7e-4, 50, 0.01)], ids=["flight", "rest"])
def test_without_an_impact_it_is_the_exact_gradient(height, steps, tolerance):
    robots = [Articulated(ball(), impacts=impacts, **DOUBLE) for impacts in ("trend", "exact")]
    trend, exact = (gradients(robot, robot.initial_state(qpos=[height]), steps)[1] for robot in robots)
    torch.testing.assert_close(trend, exact, rtol=tolerance, atol=0)


def test_a_timestep_that_is_too_long_for_a_contact_leaves_its_slopes_exact():
    robots = [Articulated(ball(), timestep=0.01, impacts=impacts, **DOUBLE) for impacts in ("trend", "exact")]
    trend, exact = (gradients(robot, robot.initial_state(qpos=[0.3]), 30)[1] for robot in robots)
    torch.testing.assert_close(trend, exact)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Tossed boxes", "Joint limits", "A hopper's landing"])
def test_values_are_the_same_and_so_is_the_gradient_however_the_steps_are_taken(family, device):
    scene = draw_scene(family, 0)
    (robot, start), steps = tossed(scene, device=device), scene.steps
    path, whole = gradients(robot, start, steps)
    exact_path, exact = gradients(*tossed(scene, impacts="exact", device=device), steps)
    assert torch.equal(path.qvel, exact_path.qvel)
    assert torch.equal(path.qvel, dl.rollout(robot, start, steps).qvel)
    assert not torch.allclose(whole, exact, rtol=0.1)
    torch.testing.assert_close(gradients(robot, start, steps, checkpoint=7)[1], whole)
    state, product = start, torch.eye(whole.shape[1], **DOUBLE, device=device)
    for _ in range(steps):
        product = dl.linearise(robot, state)[0] @ product
        state = pickle.loads(pickle.dumps(robot(state)))
    torch.testing.assert_close(product[:, : len(scene.qpos)].sum(1), whole)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_tangents_agree_with_gradients(seed):
    scene = draw_scene("Feet", seed)
    robot, start = tossed(scene)

    def end(given):
        parameters = {name: given[name] for name in ("geom_solref", "jnt_solimp", "geom_friction")}
        return dl.rollout(robot, start.replace(qvel=given["qvel"]), scene.steps, parameters=parameters).qpos[-1]

    names = "geom_solref", "jnt_solimp", "geom_friction"
    assert_modes_agree(end, {"qvel": start.qvel} | {name: getattr(robot, name) for name in names})


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 40], ids=["whole", "islands"])
def test_bodies_that_never_meet_have_the_gradients_that_they_have_alone(count):
    def gradient(heights):
        bodies = (f'<body pos="{k} 0 {z}"><freejoint/><geom size="0.05"/></body>' for k, z in enumerate(heights))
        text = f'<mujoco><worldbody><geom type="plane" size="1 1 1"/>{"".join(bodies)}</worldbody></mujoco>'
        robot = Articulated(
            mujoco.MjModel.from_xml_string(text), geom_solref=[[0.02, 0.3]] * (len(heights) + 1), **DOUBLE
        )
        return gradients(robot, robot.initial_state(), 150)[1][0, 2 : 7 * len(heights) : 7]

    heights = np.linspace(0.15, 0.3, count)
    torch.testing.assert_close(gradient(heights)[[0, -1]], torch.cat([gradient(heights[[k]]) for k in (0, -1)]))


@pytest.mark.slow
def test_a_long_chain_has_the_trend_of_its_limit():
    """It takes the articulated-body algorithm."""
    link = '<body pos="0.02 0 0"><joint type="slide" stiffness="100" armature="1"/><geom size="0.01" contype="0"/>'
    chain = STOP.replace('<geom size="0.05"/>', '<geom size="0.05" contype="0"/>' + link * 25 + "</body>" * 25)
    m = ball(chain, "0.02 0.3", gravity=0)
    scene = Scene(m, np.r_[0.1, np.zeros(25)], np.r_[-1.3, np.zeros(25)], np.zeros(0), 150, "qpos", (0,), 0.03, 0)
    assert abs(over_trend(scene) - 1).max() < 0.3


@pytest.mark.slow
def test_gradcheck_judges_the_exact_gradient_and_says_so():
    robot = Articulated(ball(), **DOUBLE)
    start = robot.initial_state(qpos=[0.003], qvel=[-1.1])
    with pytest.warns(UserWarning, match='exact derivative of Articulated, as with impacts="exact"'):
        dl.gradcheck(robot, start, 10)
    assert robot.impacts == "trend"
    with pytest.raises(dl.GradientError, match='Build it with impacts="exact"'):
        dl.gradcheck(lambda qpos: dl.rollout(robot, start.replace(qpos=qpos), 10).qpos[-1], start.qpos)


def test_a_second_derivative_and_an_unknown_setting_are_refused():
    robot = Articulated(ball(), **DOUBLE)
    with pytest.raises(RuntimeError, match='Pass impacts="exact"'):
        torch.func.hessian(lambda qpos: robot(robot.initial_state(qpos=qpos)).qpos.square().sum())(
            torch.zeros(1, **DOUBLE)
        )
    with pytest.raises(ValueError, match="trend"):
        Articulated(ball(), impacts="smooth")

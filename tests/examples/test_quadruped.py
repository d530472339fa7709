from pathlib import Path

import pytest
import torch

import difflab as dl
from difflab.examples import quadruped
from difflab.examples._legged import FEET, PUSH, PUSH_STEPS, TRUNK, Legged
from tests.helpers import close

PLAIN = Path(quadruped.__file__).parent / "data" / "quadruped.xml"


def test_the_feet_are_the_lowest_geom_of_each_leg():
    robot = Legged.load(PLAIN)
    assert (robot.model.geom_size[robot.feet, 0] == 0.025).all()
    assert robot.rest(*FEET[4:8]).view(4, 3)[:, :2].sign().tolist() == [[-1, -1], [-1, 1], [1, -1], [1, 1]]


@pytest.mark.parametrize(
    ("old", "new", "why"),
    [
        ('<position joint="rear_left_knee"/>', '<motor joint="rear_left_knee"/>', "a <position> servo"),
        ('qpos="0 0 0.285', 'qpos="0 0 0.5', "must stand on four feet"),
    ],
)
def test_a_robot_that_does_not_suit_is_refused(old, new, why, tmp_path):
    (path := tmp_path / "robot.xml").write_text(PLAIN.read_text().replace(old, new))
    with pytest.raises(ValueError, match=why):
        Legged.load(path)


@pytest.mark.slow
def test_training_sees_what_mujoco_shows_and_is_pushed():
    robot = Legged.load(PLAIN)
    sim, home, seen = robot.simulator(), torch.tensor(robot.standing.ctrl), []
    run = robot.play(lambda own: seen.append(own) or home[None], torch.zeros(3, 1, 0), 0)
    state = sim.initial_state(qpos=run["qpos"][1], qvel=run["qvel"][1])
    close(sim.observe(state), seen[2], 1e-5)
    close(sim.measure(state).sensor(*TRUNK, *FEET), torch.cat([run["trunk"], run["feet"]], 2)[1], 1e-5)
    path = dl.rollout(
        sim, sim.initial_state(16, qpos=robot.standing.qpos), PUSH_STEPS, actions=home.expand(PUSH_STEPS, 1, -1)
    )
    jolts = path.qvel[:, :, :2].diff(dim=0).abs().amax((1, 2))
    assert jolts.argmax() == PUSH_STEPS // 2
    assert jolts.max() > PUSH / 2


@pytest.mark.slow
def test_it_learns_to_follow_commands(run):
    result = run("quadruped", "--iterations", 150, "--no-video")
    assert result["initial_metrics"]["speed_error"] > 0.4
    assert result["metrics"]["speed_error"] < 0.15
    assert result["metrics"]["least_foot_lift"] > 0.02

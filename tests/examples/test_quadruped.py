from pathlib import Path

import pytest
import torch

from difflab.examples import quadruped
from difflab.examples._legged_plant import play
from difflab.simulators import Legged
from tests.helpers import close

PLAIN = Path(quadruped.__file__).parent / "data" / "quadruped.xml"


@pytest.mark.slow
def test_mujoco_shows_the_policy_what_training_does_and_pushes_it():
    robot, seen = Legged(PLAIN, push_interval=0.2), []
    home = robot.keyframe_action("stance")
    run = play(robot, Legged.mujoco_model(PLAIN), lambda own: seen.append(own) or home[None], torch.zeros(9, 1, 0), 0)
    close(robot.observe(robot.initial_state(qpos=run["qpos"][1], qvel=run["qvel"][1])), seen[2], 1e-5)
    assert run["qvel"][:, 0, :2].diff(dim=0).norm(dim=1).argmax() == 4


@pytest.mark.slow
def test_it_learns_to_follow_commands(run):
    result = run("quadruped", "--iterations", 150, "--no-video")
    assert result["initial_metrics"]["speed_error"] > 0.4
    assert result["metrics"]["speed_error"] < 0.15
    assert result["metrics"]["least_foot_lift"] > 0.02
    assert result["metrics"]["least_foot_flight"] > 0.2

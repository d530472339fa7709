import math
import random

import imageio.v3 as imageio
import numpy as np
import pytest
import torch

import difflab as dl
from difflab.controllers import load_policy
from difflab.simulators import MassSpring


def test_the_triangle_reaches_its_area(run, device):
    result = run("triangle", "--no-video", "--device", device)
    (ax, ay), (bx, by) = np.diff(np.load(result["folder"] / "trajectory.npz")["x"][-1], axis=0)
    assert abs(ax * by - ay * bx) / 2 == pytest.approx(0.2, abs=1e-3)


def walked(result):
    """From the saved positions alone: body lengths in all, and in the second half."""
    x = np.load(result["folder"] / "trajectory.npz")["x"][..., 0]
    along = x.mean(1) / np.ptp(x[0])
    return along[-1] - along[0], along[-1] - along[len(along) // 2]


def test_the_walker_walks_and_its_policy_works_in_another_program(run, device):
    result = run("mass-spring", "--no-video", "--device", device)
    whole, late = walked(result)
    assert whole == pytest.approx(result["metrics"]["body_lengths"], rel=1e-4)
    assert whole >= 1.5
    assert result["reached_target"]
    assert late >= whole / 3
    assert result["metrics"]["after_20_iterations"]["body_lengths"] > result["initial_metrics"]["body_lengths"]
    robot = MassSpring.from_scene("walker", device=device)
    path = dl.rollout(robot, robot.initial_state(), 682, policy=load_policy(result["folder"]).to(device))
    saved = torch.from_numpy(np.load(result["folder"] / "trajectory.npz")["x"])
    torch.testing.assert_close(path.x[:, 0].cpu(), saved)


def test_a_robot_that_falls_along_x_has_not_learned_to_walk(run, tmp_path):
    scene = tmp_path / "falling.toml"
    scene.write_text(
        'format = 1\nsimulator = "mass-spring"\npoints = [[0.0, 9.0], [0.1, 9.0]]\nsprings = [[0, 1]]\n'
        "actuation = 0.1\nstiffness = 100.0\ngravity = [9.0, 0.0]\n"
    )
    result = run("mass-spring", "--scene", scene, "--steps", 171, "--iterations", 2, "--no-video")
    assert result["metrics"]["body_lengths"] > 1
    assert not result["reached_target"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "scene"),
    [("mass-spring", scene) for scene in ("crawler", "wheel", "quadruped")]
    + [("rigid-body", scene) for scene in ("strider", "inchworm")],
)
def test_the_other_robots_walk(run, example, scene):
    whole, late = walked(run(example, "--scene", scene, "--no-video"))
    assert whole >= 1
    assert late >= whole / 3


@pytest.mark.parametrize("example", ["electric", pytest.param("steer", marks=pytest.mark.slow)])
def test_the_error_on_unseen_goals_falls_fivefold(run, example):
    result = run(example, "--no-video")
    assert result["metrics"]["error"] <= result["initial_metrics"]["error"] / 5


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 10))])
def test_billiards_pots_a_moved_goal_from_a_moved_cue(run, seed):
    draw, is_mirrored = random.Random(seed), seed % 2
    cue, height = draw.uniform(0.4, 0.6), draw.uniform(0.7, 0.85)
    goal = 0.9, 1 - height if is_mirrored else height
    result = run("billiards", "--cue", 0.1, cue, "--goal", *goal, "--no-video")
    x = np.load(result["folder"] / "trajectory.npz")["x"]
    corner = 1 + (np.argmin if is_mirrored else np.argmax)(x[0, 1:, 1])
    assert math.dist(x[-1, corner], goal) / 0.03 == pytest.approx(result["metrics"]["miss"], abs=1e-3)
    assert result["metrics"]["miss"] <= min(1, result["metrics"]["miss_of_best_start"])


@pytest.mark.parametrize(
    "words",
    [
        "triangle",
        "electric --steps 20",
        pytest.param("mass-spring --scene quadruped --steps 20", marks=pytest.mark.slow),
        "mass-spring --controller periodic --steps 20",
        *(pytest.param(words, marks=pytest.mark.slow) for words in ("steer", "billiards", "rigid-body --steps 40")),
    ],
)
def test_the_video_moves(run, words):
    video = imageio.imread(run(*words.split(), "--iterations", 3)["folder"] / "video.mp4")
    assert np.abs(video[0].astype(int) - video[-1]).max() > 50

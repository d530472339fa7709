import functools
import json

import imageio.v3 as imageio
import numpy as np
import pytest
import torch

from benchmarks.planning import OnMujoco
from difflab import cli
from difflab.examples import mpc
from tests.helpers import close


@pytest.mark.slow
def test_both_robots_reach_their_targets(run):
    result = run("mpc", "--no-video")
    assert result["reached_target"]
    assert result["metrics"]["cheetah"]["speed"] > 3


def test_a_short_run_misses_and_resume_draws_it_again(run, capsys, monkeypatch):
    result = run("mpc", "--task", "cart-pole", "--seconds", 0.1)
    assert "Target missed" in capsys.readouterr().out
    assert result["metrics"]["cart-pole"]["upright_from"] is None
    (result["folder"] / "video.mp4").unlink()
    monkeypatch.delattr(mpc, "control")
    cli.main(["resume", str(result["folder"])])
    assert json.loads((result["folder"] / "result.json").read_text())["metrics"] == result["metrics"]
    for name in ("control.png", "video.mp4"):
        assert imageio.imread(result["folder"] / name, index=0).std() > 10


def test_no_time_is_refused(run):
    with pytest.raises(SystemExit, match="--seconds must be"):
        run("mpc", "--seconds", 0)


@pytest.mark.parametrize(
    ("steps", "speed", "pitch", "is_reached"),
    [(200, 3.1, 1, True), (200, 2.9, 0, False), (199, 5, 0, False), (200, 5, 2, False)],
)
def test_the_cheetah_must_run_fast_for_long_enough_on_its_feet(steps, speed, pitch, is_reached):
    qpos = np.zeros((steps + 1, 9))
    qpos[:, 0], qpos[50, 2] = speed * mpc.DT * np.arange(steps + 1), pitch
    assert mpc.Cheetah().judge(qpos)[1] == is_reached


def test_a_pole_that_falls_again_has_not_stayed_up():
    qpos = np.zeros((201, 2))
    qpos[:20, 1], qpos[20:, 1] = np.pi, 2 * np.pi
    assert mpc.CartPole().judge(qpos)[:2] == ({"upright_from": 1.0, "last_degrees": 0}, True)
    qpos[150, 1] = 0.1
    assert not mpc.CartPole().judge(qpos)[1]


def test_mujocos_differences_give_the_same_control():
    problem, options = mpc.CartPole(), mpc.Options(seconds=0.15)
    ours, theirs = (
        mpc.control(problem, options),
        mpc.control(problem, options, functools.partial(OnMujoco, problem.plant)),
    )
    close(torch.tensor(ours["qpos"]), theirs["qpos"], 1e-5)

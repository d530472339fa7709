import itertools
import sys

import pytest
import torch

import difflab as dl
from difflab.controllers import load_policy
from difflab.examples import manipulation
from difflab.examples._meta_world import PLACES, PROBLEMS, SEEN, STATE, episode
from difflab.examples._sawyer import Sawyer, SawyerPolicy
from tests.helpers import close


@pytest.fixture
def metaworld():
    return pytest.importorskip("metaworld")  # it pins another MuJoCo, so no extra can install it


def test_a_missing_package_gets_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "metaworld", None)
    with pytest.raises(ImportError, match="pip install --no-deps metaworld"):
        manipulation.Manipulation(manipulation.Options())


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_policy_sees_and_moves_as_in_meta_world(name, metaworld):
    """The robot is built for one goal, and runs another."""
    problem, steps = PROBLEMS[name], 25
    with problem.environment(1) as (env, goals):
        sawyer = Sawyer(problem, env, dtype=torch.float64)
        policy = SawyerPolicy(sawyer, hidden=(16,)).double()
        policy.actor.layers[-1].weight.data.mul_(30)
        episodes = itertools.islice(episode(env, goals[7], policy.for_meta_world()), steps)
        expected = torch.stack([torch.tensor(env.unwrapped._get_obs())[SEEN] for _ in episodes])
    start = {field: rows[7] for field, rows in problem.draw_starts(range(1, 2)).items()}
    state = sawyer.sim.initial_state(**{field: start[field] for field in STATE})
    path = dl.rollout(sawyer.sim, state, steps, policy=policy, parameters={field: start[field] for field in PLACES})
    assert (expected[-1, :3] - expected[0, :3]).norm() > 0.01
    close(sawyer.scenes_of(path).seen()[1:, 0], expected, 5e-3)


@pytest.mark.slow
def test_training_takes_no_step_of_meta_world(metaworld, monkeypatch):
    monkeypatch.delattr(metaworld.sawyer_xyz_env.SawyerXYZEnv, "step")
    monkeypatch.setattr(metaworld.sawyer_xyz_env.SawyerMocapBase, "step", None, raising=False)
    experiment = manipulation.Manipulation(manipulation.Options(task="reach-v3", batch=2))
    first, *_, last = experiment.trainer.train(10, progress=False)
    assert last < first


@pytest.mark.slow
def test_the_saved_policy_opens_a_window_in_meta_world(run, metaworld):
    result = run("manipulation", "--task", "window-open-v3", "--iterations", 60, "--batch", 16, "--no-video")
    assert result["initial_metrics"]["success_rate"] == 0
    assert PROBLEMS["window-open-v3"].success_rate(load_policy(result["folder"]), seed=99) >= 0.8

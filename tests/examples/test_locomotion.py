import json

import gymnasium
import imageio.v3 as imageio
import numpy as np
import pytest
import torch

import difflab as dl
from difflab import cli, storage
from difflab.controllers import load_policy
from difflab.controllers.tasks import centre_of_mass
from difflab.examples import co_design, locomotion
from difflab.examples._gymnasium_robots import PROBLEMS
from difflab.examples._running import RECIPES, Running, robot_for
from difflab.simulators import MassSpring
from tests.examples.test_processes import torchrun
from tests.helpers import close

BRIEF = "--task", "Hopper-v5", "--batch", 4, "--horizon", 8


@pytest.mark.parametrize("name", PROBLEMS)
def test_a_task_sees_and_ends_as_gymnasium_does(name):
    problem, endings = PROBLEMS[name], 0
    with problem.environments(1) as (env,):
        robot, task = robot_for(env.unwrapped.model, env.unwrapped.dt, RECIPES[name]), Running(problem, RECIPES[name])
        assert robot.dt == pytest.approx(env.unwrapped.dt)
        env.reset(seed=0), env.action_space.seed(0)
        for _ in range(300):
            seen, _, terminated, _, _ = env.step(env.action_space.sample())
            state = robot.initial_state(qpos=env.unwrapped.data.qpos, qvel=env.unwrapped.data.qvel)
            close(problem.observe(state)[0], seen, 1e-5)
            has_toppled = abs(seen[1]) > np.pi / 2 if problem.is_planar else (seen[2:4] ** 2).sum() > 0.5
            assert task.ends_episode(robot, state).item() == (terminated or has_toppled)
            if terminated:
                endings, _ = endings + 1, env.reset()
    assert endings or name == "HalfCheetah-v5"


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_defaults_stay_within_a_million_steps(name):
    options = locomotion.Options(task=name)
    assert 990_000 < (options.iterations + 1) * options.batch * options.horizon <= 1_000_000


def test_the_score_is_that_of_the_saved_policy_in_gymnasium(run):
    result = run("locomotion", *BRIEF, "--iterations", 3, "--no-video")
    policy, env, total = load_policy(result["folder"]), gymnasium.make("Hopper-v5"), 0
    for episode in range(20):
        (seen, _), is_over = env.reset(seed=episode), False
        while not is_over:
            seen, reward, terminated, truncated, _ = env.step(policy(torch.tensor(seen[None]))[0].detach().numpy())
            total, is_over = total + reward, terminated or truncated
    assert result["metrics"]["return"] == pytest.approx(total / 20, rel=0.01)
    assert (result["metrics"]["environment_steps"], result["initial_metrics"]["environment_steps"]) == (4 * 4 * 8, 0)
    assert imageio.imread(result["folder"] / "loss.png").std() > 10


def test_the_policy_that_scored_best_on_the_way_is_kept_and_resumed(run, monkeypatch):
    def peaked(self):
        updates = int(self.policy.normaliser.count) // (4 * 8)
        return {"return": -abs(updates - 2), "environment_steps": self.trainer.environment_steps}

    monkeypatch.setattr(locomotion.Locomotion, "measure_on_the_way", peaked)
    monkeypatch.setattr(locomotion.Locomotion.measure, "__defaults__", (1, 0))
    folder = run("locomotion", *BRIEF, "--iterations", 4, "--no-video")["folder"]
    assert load_policy(folder).normaliser.count == 2 * 4 * 8
    cli.main(["resume", str(folder)])
    assert load_policy(folder).normaliser.count == 2 * 4 * 8


def test_two_bodies_that_hardly_move_reach_no_target():
    race = co_design.CoDesign(co_design.Options(candidates=1))
    assert not race.verdict({}, {"body_lengths": 0.02, "fixed_body_lengths": 0.01})[0]
    assert race.verdict({}, {"body_lengths": 4.0, "fixed_body_lengths": 3.0})[0]


@pytest.mark.slow
def test_an_interrupted_run_resumes_to_the_same_weights(run, tmp_path, monkeypatch):
    options = *BRIEF, "--iterations", 40, "--no-video"
    whole, loss = run("locomotion", *options), locomotion.Locomotion.loss

    def interrupted(self, generator):
        if self.trainer.environment_steps == 35 * 32:
            raise KeyboardInterrupt
        return loss(self, generator)

    with monkeypatch.context() as patch:
        patch.setattr(locomotion.Locomotion, "loss", interrupted)
        with pytest.raises((KeyboardInterrupt, SystemExit)):
            run("locomotion", *options, out="stopped")
    cli.main(["resume", str(tmp_path / "stopped")])
    resumed = json.loads((tmp_path / "stopped" / "result.json").read_text())
    assert (resumed["losses"], resumed["metrics"]) == (whole["losses"], whole["metrics"])


@pytest.mark.slow
def test_two_processes_train_one_policy_and_one_resumes_it(tmp_path):
    done = torchrun("run", "locomotion", *BRIEF, "--iterations", 5, "--no-video", "--out", tmp_path / "two")
    assert done.stdout.count("Results are in") == 1, done.stderr
    kept = storage.load_tree(tmp_path / "two" / "checkpoint.safetensors", "checkpoint", 1)["optimisation"]
    assert kept["latest"]["policy.normaliser.count"] == 5 * 4 * 8
    assert load_policy(tmp_path / "two").normaliser.count == kept["best"]["policy.normaliser.count"]
    first, second = (part["cohort"]["fields"]["qpos"] for part in kept["companion"]["episodes"])
    assert first.shape == second.shape == (2, 6)
    assert not torch.equal(first, second)
    cli.main(["resume", str(tmp_path / "two")])


@pytest.mark.slow
def test_the_cheetah_learns_to_run(run):
    assert run("locomotion", "--no-video")["metrics"]["return"] > 5000


def test_a_learned_body_keeps_its_mass_and_strength_and_walks_from_its_files(run):
    result = run("co-design", "--iterations", 4, "--batch", 1, "--candidates", 2, "--no-video")
    shipped, learned = MassSpring.from_scene("walker"), MassSpring.from_scene(result["folder"] / "body.toml")
    strengths = (robot.stiffness * robot.actuation * robot.rest_length for robot in (learned, shipped))
    close(*strengths, 1e-5)
    close(learned.mass, shipped.mass)
    growth = learned.rest_length / shipped.rest_length
    assert 1 / co_design.MOST_GROWTH < growth.min() < 1.01 * growth.min() < growth.max() < co_design.MOST_GROWTH
    path = dl.rollout(learned, learned.initial_state(), co_design.STEPS, policy=load_policy(result["folder"]))
    start, end = centre_of_mass(learned, path.x[[0, -1], 0])[:, 0].detach() / shipped.width
    assert float(end - start) == pytest.approx(result["metrics"]["body_lengths"], abs=0.05)


@pytest.mark.slow
def test_a_learned_body_goes_a_fifth_further(run):
    assert run("co-design", "--no-video")["reached_target"]

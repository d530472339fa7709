import pickle
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import difflab as dl
from difflab.controllers import FollowPath, Steer, Walk
from difflab.controllers.gym import Env, VectorEnv
from difflab.simulators import Electric, MassSpring
from tests.controllers.drifting import Stay, by_hand, drifter
from tests.helpers import close


@pytest.mark.filterwarnings("error::UserWarning:gymnasium")
@pytest.mark.parametrize(
    "build",
    [
        lambda device: (MassSpring.from_scene("walker", device=device), Walk(20)),
        lambda device: (Electric(dtype=torch.float64, device=device), FollowPath(20)),
    ],
)
def test_gymnasium_accepts_it(device, build):
    check_env(Env(*build(device)), skip_render_check=True)


def test_the_return_is_minus_the_loss_of_the_same_actions():
    sim, task = MassSpring.from_scene("walker", dtype=torch.float64), Steer(25, speed=0.1, interval=10, shove=0)
    env, actions = Env(sim, task), torch.rand(25, 1, sim.action_size, dtype=torch.float64)
    first, _ = env.reset(seed=3)
    seen, rewards, terminated, truncated, _ = zip(*(env.step(action[0].numpy()) for action in actions), strict=True)
    goal = torch.tensor(np.stack([first, *seen[:-1]]))[:, None, -1:]
    cost = task.cost(sim, dl.rollout(sim, sim.initial_state(), 25, actions=actions, every=10), goal)
    np.testing.assert_allclose(np.array(rewards)[[9, 19, 24]], -cost[:, 0])
    assert (np.count_nonzero(rewards), any(terminated), truncated.index(True)) == (3, False, 24)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(actions[0, 0].numpy())


def test_a_vector_behaves_as_gymnasiums_own_over_single_environments():
    sim, task = MassSpring.from_scene("walker"), Walk(4, shove=0)
    ours, theirs = VectorEnv(sim, task, 3), gymnasium.vector.SyncVectorEnv([lambda: Env(sim, task)] * 3)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    ours, theirs = map(gymnasium.wrappers.vector.RecordEpisodeStatistics, (ours, theirs))
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    for _ in range(11):
        actions = ours.action_space.sample()
        for actual, expected in zip(ours.step(actions)[:4], theirs.step(actions)[:4], strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-6)
            assert actual.dtype == expected.dtype
    np.testing.assert_allclose(ours.return_queue, theirs.return_queue, atol=1e-6)


def test_a_seed_decides_the_goals_and_each_environment_gets_its_own():
    env = VectorEnv(Electric(), FollowPath(5), 2)
    first, other, again = (env.reset(seed=seed)[0] for seed in (1, 2, 1))
    assert (first == again).all()
    assert (first != other).any()
    assert (first[0] != first[1]).any()
    with pytest.raises(ValueError, match="takes 8 numbers"):
        env.step(np.zeros((2, 7)))


class StayFrom(Stay):
    def start(self, sim, batch, generator):
        return sim.initial_state(batch, x=[0.2])


@pytest.mark.parametrize("interval", [1, 3])
def test_environments_end_and_reset_alone_as_gymnasiums_own_do(interval):
    sim, task, ks = drifter(), StayFrom(14, [], interval), [1.0, 1.2, 1.5, 1e6]
    keywords = {"on_divergence": "end"}
    ours = VectorEnv(sim, task, 4, parameters={"k": ks}, **keywords)
    theirs = gymnasium.vector.SyncVectorEnv([lambda k=k: Env(sim, task, parameters={"k": k}, **keywords) for k in ks])
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0])
    actions, found = 0.2 * np.random.default_rng(0).random((40, 4, 1)) - 0.2, []
    for step, action in enumerate(actions):
        if step == 30:
            mask = np.array([False, True, False, False])
            np.testing.assert_allclose(*(envs.reset(options={"reset_mask": mask})[0] for envs in (ours, theirs)))
        found.append(ours.step(action))
        *expected, info = theirs.step(action)
        for pair in zip(found[-1][:4], expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-12, atol=1e-12)
        np.testing.assert_equal(found[-1][4], info)
    _, rewards, terminated, truncated, infos = zip(*found, strict=True)
    assert np.any(terminated, 0).tolist() == [False, True, True, True]
    assert np.flatnonzero(np.array(truncated)[:, 0]).tolist() == [13, 28]
    assert any("diverged" in info for info in infos) == (interval == 3)
    script = iter(torch.tensor(actions[:, 2, None]))
    costs, ends = by_hand(task, lambda _: next(script), 0.2, 1.5, 14)
    close(
        torch.tensor(np.array(rewards))[interval - 1 :: interval, 2][: ends.index(True) + 1],
        -costs[: ends.index(True) + 1],
    )


def test_it_renders_the_present_state_and_records_as_gymnasium_expects():
    env = Env(MassSpring.from_scene("walker"), Walk(40), render_mode="rgb_array")
    check_env(env, skip_close_check=True)
    env = gymnasium.wrappers.RenderCollection(env)
    env.reset(seed=0)
    for _ in range(10):
        env.step(np.ones(env.action_space.shape, np.float32))
    first, *_, last = pictures = env.render()
    assert (len(pictures), first.dtype, first.shape) == (11, np.uint8, last.shape)
    assert (first != last)[40:].any(-1).mean() > 0.002
    with pytest.raises(ValueError, match="Choose from: rgb_array"):
        Env(Electric(), Walk(2), render_mode="human")


def test_environments_and_a_trainer_that_the_release_pickled_go_on_as_they_did():
    kept, steps, losses = pickle.loads((Path(__file__).parents[1] / "data/format-1/training.pickle").read_bytes())
    envs, env, trainer = pickle.loads(kept)
    for expected in steps:
        for pair in zip(envs.step(np.eye(2, 8))[:4], expected, strict=True):
            np.testing.assert_allclose(*pair, atol=1e-12)
    assert trainer.train(2, progress=False) == pytest.approx(losses)
    twins = pickle.loads(pickle.dumps(envs)), envs
    np.testing.assert_equal(*(twin.step(np.eye(2, 8)) for twin in twins))
    assert env.reset(seed=0)[0].shape == (5,)

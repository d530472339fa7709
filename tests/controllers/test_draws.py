"""What an episode keeps of the functions and the task that it was drawn from."""

import numpy as np
import pytest
import torch

import difflab as dl
from difflab.controllers import Actor, ActorCritic, Task, Trainer, load_policy
from difflab.controllers.gym import Env


@dl.stage
def show(now, next, p):
    next.x[0] = p.k + 1e-30 * p.action[0]


def shower():
    return dl.Simulator(state={"x": [0.0]}, parameters={"k": 1.0}, stages=[show], action_size=1)


class Watching(Task):
    def __init__(self, steps):
        super().__init__(steps)
        self.seen = []

    def cost(self, sim, path, goal):
        self.seen.append(tuple(path.x[-1, :, 0].tolist()))
        return path.x[1:, :, 0]


def test_values_from_any_source_of_randomness_last_an_episode():
    random = np.random.default_rng(0)
    env, episodes = Env(shower(), Watching(4), parameters=lambda batch, _: {"k": random.random(batch)}), []
    for _ in range(2):
        env.reset()
        episodes.append({float(env.step(np.zeros(1))[0][0]) for _ in range(4)})
    assert list(map(len, episodes)) == [1, 1]
    assert episodes[0] != episodes[1]


class Curriculum(torch.nn.Module):
    def __init__(self, is_learned):
        super().__init__()
        self.k, self.has_begun = torch.nn.Parameter(torch.ones(1), is_learned), False

    def forward(self, batch, generator):
        return {"k": self.k * (torch.rand(batch, generator=generator) if self.has_begun else 1)}

    def train_on(self, task):
        trainer = ActorCritic(shower(), Actor(1, 1), task, batch=2, horizon=2, parameters=self)
        trainer.train(6, progress=False, callback=lambda *_: setattr(self, "has_begun", True))


def test_randomness_may_begin_late():
    Curriculum(is_learned=False).train_on(task := Watching(1))
    assert task.seen[0] == (1, 1)
    assert len(set(task.seen[-6:])) == 6


def test_late_randomness_in_learned_values_is_refused():
    with pytest.raises(ValueError, match="Always draw"):
        Curriculum(is_learned=True).train_on(Watching(1))


def test_an_actor_critic_trains_on_the_task_that_it_has_now():
    trainer = ActorCritic(shower(), Actor(1, 1), first := Watching(8), horizon=4)
    trainer.train(1, progress=False)
    trainer.task, calls = Watching(8), len(first.seen)
    trainer.train(1, progress=False)
    assert (len(first.seen), bool(trainer.task.seen)) == (calls, True)


def test_slips_in_a_task_or_in_loading_get_their_cure(tmp_path):
    class Unbuilt(Task):
        def __init__(self):
            pass

    class Counting(Task):
        def cost(self, sim, path, goal):
            return (path.x[1:, :, 0] > 0).float()

    with pytest.raises(TypeError, match=r"Unbuilt has no steps.*super\(\)"):
        Trainer(shower(), Actor(1, 1), Unbuilt())
    with pytest.raises(RuntimeError, match=r"No gradient leads from the loss.*comparison"):
        Trainer(shower(), Actor(1, 1), Counting(2)).train(1, progress=False)
    with pytest.raises(TypeError, match=r"Pass Actor\(\.\.\.\), not the class"):
        load_policy(tmp_path, Actor)

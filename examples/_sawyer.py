"""Meta-World's arm in difflab: what its policy sees, and how its action drives the robot."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import difflab as dl
from difflab.controllers import Actor
from difflab.examples._meta_world import ACTION_SIZE, OBSERVATION_SIZE, SEEN, Problem
from difflab.simulators import Articulated

_WIDEST = 0.1  # between the claws
_ARRAYS = {"body": "xpos", "geom": "geom_xpos", "site": "site_xpos"}
_MIDDLE = 0.0, 0.7, 0.15  # of the workspace
_NEAR, _FAR = 0.05, 0.15  # the scales of the way to the object, and of other distances


class Scene(NamedTuple):
    """Each is (..., 3), but the opening, which is (..., 1) and from 0 to 1."""

    hand: Tensor
    opening: Tensor
    thing: Tensor
    goal: Tensor
    mocap: Tensor  # which pulls the hand. A policy does not see it.

    def seen(self) -> Tensor:
        return torch.cat(self[:4], -1)


class Sawyer:
    """The robot of one of Meta-World's environments. Its action is the two fingers' controls, and the mocap's place."""

    def __init__(self, problem: Problem, env: Any, **options: Any) -> None:
        self._problem, m = problem, env.model
        counts = {"body": m.nbody, "site": m.nsite, "geom": m.ngeom}
        self._kinds = list(dict.fromkeys(("body", "site", problem.kind)))
        self._counts = [counts[kind] for kind in self._kinds]
        self.sim = Articulated(
            m,
            inputs=("ctrl", "mocap_pos"),
            substeps=env.frame_skip,
            observation=[_ARRAYS[kind] for kind in self._kinds],
            site_pos=m.site_pos,
            **options,
        )
        self.stride, self.bounds = env.action_scale, (tuple(env.mocap_low), tuple(env.mocap_high))

    def scene_of(self, observation: Tensor) -> Scene:
        problem = self._problem
        arrays = dict(zip(self._kinds, torch.unflatten(observation, -1, (-1, 3)).split(self._counts, -2), strict=True))

        def place(kind: str, name: str) -> Tensor:
            return torch.select(arrays[kind], -2, self.sim.index(kind, name))

        opening = (place("body", "leftclaw") - place("body", "rightclaw")).norm(dim=-1, keepdim=True) / _WIDEST
        thing = place(problem.kind, problem.label) + observation.new_tensor(problem.offset)
        goal = place("site", problem.goal_site)
        return Scene(place("body", "hand"), opening.clamp(max=1), thing, goal, place("body", "mocap"))

    def scenes_of(self, path: dl.Trajectory) -> Scene:
        measured = self.sim.measure(path)
        return self.scene_of(torch.cat([getattr(measured, _ARRAYS[kind]).flatten(2) for kind in self._kinds], 2))

    def drive(self, scene: Scene, action: Tensor) -> Tensor:
        """The robot's action, from Meta-World's."""
        mocap = (scene.mocap + self.stride * action[:, :3]).clamp(*map(action.new_tensor, self.bounds))
        return torch.cat([action[:, 3:], -action[:, 3:], mocap], 1)


def _features() -> Tensor:
    """The way to the object, that from it to the goal, the hand's place and its opening, as a matrix on `seen`."""
    hand, opening, thing, goal = torch.eye(len(SEEN)).split([3, 1, 3, 3])
    return torch.cat([(thing - hand) / _NEAR, (goal - thing) / _FAR, hand / _FAR, 2 * opening])


class SawyerPolicy(nn.Module):
    """Drives a `Sawyer` by an `Actor`. That sees differences of places, which it would be slow to find by itself."""

    features: Tensor
    middle: Tensor

    def __init__(self, sawyer: Sawyer, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self._sawyer, self._hidden = sawyer, hidden
        self.register_buffer("features", _features())
        self.register_buffer("middle", torch.tensor([*_MIDDLE, 0.5, *_MIDDLE, *_MIDDLE]))
        self.actor = Actor(len(self.features), ACTION_SIZE, hidden, limit=1)

    def forward(self, observation: Tensor) -> tuple[Tensor, Tensor]:
        """The robot's action, and a penalty that keeps the actor's tanh from going flat."""
        scene = self._sawyer.scene_of(observation)
        action, penalty = self.actor.explore((scene.seen() - self.middle) @ self.features.T, noise=0)
        return self._sawyer.drive(scene, action), penalty

    @torch.no_grad()
    def for_meta_world(self) -> Actor:
        """The same function, from Meta-World's observation to its action. The features go into the first layer."""
        state = copy.deepcopy(self.actor.state_dict())
        spread = torch.eye(OBSERVATION_SIZE).to(self.middle)[SEEN]
        state["layers.0.weight"] = state["layers.0.weight"] @ self.features @ spread
        state |= {"normaliser.mean": self.middle @ spread, "normaliser.variance": spread.new_ones(OBSERVATION_SIZE)}
        with torch.random.fork_rng(devices=[]):
            actor = Actor(OBSERVATION_SIZE, ACTION_SIZE, self._hidden, limit=1).to(self.middle)
        actor.load_state_dict(state)
        return actor

"""The cost for which each of Meta-World's tasks is trained."""

import dataclasses

import torch
from torch import Tensor

import difflab as dl
from difflab.controllers import Task
from difflab.examples._meta_world import PLACES, STATE, Name, Point
from difflab.examples._sawyer import Sawyer, Scene

_STEPS = 96  # of an episode. Meta-World allows 500.
_FUNNEL = 0.03  # how far to the side the hand may be, before it should keep its distance
_GRASPING = 0.025  # how near their place the fingers should close
_SQUEEZE = 0.6  # the action with which the fingers should close
_SATURATION = 10  # the weight of the policy's own penalty
_SOFT = 0.005  # below which a distance costs its square
_TIPS = 0.0, 0.0, 0.045  # from between the fingertips to the hand


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """Lengths are in metres."""

    iterations: int = 120
    hold: Point | None  # where the fingertips should be, from the object. With None, they should be at the goal.
    clearance: Point = (0, 0, 0.1)  # and farther by this, until they are in line with it
    grip: float | None = None  # the opening below which the fingers hold the object. With None, they only push it.
    aim: Point = (0, 0, 0)  # where the object should be, from the goal
    weights: Point = (0, 0, 0)  # of its distances from there


_PUCK = Recipe(iterations=250, hold=(0, 0, -0.01), grip=0.54, weights=(0.5, 0.5, 0.5))
# A place that the object fills makes the fingers touch it, and only then has the object a gradient.
RECIPES: dict[Name, Recipe] = {
    "reach-v3": Recipe(hold=None),
    "push-v3": _PUCK,
    "pick-place-v3": _PUCK,
    "door-open-v3": Recipe(iterations=200, hold=(0.02, 0.02, -0.03), clearance=(0, 0, 0.12), weights=(0.5, 0, 0)),
    "drawer-open-v3": Recipe(hold=(0, 0.03, -0.03), weights=(0, 1, 0)),
    "drawer-close-v3": Recipe(hold=(0, -0.01, -0.06), weights=(0, 1, 0)),
    "button-press-topdown-v3": Recipe(hold=(0, 0, -0.005), weights=(0, 0, 2)),
    "peg-insert-side-v3": Recipe(
        iterations=500, hold=(0, 0, -0.02), grip=0.37, aim=(0.13, 0, 0.01), weights=(0.25, 0.5, 1)
    ),
    "window-open-v3": Recipe(hold=(0.005, 0, -0.04), clearance=(0, -0.06, 0), weights=(2, 0, 0)),
    "window-close-v3": Recipe(hold=(0.045, 0, -0.04), clearance=(0, -0.06, 0), weights=(2, 0, 0)),
}


def _length(vectors: Tensor) -> Tensor:
    return (vectors.square().sum(-1) + _SOFT**2).sqrt() - _SOFT


def _approach_cost(way: Tensor, clearance: Tensor) -> Tensor:
    """`way` leads to the fingertips from where they should be."""
    axis = clearance / clearance.norm()
    along = (way * axis).sum(-1, keepdim=True)
    aside = _length(way - along * axis)
    wanted = clearance.norm() * torch.tanh((aside.detach() / _FUNNEL) ** 2)
    return aside + _length(along - wanted[..., None])


class Handling(Task):
    """Bring the fingertips to the object, and the object to the goal.

    `starts` has rows of states and of parameters. Each episode draws one of each.
    """

    def __init__(self, sawyer: Sawyer, recipe: Recipe, starts: dict[str, Tensor]) -> None:
        super().__init__(_STEPS)
        self._sawyer, self._recipe, self._starts = sawyer, recipe, starts

    def _draw(self, names: tuple[str, ...], batch: int, generator: torch.Generator) -> dict[str, Tensor]:
        rows = torch.randint(len(self._starts["qpos"]), (batch,), generator=generator, device="cpu")
        return {name: self._starts[name][rows].to(self._sawyer.sim.gravity) for name in names}

    def start(self, sim: dl.Simulator, batch: int, generator: torch.Generator) -> dl.State:
        return sim.initial_state(batch, **self._draw(STATE, batch, generator))

    def draw_parameters(self, batch: int, generator: torch.Generator) -> dict[str, Tensor]:
        return self._draw(PLACES, batch, generator)

    def cost(self, sim: dl.Simulator, path: dl.Trajectory, goal: Tensor | None) -> Tensor:
        scene, (saturation,) = Scene(*(part[1:] for part in self._sawyer.scenes_of(path))), path.extras
        cost: Tensor = self._shaped_cost(scene, path.actions[..., 0]) + _SATURATION * saturation
        return cost

    def _shaped_cost(self, scene: Scene, squeeze: Tensor) -> Tensor:
        """An object that is to be grasped has a gradient only once it is, or the hand would learn to nudge it."""
        recipe, vector = self._recipe, scene.hand.new_tensor
        tips = scene.hand - vector(_TIPS)
        if recipe.hold is None:
            return _length(tips - scene.goal)
        way = tips - scene.thing - vector(recipe.hold)
        closing = holding = torch.ones_like(squeeze)
        if recipe.grip is not None:
            closing = torch.sigmoid(6 * (1 - way.detach().norm(dim=-1) / _GRASPING))
            holding = closing * torch.sigmoid((recipe.grip - scene.opening[..., 0].detach()) / 0.03)
        progress = _length(vector(recipe.weights) * (scene.thing - scene.goal - vector(recipe.aim)))
        fingers = 0.1 * (squeeze - _SQUEEZE * (2 * closing - 1)) ** 2
        approach = _approach_cost(way, vector(recipe.clearance))
        return approach + fingers + torch.lerp(progress.detach(), progress, holding)

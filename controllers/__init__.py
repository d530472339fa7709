"""Policies, tasks, training and planning. The Gymnasium wrappers are in `difflab.controllers.gym`."""

from difflab.controllers.actor import Actor, Normaliser
from difflab.controllers.actor_critic import ActorCritic
from difflab.controllers.ilqr import ILQR
from difflab.controllers.mlp import MLP
from difflab.controllers.periodic import Periodic
from difflab.controllers.saving import load_policy, save_policy
from difflab.controllers.tasks import FollowPath, Steer, Task, Walk
from difflab.controllers.trainer import Trainer
from difflab.controllers.trot import Trot

__all__ = [
    "ILQR",
    "MLP",
    "Actor",
    "ActorCritic",
    "FollowPath",
    "Normaliser",
    "Periodic",
    "Steer",
    "Task",
    "Trainer",
    "Trot",
    "Walk",
    "load_policy",
    "save_policy",
]

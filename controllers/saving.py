"""Policies as files."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from difflab import storage
from difflab.controllers.actor import Actor
from difflab.controllers.mlp import MLP
from difflab.controllers.periodic import Periodic
from difflab.optimisation import shapes_of
from difflab.torch_modes import outside_inference

FORMAT, FILE = 1, "policy.safetensors"
_BUILT_IN: dict[str, type[Actor | MLP | Periodic]] = {"Actor": Actor, "MLP": MLP, "Periodic": Periodic}


def save_policy(policy: nn.Module, path: storage.PathLike) -> None:
    """Write any module's `state_dict` as a safetensors file, with the sizes of an `Actor`, `MLP` or `Periodic`."""
    if not hasattr(policy, "state_dict"):
        raise TypeError(f"save_policy takes a module and then a path. The first is a {type(policy).__name__}.")
    sizes = cast(Any, policy)._arguments() if type(policy) in _BUILT_IN.values() else None
    content = {"class": type(policy).__name__, "arguments": sizes, "weights": policy.state_dict()}
    storage.save_tree(path, "policy", FORMAT, content)


@outside_inference()
def load_policy(path: storage.PathLike, into: nn.Module | None = None) -> nn.Module:
    """Read a file of `save_policy`, or a run folder's policy, onto the CPU. No code in the file is run.

    Args:
        into: The module to fill and return. Needed for a class of your own.
    """
    if isinstance(into, type):
        raise TypeError(f"load_policy fills a module that is built. Pass {into.__name__}(...), not the class.")
    path = Path(path) / FILE if Path(path).is_dir() else path
    content = storage.load_tree(path, "policy", FORMAT)
    name, weights = content["class"], content["weights"]
    if into is None:
        if content["arguments"] is None:
            raise ValueError(f"{path} holds a {name}, which difflab cannot build. Pass one: load_policy(path, into).")
        with torch.device("meta"):  # drawing first weights would disturb the user's random numbers
            policy = _BUILT_IN[name](*content["arguments"])
        policy.load_state_dict(weights, assign=True)
        return policy
    if shapes_of(into.state_dict()) != shapes_of(weights):
        raise ValueError(f"{path} holds a {name} with other layers or sizes. Build it as it was when it was saved.")
    into.load_state_dict(weights)
    return into

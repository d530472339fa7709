"""Policies as files."""

import collections
import io
import pickle
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from difflab import storage
from difflab.controllers.actor import Actor
from difflab.controllers.mlp import MLP
from difflab.controllers.periodic import Periodic
from difflab.torch_modes import outside_inference

FORMAT, FILE = 1, "policy.safetensors"
_BUILT_IN: dict[str, type[Actor | MLP | Periodic]] = {"Actor": Actor, "MLP": MLP, "Periodic": Periodic}
_SETTINGS = "_limit", "_clock"  # of built-in policies: they decide the actions, and are in no `state_dict`
_EXTRA_STATE = "_extra_state"  # ends the key of what `get_extra_state` gives


def save_policy(policy: nn.Module, path: storage.PathLike) -> None:
    """Write any module's `state_dict` as a safetensors file, with the sizes of an `Actor`, `MLP` or `Periodic`."""
    if not hasattr(policy, "state_dict"):
        raise TypeError(f"save_policy takes a module and then a path. The first is a {type(policy).__name__}.")
    state = policy.state_dict()
    content = {
        "class": type(policy).__name__,
        "arguments": _arguments(policy),
        "weights": {name: value for name, value in state.items() if storage.is_plain(value)},
        "others": {name: _encoded(name, value) for name, value in state.items() if not storage.is_plain(value)},
        "metadata": getattr(state, "_metadata", {}),
        "ties": _ties(policy),
    }
    storage.save_tree(path, "policy", FORMAT, content)


@outside_inference()
def load_policy(path: storage.PathLike, into: nn.Module | None = None) -> nn.Module:
    """Read a file of `save_policy`, or a run folder's policy, onto the CPU. No code in the file is run.

    Args:
        into: The module to fill and return. Needed for a class of your own.
    """
    if isinstance(into, type):
        raise TypeError(f"load_policy fills a module that is built. Pass {into.__name__}(...), not the class.")
    path = storage.expanded(path)
    path = path / FILE if path.is_dir() else path
    content = storage.load_tree(path, "policy", FORMAT)
    kind, state = content["class"], collections.OrderedDict(content["weights"])
    state.update({name: _decoded(encoded) for name, encoded in content.get("others", {}).items()})
    vars(state)["_metadata"] = content.get("metadata", {})
    if into is None:
        if content["arguments"] is None:
            raise ValueError(f"{path} holds a {kind}, which difflab cannot build. Pass one: load_policy(path, into).")
        return _rebuilt(kind, content["arguments"], state, content.get("ties", ()))
    if not _fits(state, into):
        raise ValueError(f"{path} holds a {kind} with other layers or sizes. Build it as it was when it was saved.")
    for first, *rest in _ties(into):
        for name in (name for name in rest if name in state and not _are_equal(state[name], state[first])):
            raise ValueError(f"{path} has different values for {first} and {name}, which are tied here. Untie them.")
    into.load_state_dict(state)
    if content["arguments"] is not None and type(into) is _BUILT_IN[kind]:
        stored = vars(_empty(kind, content["arguments"]))
        vars(into).update({name: stored[name] for name in _SETTINGS if name in stored})
    return into


def _arguments(policy: nn.Module) -> list[Any] | None:
    """Of a built-in policy, unless its layers have been replaced: then they would build another."""
    if type(policy) not in _BUILT_IN.values() or not all(map(_is_stock_layer, policy.modules())):
        return None
    arguments: list[Any] = cast(Any, policy)._arguments()
    built = _empty(type(policy).__name__, arguments)
    return arguments if repr(built) == repr(policy) and _fits(policy.state_dict(), built) else None


def _is_stock_layer(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith(("torch.nn.modules.", "difflab."))


def _empty(kind: str, arguments: list[Any]) -> Actor | MLP | Periodic:
    with torch.device("meta"):  # drawing first weights would disturb the user's random numbers
        return _BUILT_IN[kind](*arguments)


def _rebuilt(kind: str, arguments: list[Any], state: Mapping[str, Any], ties: list[list[str]]) -> nn.Module:
    policy = _empty(kind, arguments).to_empty(device="cpu").to(next(iter(state.values())).dtype)
    policy._awaits_range = True  # until the weights say otherwise
    policy.load_state_dict(state, assign=True)
    for first, *rest in ties:
        for owner, _, name in (name.rpartition(".") for name in rest):
            setattr(policy.get_submodule(owner), name, policy.get_parameter(first))
    return policy


def _ties(policy: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several."""
    names = collections.defaultdict(list)
    for name, weight in policy.named_parameters(remove_duplicate=False):
        names[id(weight)].append(name)
    return [group for group in names.values() if len(group) > 1]


def _are_equal(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one, other, rtol=0, atol=0, equal_nan=True)


def _fits(state: Mapping[str, Any], policy: nn.Module) -> bool:
    """Extra state may be anything, a lazy module takes any shape, and a built-in policy any range."""
    own = policy.state_dict(keep_vars=True)
    built_in = (name for name, part in policy.named_modules() if isinstance(part, tuple(_BUILT_IN.values())))
    ranges = {f"{name}.action_range".lstrip(".") for name in built_in}
    if own.keys() - ranges != state.keys() - ranges:
        return False
    sized = (name for name in own.keys() - ranges if isinstance(own[name], Tensor) and not name.endswith(_EXTRA_STATE))
    return all(nn.parameter.is_lazy(own[name]) or own[name].shape == state[name].shape for name in sized)


def _encoded(name: str, value: object) -> Tensor:
    """The bytes of `torch.save`. It is read back at once, so that no file is written which cannot be."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
        encoded = torch.frombuffer(bytearray(file.getvalue()), dtype=torch.uint8)
        _decoded(encoded)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise TypeError(
            f"The policy's '{name}' holds an object that could only be loaded by running code. Make it of tensors, "
            "arrays, numbers, strings, lists and dicts."
        ) from error
    return encoded


def _decoded(encoded: Tensor) -> Any:
    makers = [example.__reduce__()[0] for example in (np.zeros(1), np.float64())]
    of_numpy: list[Any] = [*makers, np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdFDSU"}]
    unknown = [allowed for allowed in of_numpy if allowed not in torch.serialization.get_safe_globals()]
    with torch.serialization.safe_globals(unknown):  # which removes them afterwards
        return torch.load(io.BytesIO(encoded.numpy().tobytes()), "cpu", weights_only=True)

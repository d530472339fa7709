"""`dl.hook`: how a subclass says that one of its methods belongs to the simulator contract."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar, overload

from difflab import arguments

_Method = TypeVar("_Method", bound=Callable[..., Any])
_NAMES = ("build", "declare", "derive", "defaults", "appearance", "body_mass")


@overload
def hook(method: _Method) -> _Method: ...
@overload
def hook(*, cache: bool) -> Callable[[_Method], _Method]: ...
def hook(method: Any = None, *, cache: bool = False) -> Any:
    """Mark a method for difflab to call. A method or parameter of the same name without the mark is left alone.

    `shapes` gives each state field's shape, without the batch.

    - `build(self, shapes)` returns a `Step`, which follows the constructor's. It is called once for each `shapes`.
    - `declare(self)` returns an `Allowed` for each parameter that is to be checked. It is called once.
    - `derive(self, values, shapes)` returns what stages find in `p`, from the parameters, once a rollout.
      A tensor has a leading axis of 1 or the batch. Anything else is an option.
    - `defaults(self, shapes)` returns each field's default, given the shapes of only the fields that were passed.
    - `appearance(self)` returns how `film` and `ParticleRenderer.of` draw the points.
    - `body_mass(self)` returns each point's weight in the centre of mass that tasks follow.

    Args:
        cache: For `derive`: you vouch that it reads nothing that changes but `values` and registered constants.
            Its result is then reused for as long as those stay equal and need no gradient.
    """
    if method is None:
        return functools.partial(hook, cache=cache)
    arguments.one_of("hook", getattr(method, "__name__", method), _NAMES)
    return _Hook(method, cache)


@dataclasses.dataclass
class _Hook:
    method: Callable[..., Any]
    cache: bool

    def __set_name__(self, owner: type, name: str) -> None:
        if owner.__module__.startswith("difflab.simulators."):  # whose subclasses may have the name for anything
            delattr(owner, name)
            setattr(owner, f"_hook_{name}", self.method)
        else:
            setattr(owner, name, self.method)
            setattr(owner, f"_hook_{name}", lambda module, *given: getattr(module, name)(*given))
        setattr(owner, f"_caches_{name}", self.cache)

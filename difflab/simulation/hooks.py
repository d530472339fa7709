"""`dl.hook`: how a subclass says that one of its methods belongs to the simulator contract."""

import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, overload

from difflab import arguments
from difflab.simulation.physical import PhysicalModule

_Method = TypeVar("_Method", bound=Callable[..., Any])
_NAMES = ("build", "declare", "derive", "defaults", "appearance", "body_mass", "sort")


@overload
def hook(method: _Method) -> _Method: ...
@overload
def hook(*, cache: bool) -> Callable[[_Method], _Method]: ...
def hook(method: Any = None, *, cache: bool = False) -> Any:
    """Mark a method for difflab to call. A method or parameter of the same name without the mark is left alone.

    `shapes` gives each state field's shape, without the batch.

    - `build(self, shapes)` returns a `Step`, which follows the constructor's. It is called once for each `shapes`.
    - `declare(self, shapes)` returns an `Allowed` for each parameter to check. Here `shapes` are the parameters'.
    - `derive(self, values, shapes)` returns what stages find in `p`, from the parameters, once a rollout.
      A tensor has a leading axis of 1 or the batch. Anything else is an option.
    - `defaults(self, shapes)` returns each field's default, given the shapes of only the fields that were passed.
    - `appearance(self)` returns how `film` and `ParticleRenderer.of` draw the points.
    - `body_mass(self)` returns each point's weight in the centre of mass that tasks follow.
    - `sort(self, state)` returns None, or keys (batch, n) and the names of all fields and derived values that have n
      elements. A long rollout then runs with those sorted by key. You vouch that no stage minds their order.
    - `observe(self, state)` is torch code that, you vouch, equals the step's `observation`, which so stays in use.

    Args:
        cache: For `derive`: you vouch that it reads nothing that changes but `values` and registered constants.
            Its result is then reused for as long as those stay equal and need no gradient.
    """
    if method is None:
        return functools.partial(hook, cache=cache)
    arguments.one_of("hook", getattr(method, "__name__", method), (*_NAMES, "observe"))
    return _Hook(method, cache)


@dataclasses.dataclass
class _Hook:
    method: Callable[..., Any]
    cache: bool

    def __set_name__(self, owner: Any, name: str) -> None:
        if name == "observe":
            owner.observe = owner._hook_observe = self.method
            return
        if is_built_in := owner.__module__.startswith("difflab.simulators."):  # subclasses may have any use for it
            delattr(owner, name)
            setattr(owner, f"_hook_{name}", self.method)
        else:
            setattr(owner, name, self.method)
            setattr(owner, f"_hook_{name}", lambda module, *given: getattr(module, name)(*given))
        if name in ("build", "derive") and not {"sort", "_hook_sort"} & vars(owner).keys():
            owner._hook_sort = None  # an inherited one does not know the new fields
        if name == "derive":  # whoever overrides it has not vouched for the cache
            owner._hook_is_cached = lambda sim: self.cache and (is_built_in or type(sim).derive is self.method)
        for other in (other for other in _NAMES if inspect.isfunction(vars(owner).get(other))):
            if getattr(owner, f"_hook_{other}", None) in (None, getattr(PhysicalModule, f"_hook_{other}", None)):
                warnings.warn(f"{owner.__name__}.{other} is never called. Mark it with @dl.hook.", stacklevel=2)

"""Hooks: the methods of a subclass that difflab calls. They are found by name, and `dl.hook` adds to that."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

from difflab import arguments

_Method = TypeVar("_Method", bound=Callable[..., Any])

# What each hook is called with, after `self`.
_ARGUMENTS = {
    "build": ("shapes",),
    "declare": ("shapes",),
    "derive": ("values", "shapes"),
    "defaults": ("shapes",),
    "appearance": (),
    "body_mass": (),
    "action_range": (),
    "neutral_action": ("state",),
    "sort": ("state",),
    "observe": ("state",),
    "tangent_basis": ("state",),
    "smooth_below": ("size",),
    "drop_surrogates": (),
}


class _Mark(NamedTuple):
    method: object  # `functools.wraps` copies a mark to a wrapper, for which nobody has vouched
    cache: bool


@overload
def hook(method: _Method) -> _Method: ...
@overload
def hook(*, cache: bool) -> Callable[[_Method], _Method]: ...
def hook(method: Any = None, *, cache: bool = False) -> Any:
    """Check that a method has a hook's name. difflab calls a hook with or without this mark.

    `shapes` gives each state field's shape, without the batch.

    - `build(self, shapes)` returns a `Step`, which follows the constructor's. It is called once for each `shapes`.
    - `declare(self, shapes)` returns an `Allowed` for each parameter to check. Here `shapes` are the parameters'.
    - `derive(self, values, shapes)` returns what stages find in `p`, from the parameters, once a rollout.
      A tensor has a leading axis of 1 or the batch. Anything else is an option.
    - `defaults(self, shapes)` returns each field's default, given the shapes of only the fields that were passed.
    - `appearance(self)` returns how `film` and `ParticleRenderer.of` draw the points.
    - `body_mass(self)` returns each point's weight in the centre of mass that tasks follow.
    - `action_range(self)` returns the least and the greatest action, each a number or (action_size,), maybe infinite.
    - `neutral_action(self, state)` returns the action to take when none is given, in place of zero: a number,
      (action_size,) or (batch, action_size). A rollout holds that of its first state.
    - `sort(self, state)` returns None, or keys (batch, n) and the names of all fields and derived values that have n
      elements. A long rollout then runs with those sorted by key. You vouch that no stage minds their order.
    - `observe(self, state)` replaces the step's `observation`. With the mark, you vouch that it equals those stages,
      which so stay in use.
    - `tangent_basis(self, state)` returns a tensor (batch, size, freedoms) for each field that has fewer freedoms than
      numbers, as a quaternion has. Its columns are the flattened field's rates along each, in torch. Under the key
      `(field, first)`, it is for `size` entries from that one on.
    - `smooth_below(self, size)` is called by `gradcheck`, on its copy. Physics that has no derivative at 0, as a
      limiter has not, may then be linear below `size`, which is far above the shortest finite difference.
    - `drop_surrogates(self)` is called likewise. `build` must from then on leave out what is `as_surrogate`.

    Args:
        cache: For `derive`: you vouch that it reads nothing that changes but `values` and registered constants.
            Its result is then reused for as long as those stay equal and need no gradient.
    """
    if method is None:
        return functools.partial(hook, cache=cache)
    arguments.one_of("hook", getattr(method, "__name__", method), _ARGUMENTS)
    method._hook_mark = _Mark(method, cache)
    return method


class default:
    """What `super()` reaches where no parent has the hook.

    A class that lacks the hook has no such method, which leaves the name free for a parameter such as `body_mass`.
    """

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method, self._name = method, method.__name__
        self.__doc__ = method.__doc__

    def __get__(self, module: Any, kind: Any = None) -> Any:
        if module is None:
            return self._method
        if owner(type(module), self._name) is None:
            return module.__getattr__(self._name)
        return functools.partial(self._method, module)


def owner(kind: type, name: str) -> type | None:
    """The class that gives `kind` this hook."""
    for base in kind.__mro__:
        if name in base.__dict__:
            found = base.__dict__[name]
            return None if type(found) is default or not _is_method(found) else base
    return None


def overrides_after(kind: type, name: str, inherited: str) -> bool:
    """Whether the hook `name` comes from a later class than the hook `inherited`, which so was not written for it."""
    new, old = owner(kind, name), owner(kind, inherited)
    return new is not None and old is not None and new is not old and not issubclass(old, new)


def is_marked(method: object) -> bool:
    return _mark(method) is not None


def is_cached(method: object) -> bool:
    mark = _mark(method)
    return mark is not None and mark.cache


def free_names(kind: type) -> set[str]:
    """The hooks that `kind` lacks, whose names a parameter may have."""
    return {name for name in _ARGUMENTS if isinstance(inspect.getattr_static(kind, name, None), default)}


def check(kind: type, root: type) -> None:
    """Refuse what has the name of one of the hooks that `root` offers, and cannot be called as that hook."""
    for name, wanted in _ARGUMENTS.items():
        if not hasattr(root, name):
            continue
        found = inspect.getattr_static(kind, name)
        hidden = [base for base in kind.__mro__ if _is_method(vars(base).get(name))]
        spelled = f"{name}({', '.join(('self', *wanted))})"
        if _is_method(found):
            signature = inspect.signature(found.__get__(object(), kind) if hasattr(found, "__get__") else found)
            try:
                signature.bind(*wanted)
            except TypeError:
                raise TypeError(
                    f"{kind.__name__}.{name}{signature} has the name of a hook, which difflab calls as {spelled}. "
                    "Give it those arguments, or another name."
                ) from None
        elif found is not None and hidden:
            if isinstance(found, default):
                raise TypeError(f"{hidden[0].__name__}.{name} would never be called. List that base class first.")
            raise TypeError(f"{kind.__name__}.{name} hides the inherited hook {spelled}. Give it another name.")


def check_assignment(kind: type, name: str, value: object) -> None:
    if name in _ARGUMENTS and not callable(value) and owner(kind, name) is not None:
        raise TypeError(f"{name} is a hook of {kind.__name__}, which difflab calls. Give this attribute another name.")


def _is_method(found: object) -> bool:
    """A constant, a property or a nested class is no hook."""
    return isinstance(found, classmethod | functools.partialmethod) or (callable(found) and not isinstance(found, type))


def _mark(method: object) -> _Mark | None:
    mark: _Mark | None = getattr(method, "_hook_mark", None)
    return mark if mark is not None and mark.method is method else None

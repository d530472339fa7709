"""Opens the pickles of earlier releases, which name private modules and hold private attributes."""

import importlib
import sys
import types
from typing import Any

# For each released module that a pickle may name, the package that it has moved to.
_MOVED = {
    "difflab.engine.backend": "difflab.engine.safe_math",
    "difflab.engine.autograd": "difflab.engine.op difflab.engine.tape",
    "difflab.engine.checking": "difflab.engine.gradcheck",
    "difflab.engine.model": "difflab.engine.clock difflab.engine.control difflab.engine.physical "
    "difflab.engine.program difflab.engine.stages difflab.engine.state difflab.engine.trajectory",
    "difflab.vision.render": "difflab.vision.particle_renderer difflab.vision.renderer "
    "difflab.vision.volume_renderer difflab.vision.water_renderer",
}


class _Forwarding(types.ModuleType):
    def __init__(self, name: str, package: str) -> None:
        super().__init__(name)
        self._target = f"{package}.{name.rpartition('.')[2]}"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` asks every module for its file, which must import nothing
            raise AttributeError(name)
        return getattr(importlib.import_module(self._target), name)


def forward_released_modules() -> None:
    """`pickle` imports a module's packages first, and so finds these."""
    for package, names in _MOVED.items():
        for name in names.split():
            sys.modules.setdefault(name, _Forwarding(name, package))


def after_migration() -> Any:
    """Stands in a class for an attribute that `migrated` adds, in case a subclass's `__setstate__` never calls ours."""
    return _Late()


class _Late:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: object, kind: type) -> Any:
        if module is None or "_program" not in vars(module):
            raise AttributeError(self._name)
        module.__dict__ = migrated(kind, vars(module))
        return vars(module)[self._name]


def migrated(kind: type, state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled simulator or renderer, as this version keeps them."""
    state = {**state, "_checked": None}
    if (program := state.pop("_program", None)) is None:
        return state
    scratch = {field.name: field for field in program.scratch}
    state |= {"_step_fields": program.state, "_step_substeps": program.substeps, "_steps_built": {}}
    built_in = {base.__name__ for base in kind.__mro__ if base.__module__.startswith("difflab.simulators.")}
    if "RigidBodies" in built_in:
        state["_max_contacts"] = scratch["links"].shape[0] - len(state["_buffers"]["joints"])
    if "Smoke" in built_in:
        state["_relaxations"] = sum(name.startswith("guess_") for name in scratch)
    if "MPM" in built_in:
        state |= {"_muscle_actions": program.action_size}
    if built_in:  # which builds today's stages from its sizes
        return state | {"_step_given": {}}
    alarms = {alarm.name: alarm.message for alarm in program.alarms}
    step = {"stages": program.sweeps, "scratch": scratch, "options": dict(program.options), "alarms": alarms}
    return state | {"_step_given": step | {"action_size": program.action_size}}

"""Opens the pickles of earlier releases, which name private modules and hold private attributes."""

import importlib
import sys
import types
from typing import Any

# Each module of `difflab`, with the names that it had in releases, which a pickle may hold.
_FORMER_NAMES = {
    "compiler.constants": ["engine.backend.constants"],
    "compiler.library.safe_math": ["engine.safe_math", "engine.backend.safe_math"],
    "program.blocks.fields": ["engine.blocks.fields"],
    "program.blocks.neighbours": ["engine.blocks.neighbours"],
    "program.blocks.repeat": ["engine.blocks.repeat"],
    "program.blocks.solve": ["engine.blocks.solve"],
    "program.capacity": ["engine.model.capacity"],
    "program.control": ["engine.control", "engine.model.control"],
    "program.operation": ["engine.model.operation"],
    "program.program": ["engine.program", "engine.model.program"],
    "program.stages": ["engine.stages", "engine.model.stages"],
    "program.step": ["engine.model.step"],
    "quantities": ["engine.model.quantities"],
    "simulation.ages": ["engine.model.ages"],
    "simulation.allowed": ["engine.model.allowed"],
    "simulation.checking.gradcheck": ["engine.gradcheck", "engine.checking.gradcheck"],
    "simulation.clock": ["engine.clock", "engine.model.clock"],
    "simulation.dynamics": ["engine.dynamics"],
    "simulation.hooks": ["engine.model.hooks"],
    "simulation.linearisation": ["engine.linearisation"],
    "simulation.physical": ["engine.physical", "engine.model.physical"],
    "simulation.rollout": ["engine.rollout"],
    "simulation.simulator": ["engine.simulator"],
    "simulation.state": ["engine.state", "engine.model.state"],
    "simulation.stepping": ["engine.stepping"],
    "simulation.trajectory": ["engine.trajectory", "engine.model.trajectory"],
    "torch_ops.op": ["engine.op", "engine.autograd.op"],
    "torch_ops.tape": ["engine.tape", "engine.autograd.tape"],
    "vision.render.particle_renderer": ["vision.particle_renderer"],
    "vision.render.renderer": ["vision.renderer"],
    "vision.render.volume_renderer": ["vision.volume_renderer"],
    "vision.render.water_renderer": ["vision.water_renderer"],
}


class _Forwarding(types.ModuleType):
    def __init__(self, name: str, target: str) -> None:
        super().__init__(name)
        self._target = target

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` asks every module for its file, which must import nothing
            raise AttributeError(name)
        return getattr(importlib.import_module(self._target), name)


def forward_released_modules() -> None:
    """`pickle` looks in `sys.modules` first, and so finds these."""
    for target, names in _FORMER_NAMES.items():
        for name in names:
            sys.modules.setdefault(f"difflab.{name}", _Forwarding(f"difflab.{name}", f"difflab.{target}"))


def is_outdated(state: dict[str, Any]) -> bool:
    """Whether these attributes of a simulator or renderer are those of an earlier release."""
    return "_parameter_names" in state and "_allowed_values" not in state


def migrated(kind: type, state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled simulator or renderer, as this version keeps them."""
    state = {**state, "_checked": None, "_allowed_values": None}
    state.pop("_hook_declarations", None)
    if state.pop("_steps_built", None) is not None:
        state["_assembled_steps"] = {}
    if (program := state.pop("_program", None)) is None:
        return state
    scratch = {field.name: field for field in program.scratch}
    state |= {"_step_fields": program.state, "_step_substeps": program.substeps, "_assembled_steps": {}}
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

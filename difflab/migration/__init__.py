"""Opens the pickles of earlier releases, which name private modules and hold private attributes.

A class whose attributes have changed passes its unpickled state through one of the functions here.
"""

import copy
import importlib
import math
import sys
import types
from collections.abc import Callable
from typing import Any

Attributes = dict[str, Any]

_FIRST_SIMULATORS = "Billiards", "Electric", "MPM", "MassSpring", "RigidBodies", "Smoke", "Water"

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
    "program.state": ["engine.state", "engine.model.state"],
    "simulation.step_inputs": ["engine.stepping"],
    "simulation.trajectory": ["engine.trajectory", "engine.model.trajectory"],
    "torch_ops.op": ["engine.op", "engine.autograd.op"],
    "torch_ops.tape": ["engine.tape", "engine.autograd.tape"],
    "vision.render.particle_renderer": ["vision.particle_renderer"],
    "vision.render.renderer": ["vision.renderer"],
    "vision.render.volume_renderer": ["vision.volume_renderer"],
    "vision.render.water_renderer": ["vision.water_renderer"],
}

# Classes of earlier engines. A pickle holds them only in caches, which are dropped, or to be read here.
_RETIRED_CLASSES = "Alarm", "Built", "Checked", "Program", "Sensors", "Slot"


class _Record:
    """Takes whatever an object of a retired class was pickled with, and keeps its attributes."""

    def __new__(cls, *fields: object) -> "_Record":
        record = super().__new__(cls)
        vars(record)["fields"] = fields  # of a named tuple
        return record

    def __setitem__(self, key: object, value: object) -> None:
        """Drops the items of what was a dictionary."""


class _Forwarding(types.ModuleType):
    def __init__(self, name: str, target: str) -> None:
        super().__init__(name)
        self._target = target

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` asks every module for its file, which must import nothing
            raise AttributeError(name)
        if name in _RETIRED_CLASSES:
            return _Record
        return getattr(importlib.import_module(self._target), name)


def forward_released_modules() -> None:
    """`pickle` looks in `sys.modules` first, and so finds these."""
    for target, names in _FORMER_NAMES.items():
        for name in names:
            sys.modules.setdefault(f"difflab.{name}", _Forwarding(f"difflab.{name}", f"difflab.{target}"))


def _named(path: str) -> Any:
    """The layers that define these import this module, and are loaded by the time that a pickle needs them."""
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"difflab.{module}"), name)


def is_outdated(state: Attributes) -> bool:
    """Whether these attributes of a simulator or renderer are those of an earlier release."""
    return "_parameter_names" in state and "_allowed_values" not in state


def module_state(kind: type, state: Attributes) -> Attributes:
    """The attributes of a pickled simulator or renderer, as this version keeps them."""
    state = {**state, "_checked": None, "_allowed_values": None}
    if "_program" in state:
        state = _from_first_release(kind, state)
    state.pop("_hook_declarations", None)
    if state.pop("_steps_built", None) is not None:
        state["_assembled_steps"] = {}
    return state


def _from_first_release(kind: type, state: Attributes) -> Attributes:
    """It kept a flat program, where the second keeps the constructor's arguments."""
    program = state.pop("_program")
    scratch = {field.name: field for field in program.scratch}
    state |= {"_step_fields": program.state, "_step_substeps": program.substeps, "_steps_built": {}}
    parents = [name for name in _FIRST_SIMULATORS if issubclass(kind, _named(f"simulators.{name}"))]
    if "RigidBodies" in parents:
        state["_max_contacts"] = scratch["links"].shape[0] - len(state["_buffers"]["joints"])
    if "Smoke" in parents:
        state["_relaxations"] = sum(name.startswith("guess_") for name in scratch)
    if "MPM" in parents:
        no_tools = _named("simulators.mpm.tools.Toolkit")()
        state |= {"_muscle_actions": program.action_size, "_toolkit": no_tools, "_is_viscous": False}
    if parents:  # which builds today's stages from its sizes
        return state | {"_step_given": {}}
    alarms = dict(alarm.fields[:2] for alarm in program.alarms)  # each one's name and message
    step = {"stages": program.sweeps, "scratch": scratch, "options": dict(program.options), "alarms": alarms}
    return state | {"_step_given": step | {"action_size": program.action_size}}


def trajectory_state(state: Attributes) -> Attributes:
    return {"extras": (), "_run_parameters": None, "_action_before": None, **state}


def trainer_state(state: Attributes) -> Attributes:
    return {"_parameters": None, "_on_divergence": "raise", **state}


def with_last_action(cohort: Any, sim: Any) -> Any:
    """Releases did not keep it, so the next action counts as an episode's first."""
    if cohort.last_action is not None:
        return cohort
    return cohort._replace(last_action=sim._example.new_full((len(cohort.clocks), sim.action_size), math.nan))


def episodes_state(state: Attributes) -> Attributes:
    return state | {"cohort": with_last_action(state["cohort"], state["_setting"].sim)}


def draws_state(state: Attributes) -> Attributes:
    return {"_scalars": set(), **state}


def batch_state(state: Attributes) -> Attributes:
    """Of what a Gymnasium environment holds."""
    running = state["_running"]
    return state if running is None else {"_scored_action": running.cohort.last_action, **state}


class FirstEpisodes:
    """What the first release's Gymnasium environments hold: episodes that all began together."""


def environment_state(state: Attributes, new_batch: Callable[[Any, Any, int], Any]) -> Attributes:
    """`new_batch` makes today's episodes from a simulator, a task and their number."""
    if "_episodes" not in state:
        return state
    old, fields_of = vars(state.pop("_episodes")), _named("program.state.fields_of")
    batch = new_batch(old["_sim"], old["_task"], old["_batch"])
    if (taken := old["_taken"]) is not None:
        batch.reset(copy.deepcopy(state["_np_random"]))
        cohort, goals = batch.episodes.cohort, old["_goals"]
        batch.episodes.cohort = cohort._replace(
            fields=fields_of(old["_state"]),
            clocks=cohort.clocks.new_full(cohort.clocks.shape, old["_state"].clock),
            taken=cohort.taken + taken,
            is_over=cohort.limits == taken,
            goals=None if goals is None else goals.transpose(0, 1),
        )
        batch._scored = fields_of(old["_scored"])
        for step, action in enumerate(old["_actions"], start=taken - len(old["_actions"])):
            batch._given.append((action, None if goals is None else goals[step, None]))
    return state | {"_batch": batch}

"""A rollout in which each environment starts again alone, without leaving the launch.

Stages at the end of each substep do that. After the kept state that ends its episode, an environment is idle for one
interval between kept states, in which its state is replaced by its next start. So a trajectory holds both states.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from difflab.compiler.frontend import internals
from difflab.language import ti
from difflab.program.control import Control, Wiring, sense_goal
from difflab.program.program import Program, Scratch
from difflab.program.stages import Frame, Sweep, bookkeeping, stage
from difflab.program.state import STARTED, State, batch_of, make_state, recordable_state
from difflab.runtime.predicate import Predicate, Term
from difflab.simulation.action_ranges import offer_range
from difflab.simulation.ages import age, own_fields
from difflab.simulation.dynamics import Dynamics
from difflab.simulation.job import Job, Settings
from difflab.simulation.loop import TimeLoop
from difflab.simulation.observation import plant_of
from difflab.simulation.policies.predicates import TracedPredicate
from difflab.simulation.policies.wiring import control_of
from difflab.simulation.stage_executor import StageExecutor
from difflab.simulation.step_inputs import StepInputs, derive_inputs
from difflab.simulation.trajectory import Trajectory
from difflab.torch_modes import full_precision, has_derivative, is_traced

_PROGRESS = "_progress"  # a state field of three integers, at these places:
_EPISODE, _IS_IDLE, _SUBSTEPS_DONE = range(3)
_GOALS, _MOMENTS = "goals of episodes", "goals in an episode"
_START, _AGES, _COUNT, _NUMBERS = "start of ", "ages of starts", "count of starts", "numbers of the ending"
_VALUES = "values of "
_FIELD = "field_"  # before the name of a state field, so that it is none of a stage's other names
_LEAST_ROOM = 8  # episodes
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    **{name: getattr(ti, name) for name in ("abs", "sqrt", "sin", "cos", "exp", "log", "tanh", "min", "max")},
    **{"div": operator.truediv, "and": operator.and_, "or": operator.or_, "xor": operator.ne},
    "not": lambda truth: truth == 0,
}


class Progress(NamedTuple):
    """Of each environment, (batch,) or (frames, batch)."""

    episode: Tensor  # 0, until it takes its first start
    is_idle: Tensor  # that episode has ended. It stays idle if it has no start left.
    substeps: Tensor  # that it has taken, of those that `goals` are given for


class Restarts(NamedTuple):
    ending: TracedPredicate
    progress: Progress
    starts: Mapping[str, Tensor]  # of each field, (count, batch, ...): those of episode 1, 2 and so on
    ages: Tensor  # of those, (count, batch)
    goals: Tensor | None  # (count + 1, batch, steps, k), from episode 0 on. The last of each holds after those steps.


def rollout_with_restarts(
    sim: Dynamics,
    state: State,
    steps: int,
    restarts: Restarts,
    policy: Callable[..., Any],
    parameters: Mapping[str, Tensor] | None,
    every: int,
    are_drawn: bool = False,
) -> tuple[Trajectory, Progress] | None:
    """None, unless one launch can hold the simulator and the policy. The steps are a multiple of `every`.

    The `parameters` have one row, or one for each environment, or if they `are_drawn` one for each environment of each
    episode in turn.
    """
    if sim._is_intercepted() or is_traced() or torch.is_autocast_enabled(sim.device.type):
        return None
    offer_range(sim, policy)
    fields, batch = own_fields(state), batch_of(state)
    rows = (len(restarts.ages) + 1) * batch if are_drawn else batch
    values = sim._values_for_run(parameters, rows)
    with full_precision(sim.device):
        widened = make_state({name: field[:1].expand(rows, *field.shape[1:]) for name, field in fields.items()}, 0)
        inputs = derive_inputs(sim, values, widened if are_drawn else state)
        control = control_of(policy, plant_of(sim, state), 0 if restarts.goals is None else restarts.goals.shape[3])
        if control is None or control.joined_to(inputs.program).is_seen_by_torch or inputs.program.finishes:
            return None
        counters = {_PROGRESS: torch.stack(list(restarts.progress), 1), STARTED: state.clock - age(state)}
        counters = {name: counter.to(sim.device, torch.int32) for name, counter in counters.items()}
        state = recordable_state(make_state(fields | counters, state.clock))
        shapes = tuple((name, tuple(field.shape[1:])) for name, field in fields.items())
        program = inputs.program.memo.call(_with_restarts, inputs.program, shapes, restarts.ending.predicate, every)
        wiring = program.memo.call(_with_own_goals, control.wiring, program.substeps)
        arrays = {**control.parameters, **_arrays_of(restarts, sim)}
        if are_drawn:
            drawn = {name: array for name, array in inputs.arrays.items() if len(array) > 1}
            program, wiring = program.memo.call(_with_own_values, program, wiring, _varying(drawn))
            arrays |= {_VALUES + name: _row(array.unflatten(0, (-1, batch)), restarts) for name, array in drawn.items()}
            inputs = StepInputs(inputs.step, program, state, {name: inputs.arrays[name] for name in program.parameters})
        else:
            inputs = inputs.for_program(program, state)
        executor = StageExecutor(sim, inputs, state, Settings(), Control(wiring, arrays))
    path = TimeLoop(Job(sim, state, steps, values, Settings(), every, "auto", None, policy), executor).run()
    episode, is_idle, substeps = getattr(path, _PROGRESS).cpu().long().unbind(2)
    return path, Progress(episode, is_idle.bool(), substeps)


def _row(table: Tensor, restarts: Restarts) -> Tensor:
    """From (episodes, batch, ...) to one row for each environment, of one of few lengths, since each needs a plan."""
    room = max(1 << len(restarts.ages).bit_length(), _LEAST_ROOM)
    rows = table.reshape(*table.shape[:2], math.prod(table.shape[2:])).transpose(0, 1)
    return functional.pad(rows, (0, 0, 0, room - len(table))).flatten(1)


def _arrays_of(restarts: Restarts, sim: Dynamics) -> dict[str, Tensor]:
    count, goals, row = len(restarts.ages), restarts.goals, functools.partial(_row, restarts=restarts)
    arrays = {_START + name: row(field) for name, field in restarts.starts.items()}
    integers = {_AGES: row(restarts.ages), _COUNT: torch.tensor([count], device="cpu")}
    if goals is not None:
        arrays[_GOALS], integers[_MOMENTS] = row(goals.to(sim.dtype)), torch.tensor([goals.shape[2]], device="cpu")
    arrays[_NUMBERS] = sim._example.new_tensor([[*restarts.ending.numbers, 0]])
    return arrays | {name: array.to(sim.device, torch.int32) for name, array in integers.items()}


def _with_own_goals(wiring: Wiring, substeps: int) -> Wiring:
    def replaced(sweep: Sweep) -> Sweep:
        names = {"goals": _GOALS, "moments": _MOMENTS, "progress": _PROGRESS}
        return dataclasses.replace(sweep, stage=sense_own_goal).bind(size=sweep.extent[0], substeps=substeps, **names)

    sweeps = [replaced(sweep) if sweep.stage is sense_goal else sweep for sweep in wiring.sweeps]
    return dataclasses.replace(wiring, sweeps=sweeps)


def _varying(arrays: Mapping[str, Tensor]) -> tuple[tuple[Scratch, bool], ...]:
    """One environment's frame of each, and whether it needs a gradient."""
    return tuple((Scratch.of(name, array[0]), has_derivative(array)) for name, array in arrays.items())


def _with_own_values(
    program: Program, wiring: Wiring, varying: tuple[tuple[Scratch, bool], ...]
) -> tuple[Program, Wiring]:
    """These parameters are set at the start of each step, from a table of each episode's."""

    def setting(parameter: Scratch, has_gradient: bool) -> Sweep:
        sweep = (take_value if has_gradient else take_constant).over(size := math.prod(parameter.shape))
        names = {"value": parameter.name, "values": _VALUES + parameter.name, "progress": _PROGRESS}
        return sweep.bind(size=size, is_number=not parameter.shape, **names)

    names = {parameter.name for parameter, _ in varying}
    program = dataclasses.replace(
        program,
        parameters=tuple(name for name in program.parameters if name not in names),
        varying=tuple(parameter for parameter, _ in varying),
        without_gradient=tuple(parameter.name for parameter, has_gradient in varying if not has_gradient),
    )
    settings = [setting(*one) for one in varying if math.prod(one[0].shape)]
    return program, dataclasses.replace(wiring, sweeps=[*settings, *wiring.sweeps])


def _with_restarts(
    program: Program, shapes: tuple[tuple[str, tuple[int, ...]], ...], ending: Predicate, every: int
) -> Program:
    def replacing(name: str, shape: tuple[int, ...]) -> Sweep:
        sweep = take_start.over(size := math.prod(shape))
        sweep = sweep.bind(field=name, starts=_START + name, size=size, is_number=not shape, **shared)
        return dataclasses.replace(sweep, voids_substep=True)

    shared = {"progress": _PROGRESS, "count": _COUNT}
    own = {"started": STARTED, "ages": _AGES, "numbers": _NUMBERS, "interval": every * program.substeps}
    counting = count_episodes.bind(terms=ending.terms, **{_FIELD + name: name for name, _ in shapes}, **shared, **own)
    sweeps = *(replacing(name, shape) for name, shape in shapes), counting
    return dataclasses.replace(program, state=(*program.state, _PROGRESS, STARTED), sweeps=(*program.sweeps, *sweeps))


@stage(check_indices=False)
def sense_own_goal(now: Frame, next: Frame, p: Frame, i: int) -> None:
    moment = ti.min(now.progress[_SUBSTEPS_DONE] // p.substeps, p.moments - 1)
    now.observation[p.offset + i] = p.goals[(now.progress[_EPISODE] * p.moments + moment) * p.size + i]


def _take_value(now: Frame, next: Frame, p: Frame, i: int) -> None:
    value = p.values[now.progress[_EPISODE] * p.size + i]
    if ti.static(p.is_number):
        p.value = value
    else:
        p.value.flat[i] = value


take_value, take_constant = (kind(check_indices=False)(_take_value) for kind in (stage, bookkeeping))


@stage(check_indices=False)
def take_start(now: Frame, next: Frame, p: Frame, i: int) -> None:
    if now.progress[_IS_IDLE] != 0:
        start = p.starts[ti.min(now.progress[_EPISODE], p.count - 1) * p.size + i]
        if ti.static(p.is_number):
            next.field = start
        else:
            next.field.flat[i] = start


@bookkeeping(check_indices=False)
def count_episodes(now: Frame, next: Frame, p: Frame) -> None:
    episode, is_idle, started = now.progress[_EPISODE], now.progress[_IS_IDLE], now.started
    done = now.progress[_SUBSTEPS_DONE] + 1
    if done % p.interval == 0:
        if is_idle == 0:
            if _holds(p.terms, next, p):
                is_idle = 1
        elif episode < p.count:
            started += p.clock + 1 - p.ages[episode]
            episode, is_idle, done = episode + 1, 0, 0
    next.progress[_EPISODE], next.progress[_IS_IDLE], next.progress[_SUBSTEPS_DONE] = episode, is_idle, done
    next.started = started


@internals.inlined
def _holds(terms: tuple[Term, ...], frame: Any, p: Any) -> Any:
    values: list[Any] = []
    for op, operands, name in terms:
        if op == "entry":
            values.append(getattr(frame, _FIELD + name).flat.select(operands).load())
        elif op == "age":
            values.append(p.clock + 1)
        elif op == "number":
            values.append(p.numbers.select(operands).load())
        else:
            values.append(_OPERATIONS[op](*(values[place] for place in operands)))
    return values[-1]

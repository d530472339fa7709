"""`dl.Step`, a step as its author writes it, and its assembly into one flat `Program`."""

import dataclasses
import keyword
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from difflab import arguments
from difflab.compiler.constants import Constants
from difflab.program.capacity import Capacity, Expected, Size
from difflab.program.control import Sensors
from difflab.program.operation import Operation
from difflab.program.program import ACTION, GOAL, Alarm, Program, Scratch
from difflab.program.sensors import assemble_sensors
from difflab.program.stages import Stage, Sweep
from difflab.program.state import State
from difflab.quantities import tensors_in

Shapes = Mapping[str, tuple[int, ...]]
Declared = Size | Sequence[Size] | Tensor | Scratch
TAKEN_BY_P = (ACTION, GOAL, "dt", "time", "clock")


class Block:
    """Stands among stages for a part of a step that depends on the shapes of the fields around it."""

    def _step(self, shapes: Mapping[str, Sequence[Any]], state: Shapes) -> "Step":
        """`shapes` has the state's fields, and the scratch that has been declared so far."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A substep, or a part of one, as data. It may stand among the stages of another, which then has all of it.

    Args:
        stages: What runs, in order: `stage.over(...)`, a stage without indices, a block such as `Solve`, or a `Step`.
        scratch: For each field that lives for one substep: its shape, `integers`, `doubles` or `transient`.
        options: Python constants for `ti.static`, read as `p.name`. Each new value compiles again.
        action_size: The length of `p.action`.
        alarms: Integer scratch fields of shape (), each with a message, or a message and the field to blame.
            Setting one raises `SimulationError`.
        observation: Stages that read the state and `p`, and fill their own scratch field `observation`.
            They make `observe`, and run inside the step's launch before a traced policy. They replace an inner step's.
        operation: Takes many steps at once, in place of the stages.
        float64_if: An integer scratch field of shape (), which a stage sets where float32 is too coarse. That launch is
            then made again in float64, as is the rest of the rollout. Results and gradients stay float32.
        finer_if: One of `alarms`. An environment that raises it takes that step again with 8 times the substeps, and
            so on up to 4,096 times. For such a step, `derive` is called again with that many `substeps`.
        check_start: Is called with the state from which a rollout or a call starts, and raises if that will not do.
    """

    stages: "Sequence[Sweep | Stage | Step | Block]" = ()
    _: dataclasses.KW_ONLY
    scratch: Mapping[str, Declared] = dataclasses.field(default_factory=dict)
    options: Mapping[str, Hashable] = dataclasses.field(default_factory=dict)
    action_size: int = 0
    alarms: Mapping[str, str | tuple[str, str]] = dataclasses.field(default_factory=dict)
    observation: "Step | None" = None
    operation: Operation | None = None
    float64_if: str | None = None
    finer_if: str | None = None
    check_start: Callable[[State], None] | None = None


class AssembledStep(NamedTuple):
    shapes: Shapes
    program: Program  # whose sizes may still be capacities
    capacities: Sequence[tuple[str, Expected]]
    sensors: Sensors | None
    operation: Operation | None
    float64_if: tuple[str, ...]
    finer_if: tuple[str, ...]  # the fields that these alarms blame
    start_checks: Sequence[Callable[[State], None]]

    def check_start(self, state: State) -> None:
        for check in self.start_checks:
            check(state)


def assemble(step: Step, shapes: Shapes, parameters: Collection[str], substeps: int) -> AssembledStep:
    """Flatten and check a step, for state fields of these `shapes`."""
    fields: dict[str, Scratch] = {}
    parts = list(_flattened(step, shapes, fields))
    steps, sweeps = [p for p in parts if isinstance(p, Step)], [p for p in parts if isinstance(p, Sweep)]
    sizes: Sequence[Size] = [size for field in fields.values() for size in field.shape] + [
        n for sweep in sweeps for n in sweep.extent
    ]
    capacities = list(dict.fromkeys((size.count, size.expected) for size in sizes if isinstance(size, Capacity)))
    for name, _ in capacities:
        fields.setdefault(name, Scratch(name, (), is_integer=True))
    alarms = list(dict.fromkeys(alarm for part in steps for alarm in part.alarms.items()))
    counters = [name for name, field in fields.items() if field.is_integer and not (field.shape or field.is_transient)]
    float64_if = tuple(dict.fromkeys(part.float64_if for part in steps if part.float64_if is not None))
    counts = [sweep.count for sweep in sweeps if sweep.count]
    for name in (*counts, *(name for name, _ in (*alarms, *capacities)), *float64_if):
        arguments.one_of("count or alarm (an integer scratch field of shape ())", name, counters)
    for name in fields:
        check_name(name, "scratch field", taken=shapes)
    options = {name: option for part in steps for name, option in part.options.items()}
    check_options(options, parameters)
    if not sweeps:
        raise ValueError("A step needs at least one stage.")
    for sweep in (sweep for sweep in sweeps if sweep.sees_gradients and sweep.role != "substitute"):
        raise ValueError(f"Stage {sweep.stage.name} is bound to a gradient, which only the substitute of a Solve has.")
    sweeps.sort(key=lambda sweep: sweep.role == "inverse")  # only backward runs those, so they must split no kernel
    program = Program(
        state=tuple(shapes),
        scratch=tuple(dataclasses.replace(field, shape=_bare(field.shape)) for field in fields.values()),
        parameters=tuple(parameters),
        options=Constants(options.items()),
        sweeps=tuple(dataclasses.replace(sweep, extent=_bare(sweep.extent)) for sweep in sweeps),
        substeps=substeps,
        action_size=max(arguments.count("action_size", part.action_size, least=0) for part in steps),
        alarms=tuple(Alarm(name, why) if isinstance(why, str) else Alarm(name, *why) for name, why in alarms),
    )
    observation = _observation_of(step)
    operation = next((part.operation for part in steps if part.operation), None)
    for part in (part for part in steps if part.operation):
        if sum(isinstance(inner, Sweep) for inner in _flattened(part, shapes, fields)) < len(sweeps):
            raise ValueError("An operation stands in for all the stages. Give it to a Step that holds them all.")
    sensors = sensors_of(observation, shapes) if observation else None
    finer_if, start_checks = _finer_if(steps, program), [part.check_start for part in steps if part.check_start]
    return AssembledStep(shapes, program, capacities, sensors, operation, float64_if, finer_if, start_checks)


def _finer_if(steps: Sequence[Step], program: Program) -> tuple[str, ...]:
    blamed = {alarm.name: alarm.field or alarm.name for alarm in program.alarms if alarm.capacity is None}
    names = [part.finer_if for part in steps if part.finer_if is not None]
    for name in names:
        arguments.one_of("alarm for finer_if", name, blamed)
    return tuple(blamed[name] for name in names)


def _flattened(part: object, shapes: Shapes, fields: dict[str, Scratch]) -> Iterator[Step | Sweep]:
    """Each step, and then what it holds. Their scratch joins `fields`."""
    if isinstance(part, Block):
        part = part._step({**shapes, **{name: field.shape for name, field in fields.items()}}, shapes)
    if isinstance(part, Stage | Sweep):
        yield part if isinstance(part, Sweep) else part.over()
        return
    if not isinstance(part, Step):
        raise TypeError(f"{part!r} is not a stage. Decorate it with @dl.stage, @dl.array_stage or @dl.bookkeeping.")
    for name, given in part.scratch.items():
        if fields.setdefault(name, field := Scratch.of(name, given)) != field:
            raise ValueError(f"Two parts of a step declare different scratch fields named {name!r}. Rename one.")
    yield part
    for inner in part.stages:
        yield from _flattened(inner, shapes, fields)


def _observation_of(step: Step) -> Step | None:
    """Its own, or else that of the last step in it that has one."""
    inner = (_observation_of(part) for part in reversed(step.stages) if isinstance(part, Step))
    return step.observation or next(filter(None, inner), None)


def _bare(sizes: Iterable[Any]) -> tuple[Any, ...]:
    """Without what capacities expect: caches keep a program, and a method would keep its simulator alive."""
    return tuple(dataclasses.replace(size, expected=0) if isinstance(size, Capacity) else size for size in sizes)


def sensors_of(observation: object, shapes: Shapes) -> Sensors:
    """Flatten and check an observation."""
    if not isinstance(observation, Step):
        raise TypeError('observation must be a dl.Step(stages, scratch={"observation": size}).')
    assembled = assemble(observation, shapes, (), substeps=1)
    return assemble_sensors(assembled.program, assembled.capacities, assembled.float64_if)


def check_options(options: Mapping[str, object], parameters: Collection[str]) -> None:
    for name, option in options.items():
        check_name(name, "simulator option", taken=(*TAKEN_BY_P, *parameters))
        if any(tensors_in(option)) or not isinstance(option, Hashable):
            raise TypeError(f"Option {name} must be a hashable constant. Tensors go in parameters.")


def check_name(name: str, what: str, taken: Iterable[str]) -> None:
    if not name.isidentifier() or keyword.iskeyword(name) or name.startswith("_") or name in taken:
        raise ValueError(f"{name!r} cannot name a {what}: it is taken, or is not a public identifier. Rename it.")

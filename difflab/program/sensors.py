"""Makes `Sensors` of an observation's stages. Its fields get names of their own, so it may reuse parts of the step."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from difflab.program.capacity import Capacity, Expected
from difflab.program.control import Sensors
from difflab.program.program import OBSERVATION, OBSERVING, Program
from difflab.program.stages import GRADIENT, NOW, Solving, Sweep


def assemble_sensors(
    program: Program, capacities: Sequence[tuple[str, Expected]], float64_if: Sequence[str]
) -> Sensors:
    """`program` is the observation, assembled as if it were a step."""
    _check_stages(program)
    fields = {field.name: field for field in program.scratch}
    seen = fields.pop("observation", None)
    if seen is None or len(seen.shape) != 1 or seen.is_integer or not isinstance(seen.shape[0], int):
        raise ValueError('An observation says how many numbers it writes with scratch={"observation": size}.')
    names = {name: OBSERVING + name for name in fields} | {"observation": OBSERVATION}
    # A signal has one frame a step, which is all that these need. But launches look for some among the scratch.
    in_scratch = {name for name, field in fields.items() if field.is_transient or field.is_double}
    in_scratch |= {*dict(capacities), *float64_if, *(alarm.name for alarm in program.alarms)}
    in_scratch |= {name for sweep in program.sweeps for name in sweep.solve or ()}
    renamed = {
        name: dataclasses.replace(field, name=names[name], shape=_renamed_sizes(field.shape, names))
        for name, field in fields.items()
    }
    return Sensors(
        sweeps=tuple(_renamed_sweep(sweep, names) for sweep in program.sweeps),
        size=seen.shape[0],
        own_signals=tuple(field for name, field in renamed.items() if name not in in_scratch),
        scratch=tuple(field for name, field in renamed.items() if name in in_scratch),
        alarms=tuple(
            alarm._replace(name=names[alarm.name], field=names.get(alarm.field or alarm.name, alarm.field))
            for alarm in program.alarms
        ),
        capacities=tuple((names[count], expected) for count, expected in capacities),
        float64_if=tuple(names[name] for name in float64_if),
    )


def _check_stages(program: Program) -> None:
    if program.is_seen_by_torch or program.options or any(sweep.is_repeated for sweep in program.sweeps):
        raise ValueError(
            "An observation has only Taichi stages, with no options, no Repeat, and no Solve that lacks a substitute. "
            "For more, override observe()."
        )
    if program.finishes:  # it may observe a step's start or its end, so no one history is what it read
        raise ValueError(f"Stage {program.finishes[0][1].stage.name} is in an observation. Leave its finish= out.")
    if any("observation" in sweep.solve for sweep in program.sweeps if sweep.solve):
        raise ValueError("A Solve cannot work on the field `observation`. Give it another, and copy that.")


def _renamed_sizes(sizes: Iterable[Any], names: Mapping[str, str]) -> tuple[Any, ...]:
    return tuple(dataclasses.replace(n, count=names[n.count]) if isinstance(n, Capacity) else n for n in sizes)


def _renamed_sweep(sweep: Sweep, names: Mapping[str, str]) -> Sweep:
    def renamed(meaning: str) -> str:
        prefix = next((prefix for prefix in (GRADIENT, NOW) if meaning.startswith(prefix)), "")
        name = meaning.removeprefix(prefix)
        return prefix + names.get(name, name)

    return dataclasses.replace(
        sweep,
        aliases=tuple(({**names} | {name: renamed(meaning) for name, meaning in sweep.aliases}).items()),
        extent=_renamed_sizes(sweep.extent, names),
        count=sweep.count and names[sweep.count],
        solve=sweep.solve and Solving(*map(renamed, sweep.solve)),
    )

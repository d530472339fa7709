"""The kernels that run element stages. `step` is a `Dispatcher`, which exists only while they compile."""

from difflab.language import Static, ti

_UNROLLED = 32  # Taichi warns of a longer static loop


def fused(step: Static, start: int, stop: int, batch: int) -> None:
    """Every stage of every substep in `start..stop`, one environment to a thread.

    Taichi's adjoint reverses each loop but keeps sibling loops in their order, so for an adjoint `step`
    lists its stages backwards. That holds only while no variable is declared between the loops.
    """
    ti.loop_config(serialize=step.is_serial, block_dim=step.block)
    for env in range(batch):
        for count in range(stop - start):
            for first in ti.static(range(0, len(step.stages), _UNROLLED)):
                for stage in ti.static(range(len(step.stages))[first : first + _UNROLLED]):
                    for i in range(step.extent(stage, 0, env, step.substep(start, stop, count))):
                        if ti.static(step.stages[stage].rank < 2):
                            step.call(stage, env, step.substep(start, stop, count), i, 0, 0)
                        else:
                            for j in range(step.capacity(stage, 1)):
                                if ti.static(step.stages[stage].rank == 2):
                                    step.call(stage, env, step.substep(start, stop, count), i, j, 0)
                                else:
                                    for k in range(step.capacity(stage, 2)):
                                        step.call(stage, env, step.substep(start, stop, count), i, j, k)


def single(step: Static, substep: int) -> None:
    """One stage of one environment, as a nest of loops. difflab's own compiler gives those lanes and threads."""
    for i in range(step.extent(0, 0, 0, substep)):
        if ti.static(step.stages[0].rank < 2):
            step.call(0, 0, substep, i, 0, 0)
        else:
            for j in range(step.capacity(0, 1)):
                if ti.static(step.stages[0].rank == 2):
                    step.call(0, 0, substep, i, j, 0)
                else:
                    for k in range(step.capacity(0, 2)):
                        step.call(0, 0, substep, i, j, k)


def stepped(step: Static, start: int, stop: int, batch: int) -> None:
    """One stage at substep `start`, one element to a thread."""
    ti.loop_config(serialize=step.is_serial)
    for env, i, j, k in ti.ndrange(batch, step.capacity(0, 0), step.capacity(0, 1), step.capacity(0, 2)):
        if i < step.extent(0, 0, env, start):
            step.call(0, env, start, i, j, k)

"""The two kernels that run element stages. `scene` is a `Scene`, which exists only while they compile."""

from difflab.engine.backend.lanes import COLUMNS
from difflab.engine.backend.language import Static, ti

_UNROLLED = 32  # Taichi warns of a longer static loop


def fused(scene: Static, start: int, stop: int, batch: int) -> None:
    """Every stage of every substep in `start..stop`, one environment to a thread.

    Taichi's adjoint reverses each loop but keeps sibling loops in their order, so for an adjoint `scene`
    lists its stages backwards. That holds only while no variable is declared between the loops.
    """
    ti.loop_config(serialize=scene.is_serial, block_dim=scene.block)
    for env in range(batch):
        for count in range(stop - start):
            for first in ti.static(range(0, len(scene.stages), _UNROLLED)):
                for stage in ti.static(range(len(scene.stages))[first : first + _UNROLLED]):
                    for i in range(scene.extent(stage, 0, env, scene.substep(start, stop, count))):
                        if ti.static(scene.stages[stage].rank < 2):
                            scene.call(stage, env, scene.substep(start, stop, count), i, 0, 0)
                        elif ti.static(scene.has_lanes(stage)):
                            t = scene.substep(start, stop, count)
                            for block in range(scene.blocks(stage)):
                                scene.call(stage, env, t, i, scene.block_of(stage, block), 0)
                            for j in range(scene.capacity(stage, 1) - scene.blocks(stage) * COLUMNS):
                                scene.call(stage, env, t, i, scene.left_over(stage, j), 0)
                        else:
                            for j in range(scene.capacity(stage, 1)):
                                if ti.static(scene.stages[stage].rank == 2):
                                    scene.call(stage, env, scene.substep(start, stop, count), i, j, 0)
                                else:
                                    for k in range(scene.capacity(stage, 2)):
                                        scene.call(stage, env, scene.substep(start, stop, count), i, j, k)


def stepped(scene: Static, start: int, stop: int, batch: int) -> None:
    """One stage at substep `start`, one element to a thread."""
    ti.loop_config(serialize=scene.is_serial)
    for env, i, j, k in ti.ndrange(batch, scene.capacity(0, 0), scene.capacity(0, 1), scene.capacity(0, 2)):
        if i < scene.extent(0, 0, env, start):
            scene.call(0, env, start, i, j, k)

"""What differs before torch 2.13. These pass on such a torch, and on a later one that pretends to be one."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import difflab as dl
from difflab import torch_internals
from difflab.simulators import MassSpring
from difflab.vision import WaterRenderer
from difflab.vision.morphology import grey_erosion
from tests.second_release import square


@pytest.mark.parametrize("is_whole", [False, True])
@pytest.mark.parametrize("name", ["start", "rollout", "call", "op", "renderer", "morphology"])
def test_compiling_on_an_older_torch_names_the_cure(name, is_whole, monkeypatch):
    monkeypatch.setattr(torch_internals, "CAN_COMPILE", False)
    sim, camera, image = MassSpring([[0, 0], [1, 0]], [[0, 1]]), WaterRenderer(torch.rand(3, 6, 6)), torch.rand(1, 6, 6)
    start = sim.initial_state()
    function = {
        "start": lambda: sim.initial_state(x=2 * start.x).x,
        "rollout": lambda: dl.rollout(sim, start, 3).x,
        "call": lambda: sim(start).x,
        "op": lambda: square(image[0, 0]),
        "renderer": lambda: camera(image),
        "morphology": lambda: grey_erosion(image[None], 3),
    }[name]
    assert function().isfinite().all()
    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"needs torch 2\.13 or later under torch\.compile"):
        torch.compile(function, fullgraph=is_whole, backend="eager")()


@pytest.mark.parametrize("is_older", [False, True])
def test_a_checkpoints_hooks_are_told_from_an_ops(is_older, monkeypatch):
    if is_older:
        monkeypatch.setattr(torch_internals, "_SHOWS_HOOKS", False)
    found = [torch_internals.saves_through_hooks()]

    def segment(x):
        found.append(torch_internals.saves_through_hooks())
        with torch_internals.autograd_inside_op():
            found.append(torch_internals.saves_through_hooks())
        return x.sin()

    checkpoint(segment, torch.ones(1, requires_grad=True), use_reentrant=False)
    assert found == [False, True, False]

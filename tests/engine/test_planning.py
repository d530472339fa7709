"""No step of planning may change a gradient. The contract covers fusing, and environments on threads."""

import gc
import logging
import re
from types import SimpleNamespace

import pytest
import torch

import difflab as dl
from difflab.runtime import buffers, memory
from difflab.simulators import MassSpring, Smoke
from tests.engine.chain import chain
from tests.helpers import close


@pytest.fixture
def smoke():
    fields = {"velocity": 3 * torch.randn(2, 7, 21, 2).double(), "density": torch.rand(2, 7, 21).double()}

    def gradients():
        sim = Smoke((7, 21), pressure_iterations=2, dtype=torch.float64)
        start = sim.initial_state(**{name: field.requires_grad_() for name, field in fields.items()})
        return torch.cat(
            [
                g.flatten()
                for g in torch.autograd.grad(dl.rollout(sim, start, 20).density.square().sum(), list(fields.values()))
            ]
        )

    return gradients


def test_fields_without_history(smoke, monkeypatch):
    expected = smoke()
    monkeypatch.setattr(
        "difflab.simulators.smoke.flow.dl", SimpleNamespace(**vars(dl) | {"transient": lambda shape: shape})
    )
    close(smoke(), expected)


def test_reused_memory_is_clean_and_never_in_use(smoke, monkeypatch):
    expected = smoke()
    monkeypatch.setattr(buffers, "_SMALLEST", 1)
    held = buffers.zeros((2, 21, 7, 21), torch.float64, torch.empty(0)).fill_(5)[1]
    for _ in range(3):
        close(smoke(), expected)
    assert (held == 5).all()
    assert len(buffers._idle) >= 2


def test_keeping_the_last_segments(monkeypatch):
    sim, actions = chain(), torch.randn(500, 1, 5, dtype=torch.float64, requires_grad=True)
    monkeypatch.setattr(memory, "_KEPT_WITHOUT_CHECKPOINTS", 40_000)
    monkeypatch.setattr(memory, "_SMALLEST_SEGMENT", 10_000)
    paths = [dl.rollout(sim, sim.initial_state(), 500, actions=actions, checkpoint=way) for way in ("auto", None)]
    close(*(torch.autograd.grad(path.x.square().sum(), actions)[0] for path in paths))


def test_pruning_and_leaving_out_dashpots():
    robot, found = MassSpring.from_scene("walker", dtype=torch.float64), []
    x = (robot.default_x + 0.002 * torch.randn_like(robot.default_x)).requires_grad_()
    for wanted in (False, True):
        parameters = {name: value.clone().requires_grad_(wanted) for name, value in robot.parameter_values().items()}
        loss = dl.rollout(robot, robot.initial_state(x=x), 100, parameters=parameters).x.square().sum()
        found.append(torch.autograd.grad(loss, [x, parameters["dashpot"]][: 1 + wanted]))
    close(found[0][0], found[1][0], 1e-9)
    assert found[1][1].any()


def test_the_plan_is_logged(smoke, caplog):
    with caplog.at_level(logging.DEBUG, "difflab"):
        smoke()
    assert "Forward: advect, diverge" in caplog.text
    assert re.search(r"Without history: [^.]*divergence", caplog.text)
    assert "leave out: buoyancy" in caplog.text


@pytest.mark.slow
def test_buffers_may_come_back_at_any_moment():
    """The collector frees a tensor in a cycle during whichever allocation comes next."""
    like, thresholds = torch.empty(0), gc.get_threshold()
    idle = [buffers.zeros([2**17 + n], torch.float32, like) for n in range(100)]
    del idle
    try:
        for allocations in range(1, 40, 4):
            tensor = buffers.zeros([2**18], torch.float32, like).fill_(1)
            gc.disable()
            gc.collect()  # also empties Python's spare tuples, so that new ones count
            cycle = [tensor]
            cycle.append(cycle)
            del cycle, tensor
            gc.set_threshold(gc.get_count()[0] + allocations)
            gc.enable()
            assert not buffers.zeros([2**18], torch.float32, like).any()
    finally:
        gc.set_threshold(*thresholds)

"""One scene on several threads."""

import concurrent.futures
import logging
import types

import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.compiler.cpu import contention
from difflab.compiler.cpu.schedule import barriers_before
from difflab.compiler.tasks import Memory, Task, Window
from difflab.runtime.kernels.kernel import Kernel
from difflab.simulators import MPM, Smoke, Water
from tests.helpers import close


@dl.stage
def spread(now, next, p, i):
    next.x[p.target[i]] += 0.5 * now.x[i] * now.x[p.target[i]] + 0.5 * now.x[i]


def scatterer():
    count = 40_000
    sim = dl.Simulator(
        state={"x": torch.rand(count) / 9},
        parameters={"target": torch.randint(count, (count,))},
        stages=[spread.over(count)],
    )
    return sim, {"x": sim.default_x}


SCENES = {
    "spread": scatterer,
    "scatter": lambda: (MPM(x := 0.2 + 0.4 * torch.rand(4000, 2)), {"x": x}),
    "advect": lambda: (Smoke(96, pressure_iterations=4), {"velocity": torch.randn(96, 96, 2)}),
    "_run_frames": lambda: (Water(200), {"height": torch.randn(200, 200)}),
}


def outcome(sim, start):
    leaves = {name: field.clone().requires_grad_() for name, field in start.items()}
    path = dl.rollout(sim, sim.initial_state(**leaves), 8)
    ends = [getattr(path, name)[-1] for name in leaves]
    return [*ends, *torch.autograd.grad(ends, list(leaves.values()), [end.detach().cos() for end in ends])]


@pytest.mark.parametrize("stage", SCENES)
def test_threads_share_a_large_scene_and_repeat_bit_for_bit(stage, threads, caplog):
    scene = SCENES[stage]()
    threads(1)
    alone = outcome(*scene)
    threads(4)
    with caplog.at_level(logging.DEBUG, "difflab"):
        runs = [outcome(*scene) for _ in range(5)]
    assert f" {stage} has lanes across elements; and 4 threads across elements" in caplog.text
    for expected, first, *later in zip(alone, *runs, strict=True):
        close(first, expected, 1e-3)
        assert all(torch.equal(first, again) for again in later)


def test_rollouts_from_several_python_threads_do_not_mix(threads):
    threads(2)
    scenes = [scatterer() for _ in range(3)]
    expected = [outcome(*scene) for scene in scenes] * 4
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for found, right in zip(pool.map(lambda scene: outcome(*scene), scenes * 4), expected, strict=True):
            close(found[1], right[1], 1e-5)


def test_a_loop_under_an_if_stays_in_order(threads, caplog):
    def scan(x: ti.types.ndarray(), is_wanted: ti.template()):
        if is_wanted:
            for i in range(1, x.shape[0]):
                x[i] = x[i - 1] + 1

    threads(2)
    with caplog.at_level(logging.DEBUG, "difflab"):
        Kernel(scan).run(x := torch.zeros(10**6), True)
    assert "one thread, since one element may write a place in x that another uses" in caplog.text
    assert x[-1] == 10**6 - 1


def test_threads_that_lose_their_cores_are_left_out_for_a_while(monkeypatch):
    now, limit = [100.0], contention.ThreadLimit()
    monkeypatch.setattr(contention, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    limit.record(8, seconds=0.1, running=0.09)
    assert limit.apply(8) == 8
    limit.record(8, seconds=0.1, running=0.05)
    assert (limit.apply(8), limit.apply(2)) == (4, 2)
    now[0] += 10
    assert limit.apply(8) == 8


def test_fewer_threads_than_parts_give_the_same_bits(threads, monkeypatch):
    threads(4)
    scene, runs = scatterer(), []
    for most in (4, 2, 1):
        monkeypatch.setattr(contention.ThreadLimit, "apply", lambda self, threads, most=most: min(threads, most))
        runs.append(outcome(*scene))
    for first, *later in zip(*runs, strict=True):
        assert all(torch.equal(first, again) for again in later)


def test_a_stage_of_one_element_is_not_divided(threads, caplog):
    @dl.bookkeeping
    def count_up(now, next, p):
        for i in range(now.n.shape[0]):
            next.n[(7 * i) % now.n.shape[0]] = now.n[i] + 1

    threads(2)
    sim = dl.Simulator(state={"n": torch.zeros(10**5, dtype=torch.int32)}, stages=[count_up])
    with caplog.at_level(logging.DEBUG, "difflab"):
        assert sim(sim.initial_state()).n.eq(1).all()
    assert "one thread, since it is too little work" in caplog.text


def test_helper_tasks_that_would_deal_one_entry_to_two_threads_have_a_barrier_between():
    def helper(base, length, key="arena"):
        return Task(None, {"target": Memory(key, "f32", length, Window(base))}, length, is_helper=True)

    history, first_frame, second_frame = helper(0, 400), helper(0, 40), helper(160, 40)
    tasks = [
        history,
        helper(0, 40, "input"),
        first_frame,
        first_frame,
        second_frame,
        first_frame._replace(is_helper=False),
    ]
    assert barriers_before(tasks) == [True, False, True, False, False, True]

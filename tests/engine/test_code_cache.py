"""The cache of traced stages and machine code."""

import gc
import sys
import types

import numpy as np
import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.compiler.cpu import machine
from difflab.runtime.stages import stage_tracing
from tests.engine.chain import chain
from tests.helpers import close, run_program

PROGRAM = """
import taichi as ti
import torch

import difflab as dl
from difflab.compiler.cpu import machine
from difflab.runtime.stages import stage_tracing
from helpers import helper

GLOBAL = 3.0
compiled, compile = [], machine._compile
machine._compile = lambda text: compiled.append(text) or compile(text)
trace = stage_tracing._trace
stage_tracing._trace = lambda *given: compiled.append(given) or trace(*given)


@dl.stage
def grow(now, next, p, i):
    next.x[i] = 2.0 * GLOBAL * helper(now.x[i])


sim, x = dl.Simulator(state={"x": torch.ones(20)}, stages=[grow.over(20)]), torch.ones(20, requires_grad=True)
(last := dl.rollout(sim, sim.initial_state(x=x), 1).x[-1, 0, 0]).backward()
print(last.item(), x.grad[0].item(), len(compiled))
"""
HELPERS = "import taichi as ti\n\n\n@ti.func\ndef helper(x):\n    return 5.0 * x\n"


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a process. Returns the factor that the program applies, and how many functions it traced or compiled."""
    monkeypatch.setenv("TI_OFFLINE_CACHE_FILE_PATH", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python's own cache misses an edit within the same second

    def run(old="", new=""):
        (tmp_path / "helpers.py").write_text(HELPERS.replace(old, new))
        value, gradient, compiled = run_program(tmp_path, PROGRAM.replace(old, new)).split()[-3:]
        assert value == gradient
        return float(value), int(compiled)

    return run


def test_a_warm_start_compiles_nothing_and_a_damaged_cache_is_made_again(start, tmp_path):
    factor, cold = start()
    assert (factor, start()) == (30, (30, 0))
    entries = sorted((tmp_path / "cache" / "difflab").iterdir())
    contents = [entry.read_bytes() for entry in entries]
    assert len(entries) == cold > 4
    for number, (entry, content) in enumerate(zip(entries, contents, strict=True)):
        flipped = content[:-200] + bytes([content[-200] ^ 1]) + content[-199:]
        entry.write_bytes([b"", content[: len(content) // 2], flipped, contents[number - 1]][number % 4])
    assert start() == (30, cold)


@pytest.mark.slow
def test_an_edit_to_a_stage_a_helper_or_a_global_is_never_missed(start):
    assert start()[0] == 30
    assert start("2.0 *", "4.0 *") == (60, 3)
    assert start("5.0 *", "7.0 *") == (42, 3)
    assert start("= 3.0", "= 9.0") == (90, 3)


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_costs_only_time(start, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "difflab").touch()
    assert start()[0] == 30


settings = types.ModuleType("settings")
FACTOR, PAIR, TABLE, HOLDER, KIND = 1.0, (1.0,), np.ones(1), types.SimpleNamespace(factor=1.0), ti.f32


def plain_factor():
    return FACTOR


@ti.func
def through_a_helper(x):
    return FACTOR * x


@ti.func
def through_a_template(x, holder: ti.template()):
    return holder.factor * x


def by_global(now, next, p):
    next.x = FACTOR * now.x


def by_tuple(now, next, p):
    next.x = PAIR[0] * now.x


def by_helper(now, next, p):
    next.x = through_a_helper(now.x)


def by_module(now, next, p):
    next.x = through_a_template(now.x, settings)


def by_option(now, next, p):
    next.x = p.factor * now.x


def by_annotation(now, next, p):
    factor: KIND = 2.5
    next.x = factor * now.x


def by_result_type(kind):
    @ti.func
    def converted(x) -> kind:
        return x

    def stage(now, next, p):
        next.x = converted(2.5) * now.x

    return stage


def by_array(now, next, p):
    next.x = TABLE[0] * now.x


def by_object(now, next, p):
    next.x = HOLDER.factor * now.x


def by_python(now, next, p):
    next.x = ti.static(plain_factor()) * now.x


def by_getattr(now, next, p):
    next.x = ti.static(getattr(settings, "fac" + "tor")) * now.x


def by_closure(factor):
    def stage(now, next, p):
        next.x = factor * now.x

    return stage


CERTAIN = [by_global, by_tuple, by_helper, by_module, by_option, by_annotation, by_closure, by_result_type]


@pytest.mark.filterwarnings("ignore:.*non-taichi function")
@pytest.mark.parametrize("function", [*CERTAIN, by_array, by_object, by_python, by_getattr])
def test_a_new_stage_sees_each_value_that_its_source_can_reach(function, monkeypatch):
    """A new `Stage` is new to the process, so it can only be found on disk."""
    traces, trace = [], stage_tracing._trace
    monkeypatch.setattr(stage_tracing, "_trace", lambda *given: traces.append(given) or trace(*given))
    for factor in (2.5, 2.0, 2.5):
        values = {"FACTOR": factor, "PAIR": (factor,), "KIND": ti.f32 if factor == 2.5 else ti.i32}
        for name, value in values.items():
            monkeypatch.setattr(sys.modules[__name__], name, value)
        TABLE[0] = HOLDER.factor = settings.factor = factor
        traces.clear()
        made = {by_closure: by_closure(factor), by_result_type: by_result_type(KIND)}
        stage = dl.stage(made.get(function, function))
        sim = dl.Simulator(state={"x": torch.ones(())}, stages=[stage], options={"factor": factor})
        assert sim(sim.initial_state()).x.item() == factor
    assert len(traces) == (function not in CERTAIN)


def test_the_options_of_the_engines_own_stages_count():
    sim, x = chain(), torch.linspace(-1, 1, 5, dtype=torch.float64)
    for activation in (torch.relu, torch.tanh, torch.sigmoid):
        start = sim.initial_state(x=torch.cat([x, x[:1]]))
        actions = dl.rollout(sim, start, 1, policy=lambda seen, f=activation: f(seen[:, :5])).actions
        close(actions[0, 0], activation(x))


@dl.stage(check_indices=False)
def bend(now, next, p, i):
    now.second[i] = now.first[i] * now.first[i] + now.third[i]


@dl.stage
def fill(now, next, p, i):
    now.first[i], now.third[i] = now.u[i], 0.5


@dl.stage
def drain(now, next, p, i):
    next.u[i] = now.last[i]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ({"first": "other", "second": "last"}, lambda u: 0 * u + 0.5),
        ({"first": "second", "second": "last"}, lambda u: (u * u + 0.5) ** 2 + 0.5),
        ({"third": "first", "second": "last"}, lambda u: u * u + u),
        ({"second": "last"}, lambda u: u * u + 0.5),
    ],
)
def test_a_stage_that_is_bound_to_other_fields_uses_those(names, expected):
    """It shares a tracing with the unbound one, where that is sound."""
    sim = dl.Simulator(
        state={"u": torch.zeros(9, dtype=torch.float64)},
        scratch=dict.fromkeys(("first", "second", "third", "other", "last"), 9),
        stages=[fill.over(9), bend.over(9), bend.over(9).bind(**names), drain.over(9)],
    )
    u = torch.rand(1, 9, dtype=torch.float64, requires_grad=True)
    ends = sim(sim.initial_state(u=u)).u, expected(u)
    torch.testing.assert_close(*ends)
    torch.testing.assert_close(*(torch.autograd.grad(end.sum(), u)[0] for end in ends))


@dl.stage
def add_up(now, next, p, i):
    next.u[i] = (now.u[i] * p.weight).sum()


def test_a_tracing_serves_only_arrays_of_its_own_kinds_and_vector_sizes():
    for size, weight in ((2, 0.5), (5, 0.5), (5, torch.tensor(3)), (2, torch.tensor(3)), (3, 0.5)):
        sim = dl.Simulator(state={"u": torch.ones(4, size)}, parameters={"weight": weight}, stages=[add_up.over(4)])
        assert (sim(sim.initial_state()).u == size * weight).all()


@dl.stage(check_indices=False)
def look_up(now, next, p, i):
    next.u[i] = p.first


def test_a_binding_to_a_parameter_holds_beside_scratch_of_the_same_names():
    stages, both = [look_up.over(3).bind(first="second")], {"first": 1.0, "second": 2.0}
    sim = dl.Simulator(state={"u": torch.zeros(3)}, scratch=dict.fromkeys(both, 3), parameters=both, stages=stages)
    assert (sim(sim.initial_state()).u == 2).all()


def test_machine_code_goes_with_its_stage_and_simulator():
    def run(rate):
        sim = dl.Simulator(state={"x": torch.ones(())}, stages=[dl.stage(by_closure(rate))])
        sim(sim.initial_state(x=torch.ones((), requires_grad=True))).x.backward()
        return sim

    def libraries():
        gc.collect()
        return sum(type(held) is machine.Library for held in gc.get_objects())

    run(0.1)
    before, sim = libraries(), run(0.2)
    assert libraries() == before + 2
    del sim
    assert libraries() == before

"""The CUDA back end, in the emulator. `pytest --device emulated` runs far more."""

import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.compiler.cuda import geometry, nvrtc, schedule
from difflab.compiler.cuda.driver import Properties
from difflab.controllers import MLP
from difflab.runtime import buffers
from difflab.runtime.kernels.kernel import Kernel
from difflab.simulators import MPM
from tests.emulator import races
from tests.emulator.driver import SCHEDULES, emulate, force_schedule
from tests.engine import test_native
from tests.engine.chain import chain
from tests.engine.test_statements import op_with
from tests.fuzzing.judging import judge
from tests.fuzzing.programs import loop_program
from tests.helpers import assert_matches, close, leaf

ROOT = Path(__file__).parents[1]
Array = ti.types.ndarray()


@pytest.fixture(params=SCHEDULES)
def gpu(request, monkeypatch):
    """By each schedule. An op that has run before keeps its back end, so these tests make their own."""
    force_schedule(monkeypatch, request.param)
    return emulate(monkeypatch)


def compile_with_nvrtc(driver):
    pytest.importorskip("cuda.bindings")
    return [nvrtc.compile_text(text, architecture) for text in driver.texts for architecture in ("sm_80", "sm_90")]


@pytest.mark.parametrize("types", [("f32", "f32"), ("f64", "f64"), ("i32", "i32"), ("i64", "i32"), ("u8", "i32")])
def test_every_operator_is_the_cpus_and_compiles(types, monkeypatch):
    formulas = test_native.ANY_TYPES + (test_native.REAL if types[0][0] == "f" else test_native.WHOLE)
    formulas += ["ti.math.popcnt(a)", "ti.math.clz(a)"] if types[0] == "i32" else []
    body = ["a, b = x[i], y[i]", *(f"z[{k}, i] = {formula}" for k, formula in enumerate(formulas))]
    x = (torch.rand(37) + 1) * 4 * (1 if types[0] == "u8" else torch.randn(37).sign())
    x, y = x.to(test_native.TYPES[types[0]]), (1 + 4 * torch.rand(37)).to(test_native.TYPES[types[1]])
    expected, found = torch.zeros(2, len(formulas), 37, dtype=x.dtype if x.is_floating_point() else torch.float32)
    Kernel(test_native.kernel_of(body, "xyz")).run(x, y, expected)
    driver = emulate(monkeypatch)
    Kernel(test_native.kernel_of(body, "xyz")).run(x, y, found)
    torch.testing.assert_close(found, expected, rtol=2e-6, atol=2e-6)
    assert all(binary.registers > 0 for binary in compile_with_nvrtc(driver))


@pytest.mark.parametrize("seed", [0, 1, 2, 8, 17])
def test_a_random_program_equals_its_plain_reading(seed, gpu):
    verdict, detail = judge(loop_program(seed))
    assert verdict == "right", detail
    assert gpu.calls["wait"]


@pytest.mark.parametrize("batch", [1, 3, 9])
def test_a_policys_rollout_equals_the_cpus_and_waits_once_each_way(batch):
    def outcome():
        sim = chain(stiffness=stiffness, substeps=3)
        path = dl.rollout(sim, sim.initial_state(x=x), 50, policy=policy, every=10, clip=0.5)
        return path.x, *torch.autograd.grad(path.x.square().sum(), [x, stiffness, *policy.parameters()])

    x, stiffness = leaf(0.11 * torch.arange(6) + 0.01 * torch.rand(batch, 6)), torch.nn.Parameter(leaf(100))
    policy = MLP(12, 5, hidden=8).double()
    expected = outcome()
    for name in SCHEDULES:
        with pytest.MonkeyPatch.context() as patch:
            force_schedule(patch, name)
            driver = emulate(patch)
            for pair in zip(outcome(), expected, strict=True):
                close(*pair)
        assert driver.calls["wait"] == 2
        assert bool(driver.calls["replay"]) == (name == "graph" and batch < 9)


@pytest.mark.parametrize(("rows", "block"), [(100, 256), (256, 128), (400, 64), (10**4, 32)])
def test_blocks_shrink_until_every_row_is_resident(rows, block):
    grid = geometry.Grid(1, rows, 256)
    found = geometry.with_rows_resident(grid, lambda threads: 132 * 256 // threads, Properties(32, 256, 132, 2112))
    assert found == grid._replace(block=block)


def sweeping_op():
    """Each sweep reads what other elements wrote in the last."""

    @dl.op(outputs={"y": "x", "z": "x"})
    def sweep(x: Array, count: int, y: Array, z: Array):
        for number in range(count):
            for i in range(x.shape[0]):
                z[i] = x[i] + y[(i + 1) % x.shape[0]]
            if number % 3 != 1:
                for i in range(x.shape[0]):
                    y[i] = ti.sin(z[(i + 7) % x.shape[0]])

    return sweep


@pytest.mark.parametrize(("size", "count"), [(200, 1), (200, 5), (9, 5)])
def test_threads_share_the_long_loops_inside_one_that_runs_in_order(size, count, gpu, caplog):
    x, y = torch.rand(size, dtype=torch.float64), torch.zeros(size)
    for number in range(count):
        y = (x + y.roll(-1)).roll(-7).sin() if number % 3 != 1 else y
    with caplog.at_level(logging.DEBUG, "difflab"):
        close(sweeping_op()(x, count)[0], y)
    assert ("threads across its inner loops" in caplog.text) == (size > 9)


def test_a_fault_of_one_thread_does_not_keep_it_from_the_barriers(gpu):
    @dl.op(outputs={"y": "x"})
    def rotate(x: Array, index: Array, y: Array):
        for sweep in range(x.shape[0] // 100):
            for i in range(x.shape[0]):
                y[i] = x[index[i]]
            width, levels = 1, 0
            while width < sweep + 4:
                width, levels = 2 * width, levels + 1
            for _ in range(levels):
                for i in range(x.shape[0]):
                    y[i] *= 2

    x, index = torch.rand(200), torch.arange(200, dtype=torch.int32)
    close(rotate(x, index), 8 * x)
    assert any("fault_before" in text for text in gpu.texts)
    with pytest.raises(IndexError, match=r"`x\[index\[i\]\]`"):
        rotate(x, index.index_fill(0, torch.tensor(77), 999))


def test_another_number_of_steps_compiles_nothing(monkeypatch):
    driver, sim = emulate(monkeypatch), chain()
    dl.rollout(sim, sim.initial_state(), 3)
    texts = set(driver.texts)
    dl.rollout(sim, sim.initial_state(), 30_000, every=30_000)
    assert set(driver.texts) == texts


@dl.stage
def double(now, next, p, i):
    now.a[i] = 2 * now.x[i]


@dl.stage
def add_own(now, next, p, i):
    now.b[i] = now.a[i] + 1


@dl.stage
def add_neighbour(now, next, p, i):
    next.x[i] = now.b[i] + now.b[(i + 1) % now.b.shape[0]]


@pytest.mark.parametrize("filled", [300, 299])
def test_stages_share_a_kernel_until_one_reads_anothers_element(filled, monkeypatch):
    """And a field is cleared unless all of it is stored."""
    force_schedule(monkeypatch, "graph")
    driver, stages = emulate(monkeypatch), [double.over(filled), add_own.over(300), add_neighbour.over(300)]
    sim = dl.Simulator(state={"x": torch.zeros(300)}, scratch={"a": 300, "b": 300}, stages=stages, dtype=torch.float64)
    monkeypatch.setattr(buffers, "empty", lambda shape, dtype, _: torch.full(tuple(shape), 2**30, dtype=dtype))
    x = torch.rand(1, 300, dtype=torch.float64)
    b = 2 * x * (torch.arange(300) < filled) + 1
    close(dl.rollout(sim, sim.initial_state(x=x), 1).x[1], b + b.roll(-1))
    assert "difflab_stage_double_and_1_more" in driver.texts.values()
    assert driver.calls["launch"] == 2
    assert any("= (0.0);" in text for text in driver.texts) == (filled < 300)


def ptx_of(text):
    api = pytest.importorskip("cuda.bindings.nvrtc")
    options = [b"--gpu-architecture=compute_80", b"-DWARP=32", b"-DBLOCK=256", b"--std=c++17"]
    _, program = api.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])
    api.nvrtcCompileProgram(program, len(options), options)
    ptx = bytearray(api.nvrtcGetPTXSize(program)[1])
    api.nvrtcGetPTX(program, ptx)
    return re.sub(r"\.entry advance\(.*?ret;", "", ptx.decode(), flags=re.DOTALL)


def test_no_kernel_reads_an_array_through_the_constant_cache(gpu):
    """Which is not coherent with the kernel's own writes. No emulator could see that go wrong."""
    sim, x = chain(), leaf(0.11 * torch.arange(6)[None])
    dl.rollout(sim, sim.initial_state(x=x), 3).x.sum().backward()
    op_with("y[i] = 2 * x[i]")(torch.rand(50))
    sweeping_op()(torch.rand(200), 3)
    listings = "".join(map(ptx_of, gpu.texts))
    assert "ld.global.nc.f" not in listings
    assert "ld.global.f64" in listings
    assert "atom.global.add.f64" in listings
    assert "ld.global.nc.f" in "".join(ptx_of(text.replace("if (never)", "if (false)")) for text in gpu.texts)


def test_a_launch_stops_where_the_cpus_does(gpu):
    @dl.stage
    def count_up(now, next, p, i):
        next.x[i] = now.x[i] + p.steps[int(now.x[i])]

    sim = dl.Simulator(state={"x": torch.zeros(11)}, parameters={"steps": torch.ones(90)}, stages=[count_up.over(11)])
    x = torch.zeros(3, 11).index_fill(0, torch.tensor(1), 20)
    assert dl.rollout(sim, sim.initial_state(x=x), 200, until=lambda state: state.x[:, 0] > 60.5).x[-1].max() == 61
    with pytest.raises(IndexError, match=r"line \d+: `p.steps\[int\(now.x\[i\]\)\]` indexed"):
        dl.rollout(sim, sim.initial_state(x=x), 200)
    sim.limit = 50
    with pytest.raises(dl.SimulationError, match="at step 30: 'x' reached 50 in environment 1"):
        dl.rollout(sim, sim.initial_state(x=x), 200)


def test_a_stack_grows_until_its_limit(gpu, monkeypatch):
    def by_torch(x):
        for _ in range(3000):
            x = x.sin()
        return x

    lines = "value = x[i]", "for _ in range(3000):", "    value = ti.sin(value)", "y[i] = value"
    monkeypatch.setattr(schedule, "_MOST_STACK_WORDS", 2**15)  # enough for one block at a time
    assert_matches(op_with(*lines), by_torch, leaf(torch.rand(50)))
    monkeypatch.setattr(schedule, "_MOST_STACK_WORDS", 2**13)
    with pytest.raises(MemoryError, match="The gradient of a loop"):
        op_with(*lines)(leaf(torch.rand(50))).sum().backward()
    assert compile_with_nvrtc(gpu)


def test_prints_come_in_order_until_the_log_is_full(gpu, capsys, monkeypatch):
    tell = op_with("y[i] = x[i]", "print(i, ti.Vector([x[i], 0.5]), x[i] > 0)")
    tell(torch.tensor([1.5, -2]))
    assert capsys.readouterr().out == "0 [1.5, 0.5] True\n1 [-2.0, 0.5] False\n"
    monkeypatch.setattr(schedule, "_LOG_WORDS", 12)
    tell(torch.zeros(9))
    *printed, notice = capsys.readouterr().out.splitlines()
    assert (len(printed), "The rest were dropped" in notice) == (2, True)
    assert compile_with_nvrtc(gpu)


@dl.bookkeeping(in_any_order=True)
def list_positive(now, next, p, i):
    if now.x[i] > 0:
        now.chosen[ti.atomic_add(now.count, 1)] = i
        ti.atomic_max(now.last, i)


@dl.stage
def square_chosen(now, next, p, k):
    next.x[now.chosen[k]] += now.last * now.x[now.chosen[k]] ** 2


@pytest.mark.parametrize("device_name", ["cpu", "gpu"])
def test_bookkeeping_in_any_order_has_atomics(device_name, monkeypatch, caplog, shared_by_threads):
    if device_name == "gpu":
        emulate(monkeypatch)
    scratch = {"chosen": dl.integers(5000), "count": dl.integers(), "last": dl.integers()}
    stages = [list_positive.over(5000), square_chosen.over(5000, count="count")]
    sim = dl.Simulator(state={"x": torch.zeros(5000)}, scratch=scratch, stages=stages, dtype=torch.float64)
    x = leaf(torch.randn(1, 5000))
    with caplog.at_level(logging.DEBUG, "difflab"), shared_by_threads():
        assert_matches(lambda x: sim(sim.initial_state(x=x)).x, lambda x: (x > 0).nonzero().max() * x.relu() ** 2, x)
    (line,) = (line for line in caplog.messages if line.startswith("Stage list_positive"))
    assert ("threads across elements" in line) == (device_name == "gpu")


@pytest.mark.parametrize("diverges", [False, True, "gpu"])
def test_a_step_that_diverges_has_no_lanes(diverges, monkeypatch, caplog):
    @dl.bookkeeping(diverges=diverges)
    def copy(now, next, p, i):
        next.x[i] = now.x[i]

    emulate(monkeypatch)
    sim = dl.Simulator(state={"x": torch.ones(3)}, stages=[copy.over(3)])
    with caplog.at_level(logging.DEBUG, "difflab"):
        close(sim(sim.initial_state(9)).x, torch.ones(9, 3))
    assert ("lanes across environments" in caplog.text) != bool(diverges)


def test_an_operation_that_cannot_be_atomic_is_refused():
    @dl.bookkeeping(in_any_order=True)
    def largest(now, next, p, i):
        ti.atomic_max(next.x[0], now.x[i])

    sim = dl.Simulator(state={"x": torch.zeros(3)}, stages=[largest.over(3)])
    with pytest.raises(ValueError, match=r"`ti.atomic_max.*` is no atomic operation"):
        sim(sim.initial_state())


@pytest.mark.slow
def test_the_soft_biped_takes_under_a_hundred_calls_to_the_driver(monkeypatch):
    def loss_and_gradient():
        dl.rollout(sim, sim.initial_state(), 1024, actions=actions, every=1024).x[-1].mean().backward()

    driver, sim = emulate(monkeypatch), MPM.from_scene("biped")
    force_schedule(monkeypatch, "graph")
    actions = torch.zeros(1024, 1, sim.action_size, requires_grad=True)
    loss_and_gradient()
    driver.calls.clear()
    loss_and_gradient()
    assert driver.calls["replay"] > 0
    assert driver.calls.total() < 100, driver.calls


def test_a_few_tests_of_each_kind_pass_emulated():
    chosen = {
        "engine/test_repeat.py": "plain_torch",
        "engine/test_neighbours.py": "plain_torch",
        "engine/test_stages.py": "TestArrayStages and plain_torch",
        "engine/test_tape.py": "used_again",
        "simulators/test_mpm.py": "TestFlat and plain_torch",
        "vision/test_water_renderer.py": "batch_equals",
    }
    selection = " or ".join(f"({Path(file).name} and {words})" for file, words in chosen.items())
    command = [sys.executable, "-m", "pytest", *(f"tests/{file}" for file in chosen), "-k", selection, "-v"]
    done = subprocess.run([*command, "--device=emulated", "--schedule=graph"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert [file for file in chosen if f"{file}::" not in done.stdout] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", SCHEDULES)
def test_no_built_in_has_a_race(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert races.sanitized("--schedule", name) == 0


@pytest.mark.slow
@pytest.mark.parametrize(("without", "name"), [("barrier", "blocks"), ("atomic", "graph")])
def test_a_planted_race_is_found(without, name, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert races.sanitized("mass_spring.TestOnTheGround", "--schedule", name, "--without", without) == races.RACE

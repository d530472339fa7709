import concurrent.futures
import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import difflab as dl
from difflab.once import once
from difflab.simulators import Water
from tests.helpers import close, run_program

RIPPLE = """
import torch, difflab as dl
from difflab.simulators import Water

def ripple():
    water = Water(8)
    return float(dl.rollout(water, water.initial_state(height=torch.eye(8)), 5).height[-1, 0, 0, 0])
"""


def test_difflab_prints_nothing_and_starts_from_any_thread(tmp_path):
    body = """
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor(3) as pool:
    print(len({job.result() for job in [pool.submit(ripple) for _ in range(6)]} | {ripple()}))
"""
    assert run_program(tmp_path, RIPPLE + body) == "1\n"


def test_threads_that_ask_together_get_one_and_the_same():
    barrier = threading.Barrier(2)

    @once
    def make():
        with contextlib.suppress(threading.BrokenBarrierError):
            barrier.wait(0.1)  # for the other, if it is let in
        return object()

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: make(), range(2))
    assert first is second is make()


def test_a_users_runtime_is_shared_and_may_restart(tmp_path):
    body = """
import taichi as ti
ti.init(arch=ti.cpu)
field = ti.field(float, ())
field[None] = 3
first = ripple()
assert field[None] == 3
ti.init(arch=ti.cpu, default_fp=ti.f64)
print(ripple() == first)
"""
    assert run_program(tmp_path, RIPPLE + body).endswith("True\n")


def test_a_restart_between_forward_and_backward_changes_no_gradient(tmp_path):
    body = """
import taichi as ti
def gradient(between):
    water, height = Water(8), torch.eye(8).requires_grad_()
    path = dl.rollout(water, water.initial_state(height=height), 5, executor="stepped")
    between()
    return torch.autograd.grad(path.height.square().sum(), height)[0]
expected = gradient(lambda: None)
for between in (ti.reset, lambda: ti.init(debug=True), lambda: ti.init(default_ip=ti.i64, fast_math=False)):
    torch.testing.assert_close(gradient(between), expected)
    torch.testing.assert_close(gradient(lambda: None), expected)
"""
    run_program(tmp_path, RIPPLE + body)


def test_threads_get_their_own_gradients_while_another_draws_random_numbers():
    def gradient(scale):
        height = (scale * torch.eye(12, dtype=torch.float64)).requires_grad_()
        path = dl.rollout(water, water.initial_state(height=height), 9, actions=actions, executor="stepped")
        return torch.autograd.grad(path.height.square().sum(), height)[0]

    def draw():
        while not done.is_set():
            torch.rand(10_000)

    water, actions, done = Water(12, paddles=2, dtype=torch.float64), torch.randn(9, 1, 2), threading.Event()
    expected = list(map(gradient, range(12)))
    with ThreadPoolExecutor(4) as pool:
        pool.submit(draw)
        try:
            found = list(pool.map(gradient, range(12)))
        finally:
            done.set()
    close(torch.stack(found), torch.stack(expected))


def test_a_spawned_worker_takes_a_simulator(tmp_path):
    body = """
import multiprocessing
def ripple_of(water):
    return float(dl.rollout(water, water.initial_state(height=torch.eye(8)), 5).height[-1, 0, 0, 0])
if __name__ == "__main__":
    expected = ripple()
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(ripple_of, [Water(8)]) == expected)
"""
    assert run_program(tmp_path, RIPPLE + body) == "True\n"


@pytest.mark.skipif(sys.platform == "win32", reason="has no timer signals")
def test_ctrl_c_at_any_moment_leaves_gradients_right(tmp_path):
    source = """
        import random, signal, taichi as ti, torch, difflab as dl
        from difflab.controllers import MLP
        from difflab.simulators import Electric

        table, policy, draw = Electric(), MLP(4, 8), random.Random(0)
        def gradient(steps):
            path = dl.rollout(table, table.initial_state(), steps, policy=policy, checkpoint=100, every=steps)
            return torch.autograd.grad(path.x.sum(), policy.layers[0].weight)[0]

        expected, presses, stops = gradient(300), [], 0
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
        signal.signal(signal.SIGALRM, lambda *_: (presses.append(1), signal.raise_signal(signal.SIGINT)))
        for trial in range(40):
            if trial % 10 == 0:
                ti.reset()  # so that some land while a kernel compiles
            try:
                signal.setitimer(signal.ITIMER_REAL, draw.uniform(0.001, 0.2 if trial % 10 < 5 else 0.02))
                while len(presses) == trial:
                    gradient(1000)
            except KeyboardInterrupt:
                stops += 1
            if trial % 10 >= 4:
                assert torch.equal(gradient(300), expected)
        assert stops >= 0.75 * len(presses)  # Python drops one that lands in a finaliser
    """
    run_program(tmp_path, source)


def test_ctrl_c_around_a_checkpoint_leaves_autograd_as_it_was(tmp_path):
    source = """
        import itertools, signal, sys, torch
        from difflab.torch_ops.checkpoint import recomputed

        def press_at_a_call(frame, event, _):
            if event in ("call", "c_return") and next(calls) == moment:
                signal.raise_signal(signal.SIGINT)

        def press_and_go_on():
            signal.raise_signal(signal.SIGINT)
            sys.exit("Ctrl-C waited for the end of a segment")

        signal.signal(signal.SIGINT, signal.default_int_handler)
        layer, x = torch.nn.BatchNorm1d(1), torch.tensor([[1.0], [2.0]], requires_grad=True)
        recomputed(x.square, [x], [layer])
        for moment in itertools.count():
            calls = itertools.count()
            try:
                sys.setprofile(press_at_a_call)
                recomputed(x.square, [x], [layer])
                sys.setprofile(None)
            except KeyboardInterrupt:
                sys.setprofile(None)
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            assert x.square().grad_fn._saved_self is x  # a hook would hand back another tensor
            if next(calls) <= moment:
                break
        try:
            recomputed(press_and_go_on, [x], [])
        except KeyboardInterrupt:
            print(moment)
    """
    assert int(run_program(tmp_path, source)) > 50


@pytest.mark.skipif(sys.platform == "win32", reason="has no fork")
@pytest.mark.parametrize("start", ["ripple()", "import taichi; taichi.init()"])
def test_a_forked_child_gets_its_parents_result(tmp_path, start):
    body = f"""
import os
{start}
if os.fork() == 0:
    print(ripple(), flush=True)
    os._exit(0)
os.wait()
print(ripple())
"""
    child, parent = run_program(tmp_path, RIPPLE + body).splitlines()[-2:]
    assert child == parent


def test_the_device_may_change_between_forward_and_backward(device):
    def loss(place):
        water = Water(12, dtype=torch.float64, device=place)
        return dl.rollout(water, water.initial_state(height=height), 20).height.square().sum().cpu()

    height = torch.randn(12, 12, dtype=torch.float64, requires_grad=True)
    losses = [loss(device), loss("cpu")]
    close(*(torch.autograd.grad(one, height)[0] for one in losses))


def test_launches_are_ordered_with_a_side_stream(device):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    water = Water(64, device=device)
    height = torch.randn(64, 64, device=device)
    expected = dl.rollout(water, water.initial_state(height=2 * height), 5).height
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        close(dl.rollout(water, water.initial_state(height=2 * height), 5).height, expected, 1e-6)


@pytest.mark.parametrize(("name", "message"), [("meta", "does not run on"), ("gpu", "Unknown device")])
def test_other_devices_are_refused(name, message):
    with pytest.raises(ValueError, match=message):
        Water(4, device=name)


@pytest.mark.slow
def test_a_thousand_iterations_hold_on_to_nothing(tmp_path):
    # In a process of its own: the heap that other tests leave has room to hide a leak.
    source = """
        import gc, psutil, torch, difflab as dl
        from difflab.controllers import MLP
        from difflab.simulators import Electric

        torch.manual_seed(0)
        policy = MLP(4, 8)
        for iterations in (50, 1000):
            for _ in range(iterations):
                table = Electric(strength=float(torch.rand(())))
                dl.rollout(table, table.initial_state(2), 20, policy=policy, checkpoint=10).x.sum().backward()
            gc.collect()
            print(len(gc.get_objects()), psutil.Process().memory_info().rss)
    """
    objects, memory, more_objects, more_memory = map(int, run_program(tmp_path, source).split())
    assert more_objects - objects < 200
    assert more_memory - memory < 5e6


def test_a_notebook_cell_defines_physics_and_may_be_run_again(tmp_path):
    source = '''
        from IPython.core.interactiveshell import InteractiveShell

        cell = """
        import difflab as dl

        @dl.stage
        def grow(now, next, p):
            next.x = RATE * now.x

        sim = dl.Simulator(state={"x": 1.0}, stages=[grow])
        dl.gradcheck(sim)
        print(float(dl.rollout(sim, sim.initial_state(), 2).x[-1]))
        """
        for rate in "23":
            InteractiveShell.instance().run_cell(cell.replace("RATE", rate), store_history=True).raise_error()
    '''
    assert run_program(tmp_path, source).split() == ["4.0", "9.0"]

import sys

import pytest
import torch

import difflab as dl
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


@pytest.mark.skipif(sys.platform == "win32", reason="has no fork")
def test_a_forked_child_raises_instead_of_hanging(tmp_path):
    body = """
import os
ripple()
if os.fork() == 0:
    try:
        ripple()
    except RuntimeError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "spawn" in run_program(tmp_path, RIPPLE + body)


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

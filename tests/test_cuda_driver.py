"""The real `Driver` and bindings against a mock of NVIDIA's library, and the choice of GPUs under `torchrun`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from difflab import processes
from difflab.compiler.cuda import nvrtc
from tests.helpers import run_program

PROGRAM = """
import concurrent.futures, types
import torch
from difflab.compiler.cuda.driver import Driver, Launch
from difflab.compiler.cuda.kernels import kernel_source

torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(major=9, minor=0, multi_processor_count=10)
torch.cuda.current_stream = lambda device: types.SimpleNamespace(cuda_stream=2**40 * device.index)
first, second = (Driver(torch.device("cuda", index)) for index in range(2))
kernels = [driver.load(kernel_source([]).text, "advance") for driver in (first, second)]
assert second.resident_blocks(kernels[1], 64) == 160

def launches(kernel):
    return [Launch(kernel, (3, 2), 64, (0x7F0012345600, 1, 2, 3), own, True) for own in (False, False, True)]

for _ in range(10):  # each call gives the thread its context back
    first.launch([])
first.launch(launches(kernels[0]))
with concurrent.futures.ThreadPoolExecutor() as pool:  # as autograd's threads, which may have no context
    graph = pool.submit(second.graph_of, launches(kernels[1])).result()
    pool.submit(second.replay, graph, 2).result()
try:
    first.launch(launches(kernels[1]))
except RuntimeError as error:
    print(error, flush=True)
del graph, kernels[1]
"""
EXPECTED = """\
load on 0
load on 1
launch in stream 0 on 0: 3 x 2 x 64 with 0x7f0012345600 1 2 3
launch in stream 0 on 0: 3 x 2 x 64 with 0x7f0012345600 1 2 3
cooperate in stream 0 on 0: 3 x 2 x 64 with 0x7f0012345600 1 2 3
node 1 on 1: 3 x 2 x 64 with 0x7f0012345600 1 2 3
node 2 on 1: 3 x 2 x 64 with 0x7f0012345600 1 2 3
node 3 on 1: 3 x 2 x 64 with 0x7f0012345600 1 2 3
node 3 cooperates
node 2 may start during 1
node 3 starts after 2
destroy graph 7
replay 8 in stream 1099511627776 on 1
replay 8 in stream 1099511627776 on 1
CUDA's cuLaunchKernel failed on cuda:0 with CUDA_ERROR_INVALID_HANDLE.
destroy executable 8
unload 1 on 1
"""


def test_the_driver_is_given_what_was_meant(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    headers = [header for folder in sys.path for header in Path(folder).glob("nvidia/*/include/cuda.h")]
    if not headers:
        pytest.skip("needs the cuda.h that a CUDA build of torch brings")
    source, library = Path(__file__).parent / "emulator/libcuda.c", tmp_path / "libcuda.so.1"
    options = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{headers[0].parent}"
    subprocess.run(["gcc", *options, source, "-o", library], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path), prepend=os.pathsep)
    assert run_program(tmp_path, PROGRAM) == EXPECTED


def test_a_gpu_that_nvrtc_does_not_know_gets_an_earlier_ones_code_or_an_error(monkeypatch):
    api = pytest.importorskip("cuda.bindings.nvrtc")
    assert nvrtc.architecture_for(8, 6) == "sm_86"
    monkeypatch.setattr(api, "nvrtcGetSupportedArchs", lambda: (0, [75, 80, 86, 90, 100, 120]))
    assert [nvrtc.architecture_for(*own) for own in ((8, 0), (8, 9), (12, 1))] == ["sm_80", "sm_86", "sm_120"]
    for capability, words in {(7, 0): "an older CUDA", (13, 0): "a newer CUDA"}.items():
        with pytest.raises(ValueError, match=words):
            nvrtc.architecture_for(*capability)


@pytest.fixture
def calls(monkeypatch):
    """What the second of two processes asks of torch."""
    made = []
    for name, value in {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(processes, "count", lambda: 2)
    monkeypatch.setattr(torch.distributed, "init_process_group", made.append)
    monkeypatch.setattr(torch.distributed, "destroy_process_group", lambda: None)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", made.append)
    return made


@pytest.mark.parametrize(
    ("gpus", "device", "expected"),
    [(0, "cpu", ["gloo"]), (2, "cpu", ["cpu:gloo,cuda:nccl"]), (2, "cuda", ["cpu:gloo,cuda:nccl", 1])],
)
def test_each_process_takes_its_own_gpu(gpus, device, expected, calls, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with processes.joined():
        processes.select_own_gpu(device)
    assert calls == expected


@pytest.mark.parametrize(("gpus", "device", "words"), [(1, "cuda", "torch sees 1"), (2, "cuda:1", "--device cuda")])
def test_processes_do_not_share_a_gpu(gpus, device, words, calls, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    with pytest.raises(ValueError, match=words):
        processes.select_own_gpu(device)

"""Taichi compiles every built-in kernel and its adjoint for CUDA, with a driver that runs nothing. That is no run."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import taichi as ti

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"),
]

# Host memory stands for the device's. Every other function of the driver succeeds, and does nothing.
HANDLE, COPY = "void **out) { *out = &loaded;", "void *to, void *from, size_t n) { memcpy(to, from, n);"
FUNCTIONS = {
    "cuDriverGetVersion": "int *version) { *version = 12000;",
    "cuDeviceGetCount": "int *count) { *count = 1;",
    "cuDeviceGetName": "char *name) { *name = 0;",
    # Compute capability 8.0, and plenty of whatever else is asked for.
    "cuDeviceGetAttribute": "int *value, int n) { *value = n == 75 ? 8 : n == 76 ? 0 : n == 2 ? 1024 : 32;",
    "cuPointerGetAttribute": "int *kind) { *kind = 2;",
    "cuMemGetInfo_v2": "size_t *free, size_t *all) { *free = *all = 1ul << 34;",
    "cuModuleLoadDataEx": 'void **out, char *ptx) { *out = &loaded; loaded += strstr(ptx, ".target sm_") != 0;',
    **dict.fromkeys(("cuDevicePrimaryCtxRetain", "cuCtxGetCurrent", "cuModuleGetFunction"), HANDLE),
    **dict.fromkeys(("cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2", "cuMemcpyHtoDAsync_v2"), COPY),
    **dict.fromkeys(
        ("cuMemAlloc_v2", "cuMemAllocManaged", "cuMemAllocAsync"), "void **out, size_t n) { *out = calloc(n, 1);"
    ),
}
PROGRAM = """
import ctypes, importlib, resource, sys

import taichi as ti
import torch

import difflab as dl
from difflab.controllers import MLP
from difflab.simulation import stepping
from difflab.runtime.kernels import kernel
from difflab.compiler.frontend import runtime
from difflab.compiler.frontend.internals.compiling import Compiled
from difflab.runtime import element_group
from difflab.runtime import divergence
from difflab.vision import morphology

resource.setrlimit(resource.RLIMIT_DATA, (2**33, 2**33))
ti.init(arch=ti.cuda, enable_fallback=False, offline_cache=False, device_memory_GB=0.1)
runtime._prepared = lambda started: "cpu"
kernel.may_be_native = stepping.may_be_native = lambda device: False
divergence.within = lambda *given: True  # nothing is computed
binding, finish, finished = element_group._binding, Compiled.finish, []
element_group._binding = lambda *key: binding(*key[:-2], True, key[-1])
Compiled.finish = lambda self: finished.append(finish(self) or self.binary)  # equal kernels share one

file, name = sys.argv[1].split(":")
if name == "morphology":
    image, structure = torch.rand(1, 1, 9, 9, requires_grad=True), torch.rand(3, 3, requires_grad=True)
    results = [morphology.grey_erosion(image, structure=structure, softness=softness) for softness in (0, 0.1)]
elif file.startswith("vision"):
    contract = getattr(importlib.import_module(f"tests.{file}"), name)()
    inputs = [x.float().requires_grad_() for x in contract.inputs()]
    results = [contract.make(dtype=torch.float32, device="cpu")(*inputs)]
else:
    contract = getattr(importlib.import_module(f"tests.{file}"), name)()
    sim = contract.make(dtype=torch.float32, device="cpu")
    state = sim.initial_state(**{name: x.float().requires_grad_() for name, x in contract.start(sim, 2).items()})
    policy = MLP(sim.observation_size, sim.action_size) if sim.action_size else None
    paths = [dl.rollout(sim, state, 2, policy=policy, executor=executor) for executor in ("fused", "stepped")]
    results = [field for path in paths for field in vars(path[-1]).values() if getattr(field, "requires_grad", False)]
forward = len(set(finished))
sum(result.sum() for result in results).backward()
print(forward, len(set(finished)) - forward, ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so"), "loaded").value)
"""
BUILT_INS = [
    *("simulators.test_water:TestPaddledPool", "simulators.test_mass_spring:TestOnTheGround"),
    *("simulators.test_billiards:TestTable", "simulators.test_electric:TestElectric"),
    *("simulators.test_smoke:TestWalledWithSweeps", "simulators.test_rigid_bodies:TestJointedBodies"),
    *("simulators.test_mpm:TestFlat", "simulators.test_mpm:TestSolid", "vision:morphology"),
    *("simulators.test_mpm_tools:TestFlat", "simulators.test_mpm_tools:TestSolid"),
    *("simulators.test_fluid:TestChannel", "simulators.test_fluid:TestInThreeDimensions"),
    "simulators.articulated.test_contract:TestEuler",
    "vision.test_water_renderer:TestWaterRenderer",
    "vision.test_particle_renderer:TestFlat",
    "vision.test_particle_renderer:TestSolid",
    "vision.test_volume_renderer:TestVolume",
    "vision.test_morphology:TestLayer",
]


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """A folder with a libcuda.so that has every function whose name Taichi's library holds."""
    folder, library = tmp_path_factory.mktemp("driver"), Path(ti._lib.core.__file__).read_bytes()
    names = {name.decode() for name in re.findall(rb"(?<=\0)cu[A-Z]\w+(?=\0)", library)} | set(FUNCTIONS)
    functions = "".join(f"int {name}({FUNCTIONS.get(name, ') {')} return 0; }}\n" for name in sorted(names))
    (folder / "driver.c").write_text(f"#include <stdlib.h>\n#include <string.h>\nlong loaded;\n{functions}")
    subprocess.run(["cc", "-shared", "-fPIC", "driver.c", "-o", "libcuda.so"], cwd=folder, check=True)
    (folder / "program.py").write_text(PROGRAM)
    return folder


@pytest.mark.parametrize("built_in", BUILT_INS)
def test_its_kernels_and_adjoints_compile(built_in, driver, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(driver))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = subprocess.run([sys.executable, driver / "program.py", built_in], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels, adjoints, modules = map(int, done.stdout.split()[-3:])
    assert kernels
    assert adjoints
    assert modules > kernels + adjoints  # the first is Taichi's runtime

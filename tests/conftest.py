import os

os.environ["TI_SKIP_VERSION_CHECK"] = "ON"
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import hypothesis
import pytest
import torch

from difflab import torch_internals
from difflab.compiler import cache
from difflab.compiler.cpu import functions
from tests.emulator import pretend
from tests.emulator.driver import SCHEDULES, emulate, force_schedule
from tests.helpers import sharing_by_threads

pytest.register_assert_rewrite("tests.contract")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="add the slow tests")
    parser.addoption("--schedule", choices=SCHEDULES, help="on a GPU, the one to take wherever both would do")
    parser.addoption("--device", default="cpu", help="cuda, emulated or pretend: run just the tests that take a device")


def pytest_configure(config):
    patch = pytest.MonkeyPatch()
    config.add_cleanup(patch.undo)
    if config.getoption("--device") == "emulated":
        emulate(patch)
    if config.getoption("--device") == pretend.NAME:
        pretend.install(patch, is_emulated=bool(config.getoption("--schedule")))
    if config.getoption("--schedule"):
        force_schedule(patch, config.getoption("--schedule"))


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        is_slow = item.get_closest_marker("slow") or (
            item.get_closest_marker("recompiles") and item.cls.compiles_slowly
        )
        device = config.getoption("--device")
        if "other_device" in item.fixturenames and device in ("cpu", "emulated"):
            return False
        return (config.getoption("--all") or not is_slow) and (device == "cpu" or "device" in item.fixturenames)

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    items[:] = filter(is_wanted, items)


@pytest.fixture(scope="session")
def device(request):
    name = request.config.getoption("--device")
    return torch.empty(0, device="cpu" if name == "emulated" else name).device


@pytest.fixture
def other_device(device):
    """For a test that runs only where the device is not the CPU."""
    return device


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _skipped_if_torch_cannot_compile(monkeypatch, request):
    if not torch_internals.CAN_COMPILE and request.module.__name__ != "tests.test_torch_versions":
        for module, name in ((torch, "compile"), (torch.library, "opcheck")):
            monkeypatch.setattr(module, name, lambda *_, **__: pytest.skip("needs torch 2.13"))


@pytest.fixture
def threads():
    """Sets torch's number of threads for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def compiles_afresh(monkeypatch):
    """For a test that patches the compiler: it takes no code from the caches, and leaves none there."""
    monkeypatch.setattr(cache, "fetch", lambda _, make: make())
    monkeypatch.setattr(functions, "_loaded", {})


@pytest.fixture
def shared_by_threads():
    return sharing_by_threads

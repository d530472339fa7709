import contextlib
import itertools
import linecache
import math
import subprocess
import sys
import textwrap

import pytest
import taichi as ti
import torch

from difflab.compiler.cpu import schedule
from difflab.compiler.cpu.contention import ThreadLimit
from difflab.runtime.kernels import analysis

_files = itertools.count()


def close(actual, expected, tolerance=1e-10):
    """Equal to within a share of the expected values' own size."""
    expected = torch.as_tensor(expected, dtype=actual.dtype, device=actual.device)
    scale = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale + 1e-14)


def assert_matches(function, reference, *inputs, tolerance=1e-10):
    """The same values, and the same gradients of a sum with uneven weights."""
    ours, theirs = function(*inputs), reference(*inputs)
    close(ours, theirs, tolerance)
    leaves, weights = [x for x in inputs if x.requires_grad], torch.arange(ours.numel()).to(ours).cos().view_as(ours)
    for pair in zip(*(torch.autograd.grad(result, leaves, weights) for result in (ours, theirs)), strict=True):
        close(*pair, tolerance)


def leaf(values, device="cpu"):
    return torch.as_tensor(values, dtype=torch.float64).to(device).clone().requires_grad_()


def defined(source, **names):
    """What Python source defines, with its text where Taichi looks for it."""
    file = f"<source {next(_files)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names := {"ti": ti, "__name__": __name__, **names})
    return names


@contextlib.contextmanager
def sharing_by_threads():
    """A block in which threads share every stage and kernel that they may, however small. Only it has three."""
    before = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "_WORTH_A_PART", -math.inf)
        patch.setattr(schedule, "_WORTH_A_THREAD", 0)
        patch.setattr(ThreadLimit, "apply", lambda self, threads: threads)
        patch.setattr(analysis, "_SMALLEST_FOR_THREADS", 0)
        torch.set_num_threads(3)
        try:
            yield
        finally:
            torch.set_num_threads(before)


def run_program(folder, source):
    """Run Python source in a process of its own, and return what it printed."""
    (folder / "program.py").write_text(textwrap.dedent(source))
    done = subprocess.run([sys.executable, "program.py"], cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return done.stdout

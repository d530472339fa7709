import os
import pty
import subprocess
import sys

import pytest

PROGRAM = """
import time, taichi as ti, torch, difflab as dl
from difflab.compiler.frontend import tracing

tracing._PATIENCE = {patience}

@dl.op(outputs=dict(y="x"))
def slow(x: ti.types.ndarray(), y: ti.types.ndarray()):
    ti.static(time.sleep(1))
    for i in x:
        y[i] = x[i]

slow(torch.ones(2))
"""


@pytest.mark.parametrize(("patience", "is_terminal", "notices"), [(0.1, True, 1), (60, True, 0), (0.1, False, 0)])
def test_a_long_compile_says_so_once_and_only_on_a_terminal(patience, is_terminal, notices, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM.format(patience=patience))
    reading, writing = pty.openpty() if is_terminal else os.pipe()
    subprocess.run([sys.executable, program], stderr=writing, check=True)
    os.write(writing, b"end")
    assert os.read(reading, 4096).decode().count("difflab: compiling kernel slow.") == notices
    os.close(reading), os.close(writing)

"""`print`, `assert`, and the refusal of what a kernel cannot have."""

import subprocess
import sys

import pytest
import taichi as ti
import torch

import difflab as dl
from difflab.compiler.ir.printer import format_code
from difflab.runtime.kernels.kernel import Kernel
from tests.helpers import assert_matches, defined, leaf

Array = ti.types.ndarray()


def kernel_with(*lines, **names):
    body = "".join(f"        {line}\n" for line in lines)
    return defined(f"def kernel(x: A, y: A):\n    for i in x:\n{body}", A=Array, dl=dl, **names)["kernel"]


def op_with(*lines, **names):
    return dl.op(outputs={"y": "x"})(kernel_with(*lines, **names))


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        ("i, x[i]", "0 1.5\n1 -2.0\n"),
        ("'at', i, sep='=', end=';'", "at=0;at=1;"),
        ("f'{x[i]:.2f} and {i + 1}'", "1.50 and 1\n-2.00 and 2\n"),
        ("'{} {:.1e}'.format(i, x[i])", "0 1.5e+00\n1 -2.0e+00\n"),
        ("ti.Matrix([[i, 2], [3, 4]]), x[i] > 0", "[[0, 2], [3, 4]] True\n[[1, 2], [3, 4]] False\n"),
        ("'100%s \\u00e9 {0}'", "100%s \u00e9 {0}\n" * 2),
    ],
)
def test_a_print_is_pythons_and_only_in_the_forward_pass(arguments, printed, capsys):
    assert_matches(op_with("y[i] = x[i] ** 2", f"print({arguments})"), torch.square, leaf([1.5, -2]))
    assert capsys.readouterr().out == printed


def test_a_stage_prints_in_order_on_any_threads(capsys, shared_by_threads):
    @dl.stage
    def tell(now, next, p, i):
        next.x[i] = now.x[i] + 1000
        print(int(now.x[i]))

    sim = dl.Simulator(state={"x": torch.zeros(40)}, stages=[tell.over(40)])
    x = torch.arange(680.0).view(17, 40).requires_grad_()
    with shared_by_threads():
        dl.rollout(sim, sim.initial_state(x=x), 1).x.sum().backward()
    assert capsys.readouterr().out.split() == list(map(str, range(680)))


def test_an_assertion_raises_with_its_line_only_where_it_is_reached():
    root = op_with("if i > 0:", "    assert x[i] >= 0, 'no root'", "y[i] = x[i]")
    assert root(torch.tensor([-1.0, 2.0])).tolist() == [-1, 2]
    with pytest.raises(AssertionError, match=r"line 4: `assert x\[i\] >= 0, 'no root'` failed"):
        root(torch.arange(30.0).where(torch.arange(30) != 19, -1))


@ti.real_func
def not_inlined(x: float) -> float:
    return x


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("y[i] = not_inlined(x[i])", "real_func"),
        ("y[i] = ti.frexp(x[i])[0]", "frexp"),
        ("y[i] = ti.cast(x[i], ti.f16)", "f16"),
        ("ti.simt.block.sync()", "sync"),
        ("y[i] = ti.global_thread_idx()", "thread_idx"),
        ("y[i] = (lambda a: a)(x[i])", "Lambda"),
        ("del i", "Delete"),
        ("y[i] = [1.0, 2.0][i]", "list at run time"),
        ("y[i] = x[x[i]]", "not an integer"),
        ("y[i] = missing", "missing"),
    ],
)
def test_what_is_not_compiled_is_refused_by_name_and_line(line, name):
    with pytest.raises((ValueError, TypeError, SyntaxError, ti.TaichiCompilationError), match=f"line 3: `.*{name}"):
        op_with(line, not_inlined=not_inlined)(torch.ones(2))
    assert op_with("y[i] = 2 * x[i]")(torch.ones(1)) == 2


def test_a_function_without_source_is_refused():
    source = "import difflab as dl\ndef f(now, next, p): next.x = now.x\n"
    source += "sim = dl.Simulator(state={'x': 1.0}, stages=[dl.stage(f)])\nsim(sim.initial_state())"
    errors = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True).stderr
    assert "The source of f (<string>, line 2) cannot be found" in errors


def test_printed_code_names_its_lines():
    launch = Kernel(kernel_with("y[i] = ti.sin(x[i])"), check_indices=False).bind(torch.ones(2), torch.ones(2))
    loop, load, sine, store = format_code(launch.plan.traced.code.code).splitlines()
    assert loop.startswith("for %0 in 0..x.shape[0]:")
    assert (loop[-2:], load[-2:]) == (":2", ":3")
    assert [sine.strip(), store.strip()] == ["%2: f32 = sin %1", "store y[%0], %2"]

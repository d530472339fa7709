"""The stages that a network is made of. Each reads the signal `x`, and perhaps `z`, and adds to the signal `y`."""

import math
from collections.abc import Callable
from typing import Any

from difflab.compiler.frontend import internals
from difflab.language import ti
from difflab.program.stages import Frame, stage

UNROLLED = 8  # outputs in one block


@stage(check_indices=False)
def linear(now: Frame, next: Frame, p: Frame, block: int, k: int) -> None:
    """On weights as torch holds them. The length of a row is compiled in, so a block's lie at known distances."""
    outputs, inputs = ti.static(p.block_shape)
    for offset in ti.static(range(outputs)):
        i = p.first + block * UNROLLED + offset
        now.y[i] += p.weights.flat[i * inputs + k] * now.x[k]


@stage(check_indices=False)
def add_bias(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.y[i] += p.bias[i]


@stage(check_indices=False)
def shift(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.y[i] += now.x[i] + p.constants[i]


@stage(check_indices=False)
def scale(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.y[i] += p.constants[i] * now.x[i]


@stage(check_indices=False)
def copy_columns(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.y[p.start + i] += now.x[p.first + i]


@stage(check_indices=False)
def add(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.y[i] += now.x[i] + now.z[i]


@stage(check_indices=False)
def multiply(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.y[i] += now.x[i] * now.z[i]


@stage(check_indices=False)
def add_to_mean(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.y[0] += now.x[i] / p.width


@stage(check_indices=False)
def add_to_variance(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.y[0] += (now.x[i] - now.mean[0]) ** 2 / p.width


@stage(check_indices=False)
def standardise(now: Frame, next: Frame, p: Frame, i: int) -> None:
    now.y[i] += (now.x[i] - now.mean[0]) * ti.rsqrt(now.variance[0] + p.epsilon)


@stage(check_indices=False)
def activate(now: Frame, next: Frame, p: Frame, i: int) -> None:
    x = now.x[i]
    now.y[i] += _activated(x, p.activation)


def tanh_adjoint(now: Frame, next: Frame, p: Frame, i: int, grad: Frame) -> None:
    grad.now.x[i] += (1 - now.y[i] * now.y[i]) * grad.now.y[i]


@stage(adjoint=tanh_adjoint, check_indices=False)
def tanh(now: Frame, next: Frame, p: Frame, i: int) -> None:
    """The commonest activation, whose generated adjoint would compute it again. Nothing else adds to its `y`."""
    now.y[i] += ti.tanh(now.x[i])


@internals.inlined
def _activated(x: Any, activation: tuple[Any, ...]) -> Any:
    name, *constants = activation
    return ACTIVATIONS[name](x, *constants)


def _sigmoid(x: Any) -> Any:
    """exp is taken only of what is not positive, so that neither it nor its gradient overflows."""
    small = ti.exp(ti.select(x > 0, -x, x))
    return ti.select(x > 0, 1, small) / (1 + small)


def _softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    z = beta * x
    return ti.select(z > threshold, z, ti.select(z > 0, z, 0) + ti.log(1 + ti.exp(ti.select(z > 0, -z, z)))) / beta


def _elu(x: Any, alpha: float, factor: float = 1.0) -> Any:
    return factor * ti.select(x > 0, x, alpha * (ti.exp(ti.select(x > 0, 0, x)) - 1))


def _gelu(x: Any) -> Any:
    """x Φ(x), with Φ(x) = 1/2 + φ(x) (x + x³/3 + x⁵/15 + ...) (Marsaglia, 2004), to the rounding of its type."""
    edge, terms = (8.5, 110) if x.element_type() == ti.f64 else (5.5, 46)
    near = ti.min(ti.max(x, -edge), edge)
    square, series = near * near, 1.0
    for n in range(terms, 0, -1):
        series = 1 + square * (1 / (2 * n + 1)) * series
    share = 0.5 + ti.exp(-square / 2) / math.sqrt(2 * math.pi) * near * series
    return ti.select(x >= edge, x, ti.select(x <= -edge, 0, x * share))


# Each has torch's gradient at its kinks, and passes a NaN on.
ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "tanh": ti.tanh,
    "sin": ti.sin,
    "cos": ti.cos,
    "abs": abs,
    "sigmoid": _sigmoid,
    "relu": lambda x: ti.select(x <= 0, 0, x),
    "leaky_relu": lambda x, slope: ti.select(x > 0, x, slope * x),
    "elu": _elu,
    "silu": lambda x: x * _sigmoid(x),
    "softplus": _softplus,
    "mish": lambda x: x * ti.tanh(_softplus(x)),
    "softsign": lambda x: x / (1 + abs(x)),
    "gelu": _gelu,
    "gelu by tanh": lambda x: x / 2 * (1 + ti.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "hardtanh": lambda x, low, high: ti.select(x <= low, low, ti.select(x >= high, high, x)),
    "clamp": lambda x, low, high: ti.select(x < low, low, ti.select(x > high, high, x)),
}

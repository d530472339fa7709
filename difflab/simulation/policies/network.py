"""Builds a network's stages as its `forward` computes with `Signal`s in place of tensors."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from difflab.program.control import Control, Sensors, StagedPolicy, Wiring, act, with_goal
from difflab.program.memo import Memo
from difflab.program.program import OBSERVATION, POLICY, Scratch
from difflab.program.stages import Stage
from difflab.simulation.policies import layers

_INPUT = f"{POLICY}input"
_PADDING = 16  # signals are padded to a multiple, so that an activation leaves no element outside lanes
_CONSTANT_METHODS = (
    "exp",
    "log",
    "sqrt",
    "rsqrt",
    "tanh",
    "sigmoid",
    "abs",
    "square",
    "clamp",
    "detach",
    "t",
    "unsqueeze",
)
_OPERATORS = operator.add, operator.sub, operator.mul, operator.truediv, operator.pow


class UntraceableError(Exception):
    """Says why a policy or a predicate has to be called at every step."""


class Traced:
    """Stands for a tensor that depends on the state."""

    __slots__ = ()


class _Layer(NamedTuple):
    stage: Stage
    extent: tuple[int, ...]
    names: tuple[tuple[str, Hashable], ...]


class Network:
    def __init__(self, example: Tensor, sensors: Sensors, goal_size: int) -> None:
        """`example` has the simulator's precision and device."""
        self.example, self._sensors, self._goal_size = example, sensors, goal_size
        self.parameters: dict[str, Tensor] = {}
        self.awaiting: dict[StagedPolicy, object] = {}  # the parts that have no range yet, and what each gave
        self._layers: list[_Layer] = []
        self._signals = {_INPUT: sensors.size + goal_size} if goal_size else {}
        self.observation = Signal(self, _INPUT if goal_size else OBSERVATION, sensors.size + goal_size)

    def new_signal(self, width: int) -> "Signal":
        name = f"{POLICY}signal {len(self._signals)}"
        self._signals[name] = _padded_size(width)
        return Signal(self, name, width)

    def stored_size(self, signal: "Signal") -> int:
        """With any padding."""
        return self._signals.get(signal._name, signal._width)

    def add_parameter(self, role: str, value: Tensor) -> str:
        """Returns its name."""
        name = f"{POLICY}{role} {len(self.parameters)}"
        self.parameters[name] = value.unsqueeze(0)
        return name

    def add_layer(self, stage: Stage, *extent: int, **names: Any) -> None:
        """Tensors among `names` become parameters."""
        for name, value in names.items():
            if isinstance(value, Tensor):
                names[name] = self.add_parameter(name, value)
            elif isinstance(value, Signal):
                names[name] = value._name
        self._layers.append(_Layer(stage, extent, tuple(names.items())))

    def checked_tensor(self, given: object, *shapes: Sequence[int]) -> Tensor:
        given = unwrapped(given)
        if not isinstance(given, Tensor) or given.shape not in shapes:
            raise UntraceableError(f"it has a {type(given).__name__} where a tensor of shape {shapes[0]} is expected")
        if (given.dtype, given.device) != (self.example.dtype, self.example.device):
            raise UntraceableError(f"it has a tensor that is {given.dtype} on {given.device}, unlike the simulator")
        return given

    def as_row(self, given: object, width: int) -> Tensor:
        """A number, or a tensor that is the same for every environment, as (width,)."""
        if isinstance(given, int | float):
            return self.example.new_full([width], given)
        return self.checked_tensor(given, (width,), (1, width), (), (1,), (1, 1)).reshape(-1).expand(width)

    def control(self, action: "Signal", memo: Memo) -> Control:
        """Drops the layers that do not lead to the action, so that their weights get no gradient."""
        kept, used = [_Layer(act, (action._width,), (("outputs", action._name),))], {_INPUT, action._name}
        for layer in reversed(self._layers):
            if dict(layer.names)["y"] in used:
                kept.insert(0, layer)
                used |= {value for _, value in layer.names if isinstance(value, str)}
        signals = tuple([(name, size) for name, size in self._signals.items() if name in used])
        parameters = {name: tensor for name, tensor in self.parameters.items() if name in used}
        return Control(memo.call(_wiring, self._sensors, self._goal_size, tuple(kept), signals), parameters)


def _wiring(sensors: Sensors, goal_size: int, kept: Sequence[_Layer], signals: Sequence[tuple[str, int]]) -> Wiring:
    sweeps = [stage.over(*extent).bind(**dict(names)) for stage, extent, names in kept]
    scratch = [Scratch(name, (size,), is_integer=False) for name, size in signals]
    sensing = with_goal(sensors, goal_size, _INPUT) if goal_size else sensors.sweeps
    return Wiring([*sensing, *sweeps], [*scratch], sensors)


@functools.cache
def _clamp_passes_at_bounds() -> bool:
    """Whether torch's clamp has a gradient there, which differs between its versions."""
    with torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros((), device="cpu", requires_grad=True)
        return bool(torch.autograd.grad(x.clamp(min=0), x)[0])


def _padded_size(size: int) -> int:
    return size + -size % _PADDING


def refusal(what: str) -> Any:
    def method(*_: Any, **keywords: Any) -> NoReturn:
        raise UntraceableError(f"it {what}")

    return method


def unwrapped(value: Any) -> Any:
    return value._tensor if isinstance(value, Constant) else value


def _arithmetic(op: Callable[[Any, Any], Tensor], order: int = 1) -> Any:
    def method(self: "Constant", other: Any) -> Any:
        return NotImplemented if isinstance(other, Traced) else Constant(op(*(self._tensor, unwrapped(other))[::order]))

    return method


class Constant:
    """A tensor that does not depend on the observation. Torch computes with it, once for the whole rollout."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "shape"):
            return Constant(self._tensor.T) if name == "T" else tuple(self._tensor.shape)
        if name not in _CONSTANT_METHODS:
            raise UntraceableError(f"it uses a tensor's .{name}")
        return lambda *given, **named: Constant(getattr(self._tensor, name)(*map(unwrapped, given), **named))

    __bool__ = __eq__ = __ne__ = refusal("compares or tests a tensor")

    def __neg__(self) -> "Constant":
        return Constant(-self._tensor)

    __add__, __sub__, __mul__, __truediv__, __pow__ = map(_arithmetic, _OPERATORS)
    __radd__, __rsub__, __rmul__, __rtruediv__, __rpow__ = (_arithmetic(op, -1) for op in _OPERATORS)
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = refusal("changes a tensor in place")


class _Shape:
    """Of a signal. The size of the batch is withheld, since the stages serve every batch."""

    def __init__(self, width: int) -> None:
        self._width = width

    def __len__(self) -> int:
        return 2

    def __getitem__(self, index: int | slice) -> int | tuple[int, ...]:
        axes = range(2)[index]
        if axes != 1 and axes != range(1, 2):
            raise UntraceableError("it asks for the size of the batch")
        return self._width if axes == 1 else (self._width,)

    __eq__ = __ne__ = __str__ = __repr__ = refusal("asks for the size of the batch")


def _activation(name: str) -> Any:
    return lambda self: self.activated(name)


class Signal(Traced):
    """Stands for a (batch, width) tensor that depends on the observation. It has the methods that can be stages."""

    __slots__ = "_name", "_network", "_shares_memory", "_width"

    def __init__(self, network: Network, name: str, width: int) -> None:
        self._network, self._name, self._width = network, name, width
        self._shares_memory = False  # in torch, with a slice

    def __getattr__(self, name: str) -> NoReturn:
        raise UntraceableError(f"it uses a tensor's .{name}")

    __bool__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = refusal("compares or tests a tensor")
    __iter__ = __len__ = refusal("counts or loops over environments")
    # Another name for the same tensor would change too.
    __iadd__ = __isub__ = __imul__ = __itruediv__ = refusal("changes a tensor in place")

    @property
    def shape(self) -> _Shape:
        return _Shape(self._width)

    def to(self, other: object) -> "Signal":
        """Only a conversion that changes nothing."""
        like, example = unwrapped(other), self._network.example
        if not isinstance(like, Tensor) or (like.dtype, like.device) != (example.dtype, example.device):
            raise UntraceableError("it converts a tensor, other than to one like the simulator's")
        return self

    def _elementwise(self, stage: Stage, **names: Any) -> "Signal":
        y = self._network.new_signal(self._width)
        extent = self._width if names.keys() & {"constants", "z"} else self._network.stored_size(self)
        self._network.add_layer(stage, extent, x=self, y=y, **names)
        return y

    def activated(self, *activation: Hashable, inplace: bool = False) -> "Signal":
        if inplace and self._shares_memory:
            raise UntraceableError("it changes in place a tensor that shares its memory with a slice")
        is_tanh = activation == ("tanh",)
        y = self._elementwise(layers.tanh) if is_tanh else self._elementwise(layers.activate, activation=activation)
        self._name = y._name if inplace else self._name
        return self if inplace else y

    def linear(self, weight: Constant, bias: Constant | None = None) -> "Signal":
        network, width, inputs = self._network, weight.shape[0], self._width
        y = network.new_signal(width)
        weights = network.add_parameter("weights", network.checked_tensor(weight, (width, inputs)))
        whole, rest = divmod(width, layers.UNROLLED)
        for blocks, outputs, first in ((whole, layers.UNROLLED, 0), (1, rest, width - rest)):
            if blocks and outputs:
                names = {"weights": weights, "first": first, "block_shape": (outputs, inputs)}
                network.add_layer(layers.linear, blocks, inputs, x=self, y=y, **names)
        if bias is not None:
            network.add_layer(layers.add_bias, width, y=y, bias=network.checked_tensor(bias, (width,)))
        return y

    def layer_norm(self, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5) -> "Signal":
        network, width = self._network, self._width
        if tuple(shape) != (width,):
            raise UntraceableError(f"it normalises {width} numbers as shape {tuple(shape)}")
        mean, variance, y = network.new_signal(1), network.new_signal(1), network.new_signal(width)
        network.add_layer(layers.add_to_mean, width, x=self, y=mean, width=width)
        network.add_layer(layers.add_to_variance, width, x=self, y=variance, mean=mean, width=width)
        network.add_layer(layers.standardise, width, x=self, y=y, mean=mean, variance=variance, epsilon=float(eps))
        y = y if weight is None else y * weight
        return y if bias is None else y + bias

    def _with_same_width(self, other: "Signal") -> "Signal":
        if other._width != self._width:
            raise UntraceableError(f"it combines {self._width} numbers with {other._width}")
        return other

    def __add__(self, other: Any) -> "Signal":
        if isinstance(other, Signal):
            return self._elementwise(layers.add, z=self._with_same_width(other))
        return self._elementwise(layers.shift, constants=self._network.as_row(other, self._width))

    def __mul__(self, other: Any) -> "Signal":
        if isinstance(other, Signal):
            return self._elementwise(layers.multiply, z=self._with_same_width(other))
        return self._elementwise(layers.scale, constants=self._network.as_row(other, self._width))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Signal":
        return self * -1

    def __sub__(self, other: Any) -> "Signal":
        return self.__add__(-other)

    def __rsub__(self, other: Any) -> "Signal":
        return (-self).__add__(other)

    def __truediv__(self, other: Any) -> "Signal":
        return self * (1 / self._network.as_row(other, self._width))

    def __matmul__(self, weights: Constant) -> "Signal":
        return self.linear(weights.T)

    def __getitem__(self, index: Any) -> "Signal":
        is_of_columns = isinstance(index, tuple) and len(index) == 2 and (index[0] is ... or index[0] == slice(None))
        if not is_of_columns or not isinstance(index[1], slice) or index[1].step not in (None, 1):
            raise UntraceableError("it indexes a tensor other than as [:, a:b]")
        columns = range(self._width)[index[1]]
        y = self._network.new_signal(len(columns))
        self._network.add_layer(layers.copy_columns, len(columns), x=self, y=y, start=0, first=columns.start)
        self._shares_memory = y._shares_memory = True
        return y

    def clamp(self, min: float = -math.inf, max: float = math.inf) -> "Signal":
        if not (isinstance(min, int | float) and isinstance(max, int | float) and min <= max):
            raise UntraceableError("it clamps to something else than two numbers")
        return self.activated("clamp" if _clamp_passes_at_bounds() else "hardtanh", float(min), float(max))

    clip = clamp
    tanh, sigmoid, relu, sin, cos, abs = map(_activation, ("tanh", "sigmoid", "relu", "sin", "cos", "abs"))


def concatenated(tensors: Sequence[Signal], dim: int = 0) -> Signal:
    if dim not in (1, -1) or not all(isinstance(part, Signal) for part in tensors):
        raise UntraceableError("it concatenates other than signals, side by side")
    network, start = tensors[0]._network, 0
    y = network.new_signal(sum(part._width for part in tensors))
    for part in tensors:
        network.add_layer(layers.copy_columns, part._width, x=part, y=y, start=start, first=0)
        start += part._width
    return y

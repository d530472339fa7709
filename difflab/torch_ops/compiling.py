"""Under `torch.compile` and `torch.func`, a rollout or a render is one opaque op that runs the eager code.

That code checks values and sizes its arrays by them, which no graph can hold. The op keeps only its inputs, so its
adjoint runs the code again.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from difflab import torch_internals
from difflab.runtime.purity import repeats
from difflab.torch_ops import bridge

INEXACT = ["cuda"]  # devices that do not repeat bit for bit

# Called with its constants, then the tensors and the integers. It must be a pure function of them.
Eager = Callable[..., Sequence[Tensor]]


def opaquely(
    function: Eager,
    constants: tuple[Hashable, ...],
    inputs: Sequence[Tensor],
    examples: Sequence[Tensor],
    integers: Sequence[int] = (),
) -> list[Tensor]:
    """What `function` returns, which has the shapes and types of `examples`."""
    if not torch.compiler.is_compiling():
        return bridge.run(_Opaque(function, constants, len(inputs), len(examples)), [*inputs, *examples], integers)
    # An id makes the compiler guard on which module it is, and not only on what the module holds.
    identities = tuple(id(constant) for constant in constants if isinstance(constant, torch.nn.Module))
    return bridge.run(
        _handle(function, len(inputs), len(examples), identities, *constants), [*inputs, *examples], integers
    )


@torch_internals.constant_when_compiled
def _handle(function: Eager, inputs: int, results: int, _: tuple[int, ...], *constants: Any) -> int:
    modules = [constant for constant in constants if isinstance(constant, torch.nn.Module)]
    held = tuple(weakref.ref(constant) if isinstance(constant, torch.nn.Module) else constant for constant in constants)
    return bridge.handle(_Opaque(function, held, inputs, results), owners=modules)


@dataclasses.dataclass(frozen=True)
class _Opaque(bridge.Primitive):
    function: Eager
    constants: tuple[Hashable, ...]  # in a compiled graph, with a weak reference for each module
    input_count: int
    result_count: int = 0

    def allocate(self, call: bridge.Call) -> list[Tensor]:
        return [example.new_empty(example.shape) for example in call.inputs[self.input_count :]]

    def forward(self, call: bridge.Call, outputs: Sequence[Tensor]) -> None:
        with torch.no_grad():
            results = self._evaluate(call.inputs, call.integers)
        for output, result in zip(outputs, results, strict=True):
            output.copy_(result)

    def backward(
        self, call: bridge.Call, outputs: Sequence[Tensor], seeds: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        with torch_internals.autograd_inside_op():
            inputs = [tensor.detach().requires_grad_(want) for tensor, want in zip(call.inputs, wanted, strict=True)]
            results = self._evaluate(inputs, call.integers)
            if results[0].device.type not in INEXACT and not all(map(repeats, results, outputs)):
                raise RuntimeError(
                    "A rollout or render under torch.compile or torch.func came out differently when backward() "
                    "computed it again. Leave its modules, and the Python values that its stages read, alone until "
                    "after backward()."
                )
            sources = [tensor for tensor in inputs if tensor.requires_grad]
            pairs = [(result, seed) for result, seed in zip(results, seeds, strict=True) if result.requires_grad]
            if not pairs:
                return [torch.zeros_like(source) for source in sources]
            reached, weights = zip(*pairs, strict=True)
            found = torch.autograd.grad(reached, sources, weights, materialize_grads=True)
        return [gradient.detach().clone() for gradient in found]

    def _evaluate(self, inputs: Sequence[Tensor], integers: Sequence[int]) -> Sequence[Tensor]:
        constants = (constant() if isinstance(constant, weakref.ref) else constant for constant in self.constants)
        return self.function(*constants, inputs[: self.input_count], integers)

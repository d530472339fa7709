"""Forward mode on a tape: each launch changes the tangents of the tensors that it writes, in place."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from difflab.runtime.kernels.launch import Launch
from difflab.torch_internals import is_vectorised, tangent_of
from difflab.torch_ops import transforms
from difflab.torch_ops.tape_replay import NO_SECOND_DERIVATIVES


def run_with_tangents(launch: Launch, run: Callable[[], None], has_gradient: Callable[[Tensor], bool]) -> None:
    """`run` runs the launch."""
    floats = {name: tensor for name, tensor in launch.tensors.items() if tensor.is_floating_point()}
    written = [tensor for name, tensor in floats.items() if name in launch.plan.footprint.writes]
    if not written or all(tangent_of(tensor) is None for tensor in floats.values()):
        return run()
    with torch.no_grad():
        for tensor in (tensor for tensor in written if tangent_of(tensor) is None):
            tensor.add_(forward_ad.make_dual(torch.zeros_like(tensor.detach()), torch.zeros_like(tensor.detach())))
    tangents = {name: _packed(launch, name, own) for name in floats if (own := tangent_of(floats[name])) is not None}
    replayed = [launch.tensors[name].data for name in launch.plan.replayed]
    before = [tensor.clone() for tensor in replayed]
    run()
    for tensor, copy in zip(replayed, before, strict=True):
        tensor.copy_(copy)
    launch.run_tangent(tangents)
    if torch.is_grad_enabled() and any(map(has_gradient, [*floats.values(), *tangents.values()])):
        for name in launch.plan.footprint.writes & tangents.keys():
            _refuse_gradient(tangents[name])
    return None


def _packed(launch: Launch, name: str, tangent: Tensor) -> Tensor:
    if is_vectorised(tangent):
        raise RuntimeError("A Tape carries one tangent at a time. Leave out vectorize=True, or use dl.op.")
    packed = tangent.to(launch.tensors[name].dtype).contiguous()
    if packed is not tangent and name in launch.plan.footprint.writes:
        raise TypeError(f"A kernel writes '{name}', so its tangent must be {packed.dtype} too. Convert the tangent.")
    return packed


def _refuse_gradient(tangent: Tensor) -> None:
    """It depends on something with a gradient, in a way that torch does not know."""
    if not tangent.requires_grad:
        zero = tangent.new_zeros((), requires_grad=True)
        tangent.add_(transforms.without_derivative([zero], NO_SECOND_DERIVATIVES)[0])

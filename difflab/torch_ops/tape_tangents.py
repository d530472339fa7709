"""Forward mode on a tape: each launch changes the tangents of the tensors that it writes, in place."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from difflab.runtime.kernels.kernel import Kernel
from difflab.runtime.kernels.launch import Launch
from difflab.torch_internals import is_vectorised, tangent_of, unwrapped, without_transforms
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
    _run_with_each(launch, run, [tangents])
    if torch.is_grad_enabled() and any(map(has_gradient, [*floats.values(), *tangents.values()])):
        for name in launch.plan.footprint.writes & tangents.keys():
            _refuse_gradient(tangents[name])
    return None


def run_transformed(kernel: Kernel, arguments: Sequence[Any]) -> None:
    """Under `torch.func.jvp` or `jacfwd`, where nothing is recorded."""
    duals = {name: own for name, own in zip(kernel.kinds, arguments, strict=True) if isinstance(own, Tensor)}
    values = {name: _plain_values(name, own) for name, own in duals.items()}
    with without_transforms():
        packed = {name: own.detach().contiguous() for name, own in values.items()}
        launch = kernel.bind(*(packed.get(name, own) for name, own in zip(kernel.kinds, arguments, strict=True)))
    written = launch.plan.footprint.writes
    for name in (name for name in written if not values[name].is_contiguous()):
        raise ValueError(f"Kernel {kernel.name} writes to '{name}', which is not contiguous. Pass a whole tensor.")
    given = [own for own in map(tangent_of, duals.values()) if own is not None]
    for dual in (duals[name] for name in written if given and duals[name].is_floating_point()):
        if tangent_of(dual) is None:  # `new_zeros` has the axis of any `vmap`
            dual.add_(
                forward_ad.make_dual(torch.zeros_like(dual.detach()), given[0].new_zeros(dual.shape).to(dual.dtype))
            )
    tangents = {name: unwrapped(own) for name in duals if (own := tangent_of(duals[name])) is not None}
    count = max((len(own) for own, is_mapped in tangents.values() if is_mapped), default=1)
    with without_transforms():
        columns = [_column(launch, tangents, k, count) for k in range(count if tangents else 0)]
        _run_with_each(launch, launch.run, columns)


def _plain_values(name: str, tensor: Tensor) -> Tensor:
    values, is_mapped = unwrapped(tensor)
    if is_mapped or (values.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError(
            f"Under torch.func, a Tape can only carry tangents. Detach '{name}' and map no values, or use dl.op."
        )
    return values


def _column(launch: Launch, tangents: Mapping[str, tuple[Tensor, bool]], k: int, count: int) -> dict[str, Tensor]:
    for name in (name for name, (_, is_mapped) in tangents.items() if count > 1 and not is_mapped):
        if name in launch.plan.footprint.writes:
            raise RuntimeError(
                f"A kernel writes '{name}', which has one tangent for all of jacfwd's. Start it from zeros."
            )
    return {name: _packed(launch, name, own[k] if is_mapped else own) for name, (own, is_mapped) in tangents.items()}


def _run_with_each(launch: Launch, run: Callable[[], None], columns: Sequence[Mapping[str, Tensor]]) -> None:
    replayed = [launch.tensors[name].data for name in launch.plan.replayed]
    before = [tensor.clone() for tensor in replayed]
    run()
    for tangents in columns:
        for tensor, copy in zip(replayed, before, strict=True):
            tensor.copy_(copy)
        launch.run_tangent(tangents)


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

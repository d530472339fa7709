"""Every call of torch's private interface. The tests run it on the lowest version allowed, and on the latest."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module
from torch.utils import _pytree

pytree = _pytree
without_torch_function = torch._C.DisableTorchFunction
without_transforms = torch._C._DisableFuncTorch

CAN_COMPILE = torch.__version__ >= "2.13"  # a `TorchVersion`, which compares as a version
_SHOWS_HOOKS = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")

_Module = TypeVar("_Module", bound=nn.Module)
_Function = TypeVar("_Function", bound=Callable[..., Any])

_is_inside_op = contextvars.ContextVar("is inside an op", default=False)


def _any_requires_grad(*tensors: Tensor) -> bool:
    return any(tensor.requires_grad for tensor in tensors)


any_requires_grad: Callable[..., bool] = getattr(torch._C, "_any_requires_grad", _any_requires_grad)  # not in 2.6


def constant_when_compiled(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing the compiler takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def was_edited(tensor: Tensor) -> bool:
    """In place, since it was made. In inference mode, torch does not know."""
    return not tensor.is_inference() and tensor._version > 0


def assert_in_graph(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


@contextlib.contextmanager
def _saved_tensor_hooks_allowed() -> Iterator[None]:
    """`torch.func.grad` forbids them for its wrapped tensors, of which an op sees none."""
    refusal = torch._C._autograd._saved_tensors_hooks_get_disabled_error_message()
    torch._C._autograd._saved_tensors_hooks_enable()
    try:
        yield
    finally:
        if refusal is not None:
            torch._C._autograd._saved_tensors_hooks_disable(refusal)


@contextlib.contextmanager
def autograd_inside_op() -> Iterator[None]:
    """Record a graph inside a `torch.library` op, which runs below autograd."""
    keys = torch._C.DispatchKey
    with (
        torch.inference_mode(False),
        _saved_tensor_hooks_allowed(),
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),  # hides a checkpoint's
        torch.enable_grad(),
    ):
        token = _is_inside_op.set(True)
        try:
            yield
        finally:
            _is_inside_op.reset(token)


@contextlib.contextmanager
def lazy_views_inside_op() -> Iterator[None]:
    """Under a dispatch mode, as in a compiled graph's first run, an op's body would ignore `.conj()` and the like."""
    keys = torch._C.DispatchKey
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.Conjugate, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.Negative, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ZeroTensor, False),
    ):
        yield


def saves_through_hooks() -> bool:
    """Whether autograd hands what it saves to someone else, as it does in a checkpoint."""
    if _SHOWS_HOOKS:
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        return hooks is not None and hooks[0] is not Tensor.detach
    try:  # an older torch tells only whether there are any, by refusing to disable them
        with torch.autograd.graph.disable_saved_tensors_hooks("Saved tensors' hooks are in use."):
            return False
    except RuntimeError:
        return not _is_inside_op.get()


def is_in_autograd_function() -> bool:
    """There torch turns off both kinds of derivative. `no_grad` leaves forward mode on."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def library_path() -> str:
    """Of a library through which those that torch has loaded can be reached."""
    return str(torch._C.__file__)


def base_of(view: Tensor) -> Tensor | None:
    return view._base


def edit_count(tensor: Tensor) -> int:
    return tensor._version


def shallow_copy(module: _Module, **attributes: object) -> _Module:
    """With other `attributes`. `copy.copy` would pickle it, which a parametrised module refuses."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy


def has_forward_hooks(module: nn.Module) -> bool:
    """Its own, or global ones."""
    own = module._forward_hooks or module._forward_pre_hooks
    return bool(own or torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def has_global_backward_hooks() -> bool:
    """Torch calls them only for a module that returns tensors, which a simulator does not."""
    return bool(torch_module._global_backward_hooks or torch_module._global_backward_pre_hooks)


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


@contextlib.contextmanager
def forward_mode_inside_op() -> Iterator[None]:
    """Let dual tensors be made and followed, also inside an `autograd.Function`."""
    level = contextlib.nullcontext() if is_in_forward_mode() else forward_ad.dual_level()
    with level, forward_ad._set_fwd_grad_enabled(True):
        yield


def tangent_of(tensor: Tensor) -> Tensor | None:
    """None also for torch's zeros that have no memory."""
    if not is_in_forward_mode() or not (tensor.is_floating_point() or tensor.is_complex()):
        return None
    tangent: Tensor | None = torch._unpack_dual(tensor, forward_ad._current_level)[1]  # several times quicker
    return None if tangent is None or tangent._is_zerotensor() else tangent


def is_innermost_jvp() -> bool:
    """Whether the innermost of `torch.func`'s transforms is `jvp`."""
    innermost = torch._C._functorch.peek_interpreter_stack()
    return innermost is not None and innermost.key() == torch._C._functorch.TransformType.Jvp


def is_only_pushing_forward() -> bool:
    """Whether `torch.func`'s transforms are one `jvp`, within any `vmap`."""
    kinds, types = (
        [own.key() for own in torch._C._functorch.get_interpreter_stack() or ()],
        torch._C._functorch.TransformType,
    )
    return kinds in ([types.Jvp], [types.Vmap, types.Jvp])


def unwrapped(tensor: Tensor) -> tuple[Tensor, bool]:
    """The plain tensor in one of `torch.func`'s, with any axis of a `vmap` first; and whether it has one."""
    functorch, axis = torch._C._functorch, None
    while functorch.is_functorch_wrapped_tensor(tensor):
        axis = functorch.maybe_get_bdim(tensor) if functorch.is_batchedtensor(tensor) else axis
        tensor = functorch.get_unwrapped(tensor)
    with without_transforms():
        return (tensor, False) if axis is None else (tensor.movedim(axis, 0), True)


def is_transformed(value: object) -> bool:
    """Whether it is one of `torch.func`'s wrappers."""
    return isinstance(value, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(value)


def detached(tangent: Tensor) -> Tensor:
    """Also for one that `is_vectorised`."""
    return vectorised(unvectorised(tangent).detach()) if is_vectorised(tangent) else tangent.detach()


def is_vectorised(tensor: Tensor) -> bool:
    """Whether it has the hidden axis of `vectorize=True` or `is_grads_batched=True`."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(tensor))


def unvectorised(tensor: Tensor, size: int = 0) -> Tensor:
    """With that axis first. One that lacks it is repeated `size` times."""
    return torch._remove_batch_dim(tensor, 1, size, 0)


def vectorised(tensor: Tensor) -> Tensor:
    return torch._add_batch_dim(tensor, 0, 1)


def is_transforming() -> bool:
    """Whether `torch.func.grad`, `vmap` or their like are under way."""
    return torch._C._are_functorch_transforms_active()

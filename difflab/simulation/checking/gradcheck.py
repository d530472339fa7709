"""`dl.gradcheck`: a simulator, renderer, op or any function against float64 finite differences."""

import copy
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from difflab.errors import GradientError
from difflab.program.state import State, batch_of, fields_of
from difflab.quantities import as_tensor, number
from difflab.runtime.kernels.kernel import is_float_tensor
from difflab.simulation.checking import blame
from difflab.simulation.checking.differences import (
    SMOOTH_BELOW,
    Comparison,
    Differences,
    Evaluate,
    RefusalError,
    Values,
)
from difflab.simulation.checking.second_order import gradient_of
from difflab.simulation.neutral_action import neutral_action_of
from difflab.simulation.physical import PhysicalModule
from difflab.simulation.rollout import rollout
from difflab.simulation.simulator import Simulator
from difflab.torch_internals import pytree
from difflab.torch_modes import outside_inference, recordable
from difflab.torch_ops.bridge import logged_calls

_NO_WRONG_TANGENT = (
    "No written adjoint is the cause. Look for the jvp of an autograd.Function, torch.no_grad, which stops a gradient "
    "and no tangent, or an Operation whose stages lack a derivative."
)


@outside_inference()
def gradcheck(
    target: Callable[..., Any],
    *inputs: Any,
    tolerance: float = 1e-5,
    forward_mode: bool | None = None,
    second_order: bool = False,
    **keywords: Any,
) -> dict[str, float]:
    """Check every derivative of `target`, in reverse and in forward mode, on float64 copies of it and its inputs.

    `gradcheck(sim, state, steps, ...)` takes the arguments of `rollout`; `state` defaults to the initial
    one and `steps` to 10. It checks each state field, the actions or the policy, and each physical parameter.
    `gradcheck(function, *inputs)` checks each float tensor among the inputs, and a module's parameters.
    A simulator that a plain function uses is not copied, so build that in float64.
    Of a simulator whose gradient is a surrogate, as a robot's is, it judges the exact one, and warns of that.

    Args:
        forward_mode: By default, code that serves only reverse mode passes with a warning: it refuses tangents, or
            gets its derivative from a written adjoint alone. True fails it, and False checks no tangent.
        second_order: Also compare Hessian-vector products with differences of gradients.

    Returns:
        The relative error of the gradient to each of those by name, or of the second derivative if that is larger.

    Raises:
        GradientError: An error exceeds `tolerance`. The message names the mode, and the stage or op that is wrong.
    """
    tolerance = number("tolerance", tolerance)
    build = _rollout_problem if isinstance(target, Simulator) else _call_problem
    evaluate, values = build(target, *inputs, **keywords)

    def repeatable(moved: Values) -> list[Tensor]:
        with torch.random.fork_rng(devices=[0] if torch.cuda.is_initialized() else []):  # for dropout and the like
            return list(evaluate(moved))

    with logged_calls() as calls, torch.no_grad():
        if not values or not repeatable(values):
            raise ValueError("There is nothing to check. Pass float tensors to something that returns some.")
    first = Differences(repeatable, values, tolerance)
    found = first.of_gradients()
    if wrong := first.wrong(found):
        raise GradientError(f"{blame.wrong_adjoint(calls, tolerance)} {_figures('In reverse mode', wrong)}")
    has_tangents = forward_mode is not False and _check_tangents(first, "forward mode", calls, tolerance, forward_mode)
    errors = {name: comparison.error for name, comparison in found.items()}
    if not second_order:
        return errors
    second = _differences_of_gradients(repeatable, values, tolerance)
    found = second.of_gradients()
    if wrong := second.wrong(found):
        raise GradientError(f"{_second_order_cause(wrong, calls, tolerance)} {_figures('In second order', wrong)}")
    if has_tangents:
        _check_tangents(second, "forward mode over reverse", calls, tolerance, forward_mode)
    return {name: max(error, found[name].error) for name, error in errors.items()}


def _check_tangents(
    differences: Differences, mode: str, calls: blame.Calls, tolerance: float, is_required: bool | None
) -> bool:
    """Returns whether they are right. If not, it has warned."""
    try:
        wrong = differences.wrong_tangents()
    except RefusalError as refusal:
        message, is_reverse_only = f"Gradients are right, but {mode} is refused, and so not checked. {refusal}", True
    else:
        if not wrong:
            return True
        cause, is_smooth = blame.adjoint_without_tangent(calls, tolerance), any(own.is_smooth for own in wrong.values())
        is_reverse_only = cause is not None or not is_smooth
        cause = cause or (_NO_WRONG_TANGENT if is_smooth else "There is a kink at this very point.")
        message = f"Gradients are right, but {mode} is wrong. {cause} {_figures(f'In {mode}', wrong)}"
    if is_required or not is_reverse_only:
        raise GradientError(f"{message} To check gradients alone, pass forward_mode=False.")
    warnings.warn(f"{message} If you need no tangents, pass forward_mode=False.", stacklevel=4)
    return False


def _differences_of_gradients(evaluate: Evaluate, values: Values, tolerance: float) -> Differences:
    try:
        return Differences(gradient_of(evaluate, values), values, tolerance)
    except (RuntimeError, ValueError) as error:
        raise GradientError(f"Gradients are right, but second derivatives are refused. {error}") from error


def _second_order_cause(wrong: Mapping[str, Comparison], calls: blame.Calls, tolerance: float) -> str:
    if not any(comparison.is_smooth for comparison in wrong.values()):
        return "The gradient has a kink or a jump at this very point, so it has no derivative. Check a point nearby."
    cause = blame.adjoint_without_tangent(calls, tolerance) or blame.wrong_curvature(calls, tolerance)
    return f"Gradients are right, but second derivatives are wrong. {cause}"


def _figures(where: str, wrong: Mapping[str, Comparison]) -> str:
    figures = "; ".join(f"{name}: {own.derivative:.6g} against {own.estimate:.6g}" for name, own in wrong.items())
    return f"{where}, derivatives along a random direction, against finite differences: {figures}."


def _rollout_problem(sim: Any, state: State | None = None, steps: int = 10, **keywords: Any) -> tuple[Evaluate, Values]:
    sim = _in_double(sim)
    state = sim.initial_state() if state is None else state.to(torch.float64)
    sim._check_state(state)
    if keywords.get("policy") is None and keywords.get("actions") is None:
        keywords["actions"] = neutral_action_of(sim, state, sim._step_sizes(state).action).detach().repeat(steps, 1, 1)
    for name in ("actions", "goal"):
        if keywords.get(name) is not None:
            keywords[name] = as_tensor(name, keywords[name], sim.dtype, sim.device)
    keywords["parameters"] = _physical(sim, keywords.get("parameters"), batch_of(state))

    def run(sim: Simulator, state: State, **arguments: Any) -> list[Any]:
        path = rollout(sim, state, steps, **arguments)
        return [[getattr(path, name)[1:] for name in fields_of(state)], path.memory]

    return _problem(run, {"sim": sim, "state": state, **keywords})


def _call_problem(target: Any, *inputs: Any, **keywords: Any) -> tuple[Evaluate, Values]:
    if isinstance(target, PhysicalModule):
        target = _in_double(target)
        batch = batch_of(inputs[0]) if isinstance(inputs[0], State) else len(inputs[0])
        keywords["parameters"] = _physical(target, keywords.get("parameters"), batch)
    given = {"module": target, "inputs": inputs, **keywords}
    return _problem(lambda module, inputs, **rest: module(*inputs, **rest), given)


def _physical(module: PhysicalModule, overrides: Any, batch: int) -> dict[str, Tensor]:
    """Every physical parameter as an override. The module, a copy, is left to learn only its other weights."""
    values = module._overridden(overrides, batch)
    for name, weight in module.named_parameters():
        if re.split(r"[.\[]", name.removeprefix("parametrizations."))[0] in values:
            weight.requires_grad_(False)
    return values


def _problem(function: Callable[..., Any], arguments: dict[str, Any]) -> tuple[Evaluate, Values]:
    """`function` of every float tensor and module parameter in `arguments`, each named by its path."""
    named, structure = pytree.tree_flatten_with_path(pytree.tree_map(_in_double, arguments))
    leaves = {pytree.keystr(path).replace("['", ".").replace("']", "")[1:]: leaf for path, leaf in named}
    tensors = {name: leaf for name, leaf in leaves.items() if is_float_tensor(leaf)}
    weights = dict(_weights(leaves))
    holder = _Holder([leaf for leaf in leaves.values() if isinstance(leaf, nn.Module)])
    places = {id(weight): name for name, weight in holder.named_parameters()}

    def evaluate(values: Values) -> list[Tensor]:
        # Copies, since a function may write to its inputs and a module to its buffers.
        filled = [values[name].clone() if name in tensors else leaf for name, leaf in leaves.items()]
        swapped = {places[id(weight)]: values[name] for name, weight in weights.items()}
        swapped |= {name: buffer.clone() for name, buffer in holder.named_buffers()}
        result = torch.func.functional_call(holder, swapped, (function, pytree.tree_unflatten(filled, structure)))
        return [leaf for leaf in pytree.tree_leaves(result) if is_float_tensor(leaf)]

    return evaluate, tensors | weights


class _Holder(nn.ModuleList):
    """Lets `functional_call` swap the weights of several modules around one call."""

    def forward(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        return function(**arguments)


def _weights(leaves: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, leaf in leaves.items():
        if isinstance(leaf, nn.Module):
            yield from ((key, weight) for key, weight in leaf.named_parameters(name) if weight.requires_grad)


def _make_exact(sim: Simulator) -> None:
    cure = sim._assembled_step(None).program.exact_by
    if cure is not None:
        sim.drop_surrogates()
        sim._assembled_steps = {}
        warnings.warn(
            f"gradcheck judges the exact derivative of {type(sim).__name__}, as with {cure}. Its own gradient is a "
            "surrogate, which finite differences cannot judge.",
            stacklevel=1,
        )


def _in_double(value: Any) -> Any:
    if isinstance(value, nn.Module):
        value = copy.deepcopy(value).double()
        for part in value.modules():
            if isinstance(part, Simulator) and part._has_hook("smooth_below"):
                part.smooth_below(SMOOTH_BELOW)
            if isinstance(part, Simulator) and part._has_hook("drop_surrogates"):
                _make_exact(part)
        return value
    if is_float_tensor(value):
        value = value.detach().double()
    return recordable(value) if isinstance(value, Tensor) else value

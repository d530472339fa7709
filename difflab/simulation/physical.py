"""The base of simulators and renderers: a module whose physical parameters can all have gradients."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from difflab import arguments, migration
from difflab.errors import RangeError, SimulationError
from difflab.language import Device, Quantity
from difflab.program.step import check_name
from difflab.quantities import Index, as_tensor, refuse_gradient, tensors_in
from difflab.runtime.arrays import PRECISIONS
from difflab.runtime.devices import are_equal, usable_device
from difflab.simulation import hooks
from difflab.simulation.allowed import Allowed
from difflab.simulation.snapshot import Snapshot
from difflab.torch_modes import any_has_tangent, is_traced, outside_inference, recordable
from difflab.torch_ops.bridge import open_tape


class Resolved(dict[str, Tensor]):
    """Parameters that a traced call hands to the eager one, which must not apply a subclass's methods again."""


class Checked(dict[str, Tensor]):
    """Private copies of parameters that passed their module's checks, and of its constants and defaults then."""

    def __init__(self, values: Mapping[str, Tensor], constants: Mapping[str, Tensor]) -> None:
        super().__init__({name: value.detach().clone() for name, value in values.items()})
        self._constants = {name: constant.detach().clone() for name, constant in constants.items()}
        self.is_inference = torch.is_inference_mode_enabled()  # autograd refuses what was made in that mode
        self.derived: Any = None  # for whatever follows from these alone
        self.snapshot: Snapshot | None = None  # of the module's own tensors, when they last had these values

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "derived": None, "snapshot": None}  # which hold addresses

    def may_stand_for(self, module: nn.Module) -> bool:
        """Whether a run can take these for the module's own parameters, without looking at those again."""
        return (
            self.snapshot is not None
            and self.is_inference == torch.is_inference_mode_enabled()
            and open_tape.get() is None
            and self.snapshot.holds(module, without_gradients=torch.is_grad_enabled())
        )

    def holds(self, values: Mapping[str, Tensor], constants: Mapping[str, Tensor]) -> bool:
        is_usable = self.is_inference == torch.is_inference_mode_enabled()
        if not (is_usable and _are_alike(values, self) and _are_alike(constants, self._constants)):
            return False
        kept = [*map(self.__getitem__, values), *map(self._constants.__getitem__, constants)]
        return are_equal([*values.values(), *constants.values()], kept)


class PhysicalModule(nn.Module):
    """Holds each parameter as an attribute: an `nn.Parameter` if given one, else a buffer.

    An `nn.Parameter` inside a list is registered by its place, as `gravity[1]`, and the attribute fills it in.
    """

    _example: Tensor
    _entries: Mapping[str, Mapping[str, Index]] = {}  # of each parameter, the names and places of those in its list

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        hooks.check(cls, PhysicalModule)

    def __init__(
        self,
        parameters: Mapping[str, Quantity],
        dtype: torch.dtype | None,
        device: Device,
        others: Iterable[Quantity] = (),
    ) -> None:
        """Without `dtype` or `device`, follow the tensors among the parameters and `others`."""
        super().__init__()
        if dtype is not None and not isinstance(dtype, torch.dtype) and dtype is not float:
            raise TypeError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}.")
        given = [value for value in (*parameters.values(), *others) if isinstance(value, Tensor)]
        entries = {name: _learned_entries(value) for name, value in parameters.items()}
        given += [entry for learned in entries.values() for entry in learned.values()]
        precisions = [tensor.dtype for tensor in given if tensor.dtype in PRECISIONS]
        dtype = dtype or functools.reduce(torch.promote_types, precisions or [torch.get_default_dtype()])
        device = device or next((tensor.device for tensor in given if tensor.is_cuda), torch.get_default_device())
        with outside_inference():
            example = torch.empty(0, dtype=dtype, device=usable_device(device))
        self.register_buffer("_example", example, persistent=False)
        self._check_precision()
        self._exact: dict[str, Tensor] = {}
        self._checked: Checked | None = None
        self._allowed_values: Mapping[str, Allowed] | None = None
        self._fixed_shapes: dict[str, torch.Size] = {}
        self._parameter_names = tuple(parameters)
        taken = set(dir(self)) - hooks.free_names(type(self))
        for name, value in parameters.items():
            check_name(name, "parameter", taken)
            if isinstance(value, nn.Parameter):
                self.register_parameter(name, value)
            else:
                self._register_partly_learned(name, value, entries[name])
            if getattr(self, name).isnan().any():
                raise ValueError(f"{name} must not be NaN.")
        self.to(self.device, dtype)

    @property
    def dtype(self) -> torch.dtype:
        return self._stored("_example").dtype

    @property
    def device(self) -> torch.device:
        return self._stored("_example").device

    def _stored(self, name: str) -> Tensor:
        """An attribute that is usually a buffer, which `getattr` takes ten times as long to find."""
        found = self._buffers.get(name)
        return getattr(self, name) if found is None else found

    def register_constant(self, name: str, value: Quantity) -> None:
        """Keep a copy of `value` as a buffer. Integer tensors stay integers; anything else becomes floats."""
        self._register_fixed(name, value, cure="Detach it")

    def _register_fixed(self, name: str, value: Quantity, cure: str) -> None:
        """For an array whose shape sets the extents of stages, which need not check their indices."""
        self._register(name, value, cure)
        self._fixed_shapes[name] = getattr(self, name).shape

    def _register_partly_learned(self, name: str, value: Quantity, learned: Mapping[Index, nn.Parameter]) -> None:
        self._register(name, value, "Wrap it in nn.Parameter, or pass it to each call in parameters=", learned)
        places = {name + "".join(f"[{place}]" for place in index): index for index in learned}
        for entry, index in places.items():
            self.register_parameter(entry, learned[index])
        if places:
            self._entries = {**self._entries, name: places}

    def _register(self, name: str, value: Quantity, cure: str, learned: Collection[Index] = ()) -> None:
        if isinstance(value, Tensor) and value.requires_grad:
            raise ValueError(f"{name} requires a gradient, and would go stale after one backward pass. {cure}.")
        refuse_gradient(name, [tensor for index, tensor in tensors_in(value) if index not in learned], cure)
        is_integer = isinstance(value, Tensor) and not value.is_floating_point()
        with outside_inference(), torch.no_grad():
            exact = as_tensor(name, value, torch.int32 if is_integer else torch.float64, torch.device("cpu"))
            if not isinstance(value, Tensor):
                self._exact[name] = exact.clone()
            self.register_buffer(name, exact.to(self.device, exact.dtype if is_integer else self.dtype, copy=True))

    def __getattr__(self, name: str) -> Any:
        try:
            value: Any = super().__getattr__(name)
        except AttributeError:
            if not migration.is_outdated(self.__dict__):
                raise
            # It was unpickled by a subclass's `__setstate__`, which did not call this class's.
            self.__dict__ = migration.module_state(type(self), self.__dict__)
            return getattr(self, name)
        if name in self._entries:
            value = value.clone()
            for entry, index in self._entries[name].items():
                value[index] = getattr(self, entry).reshape(value.shape[len(index) :])
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        hooks.check_assignment(type(self), name, value)
        if name in self._entries:
            raise TypeError(
                f"{name} holds the nn.Parameter {next(iter(self._entries[name]))}, and cannot be replaced. "
                f"Edit that, pass parameters= to a call, or build a new {type(self).__name__}."
            )
        is_constant = name in vars(self).get("_parameter_names", ()) and self._buffers.get(name) is not None
        if is_constant and value is not None and not isinstance(value, Tensor | nn.Module):
            refuse_gradient(name, value, "Assign one nn.Parameter, or pass it to each call in parameters=")
            with outside_inference():
                value = as_tensor(name, value, getattr(self, name).dtype, self.device).detach().clone()
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_checked": None, "_allowed_values": None}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migration.module_state(type(self), state))  # type: ignore[no-untyped-call]
        with outside_inference():
            self._buffers.update({name: recordable(kept) for name, kept in self._buffers.items() if kept is not None})

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: getattr(self, name).detach() for name in self._entries})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        """Learned entries that were not stored by themselves come from the whole. No integer takes a fraction."""
        for name, kept in self._buffers.items():
            stored = state_dict.get(prefix + name)
            if kept is not None and kept.dtype == torch.int32 and isinstance(stored, Tensor) and not stored.is_meta:
                as_tensor(prefix + name, stored.detach(), kept.dtype, stored.device)
        for name, places in self._entries.items():
            whole = state_dict.get(prefix + name)
            if whole is not None and whole.shape == getattr(self, name).shape:
                for entry, index in places.items():
                    state_dict.setdefault(prefix + entry, whole[index].reshape(getattr(self, entry).shape))
        super()._load_from_state_dict(state_dict, prefix, *rest)

    @outside_inference()
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # A typed 0.1 stays 0.1 through .double(), instead of becoming 0.10000000149.
        stored = {name: now for name, now in self._buffers.items() if name in self._exact and now is not None}
        untouched = [name for name, now in stored.items() if torch.equal(now, self._exact[name].to(now))]
        self._checked = None
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name in untouched:
            moved = self._buffers[name]
            if moved is not None and moved.dtype != stored[name].dtype and not moved.requires_grad:
                moved.copy_(self._exact[name])
        return self

    def parameter_values(self, overrides: Mapping[str, Quantity] | None = None, batch: int = 1) -> dict[str, Tensor]:
        """Every physical parameter with a leading axis of 1 or `batch`, after `overrides` and checking."""
        values = self._overridden(overrides, batch)
        if not is_traced():  # a traced run makes the checks when it runs
            self._check(values)
        return values

    def _values_for_run(self, overrides: Mapping[str, Quantity] | None, batch: int) -> dict[str, Tensor]:
        """`parameter_values`, as one and the same `Checked` for as long as they stay equal and need no gradient."""
        if self._has_own_values() and not isinstance(overrides, Resolved):
            overrides = self.parameter_values(overrides, batch)
        if is_traced():
            return self._overridden(overrides, batch)
        checked = self._checked  # which another thread may replace at any moment
        if overrides is None and checked is not None and checked.may_stand_for(self):
            return checked
        values = self._overridden(overrides, batch)
        checked = self._check(values)
        needs_gradient = torch.is_grad_enabled() and any(value.requires_grad for value in values.values())
        given = itertools.chain(values.values(), (getattr(self, name) for name in self._fixed_shapes))
        if needs_gradient or open_tape.get() is not None or any_has_tangent(given):  # which a copy would lose
            return {name: recordable(value) for name, value in values.items()}
        if overrides is None:
            checked.snapshot = Snapshot.of(self, [*self._parameter_names, *self._fixed_shapes])
        return checked

    def _has_own_values(self) -> bool:
        return "parameter_values" in vars(self) or type(self).parameter_values is not _PARAMETER_VALUES

    def _overridden(self, overrides: Mapping[str, Quantity] | None, batch: int) -> dict[str, Tensor]:
        self._check_precision()
        if isinstance(overrides, Resolved):
            return dict(overrides)
        if overrides is not None and not hasattr(overrides, "items") and overrides:
            raise TypeError("parameters is a dict of values that replace the module's own, which need not be passed.")
        values = {name: getattr(self, name).unsqueeze(0) for name in self._parameter_names}
        for name, given in (overrides or {}).items():
            arguments.one_of("parameter", name, values)
            shape = tuple(values[name].shape[1:])
            value = as_tensor(name, given, values[name].dtype, self.device)
            found = tuple(value.shape)
            is_alone = value.shape in (shape, ()) or self._is_value_per_cell(name, found)
            values[name] = value = value.unsqueeze(0) if is_alone else value
            is_usual = value.shape[1:] == shape and len(value) in (1, batch)
            allowed = None if is_usual else self._declarations().get(name)
            is_free = allowed is not None and (allowed.each or allowed.shape is None)
            if len(value) not in (1, batch) or not (is_free or value.shape[1:] == shape):
                rest = "one value, or one for each element" if is_free else f"shape {shape}"
                raise ValueError(
                    f"parameters['{name}'] must have a leading axis of 1 or the batch ({batch}), and then {rest}. "
                    f"It has shape {found}."
                )
        return values

    def _check(self, values: Mapping[str, Tensor]) -> Checked:
        """Checks can cost as much as a small rollout, so they are repeated only after a change."""
        for name, shape in self._fixed_shapes.items():
            found = getattr(self, name).shape
            if found != shape:
                raise ValueError(
                    f"{name} has shape {tuple(found)}, but this {type(self).__name__} was built for {tuple(shape)}. "
                    "Build a new one."
                )
        checked, constants = self._checked, {name: getattr(self, name) for name in self._fixed_shapes}
        if checked is None or not checked.holds(values, constants):
            for name, value in values.items():
                if value.isnan().any():
                    message = f"Parameter '{name}' is NaN. Lower the learning rate that led to it."
                    raise SimulationError(message, field=name)
            checked = Checked(values, constants)
            try:
                for name, allowed in self._declarations().items():  # whatever a subclass checks: stages rely on it
                    arguments.one_of("declared parameter", name, checked)
                    allowed._check_shape(name, checked[name])
                self.check_parameters(checked)
            except ValueError as error:
                if type(error) is ValueError:
                    raise RangeError(*error.args).with_traceback(error.__traceback__) from error.__cause__
                raise
            self._checked = checked
        return checked

    def check_parameters(self, values: Mapping[str, Tensor]) -> None:
        """Override to raise `ValueError` for values that make no sense. Each has a leading axis.

        This one checks the ranges that the `declare` hook gives, so call it first.
        """
        for name, allowed in self._declarations().items():
            allowed.check(name, values[name])

    @hooks.default
    def declare(self, shapes: Mapping[str, tuple[int, ...]]) -> Mapping[str, Allowed]:
        return {}

    def _declarations(self) -> Mapping[str, Allowed]:
        if self._allowed_values is None:
            shapes = {name: tuple(getattr(self, name).shape) for name in self._parameter_names}
            self._allowed_values = self.declare(shapes) if self._has_hook("declare") else {}
        return self._allowed_values

    def _has_hook(self, name: str) -> bool:
        return hooks.owner(type(self), name) is not None

    def _is_value_per_cell(self, name: str, found: tuple[int, ...]) -> bool:
        """Whether this is the shape of a value for each cell of a grid, which no batch of single values can have."""
        if len(found) < 2 or found[1:] == getattr(self, name).shape:
            return False
        allowed = self._declarations().get(name)
        return allowed is not None and allowed.each > 1 and allowed.shape is not None and found == tuple(allowed.shape)

    def _check_precision(self) -> None:
        if self.dtype not in PRECISIONS:
            raise TypeError(f"{type(self).__name__} runs in torch.float32 or torch.float64, not {self.dtype}.")


_PARAMETER_VALUES = PhysicalModule.parameter_values


def _learned_entries(value: Quantity) -> dict[Index, nn.Parameter]:
    return {index: entry for index, entry in tensors_in(value) if index and isinstance(entry, nn.Parameter)}


def _are_alike(values: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> bool:
    return values.keys() == others.keys() and all(
        (value.dtype, value.device, value.shape) == (others[name].dtype, others[name].device, others[name].shape)
        for name, value in values.items()
    )

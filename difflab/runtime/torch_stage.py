"""Runs a whole-array stage, and differentiates it with autograd unless it brings its own adjoint."""

import contextlib
import dataclasses
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from difflab import torch_internals
from difflab.program.program import START, TIMELESS, Slot, Workspace, forbidden_write, locate, missing_field
from difflab.program.stages import Sweep
from difflab.program.state import NoOneClockError
from difflab.runtime.layout import OfTangents
from difflab.runtime.purity import Origin, Origins, repeats
from difflab.runtime.stages.traced_step import Touched
from difflab.torch_modes import OutsideTangents, has_derivative

_AGREEMENT = 1e-3  # between two sums of random terms, over the terms' norm
_FRAMES = ("now", "next", "p")
_Key = tuple[str, str]  # a field's frame and name
_Fields = dict[_Key, Tensor]
TangentOf = Callable[[str, int], Tensor | None]  # from a label and a substep to (batch, tangents, ...)


@dataclasses.dataclass
class _Notes:
    """What the forward pass of one launch saw."""

    read: set[_Key] = dataclasses.field(default_factory=set)
    written: set[_Key] = dataclasses.field(default_factory=set)
    origin: Origin | None = None  # of the results of its first substep


class Gradients(NamedTuple):
    """`grad`, in torch code."""

    now: object
    next: object
    p: object


def _labels(keys: Iterable[_Key]) -> frozenset[str]:
    return frozenset(map(".".join, keys))


def touched_in(run: Workspace) -> dict[int, Touched]:
    """What each torch stage has touched so far in this run, by its number."""
    numbers = (number for number, sweep in enumerate(run.program.sweeps) if sweep.stage.kind == "array")
    notes = {number: run.notes.get(number, _Notes()) for number in numbers}
    return {number: Touched(_labels(own.read), _labels(own.written)) for number, own in notes.items()}


class TensorSet:
    """`now`, `next` or `p`: maps attribute access to calls."""

    def __init__(
        self, name: str, meaning: Callable[[str], str], get: Callable[..., Any], put: Callable[..., None]
    ) -> None:
        vars(self).update(_name=name, _meaning=meaning, _get=get, _put=put)

    def __getattr__(self, field: str) -> Any:
        return self._get(self._name, self._meaning(field))

    def __setattr__(self, field: str, value: Any) -> None:
        self._put(self._name, self._meaning(field), value)


def frames_of(sweep: Sweep, get: Callable[[str, str], Any], put: Callable[[str, str, Any], None]) -> list[TensorSet]:
    return [TensorSet(frame, sweep.meaning, get, put) for frame in _FRAMES]


def _pulled_back(results: _Fields, sources: _Fields, seeds: _Fields, create_graph: bool = False) -> _Fields:
    """The gradients of those `sources` that have any."""
    keys = [key for key in seeds if results[key].requires_grad]
    if not keys:
        return {}
    outputs, weights = [results[key] for key in keys], [seeds[key] for key in keys]
    found = torch.autograd.grad(outputs, [*sources.values()], weights, create_graph=create_graph, allow_unused=True)
    return {key: gradient for key, gradient in zip(sources, found, strict=True) if gradient is not None}


class TorchStage:
    """One whole-array stage, bound to the arrays of one run."""

    def __init__(self, number: int, workspace: Workspace, rewritten: Container[str]) -> None:
        """`rewritten` has the fields that kernels write, which may no longer hold what this stage assigned."""
        self._sweep, self._workspace, self._rewritten = workspace.program.sweeps[number], workspace, rewritten
        self._stage = self._sweep.stage
        self._notes: _Notes = workspace.notes.setdefault(number, _Notes())
        self._read_by_adjoint: set[_Key] = set()

    def forward(self, t: int) -> None:
        if self._notes.origin is None:
            read, written = self._evaluate_checked(t)
        else:
            read, written = self._evaluate(t, lambda _, view: view)
        self._notes.read.update(read)
        self._notes.written.update(written)
        for (frame, name), value in written.items():
            self._view(self._workspace.arrays, frame, name, t).copy_(value.detach())

    @property
    def touched_by_adjoint(self) -> Touched:
        return Touched(_labels(self._read_by_adjoint), frozenset())

    def backward(self, gradients: Mapping[Slot, Tensor], t: int) -> None:
        watch, adjoint = Origins() if t == 0 else None, self._stage.adjoint
        if adjoint is not None:
            if watch is not None:
                self._check_repeats(t, watch, *self._evaluate(t, lambda _, view: view, watch))
            self._run_adjoint(adjoint, gradients, t)
            return
        with torch_internals.autograd_inside_op():
            read, written = self._evaluate(
                t, lambda key, view: view.detach().requires_grad_(self._slot(*key) in gradients), watch
            )
            self._check_repeats(t, watch, read, written)
            sources = {key: leaf for key, leaf in read.items() if leaf.requires_grad}
            seeds = {key: self._view(gradients, *key, t) for key, value in written.items() if value.requires_grad}
            found = _pulled_back(written, sources, seeds)
        for key, gradient in found.items():
            self._view(gradients, *key, t).add_(gradient)

    def backward_with_tangents(self, gradients: Mapping[Slot, Tensor], t: int) -> None:
        """The adjoint of this stage and of its tangent. See `second_order_plan.py` for the two sets of gradients."""
        of_tangents, tangents = OfTangents(gradients), OfTangents(self._workspace.arrays)
        with torch_internals.autograd_inside_op():
            read, written = self._evaluate(
                t, lambda key, view: view.detach().requires_grad_(self._slot(*key) in tangents)
            )
            sources = {key: leaf for key, leaf in read.items() if leaf.requires_grad}
            seeds = {key: self._view(of_tangents, *key, t) for key in written if self._slot(*key) in gradients}
            pulled = _pulled_back(written, sources, seeds, create_graph=True)
            curvature = _pulled_back(pulled, sources, {key: self._view(tangents, *key, t) for key in pulled})
        for own in (of_tangents, gradients):
            self.backward(own, t)
        for key, term in curvature.items():
            if self._slot(*key) in gradients:
                self._view(gradients, *key, t).add_(term)
        for key in seeds:  # a solve runs the adjoints of its residual again
            self._view(gradients, *key, t).zero_()

    def push_forward(self, tangent_of: TangentOf, t: int) -> None:
        """After `forward`."""
        sources, targets = (
            {key: own for key in keys if (own := tangent_of(".".join(key), t)) is not None}
            for keys in (self._notes.read, self._notes.written)
        )
        if t == 0 and self._stage.adjoint is not None:
            self._check_against_adjoint(self._stage.adjoint, sources)
        for column in range(max((own.shape[1] for own in targets.values()), default=0)):
            for key, tangent in self._tangents(t, {key: own[:, column] for key, own in sources.items()}).items():
                if key in targets:
                    targets[key][:, column] = tangent

    def _tangents(self, t: int, given: _Fields) -> _Fields:
        """Of all the floats that it assigns."""

        def dual(key: _Key, view: Tensor) -> Tensor:
            return forward_ad.make_dual(view.detach().clone(), given[key].clone()) if key in given else view

        with torch_internals.forward_mode_inside_op():
            written = self._evaluate(t, dual)[1]
            found = {key: torch_internals.tangent_of(own) for key, own in written.items() if own.is_floating_point()}
        return {key: torch.zeros_like(written[key].detach()) if own is None else own for key, own in found.items()}

    def _check_against_adjoint(self, adjoint: Callable[..., Any], varied: Iterable[_Key]) -> None:
        """A stage may have an adjoint of its own since torch cannot follow it. Its tangent would then be wrong."""
        arrays, batch = self._workspace.arrays, len(self._workspace.actions)
        generator = np.random.default_rng(0)  # torch draws nothing under `vectorize=True`
        slots = {self._slot(*key) for key in self._notes.read | self._notes.written}
        gradients = {
            slot: own.new_zeros(batch, *(own if slot.role in TIMELESS else own[:, :2]).shape[1:])
            for slot in slots
            if (own := arrays[slot]).is_floating_point()
        }

        def drawn(keys: Iterable[_Key]) -> _Fields:
            views = {key: self._view(arrays, *key, 0) for key in sorted(keys) if self._slot(*key) in gradients}
            return {key: own.new_tensor(generator.standard_normal(own.shape)) for key, own in views.items()}

        tangents, seeds = drawn(varied), drawn(self._notes.written)
        for key, seed in seeds.items():
            self._view(gradients, *key, 0).copy_(seed)
        self._run_adjoint(adjoint, gradients, 0)
        pushed = self._tangents(0, tangents)
        terms = [pushed[key] * seed for key, seed in seeds.items() if key in pushed]
        terms += [-self._view(gradients, *key, 0) * tangent for key, tangent in tangents.items()]
        joined = torch.cat([term.flatten().double() for term in terms])
        if joined.sum().abs() > _AGREEMENT * joined.norm():
            raise ValueError(
                f"Forward mode differentiates stage {self._stage.name} itself, and that disagrees with its adjoint. "
                "Write the stage in torch alone, with no NumPy or detach(), or use reverse mode."
            )

    def _evaluate(
        self, t: int, prepare: Callable[[_Key, Tensor], Tensor], watch: Origins | None = None
    ) -> tuple[_Fields, _Fields]:
        """Call the stage, and return the fields that it read and the values that it assigned."""
        workspace, stage = self._workspace, self._stage
        read: _Fields = {}
        written: _Fields = {}
        constants = self._constants(t)

        def get(frame: str, name: str) -> Any:
            if frame == "p" and name in ("time", "clock") and START in workspace.arrays:
                raise NoOneClockError
            if frame == "p" and name in constants:
                return constants[name]
            if (frame, name) in written:
                return written[frame, name]
            if (frame, name) not in read:
                read[frame, name] = prepare((frame, name), self._view(workspace.arrays, frame, name, t))
            return self._in_precision(read[frame, name])

        def put(frame: str, name: str, value: Any) -> None:
            target = self._view(workspace.arrays, frame, name, t)
            problem = forbidden_write(self._sweep, self._slot(frame, name), frame)
            if problem:
                raise ValueError(f"Stage {stage.name} {problem}")
            if (
                not isinstance(value, Tensor)
                or value.shape[1:] != target.shape[1:]
                or len(value) not in (1, len(target))
            ):
                found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
                raise ValueError(
                    f"Stage {stage.name} must assign a tensor of shape {tuple(target.shape)} "
                    f"to {frame}.{name}, not {found}."
                )
            written[frame, name] = value.to(target.dtype).expand(target.shape)  # its values are no input

        with watch or contextlib.nullcontext():
            stage.function(*frames_of(self._sweep, watch.exempt(get) if watch else get, put))
        return read, written

    def _run_adjoint(self, adjoint: Callable[..., Any], gradients: Mapping[Slot, Tensor], t: int) -> None:
        arrays, constants = self._workspace.arrays, self._constants(t)

        def value(frame: str, name: str) -> Any:
            if frame == "p" and name in ("time", "clock") and START in arrays:
                raise ValueError(
                    f"The adjoint of stage {self._stage.name} reads p.{name}, which differs between restarted "
                    "environments. Read it in the stage too, which then runs once for each age."
                )
            is_constant = frame == "p" and name in constants
            self._read_by_adjoint.update(() if is_constant else [(frame, name)])
            return constants[name] if is_constant else self._in_precision(self._view(arrays, frame, name, t))

        def gradient(frame: str, name: str) -> Tensor:
            if self._slot(frame, name) in gradients:
                return self._view(gradients, frame, name, t)
            return torch.zeros_like(self._view(arrays, frame, name, t))

        def refuse(frame: str, name: str, _: Any) -> None:
            raise ValueError(f"The adjoint of stage {self._stage.name} assigns {frame}.{name}. Write only to `grad`.")

        def store(frame: str, name: str, new: Tensor) -> None:
            gradient(frame, name).copy_(new)

        adjoint(*frames_of(self._sweep, value, refuse), Gradients(*frames_of(self._sweep, gradient, store)))

    def _evaluate_checked(self, t: int) -> tuple[_Fields, _Fields]:
        """`_evaluate` on copies, which shows whether the stage is a pure function of its fields."""
        random_state, problem = self._random_state(), None
        sees_tangents = (
            torch_internals.forward_mode_inside_op if torch_internals.is_in_forward_mode() else contextlib.nullcontext
        )
        outside = OutsideTangents()
        with torch_internals.autograd_inside_op(), sees_tangents(), outside.if_in_forward_mode():
            watch = Origins()
            # `data` counts edits from 0, where a copy of an inference tensor starts at 1.
            read, written = self._evaluate(t, lambda _, view: view.detach().clone().data, watch)
            uses_outside_tensor = outside.are_used or any(map(has_derivative, written.values()))
        if any(torch_internals.edit_count(tensor) for tensor in read.values()):
            problem = "edits a field in place. Assign a new tensor to a field that it does not read."
        elif uses_outside_tensor:
            problem = "uses an outside tensor that has a gradient or a tangent. Make it one of the parameters."
        elif not torch.equal(random_state, self._random_state()):  # or another thread drew them
            _, again = self._evaluate(t, lambda _, view: view.detach().clone())
            if not all(torch.allclose(again[key], value, 0, 0, equal_nan=True) for key, value in written.items()):
                problem = "draws random numbers, which its adjoint cannot draw again. Pass them in as actions."
        if problem:
            raise ValueError(f"Stage {self._stage.name} {problem}")
        self._notes.origin = watch.of(written)
        return read, written

    def _check_repeats(self, t: int, watch: Origins | None, read: _Fields, written: _Fields) -> None:
        self._notes.read.update(read)
        self._notes.written.update(written)
        first, arrays = self._notes.origin, self._workspace.arrays
        kept = [key for key in written if ".".join(key) not in self._rewritten and written[key].is_cpu]
        if (watch and first and first.contradicts(watch.of(written))) or not all(
            repeats(written[key], self._view(arrays, *key, t)) for key in kept
        ):
            raise RuntimeError(
                f"Stage {self._stage.name} uses a Python value or an outside tensor that changed after the forward "
                "pass, so its gradient would be of another run. Make it a parameter, or call backward() first."
            )

    def _random_state(self) -> Tensor:
        like = self._workspace.actions
        on_gpu = [torch.cuda.get_rng_state(like.device)] if like.is_cuda else []
        return torch.cat([torch.get_rng_state(), *on_gpu])

    def _constants(self, t: int) -> dict[str, object]:
        workspace = self._workspace
        time = (workspace.clock * workspace.program.substeps + t) * workspace.dt
        clock = workspace.clock + t // workspace.program.substeps
        named = dict(workspace.program.options + self._sweep.integers + self._sweep.constants)
        if "substep" not in workspace.program.parameters:  # a name that simulators may have for their own
            named.setdefault("substep", t % workspace.program.substeps)
        return {**named, "dt": workspace.dt, "time": time, "clock": clock}

    def _in_precision(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._workspace.actions.dtype) if tensor.is_floating_point() else tensor

    def _slot(self, frame: str, name: str) -> Slot:
        slot = locate(self._workspace.arrays, frame, name)
        if slot is None:
            raise ValueError(f"Stage {self._stage.name} {missing_field(list(self._workspace.arrays), frame, name)}")
        return slot

    def _view(self, arrays: Mapping[Slot, Tensor], frame: str, name: str, t: int) -> Tensor:
        slot = self._slot(frame, name)
        return self._workspace.frame_of(arrays[slot], slot, frame, t)

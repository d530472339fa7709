"""One call of a kernel, which runs it or its generated adjoint on the tensors' own memory."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from difflab.compiler.analysis.linear_forms import Interval
from difflab.compiler.autodiff.reverse import MOST_TERMS_IN_FLOAT32
from difflab.compiler.backend import Schedule
from difflab.compiler.frontend import internals
from difflab.compiler.ir.nodes import integer_range
from difflab.compiler.tasks import address, word
from difflab.program.recent import Recent
from difflab.runtime.devices import backend_of
from difflab.runtime.kernels.aliases import Alias, ArrayType, any_overlap, find_aliases
from difflab.runtime.kernels.kernel_tracing import TracedKernel
from difflab.runtime.kernels.plan import Plan, Variant
from difflab.runtime.kernels.schedules import GRADIENT, MARKS, TANGENT

_LARGEST_INSPECTED = 64  # elements of an integer array, whose range the prover then knows
_PLAIN = Variant()


class Launch:
    """It holds no copies."""

    __slots__ = "arguments", "dispatcher", "may_overlap", "plan", "words"

    def __init__(
        self, dispatcher: "Dispatcher", plan: Plan, arguments: Sequence[Any], words: list[int], may_overlap: bool
    ) -> None:
        self.dispatcher, self.plan, self.arguments, self.words = dispatcher, plan, arguments, words
        self.may_overlap = may_overlap  # two of its arrays, written or not

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: self.arguments[place] for name, place in self.dispatcher.array_places.items()}

    @property
    def random_key(self) -> int:
        """0 until it is drawn."""
        return self.words[self.dispatcher.key_column]

    @random_key.setter
    def random_key(self, key: int) -> None:
        self.words[self.dispatcher.key_column] = key

    def draw_random_key(self) -> None:
        """From torch's generator, if the kernel needs one and has none."""
        if self.plan.traced.draws_random_numbers and not self.random_key:
            self.random_key = int(torch.randint(2**62, (), device="cpu"))

    def run(self, marks: Mapping[str, Tensor] | None = None) -> None:
        """`marks` get a 1 where their arrays are assigned."""
        self.draw_random_key()
        if not marks:
            run_schedule(self.plan.schedule(_PLAIN), self.words)
            return
        self._run_beside(MARKS, marks, self.may_overlap)

    def run_tangent(self, tangents: Mapping[str, Tensor]) -> None:
        """After `run`, with any replayed arrays as they were before it. `tangents` are by the names of their arrays."""
        self._run_beside(TANGENT, tangents, may_overlap=True)

    def _run_beside(self, prefix: str, further: Mapping[str, Tensor], may_overlap: bool) -> None:
        types = {prefix + name: self.plan.types[name] for name in further}
        addresses = {prefix + name: address(tensor) for name, tensor in further.items()}
        dtypes = tuple((name, type.dtype) for name, type in types.items())
        aliases = find_aliases(types, addresses, types) if may_overlap else ()
        variant = Variant(False, dtypes, aliases, is_tangent=prefix == TANGENT)
        run_schedule(self.plan.schedule(variant), [*self.words, *addresses.values()])

    def run_adjoint(self, gradients: Mapping[str, Tensor]) -> None:
        """Carry `gradients`, which are by the names of their arrays and do not overlap, back through this launch."""
        variant = Variant(True, tuple([(GRADIENT + name, tensor.dtype) for name, tensor in gradients.items()]))
        run_schedule(self.plan.schedule(variant), [*self.words, *map(address, gradients.values())])

    def run_adjoint_with_tangents(
        self, tangents: Mapping[str, Tensor], gradients: Mapping[str, Tensor], gradient_tangents: Mapping[str, Tensor]
    ) -> None:
        """As `run_adjoint`, with the tangents of the arrays that it reads, and of all the gradients."""
        groups = {TANGENT: tangents, GRADIENT: gradients, TANGENT + GRADIENT: gradient_tangents}
        further = {prefix + name: tensor for prefix, group in groups.items() for name, tensor in group.items()}
        variant = Variant(True, tuple((name, tensor.dtype) for name, tensor in further.items()), is_tangent=True)
        run_schedule(self.plan.schedule(variant), [*self.words, *map(address, further.values())])


def gradient_type(dtype: torch.dtype, terms: float) -> torch.dtype:
    """In which to sum so many terms in each entry."""
    return torch.float64 if terms > MOST_TERMS_IN_FLOAT32 else dtype


def run_schedule(schedule: Schedule, words: Sequence[int]) -> None:
    stop = schedule.run(words, 0, 1)
    if stop is not None:
        raise stop.fault() or AssertionError("Each of a kernel's tasks has faults.")


class Dispatcher:
    """Finds the words and the plan of each launch of a trace on tensors of certain shapes."""

    def __init__(
        self, traced: TracedKernel, arguments: Sequence[Any], check_order: bool, plans: Recent[Hashable, Plan]
    ) -> None:
        """`arguments` are those of any one launch."""
        self.traced, self._check_order, self._plans = traced, check_order, plans
        parameters, writes = traced.parameters, traced.code.footprint.writes
        self.array_places = {own.name: place for place, own in enumerate(parameters) if own.kind == "array"}
        tensors = {name: arguments[place] for name, place in self.array_places.items()}
        self._backend = backend_of(next(iter(tensors.values())).device)
        self._types = {name: ArrayType(tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
        self._sizes = [type.nbytes for type in self._types.values()]
        self._inspected = [
            name
            for name, tensor in tensors.items()
            if not tensor.is_floating_point() and 0 < tensor.numel() <= _LARGEST_INSPECTED and name not in writes
        ]
        self._numbers = [  # each one's place, and an integer's range
            (place, integer_range(internals.scalar_type(own.annotation, "")) if own.kind == "int" else None)
            for place, own in enumerate(parameters)
            if own.kind in ("int", "float")
        ]
        self.key_column = len(self._numbers)
        self._integer_columns = {
            parameters[place].name: column for column, (place, limits) in enumerate(self._numbers) if limits
        }
        periods = {name: shift.period for name, shift in traced.shifts.items()}
        self._periods = [  # of the integers that tell plans apart. 0 if each value does.
            (column, periods.get(name, 0)) for name, column in self._integer_columns.items() if periods.get(name) != 1
        ]

    def bind(self, arguments: Sequence[Any], plan: Plan | None = None) -> Launch:
        """Given the `plan` of an earlier launch with equal arguments, it takes that."""
        words = []
        for place, limits in self._numbers:
            value = arguments[place]
            if limits is None:
                words.append(word(float(value)))
            elif limits[0] <= value <= limits[1]:
                words.append(int(value))
            else:
                owner = f"'{self.traced.parameters[place].name}' of kernel {self.traced.name}"
                raise ValueError(f"{owner} is {value:,}, which its type cannot hold. Use ti.i64.")
        addresses = [address(arguments[place]) for place in self.array_places.values()]
        may_overlap = any_overlap(addresses, self._sizes)
        words.append(0)
        words += addresses
        if plan is None:
            is_only_plan = not (may_overlap or self._periods or self._inspected)
            plan = (is_only_plan and self._plans.get(self)) or self._find_plan(arguments, words, may_overlap)
        return Launch(self, plan, arguments, words, may_overlap)

    def _find_plan(self, arguments: Sequence[Any], words: Sequence[int], may_overlap: bool) -> Plan:
        aliases: tuple[Alias, ...] = ()
        if may_overlap:
            addresses = dict(zip(self._types, words[self.key_column + 1 :], strict=True))
            aliases = find_aliases(self._types, addresses, self.traced.code.footprint.writes)
        if aliases:  # a shift may move two of them apart
            telling = [words[column] for column in self._integer_columns.values()]
        else:
            telling = [words[column] % period if period else words[column] for column, period in self._periods]
        contents = self._contents(arguments, aliases) if self._inspected else {}
        key = (self, aliases, *telling, *contents.items()) if aliases or telling or contents else self
        plan = self._plans.get(key)
        if plan is None:
            integers = {name: words[column] for name, column in self._integer_columns.items()}
            plan = Plan(self.traced, self._types, integers, contents, aliases, self._check_order, self._backend)
            self._plans.put(key, plan)
        return plan

    def _contents(self, arguments: Sequence[Any], aliases: Sequence[Alias]) -> dict[str, Interval]:
        """The range of each small integer array that the launch leaves as it is."""
        found: dict[str, Interval] = {}
        for name in self._inspected:
            if not any(alias.name == name for alias in aliases):
                values = arguments[self.array_places[name]].flatten().tolist()
                found[name] = min(values), max(values)
        return found

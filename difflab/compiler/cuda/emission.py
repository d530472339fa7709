"""Prints finished IR as a CUDA function, which all the threads of a row call."""

import contextlib
import zlib
from collections.abc import Iterator, Sequence

from difflab.compiler.analysis.values import escaping_values, is_smooth
from difflab.compiler.cuda import spelling
from difflab.compiler.cuda.grouping import Writes, with_writes_grouped
from difflab.compiler.cuda.placement import Nest, Placement
from difflab.compiler.ir.nodes import (
    ACCESSES,
    ATOMICS,
    Block,
    Branch,
    Fault,
    Loop,
    Value,
    is_float,
    values_of,
    written_memories,
)

NAME = "FUNCTION"  # stands for its name
STACK_IS_FULL = 2**16 - 1  # a code. The launch is void, and may be repeated with larger stacks.

_MOST_SUMS = 64  # that a thread keeps in registers
_MOST_TERMS = 4  # in one atomic operation


def template_key(template: str) -> int:
    """Stands for a `print`'s template in the log."""
    return zlib.crc32(template.encode()) + 1


class Emitter:
    def __init__(self, code: Block, placed: Placement, has_lanes: bool, faults: Sequence[Fault]) -> None:
        """If it `has_lanes`, each thread of a warp has an environment of its own."""
        self._code, self._placed, self._has_lanes, self._may_fuse = code, placed, has_lanes, is_smooth(code)
        self._fault_codes = {fault: number for number, fault in enumerate(faults, 1)}
        self.numbers = {value.detail: value.type for value in values_of(code, "argument")}
        self.memories = {access.detail.array.memory: access.detail.array for access in values_of(code, *ACCESSES)}
        self.stacks = sorted({push.detail.stack for push in values_of(code, "push")})
        self._inputs = {name: f"in{number}" for number, name in enumerate([*self.numbers, *self.memories])}
        self._escaping = dict.fromkeys(value for value, _ in escaping_values(code) if not self._is_literal(value))
        self._nests = {nest.outermost: nest for nest in placed.nests}
        self._nest: Nest | None = None  # which is being written
        self._sums = self._sums_in_registers(placed.nests[0]) if placed.nests and not placed.has_barriers else {}
        self._changed_atomically = {atomic.detail.array.memory for atomic in values_of(code, *ATOMICS)}
        self._names: dict[Value, str] = {}
        self._lines: list[str] = []
        self._indent = ""

    def text(self) -> str:
        """The body is a function of its own, so that it may return early, and its memories are known to be apart."""
        sums = {name: write.type for name, write in self._sums.values()}
        parameters = [f"{type} {self._inputs[name]}" for name, type in self.numbers.items()]
        pointer = "*" if self._placed.has_barriers else "* __restrict__"  # which would let a load pass a barrier
        parameters += [f"{array.type}{pointer} {self._inputs[name]}" for name, array in self.memories.items()]
        parameters += [f"Sum<{type}>& {name}" for name, type in sums.items()]
        with self._scope(f"INLINE int {NAME}_body({', '.join(['Run* run', 'bool never', *parameters])})"):
            self._body()
        with self._scope(f"TASK int {NAME}(Run* run, const i64* arguments)"):
            for name, type in sums.items():
                self._line(f"Sum<{type}> {name} = {{}};")
            self._line(f"const int fault = {NAME}_body({', '.join(['run', *self._arguments(), *sums])});")
            self._line("wait_for_lanes();")
            for name in sums:
                self._line(f"add_by_block({name});")
            self._line("return fault;")
        return "\n".join(self._lines)

    def _arguments(self) -> Iterator[str]:
        yield "arguments[-1] < 0"  # the task's number
        for place, type in enumerate(self.numbers.values()):
            yield f"({type})bits_as<f64>(arguments[{place}])" if is_float(type) else f"({type})arguments[{place}]"
        for place, array in enumerate(self.memories.values(), len(self.numbers)):
            yield f"global<{array.type}>(arguments[{place}]){' + threadIdx.x % WARP' * array.is_wide}"

    def _body(self) -> None:
        lanes = " / WARP" * self._has_lanes
        self._line(f"const u32 worker = thread_in_row(){lanes}, workers = threads_in_row(){lanes};")
        if not self._nests:
            self._line("if (worker != 0) return 0;")
        self._feign_writes()
        self._line("int fault = 0;")
        for place, stack in enumerate(self.stacks):
            self._line(f"Stack stack{stack}(run, {place});")
        for value in self._escaping:
            self._line(f"{value.type} {self._name(value)} = 0;")
        self._block(self._code)
        self._line("return fault;")

    def _feign_writes(self) -> None:
        """NVRTC reads what a function never writes through a cache that misses the writes of the kernel's others."""
        written = written_memories(self._code)
        with self._scope("if (never)"):
            for name in (name for name in self.memories if name not in written):
                self._line(f"*{self._inputs[name]} = 0;")

    def _sums_in_registers(self, nest: Nest) -> dict[object, tuple[str, Value]]:
        """Atomic sums of floats whose place no loop changes: a name, and one of the writes."""
        found: dict[object, tuple[str, Value]] = {}
        for write in values_of(self._code, "accumulate"):
            array, is_fixed = write.detail.array, write.args[0].block is self._code
            is_shared = array.memory in nest.atomic and is_float(write.type) and not array.is_wide
            if is_shared and is_fixed and write.block.loop is not None and len(found) < _MOST_SUMS:
                found.setdefault(_place_of(write), (f"sum{len(found)}", write))
        return found

    # Control flow

    def _block(self, block: Block) -> None:
        for node in with_writes_grouped(block.nodes):
            if isinstance(node, dict):
                self._writes(node)
            elif isinstance(node, Branch):
                self._branch(node)
            elif not isinstance(node, Loop):
                self._statement(node)
            elif node in self._nests:
                self._divided_nest(self._nests[node])
            else:
                self._loop(node)

    def _branch(self, branch: Branch) -> None:
        with self._scope(f"if ({self._name(branch.condition)})"):
            self._block(branch.yes)
        if branch.no.nodes:
            with self._scope("else"):
                self._block(branch.no)

    def _divided_nest(self, nest: Nest) -> None:
        """Neighbouring threads take neighbouring iterations of the innermost loop."""
        for name, write in self._sums.values():
            self._line(f"{name}.place = &{self._element(write)};")
        extents = [f"extent_{self._name(loop.counter)}" for loop in nest.loops]
        for extent, loop in zip(extents, nest.loops, strict=True):
            start, stop = self._name(loop.start), self._name(loop.stop)
            self._line(f"const u32 {extent} = {stop} > {start} ? (u32){stop} - (u32){start} : 0;")
        total = " * ".join(f"(u64){extent}" for extent in extents)
        with self._elements(total):
            for level, loop in reversed(list(enumerate(nest.loops))):
                number = f"take_digit(rest, {extents[level]})" if level else "rest"
                self._line(f"const i32 {self._name(loop.counter)} = (u32){self._name(loop.start)} + (u32)({number});")
            self._nest = nest
            self._loop(nest.outermost)
            self._nest = None
        if self._placed.has_barriers:
            self._line("barrier(run);")

    @contextlib.contextmanager
    def _elements(self, total: str) -> Iterator[None]:
        """Those of this thread, each as `rest`."""
        run = self._placed.run
        with self._scope(f"for (u64 element = worker; element * {run} < {total}; element += workers)"):
            if run == 1:
                self._line("u64 rest = element;")
                yield
                return
            self._line("#pragma unroll")
            with self._scope(f"for (int entry = 0; entry < {run}; ++entry)"):
                self._line(f"const u64 rest = element * {run} + entry;")
                yield

    def _loop(self, loop: Loop) -> None:
        if self._nest is not None and loop in self._nest.loops:
            self._block(loop.body)
            return
        counter, start, stop = map(self._name, (loop.counter, loop.start, loop.stop))
        for carried in loop.carried:
            self._assign(carried.current, self._name(carried.initial), is_constant=False)
        going = "" if loop.condition is None else f" && {self._name(loop.condition)}"
        ends_at_fault = bool(going and values_of(loop.body, "fault"))  # its condition may never turn false after one
        going += " && !fault" * ends_at_fault
        # Between barriers all threads must take it alike, also those that had a fault of their own before.
        sets_fault_aside = ends_at_fault and self._placed.has_barriers and self._nest is None
        if sets_fault_aside:
            self._line(f"const int fault_before_{counter} = fault;")
            self._line("fault = 0;")
        if loop.is_reversed:
            header = f"for (i32 after_{counter} = {stop}; after_{counter} > {start}{going}; --after_{counter})"
        else:
            header = f"for (i32 {counter} = {start}; {counter} < {stop}{going}; ++{counter})"
        with self._scope(header):
            if loop.is_reversed:
                self._line(f"const i32 {counter} = after_{counter} - 1;")
            self._block(loop.body)
            for carried in loop.carried:
                current = carried.current
                self._line(f"const {current.type} next_{self._name(current)} = {self._name(carried.updated)};")
            for carried in loop.carried:
                self._line(f"{self._name(carried.current)} = next_{self._name(carried.current)};")
        if sets_fault_aside:
            self._line(f"if (fault_before_{counter}) fault = fault_before_{counter};")

    # Statements

    def _statement(self, value: Value) -> None:
        if self._is_literal(value):
            return
        operands = [self._name(arg) for arg in value.args]
        match value.op:
            case "load":
                element, is_changing = self._element(value), value.detail.array.memory in self._changed_atomically
                self._assign(value, f"load_relaxed(&{element})" if is_changing else element)
            case op if op in ATOMICS:
                self._assign(value, f"{op}(&{self._element(value)}, {operands[-1]})")
            case "checked_add" if self._is_shared(value):
                self._assign(value, f"atomic_add(&{self._element(value)}, {operands[-1]})")
            case "checked_add":
                self._assign(value, self._element(value))
                self._line(f"{self._element(value)} += {operands[-1]};")
            case "fault":
                self._line(f"if ({operands[0]} && !fault) fault = {self._fault_codes[value.detail]};")
            case "print":
                self._print(value, operands)
            case "push":
                self._line(f"if (!stack{value.detail.stack}.push({operands[0]})) return {STACK_IS_FULL};")
            case "pop":
                self._assign(value, f"stack{value.detail.stack}.pop<{value.type}>()")
            case "sum":
                self._assign(value, "0", is_constant=False)
            case "add_to_sum":
                self._line(f"{operands[0]} += {operands[1]};")
            case "total":
                self._assign(value, operands[0])
            case _:
                self._assign(value, spelling.expression(value, operands, self._may_fuse))

    def _writes(self, writes: Writes) -> None:
        first = next(iter(writes.values()))
        if first.op == "store":
            is_flag = self._nest is not None and not first.args[0].block.is_within(self._nest.outermost.body)
            for write in writes.values():
                element, value = self._element(write), self._name(write.args[-1])
                self._line(f"store_relaxed(&{element}, {value});" if is_flag else f"{element} = {value};")
        elif self._is_shared(first):
            self._shared_sums(writes)
        else:
            for write in writes.values():
                self._line(f"const {write.type} {self._name(write)} = {self._element(write)};")
            for write in writes.values():
                self._line(f"{self._element(write)} = {self._name(write)} + {self._name(write.args[-1])};")

    def _shared_sums(self, writes: Writes) -> None:
        terms: dict[int, str] = {}
        for offset, write in writes.items():
            term = self._name(write.args[-1])
            if _place_of(write) in self._sums:
                self._line(f"{self._sums[_place_of(write)][0]}.total += {term};")
            elif write.detail.array.is_wide or not is_float(write.type):
                self._line(f"atomic_add(&{self._element(write)}, {term});")
            else:
                terms[offset] = term
        while terms:
            start = min(terms)
            end = 1 + max(offset for offset in terms if offset < start + _MOST_TERMS)
            listed = ", ".join(terms.pop(offset, "0") for offset in range(start, end))
            first = writes[start]
            self._line(f"add_shared(&{self._element(first)}, Terms<{first.type}, {end - start}>{{{listed}}});")

    def _is_shared(self, write: Value) -> bool:
        return self._nest is not None and write.detail.array.memory in self._nest.atomic

    def _print(self, statement: Value, operands: Sequence[str]) -> None:
        words = [f"{template_key(statement.detail)}ll"]
        for value, operand in zip(statement.args, operands, strict=True):
            words.append(f"bits_as<i64>((f64){operand})" if is_float(value.type) else f"(i64){operand}")
        self._line(f"{{ const i64 words[] = {{{', '.join(words)}}}; print_words(run, words, {len(words)}); }}")

    def _element(self, access: Value) -> str:
        array, width = access.detail.array, " * WARP" * access.detail.array.is_wide
        return (
            f"({self._inputs[array.memory]} + (i64){self._name(access.args[0])}{width})[{access.detail.offset}{width}]"
        )

    def _assign(self, value: Value, expression: str, is_constant: bool = True) -> None:
        declaration = "" if value in self._escaping else f"{'const ' * is_constant}{value.type} "
        self._line(f"{declaration}{self._name(value)} = {expression};")

    # Text

    @staticmethod
    def _is_literal(value: Value) -> bool:
        return value.op in ("constant", "argument")

    def _name(self, value: Value) -> str:
        if value.op == "constant":
            return spelling.constant(value.detail, value.type)
        if value.op == "argument":
            return self._inputs[value.detail]
        return self._names.setdefault(value, f"v{len(self._names)}")

    def _line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    @contextlib.contextmanager
    def _scope(self, header: str) -> Iterator[None]:
        self._line(f"{header} {{")
        self._indent += "  "
        yield
        self._indent = self._indent[:-2]
        self._line("}")


def _place_of(write: Value) -> object:
    return write.detail.array.memory, write.args[0], write.detail.offset

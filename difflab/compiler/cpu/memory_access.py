"""Loads and stores for several lanes at once.

Accesses whose flat indices differ by small constants, such as the components of a vector, make one run. A run is moved
as a whole and then transposed in registers, which is several times faster than moving its numbers one by one.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

from difflab.compiler.cpu import machine
from difflab.compiler.cpu.assembly import Assembly, Operand, constant, integers
from difflab.compiler.ir.nodes import ACCESSES, BOOL, Block, Value, blocks_of, values_of

_LONGEST_PIECE, _LONGEST_STRIDE = 4, 9


@dataclasses.dataclass(eq=False)
class Run:
    """Loads, which are all made at the first, or writes of one kind, which are all made at the last."""

    members: list[Value]
    offsets: set[int] = dataclasses.field(default_factory=set)  # that it writes, or that are written after its loads


def runs_of(block: Block) -> dict[Value, Run]:
    """For each access that stands in the block itself."""
    found: dict[Value, Run] = {}
    growing: dict[str, dict[tuple[str, Value], Run]] = {}  # by memory
    for node in block.nodes:
        for inner in (access for nested in blocks_of(node) for access in values_of(nested, *ACCESSES)):
            others = growing.get(inner.detail.array.memory, {})
            for key in [key for key in others if not key[0] == inner.op != "store"]:
                del others[key]
        if not isinstance(node, Value) or node.op not in ACCESSES:
            continue
        others, offset = growing.setdefault(node.detail.array.memory, {}), node.detail.offset
        for (op, base), run in list(others.items()):
            is_beside = base is node.args[0]
            if op == node.op != "store":
                is_ended = op == "load" and is_beside and offset in run.offsets
            else:
                is_ended = not is_beside or (op not in ("load", node.op) and offset in run.offsets)
            if is_ended:
                del others[op, base]
        run = found[node] = others.setdefault((node.op, node.args[0]), Run([]))
        run.members.append(node)
        if node.op != "load":
            run.offsets.add(offset)
            if loads := others.get(("load", node.args[0])):  # the run's earlier writes now come after those too
                loads.offsets |= run.offsets
    return found


@dataclasses.dataclass(frozen=True)
class Lanes:
    """Where each lane finds its numbers: at `memory[index + offset]`, for several offsets."""

    code: Assembly
    width: int
    memory: Operand
    type: str
    index: Operand  # a vector, or lane 0's if there is a stride
    stride: int | None
    mask: Operand | None  # at least one of its lanes is on

    def load(self, offsets: Sequence[int]) -> dict[int, Operand]:
        code, found = self.code, dict[int, Operand]()
        for piece in self._pieces(offsets):
            first, span = piece[0], piece[-1] - piece[0] + 1
            if self._is_dense:
                step, whole = self.stride or 1, self._load_dense(piece)
            elif span == 1 and machine.has_avx512():
                pointers = code.pointer(self.memory, self.type, self._safe_indices(first))
                step, whole = 1, self._masked("gather", pointers, constant(1, BOOL, self.width))
            else:
                step = span if span < 3 else _LONGEST_PIECE
                rows = (code.load(pointer, self.type, span) for pointer in self._pointers(self._safe_indices(first)))
                whole = code.joined([code.shuffle(row, None, range(step)) for row in rows])
            for offset in piece:
                found[offset] = code.shuffle(whole, None, range(offset - first, self.width * step, step))
        return found

    def write(self, op: str, values: Mapping[int, Operand]) -> None:
        for piece in self._pieces(list(values)):
            if self._is_dense:
                self._write_dense(op, piece, values)
            elif op == "accumulate":
                for _, run in itertools.groupby(enumerate(piece), lambda entry: entry[1] - entry[0]):
                    self._add_by_lane([offset for _, offset in run], values)
            else:
                for offset in piece:
                    pointers = self.code.pointer(self.memory, self.type, self._indices(offset))
                    self._masked("scatter", pointers, self.mask or constant(1, BOOL, self.width), values[offset])

    def add_in_turn(self, offset: int, terms: Operand) -> Operand:
        """Returns what each lane found there, after the lanes before it had added theirs."""
        code, (indices, (terms,)) = self.code, self._without_idle_lanes(offset, [terms])
        found = constant(0, self.type, self.width)
        for lane, pointer in enumerate(self._pointers(indices)):
            held = code.load(pointer, self.type)
            code.store(code.op("add", held, code.lane(terms, lane)), pointer)
            found = code.value(self.type, self.width, f"insertelement {found}, {held}, i32 {lane}")
        return found

    @property
    def _is_dense(self) -> bool:
        return self.stride is not None and 0 < self.stride <= _LONGEST_STRIDE

    def _pieces(self, offsets: Sequence[int]) -> list[list[int]]:
        longest, pieces = self.stride or 1 if self._is_dense else _LONGEST_PIECE, list[list[int]]()
        for offset in sorted(set(offsets)):
            if pieces and offset - pieces[-1][0] < longest:
                pieces[-1].append(offset)
            else:
                pieces.append([offset])
        return pieces

    def _indices(self, offset: int) -> Operand:
        if self.index.width:
            return self.code.op("add", self.index, offset)
        steps = integers(offset + lane * (self.stride or 0) for lane in range(self.width))
        return self.code.op("add", self.code.splat(self.code.cast(self.index, "i32"), self.width), steps)

    def _safe_indices(self, offset: int) -> Operand:
        """Idle lanes read from the array's start."""
        return self.code.select(self.mask, self._indices(offset), 0) if self.mask else self._indices(offset)

    def _pointers(self, indices: Operand) -> list[Operand]:
        """Through memory, which is quicker than taking the lanes from a register."""
        code, stored = self.code, self.code.variable(indices, is_volatile=True)
        places = (code.pointer(stored, "i32", constant(lane, "i32")) for lane in range(self.width))
        singles = (code.cast(code.value("u32", 0, f"load volatile i32, {place}"), "i64") for place in places)
        return [code.pointer(self.memory, self.type, index) for index in singles]

    def _masked(self, name: str, pointer: Operand, mask: Operand, value: Operand | None = None) -> Operand:
        alignment, name = constant(1, "i32"), f"masked.{name}"
        if value is not None:
            return self.code.intrinsic(name, None, 0, value, pointer, alignment, mask)
        return self.code.intrinsic(
            name, self.type, mask.width, pointer, alignment, mask, constant(0, self.type, mask.width)
        )

    def _dense(self, piece: Sequence[int]) -> tuple[Operand, list[tuple[int, int]]]:
        """Where the lanes' numbers start, and the lane and the offset of each one up to their end."""
        stride, start = self.stride or 1, self.code.pointer(self.memory, self.type, self.index)
        count = (self.width - 1) * stride + piece[-1] - piece[0] + 1
        places = [(k // stride, piece[0] + k % stride) for k in range(count)]
        return self.code.pointer(start, self.type, constant(piece[0], "i32")), places

    def _dense_mask(self, piece: Sequence[int], places: Sequence[tuple[int, int]]) -> Operand:
        """Gaps are off: one may be another thread's, or lie past the array's end."""
        order = [lane if offset in piece else self.width for lane, offset in places]
        return self.code.shuffle(self.mask or constant(1, BOOL, self.width), constant(0, BOOL, self.width), order)

    def _load_dense(self, piece: Sequence[int]) -> Operand:
        pointer, places = self._dense(piece)
        if self.mask is None:
            return self.code.load(pointer, self.type, len(places))
        return self._masked("load", pointer, self._dense_mask(piece, places))

    def _write_dense(self, op: str, piece: Sequence[int], values: Mapping[int, Operand]) -> None:
        code, (pointer, places) = self.code, self._dense(piece)
        order = [piece.index(offset) * self.width + lane if offset in piece else 0 for lane, offset in places]
        new = code.shuffle(code.joined([values[offset] for offset in piece]), None, order)
        new = code.op("add", self._load_dense(piece), new) if op == "accumulate" else new
        if self.mask is None and all(offset in piece for _, offset in places):
            return code.store(new, pointer)
        self._masked("store", pointer, self._dense_mask(piece, places), new)

    def _without_idle_lanes(self, offset: int, terms: list[Operand]) -> tuple[Operand, list[Operand]]:
        """The indices and terms of a sum, in which idle lanes add zero to a busy one's place."""
        code, indices = self.code, self._indices(offset)
        if self.mask is None:
            return indices, terms
        on = code.as_bits(self.mask)
        busy = code.lane(indices, code.intrinsic("cttz", on.type, 0, on, constant(1, BOOL)))
        indices = code.select(self.mask, indices, code.splat(busy, self.width))
        return indices, [code.select(self.mask, term, 0) for term in terms]

    def _add_by_lane(self, piece: Sequence[int], values: Mapping[int, Operand]) -> None:
        """One lane after another, since several may add to one place."""
        code = self.code
        indices, columns = self._without_idle_lanes(piece[0], [values[offset] for offset in piece])
        count = len(piece) if len(piece) != 3 else 4
        order = [min(k, len(piece) - 1) * self.width + lane for lane in range(self.width) for k in range(count)]
        rows = code.shuffle(code.joined(columns), None, order)
        for lane, pointer in enumerate(self._pointers(indices)):
            row = code.shuffle(rows, None, range(lane * count, lane * count + len(piece)))
            code.store(code.op("add", code.load(pointer, self.type, len(piece)), row), pointer)

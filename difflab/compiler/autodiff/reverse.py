"""Reverse-mode differentiation: from a kernel to its adjoint.

The adjoint of a block is a forward sweep, which computes its values again from memory, and then a backward sweep. There
a store hands over its element's gradient and zeroes it, an accumulate reads the gradient, and a load adds to it.

A loop's forward sweep pushes its carried values at each iteration. Its backward sweep runs in reverse, pops them, and
is the adjoint of the body. Dead code is removed afterwards, so a loop that only sums pushes nothing, and does not run.

A forward sweep writes nothing, except to memories that are *replayed*: those where the kernel overwrites what it has
read. The caller gives a copy of each as it was before the launch. Loops push what they load from those, too.
"""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence

from difflab.compiler.analysis.dependence import Prover, by_memory
from difflab.compiler.analysis.footprint import Footprint
from difflab.compiler.analysis.sums import is_only_summed
from difflab.compiler.autodiff import factors
from difflab.compiler.autodiff.activity import active_values
from difflab.compiler.autodiff.rules import RULES, differentiable_operands
from difflab.compiler.ir.builder import Builder
from difflab.compiler.ir.copying import Copier
from difflab.compiler.ir.nodes import (
    ACCESSES,
    EFFECTS,
    INDEX,
    WRITES,
    Array,
    Block,
    Branch,
    Carried,
    Loop,
    Node,
    StackEntry,
    Value,
    loops_of,
    values_of,
    written_memories,
)
from difflab.compiler.passes.dead_code import remove_dead_code

MOST_TERMS_IN_FLOAT32 = 2**13  # of one sum in a gradient, whose relative error can reach their number times 2^-26
_MOST_FLUSHED = 32  # values of an outer loop, whose adjoints an inner one may repeat in each iteration


def adjoint_of(code: Block, gradients: Mapping[Array, Array], replayed: Collection[str] = ()) -> Block:
    """`gradients` has one for each array that is to pass any on."""
    builder = Builder({*replayed, *(gradient.memory for gradient in gradients.values())})
    primal = _ForwardSweep(builder, code, replayed)
    primal.block(code)
    _BackwardSweep(primal, code, gradients).block(code.nodes)
    return remove_dead_code(builder.root)


class _ForwardSweep(Copier):
    def __init__(self, builder: Builder, code: Block, replayed: Collection[str]) -> None:
        super().__init__(builder)
        self._replayed = replayed
        self.deferred = _independent_nest(code, replayed)  # they are swept one iteration at a time, on the way back
        self.replaying = {loop for loop in loops_of(code) if self._accesses_replayed(loop.body)} - self.deferred
        self.stops: dict[Loop, Value] = {}  # the counter after each loop's last iteration
        self.pushes: dict[Loop, list[tuple[Value | Loop, Value]]] = {}  # what each is of. A loop stands for its stop.
        self._numbers = itertools.count()
        self._is_recomputing = False  # what was replayed is known already
        self._will_reverse = True  # the loops being swept are those that the next backward sweep meets

    def recompute(self, body: Block, is_replayed: bool) -> None:
        """Sweep one iteration again. If it `is_replayed`, it has run before, and what it pushed has been popped."""
        self._is_recomputing = is_replayed
        self.block(body)
        self._is_recomputing = False

    def value(self, old: Value) -> Value | None:
        is_replayed = old.op in ACCESSES and old.detail.array.memory in self._replayed
        if old.op == "checked_add" and (self._is_recomputing or not is_replayed):
            return self.builder.constant(0, old.type)  # for its check, which is dropped
        if is_replayed:
            return None if self._is_recomputing else super().value(old)
        if old.op == "adjoint_only":
            return self.new[old.args[0]]
        if old.op == "final" and self._is_recomputing and any(old.args[0].block is n.body for n in self.replaying):
            return None
        return None if old.op in EFFECTS else super().value(old)

    def loop(self, old: Loop) -> None:
        if old in self.deferred or (old in self.replaying and self._is_recomputing):
            return
        b, will_reverse = self.builder, self._will_reverse
        must_push = will_reverse or old in self.replaying
        start, stop = self.new[old.start], self.new[old.stop]
        self._will_reverse = False
        with b.loop(start, stop) as loop:
            self.loop_body(old, loop)
            reached = Carried(b.create("carried", INDEX), start, b.op("add", loop.counter, 1))
            loop.carried.append(reached)
            if must_push:
                self.pushes[old] = [(source, self._push(source, old)) for source in self._sources_to_push(old)]
        self._will_reverse = will_reverse
        self.stops[old] = stop if old.condition is None else b.final(reached.current)

    def _sources_to_push(self, loop: Loop) -> list[Value | Loop]:
        """What an iteration cannot compute again."""
        carried = [entry.current for entry in loop.carried]
        return [*carried, *(self._replayed_results(loop.body) if loop in self.replaying else ())]

    def _replayed_results(self, block: Block) -> Iterator[Value | Loop]:
        finished: set[Block] = set()  # the bodies of the block's loops that replay
        for node in block.nodes:
            if isinstance(node, Branch):
                for side in (node.yes, node.no):
                    if self.is_swept(node, side):
                        yield from self._replayed_results(side)
            elif isinstance(node, Loop):
                if node in self.replaying:
                    finished.add(node.body)
                    yield node
            else:
                is_replayed_load = node.op == "load" and node.detail.array.memory in self._replayed
                if is_replayed_load or (node.op == "final" and node.args[0].block in finished):
                    yield node

    def is_swept(self, branch: Branch, side: Block) -> bool:
        condition = self.new[branch.condition]
        return not condition.is_constant or bool(condition.detail) == (side is branch.yes)

    def _push(self, source: Value | Loop, loop: Loop) -> Value:
        """Loops that replay all push in the first sweep, and others just before they pop. So each kind has a stack."""
        entry = StackEntry(int(loop in self.replaying), next(self._numbers))
        value = self.stops[source] if isinstance(source, Loop) else self.new[source]
        return self.builder.append("push", value.type, (value,), entry)

    def pop(self, loop: Loop) -> None:
        for source, push in reversed(self.pushes[loop]):
            (pushed,) = push.args
            value = pushed if pushed.is_constant else self.builder.append("pop", push.type, (), push.detail)
            if isinstance(source, Loop):
                self.stops[source] = value
            else:
                self.new[source] = value

    def _accesses_replayed(self, block: Block) -> bool:
        accesses = values_of(block, *ACCESSES) if self._replayed else ()
        return any(access.detail.array.memory in self._replayed for access in accesses)


class _BackwardSweep:
    def __init__(self, primal: _ForwardSweep, code: Block, gradients: Mapping[Array, Array]) -> None:
        self._primal, self._builder, self._gradients = primal, primal.builder, gradients
        self._active = active_values(code, gradients)
        self._written = written_memories(code)
        self._stored_apart = {
            own for own in values_of(code, "factors") if factors.is_stored_apart(own, code, gradients)
        }
        self._adjoints: dict[Value, Value] = {}
        self._is_in_element = False  # within a loop that carries values, or within a branch

    def block(self, nodes: Sequence[Node]) -> None:
        for node in reversed(nodes):
            if isinstance(node, Branch):
                self._branch(node)
            elif isinstance(node, Loop):
                self._loop(node)
            else:
                self._builder.position = node.position
                self._value(node)

    def _value(self, node: Value) -> None:
        b, primal = self._builder, self._primal
        if node.op in WRITES:
            gradient = self._gradients.get(node.detail.array)
            if gradient is not None:
                self._add(node.args[-1], b.cast(b.load(gradient, primal.indices(node)), node.type))
                if node.op == "store":
                    b.write("store", gradient, primal.indices(node), b.constant(0, gradient.type))
            return
        if node in self._stored_apart:
            factors.refuse_where_values_meet(b, node, primal.new[node.args[0]], self._adjoints)
        seed = self._adjoints.pop(node, None)
        if seed is None:
            return
        if node.op == "load":
            b.write("accumulate", self._gradients[node.detail.array], primal.indices(node), seed)
        elif node.op == "final":  # which its loop takes up
            self._add(node.args[0], seed)
        else:
            shares = RULES[node.op](b, seed, primal.new[node], *(primal.new[arg] for arg in node.args))
            for operand, share in zip(node.args, shares, strict=True):
                self._add(operand, share)

    def _add(self, value: Value, share: Value | None) -> None:
        if share is not None and value in self._active and not share.equals(0):
            earlier = self._adjoints.get(value)
            self._adjoints[value] = share if earlier is None else self._builder.op("add", earlier, share)

    def _branch(self, branch: Branch) -> None:
        """What a side adds to outer adjoints counts only where it was taken. Elsewhere it may be NaN."""
        b, condition, before = self._builder, self._primal.new[branch.condition], self._adjoints
        was_in_element, self._is_in_element = self._is_in_element, True
        ends, blocks = [], []
        for side in (branch.no, branch.yes):  # in this order, as lanes run both sides, and the stack is shared
            self._adjoints = dict(before)
            with b.block() as block:
                self.block(side.nodes if self._primal.is_swept(branch, side) else ())
            blocks.append(block)
            ends.append(self._adjoints)
        b.branch(b.negation(condition), *blocks)
        self._is_in_element, (if_not, if_so) = was_in_element, ends
        self._adjoints = {}
        for value in if_so | if_not:
            if not (value.block.is_within(branch.yes) or value.block.is_within(branch.no)):
                zero = b.constant(0, value.type)
                self._adjoints[value] = b.select(condition, if_so.get(value, zero), if_not.get(value, zero))

    def _loop(self, old: Loop) -> None:
        b, primal, outside = self._builder, self._primal, self._adjoints
        was_in_element = self._is_in_element
        self._is_in_element |= bool(old.carried)
        carried = [entry for entry in old.carried if entry.current in self._active]
        seeds = [outside.pop(entry.current, b.constant(0, entry.current.type)) for entry in carried]
        sums: dict[Value, Value] = {}
        stop = primal.new[old.stop] if old in primal.deferred else primal.stops[old]
        b.position = old.counter.position
        with b.loop(primal.new[old.start], stop) as loop:
            loop.is_reversed, loop.is_parallel = True, old.is_parallel
            primal.new[old.counter] = loop.counter
            if old not in primal.deferred:
                primal.pop(old)
            primal.recompute(old.body, is_replayed=old in primal.replaying)
            self._adjoints = {}
            currents = [b.create("carried", entry.current.type) for entry in carried]
            for entry, current in zip(carried, currents, strict=True):
                self._add(entry.updated, current)
            self.block(old.body.nodes)
            for entry, current, seed in zip(carried, currents, seeds, strict=True):
                updated = self._adjoints.pop(entry.current, b.constant(0, current.type))
                # A sum's adjoint is the same in every iteration, though branches may have hidden that.
                loop.carried.append(Carried(current, seed, current if is_only_summed(entry, old) else updated))
            if not self._is_in_element:
                self._flush_invariants(old)
            for value, term in self._adjoints.items():
                # In float64, since a float32 stops counting once it is 2^24 times its terms.
                sums[value] = b.append("sum", "f64", block=loop.body.parent)
                b.append("add_to_sum", "f64", (sums[value], b.cast(term, "f64")))
        self._adjoints, self._is_in_element = outside, was_in_element
        for entry, current in zip(carried, currents, strict=True):
            self._add(entry.initial, b.final(current))
        for value, total in sums.items():
            self._add(value, b.cast(b.append("total", "f64", (total,)), value.type))

    def _flush_invariants(self, loop: Loop) -> None:
        """Take outer values' adjoints on to memory in each iteration, which leaves the iterations independent.

        That is right since an adjoint is linear, for values that come straight from memory that does not change.
        """
        reached: dict[Value, None] = {}
        pending = list(self._adjoints)
        while pending:
            value = pending.pop()
            if value not in reached:
                reached[value] = None
                pending += [arg for arg in differentiable_operands(value) if arg in self._active]

        def is_plain(value: Value) -> bool:
            if value.op == "load" and value.detail.array.memory in self._written:
                return False
            return value.op not in ("carried", "final") and loop.body.is_within(value.block)

        is_cheap = len(reached) <= _MOST_FLUSHED or all(value.block.loop is None for value in reached)
        if is_cheap and all(map(is_plain, reached)):
            self.block(sorted(reached, key=lambda value: value.number))


def _independent_nest(code: Block, replayed: Collection[str]) -> set[Loop]:
    """Outer loops of which each iteration can be replayed alone: it shares no replayed element with any other code."""
    if not replayed:
        return set()
    footprint = Footprint.of(code)
    prover = Prover(footprint.valuation({}))
    accesses = by_memory(access for access in footprint.accesses if access.memory in replayed)
    nests = [access.loops for own in accesses.values() for access in own]
    found: set[Loop] = set()
    for loop, *others in zip(*nests, strict=False):
        is_around_all = all(other is loop for other in others)
        if loop.carried or not is_around_all or not all(prover.are_independent(own, loop) for own in accesses.values()):
            break
        found.add(loop)
    return found

"""The prover, against trying every pair of iterations."""

import contextlib
import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from difflab.compiler.analysis.dependence import Prover
from difflab.compiler.analysis.footprint import Footprint
from difflab.compiler.ir.builder import Builder, Level
from difflab.compiler.ir.nodes import INDEX, Array


def terms(counters):
    """A term is a number, a counter's name, or an operator with two terms."""
    small = st.integers(-4, 6)
    return st.recursive(
        st.sampled_from(counters) | small,
        lambda inner: (
            st.tuples(st.sampled_from(["add", "sub", "mul", "min", "max"]), inner, inner)
            | st.tuples(st.just("mul"), inner, small)
            | st.tuples(st.sampled_from(["floordiv", "mod"]), inner, st.integers(1, 5))
        ),
        max_leaves=4,
    )


def evaluate(term, counters):
    if not isinstance(term, tuple):
        return counters.get(term, term)
    name, *operands = term
    apply = {"min": min, "max": max}.get(name) or getattr(operator, name)
    return apply(*(evaluate(operand, counters) for operand in operands))


def build(builder, term, counters):
    if isinstance(term, tuple):
        return builder.op(term[0], *(build(builder, operand, counters) for operand in term[1:]))
    return counters[term] if isinstance(term, str) else builder.constant(term, INDEX)


@settings(max_examples=600)
@given(st.data())
def test_no_proof_is_contradicted(data):
    ranges = data.draw(st.lists(st.builds(range, st.integers(-1, 1), st.integers(2, 5)), min_size=1, max_size=2))
    names = list("ij"[: len(ranges)])
    indices = st.tuples(*data.draw(st.integers(1, 2)) * [terms(names)])
    first = data.draw(indices)
    second = data.draw(st.just(first) | indices)

    b = Builder({"x"}, data.draw(st.sampled_from([Level.LITERAL, Level.SIMPLIFIED])))
    with contextlib.ExitStack() as nest:
        loops = [nest.enter_context(b.loop(b.size(span.start), b.size(span.stop))) for span in ranges]
        counters = {name: loop.counter for name, loop in zip(names, loops, strict=True)}
        for own in (first, second):
            place = [build(b, term, counters) for term in own]
            b.write("store", Array("x", "f32", (99,) * len(own)), place, b.constant(1, "f32"))
    footprint = Footprint.of(b.root)
    prover = Prover(footprint.valuation({}))

    iterations = [dict(zip(names, values, strict=True)) for values in itertools.product(*ranges)]
    meetings = [
        (one, other)
        for one, other in itertools.product(iterations, repeat=2)
        if [evaluate(term, one) for term in first] == [evaluate(term, other) for term in second]
    ]
    assert prover.may_meet(*footprint.accesses) or not meetings
    for depth, (name, loop) in enumerate(zip(names, loops, strict=True)):
        apart = [(one, other) for one, other in meetings if one[name] != other[name]]
        assert prover.may_collide(*footprint.accesses, loop, loops[0].body) or not apart
        in_one_pass = [pair for pair in apart if all(pair[0][outer] == pair[1][outer] for outer in names[:depth])]
        assert prover.may_collide(*footprint.accesses, loop) or not in_one_pass

"""Compiles IR to the text of a CUDA function, which `kernels.py` puts into kernels.

A function takes a word for each number that it reads, and then the address of each memory. It returns a fault's code.
"""

import dataclasses
import hashlib
import weakref
from collections.abc import Mapping, Sequence

from difflab.compiler import cache
from difflab.compiler.cuda.emission import NAME, Emitter
from difflab.compiler.cuda.ownership import Size, Use, extents_of, uses_of
from difflab.compiler.cuda.placement import place, place_within
from difflab.compiler.ir.nodes import Value, faults_of, values_of, walk
from difflab.compiler.passes.finish import finish
from difflab.compiler.passes.one_loop import keep_loop
from difflab.compiler.tasks import Code


@dataclasses.dataclass(frozen=True)
class Function:
    name: str
    text: str
    numbers: Sequence[str]
    uses: Mapping[str, Use]  # of its memories
    cost: int  # of one iteration of its innermost loop, in operations
    loop_count: int  # of the functions that make up its kernel
    depths: Sequence[int]  # of the loops that threads divide
    extents: Sequence[Size | None]  # of those
    run: int  # of consecutive iterations, for one thread
    has_barriers: bool
    thread_obstacle: str | None
    stack_count: int
    templates: Sequence[str]  # of what it prints


_loaded = weakref.WeakValueDictionary[str, Function]()


def function_of(code: Code, divides_within: bool = False, run: int = 1) -> Function:
    """If it `divides_within`, threads share its inner loops instead of its outermost. `run` is a `Placement`'s."""
    options = code.options._replace(
        depths=(), split_depth=0, short_depths=(), masks_the_rest=False
    )  # which are for a CPU
    description = f"CUDA {code.key, options, divides_within, run!r}"
    function = _loaded.get(description)
    if function is None:
        body, facts = cache.fetch(description, lambda: _written(code, divides_within, run))
        facts["uses"] = {memory: Use(*use) for memory, use in facts["uses"].items()}
        name = f"function_{hashlib.sha256(body).hexdigest()[:16]}"
        function = _loaded[description] = Function(name, body.decode().replace(NAME, name), **facts)
    return code.keep(function)


def _written(code: Code, divides_within: bool, run: int) -> cache.Entry:
    """Its text, and the other fields of its `Function`."""
    block, options = finish(code.build(), {}), code.options
    loop_count = 1 if options.loop is None else keep_loop(block, options.loop)
    placed = place_within(block) if divides_within else place(block, options.is_parallel, options.across_environments)
    emitter = Emitter(block, placed._replace(run=run), options.across_environments, code.faults or faults_of(block))
    return emitter.text().encode(), {
        "numbers": list(emitter.numbers),
        "uses": uses_of(block, placed),
        "cost": sum(isinstance(node, Value) and node.block.loop is not None for node in walk(block)),
        "loop_count": loop_count,
        "depths": max((nest.depths for nest in placed.nests), key=sum, default=()),
        "extents": extents_of(placed),
        "run": run,
        "has_barriers": placed.has_barriers,
        "thread_obstacle": placed.obstacle,
        "stack_count": len(emitter.stacks),
        "templates": [statement.detail for statement in values_of(block, "print")],
    }

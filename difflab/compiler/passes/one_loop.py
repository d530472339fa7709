"""Makes one of a kernel's outermost loops a function of its own."""

from difflab.compiler.analysis.parallel import separable_loops
from difflab.compiler.ir.nodes import Block, Loop
from difflab.compiler.passes.dead_code import remove_dead_code


def keep_loop(code: Block, number: int) -> int:
    """Remove the others in place, if they can be run apart. Returns how many there are to keep."""
    loops = separable_loops(code)
    if loops:
        code.nodes = [node for node in code.nodes if node is loops[number] or not isinstance(node, Loop)]
        remove_dead_code(code)
    return len(loops) or 1

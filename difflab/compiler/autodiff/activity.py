"""Which floats an adjoint has to carry."""

from collections.abc import Container

from difflab.compiler.autodiff.rules import differentiable_operands
from difflab.compiler.ir.nodes import WRITES, Array, Block, Value, is_float, loops_of, values_of


def active_values(code: Block, differentiated: Container[Array]) -> set[Value]:
    """Those on some path from a load to a write, of arrays that both have gradients."""
    carried = {entry.current: entry for loop in loops_of(code) for entry in loop.carried}

    def sources(value: Value) -> list[Value]:
        if value.op == "carried":
            return [carried[value].initial, carried[value].updated]
        return differentiable_operands(value)

    users: dict[Value, list[Value]] = {}
    pending = [write.args[-1] for write in values_of(code, *WRITES) if write.detail.array in differentiated]
    pending = [value for value in pending if is_float(value.type)]
    useful = set(pending)
    while pending:
        value = pending.pop()
        for source in sources(value):
            users.setdefault(source, []).append(value)
            if source not in useful:
                useful.add(source)
                pending.append(source)

    pending = [value for value in useful if value.op == "load" and value.detail.array in differentiated]
    active = set(pending)
    while pending:
        for user in users.get(pending.pop(), ()):
            if user not in active:
                active.add(user)
                pending.append(user)
    return active

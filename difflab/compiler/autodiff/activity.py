"""Which floats a derivative has to carry."""

from collections.abc import Container, Iterable

from difflab.compiler.autodiff.rules import differentiable_operands
from difflab.compiler.ir.nodes import WRITES, Array, Block, Value, is_float, loops_of, values_of

Users = dict[Value, list[Value]]


def active_values(code: Block, differentiated: Container[Array]) -> set[Value]:
    """Those on some path from a load to a write, of arrays that both have gradients."""
    users = users_on_the_way_to(code, written_floats(code, differentiated))
    return dependants([value for value in users if value.op == "load" and value.detail.array in differentiated], users)


def written_floats(code: Block, differentiated: Container[Array]) -> list[Value]:
    written = (write.args[-1] for write in values_of(code, *WRITES) if write.detail.array in differentiated)
    return [value for value in written if is_float(value.type)]


def users_on_the_way_to(code: Block, results: Iterable[Value]) -> Users:
    """Each value that passes a gradient on to the `results`, with its users that do so too."""
    stored = stored_values(code)
    users: Users = {value: [] for value in results}
    pending = list(users)
    while pending:
        value = pending.pop()
        for source in stored.get(value) or differentiable_operands(value):
            if source not in users:
                users[source] = []
                pending.append(source)
            users[source].append(value)
    return users


def stored_values(code: Block) -> dict[Value, list[Value]]:
    """What each carried value, pop and sum gets its value from."""
    stored = {entry.current: [entry.initial, entry.updated] for loop in loops_of(code) for entry in loop.carried}
    pushed = {push.detail: push.args[0] for push in values_of(code, "push")}
    stored |= {pop: [pushed[pop.detail]] for pop in values_of(code, "pop")}
    for addition in values_of(code, "add_to_sum"):
        stored.setdefault(addition.args[0], []).append(addition.args[1])
    return stored


def dependants(roots: Iterable[Value], users: Users) -> set[Value]:
    """With the `roots` themselves."""
    found = set(roots)
    pending = list(found)
    while pending:
        for user in users.get(pending.pop(), ()):
            if user not in found:
                found.add(user)
                pending.append(user)
    return found

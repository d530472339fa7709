"""Writes random statements, as source text that is both Taichi and plain Python."""

import contextlib
import dataclasses
import random
import textwrap

THRESHOLD = 0.437  # which no float is likely to equal

HELPERS = """
@ti.func
def get(array: ti.template(), index):
    return array[index]

@ti.func
def put(array: ti.template(), index, value):
    array[index] = value

@ti.func
def bump(array: ti.template(), index, value):
    array[index] += value

@ti.func
def exchange(array: ti.template(), index, value):
    old = array[index]
    array[index] = value
    return old

@ti.func
def spend(array: ti.template(), index, value):
    array[index] += value
    return value

@ti.func
def after(index):
    return (index + 1) % SIZE

@ti.func
def cube_root(value):
    root = 1.0
    while ti.abs(root * root * root - value) > 0.001:
        root = (2 * root + value / (root * root)) / 3
    return root

@ti.func
def roots_of_excess(value):
    total = 0.0
    for index in range(5):
        if value < 0.2 * index + 0.037:
            continue
        total += ti.sqrt(value - 0.2 * index)
    return total

@ti.func
def search(array: ti.template(), start, value):
    for index in range(start, ti.min(start + 3, SIZE)):
        for _ in range(index % 3):
            value = ti.sin(value + array[index])
            if value > 0.837:
                return 0.5 * value * array[start]
        if value < 0.437:
            break
    return value

@ti.func
def mean_before(array: ti.template(), stop):
    total = 0.0
    for index in range(ti.max(stop - 3, 0), stop):
        total += array[index]
    return total / 3
"""


def indented(text):
    return textwrap.indent(text, "    ")


@dataclasses.dataclass
class Body:
    """The statements of element `i`, without run-time loops. An array is a pattern such as "x[t, {}]"."""

    random: random.Random
    size: int  # of every array
    sources: list
    targets: list
    gather: str  # an array of indices
    is_plain: bool  # no indices but the element's own, which makes for programs that can be proved
    vector: str | None = None  # a (size, 2) field
    floats: list = dataclasses.field(default_factory=list)
    integers: list = dataclasses.field(default_factory=list)  # each is an index
    names: int = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def index(self, array=None):
        return "i" if self.is_plain or self.chance(0.4) else self.other_index()

    def other_index(self):
        size, shift, gathered = self.size, self.random.randrange(1, self.size), self.gather.format("i")
        shifted = f"(i + {shift}) % {size}", f"{size - 1} - i", "after(i)", "ti.max(i - 1, 0)", f"(2 * i + 1) % {size}"
        return self.pick(*shifted, "i // 2", "i % 2 + 2", str(shift), gathered, gathered, *2 * self.integers)

    def element(self, array):
        return array.format(self.index(array))

    def load(self):
        if self.vector and self.chance(0.2):
            whole = f"{self.vector}[{self.index()}]"
            return self.pick(f"{self.vector}[{self.index()}, 1]", f"{whole}.dot(ti.Vector([0.5, -0.3]))")
        array = self.pick(*self.sources)
        if array.endswith("[{}]") and self.chance(0.15):
            return f"get({array[:-4]}, {self.index(array)})"
        return self.element(array)

    def condition(self):
        if not self.is_plain and self.chance(0.2):
            return f"i > 0 and {self.pick(*self.sources).format('i - 1')} > {THRESHOLD}"
        return self.pick(
            f"i == {self.random.randrange(self.size)}", "i % 2 == 0", "i > 2", f"{self.load()} > {THRESHOLD}"
        )

    def operand(self):
        return self.pick(*self.floats) if self.floats and self.chance(0.4) else self.load()

    def value(self, depth=2):
        if depth == 0 or self.chance(0.15):
            return self.operand()
        a, b = self.value(depth - 1), self.value(depth - 1)
        forms = [f"ti.sin({a})", f"({a} + 0.3) * ti.cos({b})", f"0.7 * {a} * {b}", f"({a} - 0.6 * {b})"]
        if self.chance(0.1):
            return f"({a} if {self.condition()} else {b})"
        if self.chance(0.04):
            return f"ti.Vector([{a}, {b}])[i % 2]"
        return self.pick(*forms)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    @contextlib.contextmanager
    def scope(self):
        """Variables that are declared in it are not used after it."""
        outside = {name: list(own) for name, own in vars(self).items() if isinstance(own, list)}
        yield
        vars(self).update(outside)

    def statements(self, count, depth=1):
        with self.scope():
            return "\n".join(self.statement(depth) for _ in range(count))

    def statement(self, depth):
        array, roll = self.pick(*self.targets), self.random.random()
        target, value = self.element(array), self.value()
        if roll < 0.12 and depth:
            return self.branch(depth)
        if roll < 0.15 and depth:
            return f"for {self.name('k')} in ti.static(range(2)):\n{indented(self.statements(1, 0))}"
        if roll < 0.24:
            self.floats.append(self.name("v"))
            return f"{self.floats[-1]} = {value}\n{target} += {self.floats[-1]}"
        if roll < 0.29 and self.floats:
            return f"{self.pick(*self.floats)} {self.pick('=', '+=', '*=')} {value}"
        if roll < 0.34 and not self.is_plain:
            name = self.name("j")
            change = self.pick("", f"\nif {self.condition()}:\n    {name} = {self.index()}", f"\n{name} //= 2")
            self.integers.append(name)
            return f"{name} = i{change}\n{array.format(name)} = {value}"
        if roll < 0.38:
            self.floats.append(self.name("v"))
            return f"{self.floats[-1]} = ti.atomic_add({target}, {value})\n{array.format('i')} += {self.floats[-1]}"
        if roll < 0.41:
            return f"{target}, {self.element(self.pick(*self.targets))} = {value}, {target}"
        if roll < 0.49 and array.endswith("[{}]"):
            return f"{self.pick('put', 'bump')}({array[:-4]}, {self.index(array)}, {value})"
        if roll < 0.6 and self.vector:
            return f"{self.vector}[{self.index()}] {self.pick('=', '+=')} ti.Vector([{value}, {self.value(1)}])"
        return f"{target} {self.pick('=', '=', '=', '+=', '+=', '-=')} {value}"

    def branch(self, depth):
        sides = [indented(self.statements(self.pick(1, 1, 2), depth - 1)) for _ in range(self.pick(1, 2))]
        return f"if {self.condition()}:\n" + "\nelse:\n".join(sides)

    def element_code(self):
        return self.statements(self.random.randint(1, 3))

    def top_level_loop(self):
        """Over the elements, in any of the ways to write one."""
        return f"{self.pick(*self.headers())}\n{indented(self.element_code())}"

    def headers(self):
        return [
            *3 * [f"for i in range({self.size}):"],
            "for i in g:",
            "for i in range(1, g.shape[0]):",
            "for I in ti.grouped(g):\n    i = I[0]",
            f"for row, column in ti.ndrange(2, {self.size // 2}):\n    i = {self.size // 2} * row + column",
            "for i in range(n):",
        ]

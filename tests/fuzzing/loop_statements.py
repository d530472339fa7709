"""Adds run-time loops, the variables that they carry, and calls that only one half of a condition makes."""

import dataclasses

from tests.fuzzing.statements import THRESHOLD, Body, indented

ROW = 5  # the length of an element's own row

_DEEPEST = 3  # of loops within an element


@dataclasses.dataclass
class LoopBody(Body):
    """If it `is_plain`, it writes only the element's own places, and reads anywhere in what it does not write."""

    rows: str = ""  # a (size, ROW) array
    tally: str = ""  # an array of integers, if there is one
    vectors: list = dataclasses.field(default_factory=list)  # of 3 floats
    matrices: list = dataclasses.field(default_factory=list)  # of 2 by 2
    counters: list = dataclasses.field(default_factory=list)  # indices that must not be assigned to
    loops: list = dataclasses.field(default_factory=list)  # the kind of each around the statement

    def __post_init__(self):
        self.is_summing = self.chance(0.2)  # it only adds to its targets, at any place
        self.has_rows, self.has_tally = self.chance(0.3), bool(self.tally) and self.chance(0.2)
        if self.is_summing:
            self.sources = [array for array in self.sources if array not in self.targets] or self.sources

    # Integers

    def index(self, array=None):
        is_free = not self.is_plain or (array is not None and (self.is_summing or array not in self.targets))
        return self.any_index() if is_free else "i"

    def any_index(self):
        if self.counters + self.integers and self.chance(0.6):
            name = self.pick(*self.counters, *self.counters[-1:], *self.integers)
            return self.pick(name, name, name, f"(i + {name}) % {self.size}", self.gather.format(name))
        return "i" if self.chance(0.5) else self.other_index()

    def count(self):
        """From 0 to 5."""
        by_data = f"int(2.5 * ti.sin(5 * {self.operand()}) + 2.5)"
        choices = [by_data, by_data, f"({self.any_index()}) % 4", f"{self.gather.format('i')} % 3 + 1"]
        return self.pick(*choices, *[f"{self.tally}[{self.index()}] % 4"] * self.has_tally)

    def below(self, stop):
        return self.pick(str(self.random.randrange(stop)), *2 * [f"({self.any_index()}) % {stop}"])

    # Floats

    def load(self):
        if self.has_rows and self.chance(0.25):
            return f"{self.rows}[{self.index()}, {self.below(ROW)}]"
        return super().load()

    def operand(self):
        if self.vectors and self.chance(0.2):
            vector = self.pick(*self.vectors)
            return self.pick(f"{vector}[{self.below(3)}]", f"{vector}.dot(ti.Vector([0.5, -0.3, 0.2]))")
        if self.matrices and self.chance(0.2):
            return f"{self.pick(*self.matrices)}[{self.below(2)}, {self.below(2)}]"
        return super().operand()

    def value(self, depth=2):
        if depth and self.chance(0.07):
            return self.conditional_call()
        if depth and self.chance(0.05):
            sine = f"ti.sin({self.operand()})"
            return self.pick(f"cube_root({sine} + 2)", f"roots_of_excess({sine})")
        arrays = self.whole_arrays(self.sources, is_read_anywhere=True)
        if depth and arrays and self.chance(0.06):
            arguments = f"{self.pick(*arrays)}, {self.any_index()}"
            return self.pick(f"mean_before({arguments})", f"search({arguments}, {self.operand()})")
        value = super().value(min(depth, self.pick(1, 1, 2)))
        return f"ti.sin({value})" if depth == 2 and self.loops and self.chance(0.6) else value

    def whole_arrays(self, arrays, is_read_anywhere=False):
        allowed = (array for array in arrays if not (is_read_anywhere and self.is_plain and array in self.targets))
        return [array[:-4] for array in allowed if array.endswith("[{}]")]

    def call_with_effect(self):
        arrays = self.whole_arrays(self.targets)
        if not arrays:
            return self.load()
        array, function = self.pick(*arrays), "spend" if self.is_summing else self.pick("spend", "exchange")
        return f"{function}({array}, {self.index(array + '[{}]')}, ti.sin({self.operand()}))"

    def unsafe_load(self):
        """A load, the condition on which its index is in range, and the opposite one."""
        arrays, index = self.whole_arrays(self.sources, is_read_anywhere=True), self.pick("i", *self.counters)
        if not arrays:
            return self.load(), "i > 0", "i == 0"
        array, last = self.pick(*arrays), self.size - 1
        before = f"get({array}, {index} - 2)", f"{index} > 1", f"{index} < 2"
        beyond = f"{array}[{index} + 1]", f"{index} < {last}", f"{index} == {last}"
        far = f"get({array}, 100000 * ({index} % 2) + {index})", f"{index} % 2 == 0", f"{index} % 2 == 1"
        return self.pick(before, beyond, far)

    def conditional_call(self):
        load, is_safe, is_unsafe = self.unsafe_load()
        call, other, condition = self.call_with_effect(), self.operand(), super().condition()
        return self.pick(
            f"({load} if {is_safe} else {other})",
            f"({call} if {is_unsafe} else {load})",
            f"({call} if {condition} else {other})",
            f"({other} if {condition} else {call})",
        )

    def condition(self):
        roll = self.random.random()
        if roll < 0.1:
            load, is_safe, is_unsafe = self.unsafe_load()
            return f"({self.pick(f'{is_safe} and', f'{is_unsafe} or')} {load} > {THRESHOLD})"
        if roll < 0.2:
            return f"({super().condition()} {self.pick('and', 'or')} {self.call_with_effect()} > {THRESHOLD})"
        if roll < 0.45 and self.counters + self.integers:
            name = self.pick(*self.counters, *self.integers)
            return self.pick(f"{name} % 2 == 1", f"{name} == i", f"{name} > 1", f"{name} < i")
        return f"ti.sin(7 * {self.operand()}) > {THRESHOLD}" if roll < 0.75 else super().condition()

    # Statements

    def element_code(self):
        with self.scope():
            parts = [self.statement(1) for _ in range(self.pick(0, 0, 1))]
            parts.append(self.loop() if self.chance(0.8) else self.branch(2))
            return "\n".join(parts + [self.statement(1) for _ in range(self.pick(0, 0, 1))])

    def top_level_loop(self):
        """It may carry variables or end early, or be code for one element that stands outside any loop."""
        roll = self.random.random()
        if roll < 0.1:
            return f"for i in ti.static([{self.random.randrange(self.size)}]):\n{indented(self.element_code())}"
        with self.scope():
            before, after, name = [], [], self.name("s")
            if roll < 0.25:
                before.append(f"{name} = {self.pick('0.0', self.pick(*self.sources).format(1))}")
                after.append(f"{self.pick(*self.targets).format(2)} += ti.sin({name})")
                self.floats += [name] * self.chance(0.5)
            parts = [self.pick(*self.headers()), *[indented(self.leave())] * self.chance(0.15)]
            parts += [indented(self.element_code()), *(indented(f"{name} += {self.value()}") for _ in before)]
            return "\n".join([*before, *parts, *after])

    def headers(self):
        usual = super().headers() if self.gather == "g[{}]" else super().headers()[:3]  # a stage has no `g` or `n`
        return [*usual, f"for i in range({self.size - 1}, -1, -1):", f"for i in range(0, {self.size}, 2):"]

    def statement(self, depth):
        roll, may_nest = self.random.random(), depth > 0 and len(self.loops) < _DEEPEST
        if may_nest and roll < (0.35, 0.2, 0.1)[len(self.loops)]:
            return self.loop()
        if self.loops and depth and self.chance(0.2):
            return self.leave()
        if depth and self.chance(0.12):
            return self.branch(depth + self.chance(0.5))
        if self.floats + self.integers + self.vectors + self.matrices and self.chance(0.5):
            return self.update()
        if self.has_rows and self.chance(0.4):
            return f"{self.rows}[{self.index()}, {self.below(ROW)}] {self.pick('=', '+=')} {self.value()}"
        if self.has_tally and self.chance(0.4):
            counted = f"ti.atomic_add({self.tally}[{self.index()}], 1) % {self.size}"
            self.integers.append(self.name("j"))
            return f"{self.integers[-1]} = {counted}"
        return self.output(self.value()) if self.is_summing else super().statement(0)

    def output(self, value):
        return f"{self.element(self.pick(*self.targets))} {'+=' if self.is_summing else self.pick('=', '+=')} {value}"

    def leave(self):
        condition, word = self.condition(), self.pick("break", "continue")
        last = self.statements(1, 0) + "\n" if self.chance(0.3) else ""
        return self.pick(
            *3 * [f"if {condition}:\n{indented(last + word)}"],
            f"if {condition}:\n{indented(self.statements(1, 0))}\nelse:\n    {word}",
            f"if {condition}:\n    if {self.condition()}:\n        break\n{indented(last + 'continue')}",
        )

    def loop(self):
        """With new variables before it, which reach an array after it."""
        declarations = [self.declaration() for _ in range(self.pick(0, 1, 1, 2))]
        with self.scope():
            opening = self.while_header() if self.chance(0.25) else self.for_header()
            self.loops.append(opening)
            parts = [self.statement(1) for _ in range(self.pick(0, 1, 1, 2) if declarations else self.pick(1, 2))]
            parts += [self.update(name) for name, _, _ in declarations]
            parts += [self.statement(1) for _ in range(self.pick(0, 0, 1))]
        body = indented("\n".join(parts))
        results = (self.output(result) for _, _, result in declarations)
        return "\n".join([*(text for _, text, _ in declarations), opening, body, *results])

    def for_header(self):
        name, size, count = self.name("k"), self.size, f"ti.min({self.count()}, {self.size})"
        if self.chance(0.12):
            other, first = self.name("k"), self.pick("2", "(1, 3)", f"ti.min({count}, 3)")
            second = self.pick("3", "i % 3", "(i % 2, 3)")
            self.counters += name, other
            return f"for {name}, {other} in ti.ndrange({first}, {second}):"
        if self.chance(0.08):
            self.counters.append(name)
            return f"for {name} in ti.static(range(2)):"
        ranges = [
            *3 * [count],
            self.pick("3", str(min(size, 6))),
            f"ti.max(i - 2, 0), ti.min(i + 2, {size})",
            f"i // 2, i // 2 + {self.pick('2', f'ti.min({count}, {size // 2})')}",
            f"({self.any_index()}) % 3, {count}",
            f"i % 3, {min(size, 9)}, {self.pick('2', '3', f'{self.count()} + 1')}",
            f"ti.min({count}, {size - 1}), {self.pick('-1', '0')}, {self.pick('-1', '-2')}",
        ]
        if not self.loops:
            ranges += [str(size), f"i + 1, {size}", "i"]
        self.counters.append(name)
        return f"for {name} in range({self.pick(*ranges)}):"

    def while_header(self):
        """It first makes the step that ends it, so that a `continue` cannot skip that."""
        if self.chance(0.4):
            name, start = self.name("d"), self.operand()
            opening = f"{name} = ti.sin({start})\nwhile {name} < 1.3:\n    {name} += 0.6 + 0.3 * ti.sin({self.load()})"
            self.floats.append(self.name("v"))
            return f"{opening}\n    {self.floats[-1]} = {name}"
        name, limit = self.name("k"), self.pick("3", f"ti.min({self.count()}, 3)")
        test = self.pick(f"{name} < {limit}", f"{name} < 3 and {self.condition()}", "True")
        stop = f"\n    if {name} >= {limit}:\n        break" * (test == "True")
        self.counters.append(name)
        return f"{name} = 0\nwhile {test}:{stop}\n    {name} += 1"

    def declaration(self):
        """A variable's name, the statement that declares it, and a float that depends on it."""
        kind, (a, b, c) = self.pick(*"vvvvjwm"), (self.operand() for _ in range(3))
        name = self.name(kind)
        variables, value, result = {
            "v": (self.floats, self.pick("0.0", "1.0", a, self.value(1)), self.pick(name, f"ti.sin({name})")),
            "j": (self.integers, self.pick("0", self.any_index()), f"0.1 * ({name} % 5) * {a}"),
            "w": (self.vectors, f"ti.Vector([{a}, 0.5, {b}])", f"{name}.dot(ti.Vector([0.5, -0.3, 0.2]))"),
            "m": (self.matrices, f"ti.Matrix([[{a}, {b}], [0.5, {c}]])", f"({name}[0, 1] - {name}[i % 2, 0])"),
        }[kind]
        variables.append(name)
        return name, f"{name} = {value}", result

    def update(self, name=None):
        name, value = name or self.pick(*self.floats, *self.integers, *self.vectors, *self.matrices), self.value()
        if name in self.integers:
            steps = f"({name} + {self.count()}) % {self.size}", self.gather.format(name), self.any_index()
            return f"{name} = {self.pick(*steps)}"
        if name in self.vectors:
            return self.pick(
                f"{name}[{self.below(3)}] {self.pick('=', '+=')} {value}",
                f"{name} += ti.Vector([{value}, 0.1, {self.operand()}]) * 0.3",
                f"{name} = ti.Vector([{name}[1], {name}[2], ti.sin({name}[0] + {value})])",
            )
        if name in self.matrices:
            return self.pick(
                f"{name}[{self.below(2)}, {self.below(2)}] {self.pick('=', '+=')} {value}",
                f"{name} = {name} @ ti.Matrix([[0.6, 0.5 * ti.sin({value})], [-0.4, 0.7]])",
                f"{name} = {name}.transpose() * ti.cos({value})",
            )
        other = self.pick(*self.floats)
        return self.pick(
            *2 * [f"{name} += {value}"],
            f"{name} = {value}",
            f"{name} *= ti.cos({value})",
            f"{name} = ti.sin({name} + {value})",
            f"{name} = 0.5 * {name} + {value}",
            f"{name} = ti.max({name}, {value} + {self.random.random() / 10:.5f})",
            f"{name}, {other} = {other}, ti.sin({name})",
        )

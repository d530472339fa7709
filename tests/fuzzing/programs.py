"""Small random programs, as source text that is both Taichi and plain Python."""

import dataclasses
import random
import textwrap

N = 6  # the length of every array
ROWS = 3  # of a tape's history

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
def after(index):
    return (index + 1) % 6
"""


@dataclasses.dataclass
class Program:
    seed: int
    kind: str  # "op", "tape" or "stages"
    source: str
    settings: dict


@dataclasses.dataclass
class Body:
    """Writes the statements of one element. An array is a pattern such as "x[t, {}]"."""

    random: random.Random
    sources: list
    targets: list
    gather: str
    is_plain: bool  # no indices but the element's own, which makes for programs that can be proved
    vector: str | None = None  # an (N, 2) field
    floats: list = dataclasses.field(default_factory=list)
    integers: list = dataclasses.field(default_factory=list)
    names: int = 0

    def pick(self, *choices):
        return self.random.choice(choices)

    def index(self):
        if self.is_plain or self.random.random() < 0.4:
            return "i"
        shift = self.random.randrange(1, N)
        shifted = f"(i + {shift}) % {N}", f"{N - 1} - i", "after(i)", "ti.max(i - 1, 0)", f"(2 * i + 1) % {N}"
        return self.pick(*shifted, "i // 2", "i % 2 + 2", str(shift), self.gather, self.gather, *2 * self.integers)

    def load(self):
        if self.vector and self.random.random() < 0.2:
            whole = f"{self.vector}[{self.index()}]"
            return self.pick(f"{self.vector}[{self.index()}, 1]", f"{whole}.dot(ti.Vector([0.5, -0.3]))")
        array = self.pick(*self.sources)
        if array.endswith("[{}]") and self.random.random() < 0.15:
            return f"get({array[:-4]}, {self.index()})"
        return array.format(self.index())

    def condition(self):
        if not self.is_plain and self.random.random() < 0.2:
            return f"i > 0 and {self.pick(*self.sources).format('i - 1')} > 0.437"
        return self.pick(f"i == {self.random.randrange(N)}", "i % 2 == 0", "i > 2", f"{self.load()} > 0.437")

    def value(self, depth=2):
        if depth == 0 or self.random.random() < 0.15:
            return self.pick(*self.floats) if self.floats and self.random.random() < 0.4 else self.load()
        a, b = self.value(depth - 1), self.value(depth - 1)
        forms = [f"ti.sin({a})", f"({a} + 0.3) * ti.cos({b})", f"0.7 * {a} * {b}", f"({a} - 0.6 * {b})"]
        if self.random.random() < 0.1:
            return f"({a} if {self.condition()} else {b})"
        if self.random.random() < 0.04:
            return f"ti.Vector([{a}, {b}])[i % 2]"
        return self.pick(*forms)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def statements(self, count, depth=1):
        floats, integers = list(self.floats), list(self.integers)
        text = "\n".join(self.statement(depth) for _ in range(count))
        self.floats, self.integers = floats, integers
        return text

    def statement(self, depth):
        array, roll = self.pick(*self.targets), self.random.random()
        target, value = array.format(self.index()), self.value()
        if roll < 0.12 and depth:
            branches = [indented(self.statements(self.pick(1, 1, 2), depth - 1)) for _ in range(self.pick(1, 2))]
            return f"if {self.condition()}:\n" + "\nelse:\n".join(branches)
        if roll < 0.15 and depth:
            return f"for {self.name('k')} in ti.static(range(2)):\n{indented(self.statements(1, 0))}"
        if roll < 0.24:
            self.floats.append(self.name("v"))
            return f"{self.floats[-1]} = {value}\n{target} += {self.floats[-1]}"
        if roll < 0.29 and self.floats:
            return f"{self.pick(*self.floats)} {self.pick('=', '+=', '*=')} {value}"
        if roll < 0.34 and not self.is_plain:
            text = f"{(name := self.name('j'))} = i"
            text += self.pick("", f"\nif {self.condition()}:\n    {name} = {self.index()}", f"\n{name} //= 2")
            self.integers.append(name)
            return f"{text}\n{array.format(name)} = {value}"
        if roll < 0.38:
            self.floats.append(self.name("v"))
            return f"{self.floats[-1]} = ti.atomic_add({target}, {value})\n{array.format('i')} += {self.floats[-1]}"
        if roll < 0.41:
            other = self.pick(*self.targets).format(self.index())
            return f"{target}, {other} = {value}, {target}"
        if roll < 0.49 and array.endswith("[{}]"):
            return f"{self.pick('put', 'bump')}({array[:-4]}, {self.index()}, {value})"
        if roll < 0.6 and self.vector:
            return f"{self.vector}[{self.index()}] {self.pick('=', '+=')} ti.Vector([{value}, {self.value(1)}])"
        return f"{target} {self.pick('=', '=', '=', '+=', '+=', '-=')} {value}"


def indented(text):
    return textwrap.indent(text, "    ")


def loop(draw, body):
    """One top-level loop, in any of the ways to write one."""
    header = draw.choice(
        [
            *3 * [f"for i in range({N}):"],
            "for i in g:",
            "for i in range(1, g.shape[0]):",
            "for I in ti.grouped(g):\n    i = I[0]",
            "for row, column in ti.ndrange(2, 3):\n    i = 3 * row + column",
            "for i in range(n):",
        ]
    )
    return f"{header}\n{indented(body.statements(draw.randint(1, 3)))}"


def split(draw, arrays, least=1):
    return draw.sample(arrays, draw.randint(least, len(arrays)))


def op(draw):
    outputs, loops = ["y[{}]", "z[{}]"], []
    for number in range(draw.choice([1, 2, 2, 3])):
        targets = split(draw, outputs)
        others = outputs if draw.random() < 0.6 else [a for a in outputs if a not in targets and number]
        loops.append(loop(draw, Body(draw, ["x[{}]", "u[{}]", *others], targets, "g[i]", draw.random() < 0.3)))
    text = "\n".join(loops)
    text = f"for _ in ti.static(range(2)):\n{indented(text)}" if len(loops) < 3 and draw.random() < 0.1 else text
    text = text.replace("range(n)", f"range({N})") if "range(n)" not in text else f"n = x.shape[0]\n{text}"
    return f"def kernel(x: A, u: A, g: A, y: A, z: A):\n{indented(text)}", {"is_aliased": draw.random() < 0.15}


def tape(draw):
    """Kernels on a history `h`, and on two of the buffers `x`, `f` and the rows of `h`."""
    rows = ["h[t, {}]", "h[t + 1, {}]", "h[t % 2, {}]", "h[(t + 1) % 2, {}]", "h[0, {}]"]
    kernels, calls = [], []
    for number in range(draw.choice([1, 2, 2])):
        has_history = draw.random() < 0.6
        arrays = ["a[{}]", "b[{}]", *(draw.sample(rows[:2] * 2 + rows, 2) if has_history else [])]
        targets = split(draw, arrays[1:])[:2]
        sources = arrays if draw.random() < 0.5 else [a for a in arrays if a not in targets]
        text = loop(draw, Body(draw, sources, targets, "g[i]", draw.random() < 0.4))
        history = "h: A, " * has_history
        kernels.append(f"@ti.kernel\ndef kernel{number}(t: int, n: int, g: A, {history}a: A, b: A):\n{indented(text)}")
        buffers = ["f", "e"] + ([] if has_history else ["h[t]", "h[t + 1]"])
        written = draw.choice(buffers)
        read = written if draw.random() < 0.03 else draw.choice([b for b in [*buffers, "u"] if b != written])
        call = f"kernel{number}(t, {N}, g, {'h, ' * has_history}{read}, {written})"
        calls.append(f"with no_grad():\n    {call}" if number and draw.random() < 0.1 else call)
    if draw.random() < 0.25:
        calls.insert(draw.randrange(len(calls) + 1), draw.choice(["f.fill_(0)", "e[1:4] = 0.25", "h[t, 2] = 0.5"]))
    body = indented("\n".join(calls))
    return "\n\n".join([*kernels, f"def run(h, f, e, u, g):\n    for t in range({ROWS - 1}):\n{indented(body)}"]), {}


def stages(draw):
    fields, texts, sweeps, written = ["next.x[{}]", "now.f[{}]", "now.e[{}]"], [], [], []
    count = draw.choice([1, 2, 2, 3])
    for number in range(count):
        targets = split(draw, fields)[:2]
        others = fields if draw.random() < 0.5 else [field for field in written if field not in targets]
        vector = "now.w" if draw.random() < 0.25 else None
        body = Body(draw, ["now.x[{}]", "p.u[{}]", *others], targets, "p.g[i]", draw.random() < 0.3, vector)
        text, is_grid = body.statements(draw.randint(1, 3)), draw.random() < 0.15
        if number == count - 1:
            text += "\nnext.x[i] += 0.5 * ti.sin(now.x[i] + now.f[i] * now.e[i])"
        text = f"i = 3 * row + column\n{text}" if is_grid else text
        texts.append(
            f"@dl.stage\ndef stage{number}(now, next, p, {'row, column' if is_grid else 'i'}):\n{indented(text)}"
        )
        extent = (2, 3) if is_grid else (draw.choice([N, N, N - 1]),)
        sweeps.append((f"stage{number}", extent, not is_grid and draw.random() < 0.3))
        written += targets
    if draw.random() < 0.2:
        target = draw.choice(fields).format(draw.choice([0, N - 1]))
        texts.append(f"@dl.bookkeeping\ndef pin(now, next, p):\n    {target} {draw.choice(['=', '=', '+='])} 0.25")
        sweeps.insert(draw.randrange(count + 1), ("pin", (), False))
    settings = {"sweeps": sweeps, "executor": draw.choice(["fused", "stepped"]), "batch": draw.choice([1, 2])}
    return "\n\n".join(texts), settings | {"steps": draw.choice([1, 2, 3]), "substeps": draw.choice([1, 1, 2])}


def program(seed):
    make = (op, tape, stages)[seed % 3]
    source, settings = make(random.Random(seed))
    return Program(seed, make.__name__, f"{HELPERS}\n{source}\n", settings)


def component_program(seed):
    """Stages that read and write single components of their element, which the compiler groups and reorders."""
    draw, texts = random.Random(seed), []
    components, is_fresh = [f"now.c[{{}}, {k}]" for k in range(4)], seed % 2
    for number in range(2):
        lines = [f"now.c[i, {k}] = {k + 1} * now.x[i] + p.u[i]" for k in range(0, 4, 1 + is_fresh) if not number]
        for k in draw.sample(range(4), 4) if number else ():
            # A write that needs no load may join the group of an earlier one, past a load between them.
            value = draw.choice(["now.x[i]", *components]).format("i")
            lines.append(f"now.c[i, {k}] {draw.choice(['=', '=', '+='])} ti.sin({value})")
            lines += [f"next.x[i] += {k + 1} * {draw.choice(components).format('i')}"] * draw.randint(0, 1)
        lines += [f"next.x[i] += {read.format('i')} * p.u[i]" for read in draw.sample(components, 2) if number]
        texts.append(f"@dl.stage\ndef stage{number}(now, next, p, i):\n{indented(chr(10).join(lines))}")
    settings = {"sweeps": [(f"stage{n}", (N,), False) for n in range(2)], "executor": "fused", "steps": 2}
    return Program(seed, "stages", "\n\n".join(texts) + "\n", settings | {"batch": draw.choice([1, 5]), "substeps": 1})

"""Small random ops, tapes and simulators."""

import dataclasses
import functools
import random

from tests.fuzzing.loop_statements import LoopBody
from tests.fuzzing.statements import HELPERS, Body, indented

SIZE = 6  # of every array, in a program without inner loops
ROWS = 3  # of a tape's history

_SIZES = 4, 6, 10, 20, 20, 38  # a vector has 4 or 8 lanes, and a stage's inner loop needs four vectors to get any
_BATCHES = 1, 1, 2, 3, 5, 5, 8, 11


@dataclasses.dataclass
class Program:
    seed: int
    kind: str  # "op", "tape" or "stages"
    text: str
    settings: dict
    size: int = SIZE
    has_threads: bool = False
    check_indices: bool = True  # a tape always does

    @property
    def source(self):
        return f"{HELPERS.replace('SIZE', str(self.size))}\n{self.text}\n"

    def __str__(self):
        options = "threads, " * self.has_threads + "unchecked, " * (not self.check_indices)
        return f"{self.text}\n# size {self.size}, {options}{self.settings}"


def split(draw, arrays, least=1):
    return draw.sample(arrays, draw.randint(least, len(arrays)))


def op(draw, size, make_body):
    outputs, loops = ["y[{}]", "z[{}]"], []
    for number in range(draw.choice([1, 2, 2, 3])):
        targets = split(draw, outputs)
        others = outputs if draw.random() < 0.6 else [a for a in outputs if a not in targets and number]
        loops.append(make_body(["x[{}]", "u[{}]", *others], targets, "g[{}]", draw.random() < 0.3).top_level_loop())
    text = "\n".join(loops)
    text = f"for _ in ti.static(range(2)):\n{indented(text)}" if len(loops) < 3 and draw.random() < 0.1 else text
    text = f"n = x.shape[0]\n{text}" if "range(n)" in text else text
    return f"def kernel(x: A, u: A, g: A, y: A, z: A, r: A):\n{indented(text)}", {"is_aliased": draw.random() < 0.15}


def tape(draw, size, make_body):
    """Kernels on a history `h`, and on two of the buffers `x`, `f` and the rows of `h`."""
    rows = ["h[t, {}]", "h[t + 1, {}]", "h[t % 2, {}]", "h[(t + 1) % 2, {}]", "h[0, {}]"]
    kernels, calls = [], []
    for number in range(draw.choice([1, 2, 2])):
        has_history = draw.random() < 0.6
        arrays = ["a[{}]", "b[{}]", *(draw.sample(rows[:2] * 2 + rows, 2) if has_history else [])]
        targets = split(draw, arrays[1:])[:2]
        sources = arrays if draw.random() < 0.5 else [a for a in arrays if a not in targets]
        text = make_body(sources, targets, "g[{}]", draw.random() < 0.4).top_level_loop()
        parameters = f"t: int, n: int, g: A, r: A, tally: A, {'h: A, ' * has_history}a: A, b: A"
        kernels.append(f"@ti.kernel\ndef kernel{number}({parameters}):\n{indented(text)}")
        buffers = ["f", "e"] + ([] if has_history else ["h[t]", "h[t + 1]"])
        written = draw.choice(buffers)
        read = written if draw.random() < 0.03 else draw.choice([b for b in [*buffers, "u"] if b != written])
        call = f"kernel{number}(t, {size}, g, r, tally, {'h, ' * has_history}{read}, {written})"
        calls.append(f"with no_grad():\n    {call}" if number and draw.random() < 0.1 else call)
    if draw.random() < 0.25:
        calls.insert(draw.randrange(len(calls) + 1), draw.choice(["f.fill_(0)", "e[1:4] = 0.25", "h[t, 2] = 0.5"]))
    steps = f"for t in range({ROWS - 1}):\n" + indented("\n".join(calls))
    return "\n\n".join([*kernels, f"def run(h, f, e, u, g, r, tally):\n{indented(steps)}"]), {}


def stages(draw, size, make_body):
    fields, texts, sweeps, written = ["next.x[{}]", "now.f[{}]", "now.e[{}]"], [], [], []
    count = draw.choice([1, 2, 2, 3])
    for number in range(count):
        targets = split(draw, fields)[:2]
        others = fields if draw.random() < 0.5 else [field for field in written if field not in targets]
        vector = "now.w" if draw.random() < 0.25 else None
        body = make_body(["now.x[{}]", "p.u[{}]", *others], targets, "p.g[{}]", draw.random() < 0.3, vector)
        written += targets
        if isinstance(body, LoopBody) and number < count - 1 and draw.random() < 0.25:
            texts.append(f"@dl.stage\ndef stage{number}(now, next, p):\n{indented(body.top_level_loop())}")
            sweeps.append((f"stage{number}", (), False))
            continue
        text, is_grid = body.element_code(), draw.random() < 0.15
        if number == count - 1:
            text += "\nnext.x[i] += 0.5 * ti.sin(now.x[i] + now.f[i] * now.e[i])"
        text = f"i = {size // 2} * row + column\n{text}" if is_grid else text
        indices = "row, column" if is_grid else "i"
        texts.append(f"@dl.stage\ndef stage{number}(now, next, p, {indices}):\n{indented(text)}")
        extent = (2, size // 2) if is_grid else (draw.choice([size, size, size - 1]),)
        sweeps.append((f"stage{number}", extent, not is_grid and draw.random() < 0.3))
    if draw.random() < 0.2:
        target = draw.choice(fields).format(draw.choice([0, size - 1]))
        texts.append(f"@dl.bookkeeping\ndef pin(now, next, p):\n    {target} {draw.choice(['=', '=', '+='])} 0.25")
        sweeps.insert(draw.randrange(count + 1), ("pin", (), False))
    settings = {"sweeps": sweeps, "executor": draw.choice(["fused", "stepped"]), "batch": draw.choice([1, 2])}
    return "\n\n".join(texts), settings | {"steps": draw.choice([1, 2, 3]), "substeps": draw.choice([1, 1, 2])}


def straight_program(seed):
    """Its elements have no run-time loops."""
    make, draw = (op, tape, stages)[seed % 3], random.Random(seed)
    return Program(seed, make.__name__, *make(draw, SIZE, functools.partial(Body, draw, SIZE)))


def loop_program(seed):
    make, draw = (op, tape, stages)[seed % 3], random.Random(seed)
    size, is_plain = draw.choice(_SIZES), draw.random() < 0.6  # most loops that are not plain must run in order
    rows, tally = {op: ("r", ""), tape: ("r", "tally"), stages: ("now.r", "now.tally")}[make]

    def make_body(sources, targets, gather, is_plain_anyway, vector=None):
        return LoopBody(
            draw, size, sources, targets, gather, is_plain or is_plain_anyway, vector, rows=rows, tally=tally
        )

    text, settings = make(draw, size, make_body)
    if make is stages:
        settings |= {"batch": draw.choice(_BATCHES), "executor": draw.choice(["fused", "fused", "fused", "stepped"])}
        settings |= {"steps": draw.choice([1, 2]), "substeps": 1, "has_own_indices": draw.random() < 0.5}
    return Program(seed, make.__name__, text, settings, size, draw.random() < 0.35, draw.random() < 0.7)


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
    settings = {"sweeps": [(f"stage{n}", (SIZE,), False) for n in range(2)], "executor": "fused", "steps": 2}
    return Program(seed, "stages", "\n\n".join(texts), settings | {"batch": draw.choice([1, 5]), "substeps": 1})

"""Finds the grid's nodes that are near a particle, so that a substep stores and visits only those.

Nodes go in blocks, two along each axis. A particle's three nodes an axis then lie in its home block and the next.
Blocks are found through hash tables, whose keys are their packed coordinates. Where particles fill much of the box,
the grid is dense instead: it has every block, and their numbers follow from their places.
"""

from typing import Any

import torch
from torch import Tensor

import difflab as dl
from difflab.language import Static, Value, func, ti

MAX_CELLS = {2: 16384, 3: 1024}  # along an axis; a key has 30 bits
WORTH_SORTING = 2**16  # particles
_MOST_DENSE_NODES = 3  # for each particle
_PROBES = 64  # a table that needs more counts as full
_ESCAPED = (
    "a particle's 'x' was about to leave the unit box at over a cell a substep. "
    "Use more substeps, or smaller speeds and forces."
)
_ALARMS = {"escaped": (_ESCAPED, "x")}


@func
def packed(block: Value) -> Value:
    key = 1  # so that 0 is an empty slot
    for axis in ti.static(range(block.n)):
        key += block[axis] << (30 // block.n * axis)
    return key


@func
def unpacked(key: Value, dimension: Static) -> Value:
    bits = ti.static(30 // dimension)
    return ti.Vector([((key - 1) >> (bits * axis)) & (2**bits - 1) for axis in ti.static(range(dimension))])


@func
def corner(number: Value, dimension: Static) -> Value:
    """The corners of a unit square or cube, numbered in binary."""
    return ti.Vector([(number >> axis) & 1 for axis in ti.static(range(dimension))])


@func
def first_slot(table: dl.Frame, key: Value) -> Value:
    mixed = ti.cast(key, ti.u32) * ti.u32(2654435761)  # Knuth's multiplicative hash
    return ti.cast((ti.cast(mixed, ti.u64) * ti.cast(table.shape[0] - _PROBES, ti.u64)) >> 32, int)


@func
def find(table: dl.Frame, key: Value) -> Value:
    """The key's slot if it is in the table, and otherwise some other."""
    slot = first_slot(table, key)
    while table[slot] > key and slot < table.shape[0] - 1:
        slot += 1
    return slot


@func
def insert(now: dl.Frame, table: dl.Frame, new_key: Value) -> None:
    """Ordered hashing (Amble and Knuth, 1974): the larger key keeps a slot, which threads can agree on atomically."""
    key, slot = new_key, first_slot(table, new_key)
    last = slot + _PROBES
    while key != 0 and slot < last:
        held = table[slot]
        if held < key:
            held = ti.atomic_max(table[slot], key)
        key = ti.select(held == key, 0, ti.min(held, key))
        slot += 1
    if key != 0:
        now.crowded = 1


@func
def home_place(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    """In blocks. Block 0 starts at node -2. The clamp follows the cast, which may be of NaN."""
    return ti.min(ti.max(ti.cast(now.x[i] * p.cells + 1.5, int), 0), p.cells + 1) >> 1


@func
def note_escape(now: dl.Frame, p: dl.Frame, i: Value) -> None:
    x, travel = now.x[i], p.dt * now.v[i]
    ahead = ti.select(abs(travel) * p.cells > 1, x + travel, x)  # so fast that it could jump the wall's nodes
    if not (ti.min(x, ahead).min() >= 0 and ti.max(x, ahead).max() <= 1):
        now.escaped = 1


@dl.bookkeeping(check_indices=False)
def find_escaped(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    note_escape(now, p, i)


@dl.bookkeeping(check_indices=False)
def find_key(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    note_escape(now, p, i)
    now.home[i] = packed(home_place(now, p, i))


@dl.bookkeeping(check_indices=False, in_any_order=True)
def claim_blocks(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    """A CPU runs this on one thread, so it leaves a block to the particle before, if that has the same."""
    key = now.home[i]
    if (i == 0 or key != now.home[i - 1]) and now.home_keys[find(now.home_keys, key)] != key:
        insert(now, now.home_keys, key)
        for k in range(2**p.dimension):
            insert(now, now.keys, key + packed(corner(k, p.dimension)) - 1)


@dl.bookkeeping(check_indices=False, in_any_order=True)
def number_blocks(now: dl.Frame, next: dl.Frame, p: dl.Frame, slot: int) -> None:
    if now.keys[slot] != 0:
        block = ti.atomic_add(now.blocks, 1)
        if block < now.key.shape[0]:
            now.numbers[slot], now.key[block] = block, now.keys[slot]


@dl.bookkeeping(check_indices=False)
def count_nodes(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    room = now.key.shape[0]
    now.blocks_needed = ti.max(now.blocks, now.crowded * (room + 1))  # a full table asks for more room too
    now.blocks = ti.min(now.blocks, room)
    now.nodes = now.blocks * 2**p.dimension


@dl.bookkeeping(check_indices=False)
def link_blocks(now: dl.Frame, next: dl.Frame, p: dl.Frame, block: int) -> None:
    """Note the first node of each block that a particle at home in this one reaches."""
    key = now.key[block]
    if now.home_keys[find(now.home_keys, key)] == key:
        for k in range(2**p.dimension):
            neighbour = now.numbers[find(now.keys, key + packed(corner(k, p.dimension)) - 1)]
            now.reach[block * 2**p.dimension + k] = neighbour * 2**p.dimension


@dl.bookkeeping(check_indices=False)
def find_home(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    now.home[i] = now.numbers[find(now.keys, now.home[i])]


def _dense_side(cells: Any) -> Any:
    """In blocks, for Python's numbers and a stage's alike."""
    return (cells + 5) >> 1


@func
def dense_strides(p: dl.Frame) -> Value:
    """Between the numbers of neighbouring blocks."""
    side = _dense_side(p.cells)
    return ti.Vector([side ** (p.dimension - 1 - axis) for axis in ti.static(range(p.dimension))])


@func
def origin(now: dl.Frame, p: dl.Frame, block: Value) -> Value:
    """Where a block's first node is, in cells."""
    if ti.static(p.is_dense):
        rest, strides = ti.cast(block, ti.u32), ti.cast(dense_strides(p), ti.u32)  # which divide more quickly
        place = ti.Vector.zero(int, p.dimension)
        for axis in ti.static(range(p.dimension)):
            count = rest // strides[axis]
            place[axis], rest = ti.cast(count, int), rest - count * strides[axis]
        return 2 * place - 2
    else:
        return 2 * unpacked(now.key[block], p.dimension) - 2


@func
def home_of(now: dl.Frame, p: dl.Frame, i: Value) -> Value:
    """The `origin` of a particle's home block, and the first node of each block that it reaches."""
    corners = ti.static(2**p.dimension)
    if ti.static(p.is_dense):
        place, strides = home_place(now, p, i), dense_strides(p)
        blocks = ti.Vector([(place + corner(k, p.dimension)).dot(strides) for k in ti.static(range(corners))])
        return 2 * place - 2, corners * blocks
    else:
        block = now.home[i]
        return origin(now, p, block), ti.Vector([now.reach[block * corners + k] for k in ti.static(range(corners))])


@func
def place_of(now: dl.Frame, p: dl.Frame, node: Value) -> Value:
    return origin(now, p, node >> p.dimension) + corner(node, p.dimension)


def dense_blocks(particles: int, dimension: int, cells: int) -> int | None:
    """How many a dense grid has, if that is the quicker."""
    blocks: int = _dense_side(cells) ** dimension
    return blocks if blocks * 2**dimension <= _MOST_DENSE_NODES * particles else None


def dense_step(particles: int, cells: int) -> dl.Step:
    return dl.Step([find_escaped.over(particles).bind(cells=cells)], scratch={"escaped": dl.integers()}, alarms=_ALARMS)


def step(particles: int, blocks: Any, dimension: int, cells: int) -> dl.Step:
    """`blocks` is the capacity that `blocks_needed` counts."""
    slots = 2 * blocks + _PROBES
    stages = [
        find_key.over(particles).bind(cells=cells),
        claim_blocks.over(particles),
        number_blocks.over(slots),
        count_nodes.over(),
        link_blocks.over(blocks, count="blocks"),
        find_home.over(particles),
    ]
    shapes: dict[str, tuple[Any, ...]] = {"home": (particles,), "key": (blocks,), "reach": (blocks * 2**dimension,)}
    shapes |= dict.fromkeys(("home_keys", "keys", "numbers"), (slots,))
    shapes |= dict.fromkeys(("blocks", "nodes", "escaped", "crowded"), ())
    scratch = {name: dl.integers(*shape) for name, shape in shapes.items()}
    return dl.Step(stages, scratch=scratch, alarms=_ALARMS)


def _homes(x: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """The number of each particle's home block in a dense grid; and that grid's strides, and last its size."""
    strides = (cells // 2 + 3) ** torch.arange(x.shape[2] + 1, device=x.device)
    return ((x.detach() * cells + 1.5).long().clamp(0, cells + 1) // 2 * strides[:-1]).sum(2), strides


def keys_to_sort_by(x: Tensor, cells: int) -> Tensor | None:
    """None if the grid fits in the cache anyway, or if most particles are already near the one before."""
    if x.shape[1] < WORTH_SORTING:
        return None
    is_far = x.detach().diff(dim=1).abs().amax(2) > 4 / cells
    return _homes(x, cells)[0] if 2 * is_far.sum() > is_far.numel() else None


def blocks_in_use(x: Tensor, cells: int) -> int:
    """The most that any environment of `x`, (batch, particles, dimension), needs."""
    (batch, _, dimension), (homes, strides) = x.shape, _homes(x, cells)
    homes = (homes + strides[-1] * torch.arange(batch, device=x.device)[:, None]).unique()
    corners = torch.cartesian_prod(*[torch.arange(2, device=x.device)] * dimension)
    blocks = (homes[:, None] + (corners * strides[:-1]).sum(1)).unique()
    return int((blocks // strides[-1]).bincount(minlength=1).max())

"""Finds the grid's nodes that are near a particle, so that a substep stores and visits only those.

Nodes go in blocks, two along each axis. A particle's three nodes an axis then lie in its home block and the next.
Blocks are found through hash tables, whose keys are their packed coordinates.
"""

import dataclasses
import math
from collections.abc import Callable

import torch
from torch import Tensor

import difflab as dl
from difflab.engine.backend.language import Static, Value, func, ti
from difflab.engine.execution.executors import Executor
from difflab.engine.model.program import Scratch
from difflab.engine.model.stages import Sweep

MAX_CELLS = {2: 16384, 3: 1024}  # along an axis; a key has 30 bits
CROWDED = "crowded"
_PROBES = 64  # a table that needs more counts as full
_GROWTH = 1.2  # from one capacity to the next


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


@dl.bookkeeping(check_indices=False)
def claim_blocks(now: dl.Frame, next: dl.Frame, p: dl.Frame, i: int) -> None:
    x, travel = now.x[i], p.dt * now.v[i]
    ahead = ti.select(abs(travel) * p.cells > 1, x + travel, x)  # so fast that it could jump the wall's nodes
    if not (ti.min(x, ahead).min() >= 0 and ti.max(x, ahead).max() <= 1):
        now.escaped = 1
    # Block 0 starts at node -2. The clamp follows the cast, which may be of NaN.
    key = packed(ti.min(ti.max(ti.cast(x * p.cells + 1.5, int), 0), p.cells + 1) >> 1)
    now.home[i] = key
    if now.home_keys[find(now.home_keys, key)] != key:
        insert(now, now.home_keys, key)
        for k in range(2**x.n):
            insert(now, now.keys, key + packed(corner(k, x.n)) - 1)


@dl.bookkeeping(check_indices=False)
def number_blocks(now: dl.Frame, next: dl.Frame, p: dl.Frame, slot: int) -> None:
    if now.keys[slot] != 0:
        block = ti.atomic_add(now.blocks, 1)
        if block < now.key.shape[0]:
            now.numbers[slot], now.key[block] = block, now.keys[slot]
        else:
            now.crowded = 1


@dl.bookkeeping(check_indices=False)
def count_nodes(now: dl.Frame, next: dl.Frame, p: dl.Frame) -> None:
    now.blocks = ti.min(now.blocks, now.key.shape[0])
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


@func
def origin(now: dl.Frame, p: dl.Frame, block: Value) -> Value:
    """Where a block's first node is, in cells."""
    return 2 * unpacked(now.key[block], p.dimension) - 2


@func
def place_of(now: dl.Frame, p: dl.Frame, node: Value) -> Value:
    return origin(now, p, node >> p.dimension) + corner(node, p.dimension)


def sweeps(particles: int, blocks: int) -> list[Sweep]:
    return [
        claim_blocks.over(particles),
        number_blocks.over(_slots(blocks)),
        count_nodes.over(),
        link_blocks.over(blocks, count="blocks"),
        find_home.over(particles),
    ]


def scratch(particles: int, blocks: int, dimension: int) -> list[Scratch]:
    shapes: dict[str, tuple[int, ...]] = {"home": (particles,), "key": (blocks,), "reach": (blocks * 2**dimension,)}
    shapes |= dict.fromkeys(("home_keys", "keys", "numbers"), (_slots(blocks),))
    shapes |= dict.fromkeys(("blocks", "nodes", "escaped", CROWDED), ())
    return [Scratch(name, shape, is_integer=True) for name, shape in shapes.items()]


def _slots(blocks: int) -> int:
    return 2 * blocks + _PROBES


def blocks_in_use(x: Tensor, cells: int) -> int:
    """The most that any environment of `x`, (batch, particles, dimension), needs."""
    batch, _, dimension = x.shape
    side = cells // 2 + 3
    strides = side ** torch.arange(dimension + 1, device=x.device)
    homes = ((x.detach() * cells + 1.5).long().clamp(0, cells + 1) // 2 * strides[:-1]).sum(2)
    homes = (homes + strides[-1] * torch.arange(batch, device=x.device)[:, None]).unique()
    corners = torch.cartesian_prod(*[torch.arange(2, device=x.device)] * dimension)
    blocks = (homes[:, None] + (corners * strides[:-1]).sum(1)).unique()
    return int((blocks // strides[-1]).bincount(minlength=1).max())


@dataclasses.dataclass
class GrowingExecutor:
    """Runs with room for some more blocks than the start needs, and repeats a launch that outgrows it."""

    build: Callable[[int], Executor]
    blocks: int

    def __post_init__(self) -> None:
        self._latest = self._grown()
        self._by_clock: dict[int, Executor] = {}  # a checkpointed segment must come out in the same shapes again
        self.bytes_per_step, self.longest_launch = self._latest.bytes_per_step, self._latest.longest_launch

    def advance(self, state: dl.State, actions: Tensor, every: int) -> dict[str, Tensor]:
        while True:
            try:
                return self._by_clock.setdefault(state.clock, self._latest).advance(state, actions, every)
            except dl.SimulationError as error:
                if error.field != CROWDED:
                    raise
            self._by_clock[state.clock] = self._latest = self._grown()

    def _grown(self) -> Executor:
        # Few different capacities, since each is a program that the process remembers.
        self.blocks = math.ceil(_GROWTH ** math.ceil(math.log(_GROWTH * self.blocks + 32, _GROWTH)))
        return self.build(self.blocks)

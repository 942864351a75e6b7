"""How large tiles should be."""

import math
from dataclasses import dataclass

from daskrig._tiles.grid import Grid, Shape

MIB = 1 << 20
TILE_BYTES = 4 * MIB  # larger tiles run no faster, and miss the processor's caches
IDLE_WORKER_BYTES = 150 * MIB
WORKING_COPIES = 16  # of the block, as float64, that a function may hold at once
TILES_PER_THREAD = 4
SPARSE_TILES = 256  # with `where`, so that they follow the mask's outline
CUTS_PER_TILE = 6  # in a narrower tile, the cost of its cuts adds over a sixth
ROW_BYTES = 4096  # starting on a new row of a plain file costs as much as processing this


@dataclass(frozen=True, slots=True)
class Load:
    """What the sources hold for each position on the tiled axes."""

    values: int
    bytes: int
    unit: Shape  # the storage's chunks
    rows_along: int | None = None  # the tiled axis along which a plain file is contiguous
    is_sparse: bool = False  # `where` will skip tiles, so small ones save work


@dataclass(frozen=True, slots=True)
class Room:
    """What the workers offer."""

    memory: int  # of one worker
    threads: int  # of one worker
    slots: int  # threads in all

    @property
    def cache_bytes(self) -> int:
        return min(self.memory // 8, 512 * MIB)

    @property
    def block_bytes(self) -> int:
        free = self.memory - self.cache_bytes - IDLE_WORKER_BYTES
        return max(free, self.memory // 8) // self.threads // WORKING_COPIES


def largest_block(load: Load, room: Room) -> int:
    """How many positions on the tiled axes a block may have."""
    return room.block_bytes // max(8 * load.values, load.bytes)


def choose_size(extent: Shape, halo: Shape, load: Load, room: Room, uncut: Shape = ()) -> Shape:
    """Halve the whole array until its tiles fit in memory, are many enough, and run fast.

    Chunks are cut only for the first two reasons. The tiled axes `uncut` never are.
    """
    size = [max(1, n) for n in extent]
    if not all(extent):
        return tuple(size)
    # A cut across an axis costs a halo on both sides, and on a plain file a seek for each row.
    costs = [2.0 * width + 1 for width in halo]
    if load.rows_along is not None and not load.is_sparse:
        costs[load.rows_along] += ROW_BYTES / max(1, load.bytes)
    while True:
        grid = Grid(extent, tuple(size), halo)
        cut_chunks = True
        if math.prod(grid.block) > largest_block(load, room):
            floors = [width // 2 for width in halo]
        elif len(grid) < TILES_PER_THREAD * room.slots:
            floors = list(halo)
        elif math.prod(size) * max(4 * load.values, load.bytes) > TILE_BYTES:
            floors = [int(CUTS_PER_TILE * cost) for cost in costs]
            cut_chunks = False
        elif load.is_sparse and len(grid) < SPARSE_TILES:
            floors = [max(32, int(CUTS_PER_TILE * cost)) for cost in costs]
            cut_chunks = False
        else:
            return grid.size
        halves = [_half(n, chunk) for n, chunk in zip(size, load.unit, strict=True)]
        choices = [
            (size[axis] > load.unit[axis], size[axis] / costs[axis], -axis)
            for axis, half in enumerate(halves)
            if axis not in uncut
            and floors[axis] <= half < size[axis]
            and (cut_chunks or size[axis] > load.unit[axis])
        ]
        if not choices:
            return grid.size
        axis = -max(choices)[2]
        size[axis] = halves[axis]


def _half(length: int, chunk: int) -> int:
    step = chunk if length > chunk else 1
    return -(-length // (2 * step)) * step


def smaller_size(grid: Grid) -> Shape:
    """A size whose blocks need at most a quarter of the memory, if the halo leaves room."""
    size = list(grid.size)
    while max(size) > 1:
        size[size.index(max(size))] = -(-max(size) // 2)
        if 4 * math.prod(Grid(grid.extent, tuple(size), grid.halo).block) <= math.prod(grid.block):
            break
    return tuple(size)

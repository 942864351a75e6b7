"""How large tiles should be."""

import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from daskrig._dispatch.dispatcher import Dispatcher
from daskrig._errors import ConfigError
from daskrig._plain_data import PlainData
from daskrig._tiles.axes import Axes
from daskrig._tiles.formats.npy import NpyOutput
from daskrig._tiles.formats.output import Destination
from daskrig._tiles.formats.source import Source
from daskrig._tiles.grid import Grid, Shape, pick, round_up
from daskrig._tiles.worker.work import WORKING_COPIES

MOST_TILES = 10_000_000
MIB = 1 << 20
ASSUMED_MEMORY = 2048 * MIB  # of a worker that has no limit
TILE_BYTES = 4 * MIB  # larger tiles run no faster, and miss the processor's caches
IDLE_WORKER_BYTES = 150 * MIB
TILES_PER_THREAD = 4
SPARSE_TILES = 256  # with `where`, so that they follow the mask's outline
CUTS_PER_TILE = 6  # in a narrower tile, the cost of its cuts adds over a sixth
HALOS_PER_TILE = 24  # in a narrower one, the halo on both sides adds over a twelfth to the work
ROW_BYTES = 4096  # starting on a new row of a plain file costs as much as processing this


class Footprint(PlainData):
    """What the sources hold for each position on the tiled axes."""

    values: int
    bytes: int
    unit: Shape  # the storage's chunks
    rows_along: int | None = None  # the tiled axis along which a plain file is contiguous
    is_sparse: bool = False  # `where` will skip tiles, so small ones save work

    @classmethod
    def of(
        cls,
        sources: Sequence[Source],
        outputs: Sequence[Destination],
        tiled: Axes,
        grid: Grid,
        is_sparse: bool,
    ) -> "Footprint":
        units = []
        rows = []
        values = 0
        size = 0
        for output in outputs:
            unit = output.unit
            if output.shape is not None:
                positions = tiled.require(output.name, output.shape, grid.result_extents())
                unit = unit and pick(unit, positions)
            if unit:  # The fewest pixels of the source that give whole chunks.
                units.append(tuple(each.numerator for each in map(Fraction, unit, grid.scales)))
        for source in sources:
            depth = math.prod(n for axis, n in enumerate(source.shape) if axis not in source.axes)
            values += depth
            size += depth * source.dtype.itemsize
            if source.chunks:
                units.append(pick(source.chunks, source.axes))
            if source.rows_along in source.axes:
                rows.append(source.axes.index(source.rows_along))
        # Results that are staged in a plain file will most likely keep the source's last axis.
        if (
            any(isinstance(each, NpyOutput) for each in outputs)
            and tiled.ndim - 1 in tiled.positions
        ):
            rows.append(tiled.positions.index(tiled.ndim - 1))
        unit = units[0] if units else (1,) * len(grid.extent)
        values = math.ceil(max(1, values) * max(1, math.prod(grid.scales)))
        return cls(values, size or 8, unit, rows[0] if rows else None, is_sparse)


class Capacity(PlainData):
    """What the workers offer."""

    memory: int  # of one worker
    threads: int  # of one worker
    slots: int  # threads in all

    @classmethod
    def of(cls, dispatcher: Dispatcher) -> "Capacity":
        workers = dispatcher.workers()
        limits = [worker.memory for worker in workers if worker.memory]
        return cls(
            memory=min(limits, default=dispatcher.spec.memory or ASSUMED_MEMORY),
            threads=max((worker.threads for worker in workers), default=dispatcher.spec.threads),
            slots=max(1, dispatcher.slots()),
        )

    @property
    def cache_bytes(self) -> int:
        return min(self.memory // 8, 512 * MIB)

    @property
    def block_bytes(self) -> int:
        free = self.memory - self.cache_bytes - IDLE_WORKER_BYTES
        return max(free, self.memory // 8) // self.threads // WORKING_COPIES


def largest_block(footprint: Footprint, capacity: Capacity) -> int:
    """How many positions on the tiled axes a block may have."""
    return capacity.block_bytes // max(8 * footprint.values, footprint.bytes)


def choose_size(
    extent: Shape, halo: Shape, footprint: Footprint, capacity: Capacity, uncut: Shape = ()
) -> Shape:
    """Halve the whole array until its tiles fit in memory, are many enough, and run fast.

    Chunks are cut only for the first two reasons. The tiled axes `uncut` never are.
    """
    size = [max(1, n) for n in extent]
    if not all(extent):
        return tuple(size)
    # A cut across an axis costs a halo on both sides, and on a plain file a seek for each row.
    costs = [2.0 * width + 1 for width in halo]
    if footprint.rows_along is not None and not footprint.is_sparse:
        costs[footprint.rows_along] += ROW_BYTES / max(1, footprint.bytes)
    cheap = [int(CUTS_PER_TILE * cost) for cost in costs]
    while True:
        grid = Grid(extent, tuple(size), halo)
        cut_chunks = True
        if math.prod(grid.block) > largest_block(footprint, capacity):
            floors = [width // 2 for width in halo]
        elif len(grid) < TILES_PER_THREAD * capacity.slots:
            floors = list(halo)
        elif math.prod(size) * max(4 * footprint.values, footprint.bytes) > TILE_BYTES:
            floors = [max(n, HALOS_PER_TILE * width) for n, width in zip(cheap, halo, strict=True)]
            cut_chunks = False
        elif footprint.is_sparse and len(grid) < SPARSE_TILES:
            floors = [max(32, n) for n in cheap]
            cut_chunks = False
        else:
            return grid.size
        halves = [_half(n, chunk) for n, chunk in zip(size, footprint.unit, strict=True)]
        choices = [
            (size[axis] > footprint.unit[axis], size[axis] / costs[axis], -axis)
            for axis, half in enumerate(halves)
            if axis not in uncut
            and floors[axis] <= half < size[axis]
            and (cut_chunks or size[axis] > footprint.unit[axis])
        ]
        if not choices:
            return grid.size
        axis = -max(choices)[2]
        size[axis] = halves[axis]


def cut(grid: Grid, size: Shape) -> Grid:
    """The grid with tiles of about this size: in whole steps, and no larger than the array."""
    extent = grid.extent
    fitted = map(min, extent, map(round_up, size, grid.steps)) if all(extent) else grid.size
    grid = replace(grid, size=tuple(fitted))
    if (count := math.prod(grid.counts)) > MOST_TILES:
        raise ConfigError(
            f"size={size} cuts {extent} into {count:,} tiles, and the limit is {MOST_TILES:,}. "
            "Give a larger `size`."
        )
    return grid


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

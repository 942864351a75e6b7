"""Decoding each chunk once, though the halos of several tiles reach into it.

Each worker walks through neighbouring tiles, and keeps what the tiles after them will need.
"""

import itertools
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from daskrig._tiles.description import Array, Reader
from daskrig._tiles.grid import Grid, Shape, Window, cells, lengths, overlap, within
from daskrig._tiles.results import native
from daskrig._tiles.sizing import Load
from daskrig._tiles.source import Source

SMALLEST_CELL = 16384  # elements; tiny chunks are kept in groups
LARGEST_READ = 1 << 20  # elements; libraries hold several copies of what they are asked for

Piece = tuple[Window, Array]  # a chunk or a part of it, and where that lies


class ChunkCache:
    """Reads windows through `read`, which it asks only for whole chunks."""

    def __init__(self, read: Reader, shape: Shape, chunks: Shape, capacity: int) -> None:
        self._read = read
        self._shape = shape
        self._cell = _group(chunks, shape)
        self._capacity = capacity  # in elements
        self._kept: OrderedDict[Shape, Piece] = OrderedDict()
        self._used = 0
        self._lock = threading.Lock()

    def __call__(self, window: Window, later: Sequence[Window]) -> Array:
        """Read `window`. Of its chunks, keep only what lies in the windows `later`."""
        box = cells(window, self._cell)
        if not math.prod(lengths(window)) or math.prod(lengths(self._span(box))) > self._capacity:
            return self._read(window)
        block: Any = None
        for place, (span, data) in self._pieces(box, window):
            if block is None:
                block = np.empty(lengths(window), native(data.dtype))
            if hasattr(data, "mask"):
                block = np.ma.asanyarray(block)
            shared = overlap(span, window)
            block[within(shared, window)] = data[within(shared, span)]
            self._keep(place, _trimmed(span, data, later))
        return block  # type: ignore[no-any-return]

    def _pieces(self, box: list[range], window: Window) -> Iterator[tuple[Shape, Piece]]:
        with self._lock:
            held = {place: self._kept.get(place) for place in itertools.product(*box)}
        missing = set(held)
        for place, piece in held.items():
            if piece and overlap(piece[0], window) == overlap(self._chunk(place), window):
                missing.remove(place)
                yield place, piece
        del held
        for part in _boxes(missing, LARGEST_READ // math.prod(self._cell)):
            span = self._span(part)
            data = self._read(span)
            for place in itertools.product(*part):
                chunk = self._chunk(place)
                yield place, (chunk, data[within(chunk, span)])

    def _keep(self, place: Shape, piece: Piece | None) -> None:
        with self._lock:
            if place in self._kept:
                self._used -= self._kept.pop(place)[1].size
            if piece is not None:
                self._kept[place] = piece
                self._used += piece[1].size
            while self._used > self._capacity:
                self._used -= self._kept.popitem(last=False)[1][1].size

    def _chunk(self, place: Shape) -> Window:
        return self._span([range(n, n + 1) for n in place])

    def _span(self, box: list[range]) -> Window:
        return tuple(
            slice(side.start * cell, min(n, side.stop * cell))
            for side, cell, n in zip(box, self._cell, self._shape, strict=True)
        )


def _trimmed(span: Window, data: Array, later: Sequence[Window]) -> Piece | None:
    """The smallest box of a piece that holds all that it shares with the windows `later`."""
    parts = [part for window in later if all(lengths(part := overlap(span, window)))]
    if not parts:
        return None
    box = tuple(
        slice(min(side.start for side in sides), max(side.stop for side in sides))
        for sides in zip(*parts, strict=True)
    )
    if box == span and data.base is None:
        return span, data
    return box, data[within(box, span)].copy()  # a view would keep all that was read alive


def cache_capacity(source: Source, axes: Shape, grid: Grid, budget: int) -> int:
    """How many elements of a source are worth keeping: none, unless tiles share chunks."""
    if source.chunks is None:
        return 0
    if not any(grid.halo) and grid.aligned_with(tuple(source.chunks[axis] for axis in axes)):
        return 0
    # The walk is done with a chunk once it has passed the next row of tiles.
    outer = next((number for number, count in enumerate(grid.counts) if count > 1), 0)
    row = list(source.shape)
    chunk = _group(source.chunks, source.shape)[axes[outer]]
    row[axes[outer]] = min(grid.extent[outer], grid.block[outer] + 2 * chunk)
    return min(math.prod(row), budget // max(1, source.dtype.itemsize))


def _group(chunks: Shape, shape: Shape) -> Shape:
    cell = list(chunks)
    while math.prod(cell) < SMALLEST_CELL:
        short = [axis for axis, n in enumerate(shape) if cell[axis] < n]
        if not short:
            break
        cell[min(short, key=cell.__getitem__)] *= 2
    return tuple(cell)


def _boxes(places: set[Shape], most: int) -> Iterator[list[range]]:
    """Cover `places` with few boxes, because each call to a library has its cost."""
    if not places:
        return
    box = [range(min(side), max(side) + 1) for side in zip(*places, strict=True)]
    if len(places) == math.prod(map(len, box)) <= max(1, most):
        yield box
        return
    axis = next(axis for axis, side in enumerate(box) if len(side) > 1)
    first = {place for place in places if place[axis] < box[axis][len(box[axis]) // 2]}
    yield from _boxes(first, most)
    yield from _boxes(places - first, most)


def walk(grid: Grid, indices: Sequence[int], load: Load, cache_bytes: int) -> list[int]:
    """Order tiles row by row, in bands so narrow that a row's chunks last until the next row."""
    if len(grid.extent) == 1:
        return list(indices)
    sides = zip(grid.extent[:-1], grid.size, grid.halo, load.unit, strict=False)
    around = math.prod(
        min(n, step + 2 * chunk * -(-halo // chunk)) for n, step, halo, chunk in sides
    )
    columns = cache_bytes // max(1, around * load.bytes) - 2 * load.unit[-1]
    band = max(1, max(columns, load.unit[-1]) // grid.size[-1])
    chosen = np.asarray(indices, dtype=np.int64)
    order: list[int] = chosen[np.argsort(chosen % grid.counts[-1] // band, kind="stable")].tolist()
    return order


class Lanes:
    """Cuts a walk into a stretch for each thread, and feeds each as fast as it finishes tiles.

    A lane that runs out takes over the far half of the longest.
    """

    def __init__(self, order: Sequence[int], count: int) -> None:
        self._order = order
        ends = [len(order) * lane // count for lane in range(count + 1)]
        self._left = [range(ends[lane], ends[lane + 1]) for lane in range(count)]
        self._hungry: deque[int] = deque()
        self._lane_of: dict[int, int] = {}

    def __iter__(self) -> Iterator[int]:
        turn = 0
        for _ in self._order:
            if self._hungry:
                lane = self._hungry.popleft()
            else:
                lane = turn
                turn = (turn + 1) % len(self._left)
            if not self._left[lane]:
                longest = max(range(len(self._left)), key=lambda each: len(self._left[each]))
                stretch = self._left[longest]
                half = len(stretch) // 2
                self._left[longest] = stretch[:half]
                self._left[lane] = stretch[half:]
            index = self._order[self._left[lane][0]]
            self._left[lane] = self._left[lane][1:]
            self._lane_of[index] = lane
            yield index

    def lane_of(self, index: int) -> int:
        return self._lane_of[index]

    def finished(self, index: int) -> None:
        self._hungry.append(self._lane_of.pop(index))

"""Decoded chunks, kept so that the halos of neighbouring tiles don't decode them again."""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator

import numpy as np

from daskrig._tiles.grid import Grid, Shape, Window, cells, lengths, within
from daskrig._tiles.results import Array, native
from daskrig._tiles.source import Source

SMALLEST_CELL = 16384  # elements; tiny chunks are kept in groups


class ChunkCache:
    """Reads windows through `read`, which it asks only for whole chunks that it doesn't have."""

    def __init__(
        self, read: Callable[[Window], Array], shape: Shape, chunks: Shape, capacity: int
    ) -> None:
        self._read = read
        self._shape = shape
        self._cell = _group(chunks, shape)
        self._capacity = capacity  # in elements
        self._kept: OrderedDict[Shape, Array] = OrderedDict()
        self._used = 0
        self._lock = threading.Lock()

    def __call__(self, window: Window) -> Array:
        box = cells(window, self._cell)
        needed = math.prod(lengths(self._span(box)))
        if not math.prod(lengths(window)) or needed > self._capacity:
            return self._read(window)
        positions = list(itertools.product(*box))
        with self._lock:
            found = {place: self._kept[place] for place in positions if place in self._kept}
            for place in found:
                self._kept.move_to_end(place)
            self._evict(needed - sum(chunk.size for chunk in found.values()))
        for missing in _missing_boxes(box, set(found)):
            found.update(self._fetch(missing))
        empty = np.ma.empty if any(hasattr(each, "mask") for each in found.values()) else np.empty
        block: Array = empty(lengths(window), native(found[positions[0]].dtype))
        for place, chunk in found.items():
            span = self._span([range(n, n + 1) for n in place])
            shared = tuple(
                slice(max(a.start, b.start), min(a.stop, b.stop))
                for a, b in zip(span, window, strict=True)
            )
            block[within(shared, window)] = chunk[within(shared, span)]
        return block

    def _fetch(self, box: list[range]) -> dict[Shape, Array]:
        span = self._span(box)
        data = self._read(span)
        chunks = {
            # Copied, because a view would keep the whole box alive.
            place: data[within(self._span([range(n, n + 1) for n in place]), span)].copy()
            for place in itertools.product(*box)
        }
        with self._lock:
            for place, chunk in chunks.items():
                if place not in self._kept:
                    self._kept[place] = chunk
                    self._used += chunk.size
            self._evict(0)
        return chunks

    def _evict(self, room: int) -> None:
        while self._kept and self._used + room > self._capacity:
            self._used -= self._kept.popitem(last=False)[1].size

    def _span(self, box: list[range]) -> Window:
        return tuple(
            slice(side.start * cell, min(n, side.stop * cell))
            for side, cell, n in zip(box, self._cell, self._shape, strict=True)
        )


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
    row[axes[outer]] = min(grid.extent[outer], grid.block[outer] + 3 * chunk)
    return min(math.prod(row), budget // max(1, source.dtype.itemsize))


def _group(chunks: Shape, shape: Shape) -> Shape:
    cell = list(chunks)
    while math.prod(cell) < SMALLEST_CELL:
        short = [axis for axis, n in enumerate(shape) if cell[axis] < n]
        if not short:
            break
        cell[min(short, key=cell.__getitem__)] *= 2
    return tuple(cell)


def _missing_boxes(box: list[range], have: set[Shape]) -> Iterator[list[range]]:
    """Cover what is missing with few boxes, because each call to a library has its cost."""
    missing = [place for place in itertools.product(*box) if place not in have]
    if not missing:
        return
    box = [range(min(side), max(side) + 1) for side in zip(*missing, strict=True)]
    if len(missing) == math.prod(map(len, box)):
        yield box
        return
    axis = next(axis for axis, side in enumerate(box) if len(side) > 1)
    middle = len(box[axis]) // 2
    for half in (box[axis][:middle], box[axis][middle:]):
        yield from _missing_boxes([*box[:axis], half, *box[axis + 1 :]], have)

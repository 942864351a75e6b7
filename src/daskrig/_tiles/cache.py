"""Decoding each chunk once, though the halos of several tiles reach into it.

Each worker walks through neighbouring tiles, and keeps what the tiles after them will need.
"""

import itertools
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Iterator, Sequence

import numpy as np

from daskrig._tiles.grid import Grid, Shape, Window, cells, lengths, overlap, within
from daskrig._tiles.results import Array, native
from daskrig._tiles.sizing import Load
from daskrig._tiles.source import Reader, Source

SMALLEST_CELL = 16384  # elements; tiny chunks are kept in groups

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
        wanted = {place: overlap(self._chunk(place), window) for place in itertools.product(*box)}
        with self._lock:
            held = {place: self._kept[place] for place in wanted if place in self._kept}
        found = {
            place: (span, data)
            for place, (span, data) in held.items()
            if overlap(span, wanted[place]) == wanted[place]
        }
        for missing in _missing_boxes(box, set(found)):
            span = self._span(missing)
            data = self._read(span)
            for place in itertools.product(*missing):
                found[place] = self._chunk(place), data[within(self._chunk(place), span)]
        arrays = [data for _, data in found.values()]
        empty = np.ma.empty if any(hasattr(data, "mask") for data in arrays) else np.empty
        block: Array = empty(lengths(window), native(arrays[0].dtype))
        for place, (span, data) in found.items():
            block[within(wanted[place], window)] = data[within(wanted[place], span)]
            self._keep(place, _trimmed(span, data, later))
        return block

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
                lane, turn = turn, (turn + 1) % len(self._left)
            if not self._left[lane]:
                longest = max(range(len(self._left)), key=lambda each: len(self._left[each]))
                stretch = self._left[longest]
                half = len(stretch) // 2
                self._left[longest], self._left[lane] = stretch[:half], stretch[half:]
            index = self._order[self._left[lane][0]]
            self._left[lane] = self._left[lane][1:]
            self._lane_of[index] = lane
            yield index

    def lane_of(self, index: int) -> int:
        return self._lane_of[index]

    def finished(self, index: int) -> None:
        self._hungry.append(self._lane_of.pop(index))

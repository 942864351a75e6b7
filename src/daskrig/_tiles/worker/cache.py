"""Decoding each chunk once, though the halos of several tiles reach into it.

Each worker walks through neighbouring tiles, and keeps what the tiles after them will need.
"""

import itertools
import math
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from daskrig._tiles.grid import Array, Reader, Shape, Window, cells, lengths, overlap, within
from daskrig._tiles.results import native

SMALLEST_CELL = 16384  # elements; tiny chunks are kept in groups
LARGEST_READ = 1 << 20  # elements; libraries hold several copies of what they are asked for

Piece = tuple[Window, Array]  # a chunk or a part of it, and where that lies


class ChunkCache:
    """Reads windows through `read`, which it asks only for whole chunks."""

    def __init__(self, read: Reader, shape: Shape, chunks: Shape, capacity: int) -> None:
        self._read = read
        self._shape = shape
        self._cell = grouped(chunks, shape)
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
        for position, (span, data) in self._pieces(box, window):
            if block is None:
                block = np.empty(lengths(window), native(data.dtype))
            if hasattr(data, "mask"):
                block = np.ma.asanyarray(block)
            shared = overlap(span, window)
            block[within(shared, window)] = data[within(shared, span)]
            self._keep(position, _trimmed(span, data, later))
        return block  # type: ignore[no-any-return]

    def _pieces(self, box: list[range], window: Window) -> Iterator[tuple[Shape, Piece]]:
        with self._lock:
            held = {position: self._kept.get(position) for position in itertools.product(*box)}
        missing = set(held)
        for position, piece in held.items():
            if piece and overlap(piece[0], window) == overlap(self._chunk(position), window):
                missing.remove(position)
                yield position, piece
        del held
        for part in _boxes(missing, LARGEST_READ // math.prod(self._cell)):
            span = self._span(part)
            data = self._read(span)
            for position in itertools.product(*part):
                chunk = self._chunk(position)
                yield position, (chunk, data[within(chunk, span)])

    def _keep(self, position: Shape, piece: Piece | None) -> None:
        with self._lock:
            if position in self._kept:
                self._used -= self._kept.pop(position)[1].size
            if piece is not None:
                self._kept[position] = piece
                self._used += piece[1].size
            while self._used > self._capacity:
                self._used -= self._kept.popitem(last=False)[1][1].size

    def _chunk(self, position: Shape) -> Window:
        return self._span([range(n, n + 1) for n in position])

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


def grouped(chunks: Shape, shape: Shape) -> Shape:
    cell = list(chunks)
    while math.prod(cell) < SMALLEST_CELL:
        short = [axis for axis, n in enumerate(shape) if cell[axis] < n]
        if not short:
            break
        cell[min(short, key=cell.__getitem__)] *= 2
    return tuple(cell)


def _boxes(positions: set[Shape], most: int) -> Iterator[list[range]]:
    """Cover `positions` with few boxes, because each call to a library has its cost."""
    if not positions:
        return
    box = [range(min(side), max(side) + 1) for side in zip(*positions, strict=True)]
    if len(positions) == math.prod(map(len, box)) <= max(1, most):
        yield box
        return
    axis = next(axis for axis, side in enumerate(box) if len(side) > 1)
    first = {position for position in positions if position[axis] < box[axis][len(box[axis]) // 2]}
    yield from _boxes(first, most)
    yield from _boxes(positions - first, most)

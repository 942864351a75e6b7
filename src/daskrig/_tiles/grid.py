"""Tiles, and the grid that cuts an array into them."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskrig._plain_data import PlainData

Array = NDArray[Any]
Shape = tuple[int, ...]
Window = tuple[slice, ...]
Reader = Callable[[Window], Array]
Boundary = str | float | None  # what a halo holds beyond the array's edge

SLAB_BYTES = 8 << 20  # how much the driver holds as it goes through a whole array


@dataclass(frozen=True, slots=True)
class Tile:
    """One piece of a tiled array. Each window has one slice for each tiled axis.

    Attributes:
        index: Its position in the grid, counted in C order.
        read: The part of the whole array that its block holds, halo included. With a `boundary`
            it passes the array's edge, and may start below 0.
        write: The part of the result that it fills.
        crop: `write`, as slices of the block. With `combine` it also passes over the untiled
            axes that come first, so that `block[tile.crop]` is the tile without its halo.

    Example:
        >>> def row_numbers(block, tile):
        ...     rows = numpy.arange(tile.read[0].start, tile.read[0].stop)
        ...     return numpy.broadcast_to(rows[:, None], block.shape)
    """

    index: int
    read: Window
    write: Window
    crop: Window

    def __hash__(self) -> int:
        # Slices can't be hashed before Python 3.12.
        return hash((self.index, *((part.start, part.stop) for part in self.read)))


class Grid(PlainData):
    """Tiles of one size that cover `extent`. An empty array has one empty tile."""

    extent: Shape
    size: Shape
    halo: Shape
    boundary: tuple[Boundary, ...] = ()  # for each axis, or empty
    scale: tuple[Fraction, ...] = ()  # likewise. `size` and `halo` are whole `steps`

    @classmethod
    def plain(cls, extent: Shape, size: Sequence[int]) -> "Grid":
        """Cells with no halo, such as a file's chunks."""
        return cls(extent, tuple(size), (0,) * len(extent))

    @property
    def counts(self) -> Shape:
        return tuple(max(1, -(-n // step)) for n, step in zip(self.extent, self.size, strict=True))

    @property
    def block(self) -> Shape:
        """The shape of the largest block."""
        return tuple(
            step + 2 * halo if self.is_padded(axis) else min(self.extent[axis], step + 2 * halo)
            for axis, (step, halo) in enumerate(zip(self.size, self.halo, strict=True))
        )

    @property
    def scales(self) -> tuple[Fraction, ...]:
        return self.scale or (Fraction(1),) * len(self.extent)

    @property
    def steps(self) -> Shape:
        """The fewest pixels of the source that give whole pixels of the result."""
        return tuple(scale.denominator for scale in self.scales)

    def is_padded(self, axis: int) -> bool:
        return bool(self.boundary) and self.boundary[axis] is not None and all(self.extent)

    def wraps(self, axis: int) -> bool:
        return self.is_padded(axis) and self.boundary[axis] == "wrap"

    def __len__(self) -> int:
        return math.prod(self.counts)

    def tile(self, index: int) -> Tile:
        write: Window = ()
        rest = index
        for n, step, count in reversed(list(zip(self.extent, self.size, self.counts, strict=True))):
            rest, position = divmod(rest, count)
            write = (slice(position * step, min(n, (position + 1) * step)), *write)
        return self.around(write, index)

    def writes(self) -> Iterator[Window]:
        return (self.tile(index).write for index in range(len(self)))

    def tile_at(self, spot: Shape) -> Tile:
        return self.tile(next(self.touching(tuple(slice(n, n + 1) for n in spot))))

    def around(self, write: Window, index: int, bounds: Window | None = None) -> Tile:
        """Make a tile of any window, by adding the halo. `bounds` stand for the array's edges."""
        read: list[slice] = []
        for axis, (part, bound) in enumerate(zip(write, bounds or whole(self.extent), strict=True)):
            wide = slice(part.start - self.halo[axis], part.stop + self.halo[axis])
            read += (wide,) if self.is_padded(axis) else overlap((wide,), (bound,))
        return Tile(index, tuple(read), write, within(write, tuple(read)))

    def snapped(self, window: Window) -> Window:
        """Widen a window to whole `steps`."""
        return tuple(
            slice(part.start // step * step, min(n, round_up(part.stop, step)))
            for part, step, n in zip(window, self.steps, self.extent, strict=True)
        )

    def result_extents(self) -> list[Shape]:
        """What the result's may be, the largest first: a function keeps or drops a partial step."""
        exact = [n * scale for n, scale in zip(self.extent, self.scales, strict=True)]
        return list(itertools.product(*(dict.fromkeys([math.ceil(n), int(n)]) for n in exact)))

    def scaled(self, window: Window, result: Shape) -> Window:
        """A window in the pixels of a result of that extent."""
        if not self.scale:
            return window
        parts = []
        for part, scale, n, m in zip(window, self.scale, self.extent, result, strict=True):
            # A window that ends within a step does so as the whole array does.
            stop = part.stop * scale if part.stop % scale.denominator == 0 else None
            stop = m + (part.stop - n) * scale if stop is None else stop
            parts.append(slice(int(part.start * scale), int(stop)))
        return tuple(parts)

    def scaled_tile(self, tile: Tile, result: Shape) -> Tile:
        read = self.scaled(tile.read, result)
        write = self.scaled(tile.write, result)
        return Tile(tile.index, read, write, within(write, read))

    def of_result(self, result: Shape) -> "Grid":
        """The same tiles in a result's pixels. It lacks those at the edge that give no pixel."""
        if not self.scale:
            return self
        size = tuple(math.ceil(n * scale) for n, scale in zip(self.size, self.scale, strict=True))
        halo = tuple(int(n * scale) for n, scale in zip(self.halo, self.scale, strict=True))
        return Grid(result, size, halo, self.boundary)

    def giving_pixels(self, kept: Array, result: Shape | None) -> Array:
        """A boolean for each tile, made false for those that `of_result` lacks."""
        giving = np.zeros_like(kept)
        inside = whole(self.of_result(result).counts if result else kept.shape)
        giving[inside] = kept[inside]
        return giving

    def after(self, tile: Tile) -> list[Window]:
        """Windows that hold all that is read by the tiles which follow `tile` in C order."""
        windows = []
        rest = whole(self.extent)
        for axis, part in enumerate(tile.write):
            if part.stop < self.extent[axis]:
                beyond = slice(part.stop - self.halo[axis], self.extent[axis])
                windows.append((*tile.read[:axis], beyond, *rest[axis + 1 :]))
        return windows

    def touching(self, window: Window) -> Iterator[int]:
        """The indices of the tiles that write any part of `window`."""
        counts = self.counts
        for position in itertools.product(*cells(window, self.size)):
            index = 0
            for n, count in zip(position, counts, strict=True):
                index = index * count + n
            yield index

    def aligned_with(self, unit: Shape) -> bool:
        """Whether each chunk of this shape lies in only one tile."""
        sides = zip(self.extent, self.size, unit, strict=True)
        return all(step >= n or step % chunk == 0 for n, step, chunk in sides)


def pick(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(shape[axis] for axis in axes)


def round_up(length: int, step: int) -> int:
    return -(-length // step) * step


def indices_of(kept: Array) -> Sequence[int]:
    """From a boolean for each tile. A range costs no memory, where there may be millions."""
    return range(kept.size) if kept.all() else list(map(int, kept.ravel().nonzero()[0]))


def tile_text(tile: Tile) -> str:
    return f"tile {tile.index} {window_text(tile.write)}"


def window_text(window: Window) -> str:
    return "[" + ", ".join(f"{part.start}:{part.stop}" for part in window) + "]"


def lengths(window: Window) -> Shape:
    return tuple(part.stop - part.start for part in window)


def middle(window: Window) -> Shape:
    return tuple((part.start + part.stop) // 2 for part in window)


def whole(shape: Shape) -> Window:
    return tuple(slice(0, n) for n in shape)


def within(inner: Window, outer: Window) -> Window:
    """Count `inner` from the start of `outer`."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in pairs)


def overlap(first: Window, second: Window) -> Window:
    """What two windows share. It has a side of length 0 if they don't meet."""
    pairs = zip(first, second, strict=True)
    return tuple(
        slice(start := max(a.start, b.start), max(start, min(a.stop, b.stop))) for a, b in pairs
    )


def with_side(window: Window, axis: int, start: int, stop: int) -> Window:
    """The same window, with another range along one axis."""
    return (*window[:axis], slice(start, stop), *window[axis + 1 :])


def widen(window: Window, axes: Sequence[int], shape: Shape) -> Window:
    """Turn a window on the tiled axes into one on all axes, by taking the others whole."""
    parts = list(whole(shape))
    for axis, part in zip(axes, window, strict=True):
        parts[axis] = part
    return tuple(parts)


def cells(window: Window, cell: Shape) -> list[range]:
    """For each axis, the positions of the cells that `window` touches."""
    pairs = zip(window, cell, strict=True)
    return [range(part.start // n, -(-part.stop // n)) for part, n in pairs]


def slab_grid(shape: Shape, unit: Shape | None, elements: int) -> Grid:
    """Cut an array into pieces of about `elements`, in whole chunks and long rows."""
    size = [max(1, min(n, chunk)) for n, chunk in zip(shape, unit or [1] * len(shape), strict=True)]
    for axis in reversed(range(len(shape))):
        size[axis] = max(1, min(shape[axis], size[axis] * max(1, elements // math.prod(size))))
    return Grid.plain(shape, size)


def slabs(shape: Shape, unit: Shape | None, elements: int) -> Iterator[Window]:
    """The windows in which to go through a whole array with little memory."""
    if math.prod(shape):
        yield from slab_grid(shape, unit, elements).writes()

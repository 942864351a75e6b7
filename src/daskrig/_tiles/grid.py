"""Tiles, and the grid that cuts an array into them."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Shape = tuple[int, ...]
Window = tuple[slice, ...]

SLAB_BYTES = 8 << 20  # how much the driver holds as it goes through a whole array


@dataclass(frozen=True, slots=True)
class Tile:
    """One piece of a tiled array. Each window has one slice for each tiled axis.

    Attributes:
        index: Its position in the grid, counted in C order.
        read: The part of the whole array that its block holds, halo included.
        write: The part of the result that it fills.
        crop: `write`, as slices of the block.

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


@dataclass(frozen=True, slots=True)
class Grid:
    """Tiles of one size that cover `extent`. An empty array has one empty tile."""

    extent: Shape
    size: Shape
    halo: Shape

    @property
    def counts(self) -> Shape:
        return tuple(max(1, -(-n // step)) for n, step in zip(self.extent, self.size, strict=True))

    @property
    def block(self) -> Shape:
        """The shape of the largest block."""
        sides = zip(self.extent, self.size, self.halo, strict=True)
        return tuple(min(n, step + 2 * halo) for n, step, halo in sides)

    def __len__(self) -> int:
        return math.prod(self.counts)

    def tile(self, index: int) -> Tile:
        write = []
        rest = index
        for n, step in zip(reversed(self.extent), reversed(self.size), strict=True):
            rest, position = divmod(rest, max(1, -(-n // step)))
            write.append(slice(position * step, min(n, (position + 1) * step)))
        return self.around(tuple(reversed(write)), index)

    def around(self, write: Window, index: int) -> Tile:
        """Make a tile of any window, by adding the halo."""
        read = tuple(
            slice(max(0, part.start - halo), min(n, part.stop + halo))
            for part, halo, n in zip(write, self.halo, self.extent, strict=True)
        )
        return Tile(index, read, write, within(write, read))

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
            for place, count in zip(position, counts, strict=True):
                index = index * count + place
            yield index

    def aligned_with(self, unit: Shape) -> bool:
        """Whether each chunk of this shape lies in only one tile."""
        sides = zip(self.extent, self.size, unit, strict=True)
        return all(step >= n or step % chunk == 0 for n, step, chunk in sides)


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
    return Grid(shape, tuple(size), (0,) * len(shape))


def slabs(shape: Shape, unit: Shape | None, elements: int) -> Iterator[Window]:
    """The windows in which to go through a whole array with little memory."""
    if math.prod(shape):
        grid = slab_grid(shape, unit, elements)
        yield from (grid.tile(index).write for index in range(len(grid)))

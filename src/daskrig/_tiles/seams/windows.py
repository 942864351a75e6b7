"""Where to try the function: windows all over the array, and only on tiles that `where` keeps."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from daskrig._plain_data import PlainData
from daskrig._tiles.grid import Array, Grid, Shape, Window, lengths, middle, overlap, whole

SHARE = 4096  # a window has about this fraction of the array, within the next two bounds
SMALLEST_WINDOW = 96 * 96
LARGEST_WINDOW = 512 * 512
LEAST_STEPS = 8  # of a scaled grid, along a window's side
LEAST_CONTEXT = 32  # pixels on each side of a real seam
WINDOWS = 4  # that are tried first
# If those show nothing, larger regions are searched for data: so many in each round.
SEARCHES = (4, 16, 64, 256)
_GOLDEN = 0.618


class Windows(PlainData):
    grid: Grid
    kept: Array | None  # as `where.kept_tiles` gives it
    largest: int  # how many positions a block may have

    def sides(self, wanted: int | None = None) -> Shape:
        """The shape of a window of about `wanted` positions, apart from the halo."""
        grid = self.grid
        usual = min(max(math.prod(grid.extent) // SHARE, SMALLEST_WINDOW), LARGEST_WINDOW)
        side = max(32, round((wanted or usual) ** (1 / len(grid.extent))))
        least = [min(LEAST_STEPS * k, 2 * n) for k, n in zip(grid.steps, grid.size, strict=True)]
        least = [n if step > 1 else 0 for n, step in zip(least, grid.steps, strict=True)]
        most = max(self.largest, math.prod(grid.block))
        while True:
            along = zip(grid.extent, grid.halo, least, strict=True)
            sides = tuple(min(n, max(side, low) + 2 * halo) for n, halo, low in along)
            if side <= 4 or math.prod(map(max, sides, grid.size)) <= most:
                return sides
            side = side * 3 // 4

    def spread(self, cell: Shape, steps: range, shape: Shape) -> list[Window]:
        """Windows of `shape`, each on a tile, or on a `cell` if that is larger."""
        grid = self.grid
        cells = Grid.plain(grid.extent, tuple(map(max, cell, grid.size)))
        count = len(cells)
        chosen: Array | range = range(count)
        if self.kept is not None:
            cells = grid
            chosen = np.flatnonzero(self.kept)
        walk = scattered(len(chosen))
        numbers = [int(chosen[walk(step)]) for step in steps if step < min(count, len(chosen))]
        return [self.at(middle(cells.tile(number).write), shape) for number in numbers]

    def first(self) -> list[Window]:
        return self.spread(self.sides(), range(WINDOWS), self.sides())

    def searches(self, counts: Sequence[int]) -> Iterator[list[Window]]:
        """Rounds of so many larger regions, in which to look for data."""
        cell = self.sides(LARGEST_WINDOW)
        # A region overlaps its neighbours, in case the data changes only from one to the next.
        shape = tuple(side + 2 for side in map(max, cell, self.grid.size))
        start = 0
        for count in counts:
            if windows := self.spread(cell, range(start, start + count), shape):
                yield windows
            start += count

    def is_cramped(self, spot: Shape) -> bool:
        """Whether skipped tiles leave too little room for the usual window."""
        sides = self.sides()
        return bool(np.less(lengths(self.bounds(spot, sides)), sides).any())

    def at(self, spot: Shape, shape: Shape) -> Window:
        return self.grid.snapped(centred(spot, shape, self.bounds(spot, shape)))

    def is_kept(self, spot: Shape) -> bool:
        return self.kept is None or bool(self.kept[tuple(np.floor_divide(spot, self.grid.size))])

    def bounds(self, spot: Shape, shape: Shape) -> Window:
        """A box of kept tiles around a point in one, grown until it has room for `shape`."""
        grid = self.grid
        if self.kept is None:
            return whole(grid.extent)
        box = [slice(at, at + 1) for at in np.floor_divide(spot, grid.size).tolist()]
        before = None
        while box != before:
            before = list(box)
            for axis, step in enumerate(grid.size):
                for line in (box[axis].stop, box[axis].start - 1):
                    start, stop = box[axis].start, box[axis].stop
                    is_wide = (stop - start - 2) * step >= shape[axis]
                    if is_wide or not 0 <= line < grid.counts[axis]:
                        continue
                    if self.kept[(*box[:axis], slice(line, line + 1), *box[axis + 1 :])].all():
                        box[axis] = slice(min(start, line), max(stop, line + 1))
        pixels = (slice(b.start * n, b.stop * n) for b, n in zip(box, grid.size, strict=True))
        return overlap(tuple(pixels), whole(grid.extent))


def scattered(count: int) -> Callable[[int], int]:
    """A walk through `range(count)` that visits each number once, in long strides."""
    stride = max(1, round(count * _GOLDEN))
    while count and math.gcd(stride, count) > 1:
        stride += 1
    return lambda step: (count // 2 + step * stride) % count


def centred(spot: Shape, sides: Shape, bounds: Window) -> Window:
    """A window around a point, moved or cut to fit within `bounds`."""
    window = []
    for position, side, bound in zip(spot, sides, bounds, strict=True):
        start = max(bound.start, min(position - side // 2, bound.stop - side))
        window.append(slice(start, min(bound.stop, start + side)))
    return tuple(window)

"""How large a worker's cache of chunks is, and the order of tiles that makes the most of it."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from daskrig._tiles.formats.source import Source
from daskrig._tiles.grid import Grid, pick
from daskrig._tiles.planning.sizing import Footprint
from daskrig._tiles.worker.cache import grouped


def walk(grid: Grid, indices: Sequence[int], footprint: Footprint, cache_bytes: int) -> list[int]:
    """Order tiles row by row, in bands so narrow that a row's chunks last until the next row."""
    if len(grid.extent) == 1:
        return list(indices)
    sides = zip(grid.extent[:-1], grid.size, grid.halo, footprint.unit, strict=False)
    around = math.prod(
        min(n, step + 2 * chunk * -(-halo // chunk)) for n, step, halo, chunk in sides
    )
    columns = cache_bytes // max(1, around * footprint.bytes) - 2 * footprint.unit[-1]
    band = max(1, max(columns, footprint.unit[-1]) // grid.size[-1])
    chosen = np.asarray(indices, dtype=np.int64)
    order: list[int] = chosen[np.argsort(chosen % grid.counts[-1] // band, kind="stable")].tolist()
    return order


class Lanes:
    """Cuts a walk into a stretch for each thread, and feeds each as fast as it finishes tiles.

    A lane that runs out takes over the far half of the longest.
    """

    def __init__(self, order: Sequence[int], count: int) -> None:
        self.order = order
        self.count = count
        ends = [len(order) * lane // count for lane in range(count + 1)]
        self._left = [range(ends[lane], ends[lane + 1]) for lane in range(count)]
        self._hungry: deque[int] = deque()
        self._lane_of: dict[int, int] = {}

    def __iter__(self) -> Iterator[int]:
        turn = 0
        for _ in self.order:
            if self._hungry:
                lane = self._hungry.popleft()
            else:
                lane = turn
                turn = (turn + 1) % self.count
            if not self._left[lane]:
                longest = max(range(self.count), key=lambda each: len(self._left[each]))
                stretch = self._left[longest]
                half = len(stretch) // 2
                self._left[longest] = stretch[:half]
                self._left[lane] = stretch[half:]
            index = self.order[self._left[lane][0]]
            self._left[lane] = self._left[lane][1:]
            self._lane_of[index] = lane
            yield index

    @property
    def is_exhausted(self) -> bool:
        return not any(self._left)

    def lane_of(self, index: int) -> int:
        return self._lane_of[index]

    def finished(self, index: int) -> None:
        self._hungry.append(self._lane_of.pop(index))


def cache_capacity(source: Source, grid: Grid, budget: int) -> int:
    """How many elements of a source are worth keeping: none, unless tiles share chunks."""
    if source.chunks is None:
        return 0
    if not any(grid.halo) and grid.aligned_with(pick(source.chunks, source.axes)):
        return 0
    # The walk is done with a chunk once it has passed the next row of tiles.
    outer = next((number for number, count in enumerate(grid.counts) if count > 1), 0)
    row = list(source.shape)
    chunk = grouped(source.chunks, source.shape)[source.axes[outer]]
    row[source.axes[outer]] = min(grid.extent[outer], grid.block[outer] + 2 * chunk)
    return min(math.prod(row), budget // max(1, source.dtype.itemsize))

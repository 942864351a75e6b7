"""The order of tiles, such that each worker walks through neighbours and reuses its chunks."""

import math
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np

from daskrig._tiles.grid import Grid
from daskrig._tiles.sizing import Load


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

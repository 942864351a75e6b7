"""Decide, between items, whether what they left behind has filled the worker."""

import gc
import os
import resource

from daskrig._system import processes
from daskrig._worker.marker import DRAINING, FULL, HELD, Marker

LOOK_SECONDS = 0.005  # between two looks at the memory, and at the output of silent items


class LeakCheck:
    def __init__(self, limit: int, marker: Marker) -> None:
        self.next_look = 0.0
        self._limit = limit
        self._header = marker.header
        self._page_faults = -1
        self._floor = 0
        self._last = 0

    def has_filled(self, now: float) -> bool:
        if now < self.next_look:
            return False
        self.next_look = now + LOOK_SECONDS
        # Memory grows only by page faults, and counting those is far quicker than measuring it.
        before = self._page_faults
        self._page_faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        return self._page_faults != before and self._is_full()

    def _is_full(self) -> bool:
        used = self._used()
        # What the first item leaves is usually imports and caches, which a new worker needs too.
        self._floor = self._floor or used
        ceiling = self._floor + 0.6 * (self._limit - self._floor)
        if self._last:
            ceiling = min(ceiling, self._limit - 1.2 * (used - self._last))
        if used > ceiling:
            gc.collect()
            used = self._used()
        self._last = used
        if used > ceiling and not self._header[DRAINING]:
            self._header[DRAINING] = FULL
        return used > ceiling

    def _used(self) -> int:
        return max(1, processes.memory_of(os.getpid()) - int(self._header[HELD]))

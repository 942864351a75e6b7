"""In a submitted run: end the driver's job early, once all that is left needs its next one."""

import math

from daskrig._dispatch.planner import Planner
from daskrig._system import driver_job

_IDLE_SECONDS = 2.0  # for the script to bring more items

_working: set["NextJob"] = set()  # Each pool and cluster has its own, and all share the job.


class NextJob:
    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._idle_since = math.inf  # with items that wait for the next job

    def ask_if_idle(self, now: float) -> None:
        if self._planner.has_work:
            _working.add(self)
        else:
            _working.discard(self)
        if _working or not self._planner.has_postponed:
            self._idle_since = math.inf
        elif now > self._idle_since + _IDLE_SECONDS:
            self._idle_since = math.inf
            driver_job.ask_for_next()
        else:
            self._idle_since = min(self._idle_since, now)

    def close(self) -> None:
        _working.discard(self)

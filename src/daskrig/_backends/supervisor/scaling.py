"""How many workers a cluster should have now."""

from collections import Counter, deque
from dataclasses import dataclass, field

from daskrig._events import Demand


@dataclass
class ScalingPolicy:
    low: int
    high: int
    threads: int
    idle_timeout: float | None
    shrink_delay: float  # seconds for which the need must stay lower before workers go
    last_busy: float
    demands: dict[str, Demand] = field(default_factory=dict)
    awaited: int = 0  # workers that `Cluster.wait` is waiting for
    in_setup: int = 0  # workers whose step would be wasted if they went now
    dask_tasks: int = 0  # ready to run, sent through the client
    dask_workers: int = 0  # what Dask would keep for those, and for the results that it holds
    has_workers: bool = True
    in_busy_jobs: int = 0  # workers of the jobs in which an item is running
    _recent_need: int = 0
    _recent_need_at: float = 0.0
    # (workers, when last in use), falling: the first is the most within `idle_timeout`.
    _in_use: deque[tuple[int, float]] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self.scale(self.low, self.high, self.last_busy)

    def scale(self, low: int, high: int, now: float) -> None:
        self.low = low
        self.high = high
        self.last_busy = now
        self._note_use(high, now)

    def restart_idle_time(self, now: float) -> None:
        """Time in the queue is not idleness. If all were released, new work brings all back."""
        self.last_busy = now
        self._note_use(self._in_use[0][0] if self._in_use else self.high, now)

    @property
    def busy(self) -> bool:
        has_items = any(demand.slots or demand.larger for demand in self.demands.values())
        return has_items or bool(self.awaited or self.in_setup or self.dask_tasks)

    def wanted(self, now: float) -> int:
        """Ordinary workers. The number rises at once, and falls only after `shrink_delay`."""
        if self.busy:
            self.last_busy = now
            if not (self._in_use and self.has_workers):
                self.restart_idle_time(now)
        elif self.idle_timeout is not None and now - self.last_busy > self.idle_timeout:
            self._recent_need = 0
            self._in_use.clear()
            return min(self.high, self.dask_workers)
        slots = sum(demand.slots for demand in self.demands.values())
        others = (self.awaited, self.in_setup, self.dask_workers, min(self.dask_tasks, 1))
        need = max(-(-slots // self.threads), *others)
        if need >= self._recent_need or now - self._recent_need_at > self.shrink_delay:
            self._recent_need = need
            self._recent_need_at = now
        wanted = max(self.low, min(self.high, self._recent_need))
        if self.idle_timeout is None:
            return wanted
        # Also while some work goes on, release those that have had none for that long.
        self._note_use(max(need, self.in_busy_jobs), now)
        while now - self._in_use[0][1] > self.idle_timeout:
            self._in_use.popleft()
        return min(wanted, self._in_use[0][0])

    def _note_use(self, workers: int, now: float) -> None:
        while self._in_use and self._in_use[-1][0] <= workers:
            self._in_use.pop()
        self._in_use.append((workers, now))

    def larger(self, memory: int) -> dict[int, int]:
        """Workers of each larger size. A size books no more memory than the ordinary workers do."""
        items = sum((Counter(demand.larger) for demand in self.demands.values()), Counter[int]())
        return {
            size: min(count, max(1, self.high * memory // size)) for size, count in items.items()
        }

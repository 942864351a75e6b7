"""How many workers a cluster should have now."""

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
    _recent_need: int = 0
    _recent_need_at: float = 0.0

    @property
    def busy(self) -> bool:
        return bool(
            self.awaited
            or self.in_setup
            or self.dask_tasks
            or any(d.slots or d.larger for d in self.demands.values())
        )

    def wanted(self, now: float) -> int:
        """Ordinary workers. The number rises at once, and falls only after `shrink_delay`."""
        if self.busy:
            self.last_busy = now
        elif self.idle_timeout is not None and now - self.last_busy > self.idle_timeout:
            self._recent_need = 0
            return min(self.high, self.dask_workers)
        slots = sum(demand.slots for demand in self.demands.values())
        others = (self.awaited, self.in_setup, self.dask_workers, min(self.dask_tasks, 1))
        need = max(-(-slots // self.threads), *others)
        if need >= self._recent_need or now - self._recent_need_at > self.shrink_delay:
            self._recent_need = need
            self._recent_need_at = now
        return max(self.low, min(self.high, self._recent_need))

    def larger(self, memory: int) -> dict[int, int]:
        """Workers of each larger size. A size books no more memory than the ordinary workers do."""
        items: dict[int, int] = {}
        for demand in self.demands.values():
            for size, count in demand.larger.items():
                items[size] = items.get(size, 0) + count
        return {
            size: min(count, max(1, self.high * memory // size)) for size, count in items.items()
        }

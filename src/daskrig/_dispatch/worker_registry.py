"""Which workers are ready, for any thread to ask or wait on."""

import time
from collections import Counter
from collections.abc import Callable

from daskrig._errors import DaskrigError, SetupError, StartupError
from daskrig._events import (
    ClusterFailed,
    Event,
    JobChanged,
    Scaled,
    WorkerDraining,
    WorkerEnded,
    WorkerReady,
    WorkerSampled,
)
from daskrig._system.condition import Condition
from daskrig._units import count_text, time_text

HEARD = (
    WorkerReady,
    WorkerDraining,
    WorkerEnded,
    WorkerSampled,
    JobChanged,
    Scaled,
    ClusterFailed,
)


def error_for(failure: ClusterFailed) -> DaskrigError:
    return (SetupError if failure.error == "SetupError" else StartupError)(failure.message)


class WorkerRegistry:
    def __init__(self) -> None:
        self.wanted = 0
        self.refusal: Callable[[], str] = str  # a failure of setup lasts until it is mended
        self._ready: dict[str, WorkerReady] = {}
        self._queued: dict[str, str] = {}
        self._shortfall = ""
        self._failure: ClusterFailed | None = None
        self._unreported = False
        self._changed = Condition()
        self._forward: Callable[[Event], None] = lambda event: None

    def hear(self, event: Event) -> None:
        """It is one of `HEARD`."""
        with self._changed:
            match event:
                case WorkerReady():
                    self._ready[event.worker] = event
                case WorkerDraining() | WorkerEnded():
                    self._ready.pop(event.worker, None)
                case JobChanged(state="pending" | "held"):
                    self._queued[event.job] = event.reason
                case JobChanged():
                    self._queued.pop(event.job, None)
                case Scaled():
                    self.wanted = event.workers
                    self._shortfall = event.reason
                case ClusterFailed():
                    self._failure = event
                    self._unreported = True
            self._forward(event)
            self._changed.notify_all()

    def forward_to(self, listener: Callable[[Event], None]) -> None:
        """Tell the listener the present state, and then of every change."""
        with self._changed:
            self._forward = listener
            for event in (Scaled(self.wanted), *self._ready.values()):
                listener(event)

    def ready(self) -> list[WorkerReady]:
        with self._changed:
            return list(self._ready.values())

    def holdups(self) -> list[str]:
        """Why more workers are not ready."""
        with self._changed:
            pending = [
                f"{count_text(jobs, 'job')} pending" + (f" ({reason})" if reason else "")
                for reason, jobs in Counter(self._queued.values()).most_common(3)
            ]
            return [*pending, *filter(None, [self._shortfall])]

    def failure_was_reported(self) -> None:
        self._unreported = False

    def setup_failure_was_reported(self) -> None:
        if self._failure and self._failure.error == "SetupError":
            self.failure_was_reported()

    def raise_unreported_failure(self) -> None:
        """A failure that came while no call was waiting belongs to the next one."""
        if refusal := self.refusal():
            raise SetupError(refusal)
        with self._changed:
            unreported = self._unreported
            self._unreported = False
            if unreported and self._failure:
                raise error_for(self._failure)

    def wait(self, workers: int, timeout: float | None) -> None:
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._changed:
            before = self._failure
            self.raise_unreported_failure()
            while len(self._ready) < workers:
                left = None if deadline is None else deadline - time.monotonic()
                if left is not None and left <= 0:
                    raise StartupError(self._why_short(workers, timeout or 0))
                self._changed.wait(left)
                if self._failure and self._failure is not before:
                    self._unreported = False
                    raise error_for(self._failure)

    def _why_short(self, workers: int, seconds: float) -> str:
        ready = f"{len(self._ready)} of {count_text(workers, 'worker')} ready"
        lines = [f"{ready} after {time_text(seconds)}."]
        lines += [f"{holdup.rstrip('.')}." for holdup in self.holdups()]
        lines.append("Raise `timeout`, or just start the work: it begins with the first worker.")
        return "\n  ".join(lines)


class Registries:
    """One for each pool. An attached driver first learns of a pool from its events."""

    def __init__(self) -> None:
        self._by_pool: dict[str, WorkerRegistry] = {}

    def of(self, pool: str) -> WorkerRegistry:
        return self._by_pool.get(pool) or self._by_pool.setdefault(pool, WorkerRegistry())

    def hear(self, event: Event) -> None:
        if event.pool is not None:
            self.of(event.pool).hear(event)
        else:
            for registry in list(self._by_pool.values()):
                registry.hear(event)

    def close(self) -> None:
        """End the waits of other threads."""
        self.hear(ClusterFailed("StartupError", "The cluster was closed."))

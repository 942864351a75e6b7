"""The planner's view of the workers: which have room, and which suit an item."""

from operator import attrgetter

from daskrig._dispatch.backlog import Homes
from daskrig._dispatch.blame import Need
from daskrig._dispatch.state import WorkerState
from daskrig._events import WorkerReady
from daskrig._worker.protocol import drain_margin

_is_alone = attrgetter("alone")


class WorkerTable:
    def __init__(self, memory: int, max_memory: int, in_process: bool) -> None:
        self.workers: dict[str, WorkerState] = {}
        self.free: dict[WorkerState, None] = {}  # with a thread to spare
        self.roomy: dict[WorkerState, None] = {}  # with room for a batch to wait
        self.homes = Homes()
        self.slots = 0
        self._memory = memory
        self._max_memory = max_memory
        self._in_process = in_process
        self._takers: dict[str, None] = {}  # workers that take ordinary items
        self._jobs: dict[str, float] = {}

    def join(self, ready: WorkerReady, now: float) -> None:
        if worker := self.workers.get(ready.worker):
            worker.ready = ready
            return
        born = self._jobs.setdefault(ready.job, now) if ready.deadline and ready.job else now
        self.workers[ready.worker] = worker = WorkerState(ready, born, idle_since=now)
        self.slots += ready.threads
        if not self.is_reserved(worker):
            self._takers[ready.worker] = None
            self.homes.update(self._takers)
        self.update(worker)

    def retire(self, worker: WorkerState) -> None:
        """Give it nothing more."""
        if not worker.leaving:
            worker.leaving = True
            self.slots -= worker.ready.threads
            self._takers.pop(worker.ready.worker, None)
            self.homes.update(self._takers)
            self.update(worker)

    def update(self, worker: WorkerState) -> None:
        """Call this whenever its batches change."""
        self.free.pop(worker, None)
        self.roomy.pop(worker, None)
        if worker.leaving or any(map(_is_alone, worker.batches.values())):
            return
        # Under `debug`, each caller's own thread runs its items.
        if len(worker.batches) < worker.ready.threads or self._in_process:
            self.free[worker] = None
        elif len(worker.batches) < 2 * worker.ready.threads:
            self.roomy[worker] = None

    def is_reserved(self, worker: WorkerState) -> bool:
        """Whether it was started for items that need more memory."""
        return 0 < self._memory < worker.ready.memory and self._max_memory > 0

    def has_memory(self, worker: WorkerState, need: Need) -> bool:
        return worker.ready.memory >= need.memory if need.memory else not self.is_reserved(worker)

    def suits(self, worker: WorkerState, need: Need, now: float) -> bool:
        fresh = not worker.batches and not (worker.used and worker.ready.replaceable)
        able = self.has_memory(worker, need) and has_time_for(worker, need, now)
        return able and (fresh or not need.alone)


def is_young(worker: WorkerState, now: float) -> bool:
    deadline = worker.ready.deadline
    return deadline is not None and now - worker.born <= max(1.0, (deadline - worker.born) / 20)


def has_time_for(worker: WorkerState, need: Need, now: float) -> bool:
    return worker.born > need.born_after and has_time(worker, need.seconds, now)


def has_time(worker: WorkerState, seconds: float, now: float) -> bool:
    """A job that has just begun takes anything, since no other would offer more."""
    deadline = worker.ready.deadline
    if deadline is None or is_young(worker, now):
        return True
    return now + seconds < deadline - drain_margin(deadline - worker.born) / 2

"""How a run stands now, kept up to date from its events, at a constant cost for each."""

import os
import sys
from collections import Counter, deque

from msgspec.structs import replace

from daskrig import _events as events
from daskrig._observe.record import schema

PLANNED_ENDS = frozenset({"retired", "recycled"})
_LONG_SECONDS = 5
_MOST_LISTED = 5  # of ended calls, submits, running items and failures


class _Call:
    """Counts one call's items, and estimates its rate and the time left."""

    def __init__(self, event: events.CallStarted, started: float) -> None:
        total = schema.countable(event.total)
        self.counts = schema.CallState(event.call, event.kind, event.name, total)
        self.work = 0.0  # seconds that its finished items took
        self._started = started
        # (time, items that had run by then), spaced so that they reach back over half of the call
        self._marks: deque[tuple[float, int]] = deque(maxlen=64)

    @property
    def finished(self) -> int:
        """The items that succeeded in this run, and did not come from a checkpoint."""
        return self.counts.done - self.counts.restored

    def mark(self, first_start: float, now: float) -> None:
        if not self._marks:  # time in the queue says nothing about the rate
            self._marks.append((min(max(first_start, self._started), now), 0))
        elif now - self._marks[-1][0] >= max(0.5, (now - self._started) / 128):
            self._marks.append((now, self.finished + self.counts.failed))

    def state(self, now: float, outcome: str = "running") -> schema.CallState:
        state = replace(self.counts, seconds=max(now - self._started, 0), outcome=outcome)
        since, before = self._marks[0] if self._marks else (now, 0)
        recent = self.finished + state.failed - before
        if now > since and recent > 0:
            state.rate = recent / max(now - since, 1e-3)
            if state.total is not None and outcome == "running":
                remaining = max(state.total - state.done - state.failed, 0)
                state.left = min(remaining / state.rate, 1e10)
        return state


class StatusTracker:
    """Folds events into a `RunStatus`. Its caller does the locking."""

    def __init__(self, backend: str, started: float) -> None:
        # The plain counters are kept in place here. `run_status` works out the other fields.
        self._counts = schema.RunStatus(
            schema.FORMAT, started, host=os.uname().nodename, pid=os.getpid(), backend=backend
        )
        self._counts.script = os.path.basename(sys.argv[0]) if sys.argv else ""
        self._calls: dict[int, _Call] = {}
        self._ended: deque[schema.CallState] = deque(maxlen=_MOST_LISTED)
        self._failures: deque[schema.FailureState] = deque(maxlen=_MOST_LISTED)
        self._jobs: dict[str, tuple[str, str]] = {}  # the state and reason of each live one
        self._ready: set[str] = set()
        self._starting: set[str] = set()
        self._lost: Counter[str] = Counter()
        self._running: tuple[events.SlowItem, ...] = ()
        self._running_at = started

    def apply(self, event: events.Event, now: float) -> None:
        match event:
            case events.ItemsFinished():
                self._counts.done += len(event.indices)
                if call := self._calls.get(event.call):
                    call.counts.done += len(event.indices)
                    call.work += now - event.start
                    call.mark(event.start, now)
            case events.ItemFailed():
                self._fail(event, now)
            case events.ItemsRestored() if call := self._calls.get(event.call):
                call.counts.done += event.count
                call.counts.restored += event.count
            case events.ItemsRunning():
                self._running = event.items[:_MOST_LISTED]
                self._running_at = now
            case events.CallStarted():
                self._calls[event.call] = _Call(event, now)
            case events.CallEnded():
                call = self._calls.pop(event.call, None)
                if call and call.counts.kind != "submit":
                    self._ended.append(call.state(now, event.outcome))
            case events.DaskTaskFinished():
                self._counts.dask_done += 1
            case events.DaskTasksWaiting():
                self._counts.dask_waiting = event.count
            case events.JobChanged() if event.state in events.LIVE_JOB_STATES:
                reason = "" if event.state == "running" else event.reason
                self._jobs[event.job] = (event.state, reason)
            case events.JobChanged():
                self._jobs.pop(event.job, None)
            case events.Scaled():
                self._counts.wanted = event.workers
                self._counts.shortage = event.reason
            case events.WorkerStarted() if event.worker not in self._ready:
                self._starting.add(event.worker)
            case events.WorkerReady():
                self._starting.discard(event.worker)
                self._ready.add(event.worker)
                self._counts.error = ""
            case events.WorkerEnded():
                self._starting.discard(event.worker)
                self._ready.discard(event.worker)
                left_in_time = event.cause == "walltime" and event.running == ()
                if event.cause not in PLANNED_ENDS and not left_in_time:
                    self._lost[event.cause] += 1
            case events.ClusterFailed():
                self._counts.error = f"{event.error}: {event.message}"

    def _fail(self, event: events.ItemFailed, now: float) -> None:
        call = self._calls.get(event.call)
        name = call.counts.name if call else ""
        item = event.item[:200]
        message = event.message[:500]
        self._failures.append(
            schema.FailureState(
                name, event.index, item, event.kind, message, event.worker, event.final
            )
        )
        self._counts.failed += event.final
        if call and event.final:
            call.counts.failed += 1
            call.mark(now - event.seconds, now)

    def run_status(self, now: float, closed: bool = False) -> schema.RunStatus:
        calls = [call for call in self._calls.values() if call.counts.kind != "submit"]
        submits = [call for call in self._calls.values() if call.counts.kind == "submit"]
        is_local = self._counts.backend in ("local", "debug")
        jobs = [] if is_local else Counter(self._jobs.values()).most_common(20)
        return replace(
            self._counts,
            seconds=max(now - self._counts.started, 0),
            closed=closed,
            calls=[*self._ended, *(call.state(now) for call in calls + submits[:_MOST_LISTED])],
            workers=len(self._ready),
            starting=len(self._starting),
            lost=dict(self._lost),
            jobs=[schema.JobsState(state, reason, count) for (state, reason), count in jobs],
            running=[self._item(item, now) for item in self._running if item.call in self._calls],
            failures=list(self._failures),
        )

    def _item(self, item: events.SlowItem, now: float) -> schema.ItemState:
        call = self._calls[item.call]
        seconds = max(item.seconds + now - self._running_at, 0)
        average = call.work / call.finished if call.finished else 0
        unusual = seconds >= max(_LONG_SECONDS, 3 * average)
        return schema.ItemState(
            item.call, call.counts.name, item.index, item.item[:200], item.worker, seconds, unusual
        )

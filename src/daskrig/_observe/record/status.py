"""How a run stands now, kept up to date from its events, at a constant cost for each."""

import os
from collections import Counter, deque

from daskrig import _events as events
from daskrig._observe.record.schema import (
    FORMAT,
    CallState,
    FailureState,
    ItemState,
    Snapshot,
    countable,
)

PLANNED_ENDS = frozenset({"retired", "recycled"})
_LONG_SECONDS = 5


class _Call:
    def __init__(self, event: events.CallStarted, started: float) -> None:
        self.event, self.started = event, started
        self.done = self.restored = self.failed = 0
        self.work = 0.0
        # (time, items settled by then), spaced so that they reach back over half of the call
        self.marks: deque[tuple[float, int]] = deque(maxlen=64)

    def mark(self, first_start: float, now: float) -> None:
        if not self.marks:  # time in the queue says nothing about the rate
            self.marks.append((min(max(first_start, self.started), now), 0))
        elif now - self.marks[-1][0] >= max(0.5, (now - self.started) / 128):
            self.marks.append((now, self.done + self.failed))

    def state(self, now: float, outcome: str = "running") -> CallState:
        settled, total = self.done + self.failed, countable(self.event.total)
        rate = left = None
        if self.marks and now > self.marks[0][0] and settled > self.marks[0][1]:
            rate = (settled - self.marks[0][1]) / max(now - self.marks[0][0], 1e-3)
            if total is not None and outcome == "running":
                left = min(max(total - settled - self.restored, 0) / rate, 1e10)
        return CallState(
            call=self.event.call,
            kind=self.event.kind,
            name=self.event.name,
            total=total,
            done=self.done + self.restored,
            restored=self.restored,
            failed=self.failed,
            seconds=max(now - self.started, 0),
            rate=rate,
            left=left,
            outcome=outcome,
        )


class StatusTracker:
    """Folds events into a `Snapshot`. Its caller does the locking."""

    def __init__(self, backend: str, started: float) -> None:
        self._backend = backend
        self._started = started
        self._calls: dict[int, _Call] = {}
        self._ended: deque[CallState] = deque(maxlen=5)
        self._jobs: dict[str, tuple[str, str]] = {}  # the state and reason of each live one
        self._ready: set[str] = set()
        self._starting: set[str] = set()
        self._lost: Counter[str] = Counter()
        self._scaled = events.Scaled(0)
        self._running: tuple[events.SlowItem, ...] = ()
        self._running_at = started
        self._failures: deque[FailureState] = deque(maxlen=5)
        self._done = self._failed = self._dask_done = self._dask_waiting = 0
        self._error = ""

    def apply(self, event: events.Event, now: float) -> None:
        match event:
            case events.ItemsFinished():
                self._done += len(event.indices)
                if call := self._calls.get(event.call):
                    call.done += len(event.indices)
                    call.work += now - event.start
                    call.mark(event.start, now)
            case events.ItemFailed():
                self._fail(event, now)
            case events.ItemsRestored() if event.call in self._calls:
                self._calls[event.call].restored += event.count
            case events.ItemsRunning():
                self._running, self._running_at = event.items[:5], now
            case events.CallStarted():
                self._calls[event.call] = _Call(event, now)
            case events.CallEnded() if event.call in self._calls:
                ended = self._calls.pop(event.call)
                if ended.event.kind != "submit":
                    self._ended.append(ended.state(now, event.outcome))
            case events.DaskTaskFinished():
                self._dask_done += 1
            case events.DaskTasksWaiting():
                self._dask_waiting = event.count
            case events.JobChanged() if event.state in events.LIVE_JOB_STATES:
                reason = "" if event.state == "running" else event.reason
                self._jobs[event.job] = (event.state, reason)
            case events.JobChanged():
                self._jobs.pop(event.job, None)
            case events.Scaled():
                self._scaled = event
            case events.WorkerStarted() if event.worker not in self._ready:
                self._starting.add(event.worker)
            case events.WorkerReady():
                self._starting.discard(event.worker)
                self._ready.add(event.worker)
                self._error = ""
            case events.WorkerEnded():
                self._starting.discard(event.worker)
                self._ready.discard(event.worker)
                made_way = event.cause == "walltime" and event.running == ()
                if event.cause not in PLANNED_ENDS and not made_way:
                    self._lost[event.cause] += 1
            case events.ClusterFailed():
                self._error = f"{event.error}: {event.message}"

    def _fail(self, event: events.ItemFailed, now: float) -> None:
        call = self._calls.get(event.call)
        self._failures.append(
            FailureState(
                name=call.event.name if call else "",
                index=event.index,
                item=event.item[:200],
                kind=event.kind,
                message=event.message[:500],
                worker=event.worker,
                final=event.final,
            )
        )
        self._failed += event.final
        if call and event.final:
            call.failed += 1
            call.mark(now - event.seconds, now)

    def snapshot(self, now: float, closed: bool = False) -> Snapshot:
        calls = [call for call in self._calls.values() if call.event.kind != "submit"]
        submits = [call for call in self._calls.values() if call.event.kind == "submit"]
        is_local = self._backend in ("local", "debug")
        jobs = [] if is_local else Counter(self._jobs.values()).most_common(20)
        return Snapshot(
            format=FORMAT,
            started=self._started,
            seconds=max(now - self._started, 0),
            host=os.uname().nodename,
            pid=os.getpid(),
            backend=self._backend,
            closed=closed,
            error=self._error,
            calls=[*self._ended, *(call.state(now) for call in calls + submits[:5])],
            done=self._done,
            failed=self._failed,
            dask_done=self._dask_done,
            dask_waiting=self._dask_waiting,
            workers=len(self._ready),
            starting=len(self._starting),
            wanted=self._scaled.workers,
            shortage=self._scaled.reason,
            lost=dict(self._lost),
            jobs=[{"state": state, "reason": why, "count": n} for (state, why), n in jobs],
            running=[self._item(item, now) for item in self._running if item.call in self._calls],
            failures=list(self._failures),
        )

    def _item(self, item: events.SlowItem, now: float) -> ItemState:
        call = self._calls[item.call]
        seconds = max(item.seconds + now - self._running_at, 0)
        usual = call.work / call.done if call.done else 0
        return ItemState(
            call=item.call,
            name=call.event.name,
            index=item.index,
            item=item.item[:200],
            worker=item.worker,
            seconds=seconds,
            unusual=seconds >= max(_LONG_SECONDS, 3 * usual),
        )

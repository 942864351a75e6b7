"""How a run stands now, kept up to date from its events, at a constant cost for each."""

import os
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from msgspec.structs import asdict, replace

from daskrig import _events as events
from daskrig._observe.record import schema

PLANNED_ENDS = frozenset({"retired", "recycled"})
_LONG_SECONDS = 5
_MOST_LISTED = 5  # of ended calls, submits, running items and failures


class _CallCounter:
    """Counts one call's items, and estimates its rate and the time left."""

    def __init__(self, event: events.CallStarted, started: float) -> None:
        self.counts = schema.from_event(
            schema.CallState, event, total=schema.countable(event.total)
        )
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
        if outcome != "running":  # It is shown beside the whole time, so it must agree with that.
            since = self._started
            before = 0
        recent = self.finished + state.failed - before
        if now > since and recent > 0:
            state.rate = recent / max(now - since, 1e-3)
            if state.total is not None and outcome == "running":
                remaining = max(state.total - state.done - state.failed, 0)
                state.left = min(remaining / state.rate, 1e10)
        return state


class _PoolCounter:
    def __init__(self) -> None:
        self.counts = schema.PoolState()
        self.jobs: dict[str, tuple[str, str]] = {}  # the state and reason of each live one
        self.ready: set[str] = set()
        self.starting: set[str] = set()


def _state_of(pools: Sequence[_PoolCounter], with_jobs: bool) -> schema.PoolState:
    """Add up some pools."""
    jobs = Counter(job for pool in pools if with_jobs for job in pool.jobs.values())
    return schema.PoolState(
        done=sum(pool.counts.done for pool in pools),
        failed=sum(pool.counts.failed for pool in pools),
        dask_waiting=sum(pool.counts.dask_waiting for pool in pools),
        workers=sum(len(pool.ready) for pool in pools),
        starting=sum(len(pool.starting) for pool in pools),
        wanted=sum(pool.counts.wanted for pool in pools),
        shortage=max(pool.counts.shortage for pool in pools),  # any one of the reasons
        jobs=[schema.JobsState(*job, count) for job, count in jobs.most_common(20)],
    )


class StatusTracker:
    """Folds events into a `RunStatus`. Its caller does the locking."""

    def __init__(self, backend: str, started: float) -> None:
        # The plain counters are kept in place here. `run_status` works out the other fields.
        self._counts = schema.RunStatus(
            format=schema.FORMAT,
            started=started,
            host=os.uname().nodename,
            pid=os.getpid(),
            backend=backend,
        )
        self._counts.script = os.path.basename(sys.argv[0]) if sys.argv else ""
        self._calls: dict[int, _CallCounter] = {}
        self._ended: deque[schema.CallState] = deque(maxlen=_MOST_LISTED)
        self._failures: deque[schema.FailureState] = deque(maxlen=_MOST_LISTED)
        self._pools = defaultdict(_PoolCounter, {"": _PoolCounter()})
        self._failed_pool: str | None = None
        self._lost: Counter[str] = Counter()
        # By pool: the longest items, and when they were seen.
        self._running: dict[str | None, tuple[Sequence[events.SlowItem], float]] = {}

    def apply(self, event: events.Event, now: float) -> None:
        pool = self._pools[event.pool or ""]
        match event:
            case events.ItemsFinished():
                pool.counts.done += len(event.indices)
                if call := self._calls.get(event.call):
                    call.counts.done += len(event.indices)
                    call.work += now - event.start
                    call.mark(event.start, now)
            case events.ItemFailed():
                pool.counts.failed += event.final
                self._fail(event, now)
            case events.ItemsRestored() if call := self._calls.get(event.call):
                call.counts.done += event.count
                call.counts.restored += event.count
            case events.ItemsRunning():
                self._running[event.pool] = (event.items[:_MOST_LISTED], now)
            case events.CallStarted():
                self._calls[event.call] = _CallCounter(event, now)
            case events.CallEnded():
                call = self._calls.pop(event.call, None)
                if call and call.counts.kind != "submit":
                    self._ended.append(call.state(now, event.outcome))
            case events.DaskTaskFinished():
                self._counts.dask_done += 1
            case events.DaskTasksWaiting():
                pool.counts.dask_waiting = event.count
            case events.JobChanged() if event.state in events.LIVE_JOB_STATES:
                reason = "" if event.state == "running" else event.reason
                pool.jobs[event.job] = (event.state, reason)
            case events.JobChanged():
                pool.jobs.pop(event.job, None)
            case events.Scaled():
                pool.counts.wanted = event.workers
                pool.counts.shortage = event.reason
            case events.WorkerStarted() if event.worker not in pool.ready:
                pool.starting.add(event.worker)
            case events.WorkerReady():
                pool.starting.discard(event.worker)
                pool.ready.add(event.worker)
                if self._failed_pool in (event.pool, None):
                    self._counts.error = ""
            case events.WorkerEnded():
                for each in self._pools.values():  # A driver that detaches names no pool.
                    each.starting.discard(event.worker)
                    each.ready.discard(event.worker)
                left_in_time = event.cause == "walltime" and event.running == ()
                if event.cause not in PLANNED_ENDS and not left_in_time:
                    self._lost[event.cause] += 1
            case events.ClusterFailed():
                self._counts.error = f"{event.error}: {event.message}"
                self._failed_pool = event.pool

    def _fail(self, event: events.ItemFailed, now: float) -> None:
        call = self._calls.get(event.call)
        name = call.counts.name if call else ""
        self._failures.append(schema.from_event(schema.FailureState, event, name=name))
        if call and event.final:
            call.counts.failed += 1
            call.mark(now - event.seconds, now)

    def run_status(self, now: float, closed: bool = False) -> schema.RunStatus:
        calls = [call for call in self._calls.values() if call.counts.kind != "submit"]
        submits = [call for call in self._calls.values() if call.counts.kind == "submit"]
        with_jobs = self._counts.backend not in ("local", "debug")
        pools = self._pools if len(self._pools) > 1 else {}
        running = [
            self._item(item, now - seen)
            for items, seen in self._running.values()
            for item in items
            if item.call in self._calls
        ]
        return replace(
            self._counts,
            **asdict(_state_of(list(self._pools.values()), with_jobs)),
            pools={name: _state_of([pool], with_jobs) for name, pool in pools.items()},
            seconds=max(now - self._counts.started, 0),
            closed=closed,
            calls=[*self._ended, *(call.state(now) for call in calls + submits[:_MOST_LISTED])],
            lost=dict(self._lost),
            running=sorted(running, key=lambda item: -item.seconds)[:_MOST_LISTED],
            failures=list(self._failures),
        )

    def _item(self, item: events.SlowItem, since_seen: float) -> schema.ItemState:
        call = self._calls[item.call]
        seconds = max(item.seconds + since_seen, 0)
        average = call.work / call.finished if call.finished else 0
        unusual = seconds >= max(_LONG_SECONDS, 3 * average)
        name = call.counts.name
        return schema.from_event(
            schema.ItemState, item, name=name, seconds=seconds, unusual=unusual
        )

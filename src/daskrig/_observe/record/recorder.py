"""Turns events into lines of the record. It touches neither the clock nor the disk."""

import heapq
from collections.abc import Mapping

from daskrig import _events as events
from daskrig._observe.record import schema
from daskrig._observe.record.item_lines import SLOWEST, FailureLines, ItemLines, WriteInterval, clip
from daskrig._observe.record.schema import encode

SEPARATE_CALLS = 1000
_DETAIL_BYTES = 1_000_000


class Recorder:
    def __init__(self, started: float) -> None:
        self._started = started
        self._lines: list[str] = []
        self._items = ItemLines()
        self._failures = FailureLines()
        self._calls = 0
        self._open: dict[int, tuple[int, bool]] = {}  # call: its number here, and if it's shared
        self._shared: dict[tuple[str, str], int] = {}
        self._dask_tasks = 0
        self._job_states: dict[str, str] = {}
        self._ready: set[str] = set()
        self._samples: dict[str, tuple[str, float, int, float, int, float]] = {}
        self._sample_pace = WriteInterval(0.9)
        self._running: set[tuple[int, int]] = set()  # those whose name is written
        self._named: list[float] = []  # a heap of the times of the slowest items named
        self._detail_bytes: dict[str, int] = {}

    def add(self, event: events.Event, time: float) -> None:
        now = max(time - self._started, 0)
        match event:
            case events.ItemsFinished():
                start = max(event.start - self._started, 0)
                self._items.add(self._number(event.call, now), event, start)
            case events.WorkerSampled():
                self._sample(event, now)
            case events.DaskTaskFinished():
                self._dask_task(event, now)
            case events.ItemFailed():
                self._failures.add(self._number(event.call, now), event, now)
            case events.ItemsRunning():
                self._name_slow_items(event)
            case events.ItemsRestored():
                line = schema.RestoredLine(call=self._number(event.call, now), count=event.count)
                self.write("restored", now, line)
            case events.CallStarted():
                self._start_call(event, now)
            case events.CallEnded() if event.call in self._open:
                call, shared = self._open.pop(event.call)
                ended = schema.CallEndLine(call=call, outcome=event.outcome)
                if not shared:
                    self.write("call_end", now, ended)
                elif event.outcome == "failed":
                    self._detail("call_end", now, ended)
            case events.JobChanged():
                self._job(event, now)
            case events.WorkerStarted() | events.WorkerReady() | events.WorkerEnded():
                self._worker(event, now)
            case events.Scaled():
                scaled = schema.ScaledLine(workers=event.workers, reason=event.reason)
                self._detail("scaled", now, scaled)
            case events.Notice():
                notice = schema.NoticeLine(level=event.level, text=clip(event.text, 4000))
                self._detail("notice", now, notice)
            case events.ClusterFailed():
                error = schema.ErrorLine(error=event.error, message=clip(event.message, 16_000))
                self._detail("error", now, error)

    def write(self, kind: str, now: float, line: Mapping[str, object]) -> None:
        self._lines.append(encode(kind, now, line))

    def flush(self, time: float, last: bool = False) -> str:
        """Return the text to append."""
        now = max(time - self._started, 0)
        lines, self._lines = self._lines, []
        lines += self._items.flush(now, last)
        lines += self._failures.flush(now, last)
        if self._samples and (last or self._sample_pace.is_due(now)):
            samples = schema.SamplesLine(rows=list(self._samples.values()))
            lines.append(self._sample_pace.spend(encode("samples", now, samples), now))
            self._samples = {}
        if last:
            lines.append(encode("end", now, schema.EndLine()))
        return "".join(lines)

    def _afford(self, kind: str, size: int) -> bool:
        self._detail_bytes[kind] = self._detail_bytes.get(kind, 0) + size
        return self._detail_bytes[kind] <= _DETAIL_BYTES

    def _detail(self, kind: str, now: float, line: Mapping[str, object]) -> None:
        """Write something that could repeat without end, until its kind has had its share."""
        text = encode(kind, now, line)
        if self._afford(kind, len(text)):
            self._lines.append(text)

    def _start_call(self, event: events.CallStarted, now: float) -> None:
        if event.kind == "submit" or self._calls >= SEPARATE_CALLS:
            self._open[event.call] = (self._share(event.kind, event.name, now), True)
            return
        self._calls += 1
        self._open[event.call] = (self._calls, False)
        line = schema.CallLine(
            call=self._calls,
            kind=event.kind,
            name=event.name[:200],
            total=schema.countable(event.total),
            grid=list(event.grid),
        )
        self.write("call", now, line)

    def _share(self, kind: str, name: str, now: float) -> int:
        """Find the one entry that stands for all such calls of a function."""
        key = (kind, name[:200])
        if key not in self._shared and len(self._shared) >= SEPARATE_CALLS:
            key = (kind, "other functions")
        if key not in self._shared:
            self._calls += 1
            self._shared[key] = self._calls
            line = schema.CallLine(call=self._calls, kind=kind, name=key[1], total=None, grid=[])
            self.write("call", now, line)
            self.write("call_end", now, schema.CallEndLine(call=self._calls, outcome="shared"))
        return self._shared[key]

    def _number(self, call: int, now: float) -> int:
        if call in self._open:
            return self._open[call][0]
        return self._share("map", "calls that had ended", now)

    def _dask_task(self, event: events.DaskTaskFinished, now: float) -> None:
        call, index = self._share("dask", "Dask tasks", now), self._dask_tasks
        self._dask_tasks += 1
        start, seconds = max(event.start - self._started, 0), max(event.seconds, 0)
        if event.failed:
            message = "raised an exception: its future holds it"
            failure = (event.key, "exception", message, "", event.worker, seconds, 1, True)
            self._failures.add(call, events.ItemFailed(call, index, *failure), now)
            return
        if self._items.is_exact or self._is_among_slowest(seconds):
            self._items.name(call, index, event.key)
        self._items.add(
            call, events.ItemsFinished(call, event.worker, [index], 0, [seconds]), start
        )

    def _is_among_slowest(self, seconds: float) -> bool:
        if len(self._named) < SLOWEST:
            heapq.heappush(self._named, seconds)
            return True
        return heapq.heappushpop(self._named, seconds) < seconds

    def _name_slow_items(self, event: events.ItemsRunning) -> None:
        """Keep the arguments of long items. Only this event has them, while the items run."""
        for item in event.items:
            key = (item.call, item.index)
            if key in self._running or item.call not in self._open:
                continue
            if self._afford("names", len(item.item) + 90) or self._is_among_slowest(item.seconds):
                self._items.name(self._open[item.call][0], item.index, item.item)
                self._running.add(key)
        self._running &= {(item.call, item.index) for item in event.items}

    def _sample(self, event: events.WorkerSampled, now: float) -> None:
        peak, held = max(event.peak, event.memory) >> 10, event.held >> 10
        if before := self._samples.get(event.worker):
            peak, held = max(peak, before[2]), max(held, before[4])
        age = round(max([0, *(running.seconds for running in event.running)]), 1)
        cpu = round(event.cpu_seconds, 2)
        self._samples[event.worker] = (event.worker, round(now, 2), peak, cpu, held, age)

    def _job(self, event: events.JobChanged, now: float) -> None:
        line = schema.JobLine(
            job=event.job,
            id=event.id,
            state=event.state,
            reason=event.reason[:500],
            workers=event.workers,
            cores=event.cores,
            memory=event.memory,
            exit_code=event.exit_code,
        )
        repeated = self._job_states.pop(event.job, None) == event.state
        (self._detail if repeated else self.write)("job", now, line)
        if event.state in events.LIVE_JOB_STATES:
            self._job_states[event.job] = event.state

    def _worker(
        self, event: events.WorkerStarted | events.WorkerReady | events.WorkerEnded, now: float
    ) -> None:
        if isinstance(event, events.WorkerStarted):
            started = schema.WorkerStartLine(
                worker=event.worker, job=event.job, host=event.host, pid=event.pid
            )
            self.write("worker_start", now, started)
        elif isinstance(event, events.WorkerEnded):
            self._ready.discard(event.worker)
            stack = clip(event.stack, 8000)
            ended = schema.WorkerEndLine(
                worker=event.worker,
                cause=event.cause,
                detail=event.detail[:500],
                stack=stack if self._afford("stacks", len(stack)) else "",
                peak=event.peak,
                cpu=round(event.cpu_seconds, 2),
                running=[round(max(running.seconds, 0), 3) for running in event.running or ()],
            )
            self.write("worker_end", now, {name: value for name, value in ended.items() if value})
        elif event.worker not in self._ready:
            self._ready.add(event.worker)
            ready = schema.WorkerReadyLine(
                worker=event.worker,
                host=event.host,
                pid=event.pid,
                threads=event.threads,
                memory=event.memory,
            )
            self.write("worker_ready", now, ready)

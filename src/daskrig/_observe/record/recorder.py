"""Turns events into lines of the record. It touches neither the clock nor the disk."""

import heapq
from collections import Counter

from daskrig import _events as events
from daskrig._observe.record import schema
from daskrig._observe.record.item_lines import SLOWEST, FailureLines, ItemLines, WriteInterval, clip
from daskrig._observe.record.schema import encode, from_event

SEPARATE_CALLS = 1000
_DETAIL_BYTES = 1_000_000  # for each kind of detail


class Recorder:
    """`add` each event, and append what `flush` returns. Both belong to the record's thread.

    Calls get numbers of the record's own, because many may share one entry: all `submit`s of a
    function do, and so do all calls after the first thousand.
    """

    def __init__(self, started: float) -> None:
        self._started = started
        self._now = 0.0  # of the event in hand, in seconds since the run began
        self._lines: list[str] = []
        self._items = ItemLines()
        self._failures = FailureLines()
        self._calls = 0
        self._open: dict[int, tuple[int, bool]] = {}  # call: its number here, and if it's shared
        self._shared: dict[tuple[str, str, str], int] = {}  # kind, function and pool: their number
        self._dask_tasks = 0
        self._job_states: dict[str, str] = {}
        self._ready: dict[str, str] = {}  # each one's pool
        self._resident: dict[str, int] = {}  # the most, by worker
        self._running: dict[str, tuple[events.Running, ...]] = {}  # by worker, unless outdated
        self._samples: dict[tuple[str, bool], schema.SampleRow] = {}
        self._sample_interval = WriteInterval(0.9)
        self._named: set[tuple[int, int]] = set()  # running items whose name is written
        self._named_seconds: list[float] = []  # a heap of the times of the slowest items named
        self._detail_bytes: Counter[str] = Counter()

    def add(self, event: events.Event | schema.Line, time: float) -> None:
        self._now = max(time - self._started, 0)
        match event:
            case events.ItemsFinished():
                self._running.pop(event.worker, None)
                start = max(event.start - self._started, 0)
                self._items.add(self._number(event.call), event, start)
            case events.WorkerSampled():
                self._sample(event)
            case events.DaskTaskFinished():
                self._dask_task(event)
            case events.ItemFailed():
                self._running.pop(event.worker, None)
                self._failures.add(self._number(event.call), event, self._now)
            case events.ItemsRunning():
                self._name_slow_items(event)
            case events.ItemsRestored():
                self._write(schema.RestoredLine(self._number(event.call), event.count))
            case events.CallStarted():
                self._start_call(event)
            case events.CallEnded() if event.call in self._open:
                call, shared = self._open.pop(event.call)
                if not shared or event.outcome == "failed":
                    self._write(schema.CallEndLine(call, event.outcome), optional=shared)
            case events.JobChanged():
                only_a_new_reason = self._job_states.pop(event.job, None) == event.state
                self._write(from_event(schema.JobLine, event), optional=only_a_new_reason)
                if event.state in events.LIVE_JOB_STATES:
                    self._job_states[event.job] = event.state
            case events.WorkerStarted():
                self._write(from_event(schema.WorkerStartLine, event))
            case events.WorkerReady(worker) if worker not in self._ready:  # it may be sent again
                self._ready[worker] = event.pool or ""
                self._write(from_event(schema.WorkerReadyLine, event))
            case events.WorkerEnded():
                self._end_worker(event)
            case events.Scaled():
                self._write(schema.ScaledLine(event.workers, event.reason), optional=True)
            case events.Notice():
                self._write(schema.NoticeLine(event.level, clip(event.text, 4000)), optional=True)
            case events.ClusterFailed(error, message):
                self._write(schema.ErrorLine(error, clip(message, 16_000)), optional=True)
            case schema.Line():
                self._write(event)

    def flush(self, time: float, last: bool = False) -> str:
        """Return the text to append."""
        now = max(time - self._started, 0)
        lines = [*self._lines, *self._items.flush(now, last), *self._failures.flush(now, last)]
        self._lines.clear()
        if self._samples and (last or self._sample_interval.is_due(now)):
            samples = encode(schema.SamplesLine(list(self._samples.values())), now)
            lines.append(self._sample_interval.spend(samples, now))
            self._samples.clear()
        if last:
            lines.append(encode(schema.EndLine(), now))
        return "".join(lines)

    def _write(self, line: schema.Line, optional: bool = False) -> None:
        """An optional line could repeat without end, so each kind of them has a budget."""
        text = encode(line, self._now)
        if not optional or self._afford(type(line).__name__, len(text)):
            self._lines.append(text)

    def _afford(self, kind: str, size: int) -> bool:
        self._detail_bytes[kind] += size
        return self._detail_bytes[kind] <= _DETAIL_BYTES

    def _start_call(self, event: events.CallStarted) -> None:
        name = event.name[:200]
        pool = event.pool or ""
        if event.kind == "submit" or self._calls >= SEPARATE_CALLS:
            self._open[event.call] = (self._share(event.kind, name, pool), True)
            return
        self._calls += 1
        self._open[event.call] = (self._calls, False)
        total = schema.countable(event.total)
        self._write(schema.CallLine(self._calls, event.kind, name, total, list(event.grid), pool))

    def _share(self, kind: str, name: str, pool: str = "") -> int:
        """Find the one entry that stands for all such calls of a function."""
        if (kind, name, pool) not in self._shared and len(self._shared) >= SEPARATE_CALLS:
            name = "other functions"
        if (kind, name, pool) not in self._shared:
            self._calls += 1
            self._shared[kind, name, pool] = self._calls
            self._write(schema.CallLine(self._calls, kind, name, pool=pool))
            self._write(schema.CallEndLine(self._calls, "shared"))
        return self._shared[kind, name, pool]

    def _number(self, call: int) -> int:
        if call in self._open:
            return self._open[call][0]
        return self._share("map", "calls that had ended")

    def _dask_task(self, event: events.DaskTaskFinished) -> None:
        """Record it as an item, named by its key, of one call that stands for all Dask tasks."""
        call = self._share("dask", "Dask tasks", self._ready.get(event.worker, ""))
        index = self._dask_tasks
        self._dask_tasks += 1
        seconds = max(event.seconds, 0)
        if event.failed:
            message = "raised an exception: its future holds it"
            failure = events.ItemFailed(
                call, index, event.key, "exception", message, "", event.worker, seconds, 1, True
            )
            self._failures.add(call, failure, self._now)
            return
        if self._items.is_exact or self._is_among_slowest(seconds):
            self._items.name(call, index, event.key)
        finished = events.ItemsFinished(call, event.worker, [index], event.start, [seconds])
        self._items.add(call, finished, max(event.start - self._started, 0))

    def _is_among_slowest(self, seconds: float) -> bool:
        if len(self._named_seconds) < SLOWEST:
            heapq.heappush(self._named_seconds, seconds)
            return True
        return heapq.heappushpop(self._named_seconds, seconds) < seconds

    def _name_slow_items(self, event: events.ItemsRunning) -> None:
        """Keep the arguments of long items. Only this event has them, while the items run."""
        for item in event.items:
            key = (item.call, item.index)
            if key in self._named or item.call not in self._open:
                continue
            if self._afford("names", len(item.item) + 90) or self._is_among_slowest(item.seconds):
                self._items.name(self._number(item.call), item.index, item.item)
                self._named.add(key)
        self._named &= {(item.call, item.index) for item in event.items}

    def _sample(self, event: events.WorkerSampled) -> None:
        """Keep the latest sample of each worker, with the peaks of those that it replaces."""
        # The first stays too: an attached run counts a worker's CPU time from there.
        key = (event.worker, event.worker not in self._resident)
        row = self._samples.setdefault(key, schema.SampleRow(event.worker, 0, 0, 0, 0, 0))
        self._running[event.worker] = event.running
        row.time = round(self._now, 2)
        row.peak = max(row.peak, event.peak // 1024, event.memory // 1024)
        self._resident[event.worker] = max(event.resident, self._resident.get(event.worker, 0))
        row.cpu = round(event.cpu_seconds, 2)
        row.held = max(row.held, event.held // 1024)
        row.running = round(max([0, *(running.seconds for running in event.running)]), 1)

    def _end_worker(self, event: events.WorkerEnded) -> None:
        self._ready.pop(event.worker, None)
        # A worker that went with its job has no last words, so its last sample must do.
        last_seen = self._running.pop(event.worker, ())
        cut_off = last_seen if event.running is None else event.running
        stack = clip(event.stack, 8000)
        line = from_event(
            schema.WorkerEndLine,
            event,
            resident=self._resident.pop(event.worker, 0),
            stack=stack if self._afford("stacks", len(stack)) else "",
            cpu=round(event.cpu_seconds, 2),
            running=[round(max(running.seconds, 0), 3) for running in cut_off],
        )
        self._write(line)

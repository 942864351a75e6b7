"""Reads a record, whether its run is live, closed or was killed, and however damaged it is."""

import zlib
from collections import Counter, defaultdict

import numpy as np

from daskrig._errors import ConfigError
from daskrig._events import LIVE_JOB_STATES
from daskrig._observe.record import schema
from daskrig._observe.record.history import RecordedCall, RecordedJob, RecordedWorker, RunHistory
from daskrig._observe.record.tables import ITEM, SAMPLE, SPAN, Table, histogram_of, unpack
from daskrig._runs import RECORD, Run

LONGEST_LINE = 2**25
_LAST_BIN = 18 * schema.BINS_PER_DECADE


def read(run: Run) -> RunHistory:
    alive = run.is_alive()  # first, so that a run which closes meanwhile doesn't look killed
    history = RunHistory(run.name, "running" if alive else "killed", schema.read_run_status(run))
    reader = _Reader(history)
    try:
        with open(run.path / RECORD, "rb") as file:
            while text := file.readline(LONGEST_LINE):
                reader.take(text)
    except OSError as error:
        raise ConfigError(
            f"The record of run {run.name} can't be read: {error}.\n"
            f"  `daskrig logs {run.name}` may still show what its workers printed."
        ) from None
    reader.finish()
    return history


class _Reader:
    """Any line may be missing, so a worker or call begins where it is first named."""

    def __init__(self, history: RunHistory) -> None:
        self._history = history
        self._now = 0.0
        # Rows are gathered by call or by worker, and become tables in `finish`.
        self._items: dict[int, schema.ItemsLine] = defaultdict(schema.ItemsLine)
        self._slowest: dict[int, list[tuple[int, int, float, float, int]]] = defaultdict(list)
        self._samples: dict[str, list[tuple[float, ...]]] = defaultdict(list)
        self._spans: list[tuple[int, float, float, float]] = []

    def take(self, text: bytes) -> None:
        try:
            line = schema.decode(text)
            if isinstance(line, schema.PackedLine):
                line = schema.decode(zlib.decompressobj().decompress(line.data, LONGEST_LINE))
        except (*schema.DAMAGE, zlib.error):
            self._history.damaged += text.endswith(b"\n")  # a torn last line is no surprise
            return
        if line:
            self._now = line.t
            self._history.seconds = max(self._history.seconds, line.t)
            self._apply(line)

    def _apply(self, line: schema.Line) -> None:
        history = self._history
        match line:
            case schema.RunLine() if line.format > schema.FORMAT:
                raise ConfigError(
                    f"Run {history.name} has a record of format {line.format}, and this "
                    f"daskrig reads up to {schema.FORMAT}. Upgrade daskrig."
                )
            case schema.RunLine():
                history.run = line
            case schema.DaskLine():
                history.dask = line
            case schema.NoticeLine():
                history.notices.append(line.text)
            case schema.ErrorLine():
                history.errors.append(line)
            case schema.ScaledLine() if line.reason:
                history.notices.append(f"Short of workers: {line.reason}")
            case schema.JobLine():
                self._change_job(line)
            case schema.WorkerStartLine():
                worker = self._worker(line.worker)
                worker.job = line.job
                worker.pool = line.pool
                worker.host = line.host
                worker.pid = line.pid
            case schema.WorkerReadyLine():
                worker = self._worker(line.worker)
                worker.ready = line.t
                worker.host = line.host
                worker.pid = line.pid
                worker.threads = max(line.threads, 1)
                worker.limit = line.memory
            case schema.WorkerEndLine():
                worker = self._worker(line.worker)
                worker.ended = max(line.t, worker.started)
                worker.end = line
            case schema.SamplesLine():
                for row in line.rows:
                    sample = (row.time, row.peak * 1024, row.cpu, row.held * 1024, row.running)
                    self._samples[self._worker(row.worker).name].append(sample)
            case schema.CallLine():
                call = self._call(line.call)
                call.kind = line.kind
                call.name = line.name
                call.pool = line.pool
                call.total = line.total
                call.grid = line.grid if all(line.grid) else []
            case schema.CallEndLine():
                call = self._call(line.call)
                call.outcome = line.outcome
                call.ended = None if line.outcome == "shared" else line.t
            case schema.RestoredLine():
                self._call(line.call).restored += line.count
            case schema.ItemsLine():
                self._add_items(line)
            case schema.TotalsLine():
                self._add_totals(line)
            case schema.WorkLine():
                for work in line.rows:
                    number = self._worker(work.worker).number
                    self._spans.append((number, work.start, max(work.start, work.end), work.busy))
            case schema.TracebackLine():
                history.tracebacks[line.id] = line.text
            case schema.FailuresLine():
                history.failures += line.rows
                for failure in line.rows:
                    self._call(failure.call).failed += failure.final
                    if failure.worker:
                        self._add_span(self._worker(failure.worker), failure.end, failure.seconds)
            case schema.EndLine():
                history.state = "closed"

    def _worker(self, name: str) -> RecordedWorker:
        workers = self._history.workers
        if name not in workers:
            workers[name] = RecordedWorker(name, len(workers), self._now)
        return workers[name]

    def _call(self, number: int) -> RecordedCall:
        if number not in self._history.calls:
            self._history.calls[number] = RecordedCall(number)
        return self._history.calls[number]

    def _change_job(self, line: schema.JobLine) -> None:
        line.workers = max(line.workers, 1)
        line.cores = max(line.cores, 1)
        job = self._history.jobs.setdefault(line.job, RecordedJob(line.job, line, submitted=line.t))
        job.latest = line
        if line.state not in LIVE_JOB_STATES:
            job.ended = line.t if job.ended is None else job.ended
        elif line.state != "running":
            job.queue_reason = line.reason or job.queue_reason
        elif job.started is None:
            job.started = line.t

    def _add_items(self, line: schema.ItemsLine) -> None:
        """Join a call's lines into one, because NumPy is quick only on long columns."""
        self._call(line.call).names.update((pair.key, pair.value) for pair in line.names)
        for name in line.workers:
            self._worker(name)
        joined = self._items[line.call]
        joined.workers += line.workers
        joined.starts += line.starts
        joined.sizes += line.sizes
        joined.indices += line.indices
        joined.seconds += line.seconds
        joined.attempts += line.attempts

    def _add_totals(self, line: schema.TotalsLine) -> None:
        call = self._call(line.call)
        call.done += line.count
        call.seconds += line.seconds
        call.histogram += Counter({p.key: p.value for p in line.histogram if p.key <= _LAST_BIN})
        self._slowest[line.call] += [
            (row.index, self._worker(row.worker).number, row.start, row.seconds, row.attempts)
            for row in line.slowest
        ]

    def _add_span(self, worker: RecordedWorker, end: float, seconds: float) -> None:
        self._spans.append((worker.number, max(end - seconds, 0), end, min(seconds, end)))

    def finish(self) -> None:
        history = self._history
        if history.run_status and history.state != "closed":
            history.seconds = max(history.seconds, history.run_status.seconds)
            if history.run_status.closed:  # so the record's last line is missing, at least
                history.state = "closed"
                history.damaged += 1
        for worker in history.workers.values():
            worker.samples = np.array(self._samples[worker.name], SAMPLE)
            worker.peak = int(worker.samples["peak"].max(initial=worker.end.peak))
            worker.cpu = float(worker.samples["cpu"].max(initial=worker.end.cpu))
            if history.run.backend in ("attach", "gateway"):  # It had a life before this run.
                worker.cpu -= float(worker.samples["cpu"].min(initial=worker.cpu))
        numbers = {name: worker.number for name, worker in history.workers.items()}
        batches = []
        for number in {*self._items, *self._slowest}:
            items, spans = unpack(self._items[number], numbers)
            batches.append(spans)
            call = history.calls[number]
            call.done += len(items)
            call.seconds += float(items["seconds"].sum())
            call.histogram += histogram_of(items["seconds"])
            call.items = np.concatenate([items, np.array(self._slowest[number], ITEM)])
        self._add_unfinished_work(np.concatenate([*batches, np.array(self._spans, SPAN)]))
        history.spans = np.concatenate([*batches, np.array(self._spans, SPAN)])
        self._time_jobs()

    def _add_unfinished_work(self, spans: Table) -> None:
        """Count the time of items that were cut off, or are still running."""
        history = self._history
        latest = np.zeros(len(history.workers))
        np.maximum.at(latest, spans["worker"], spans["end"])
        blamed = history.blamed_workers()
        # Their items' time is in the failures, unless it was the scheduler that killed them.
        blamed -= {failure.worker for failure in history.failures if not failure.seconds}
        for worker in history.workers.values():
            if worker.ended is not None and worker.name not in blamed:
                for seconds in worker.end.running:
                    self._add_span(worker, worker.ended, seconds)
            elif worker.ended is None and len(worker.samples):
                time, *_, running = worker.samples[-1].tolist()
                since = max(time - running, latest[worker.number])
                if since < time:
                    self._add_span(worker, history.seconds, max(history.seconds - since, 0))

    def _time_jobs(self) -> None:
        """The queue is polled seldom, so a job's workers know better when it ran."""
        history = self._history
        workers = defaultdict(list)
        for worker in history.workers.values():
            workers[worker.job].append(worker)
        for job in history.jobs.values():
            if own := workers[job.name]:
                first = min(worker.started for worker in own)
                job.started = first if job.started is None else min(job.started, first)
                job.submitted = min(job.submitted, job.started)
                if job.ended is not None or history.state == "closed":
                    job.ended = max(history.end_of(worker) for worker in own)

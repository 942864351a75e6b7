"""Reads a record, whether its run is live, closed or was killed, and however damaged it is."""

import json
import zlib
from base64 import b64decode
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._events import LIVE_JOB_STATES
from daskrig._observe.record import schema
from daskrig._observe.record.history import (
    ITEM,
    SAMPLE,
    SPAN,
    Call,
    Failure,
    History,
    Job,
    Table,
    Worker,
    histogram_of,
)
from daskrig._runs import RECORD, Run

LONGEST_LINE = 2**25
_LAST_BIN = 18 * schema.BINS_PER_DECADE


def read(run: Run) -> History:
    alive = run.is_alive()  # first, so that a run which closes meanwhile doesn't look killed
    history = History(run.name, schema.conform(schema.RunLine, {}))
    history.state, history.snapshot = "running" if alive else "killed", schema.read_snapshot(run)
    reader = _Reader(history)
    for line in _lines(run):
        try:
            reader.take(line)
        except ConfigError:
            raise
        except (ValueError, RecursionError, zlib.error):
            history.damaged += line.endswith(b"\n")  # a torn last line is no surprise
    reader.finish()
    return history


def _lines(run: Run) -> Iterator[bytes]:
    try:
        with open(run.path / RECORD, "rb") as file:
            yield from iter(lambda: file.readline(LONGEST_LINE), b"")
    except OSError as error:
        raise ConfigError(
            f"The record of run {run.name} can't be read: {error}.\n"
            f"  `daskrig logs {run.name}` may still show what its workers printed."
        ) from None


@dataclass
class _Batches:
    """A call's items in their stored form, to be unpacked all at once."""

    workers: list[int] = field(default_factory=list)
    starts: list[float] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    runs: list[int] = field(default_factory=list)
    seconds: bytearray = field(default_factory=bytearray)
    attempts: dict[int, int] = field(default_factory=dict)

    def unpack(self) -> tuple[Table, Table]:
        """Give a row for each item, and a span for each batch."""
        sizes, runs = np.array(self.sizes, "i8"), np.array(self.runs, "i8")
        seconds = np.frombuffer(self.seconds, "<f4")
        items = np.zeros(len(seconds), ITEM)
        items["seconds"] = np.where(np.isfinite(seconds), seconds, 0).clip(0, 1e9)
        lengths = runs[1::2]
        items["index"] = np.arange(len(items)) + (runs[::2] - lengths.cumsum() + lengths).repeat(
            lengths
        )
        items["worker"] = np.array(self.workers, "i4").repeat(sizes)
        before = np.concatenate([[0], items["seconds"].cumsum()])
        ends = sizes.cumsum()
        items["start"] = before[:-1] + (self.starts - before[ends - sizes]).repeat(sizes)
        items["attempts"] = 1
        again = np.isin(items["index"], list(self.attempts))
        items["attempts"][again] = [self.attempts[at] for at in items["index"][again].tolist()]
        spans = np.zeros(len(sizes), SPAN)
        spans["worker"], spans["start"] = self.workers, self.starts
        spans["busy"] = before[ends] - before[ends - sizes]
        spans["end"] = spans["start"] + spans["busy"]
        return items, spans


class _Reader:
    def __init__(self, history: History) -> None:
        self._history = history
        self._now = 0.0
        self._batches: dict[int, _Batches] = defaultdict(_Batches)
        self._slowest: dict[int, list[tuple[int, int, float, float, int]]] = defaultdict(list)
        self._samples: dict[str, list[tuple[float, ...]]] = defaultdict(list)
        self._spans: list[tuple[int, float, float, float]] = []

    def take(self, text: bytes, packed: bool = False) -> None:
        fields = json.loads(text)
        if not isinstance(fields, dict) or not isinstance(fields.get("type"), str):
            raise ValueError("not a line of a record")
        kind = fields["type"]
        if kind not in schema.LINES:
            return
        line: Any = schema.conform(schema.LINES[kind], fields)
        self._now = schema.conform(float, fields.get("t"))
        self._history.seconds = max(self._history.seconds, self._now)
        if kind != "packed":
            getattr(self, f"_on_{kind}")(line)
        elif not packed:
            self.take(zlib.decompressobj().decompress(b64decode(line["data"]), LONGEST_LINE), True)

    def _worker(self, name: str) -> Worker:
        workers = self._history.workers
        if name not in workers:
            workers[name] = Worker(name, len(workers), self._now)
        return workers[name]

    def _call(self, number: int) -> Call:
        if number not in self._history.calls:
            self._history.calls[number] = Call(number, self._now)
        return self._history.calls[number]

    def _on_run(self, line: schema.RunLine) -> None:
        if line["format"] > schema.FORMAT:
            raise ConfigError(
                f"Run {self._history.name} has a record of format {line['format']}, and this "
                f"daskrig reads up to {schema.FORMAT}. Upgrade daskrig."
            )
        self._history.run = line

    def _on_dask(self, line: schema.DaskLine) -> None:
        self._history.dask = line

    def _on_notice(self, line: schema.NoticeLine) -> None:
        self._history.notices.append(line["text"])

    def _on_error(self, line: schema.ErrorLine) -> None:
        self._history.errors.append(line)

    def _on_scaled(self, line: schema.ScaledLine) -> None:
        if line["reason"]:
            self._history.notices.append(f"Short of workers: {line['reason']}")

    def _on_end(self, line: schema.EndLine) -> None:
        self._history.state = "closed"

    def _on_job(self, line: schema.JobLine) -> None:
        job = self._history.jobs.setdefault(line["job"], Job(line["job"], self._now))
        job.id, job.state, job.reason = line["id"], line["state"], line["reason"]
        job.workers, job.cores = max(line["workers"], 1), max(line["cores"], 1)
        job.exit_code = line["exit_code"]
        if job.state not in LIVE_JOB_STATES:
            job.ended = self._now if job.ended is None else job.ended
        elif job.state != "running":
            job.queue_reason = job.reason or job.queue_reason
        elif job.started is None:
            job.started = self._now

    def _on_worker_start(self, line: schema.WorkerStartLine) -> None:
        worker = self._worker(line["worker"])
        worker.job, worker.host, worker.pid = line["job"], line["host"], line["pid"]

    def _on_worker_ready(self, line: schema.WorkerReadyLine) -> None:
        worker = self._worker(line["worker"])
        worker.host, worker.pid, worker.ready = line["host"], line["pid"], self._now
        worker.threads, worker.limit = max(line["threads"], 1), max(line["memory"], 0)

    def _on_worker_end(self, line: schema.WorkerEndLine) -> None:
        worker = self._worker(line["worker"])
        worker.ended = max(self._now, worker.started)
        worker.cause, worker.detail, worker.stack = line["cause"], line["detail"], line["stack"]
        worker.peak, worker.cpu = max(worker.peak, line["peak"]), max(worker.cpu, line["cpu"])
        worker.interrupted = line["running"]

    def _on_samples(self, line: schema.SamplesLine) -> None:
        for row in line["rows"]:
            self._samples[self._worker(row[0]).name].append(row[1:])

    def _on_call(self, line: schema.CallLine) -> None:
        call = self._call(line["call"])
        call.kind, call.name, call.total = line["kind"], line["name"], line["total"]
        call.grid = line["grid"] if all(length > 0 for length in line["grid"]) else []

    def _on_call_end(self, line: schema.CallEndLine) -> None:
        call = self._call(line["call"])
        call.outcome = line["outcome"]
        call.ended = None if call.outcome == "shared" else self._now

    def _on_restored(self, line: schema.RestoredLine) -> None:
        self._call(line["call"]).restored += max(line["count"], 0)

    def _on_items(self, line: schema.ItemsLine) -> None:
        seconds, runs, sizes = b64decode(line["seconds"]), line["indices"], line["sizes"]
        if not (
            len(line["workers"]) == len(line["starts"]) == len(sizes)
            and len(seconds) == 4 * sum(sizes) == 4 * sum(runs[1::2])
            and len(runs) % 2 == 0
            and min(runs + sizes, default=0) >= 0
        ):
            raise ValueError("the columns don't match")
        self._call(line["call"]).names.update(line["names"])
        batches = self._batches[line["call"]]
        batches.attempts.update(line["attempts"])
        batches.workers += [self._worker(name).number for name in line["workers"]]
        batches.starts += line["starts"]
        batches.sizes += sizes
        batches.runs += runs
        batches.seconds += seconds

    def _on_totals(self, line: schema.TotalsLine) -> None:
        call = self._call(line["call"])
        call.done += max(line["count"], 0)
        call.seconds += line["seconds"]
        call.histogram.update({b: n for b, n in line["histogram"] if 0 <= b <= _LAST_BIN and n > 0})
        self._slowest[call.number] += [
            (index, self._worker(worker).number, start, seconds, attempts)
            for index, worker, start, seconds, attempts in line["slowest"]
        ]

    def _on_work(self, line: schema.WorkLine) -> None:
        for name, start, end, busy in line["rows"]:
            self._spans.append((self._worker(name).number, start, max(start, end), busy))

    def _on_traceback(self, line: schema.TracebackLine) -> None:
        self._history.tracebacks[line["id"]] = line["text"]

    def _on_failures(self, line: schema.FailuresLine) -> None:
        for failure in map(Failure._make, line["rows"]):
            self._history.failures.append(failure)
            self._call(failure.call).failed += failure.final
            if failure.worker:
                self._add_span(self._worker(failure.worker), failure.end, failure.seconds)

    def _add_span(self, worker: Worker, end: float, seconds: float) -> None:
        self._spans.append((worker.number, max(end - seconds, 0), end, min(seconds, end)))

    def finish(self) -> None:
        history = self._history
        if history.snapshot and history.state != "closed":
            history.seconds = max(history.seconds, history.snapshot["seconds"])
            if history.snapshot["closed"]:  # so the record's last line is missing, at least
                history.state, history.damaged = "closed", history.damaged + 1
        for name, rows in self._samples.items():
            worker = history.workers[name]
            worker.samples = np.array(rows, SAMPLE)
            worker.samples["peak"] *= 1024
            worker.samples["held"] *= 1024
            worker.peak = max(worker.peak, int(worker.samples["peak"].max()))
            worker.cpu = max(worker.cpu, float(worker.samples["cpu"].max()))
        spans = [self._unpack(history.calls[n]) for n in {*self._batches, *self._slowest}]
        self._add_unfinished_work(np.concatenate([*spans, np.array(self._spans, SPAN)]))
        history.spans = np.concatenate([*spans, np.array(self._spans, SPAN)])
        self._time_jobs()

    def _unpack(self, call: Call) -> Table:
        items, spans = self._batches[call.number].unpack()
        call.done += len(items)
        call.seconds += float(items["seconds"].sum())
        call.histogram.update(histogram_of(items["seconds"]))
        call.items = np.concatenate([items, np.array(self._slowest[call.number], ITEM)])
        return spans

    def _add_unfinished_work(self, spans: Table) -> None:
        """Count the time of items that were cut off, or are still running."""
        history = self._history
        latest = np.zeros(len(history.workers))
        np.maximum.at(latest, spans["worker"], spans["end"])
        blamed = history.blamed_workers()
        for worker in history.workers.values():
            if worker.ended is not None and worker.name not in blamed:
                for seconds in worker.interrupted:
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

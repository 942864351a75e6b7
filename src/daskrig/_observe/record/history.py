"""A run as its record tells it. Times are seconds since the run began."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from daskrig._observe.record import schema
from daskrig._observe.record.tables import ITEM, SAMPLE, SPAN, Table, spans_of


@dataclass
class RecordedJob:
    name: str
    latest: schema.JobLine
    submitted: float
    started: float | None = None
    ended: float | None = None
    queue_reason: str = ""  # the last one given while it waited


@dataclass
class RecordedWorker:
    name: str
    number: int  # as tables refer to it
    started: float
    job: str = ""
    pool: str = ""
    host: str = ""
    pid: int = 0
    threads: int = 1
    limit: int = 0
    ready: float | None = None
    ended: float | None = None
    end: schema.WorkerEndLine = field(default_factory=schema.WorkerEndLine)  # empty until then
    peak: int = 0
    cpu: float = 0.0
    samples: Table = field(default_factory=lambda: np.zeros(0, SAMPLE))


@dataclass
class RecordedCall:
    number: int
    kind: str = "map"
    name: str = "?"
    pool: str = ""
    total: int | None = None
    grid: list[int] = field(default_factory=list)
    ended: float | None = None
    outcome: str = "running"
    restored: int = 0
    done: int = 0  # without those restored
    failed: int = 0
    seconds: float = 0.0
    histogram: Counter[int] = field(default_factory=Counter)
    names: dict[int, str] = field(default_factory=dict)
    items: Table = field(default_factory=lambda: np.zeros(0, ITEM))  # those kept one by one

    @property
    def settled(self) -> int:
        return self.done + self.restored + self.failed


@dataclass
class RunHistory:
    name: str
    state: Literal["running", "closed", "killed"]
    run_status: schema.RunStatus | None
    run: schema.RunLine = field(default_factory=schema.RunLine)
    dask: schema.DaskLine | None = None
    seconds: float = 0.0
    jobs: dict[str, RecordedJob] = field(default_factory=dict)
    workers: dict[str, RecordedWorker] = field(default_factory=dict)
    calls: dict[int, RecordedCall] = field(default_factory=dict)
    failures: list[schema.FailureRow] = field(default_factory=list)
    tracebacks: dict[int, str] = field(default_factory=dict)
    spans: Table = field(default_factory=lambda: np.zeros(0, SPAN))  # when workers had items
    notices: list[str] = field(default_factory=list)
    errors: list[schema.ErrorLine] = field(default_factory=list)
    damaged: int = 0  # lines that could not be read

    def end_of(self, part: RecordedJob | RecordedWorker | RecordedCall) -> float:
        return self.seconds if part.ended is None else part.ended

    def left_queue(self, job: RecordedJob) -> float:
        """When a job started, or else stopped waiting."""
        return self.end_of(job) if job.started is None else job.started

    def run_time(self, job: RecordedJob) -> float:
        return max(self.end_of(job) - self.left_queue(job), 0)

    def queue_time(self, job: RecordedJob) -> float:
        return max(self.left_queue(job) - job.submitted, 0)

    def ready_spans(self) -> Table:
        """When each worker could take items."""
        workers = self.workers.values()
        return spans_of([(w.ready, self.end_of(w)) for w in workers if w.ready is not None])

    def ended_by(self, cause: str) -> list[RecordedWorker]:
        return [worker for worker in self.workers.values() if worker.end.cause == cause]

    def blamed_workers(self) -> set[str]:
        """Name the workers whose end is told as an item's failure."""
        return {f.worker for f in self.failures if f.kind not in ("exception", "pickle")}

    def expired_jobs(self) -> list[RecordedJob]:
        """Workers leave just before the limit, so the scheduler calls most such jobs completed."""
        names = {worker.job for worker in self.ended_by("walltime")}
        return [j for j in self.jobs.values() if j.latest.state == "expired" or j.name in names]

    def is_complete(self) -> bool:
        """Tell whether every item had its turn. An endless stream has no last item."""
        return self.state == "closed" and all(
            call.outcome != "failed" if call.total is None else call.settled >= call.total
            for call in self.calls.values()
        )

    def setting(self, name: str) -> str:
        return next((row.text for row in self.run.settings if row.name == name), "")

    def uses(self, setting: str) -> bool:
        return any(row.name == setting and row.used for row in self.run.settings)

    @cached_property
    def has_queue(self) -> bool:
        """Whether the back end is a batch scheduler."""
        return self.uses("walltime")

    @cached_property
    def pools(self) -> dict[str, "RunHistory"]:
        """Each pool as if it were a run of its own. The cluster's own workers are the pool `""`."""
        named = (worker.pool for worker in self.workers.values())  # An attached run has only these.
        names = dict.fromkeys(["", *self.run.pools, *named])
        return {name: self._of_pool(name) if len(names) > 1 else self for name in names}

    def _of_pool(self, pool: str) -> "RunHistory":
        """The rows of items keep the numbers that their workers have in the whole run."""
        workers = [worker for worker in self.workers.values() if worker.pool == pool]
        numbers = np.full(len(self.workers), -1)
        numbers[[worker.number for worker in workers]] = range(len(workers))
        spans = self.spans.copy()
        spans["worker"] = numbers[spans["worker"]]
        calls = {number: call for number, call in self.calls.items() if call.pool == pool}
        return replace(
            self,
            run=self.run.pools.get(pool, self.run),
            jobs={name: job for name, job in self.jobs.items() if job.latest.pool == pool},
            workers={w.name: replace(w, number=number) for number, w in enumerate(workers)},
            calls=calls,
            failures=[failure for failure in self.failures if failure.call in calls],
            spans=spans[spans["worker"] >= 0],
        )

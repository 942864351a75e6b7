"""What a run booked, and what it did with it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from daskrig._observe.record import schema
from daskrig._observe.record.history import Call, History, Table, Worker


@dataclass(frozen=True)
class Usage:
    """Core-seconds, unless said otherwise. Working, idle and overhead add up to booked."""

    booked: float
    working: float
    idle: float
    overhead: float  # jobs and workers starting, and being replaced
    cpu: float
    cost: float | None
    peak: int  # bytes, of any one worker
    limit: int  # bytes, of the usual worker
    workers: int  # at once
    queue_waits: list[float]  # seconds, for each job


def cores_of(history: History, worker: Worker) -> float:
    job = history.jobs.get(worker.job)
    return job.cores / job.workers if job else worker.threads


def busy_seconds(history: History) -> Table:
    """Sum the times of each worker's items."""
    return np.bincount(history.spans["worker"], history.spans["busy"], len(history.workers))


def usage(history: History) -> Usage:
    workers, jobs = history.workers.values(), history.jobs.values()
    booked = sum(
        job.cores * max(history.end_of(job) - job.started, 0)
        for job in jobs
        if job.started is not None
    )
    working = ready = 0.0
    for worker, busy in zip(workers, busy_seconds(history).tolist(), strict=True):
        cores, end = cores_of(history, worker), history.end_of(worker)
        if worker.job not in history.jobs:
            booked += cores * max(end - worker.started, 0)
        if worker.ready is not None:
            ready += cores * max(end - worker.ready, 0)
            working += cores * min(busy / worker.threads, max(end - worker.ready, 0))
    booked = max(booked, ready)
    limits = [worker.limit for worker in workers if worker.limit]
    rate = history.run["rate"]
    return Usage(
        booked=booked,
        working=working,
        idle=max(ready - working, 0),
        overhead=booked - ready,
        cpu=sum(worker.cpu for worker in workers),
        cost=None if rate is None else rate * booked / 3600,
        peak=max((worker.peak for worker in workers), default=0),
        limit=min(limits, default=0),
        workers=_at_once(history),
        queue_waits=[
            max((history.end_of(job) if job.started is None else job.started) - job.submitted, 0)
            for job in jobs
            if history.has_queue
        ],
    )


def _at_once(history: History) -> int:
    """Count the most workers that were ready together, but for brief overlaps."""
    ready = history.ready_spans()
    changes = sorted([(start, 1) for start, _ in ready] + [(end, -1) for _, end in ready])
    held: dict[int, float] = defaultdict(float)
    count = 0
    for (time, change), (until, _) in pairwise(changes):
        count += change
        if count > 0:
            held[count] += until - time
    left = sum(held.values()) / 10
    for count in sorted(held, reverse=True):
        left -= held[count]
        if left <= 0:
            return count
    return min(len(ready), 1)


def covered(spans: Table) -> float:
    """Measure the time during which at least one of the spans was open."""
    spans = spans[np.argsort(spans["start"])]
    reached = np.maximum.accumulate(np.concatenate([[0], spans["end"]]))
    return float((reached[1:] - np.maximum(spans["start"], reached[:-1])).clip(0).sum())


def bin_edge(number: float) -> float:
    return float(schema.SHORTEST * 10 ** (number / schema.BINS_PER_DECADE))


def typical_seconds(calls: Iterable[Call]) -> float:
    """Find the median time of the calls' items: roughly, if not all of them were kept."""
    calls = list(calls)
    if all(len(call.items) == call.done for call in calls):
        times = np.concatenate([call.items["seconds"] for call in calls])
        return float(np.median(times)) if len(times) else 0.0
    histogram = sum((call.histogram for call in calls), Counter[int]())
    left = histogram.total() / 2
    for number in sorted(histogram):
        left -= histogram[number]
        if left <= 0:
            return bin_edge(number + 0.5)
    return 0.0


def core_time_text(seconds: float) -> str:
    units = ((3600, "hours"), (60, "minutes"))
    size, unit = next((u for u in units if seconds >= u[0]), (1, "seconds"))
    amount = seconds / size
    return f"{amount:,.0f} core-{unit}" if amount >= 10 else f"{amount:.1f} core-{unit}"

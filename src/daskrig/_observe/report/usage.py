"""What a run booked, and what it did with it."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from daskrig._observe.record.history import RecordedCall, RecordedWorker, RunHistory
from daskrig._observe.record.tables import Table, bin_edge
from daskrig._units import in_largest_unit, size_text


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
    pools: dict[str, "Usage"] = field(default_factory=dict)  # if it has any; its own workers are ""


def cores_of(history: RunHistory, worker: RecordedWorker) -> float:
    job = history.jobs.get(worker.job)
    return job.latest.cores / job.latest.workers if job else worker.threads


def busy_seconds(history: RunHistory) -> Table:
    """Sum the times of each worker's items."""
    return np.bincount(history.spans["worker"], history.spans["busy"], len(history.workers))


def measure_usage(history: RunHistory) -> Usage:
    whole = _measure(history)
    if len(history.pools) == 1:
        return whole
    pools = {name: _measure(part) for name, part in history.pools.items()}
    costs = [usage.cost for usage in pools.values() if usage.cost is not None]  # each at its rate
    return replace(whole, cost=sum(costs) if costs else None, pools=pools)


def _measure(history: RunHistory) -> Usage:
    workers = history.workers.values()
    jobs = history.jobs.values()
    booked = sum(job.latest.cores * history.run_time(job) for job in jobs)
    working = 0.0
    ready = 0.0
    for worker, busy in zip(workers, busy_seconds(history).tolist(), strict=True):
        cores = cores_of(history, worker)
        if worker.job not in history.jobs:  # as on an attached cluster
            booked += cores * max(history.end_of(worker) - worker.started, 0)
        if worker.ready is not None:
            seconds = max(history.end_of(worker) - worker.ready, 0)
            ready += cores * seconds
            working += cores * min(busy / worker.threads, seconds)
    booked = max(booked, ready)
    return Usage(
        booked=booked,
        working=working,
        idle=max(ready - working, 0),
        overhead=booked - ready,
        cpu=sum(worker.cpu for worker in workers),
        cost=None if history.run.rate is None else history.run.rate * booked / 3600,
        peak=max((worker.peak for worker in workers), default=0),
        limit=min((worker.limit for worker in workers if worker.limit), default=0),
        workers=_most_at_once(history.ready_spans()),
        queue_waits=[history.queue_time(job) for job in jobs] if history.has_queue else [],
    )


def _most_at_once(spans: Table) -> int:
    """Count the most spans that were open together, for at least a tenth of the time.

    A replacement overlaps the worker that it replaces, and should not count as one more.
    """
    changes = [(start, 1) for start in spans["start"]] + [(end, -1) for end in spans["end"]]
    seconds_with: dict[int, float] = defaultdict(float)
    count = 0
    for (time, change), (until, _) in pairwise(sorted(changes)):
        count += change
        if count > 0:
            seconds_with[count] += until - time
    most_first = sorted(seconds_with.items(), reverse=True)
    return _reaching(most_first, 0.1) if seconds_with else min(len(spans), 1)


def _reaching(weighted: Sequence[tuple[int, float]], share: float) -> int:
    """Find the first value at which the weights so far make up this share of all."""
    sums = np.cumsum([weight for _, weight in weighted])
    return weighted[int(np.searchsorted(sums, share * sums[-1]))][0]


def histogram_of_calls(calls: Sequence[RecordedCall]) -> Counter[int]:
    return sum((call.histogram for call in calls), Counter[int]())


def typical_seconds(calls: Sequence[RecordedCall]) -> float:
    """Find the median time of the calls' items: roughly, if not all of them were kept."""
    if all(len(call.items) == call.done for call in calls):
        times = np.concatenate([call.items["seconds"] for call in calls])
        return float(np.median(times)) if len(times) else 0.0
    bins = sorted(histogram_of_calls(calls).items())
    return bin_edge(_reaching(bins, 0.5) + 0.5) if bins else 0.0


def limits_text(workers: Iterable[RecordedWorker]) -> str:
    """With `max_memory`, workers have different limits."""
    limits = sorted({worker.limit for worker in workers if worker.limit})
    if len(limits) == 1:
        return f"the limit of {size_text(limits[0])}"
    return f"limits of {size_text(limits[0])} to {size_text(limits[-1])}"


def core_time_text(seconds: float) -> str:
    amount, unit = in_largest_unit(seconds, {"hours": 3600, "minutes": 60, "seconds": 1})
    return f"{amount:,.0f} core-{unit}" if amount >= 10 else f"{amount:.1f} core-{unit}"

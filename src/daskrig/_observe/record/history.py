"""A run as its record tells it. Times are seconds since the run began."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from daskrig._observe.record import schema

ITEM = np.dtype(
    [("index", "i8"), ("worker", "i4"), ("start", "f8"), ("seconds", "f8"), ("attempts", "i8")]
)
SPAN = np.dtype([("worker", "i4"), ("start", "f8"), ("end", "f8"), ("busy", "f8")])
# "running" is the age of the worker's oldest item.
SAMPLE = np.dtype([(name, "f8") for name in ("time", "peak", "cpu", "held", "running")])
Table = NDArray[Any]


def histogram_of(seconds: Table) -> Counter[int]:
    decades = np.log10(np.maximum(seconds / schema.SHORTEST, 1))
    counts = np.bincount((schema.BINS_PER_DECADE * decades).astype(int))
    return Counter({at: n for at, n in enumerate(counts.tolist()) if n})


def slowest_of(seconds: Table, count: int) -> Table:
    """Find the places of the longest times, in no order."""
    return (
        seconds.argpartition(-count)[-count:] if len(seconds) > count else np.arange(len(seconds))
    )


@dataclass
class Job:
    name: str
    submitted: float
    id: str = ""
    state: str = "pending"
    reason: str = ""
    queue_reason: str = ""
    workers: int = 1
    cores: int = 1
    exit_code: int | None = None
    started: float | None = None
    ended: float | None = None


@dataclass
class Worker:
    name: str
    number: int  # as tables refer to it
    started: float
    job: str = ""
    host: str = ""
    pid: int = 0
    threads: int = 1
    limit: int = 0
    ready: float | None = None
    ended: float | None = None
    cause: str = ""
    detail: str = ""
    stack: str = ""
    peak: int = 0
    cpu: float = 0.0
    interrupted: list[float] = field(default_factory=list)  # the ages of its items as it ended
    samples: Table = field(default_factory=lambda: np.zeros(0, SAMPLE))


@dataclass
class Call:
    number: int
    started: float
    kind: str = "map"
    name: str = "?"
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


class Failure(NamedTuple):
    call: int
    position: int  # the item's index
    item: str
    kind: str
    message: str
    traceback: int
    worker: str
    end: float
    seconds: float
    attempt: int
    final: bool


@dataclass
class History:
    name: str
    run: schema.RunLine
    state: Literal["running", "closed", "killed"] = "killed"
    seconds: float = 0.0
    dask: schema.DaskLine | None = None
    snapshot: schema.Snapshot | None = None
    jobs: dict[str, Job] = field(default_factory=dict)
    workers: dict[str, Worker] = field(default_factory=dict)
    calls: dict[int, Call] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    tracebacks: dict[int, str] = field(default_factory=dict)
    spans: Table = field(default_factory=lambda: np.zeros(0, SPAN))  # when workers had items
    notices: list[str] = field(default_factory=list)
    errors: list[schema.ErrorLine] = field(default_factory=list)
    damaged: int = 0  # lines that could not be read

    def end_of(self, part: Job | Worker | Call) -> float:
        return self.seconds if part.ended is None else part.ended

    def ready_spans(self) -> list[tuple[float, float]]:
        """List when each worker could take items."""
        return [(w.ready, self.end_of(w)) for w in self.workers.values() if w.ready is not None]

    def blamed_workers(self) -> set[str]:
        """Name the workers whose end is told as an item's failure."""
        return {f.worker for f in self.failures if f.kind not in ("exception", "pickle")}

    def uses(self, setting: str) -> bool:
        return any(name == setting and used for name, _, _, used in self.run["settings"])

    @cached_property
    def has_queue(self) -> bool:
        """Whether the back end is a batch scheduler."""
        return self.uses("walltime")

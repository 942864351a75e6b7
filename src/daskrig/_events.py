"""What happens in a run, as plain data, and the bus on which the parts tell each other.

Workers are known by name. A name is never reused, so a replacement has a new one. Times are
seconds since the epoch on the driver's clock, and sizes are bytes.

A pool is one kind of workers. The cluster's own are the pool whose name is empty.
"""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, Literal

from daskrig._plain_data import PlainData

JobState = Literal[
    "pending",
    "held",
    "running",
    "completed",
    "failed",
    "cancelled",
    "expired",
    "preempted",
    "node_failed",
    "out_of_memory",
    "gone",  # the scheduler no longer knows it, and can't say how it ended
]
LIVE_JOB_STATES = frozenset({"pending", "held", "running"})

Cause = Literal[
    "crash",  # a fault signal, or an exit of its own
    "killed",  # a signal from outside, with no explanation
    "memory",  # it passed its memory limit
    "timeout",  # an item passed its time limit
    "walltime",  # its job's time ran out
    "evicted",  # its job was cancelled or pre-empted, or its node failed
    "lost",  # it vanished, and nothing says what it was running
    "recycled",  # replaced on purpose: lifetime, leaks, or to stop cancelled items
    "retired",  # no longer needed, or the cluster closed
    "setup",  # it failed before it could take work
]
# The detail of a worker that had not left by its job's end, and was killed. Records hold it.
WALLTIME_ENDED = "its job's walltime ended"


def job_prefix(pool: str) -> str:
    """How the names of a pool's jobs and workers start: `j1-2.1`, or `gpu-j1-2.1`."""
    return f"{pool}-j" if pool else "j"


def pool_of(name: str) -> str:
    """The pool of a submission, job or worker that daskrig has started."""
    return name.rpartition("-j")[0]


class Event(PlainData):
    """Several threads see one event, so nobody may change it."""

    # `PoolBus` sets it. An event without one is for all pools to hear.
    pool: str | None = field(default=None, kw_only=True, compare=False, repr=False)


class Notice(Event):
    """Something that the user should read. It is shown even with `progress=False`."""

    text: str
    level: Literal["info", "warning"] = "warning"


# Jobs and workers: from the back end.


class Scaled(Event):
    """The number of workers that the back end is trying to keep has changed."""

    workers: int
    reason: str = ""  # why it is short of them, if no job says: "submit limit reached"


class JobChanged(Event):
    """A job was submitted, or its state or reason changed. A local worker is a job too."""

    job: str  # our name for it
    id: str  # the scheduler's
    state: JobState
    reason: str = ""
    workers: int = 1
    cores: int = 1  # booked by the whole job
    memory: int = 0  # booked by the whole job
    exit_code: int | None = None


class WorkerStarted(Event):
    """A worker's process exists, and is being set up."""

    worker: str
    job: str
    host: str
    pid: int


class WorkerReady(Event):
    """A worker is set up and registered, and takes items."""

    worker: str
    address: str  # Dask's
    host: str
    pid: int
    threads: int
    memory: int = 0  # its limit; 0 for none
    deadline: float | None = None  # when its job ends; sent again if that changes
    guarded: bool = True  # a parent process enforces timeouts, and reports how it died
    replaceable: bool = True  # `RecycleWanted` works
    job: str = ""


class WorkerDraining(Event):
    """A worker takes no more items, and will end when its current ones do."""

    worker: str
    reason: str


class Running(PlainData):
    """What one thread of a worker is running."""

    batch: int
    position: int  # within the batch
    seconds: float
    overdue: bool = False  # it passed its timeout


class WorkerSampled(Event):
    """A periodic look at a worker."""

    worker: str
    memory: int  # now, with its child processes
    peak: int  # the most since the last sample
    cpu_seconds: float  # in total so far
    held: int = 0  # bytes of Dask results
    running: tuple[Running, ...] = ()
    in_setup: bool = False  # it is running a step
    resident: int = 0  # `memory` and mapped files, which some schedulers count too


class WorkerEnded(Event):
    """A worker is gone. Each worker that started or was ready ends once."""

    worker: str
    cause: Cause
    detail: str = ""  # "killed by SIGSEGV", "used 2.3 GiB, and its limit is 2 GiB"
    running: tuple[Running, ...] | None = None  # None: not known
    stack: str = ""  # Python's, as it died
    peak: int = 0
    cpu_seconds: float = 0.0


class ClusterFailed(Event):
    """No work can be done. Waiting calls raise this; a later call tries again."""

    error: Literal["StartupError", "SetupError", "script error"]  # the last only in the record
    message: str


# Requests: from the dispatcher to the back end.


class Demand(Event):
    """How much one driver has to do. Each replaces the one before."""

    driver: str
    slots: int  # threads that it could keep busy now
    larger: Mapping[int, int] = field(default_factory=dict)  # memory per worker: items that need it


class RecycleWanted(Event):
    """Replace a worker with a fresh one."""

    worker: str
    reason: str
    now: bool = False  # kill it, without waiting for its items
    job: bool = False  # replace its whole job, which has too little time left


class WorkerDelivered(Event):
    """A worker has finished its first item, and the driver has the outcome."""

    worker: str


# Calls and items: from the dispatcher.


class CallStarted(Event):
    call: int
    kind: Literal["map", "stream", "tiles", "submit", "reduce"]
    name: str  # the function's
    total: int | None  # None: not known
    grid: tuple[int, ...] = ()  # tiles along each tiled axis; indices run through it in C order


class ItemsRestored(Event):
    """Items came from a checkpoint. They count towards the call's total."""

    call: int
    count: int


class ItemsFinished(Event):
    """Items succeeded, one after another from `start`, on one thread of a worker."""

    call: int
    worker: str
    indices: Sequence[int]
    start: float
    seconds: Sequence[float]
    attempts: Mapping[int, int] = field(default_factory=dict)  # by index, where not 1


class ItemFailed(Event):
    """An attempt failed."""

    call: int
    index: int
    item: str  # a short repr
    kind: str  # as `TaskError.kind`
    message: str  # one line
    traceback: str
    worker: str  # empty if it never reached one
    seconds: float
    attempt: int
    final: bool  # False: it will be tried again


class SlowItem(PlainData):
    call: int
    index: int
    item: str  # a short repr
    worker: str
    seconds: float


class ItemsRunning(Event):
    """The items that have been running longest, longest first. Each replaces the one before."""

    items: tuple[SlowItem, ...]


class CallEnded(Event):
    call: int
    outcome: Literal["finished", "failed", "cancelled"]


class Waiting(Event):
    """`Cluster.wait` began to wait for this many workers, or ended (None)."""

    workers: int | None


class DaskTaskFinished(Event):
    """A task sent through `cluster.client` ran."""

    key: str
    worker: str
    start: float
    seconds: float
    failed: bool = False


class DaskTasksWaiting(Event):
    """How many tasks sent through `cluster.client` are ready to run or running."""

    count: int


# What a driver tells its back end.
Request = Demand | RecycleWanted | Waiting | WorkerDelivered
# What an attached driver adds to the record of `daskrig up` or `daskrig run`.
CallEvent = CallStarted | ItemsRestored | ItemsFinished | ItemFailed | ItemsRunning | CallEnded
Listener = Callable[[Any], None]


class Bus:
    """Passes each event to every listener, on the thread that emits it.

    Any thread may emit, so listeners must be quick and thread-safe. One that raises is logged,
    and doesn't disturb the run.
    """

    def __init__(self) -> None:
        self._listeners: tuple[tuple[Listener, Any], ...] = ()  # each with the kinds that it hears
        self._by_kind: dict[type, list[Listener]] = {}  # replaced whenever those change
        self._lock = threading.Lock()

    def subscribe(self, listener: Listener, kinds: Any = Event) -> None:
        """`kinds` are as for `isinstance`. Name them, since every batch emits an event."""
        with self._lock:
            self._listeners += ((listener, kinds),)
            self._by_kind = {}

    def unsubscribe(self, listener: Listener) -> None:
        with self._lock:
            self._listeners = tuple(pair for pair in self._listeners if pair[0] != listener)
            self._by_kind = {}

    def emit(self, event: Event) -> None:
        known = self._by_kind  # First, so that an outdated list can only go into an outdated table.
        if (listeners := known.get(type(event))) is None:
            listeners = [each for each, kinds in self._listeners if isinstance(event, kinds)]
            known[type(event)] = listeners
        for listener in listeners:
            try:
                listener(event)
            except Exception:
                logging.getLogger("daskrig").exception("Could not handle %s", type(event).__name__)

    def of_pool(self, pool: str) -> "Bus":
        return PoolBus(self, pool)


class PoolBus(Bus):
    """The bus as one pool's parts see it, so that they need not know of other pools."""

    def __init__(self, whole: Bus, pool: str) -> None:
        super().__init__()
        self._whole = whole
        self._pool = pool
        whole.subscribe(self._hear)

    def emit(self, event: Event) -> None:
        if self._pool and isinstance(event, Notice):
            event = replace(event, text=f"Pool {self._pool}: {event.text}")
        elif self._pool and isinstance(event, ClusterFailed):
            event = replace(event, message=f"Pool {self._pool}: {event.message}")
        # In place, since nobody has heard it yet, and a copy would slow every batch.
        vars(event)["pool"] = self._pool
        self._whole.emit(event)

    def of_pool(self, pool: str) -> Bus:
        return self._whole.of_pool(pool)

    def _hear(self, event: Event) -> None:
        if self._listeners and event.pool in (self._pool, None):
            super().emit(event)

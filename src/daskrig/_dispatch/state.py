"""What the dispatcher's planner knows, and the commands that it gives."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from daskrig._dispatch.backlog import Backlog
from daskrig._dispatch.batch_size import BatchSizer
from daskrig._dispatch.blame import ItemHistory, Need
from daskrig._events import Notice, RecycleWanted, WorkerReady
from daskrig._plain_data import PlainData
from daskrig._worker.exceptions import Failure


@dataclass(eq=False)
class CallState:
    id: int
    backlog: Backlog
    opened: float
    retries: int = 0
    needs_guard: bool = False  # it has a timeout
    aligns: bool = False  # its batches to the tree of a reduction
    steals_at_once: bool = False  # its labels are worth less than an idle worker
    unread: int = 0  # items known to be still to come
    unfinished: int = 0  # items read
    postponed: int = 0  # of those: they wait for the driver's next job
    paused: bool = False  # its results are not being consumed
    cancelled: bool = False
    succeeded: bool = False  # some item has, perhaps in an earlier run
    deaths_in_a_row: int = 0
    warned_of_requeues: bool = False
    patience: float = 0.05  # seconds allowed for a batch to reach its worker
    sizer: BatchSizer = field(default_factory=BatchSizer)
    history: dict[int, ItemHistory] = field(default_factory=dict)
    # Pieces of batches that died with no known culprit. They are sent as they are.
    pieces: deque[list[int]] = field(default_factory=deque)
    batches: set["BatchState"] = field(default_factory=set)


@dataclass(eq=False)
class WorkerState:
    ready: WorkerReady
    born: float  # when its job's first worker was ready
    idle_since: float
    batches: dict[int, "BatchState"] = field(default_factory=dict)
    answered: float = -math.inf  # when its last report came, if that had results
    used: bool = False
    leaving: bool = False
    occupied: bool = False  # by other work, such as a Dask task, when it was last asked


@dataclass(eq=False)
class BatchState:
    id: int
    call: CallState
    worker: WorkerState
    indices: Sequence[int]
    sent: float
    expected: float  # seconds from `sent` to its end
    queued: bool  # behind another of ours
    alone: bool
    first: bool  # the first on its worker
    young: bool  # its worker's job had just begun
    done: int = 0  # items collected
    stolen: bool = False
    recalled: bool = False
    seen_running: bool = False
    kill_at: float | None = None


class Send(PlainData):
    batch: int
    call: int
    worker: WorkerReady
    indices: Sequence[int]
    budget: float


class Recall(PlainData):
    """Ask for a batch's results so far, and for the items that it has not begun."""

    batch: int


class Drop(PlainData):
    """Nothing more is wanted of this batch."""

    batch: int


class Succeeded(PlainData):
    """These items are at `start` and onward in the report that was just given."""

    call: int
    worker: str
    indices: Sequence[int]
    start: int
    attempts: Mapping[int, int]


class Failed(PlainData):
    call: int
    worker: str
    index: int
    failure: Failure
    seconds: float
    attempts: int
    final: bool


class Excused(PlainData):
    """An item was running when its worker died, and is run again at no cost in attempts."""

    call: int
    index: int
    cause: str
    need: Need
    seconds: float = field(default=0.0, compare=False)  # for which it ran, if it asked to leave


class GiveUp(PlainData):
    """So many items in a row have killed their workers that the call is hopeless."""

    call: int
    deaths: int


class Closed(PlainData):
    """A cancelled call has nothing left on any worker."""

    call: int


Command = (
    Send | Recall | Drop | Succeeded | Failed | Excused | GiveUp | Closed | RecycleWanted | Notice
)

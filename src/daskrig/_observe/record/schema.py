"""The stored format, as docs/stored-formats.md describes it.

These names, and the order of each row's columns, are on users' disks, so they never change. Add
fields, last columns or line types freely: readers ignore what they don't know, and take the default
for a missing field. Anything else needs a new `FORMAT`.

msgspec checks the types, but the text is written and read by `json`. A file name that isn't UTF-8
puts half a surrogate pair into an item's text, and msgspec's own JSON refuses those.
"""

import json
from typing import Annotated, Any, Generic, TypeVar

import msgspec
from msgspec import Meta, Struct

from daskrig._runs import SNAPSHOT, Run

FORMAT = 1
ADVISED = "advised"  # the profile that the report writes
BINS_PER_DECADE = 8
SHORTEST = 1e-7  # seconds; the lower edge of a histogram's bin 0
_LARGEST_COUNT = 2**53  # JSON's readers can't hold more
_LARGEST_SNAPSHOT = 2**24
_MOST_CHARACTERS = {"item": 200, "name": 200, "message": 500, "reason": 500, "detail": 500}

# A number outside these ranges marks a damaged line, and would overflow in the report.
Count = Annotated[int, Meta(ge=0, le=_LARGEST_COUNT)]
Amount = Annotated[float, Meta(ge=0, le=1e11)]  # mostly seconds

T = TypeVar("T")
S = TypeVar("S", bound=Struct)


# Rows. Each is stored as a list of its columns.


class Pair(Struct, Generic[T], array_like=True):
    key: Count
    value: T


class SettingRow(Struct, array_like=True):
    name: str
    text: str
    origin: str
    used: bool


class SampleRow(Struct, array_like=True):
    worker: str
    time: Amount
    peak: Count  # KiB, since the worker's last row
    cpu: Amount  # so far
    held: Count  # KiB of Dask results
    running: Amount  # the age of its oldest item


class ItemRow(Struct, array_like=True, frozen=True):
    index: Count
    worker: str
    start: Amount
    seconds: Amount
    attempts: Count


class WorkRow(Struct, array_like=True):
    worker: str
    start: Amount
    end: Amount
    busy: Amount  # the time in between that was spent on items


class FailureRow(Struct, array_like=True, gc=False):
    call: Count
    index: Count
    item: str
    kind: str
    message: str
    traceback: Count  # the id of a `TracebackLine`; 0 for none
    worker: str
    end: Amount
    seconds: Amount
    attempt: Count
    final: bool


# The lines of events.jsonl.


class Line(Struct, kw_only=True):
    t: Amount = 0.0  # since the run began


class RunLine(Line, tag="run"):
    format: Count = 0
    started: Amount = 0.0
    host: str = ""
    pid: Count = 0
    backend: str = ""
    rate: Amount | None = None
    walltime: Amount = 0.0
    settings: list[SettingRow] = []
    profile: dict[str, Any] = {}  # the settings that repeat this run
    extends: str = ""  # the profile that the advised one starts from
    inherited: list[str] = []  # the settings that come from there, or from the `jobqueue` section
    unset: list[str] = []  # those that it gives, and that were taken back to their defaults
    pools: dict[str, "RunLine"] = {}  # each as if it were a run of its own


class DaskLine(Line, tag="dask"):
    address: str = ""
    versions: dict[str, str] = {}
    config: dict[str, Any] = {}


class NoticeLine(Line, tag="notice"):
    level: str = ""
    text: str = ""


class ErrorLine(Line, tag="error"):
    error: str = ""
    message: str = ""


class ScaledLine(Line, tag="scaled"):
    workers: Count = 0
    reason: str = ""


class JobLine(Line, tag="job"):
    job: str = ""
    id: str = ""
    state: str = ""
    reason: str = ""
    workers: Count = 0
    cores: Count = 0
    memory: Count = 0
    exit_code: int | None = None
    pool: str = ""


class WorkerStartLine(Line, tag="worker_start"):
    worker: str = ""
    job: str = ""
    host: str = ""
    pid: Count = 0
    pool: str = ""


class WorkerReadyLine(Line, tag="worker_ready"):
    worker: str = ""
    host: str = ""
    pid: Count = 0
    threads: Count = 0
    memory: Count = 0


class WorkerEndLine(Line, tag="worker_end", omit_defaults=True):
    worker: str = ""
    cause: str = ""
    detail: str = ""
    stack: str = ""
    peak: Count = 0
    resident: Count = 0  # the peak with mapped files
    cpu: Amount = 0.0
    running: list[Amount] = []


class SamplesLine(Line, tag="samples"):
    rows: list[SampleRow] = []


class CallLine(Line, tag="call"):
    call: Count = 0
    kind: str = ""
    name: str = ""
    total: Count | None = None
    grid: list[Count] = []
    pool: str = ""


class CallEndLine(Line, tag="call_end"):
    call: Count = 0
    outcome: str = ""


class RestoredLine(Line, tag="restored"):
    call: Count = 0
    count: Count = 0


class ItemsLine(Line, tag="items", omit_defaults=True):
    call: Count = 0
    workers: list[str] = []  # for each batch, as are the next two
    starts: list[Amount] = []
    sizes: list[Count] = []
    indices: list[Count] = []  # each run's first index, and its length
    seconds: bytearray = bytearray()  # little-endian 32-bit floats
    attempts: list[Pair[Count]] = []  # by index
    names: list[Pair[str]] = []  # by index

    def __post_init__(self) -> None:
        if not (
            len(self.workers) == len(self.starts) == len(self.sizes)
            and len(self.seconds) == 4 * sum(self.sizes) == 4 * sum(self.indices[1::2])
            and len(self.indices) % 2 == 0
        ):
            raise ValueError("the columns don't match")


class TotalsLine(Line, tag="totals"):
    call: Count = 0
    count: Count = 0
    seconds: Amount = 0.0
    histogram: list[Pair[Count]] = []  # items by bin
    slowest: list[ItemRow] = []


class WorkLine(Line, tag="work"):
    rows: list[WorkRow] = []


class TracebackLine(Line, tag="traceback"):
    id: Count = 0
    text: str = ""


class FailuresLine(Line, tag="failures"):
    rows: list[FailureRow] = []


class PackedLine(Line, tag="packed"):
    data: bytes = b""


class EndLine(Line, tag="end"):
    pass


LINES = {kind.__struct_config__.tag: kind for kind in Line.__subclasses__()}


# status.json.


class CallState(Struct):
    call: Count = 0
    kind: str = ""
    name: str = ""
    total: Count | None = None
    done: Count = 0  # with those restored
    restored: Count = 0
    failed: Count = 0
    seconds: Amount = 0.0
    rate: Amount | None = None
    left: Amount | None = None
    outcome: str = "running"
    pool: str = ""


class JobsState(Struct):
    state: str = ""
    reason: str = ""
    count: Count = 0


class ItemState(Struct):
    call: Count = 0
    name: str = ""
    index: Count = 0
    item: str = ""
    worker: str = ""
    seconds: Amount = 0.0
    unusual: bool = False


class FailureState(Struct):
    name: str = ""
    index: Count = 0
    item: str = ""
    kind: str = ""
    message: str = ""
    worker: str = ""
    final: bool = False


class PoolState(Struct):
    """The counts of one pool, or of all."""

    done: Count = 0
    failed: Count = 0
    dask_waiting: Count = 0
    workers: Count = 0
    starting: Count = 0
    wanted: Count = 0
    shortage: str = ""
    jobs: list[JobsState] = []


class RunStatus(PoolState):
    """How a run stands: what progress, the notebook table and `daskrig status` show."""

    format: Count = 0
    started: Amount = 0.0
    seconds: Amount = 0.0
    host: str = ""
    pid: Count = 0
    backend: str = ""
    closed: bool = False
    stopped_by: str = ""  # the signal that made the driver close the cluster
    script: str = ""
    error: str = ""
    calls: list[CallState] = []
    dask_done: Count = 0
    lost: dict[str, Count] = {}
    running: list[ItemState] = []
    failures: list[FailureState] = []
    pools: dict[str, PoolState] = {}  # if there are any, with the cluster's own workers as ""

    def of_pool(self, pool: str) -> "RunStatus":
        if pool not in self.pools:
            return self
        return msgspec.structs.replace(self, **msgspec.structs.asdict(self.pools[pool]), pools={})


def from_event(kind: type[S], event: object, **own: Any) -> S:
    """Fill a line or row from an event's fields of the same names, with long texts cut short."""
    fields = {
        name: value[: _MOST_CHARACTERS[name]] if name in _MOST_CHARACTERS else value
        for name, value in vars(event).items()
        if name in kind.__struct_fields__ and value is not None
    }
    return kind(**fields | own)


def encode(line: Line, time: float) -> str:
    # `daskrig logs` picks lines by how they start, so the type comes first.
    fields = {"type": line.__struct_config__.tag, **as_data(line), "t": round(time, 3)}
    return json.dumps(fields, separators=(",", ":")) + "\n"


def decode(text: bytes) -> Line | None:
    """Read one line, or give None for a type that a later release added. Raises `DAMAGE`."""
    fields = msgspec.convert(json.loads(text), dict[str, Any])
    kind = LINES.get(msgspec.convert(fields.get("type"), str))
    given = {name: value for name, value in fields.items() if value is not None}
    return msgspec.convert(given, kind) if kind else None


DAMAGE = (ValueError, RecursionError, msgspec.ValidationError)


def read_run_status(run: Run) -> RunStatus | None:
    """Read how a run stood when its driver last said."""
    try:
        with open(run.path / SNAPSHOT, "rb") as file:
            run_status = msgspec.convert(json.loads(file.read(_LARGEST_SNAPSHOT)), RunStatus)
    except (OSError, *DAMAGE):
        return None
    return run_status if run_status.format == FORMAT else None


def as_data(value: Struct) -> Any:
    """Copy into what `json` can write. An event may have brought one of NumPy's scalars."""
    return msgspec.to_builtins(value, enc_hook=lambda x: x.item() if hasattr(x, "item") else str(x))


def countable(total: int | None) -> int | None:
    """Take a stream over `range(sys.maxsize)` as endless."""
    return None if total is None or total > _LARGEST_COUNT else total

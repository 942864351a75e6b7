"""The stored format, as docs/record.md describes it.

These names are on users' disks, so they never change. Add fields or line types freely: readers
ignore what they don't know, and fill in what is missing. Anything else needs a new `FORMAT`.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import chain, islice
from types import NoneType, UnionType
from typing import Any, TypedDict, TypeVar, get_args, get_origin, is_typeddict

from daskrig._runs import SNAPSHOT, Run

FORMAT = 1
BINS_PER_DECADE = 8
SHORTEST = 1e-7  # seconds; the lower edge of a histogram's bin 0
_LARGEST_SNAPSHOT = 2**24

T = TypeVar("T")


class RunLine(TypedDict):
    format: int
    started: float
    host: str
    pid: int
    backend: str
    rate: float | None
    walltime: float
    settings: list[tuple[str, str, str, bool]]  # name, value, origin, used
    profile: dict[str, Any]  # what a profile would say to repeat this run


class DaskLine(TypedDict):
    address: str
    versions: dict[str, str]
    config: dict[str, Any]


class NoticeLine(TypedDict):
    level: str
    text: str


class ErrorLine(TypedDict):
    error: str
    message: str


class ScaledLine(TypedDict):
    workers: int
    reason: str


class JobLine(TypedDict):
    job: str
    id: str
    state: str
    reason: str
    workers: int
    cores: int
    memory: int
    exit_code: int | None


class WorkerStartLine(TypedDict):
    worker: str
    job: str
    host: str
    pid: int


class WorkerReadyLine(TypedDict):
    worker: str
    host: str
    pid: int
    threads: int
    memory: int


class WorkerEndLine(TypedDict):
    worker: str
    cause: str
    detail: str
    stack: str
    peak: int
    cpu: float
    running: list[float]


class SamplesLine(TypedDict):
    # worker, time, peak KiB, CPU seconds so far, KiB held, age of the running item
    rows: list[tuple[str, float, int, float, int, float]]


class CallLine(TypedDict):
    call: int
    kind: str
    name: str
    total: int | None
    grid: list[int]


class CallEndLine(TypedDict):
    call: int
    outcome: str


class RestoredLine(TypedDict):
    call: int
    count: int


class ItemsLine(TypedDict):
    call: int
    workers: list[str]  # for each batch
    starts: list[float]
    sizes: list[int]
    indices: list[int]  # for all batches: the first and the length of each run of indices
    seconds: str  # base64 of little-endian 32-bit floats
    attempts: list[tuple[int, int]]  # index, attempts
    names: list[tuple[int, str]]  # index, name


class TotalsLine(TypedDict):
    call: int
    count: int
    seconds: float
    histogram: list[tuple[int, int]]  # bin, items
    slowest: list[tuple[int, str, float, float, int]]  # index, worker, start, seconds, attempts


class WorkLine(TypedDict):
    rows: list[tuple[str, float, float, float]]  # worker, from, to, seconds spent on items


class TracebackLine(TypedDict):
    id: int
    text: str


class FailuresLine(TypedDict):
    # call, index, item, kind, message, traceback id, worker, end, seconds, attempt, final
    rows: list[tuple[int, int, str, str, str, int, str, float, float, int, bool]]


class PackedLine(TypedDict):
    data: str


class EndLine(TypedDict):
    pass


LINES: Mapping[str, type] = {
    "run": RunLine,
    "dask": DaskLine,
    "notice": NoticeLine,
    "error": ErrorLine,
    "scaled": ScaledLine,
    "job": JobLine,
    "worker_start": WorkerStartLine,
    "worker_ready": WorkerReadyLine,
    "worker_end": WorkerEndLine,
    "samples": SamplesLine,
    "call": CallLine,
    "call_end": CallEndLine,
    "restored": RestoredLine,
    "items": ItemsLine,
    "totals": TotalsLine,
    "work": WorkLine,
    "traceback": TracebackLine,
    "failures": FailuresLine,
    "packed": PackedLine,
    "end": EndLine,
}


class CallState(TypedDict):
    call: int
    kind: str
    name: str
    total: int | None
    done: int  # with those restored
    restored: int
    failed: int
    seconds: float
    rate: float | None
    left: float | None
    outcome: str  # "running" until it ends


class JobsState(TypedDict):
    state: str
    reason: str
    count: int


class ItemState(TypedDict):
    call: int
    name: str
    index: int
    item: str
    worker: str
    seconds: float
    unusual: bool


class FailureState(TypedDict):
    name: str
    index: int
    item: str
    kind: str
    message: str
    worker: str
    final: bool


class Snapshot(TypedDict):
    """How a run stands: what progress, the notebook table and `daskrig status` show."""

    format: int
    started: float
    seconds: float
    host: str
    pid: int
    backend: str
    closed: bool
    error: str
    calls: list[CallState]
    done: int
    failed: int
    dask_done: int
    dask_waiting: int
    workers: int
    starting: int
    wanted: int
    shortage: str
    lost: dict[str, int]
    jobs: list[JobsState]
    running: list[ItemState]
    failures: list[FailureState]


def read_snapshot(run: Run) -> Snapshot | None:
    """Read how a run stood when its driver last said."""
    try:
        with open(run.path / SNAPSHOT, "rb") as file:
            snapshot = conform(Snapshot, json.loads(file.read(_LARGEST_SNAPSHOT)))
    except (OSError, ValueError, RecursionError):
        return None
    return snapshot if snapshot["format"] == FORMAT else None


def countable(total: int | None) -> int | None:
    """Take a stream over `range(sys.maxsize)` as endless: JSON's readers can't hold its length."""
    return None if total is None or total > 2**53 else total


def encode(kind: str, time: float, line: Mapping[str, object]) -> str:
    fields = {"type": kind, "t": round(time, 3), **line}
    return json.dumps(fields, separators=(",", ":"), default=_number) + "\n"


def _number(value: Any) -> object:
    return value.item() if hasattr(value, "item") else str(value)  # NumPy's scalars


def conform(shape: type[T], value: object) -> T:
    """Check parsed JSON against one of the types above. Raises `ValueError`."""
    checked: T = _checker(shape)([value])[0]  # type: ignore[arg-type]
    return checked


_Check = Callable[[Sequence[Any]], Sequence[Any]]
_RANGES = {int: (-256, 2**53), float: (0, 1e11)}  # a signal's exit code is negative


def _filled(values: Sequence[Any], kind: type) -> Sequence[Any]:
    """Check the values' type, and turn missing ones into empty ones."""
    found = set(map(type, values))
    if not found <= {kind, NoneType, int if kind is float else kind}:
        raise ValueError(f"not {kind}")
    if NoneType in found:
        values = [kind() if value is None else value for value in values]
    if kind in _RANGES and values:
        low, high = _RANGES[kind]
        if not low <= min(values) <= max(values) <= high or math.isnan(sum(values)):
            raise ValueError("out of range")
    return values


@cache
def _checker(shape: Any) -> _Check:
    """Make a function that checks many values of one type. Whole columns are much quicker."""
    origin = get_origin(shape)
    parts = [_checker(part) for part in get_args(shape)]

    def rows(values: Sequence[Any]) -> Sequence[Any]:
        if min(map(len, _filled(values, list)), default=len(parts)) < len(parts):
            raise ValueError("a short row")
        columns = zip(parts, zip(*values, strict=False), strict=False)
        return list(zip(*[check(column) for check, column in columns], strict=True))

    def lists(values: Sequence[Any]) -> Sequence[Any]:
        values = _filled(values, list)
        entries = iter(parts[0](list(chain.from_iterable(values))))
        return [list(islice(entries, len(value))) for value in values]

    if is_typeddict(shape):
        fields = {name: _checker(part) for name, part in shape.__annotations__.items()}
        return lambda values: [
            {name: check([value.get(name)])[0] for name, check in fields.items()}
            for value in _filled(values, dict)
        ]
    if origin is UnionType:
        return lambda values: [None if value is None else parts[0]([value])[0] for value in values]
    if origin is dict:
        return lambda values: [
            dict(zip(value, parts[1](list(value.values())), strict=True))
            for value in _filled(values, dict)
        ]
    if origin in (list, tuple):
        return lists if origin is list else rows
    return (lambda values: values) if shape is Any else partial(_filled, kind=shape)

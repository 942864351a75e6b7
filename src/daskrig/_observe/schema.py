"""The stored format, as docs/record.md describes it.

These names are on users' disks, so they never change. Add fields or line types freely: readers
ignore what they don't know, and fill in what is missing. Anything else needs a new `FORMAT`.
"""

import json
from collections.abc import Callable, Mapping
from functools import cache
from types import UnionType
from typing import Any, TypedDict, TypeVar, get_args, get_origin, is_typeddict

FORMAT = 1
BINS_PER_DECADE = 8
SHORTEST = 1e-7  # seconds; the lower edge of a histogram's bin 0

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
    batches: list[tuple[str, float, list[int], str]]  # worker, start, index runs, seconds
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


def encode(kind: str, time: float, line: Mapping[str, object]) -> str:
    fields = {"type": kind, "t": round(time, 3), **line}
    return json.dumps(fields, separators=(",", ":"), default=_number) + "\n"


def _number(value: Any) -> object:
    return value.item() if hasattr(value, "item") else str(value)  # NumPy's scalars


def conform(shape: type[T], value: object) -> T:
    """Check parsed JSON against one of the types above. Raises `ValueError`."""
    checked: T = _checker(shape)(value)  # type: ignore[arg-type]
    return checked


def _expect(kind: type | tuple[type, ...], value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"not {kind}")
    return value


@cache
def _checker(shape: Any) -> Callable[[Any], Any]:
    """Make a function that checks a value, and turns a missing one into an empty one."""
    origin = get_origin(shape)
    parts = [_checker(part) for part in get_args(shape)]
    if is_typeddict(shape):
        fields = {name: _checker(part) for name, part in shape.__annotations__.items()}
        return lambda value: {
            name: check(_expect(dict, value).get(name)) for name, check in fields.items()
        }
    if origin is UnionType:
        return lambda value: None if value is None else parts[0](value)
    if origin is list:
        return lambda value: [parts[0](entry) for entry in _expect(list, value or [])]
    if origin is dict:
        return lambda value: {k: parts[1](v) for k, v in _expect(dict, value or {}).items()}
    if origin is tuple:
        return lambda value: tuple(
            [check(v) for check, v in zip(parts, _expect(list, value)[: len(parts)], strict=True)]
        )
    if shape in (str, bool):
        return lambda value: shape() if value is None else _expect(shape, value)
    if shape is int:
        return lambda value: _within(value, int, -256, 2**53)  # a signal's exit code is negative
    if shape is float:
        return lambda value: float(_within(value, (int, float), 0, 1e11))
    return lambda value: value


def _within(value: Any, kind: type | tuple[type, ...], low: float, high: float) -> Any:
    if value is None:
        return 0
    if not low <= _expect(kind, value) <= high:
        raise ValueError("not a number in range")
    return value

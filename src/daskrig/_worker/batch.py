"""Run a batch of items on one thread of a worker."""

import math
import resource
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from daskrig._errors import Requeue
from daskrig._snapshot import generators, modules, opened_files
from daskrig._snapshot.caches import caches
from daskrig._snapshot.items import ResultPacker, argument_loader
from daskrig._snapshot.opened_files import Opened
from daskrig._snapshot.pickling import ATOMS
from daskrig._snapshot.restore import Restored
from daskrig._worker import graphs, output, payloads
from daskrig._worker.batch_protocol import Batch, Function, Report
from daskrig._worker.deadline import note_driver_end, time_left
from daskrig._worker.exceptions import Failure, Requeued, capture, summary
from daskrig._worker.folding import Combiner
from daskrig._worker.marker import (
    BATCH,
    DOOMED,
    DRAINING,
    POSITION,
    STALE,
    STARTED,
    TIMEOUT,
    WITHHELD,
    Marker,
)
from daskrig._worker.payloads import LargePayload
from daskrig._worker.spool import Spool

KEY_PREFIX = "daskrig-batch"
MOST_RESULT_BYTES = 16 * 2**20
_LOOK_SECONDS = 0.005  # between two looks at whether the worker is full
_KEPT_FUNCTIONS = 64
_KEPT_BATCH_IDS = 4096

_HINTS = {
    "signal only works in main thread": (
        "Items run on their worker's main thread only where daskrig starts the worker, with "
        "`threads=1`. Use such workers, or run this code in a subprocess."
    ),
    "destination is read-only": (
        "If this is a mapped or shared array: only workers on the driver's machine can write to "
        "one, and only if it has a named file. Return the values, and store them in the driver."
    ),
}

current_driver: ContextVar[str | None] = ContextVar("current_driver", default=None)


@dataclass
class Guard:
    """What a worker's parent process provides."""

    marker: Marker
    is_full: Callable[[], bool] | None = None  # asked between items
    follows_driver: bool = False  # in its folder and import path

    def __post_init__(self) -> None:
        self.free = list(self.marker.slots)
        self.next_look = 0.0  # at whether it is full
        self._page_faults = -1

    def has_filled(self, now: float) -> bool:
        if now < self.next_look:
            return False
        self.next_look = now + _LOOK_SECONDS
        # Memory grows only by page faults, and counting those is far quicker than measuring it.
        before = self._page_faults
        self._page_faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        return bool(self._page_faults != before and self.is_full and self.is_full())


@dataclass
class _Running:
    """A batch under way, as `recall` sees it from another thread."""

    report: Report
    spool: Spool | None
    rest: Iterator[tuple[int, Any]] | None = None  # of its items, with their positions
    packer: ResultPacker | None = None
    stop_at: float = 0.0
    combiner: Combiner | None = None  # for a reduction


guard: Guard | None = None
_lock = threading.Lock()
_functions: OrderedDict[tuple[str, int], Restored] = OrderedDict()
_running: dict[int, _Running] = {}
_closed: OrderedDict[int, None] = OrderedDict()  # batches that have finished or been recalled
_dismissed: set[str] = set()  # drivers that have gone, whose batches may still be on the way


def run_batch(payload: bytes | LargePayload) -> Report:
    """Load a batch that a driver has sent, and run it."""
    if isinstance(payload, LargePayload):
        batch = Batch.load(payload.open()[0])
        payloads.discard(payload.name)
    else:
        batch = Batch.load(payload)
    return run(batch)


def run(batch: Batch, escapes: tuple[type[BaseException], ...] = ()) -> Report:
    """Run items until the batch, or its time, is used up. `escapes` are raised, not reported."""
    report = Report(end=len(batch.items))
    shared = batch.function.shared_folder
    spool = Spool(batch.id, shared) if shared else None
    with _lock:
        if batch.id in _closed or batch.function.driver in _dismissed:
            return Report(end=0, final=True)
        _running[batch.id] = _Running(report, spool)
    note_driver_end(batch.driver_ends_at)
    token = current_driver.set(batch.function.driver)
    try:
        with _slot(batch) as (header, slot):
            is_new = _key_of(batch.function) not in _functions
            if is_new and guard and guard.follows_driver and modules.has_rebuilt_extension():
                header[DRAINING] = header[DRAINING] or STALE
            if not header[DRAINING]:
                # A context of its own, so that what items set there ends with the batch.
                while copy_context().run(_load_and_run, batch, report, header, slot, escapes):
                    pass
            last_failure = report.failures.get(len(report.values) - 1)
            while header[DOOMED] and not isinstance(last_failure, Requeued):
                slot[POSITION] = WITHHELD  # what its last item gave can't be trusted
                time.sleep(1)
    finally:
        current_driver.reset(token)
        with _lock:
            del _running[batch.id]
            _close(batch.id)
    report.end = len(report.values)
    report.final = True
    if spool:
        spool.take_the_rest(report.values, report.size)
        report.spooled = spool.payload()
    return report


def recall(batch: int) -> Report | None:
    """Start no more of a batch's items, and report those done. `None` if there is no news."""
    with _lock:
        if batch in _closed:
            return None
        if (running := _running.get(batch)) is None:
            _close(batch)
            return Report(end=0, final=True)
        report = running.report
        # No item can start while `end` is 0, so the count is at most one short.
        # A batch that sees that 0 stops, and its final report says so.
        end = report.end
        report.end = 0
        done = len(report.values)
        report.end = min(end, done + 1)
    if running.combiner:
        done = running.combiner.flush(wait=False)
    if guard and guard.marker.header[DOOMED]:
        return None
    return Report(
        end=report.end,
        values=report.values[:done],
        table=report.table.copy(),
        seconds=report.seconds[:done],
        failures={at: failure for at, failure in report.failures.copy().items() if at < done},
        size=report.size,
        opened={at: opened for at, opened in report.opened.copy().items() if at < done},
        spooled=running.spool.payload() if running.spool else None,  # last, to have those values
    )


def forget(function: str) -> None:
    """Free the function of a call that has ended."""
    with _lock:
        for key in [key for key in _functions if key[0] == function]:
            del _functions[key]
    payloads.discard(function)


def first_id(driver: str) -> int:
    """Where a driver's batch ids start. Drivers may share workers, and a marker holds 53 bits."""
    return (zlib.crc32(driver.encode()) % (2**20 - 1) + 1) << 32


def dismiss(driver: str) -> None:
    """Stop the batches of a driver that has gone, and free its functions."""
    with _lock:
        _dismissed.add(driver)
    for batch in list(_running):
        if batch >> 32 == first_id(driver) >> 32:
            recall(batch)
    for name in [*(name for name, _ in list(_functions)), *payloads.names()]:
        if name.startswith(driver):
            forget(name)


def apply(fn: Callable[..., Any], args: tuple[Any, ...] | None, kwargs: dict[str, Any]) -> Any:
    """Run one `submit`. It has no `args` if it was cancelled."""
    return None if args is None else fn(*args, **kwargs)


def _close(batch: int) -> None:
    _closed[batch] = None
    if len(_closed) > _KEPT_BATCH_IDS:
        _closed.popitem(last=False)


@contextmanager
def _slot(batch: Batch) -> Iterator[tuple[Any, Any]]:
    # An item that secedes from Dask's thread pool can leave no slot free.
    with _lock:
        owner = guard if guard and guard.free else Guard(Marker(1))
        slot: Any = owner.free.pop()
    slot[POSITION] = 0
    slot[STARTED] = time.monotonic()
    slot[TIMEOUT] = 0
    slot[BATCH] = batch.id
    try:
        yield owner.marker.header, slot
    finally:
        slot[BATCH] = 0
        owner.free.append(slot)


def _load_and_run(
    batch: Batch, report: Report, header: Any, slot: Any, escapes: tuple[type[BaseException], ...]
) -> bool:
    """Returns whether to go on, with a new copy of the function."""
    with ExitStack() as stack:
        if guard:
            stack.enter_context(graphs.computed_here())
        try:
            restored = _restored(batch.function, on_callers_thread=bool(escapes))
            stack.enter_context(restored.in_place(batch.additions, batch.function.notes_files))
        except escapes:
            raise
        except BaseException as error:
            report.failures[len(report.values)] = _load_failure(error)
            report.seconds.append(0.0)
            report.values.append(None)
            return False
        is_spent = None
        if batch.function.are_calls:
            restored.note_state()
            is_spent = partial(_drop_if_changed, batch.function, restored)
        fn = _checked(restored, report, batch.function.notes_files)
        slot[STARTED] = time.monotonic()
        slot[TIMEOUT] = batch.timeout
        if folding := batch.function.folding:
            combiner = Combiner(folding, restored.fn, batch.indices, report, slot, escapes)
            _running[batch.id].combiner = combiner
            stack.callback(combiner.flush, wait=True)
        try:
            return _run_items(fn, batch, report, header, slot, escapes, is_spent)
        finally:
            slot[TIMEOUT] = 0
            if output.reader:
                output.reader.forward()


def _restored(function: Function, on_callers_thread: bool) -> Restored:
    key = _key_of(function)
    with _lock:
        if key not in _functions:
            frames = function.frames
            place = function.place if guard and guard.follows_driver else None
            if function.are_calls and isinstance(frames, LargePayload):
                payloads.keep_unchanged(frames.name)
            opened = frames.open() if isinstance(frames, LargePayload) else frames
            _functions[key] = Restored(opened, place, on_callers_thread=on_callers_thread)
        _functions.move_to_end(key)
        if len(_functions) > _KEPT_FUNCTIONS + (len(guard.marker.slots) if guard else 0):
            _functions.popitem(last=False)
        return _functions[key]


def _key_of(function: Function) -> tuple[str, int]:
    """The threads of a worker share a map's function. Each has its own copy of a `submit`'s."""
    return function.id, threading.get_ident() if function.are_calls else 0


def _drop_if_changed(function: Function, restored: Restored) -> bool:
    if has_changed := restored.has_changed():
        with _lock:
            _functions.pop(_key_of(function), None)
    return has_changed


def _load_failure(error: BaseException) -> Failure:
    message = f"could not be run: the function can't be loaded on the worker ({summary(error)})"
    if isinstance(error, ImportError):
        message += ". Install the module there, or send it with `Upload`"
    return Failure("pickle", message, capture(error).text)


def _checked(restored: Restored, report: Report, notes_files: bool) -> Callable[..., Any]:
    """The function, inside only those checks that this call needs."""
    fn: Callable[..., Any] = restored.fn
    if restored.is_beside_script and restored.variables:
        fn = partial(restored.check_unchanged, fn)
    if restored.draw_check:
        generators.expect_arguments()
        roots = [("", restored.fn), *((str(each.name), each.value) for each in restored.variables)]
        fn = partial(restored.draw_check.run, fn, roots)

    def add_to_report(opened: Opened) -> None:
        if notes_files:
            report.opened[len(report.values)] = opened

    if notes_files or caches.may_keep_files:
        fn = partial(opened_files.run_watched, fn, restored.cached_names, add_to_report)
    return fn


def _run_items(
    fn: Callable[..., Any],
    batch: Batch,
    report: Report,
    header: Any,
    slot: Any,
    escapes: tuple[type[BaseException], ...],
    is_spent: Callable[[], bool] | None,
) -> bool:
    """Returns whether it has stopped only because the function `is_spent`."""
    clock = time.monotonic
    running = _running[batch.id]
    combiner = running.combiner
    loads = argument_loader(batch.items)
    if not (running.rest and running.packer):
        running.rest = enumerate(batch.items)
        running.packer = ResultPacker(is_stored=batch.function.notes_files or bool(combiner))
        running.stop_at = clock() + batch.budget
    packer = running.packer
    if running.spool and not combiner:
        packer.join = running.spool.join
    pack_result = packer.pack_result
    report.table = packer.table
    keep_value = combiner.keep if combiner else report.values.append
    keep_seconds = report.seconds.append
    mark = output.reader.mark if output.reader else lambda _: math.inf
    started = clock()
    next_look = min(guard.next_look if guard else math.inf, mark(started))
    stop_at = running.stop_at
    packed: Any
    for position, packed in running.rest:
        # The first always runs, or a function that loads for longer than a lifetime never would.
        if position >= report.end or (header[DRAINING] and position):
            return False
        slot[STARTED] = started
        slot[POSITION] = position
        stage = "argument"
        try:
            args = loads(packed) if type(packed) is bytes else packed
            stage = "call"
            value = fn(*args)
            stage = "result"
            if type(value) not in ATOMS:
                value = pack_result(value)
                report.size += len(value)
                if report.size > MOST_RESULT_BYTES:
                    stop_at = 0
        except escapes:
            raise
        except BaseException as error:
            failure = _failure(stage, error, value if stage == "result" else None)
            quoted = output.reader.quote() if output.reader else ""
            report.failures[position] = replace(failure, output=quoted) if quoted else failure
            value = None
            if batch.halt:
                stop_at = 0
        args = ()
        needs_copy = is_spent and is_spent()
        now = clock()
        keep_seconds(now - started)
        keep_value(value)
        if now > next_look:
            slot[STARTED] = now
            next_look = min(now + _LOOK_SECONDS, mark(now))
            if guard and guard.has_filled(now):
                return False
            now = clock()
        if now > stop_at:
            return False
        if needs_copy:
            slot[TIMEOUT] = 0
            return position + 1 < report.end
        started = now
    return False


def _failure(stage: str, error: BaseException, value: object) -> Failure:
    if stage == "call" and isinstance(error, Requeue):
        return Requeued("walltime", "raised Requeue", time_left=time_left())
    if stage == "call":
        for symptom, hint in _HINTS.items():
            if type(error) is ValueError and symptom in str(error):
                error.add_note(hint)
        return capture(error)
    if stage == "argument":
        message = f"has an argument that can't be unpickled on the worker ({summary(error)})"
    else:
        kind = type(value).__name__
        message = f"returned a result of type {kind} that can't be pickled ({summary(error)})"
    return Failure("pickle", message)

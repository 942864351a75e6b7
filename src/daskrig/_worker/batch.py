"""A worker's batches and their functions. `item_loop.py` runs the items of one.

`run` is for the threads that run items, and the rest for the worker's event loop.
"""

import os
import threading
import time
import zlib
from collections import OrderedDict
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any

from daskrig._snapshot.worker import modules
from daskrig._snapshot.worker.restore import LoadedSnapshot
from daskrig._worker import graphs, output, payloads
from daskrig._worker.batch_protocol import Batch, Function, Report
from daskrig._worker.deadline import note_driver_end
from daskrig._worker.exceptions import Requeued
from daskrig._worker.item_loop import ItemLoop
from daskrig._worker.leaks import LeakCheck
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

KEY_PREFIX = "daskrig-batch"
_KEPT_FUNCTIONS = 64
_KEPT_BATCH_IDS = 4096


@dataclass
class Guard:
    """What a worker's parent process provides."""

    marker: Marker
    leaks: LeakCheck | None = None
    follows_driver: bool = False  # in its folder and import path

    def __post_init__(self) -> None:
        self.free = list(self.marker.slots)


guard: Guard | None = None
_lock = threading.Lock()
_functions: OrderedDict[tuple[str, int], LoadedSnapshot] = OrderedDict()
_running: dict[int, ItemLoop] = {}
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
    items = ItemLoop(batch, escapes)
    with _lock:
        if batch.id in _closed or batch.function.driver in _dismissed:
            return Report(end=0, final=True)
        _running[batch.id] = items
        # An item that secedes from Dask's thread pool can leave no slot free.
        owner = guard if guard and guard.free else Guard(Marker(1))
        slot: Any = owner.free.pop()
    slot[POSITION] = 0
    slot[STARTED] = time.monotonic()
    slot[TIMEOUT] = 0
    slot[BATCH] = batch.id
    try:
        note_driver_end(batch.driver_ends_at)
        _run_in_slot(items, owner.marker.header, slot)
    finally:
        slot[BATCH] = 0
        with _lock:
            owner.free.append(slot)
            del _running[batch.id]
            _close(batch.id)
    return items.final_report()


def recall(batch: int) -> Report | None:
    """Start no more of a batch's items, and report those done. `None` if there is no news."""
    with _lock:
        if batch in _closed:
            return None
        if (items := _running.get(batch)) is None:
            _close(batch)
            return Report(end=0, final=True)
        done = items.stop_soon()
    report = items.report_so_far(done)
    return None if guard and guard.marker.header[DOOMED] else report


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


def _close(batch: int) -> None:
    _closed[batch] = None
    if len(_closed) > _KEPT_BATCH_IDS:
        _closed.popitem(last=False)


def _run_in_slot(items: ItemLoop, header: Any, slot: Any) -> None:
    is_new = _key_of(items.batch.function) not in _functions
    if is_new and guard and guard.follows_driver and modules.has_rebuilt_extension():
        header[DRAINING] = header[DRAINING] or STALE
    if not header[DRAINING]:
        # A context of its own, so that what items set there ends with the batch.
        while copy_context().run(_load_and_run, items, header, slot):
            pass
    report = items.report
    while header[DOOMED] and not isinstance(report.failures.get(len(report.values) - 1), Requeued):
        slot[POSITION] = WITHHELD  # what its last item gave can't be trusted
        if output.reader:
            output.reader.forward()
        time.sleep(1)


def _load_and_run(items: ItemLoop, header: Any, slot: Any) -> bool:
    """Returns whether to go on, with a new copy of the function."""
    function = items.batch.function
    is_loaded = False
    try:
        restored = _restored(function, on_callers_thread=bool(items.escapes))
        graphs_here = graphs.ComputedHere() if guard else nullcontext()
        with graphs_here, restored.in_place(items.batch.additions, function.notes_files):
            is_loaded = True
            goes_on = items.run(restored, header, slot, guard.leaks if guard else None)
            if items.has_changed_function:
                with _lock:
                    _functions.pop(_key_of(function), None)
            return goes_on
    except BaseException as error:
        if is_loaded or isinstance(error, items.escapes):
            raise
        items.fail_to_load(error)
        return False


def _restored(function: Function, on_callers_thread: bool) -> LoadedSnapshot:
    key = _key_of(function)
    with _lock:
        if key not in _functions:
            frames = function.frames
            place = function.place if guard and guard.follows_driver else None
            if function.are_calls and isinstance(frames, LargePayload):
                payloads.keep_unchanged(frames.name)
            opened = frames.open() if isinstance(frames, LargePayload) else frames
            _functions[key] = LoadedSnapshot(
                opened, place, on_callers_thread=on_callers_thread, are_calls=function.are_calls
            )
        _functions.move_to_end(key)
        if len(_functions) > _KEPT_FUNCTIONS + (len(guard.marker.slots) if guard else 0):
            _functions.popitem(last=False)
        return _functions[key]


def _key_of(function: Function) -> tuple[str, int]:
    """The threads of a worker share a map's function. Each has its own copy of a `submit`'s."""
    return function.id, threading.get_ident() if function.are_calls else 0


def _note_fork() -> None:
    for items in _running.values():
        items.note_fork()


os.register_at_fork(after_in_child=_note_fork)

"""Run a batch's items one after another, and put what they give in its report."""

import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NoReturn

from daskrig._errors import Requeue
from daskrig._snapshot.items import ResultPacker, loader
from daskrig._snapshot.state.pickling import ATOMS
from daskrig._snapshot.worker.opened_files import Opened
from daskrig._snapshot.worker.restore import LoadedSnapshot
from daskrig._worker import output
from daskrig._worker.batch_protocol import Batch, Report
from daskrig._worker.deadline import time_left
from daskrig._worker.exceptions import Failure, Requeued, capture, summary
from daskrig._worker.folding import Combiner
from daskrig._worker.leaks import LOOK_SECONDS, LeakCheck
from daskrig._worker.marker import DRAINING, POSITION, STARTED, TIMEOUT
from daskrig._worker.spool import Spool

_MOST_RESULT_BYTES = 16 * 2**20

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


class ItemLoop:
    """One batch under way. `recall` is for another thread, and the rest for the batch's own."""

    def __init__(self, batch: Batch, escapes: tuple[type[BaseException], ...]) -> None:
        self.batch = batch
        self.escapes = escapes  # are raised, not reported
        self.has_changed_function = False
        self.report = Report(end=len(batch.items))
        self._rest: Iterator[tuple[int, Any]] | None = None
        self._packer: ResultPacker | None = None
        folder = batch.function.shared_folder
        self._spool = Spool(batch.id, folder) if folder else None
        self._combiner: Combiner | None = None
        self._stop_at = 0.0
        self._is_forked = False

    def run(
        self, restored: LoadedSnapshot, header: Any, slot: Any, leaks: LeakCheck | None
    ) -> bool:
        """Returns whether to go on, with a new copy of the function."""
        batch = self.batch
        self.has_changed_function = False
        if batch.function.are_calls:
            restored.note_state()
        slot[STARTED] = now = time.monotonic()
        slot[TIMEOUT] = batch.timeout
        self._stop_at = self._stop_at or now + batch.budget
        if folding := batch.function.folding:
            self._combiner = Combiner(
                folding, restored.fn, batch.indices, self.report, slot, self.escapes
            )
        try:
            return self._run_items(restored, header, slot, leaks)
        finally:
            if self._is_forked:
                _end_forked_process(None)
            slot[TIMEOUT] = 0
            if self._combiner:
                self._combiner.flush(wait=True)

    def note_fork(self) -> None:
        """In a child process. It shares the marker, and must not go on as a second worker."""
        self._is_forked = True
        self.report.end = 0

    def fail_to_load(self, error: BaseException) -> None:
        message = f"could not be run: the function can't be loaded on the worker ({summary(error)})"
        if isinstance(error, ImportError):
            message += ". Install the module there, or send it with `Upload`"
        report = self.report
        report.failures[len(report.values)] = Failure("pickle", message, capture(error).text)
        report.seconds.append(0.0)
        report.values.append(None)

    def final_report(self) -> Report:
        report = self.report
        report.end = len(report.values)
        report.final = True
        if self._spool and report.size:
            self._spool.take_the_rest(report.values, report.size)
            report.spooled = self._spool.payload()
        return report

    def stop_soon(self) -> int:
        """Start no more items. Returns how many are done."""
        report = self.report
        # No item can start while `end` is 0, so the count is at most one short.
        # A batch that sees that 0 stops, and its final report says so.
        end = report.end
        report.end = 0
        done = len(report.values)
        report.end = min(end, done + 1)
        return done

    def report_so_far(self, done: int) -> Report:
        report = self.report
        if self._combiner:
            done = self._combiner.flush(wait=False)
        return Report(
            end=report.end,
            values=report.values[:done],
            table=report.table.copy(),
            seconds=report.seconds[:done],
            failures={at: failure for at, failure in report.failures.copy().items() if at < done},
            size=report.size,
            opened={at: opened for at, opened in report.opened.copy().items() if at < done},
            spooled=self._spool.payload() if self._spool else None,  # last, to have those values
        )

    def _result_packer(self) -> Callable[[Any], Any]:
        """Numbers need none. Call it with the function in place, whose classes results share."""
        function = self.batch.function
        if self._packer is None:
            self._packer = ResultPacker(is_stored=function.notes_files or bool(function.folding))
            self.report.table = self._packer.table
            if self._spool and not function.folding:
                self._packer.join = self._spool.join
        return self._packer.pack_result

    def _note_opened(self, opened: Opened) -> None:
        self.report.opened[len(self.report.values)] = opened

    def _run_items(
        self, restored: LoadedSnapshot, header: Any, slot: Any, leaks: LeakCheck | None
    ) -> bool:
        """An empty item takes under a microsecond here, so all that it needs is a local name."""
        clock = time.monotonic
        report = self.report
        are_calls = self.batch.function.are_calls
        fn = restored.checked(self._note_opened if self.batch.function.notes_files else None)
        loads = loader(self.batch.table)
        pack_result = None
        keep_value = self._combiner.keep if self._combiner else report.values.append
        keep_seconds = report.seconds.append
        mark = output.reader.mark if output.reader else lambda now: now + LOOK_SECONDS
        started = clock()
        next_look = min(leaks.next_look if leaks else math.inf, mark(started))
        stop_at = self._stop_at
        # Not sooner, since the items are made from the function's classes.
        self._rest = self._rest or enumerate(self.batch.items)
        for position, packed in self._rest:
            # The first always runs, or a function that loads for a whole lifetime never would.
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
                    pack_result = pack_result or self._result_packer()
                    value = pack_result(value)
                    report.size += len(value)
                    if report.size > _MOST_RESULT_BYTES:
                        stop_at = 0
            except self.escapes:
                raise
            except BaseException as error:
                if self._is_forked:
                    _end_forked_process(error)
                report.failures[position] = _failure(
                    stage, error, value if stage == "result" else None
                )
                value = None
                if self.batch.halt:
                    stop_at = 0
            args = ()
            if are_calls:
                self.has_changed_function = restored.has_changed()
            now = clock()
            keep_seconds(now - started)
            keep_value(value)
            if now > next_look:
                slot[STARTED] = now
                if position + 1 < report.end:
                    next_look = mark(now)
                if leaks and leaks.has_filled(now):
                    return False
                now = clock()
            if now > stop_at:
                return False
            if are_calls and self.has_changed_function:
                return position + 1 < report.end
            started = now
        return False


def _end_forked_process(error: BaseException | None) -> NoReturn:
    """It has left the item that forked it. The status is the one that Python would give."""
    code = error.code if isinstance(error, SystemExit) else error
    with suppress(Exception):
        if isinstance(code, BaseException):
            traceback.print_exception(code)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code or 0 if isinstance(code, int | None) else 1)


def _failure(stage: str, error: BaseException, value: object) -> Failure:
    failure: Failure
    if stage == "argument":
        message = f"has an argument that can't be unpickled on the worker ({summary(error)})"
        failure = Failure("pickle", message)
    elif stage == "result":
        kind = type(value).__name__
        message = f"returned a result of type {kind} that can't be pickled ({summary(error)})"
        failure = Failure("pickle", message)
    elif isinstance(error, Requeue):
        failure = Requeued("walltime", "raised Requeue", time_left=time_left())
    else:
        for symptom, hint in _HINTS.items():
            if type(error) is ValueError and symptom in str(error):
                error.add_note(hint)
        failure = capture(error)
    return replace(failure, output=output.reader.quote()) if output.reader else failure

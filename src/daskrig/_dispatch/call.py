"""One `map`, `stream` or `tiles` call, on the thread that made it."""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from queue import Empty
from types import TracebackType
from typing import Any, Generic, Literal, Self, TypeVar

from daskrig._dispatch.batch_size import MOST_ITEMS
from daskrig._dispatch.failures import to_raise
from daskrig._dispatch.loop import UNCONSUMED_BYTES, DispatchLoop
from daskrig._dispatch.outcome import Outcome
from daskrig._dispatch.reading import Item, Portion, Reader, ReaderThread
from daskrig._dispatch.unpacking import unpack, unpack_all
from daskrig._dispatch.work import Aborted, ItemError, Results, RunHere, Work
from daskrig._errors import TaskError
from daskrig._events import Bus, CallEnded, ItemsRestored
from daskrig._system.collector import call_uncollected
from daskrig._worker import batch as worker_side
from daskrig._worker.batch_protocol import Batch, Report

T = TypeVar("T")
Ending = Literal["finished", "failed", "cancelled"]
KeptValues = list[tuple[int, Any]]

_AHEAD_BYTES = 64 * 2**20  # of arguments read and not yet finished, beyond two for each thread
_AHEAD_LABELLED = 4096  # enough to find items for every worker


def run_here(
    batch: Batch,
    loop: DispatchLoop,
    as_worker: Callable[[], AbstractContextManager[None]],
    escapes: tuple[type[BaseException], ...] = (KeyboardInterrupt,),
) -> None:
    report = Report(end=0, final=True)
    try:
        with as_worker():
            report = worker_side.run(batch, escapes)
    finally:
        loop.ran_here(batch.id, report)


class Call:
    """Reads ahead of the workers by a bounded amount, and hands on what comes back."""

    def __init__(
        self,
        loop: DispatchLoop,
        bus: Bus,
        work: Work,
        items: Iterator[Item],
        *,
        total: int | None,
        may_block: bool,
        ahead: int | None,
        as_worker: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.work = work
        self._loop = loop
        self._bus = bus
        self._total = total
        self._ahead = ahead
        self._as_worker = as_worker
        self._reader = (ReaderThread if may_block else work.reader or Reader)(work, items)
        self._ready: deque[ItemError | KeptValues] = deque()
        self._read = self._handed_on = self._restored_last = 0
        self._item_bytes = 1.0
        self._exhausted = self._ended = self._eager = False
        self._input_error: BaseException | None = None

    def read_ahead(self) -> bool:
        """Read one portion, if there is room. Returns whether to come back for more at once."""
        if self._exhausted:
            return False
        room = self._window() - (self._read - self._handed_on)
        if room <= 0 and isinstance(self._reader, Reader):
            return False
        portion: Portion = self._reader.read(room)
        self._read += len(portion)
        self._restored_last = len(portion.restored)
        self._exhausted = portion.last
        self._input_error = portion.error
        if portion.indices:
            self._item_bytes = portion.size / len(portion.indices)
        if len(portion) or portion.last:
            unread = 0 if portion.last else max(0, (self._total or 0) - self._read)
            self._loop.add(self.work, portion.indices, portion.labels or None, portion.size, unread)
        if portion.last and (kept := self.work.kept):
            kept.tell_of_changes()
        if portion.restored:
            self._ready.append(portion.restored)
            self._bus.emit(ItemsRestored(self.work.id, len(portion.restored)))
        for error in portion.failed:
            error.announce(self._bus)
            self._ready.append(error)
        return bool(len(portion) or portion.last)

    def receive(self) -> Results | ItemError | KeptValues | None:
        """Wait for items to end. `None` when all have."""
        while True:
            more = self.read_ahead()
            if self._ready:
                ready = self._ready.popleft()
                self._handed_on += len(ready) if isinstance(ready, list) else 1
                return ready
            if self._input_error and self.work.halt and not self.work.kept:
                raise self._input_error
            if self._exhausted and self._handed_on == self._read:
                if self._input_error:
                    raise self._input_error
                return None
            try:
                message = self.work.inbox.get(block=not more)
            except Empty:
                continue
            match message:
                case Results():
                    self._handed_on += len(message.indices)
                    self._consume(message.size)
                    return message
                case ItemError():
                    self._handed_on += 1
                    return message
                case Aborted():
                    raise message.error
                case RunHere(batch):
                    run_here(batch, self._loop, self._as_worker)

    def collect(self, errors: Literal["raise", "return"]) -> list[Any]:
        """Return every result, in the order of the input."""
        work = self.work
        self._eager = work.in_memory
        found: list[Any] = []
        ending: Ending = "failed"

        def place(index: int, value: Any) -> None:
            if isinstance(value, ItemError):
                value = work.error(value)
                if errors == "raise":
                    raise to_raise(value)
            found[index] = value
            work.args.pop(index, None)

        try:
            while (got := self.receive()) is not None:
                found += [None] * (self._read - len(found))
                if isinstance(got, ItemError):
                    place(got.index, got)
                elif isinstance(got, list):
                    for index, value in got:
                        place(index, value)
                elif (values := call_uncollected(unpack_all, got)) is None:
                    for position, index in enumerate(got.indices):
                        place(index, unpack(self._bus, got, position))
                elif isinstance(got.indices, range):
                    found[got.indices.start : got.indices.stop] = values
                    work.drop_args(got.indices)
                else:
                    for index, value in zip(got.indices, values, strict=True):
                        place(index, value)
            ending = "finished"
            return found
        except KeyboardInterrupt:
            ending = "cancelled"
            raise
        finally:
            self.end(ending)

    def outcomes(self, got: Results | ItemError | KeptValues) -> Iterator[Outcome[Any]]:
        pop_args = self.work.pop_args
        if isinstance(got, ItemError):
            yield self._failed(got, pop_args([got.index]))
        elif isinstance(got, list):
            args = pop_args([index for index, _ in got])
            got.reverse()
            while got:
                yield Outcome(got[-1][0], next(args), got.pop()[1], None, 0.0, None, 0)
        else:
            args = pop_args(got.indices)
            for position in range(len(got.indices)):
                yield self._succeeded(got, position, args)

    def end(self, ending: Ending, wait: bool = True) -> None:
        """Cancel whatever is left. A finalizer, which may run on any thread, must not `wait`."""
        if self._ended:
            return
        self._ended = True
        if isinstance(self._reader, ReaderThread):
            self._reader.stop()
        if wait and (kept := self.work.kept):
            kept.tell_of_changes()
        ended = None if self.work.quiet else CallEnded(self.work.id, ending)
        self._loop.cancel(self.work, None if wait else ended)
        self.work.inbox.put(Aborted(self.work, StopIteration()))  # for a thread that is waiting
        if wait and self.work.options.checkpoint:
            self.work.closed.wait(30)
        if wait and ended:
            self._bus.emit(ended)

    def _succeeded(self, got: Results, at: int, args: Iterator[tuple[Any, ...]]) -> Outcome[Any]:
        index = got.indices[at]
        value = unpack(self._bus, got, at)
        got.values[at] = None
        if isinstance(value, ItemError):
            return self._failed(value, args)
        attempts = got.attempts.get(index, 1)
        return Outcome(index, next(args), value, None, got.seconds[at], got.worker, attempts)

    def _failed(self, failed: ItemError, args: Iterator[tuple[Any, ...]]) -> Outcome[Any]:
        error: TaskError = self.work.error(failed)  # first, since it names the arguments
        worker = failed.worker or None
        return Outcome(
            failed.index, next(args), None, error, failed.seconds, worker, failed.attempts
        )

    def _window(self) -> int:
        slots = self._loop.slots
        wanted = 3 * slots * self.work.batch_items
        if self._restored_last:  # and so will the next few be, most likely
            wanted = max(wanted, 2 * self._restored_last)
        if self._eager:  # have a full batch ready when the first times come in
            wanted = max(wanted, 2 * MOST_ITEMS)
        if isinstance(self._reader, ReaderThread):  # the consumer may want only a few
            wanted = min(wanted, 3 * slots + 4 * self._handed_on)
        if self.work.options.affinity:
            wanted = max(wanted, _AHEAD_LABELLED if self._total is not None else 64 * slots)
        wanted = min(
            wanted, max(2 * slots, int(_AHEAD_BYTES / self._item_bytes)), max(500_000, 3 * slots)
        )
        return min(wanted, self._ahead or wanted)

    def _consume(self, size: int) -> None:
        work = self.work
        work.consumed_bytes += size
        if size and work.delivered_bytes - work.consumed_bytes + size > UNCONSUMED_BYTES / 2:
            self._loop.consumed(work)


class Stream(Generic[T]):
    """The iterator that `Cluster.stream` returns. Closing or dropping it cancels the rest."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._outcomes: Iterator[Outcome[T]] = iter(())
        self._closed = False
        weakref.finalize(self, call.end, "cancelled", wait=False).atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Outcome[T]:
        try:
            while not self._closed:
                if (outcome := next(self._outcomes, None)) is not None:
                    return outcome
                if (got := self._call.receive()) is None:
                    self._close("finished")
                else:
                    self._outcomes = self._call.outcomes(got)
        except BaseException as error:
            self._close("failed" if isinstance(error, Exception) else "cancelled")
            raise
        raise StopIteration

    def close(self) -> None:
        """Cancel the items that have not been yielded."""
        self._close("cancelled")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._close("failed" if isinstance(error, Exception) else "cancelled")

    def _close(self, ending: Ending) -> None:
        self._closed = True
        self._outcomes = iter(())
        self._call.end(ending)

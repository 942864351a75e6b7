"""Read a call's input: pickle each item, and look it up in the checkpoint."""

import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from queue import SimpleQueue
from typing import Any

from daskrig._dispatch.batch_size import MOST_BYTES
from daskrig._dispatch.work import ItemError, Work
from daskrig._errors import ConfigError
from daskrig._snapshot.columns import Columns
from daskrig._snapshot.driver.compared import ComparedByIdentity
from daskrig._snapshot.snapshot import Snapshot
from daskrig._snapshot.state.variables import MISSING
from daskrig._system.collector import call_uncollected
from daskrig._worker.exceptions import Failure, summary

Item = tuple[int, tuple[Any, ...]]

_READ_SECONDS = 0.01  # so that a slow input holds back neither its items nor the results


@dataclass
class Portion:
    """What one read gave."""

    indices: Sequence[int] = ()  # to be run
    labels: list[Hashable] = field(default_factory=list)
    size: int = 0
    restored: list[tuple[int, Any]] = field(default_factory=list)
    failed: list[ItemError] = field(default_factory=list)
    last: bool = False
    error: BaseException | None = None  # raised by the input

    def __len__(self) -> int:
        return len(self.indices) + len(self.restored) + len(self.failed)

    @staticmethod
    def of(parts: list["Portion"]) -> "Portion":
        return Portion(
            [index for part in parts for index in part.indices],
            [label for part in parts for label in part.labels],
            sum(part.size for part in parts),
            [pair for part in parts for pair in part.restored],
            [error for part in parts for error in part.failed],
            bool(parts and parts[-1].last),
            parts[-1].error if parts else None,
        )


def pickle_failure(snapshot: Snapshot, args: tuple[Any, ...], error: Exception) -> Failure:
    """Say which argument is at fault."""
    if isinstance(error, ComparedByIdentity):
        return Failure("pickle", str(error), fix=error.fix)
    which = "an argument that"
    for number, arg in reversed(list(enumerate(args, 1))):
        if not snapshot.can_send(arg):
            which = f"argument {number}, of type {type(arg).__name__}, which"
    return Failure("pickle", f"has {which} can't be pickled ({summary(error)})")


def as_columns(inputs: Sequence[Any], snapshot: Snapshot, lazily: bool) -> Columns | None:
    """Read all the input now, if that is quick. Call it before the snapshot's frames are taken."""
    kinds = (range,) if lazily else (range, list, tuple)  # A list may change before it is read.
    if not all(type(each) in kinds and each for each in inputs):
        return None
    columns = call_uncollected(Columns.of, inputs, snapshot.arguments)
    if not columns or snapshot.findings.compared:
        return None
    if columns.records and snapshot.carries_any(inputs[columns.records.position]):
        return None
    snapshot.release()
    return columns


class Reader:
    def __init__(self, work: Work, items: Iterator[Item]) -> None:
        self._work = work
        self._items = items
        self._kept = work.kept  # The dispatcher's thread takes it from the work when it closes it.
        self._position = 0  # in the columns

    @cached_property
    def _pack(self) -> Callable[[tuple[Any, ...]], bytes]:
        return self._work.snapshot.packer()

    def read(self, most: int) -> Portion:
        if columns := self._work.columns:
            span = range(len(columns))[self._position : self._position + most]
            self._position = span.stop
            size = columns.item_bytes * len(span)
            return Portion(span, size=size, last=span.stop == len(columns))
        portion = Portion()
        indices: list[int] = []
        try:
            portion.last = self._fill(portion, indices, most) and len(portion) + len(indices) < most
        except (Exception, SystemExit) as error:
            portion.last = True
            portion.error = error
        # Everything that follows is cheaper for a range.
        span = range(indices[0], indices[0] + len(indices)) if indices else range(0)
        portion.indices = span if indices == list(span) else indices
        return portion

    def _fill(self, portion: Portion, indices: list[int], most: int) -> bool:
        """Returns `False` if it has stopped early, for size or time."""
        work = self._work
        kept = self._kept
        pack = self._pack
        affinity = work.options.affinity
        clock = time.monotonic
        stop_at = clock() + _READ_SECONDS
        for index, args in islice(self._items, most):
            work.args[index] = args
            try:
                packed = pack(args)
            except Exception as error:
                failure = pickle_failure(work.snapshot, args, error)
                portion.failed.append(ItemError(work, index, failure))
                continue
            if kept and (value := kept.find(index, args)) is not MISSING:
                portion.restored.append((index, value))
            else:
                if affinity:
                    portion.labels.append(_hashable(affinity(*args)))
                work.packed[index] = packed
                indices.append(index)
                portion.size += len(packed)
            if portion.size > MOST_BYTES or clock() > stop_at:
                return False
        return True


class ReaderThread:
    """Reads an input that may block, such as a queue that the consumer of the results feeds.

    It reads only when asked, and the caller waits a moment for it, so a generator and the loop
    over the results seldom run at the same time.
    """

    def __init__(self, work: Work, items: Iterator[Item]) -> None:
        self._work = work
        self._items = items
        self._requests: SimpleQueue[int] = SimpleQueue()
        # A portion for each item: those read must not wait for one that blocks.
        self._read: deque[Portion] = deque()
        self._idle = threading.Event()
        self._idle.set()
        self._stopped = False
        threading.Thread(target=self._run, name="daskrig-input", daemon=True).start()

    def read(self, most: int) -> Portion:
        """Return what has been read so far. The inbox is woken when there is more."""
        if most > 0 and not self._read and self._idle.is_set():
            self._idle.clear()
            self._requests.put(most)
            self._idle.wait(3 * _READ_SECONDS)
        parts = []
        while self._read:
            parts.append(self._read.popleft())
        return Portion.of(parts)

    def stop(self) -> None:
        self._stopped = True
        self._requests.put(0)

    def _run(self) -> None:
        reader = Reader(self._work, self._items)
        wake = self._work.inbox.put
        while most := self._requests.get():
            stop_at = time.monotonic() + _READ_SECONDS
            size = 0
            for _ in range(most):
                if self._stopped:
                    return
                self._read.append(one := reader.read(1))
                if len(self._read) == 1:
                    wake(None)
                if one.last:
                    self._idle.set()
                    return
                size += one.size
                if size > MOST_BYTES or time.monotonic() > stop_at:
                    break
            self._idle.set()
            wake(None)


def _hashable(label: Any) -> Hashable:
    try:
        hash(label)
    except TypeError:
        raise ConfigError(
            f"`affinity` returned a {type(label).__name__}. "
            "Return a hashable label, such as a string or a tuple."
        ) from None
    return label  # type: ignore[no-any-return]

"""Read a call's input: pickle each item, and look it up in the checkpoint."""

import pickle
import threading
import time
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from queue import SimpleQueue
from typing import Any

from daskrig._checkpoint import Keys
from daskrig._dispatch.pace import MOST_BYTES, MOST_ITEMS
from daskrig._dispatch.work import ItemError, Work
from daskrig._errors import ConfigError
from daskrig._worker.exceptions import Failure, summary
from daskrig._worker.packing import ATOMS

Item = tuple[int, tuple[Any, ...]]

_READ_SECONDS = 0.01  # so that a slow input holds back neither its items nor the results


@dataclass
class Portion:
    """What one read gave."""

    indices: list[int] = field(default_factory=list)  # to be run
    labels: list[Hashable] = field(default_factory=list)
    size: int = 0
    restored: list[tuple[int, Any]] = field(default_factory=list)
    failed: list[ItemError] = field(default_factory=list)
    unloadable: str = ""  # why a result in the checkpoint could not be used
    last: bool = False
    error: BaseException | None = None  # raised by the input

    def __len__(self) -> int:
        return len(self.indices) + len(self.restored) + len(self.failed)

    def extend(self, later: "Portion") -> None:
        self.indices += later.indices
        self.labels += later.labels
        self.size += later.size
        self.restored += later.restored
        self.failed += later.failed
        self.unloadable = self.unloadable or later.unloadable
        self.last, self.error = later.last, later.error


def pickle_failure(work: Work, args: tuple[Any, ...], error: Exception) -> Failure:
    """Say which argument is at fault."""
    which = "an argument that"
    for number, arg in reversed(list(enumerate(args, 1))):
        try:
            work.packer.arguments((arg,))
        except Exception:
            which = f"argument {number}, of type {type(arg).__name__}, which"
    return Failure("pickle", f"has {which} can't be pickled ({summary(error)})")


class Reader:
    def __init__(self, work: Work, items: Iterator[Item]) -> None:
        self._work, self._items = work, items
        self._keys = Keys(work.options.key) if work.checkpoint is not None else None
        self._checkpoint = work.checkpoint
        self._only_atoms = work.in_memory and not (self._keys or work.options.affinity)

    def read(self, most: int) -> Portion:
        if self._only_atoms and (portion := self._read_atoms(min(most, MOST_ITEMS))):
            return portion
        work, portion = self._work, Portion()
        pack, affinity, clock = work.packer.arguments, work.options.affinity, time.monotonic
        stop_at = clock() + _READ_SECONDS
        try:
            for index, args in islice(self._items, most):
                work.args[index] = args
                try:
                    packed = pack(args)
                except Exception as error:
                    portion.failed.append(ItemError(work, index, pickle_failure(work, args, error)))
                    continue
                if not (self._keys and self._restore(index, args, portion)):
                    if affinity:
                        portion.labels.append(_hashable(affinity(*args)))
                    work.packed[index] = packed
                    portion.indices.append(index)
                    portion.size += len(packed)
                if portion.size > MOST_BYTES or clock() > stop_at:
                    return portion
            portion.last = len(portion) < most
        except (Exception, SystemExit) as error:
            portion.last, portion.error = True, error
        return portion

    def _read_atoms(self, most: int) -> Portion | None:
        """Plain numbers, the commonest of very short items, need no work one by one."""
        read = dict(islice(self._items, most))
        if not read or not ATOMS.issuperset(map(type, chain.from_iterable(read.values()))):
            self._only_atoms, self._items = False, chain(read.items(), self._items)
            return None
        self._work.args.update(read)
        self._work.packed.update(read)
        return Portion(list(read), size=16 * len(read), last=len(read) < most)

    def _restore(self, index: int, args: tuple[Any, ...], portion: Portion) -> bool:
        assert self._keys is not None and self._checkpoint is not None
        key = self._keys(args)
        if (payload := self._checkpoint.get(key)) is not None:
            try:
                portion.restored.append((index, pickle.loads(payload)))
                return True
            except Exception as error:
                portion.unloadable = summary(error)
        self._work.keys[index] = key
        return False


class ReaderThread:
    """Reads an input that may block, such as a queue that the consumer of the results feeds.

    It reads only when asked, and the caller waits a moment for it, so a generator and the loop
    over the results seldom run at the same time.
    """

    def __init__(self, work: Work, items: Iterator[Item]) -> None:
        self._work, self._items = work, items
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
        portion = Portion()
        while self._read:
            portion.extend(self._read.popleft())
        return portion

    def stop(self) -> None:
        self._stopped = True
        self._requests.put(0)

    def _run(self) -> None:
        reader, wake = Reader(self._work, self._items), self._work.inbox.put
        while most := self._requests.get():
            stop_at, size = time.monotonic() + _READ_SECONDS, 0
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

"""Hold back an item whose arguments are futures, until their values have come.

The futures may be anyone's: another executor's, another cluster's, or a thread pool's. So all
runs on whichever thread settles them, and what is known of a future is kept here, beside it.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any
from weakref import WeakKeyDictionary

from daskrig._snapshot.snapshot import Snapshot
from daskrig._snapshot.state import futures
from daskrig._worker.exceptions import Failure, summary

_lock = threading.Lock()
_dependants: WeakKeyDictionary[Future[Any], list[tuple["Link", int]]] = WeakKeyDictionary()
_classes: WeakKeyDictionary[Future[Any], tuple[type, ...]] = WeakKeyDictionary()
_arriving: dict[Future[Any], Any] = {}  # values that are about to be set
_passing = threading.local()  # `queue` has the futures whose ends this thread is passing down


def note_classes(future: Future[Any], classes: Iterable[type]) -> None:
    """Say which of the user's classes its value may hold."""
    if classes := tuple(classes):
        with _lock:
            _classes[future] = classes


def expect_values(snapshot: Snapshot, awaited: list[Future[Any]]) -> None:
    """A value's methods must see the variables of this moment, not those of its arrival."""
    with _lock:
        classes = {cls: None for future in awaited for cls in _classes.get(future, ())}
    if classes:
        snapshot.arguments(tuple(classes))


class ValuePacker:
    """Pickles the values for the links of one snapshot, from any thread."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._additions = len(snapshot.additions)
        self._lock = threading.RLock()

    @property
    def has_grown(self) -> bool:
        """A value has brought code of its own, as it was then."""
        return len(self._snapshot.additions) > self._additions

    def pack(self, value: Any) -> bytes:
        with self._lock:
            return self._snapshot.arguments((value,))

    def release(self) -> None:
        """It never waits. A value that is being pickled now is for a link that was dropped."""
        if self._lock.acquire(blocking=False):
            self._snapshot.release()
            self._lock.release()


class Link:
    """One waiting item.

    `on_end` gets `None` once all values are in, or what stands in the way: a future that failed
    or was cancelled, or a `Failure`. In a race it may be called again.
    """

    def __init__(
        self,
        arguments: bytes,
        count: int,
        packer: ValuePacker,
        on_end: Callable[[Future[Any] | Failure | None], None],
    ) -> None:
        self.packer = packer
        self.on_end = on_end
        self.size = len(arguments)
        self.is_dropped = False
        self._arguments = arguments
        self._values = [b""] * count
        self._missing = count

    def wait_for(self, awaited: list[Future[Any]]) -> None:
        for position, future in enumerate(awaited):
            _watch(future, (self, position))

    def fill(self, position: int, value: bytes) -> None:
        with _lock:
            if self.is_dropped:
                return
            self._values[position] = value
            self.size += len(value)
            self._missing -= 1
            if self._missing:
                return
        self.on_end(None)

    def packed(self) -> bytes:
        """Ask late: until then, the links that await one future share one copy of its value."""
        return futures.join(self._arguments, self._values)

    def drop(self) -> None:
        """A future that is still awaited keeps the link, and must not keep its values."""
        with _lock:
            self.is_dropped = True
            self._arguments = b""
            self._values = []


def set_result(future: Future[Any], value: Any) -> None:
    """Dependants take their copies first, before a callback or the caller can change the value."""
    with _lock:
        _arriving[future] = value
        waiting = _dependants.pop(future, None) if _dependants else None
    try:
        if waiting:
            _hand_over(value, waiting)
        future.set_result(value)
    finally:
        del _arriving[future]


def _watch(future: Future[Any], place: tuple[Link, int]) -> None:
    with _lock:
        value = _arriving.get(future, _arriving)
        is_pending = value is _arriving and not future.done()
        if is_pending:
            waiting = _dependants.setdefault(future, [])
            waiting.append(place)
            if len(waiting) > 1:
                return
    if is_pending:
        future.add_done_callback(_pass_down)
    elif value is _arriving:
        _tell(future, [place])
    else:
        _hand_over(value, [place])


def _pass_down(future: Future[Any]) -> None:
    """A link that fails calls this again, so the outermost call does the work, in a loop."""
    if (queue := getattr(_passing, "queue", None)) is not None:
        queue.append(future)
        return
    _passing.queue = queue = deque([future])
    try:
        while queue:
            future = queue.popleft()
            with _lock:
                waiting = _dependants.pop(future, [])
            _tell(future, waiting)
    finally:
        _passing.queue = None


def pass_down_all() -> None:
    """Do it in place of a thread that a callback holds up."""
    with _lock:
        awaited = list(_dependants)
    for future in awaited:
        if future.done():
            _pass_down(future)


def _tell(future: Future[Any], waiting: list[tuple[Link, int]]) -> None:
    if not future.cancelled() and future.exception() is None:
        _hand_over(future.result(), waiting)
        return
    for link, _ in waiting:
        link.on_end(future)


def _hand_over(value: Any, waiting: list[tuple[Link, int]]) -> None:
    copies: dict[ValuePacker, list[bytes]] = {}
    for link, position in waiting:
        if link.is_dropped:
            continue
        made = copies.setdefault(link.packer, [])
        try:
            # Only the second copy marks a random generator as shared. It serves all the rest.
            if len(made) < 2:
                made.append(link.packer.pack(value))
        except Exception as error:
            what = f"a future's value, of type {type(value).__name__}, which can't be pickled"
            link.on_end(Failure("pickle", f"has as an argument {what} ({summary(error)})"))
        else:
            link.fill(position, made[-1])

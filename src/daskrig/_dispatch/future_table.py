"""Standard futures, on the same dispatcher as `map`."""

import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from daskrig._dispatch import callbacks, chains
from daskrig._dispatch.call import run_here
from daskrig._dispatch.dispatcher import Dispatcher, current_place, name_of
from daskrig._dispatch.failures import to_raise
from daskrig._dispatch.options import Options
from daskrig._dispatch.reading import pickle_failure
from daskrig._dispatch.settler import Action, Settler
from daskrig._dispatch.unpacking import unpack, unpack_if_standard
from daskrig._dispatch.work import Aborted, ItemError, Message, Results, RunHere, Work
from daskrig._errors import DaskrigError, SetupError, StartupError, TaskError
from daskrig._events import CallEnded, CallStarted, Notice
from daskrig._snapshot.snapshot import Snapshot
from daskrig._snapshot.state.generators import SeenGenerators
from daskrig._snapshot.worker.restore import Place
from daskrig._units import count_text
from daskrig._worker.exceptions import Failure

T = TypeVar("T")

_IDLE_SECONDS = 30.0  # a function stays on the workers this long after its last item
_MOST_IDLE = 16
_SMALL_BYTES = 2**16  # of results that the dispatcher's thread has time to load
_CANCELLED = pickle.dumps((None, None))

# The snapshot's digest first. The last says whether the items wait for futures.
_Identity = tuple[bytes, Place, Options, bool]

_on_dispatcher = ContextVar("on_dispatcher", default=False)


@dataclass(eq=False)
class _Group:
    """The submissions with one snapshot. They are one call, so they are batched together."""

    identity: _Identity
    work: Work
    packer: chains.ValuePacker | None  # if its items wait for futures
    is_open: bool = False  # Not before an item can run, since each open call costs the planner.
    numbers: "count[int]" = field(default_factory=count)
    futures: dict[int, Future[Any]] = field(default_factory=dict)
    unclaimed: set[int] = field(default_factory=set)
    waiting: dict[int, chains.Link] = field(default_factory=dict)  # for values
    ready: dict[int, chains.Link] = field(default_factory=dict)  # for a worker


class FutureTable:
    """The futures of all a cluster's executors. Their callbacks run on its settler's thread."""

    def __init__(self, dispatcher: Dispatcher, generators: SeenGenerators | None = None) -> None:
        self._dispatcher = dispatcher
        self._bus = dispatcher.bus
        self._groups: dict[_Identity, _Group] = {}  # those that take more items
        self._by_work: dict[Work, _Group] = {}
        self._idle: dict[_Group, float] = {}
        self._generators = generators or SeenGenerators()  # all of a cluster's pools share one
        self._lock = threading.RLock()
        self._inbox: SimpleQueue[Any] = SimpleQueue()  # of messages and actions
        self._settler: Settler | None = None
        # Arguments that must not die on the dispatcher's thread, since a `__del__` may block.
        self._spent: list[Any] = []
        self._is_closed = False
        self._told_of_failure = False  # since the last result

    def submit(
        self,
        fn: Callable[..., T],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: Options,
        unfinished: set[Future[Any]],  # holds the future until its callbacks have run
    ) -> Future[T]:
        dispatcher = self._dispatcher
        name = name_of(fn)
        dispatcher.check(fn, options)
        self._spent.clear()
        future: Future[T] = callbacks.new_future()
        try:
            snapshot = dispatcher.snapshot(fn, name, self._generators)
        except TaskError as error:
            future.set_exception(error)
            return future
        packed: bytes | Failure
        try:
            packed, awaited = snapshot.arguments_with_futures((args, kwargs))
            if awaited:
                chains.expect_values(snapshot, awaited)
        except Exception as error:
            plain = [
                None if isinstance(each, Future) else each for each in (*args, *kwargs.values())
            ]
            packed = pickle_failure(snapshot, tuple(plain), error)
            awaited = []
        chains.note_classes(future, snapshot.findings.classes)
        # By content, because the same function may carry other values than it did a moment ago.
        identity = (snapshot.digest(), current_place(), options, bool(awaited))
        runs_here = dispatcher.in_process and not awaited
        if not awaited:
            snapshot.release()
        try:
            unfinished.add(future)
            with self._lock:
                if self._is_closed:  # by another thread, since the check above
                    dispatcher.check_open()
                group = self._group_for(identity, name, snapshot, runs_here)
                index = next(group.numbers)
                future.add_done_callback(partial(self._first_callback, group, index, unfinished))
                self._idle.pop(group, None)
                group.futures[index] = future
                group.unclaimed.add(index)
                group.work.args[index] = args
                link = self._start_or_hold(group, index, packed, len(awaited))
            if link:
                link.wait_for(awaited)
        except BaseException:  # Mostly Ctrl-C. The caller will never see this future.
            future.cancel()
            unfinished.discard(future)
            raise
        if runs_here:
            self._run_here(group, future)
        return future

    def warn_of_unfinished(self) -> None:
        with self._lock:
            futures = [each for group in self._by_work.values() for each in group.futures.values()]
        if unfinished := sum(not future.done() for future in futures):
            text = (
                f"The cluster is closing with {count_text(unfinished, 'future')} unfinished, whose "
                "work is dropped. To wait for them, call `concurrent.futures.wait` first."
            )
            self._bus.emit(Notice(text))

    def close(self) -> None:
        """Call it after the dispatcher has closed, which fails the calls that it knows."""
        with self._lock:
            self._is_closed = True
        self._abort_all(DaskrigError("The cluster was closed before the call had finished."))
        self._inbox.put(None)
        if self._settler:
            self._settler.join()

    def _abort_all(self, error: BaseException) -> None:
        with self._lock:
            for work in self._by_work:
                work.inbox.put(Aborted(work, error))

    def _group_for(
        self, identity: _Identity, name: str, snapshot: Snapshot, runs_here: bool
    ) -> _Group:
        group = self._groups.get(identity)
        if group and not (group.packer and group.packer.has_grown):
            return group
        *_, options, waits = identity
        inbox: SimpleQueue[Message] = SimpleQueue() if runs_here else self._inbox
        work = self._dispatcher.make_work(name, snapshot, options, inbox, are_calls=True)
        work.claim = self._claim
        work.settle_now = None if runs_here else self._settle_now
        group = _Group(identity, work, chains.ValuePacker(snapshot) if waits else None)
        self._by_work[work] = group
        if not runs_here:
            if self._settler is None:
                self._settler = Settler(self._actions(), lambda text: self._bus.emit(Notice(text)))
            self._groups[identity] = group  # Last, so that Ctrl-C leaves no half-made one to find.
        return group

    def _start_or_hold(
        self, group: _Group, index: int, packed: bytes | Failure, awaited: int
    ) -> chains.Link | None:
        if group.packer and isinstance(packed, bytes):
            on_end = partial(self._end_wait, group, index)
            group.waiting[index] = link = chains.Link(packed, awaited, group.packer, on_end)
            return link
        self._start(group, index, packed)
        return None

    def _start(self, group: _Group, index: int, packed: bytes | Failure, size: int = 0) -> None:
        """Hand an item to the dispatcher. The lock is held."""
        work = group.work
        if not group.is_open:
            self._bus.emit(CallStarted(work.id, "submit", work.name, None))
            self._dispatcher.loop.open(work)
            group.is_open = True  # Last: after Ctrl-C, to open it twice does no harm.
        if isinstance(packed, Failure):
            failed = ItemError(work, index, packed)
            failed.announce(self._bus)
            work.inbox.put(failed)
        else:
            work.packed[index] = packed
            self._dispatcher.loop.add(work, [index], None, size or len(packed), 0)

    def _end_wait(self, group: _Group, index: int, obstacle: Future[Any] | Failure | None) -> None:
        """See `chains.Link`. Whoever takes the link from `waiting` decides what becomes of it."""
        error = None
        if isinstance(obstacle, Future):
            error = None if obstacle.cancelled() else obstacle.exception()
        elif obstacle is None and index in group.waiting:
            try:
                self._dispatcher.registry.raise_unreported_failure()
            except DaskrigError as failure:
                error = failure
                self._tell_once(error)
        with self._lock:
            if (link := group.waiting.pop(index, None)) is None:
                return
            if obstacle is None and error is None:
                group.ready[index] = link
                self._start(group, index, b"", link.size)
                return
            link.drop()
            if isinstance(obstacle, Failure):
                self._start(group, index, obstacle)
                return
            group.unclaimed.remove(index)
            future = self._take(group, index)
        if error is None:
            future.cancel()
        if future.set_running_or_notify_cancel():
            callbacks.resolve(future, None, error)

    def _first_callback(
        self, group: _Group, index: int, unfinished: set[Future[Any]], future: Future[Any]
    ) -> None:
        if future.cancelled():
            self._end_wait(group, index, future)
            self._claim(group.work, [index])
        if not callbacks.has_later_callbacks(future):
            unfinished.discard(future)
            return
        later = (future, callbacks.take_later_callbacks(future), unfinished)
        if _on_dispatcher.get():  # They were added after `_settle_now` had looked, and may block.
            self._inbox.put(partial(callbacks.call_safely, callbacks.run_callbacks, *later))
        else:
            callbacks.run_callbacks(*later)

    def _settle_now(self, results: Results) -> bool:
        """On the dispatcher's thread, if that runs none of the user's code.

        A third thread would make a round trip half as long again.
        """
        work = results.work
        group = self._by_work.get(work)
        if group is None or results.size > _SMALL_BYTES:
            return False
        futures = map(group.futures.__getitem__, results.indices)
        if any(map(callbacks.has_later_callbacks, futures)):
            return False
        if (values := unpack_if_standard(results)) is None:
            return False
        self._told_of_failure = False
        arguments = list(map(work.args.get, results.indices))
        token = _on_dispatcher.set(True)
        try:
            for index, value in zip(results.indices, values, strict=True):
                for action in self._finish(work, index, value):
                    action()
        finally:
            _on_dispatcher.reset(token)
        self._spent.append(arguments)
        if len(self._idle) > _MOST_IDLE:
            self._inbox.put(self._end_idle)
        return True

    def _claim(self, work: Work, indices: Sequence[int]) -> None:
        """From here on these can't be cancelled. Those that were become empty items."""
        with self._lock:
            if (group := self._by_work.get(work)) is None:
                return
            for index in group.unclaimed.intersection(indices):
                group.unclaimed.remove(index)
                link = group.ready.pop(index, None)
                if not group.futures[index].set_running_or_notify_cancel():
                    if index in work.packed:
                        work.packed[index] = _CANCELLED
                elif link:
                    work.packed[index] = link.packed()

    def _run_here(self, group: _Group, future: Future[Any]) -> None:
        """Under `debug`, an item that need not wait runs on the thread that submits it."""
        try:
            while not future.done():
                message = group.work.inbox.get()
                for action in self._settle(message, escapes=(KeyboardInterrupt,)):
                    action()
                if isinstance(message, Aborted):
                    raise message.error
        finally:
            with self._lock:
                if group.work in self._by_work:
                    self._end(group)

    def _actions(self) -> Iterator[Action]:
        while True:
            try:
                if (message := self._inbox.get(timeout=1.0)) is None:
                    return
                yield from self._settle(message)
                del message
            except Empty:
                pass
            except Exception as error:  # Or every future would wait for ever.
                failure = DaskrigError(f"daskrig could not settle a future: {error!r}")
                failure.__cause__ = error
                self._abort_all(failure)
            self._spent.clear()
            self._end_idle()

    def _end_idle(self) -> None:
        with self._lock:
            for group, since in list(self._idle.items()):
                if len(self._idle) <= _MOST_IDLE and time.monotonic() - since < _IDLE_SECONDS:
                    break
                self._end(group)

    def _settle(
        self, message: Message | Action, escapes: tuple[type[BaseException], ...] = ()
    ) -> Iterator[Action]:
        match message:
            case Results(work):
                self._told_of_failure = False
                work.consumed_bytes += message.size
                if message.size:
                    self._dispatcher.loop.consumed(work)
                for position, index in enumerate(message.indices):
                    yield from self._finish(work, index, unpack(self._bus, message, position))
            case ItemError(work):
                yield from self._finish(work, message.index, message)
            case Aborted(work, error):
                yield from self._abort(work, error)
            case RunHere(batch):
                run_here(batch, self._dispatcher.loop, self._dispatcher.as_worker, escapes)
            case action if action:
                yield action

    def _finish(self, work: Work, index: int, value: Any) -> Iterator[Action]:
        error = to_raise(work.error(value)) if isinstance(value, ItemError) else None
        with self._lock:
            if (group := self._by_work.get(work)) is None:
                return
            if index in group.unclaimed:  # It has failed before it was sent.
                self._claim(work, [index])
            future = self._take(group, index)
        yield partial(callbacks.resolve, future, value, error)

    def _abort(self, work: Work, error: BaseException) -> Iterator[Action]:
        with self._lock:
            if (group := self._by_work.get(work)) is None:
                return
            while group.waiting:
                group.waiting.popitem()[1].drop()
            self._claim(work, list(group.unclaimed))
            self._end(group)
        if group.futures:
            self._tell_once(error)
        for future in group.futures.values():
            yield partial(callbacks.resolve, future, None, error)

    def _tell_once(self, error: BaseException) -> None:
        """A script may go on submitting for hours before it looks at a future."""
        if isinstance(error, StartupError | SetupError) and not self._told_of_failure:
            self._told_of_failure = True
            # The error names its pool already.
            self._bus.of_pool("").emit(Notice(f"Futures are failing. {error}"))

    def _take(self, group: _Group, index: int) -> Future[Any]:
        future = group.futures.pop(index)
        del group.work.args[index]
        if not group.futures:
            self._idle[group] = time.monotonic()
        return future

    def _end(self, group: _Group) -> None:
        del self._by_work[group.work]
        if self._groups.get(group.identity) is group:
            del self._groups[group.identity]
        self._idle.pop(group, None)
        if group.packer:
            group.packer.release()
        self._dispatcher.loop.cancel(group.work)
        if group.is_open:
            self._bus.emit(CallEnded(group.work.id, "failed" if group.futures else "finished"))

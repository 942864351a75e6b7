"""Standard futures, on the same dispatcher as `map`."""

import logging
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from concurrent.futures import wait as wait_for
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any, ParamSpec, TypeVar

from daskrig._dispatch.call import unpack
from daskrig._dispatch.dispatcher import Dispatcher, current_place, name_of
from daskrig._dispatch.failures import short_repr, to_raise
from daskrig._dispatch.options import Options
from daskrig._dispatch.reading import pickle_failure
from daskrig._dispatch.work import Aborted, ItemError, Message, Results, Work
from daskrig._errors import TaskError
from daskrig._events import CallEnded, CallStarted, Notice
from daskrig._snapshot.generators import SeenGenerators
from daskrig._snapshot.restore import Place
from daskrig._units import count_text
from daskrig._worker.batch import apply

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 30.0  # a function stays on the workers this long after its last item
_MOST_IDLE = 16
_CANCELLED = pickle.dumps((None, None))

_Identity = tuple[bytes, Place, Options]  # The bytes are the snapshot's digest.


@dataclass(eq=False)
class _Group:
    """The submissions with one snapshot. They are one call, so they are batched together."""

    identity: _Identity
    work: Work
    numbers: "count[int]" = field(default_factory=count)
    futures: dict[int, Future[Any]] = field(default_factory=dict)
    unclaimed: set[int] = field(default_factory=set)


class Submissions:
    """Settles the futures of all a cluster's executors. Their callbacks run on its thread."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._bus = dispatcher.bus
        self._groups: dict[_Identity, _Group] = {}
        self._by_work: dict[Work, _Group] = {}
        self._idle: dict[_Group, float] = {}
        self._generators = SeenGenerators()
        self._lock = threading.RLock()
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(
        self, fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
    ) -> Future[T]:
        dispatcher = self._dispatcher
        name = name_of(fn)
        dispatcher.check(fn, options)
        future: Future[T] = Future()
        try:
            if dispatcher.in_process:
                return self._run_here(fn, args, kwargs, options)
            snapshot = dispatcher.snapshot(partial(apply, fn), name, self._generators)
        except TaskError as error:
            future.set_exception(error)
            return future
        failure = None
        try:
            packed = snapshot.arguments((args, kwargs))
        except Exception as error:
            failure = pickle_failure(snapshot, (*args, *kwargs.values()), error)
        # By content, because the same function may carry other values than it did a moment ago.
        identity = (snapshot.digest(), current_place(), options)
        snapshot.release()
        with self._lock:
            group = self._groups.get(identity)
            if group and group in self._idle and snapshot.reach.changes_state:
                # Workers hold what its items left, which the script has never seen.
                self._end(group)
                group = None
            group = group or self._open(
                identity, dispatcher.make_work(name, snapshot, options, self._inbox)
            )
            work = group.work
            index = next(group.numbers)
            self._idle.pop(group, None)
            group.futures[index] = future
            group.unclaimed.add(index)
            work.args[index] = args
            if failure:
                failed = ItemError(work, index, failure)
                failed.announce(self._bus)
                self._inbox.put(failed)
                return future
            work.packed[index] = packed
        future.add_done_callback(
            lambda done: self._claim(work, [index] if done.cancelled() else [])
        )
        dispatcher.loop.add(work, [index], None, len(packed), 0)
        return future

    def warn_of_unfinished(self) -> None:
        with self._lock:
            futures = [each for group in self._groups.values() for each in group.futures.values()]
        if unfinished := sum(not future.done() for future in futures):
            text = (
                f"The cluster is closing with {count_text(unfinished, 'future')} unfinished, whose "
                "work is dropped. To wait for them, call `concurrent.futures.wait` first."
            )
            self._bus.emit(Notice(text))

    def close(self) -> None:
        """Call it after the dispatcher has closed, which fails what is unfinished."""
        if self._thread:
            self._inbox.put(None)
            if threading.current_thread() is not self._thread:
                self._thread.join(5)

    def _run_here(
        self, fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
    ) -> Future[T]:
        future: Future[T] = Future()
        name = name_of(fn)
        label = f"{name}({short_repr(args)})"
        (outcome,) = self._dispatcher.stream(
            partial(apply, fn),
            [[args], [kwargs]],
            options,
            kind="submit",
            seen=self._generators,
            name=name,
            label=lambda _: f"the call {label}",
        )
        if outcome.error:
            outcome.error.item = args
            future.set_exception(to_raise(outcome.error))
        else:
            future.set_result(outcome.value)
        return future

    def _open(self, identity: _Identity, work: Work) -> _Group:
        self._groups[identity] = self._by_work[work] = group = _Group(identity, work)
        work.claim = self._claim
        self._bus.emit(CallStarted(work.id, "submit", work.name, None))
        self._dispatcher.loop.open(work)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="daskrig-futures", daemon=True)
            self._thread.start()
        return group

    def _claim(self, work: Work, indices: Sequence[int]) -> None:
        """From here on these can't be cancelled. Those that were become empty items."""
        with self._lock:
            group = self._by_work.get(work)
            for index in group.unclaimed.intersection(indices) if group else ():
                assert group is not None
                group.unclaimed.remove(index)
                if not group.futures[index].set_running_or_notify_cancel() and index in work.packed:
                    work.packed[index] = _CANCELLED

    def _run(self) -> None:
        while True:
            with suppress(Empty):
                if (message := self._inbox.get(timeout=1.0)) is None:
                    break
                self._settle(message)
                del message
            with self._lock:
                for group, since in list(self._idle.items()):
                    if len(self._idle) <= _MOST_IDLE and time.monotonic() - since < _IDLE_SECONDS:
                        break
                    self._end(group)

    def _settle(self, message: Message) -> None:
        match message:
            case Results(work):
                work.consumed_bytes += message.size
                if message.size:
                    self._dispatcher.loop.consumed(work)
                for position, index in enumerate(message.indices):
                    self._finish(work, index, unpack(self._bus, message, position))
            case ItemError(work):
                self._finish(work, message.index, message)
            case Aborted(work, error) if work in self._by_work:
                with self._lock:
                    group = self._by_work[work]
                    self._claim(work, list(group.unclaimed))
                    self._end(group)
                for future in group.futures.values():
                    _resolve(future, None, error)

    def _finish(self, work: Work, index: int, value: Any) -> None:
        error = to_raise(work.error(value)) if isinstance(value, ItemError) else None
        with self._lock:
            if (group := self._by_work.get(work)) is None:
                return
            self._claim(work, [index])
            future = group.futures.pop(index)
            del work.args[index]
            if not group.futures:
                self._idle[group] = time.monotonic()
        _resolve(future, value, error)

    def _end(self, group: _Group) -> None:
        del self._groups[group.identity], self._by_work[group.work]
        self._idle.pop(group, None)
        self._dispatcher.loop.cancel(group.work)
        self._bus.emit(CallEnded(group.work.id, "failed" if group.futures else "finished"))


def _resolve(future: Future[Any], value: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    try:
        if error is None:
            future.set_result(value)
        else:
            future.set_exception(error)
    except BaseException:  # A future lets a callback's `SystemExit` through, to end our thread.
        logging.getLogger("concurrent.futures").exception("exception calling callback")


class ClusterExecutor(Executor):
    """What `Cluster.executor` returns. Shutting it down leaves the cluster open."""

    def __init__(self, submissions: Submissions, options: Options) -> None:
        self._submissions = submissions
        self._options = options
        self._unfinished: set[Future[Any]] = set()
        self._shut_down = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if self._shut_down:
            raise RuntimeError(
                "This executor has been shut down. Get another from `cluster.executor()`."
            )
        future = self._submissions.submit(fn, args, kwargs, self._options)
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._shut_down = True
        unfinished = self._unfinished.copy()
        if cancel_futures:
            for future in unfinished:
                future.cancel()
        if wait:
            wait_for(unfinished)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        interrupted = kind is not None and issubclass(kind, KeyboardInterrupt)
        self.shutdown(wait=not interrupted, cancel_futures=interrupted)

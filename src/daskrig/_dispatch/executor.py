"""Standard futures, on the same dispatcher as `map`."""

import hashlib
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
from daskrig._dispatch.dispatcher import Dispatcher, name_of
from daskrig._dispatch.failures import short_repr, to_raise
from daskrig._dispatch.options import Options
from daskrig._dispatch.reading import pickle_failure
from daskrig._dispatch.work import Aborted, ItemError, Message, Results, Work
from daskrig._errors import TaskError
from daskrig._events import CallEnded, CallStarted
from daskrig._worker.batch import apply

P = ParamSpec("P")
T = TypeVar("T")

_IDLE_SECONDS = 30.0  # a function stays on the workers this long after its last item
_MOST_IDLE = 16


@dataclass(eq=False)
class _Line:
    """The submissions of one function. They are one call, so they are batched together."""

    identity: tuple[bytes, Options]
    work: Work
    numbers: "count[int]" = field(default_factory=count)
    futures: dict[int, Future[Any]] = field(default_factory=dict)
    unclaimed: set[int] = field(default_factory=set)


class Submissions:
    """Settles the futures of all a cluster's executors. Their callbacks run on its thread."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._bus = dispatcher, dispatcher.bus
        self._lines: dict[tuple[bytes, Options], _Line] = {}
        self._by_work: dict[Work, _Line] = {}
        self._idle: dict[_Line, float] = {}
        self._lock = threading.RLock()
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def submit(
        self, fn: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any], options: Options
    ) -> Future[T]:
        dispatcher, name = self._dispatcher, name_of(fn)
        dispatcher.check(fn, options)
        future: Future[T] = Future()
        try:
            if dispatcher.in_process:
                return self._run_here(fn, args, kwargs, options)
            packer, frames = dispatcher.pack(partial(apply, fn), name)
        except TaskError as error:
            future.set_exception(error)
            return future
        # By content, because the same function may carry other values than it did a moment ago.
        digest = hashlib.sha1(usedforsecurity=False)
        for frame in frames:
            digest.update(frame)
        with self._lock:
            identity = (digest.digest(), options)
            line = self._lines.get(identity) or self._open(
                identity, dispatcher.make_work(name, packer, frames, options, self._inbox)
            )
            work, index = line.work, next(line.numbers)
            self._idle.pop(line, None)
            line.futures[index], work.args[index] = future, args
            line.unclaimed.add(index)
            try:
                work.packed[index] = packed = work.packer.arguments((args, kwargs))
            except Exception as error:
                failed = ItemError(
                    work, index, pickle_failure(work, (*args, *kwargs.values()), error)
                )
                failed.announce(self._bus)
                self._inbox.put(failed)
                return future
        future.add_done_callback(
            lambda done: self._claim(work, [index] if done.cancelled() else [])
        )
        dispatcher.loop.add(work, [index], None, len(packed), 0)
        return future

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
            name=name,
            label=lambda _: f"the call {label}",
        )
        if outcome.error:
            outcome.error.item = args
            future.set_exception(to_raise(outcome.error))
        else:
            future.set_result(outcome.value)
        return future

    def _open(self, identity: tuple[bytes, Options], work: Work) -> _Line:
        self._lines[identity] = self._by_work[work] = line = _Line(identity, work)
        work.claim = self._claim
        self._bus.emit(CallStarted(work.id, "submit", work.name, None))
        self._dispatcher.loop.open(work)
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="daskrig-futures", daemon=True)
            self._thread.start()
        return line

    def _claim(self, work: Work, indices: Sequence[int]) -> None:
        """From here on these can't be cancelled. Those that were become empty items."""
        with self._lock:
            line = self._by_work.get(work)
            for index in line.unclaimed.intersection(indices) if line else ():
                assert line is not None
                line.unclaimed.remove(index)
                if not line.futures[index].set_running_or_notify_cancel() and index in work.packed:
                    work.packed[index] = work.packer.arguments((None, None))

    def _run(self) -> None:
        while True:
            with suppress(Empty):
                if (message := self._inbox.get(timeout=1.0)) is None:
                    break
                self._settle(message)
                del message
            with self._lock:
                for line, since in list(self._idle.items()):
                    if len(self._idle) <= _MOST_IDLE and time.monotonic() - since < _IDLE_SECONDS:
                        break
                    self._end(line)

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
                    line = self._by_work[work]
                    self._claim(work, list(line.unclaimed))
                    self._end(line)
                for future in line.futures.values():
                    if not future.cancelled():
                        future.set_exception(error)

    def _finish(self, work: Work, index: int, value: Any) -> None:
        error = to_raise(work.error(value)) if isinstance(value, ItemError) else None
        with self._lock:
            if (line := self._by_work.get(work)) is None:
                return
            self._claim(work, [index])
            future = line.futures.pop(index)
            del work.args[index]
            if not line.futures:
                self._idle[line] = time.monotonic()
        if error is not None and not future.cancelled():
            future.set_exception(error)
        elif not future.cancelled():
            future.set_result(value)

    def _end(self, line: _Line) -> None:
        del self._lines[line.identity], self._by_work[line.work]
        self._idle.pop(line, None)
        self._dispatcher.loop.cancel(line.work)
        self._bus.emit(CallEnded(line.work.id, "failed" if line.futures else "finished"))


class ClusterExecutor(Executor):
    """What `Cluster.executor` returns. Shutting it down leaves the cluster open."""

    def __init__(self, submissions: Submissions, options: Options) -> None:
        self._submissions, self._options = submissions, options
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

"""A cluster as a standard executor."""

import math
from collections.abc import Callable
from concurrent.futures import Executor, Future
from concurrent.futures import wait as wait_for
from typing import Any, ParamSpec, TypeVar

from daskrig._dispatch.callbacks import in_callback
from daskrig._dispatch.future_table import FutureTable
from daskrig._dispatch.options import Options
from daskrig._system.polling import polls

P = ParamSpec("P")
T = TypeVar("T")


class ClusterExecutor(Executor):
    """What `Cluster.executor` returns. Shutting it down leaves the cluster open."""

    def __init__(self, futures: FutureTable, options: Options) -> None:
        self._futures = futures
        self._options = options
        self._unfinished: set[Future[Any]] = set()
        self._shut_down = False

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        if self._shut_down:
            raise RuntimeError(
                "This executor has been shut down. Get another from `cluster.executor()`."
            )
        return self._futures.submit(fn, args, kwargs, self._options, self._unfinished)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._shut_down = True
        unfinished = self._unfinished.copy()
        if cancel_futures:
            for future in unfinished:
                future.cancel()
        if wait:
            wait_for(unfinished)
            # For their callbacks too, as the standard executors do. But those take turns.
            for _ in polls(math.inf, 0.005):
                if in_callback.get() or self._unfinished.isdisjoint(unfinished):
                    return

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        interrupted = kind is not None and issubclass(kind, KeyboardInterrupt)
        self.shutdown(wait=not interrupted, cancel_futures=interrupted)

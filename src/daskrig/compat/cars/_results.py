"""Hand results to CARS as they finish, and free each on its worker."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Future, KilledWorker

from daskrig._cluster import Cluster
from daskrig._dask.internals import FutureCancelledError
from daskrig._errors import DaskrigError, StartupError, TaskError
from daskrig._events import Event, WorkerEnded
from daskrig._units import time_text

_POLL_SECONDS = 0.5


class ResultFetcher:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._death: WorkerEnded | None = None
        self.cut_short = False  # so tasks that nobody wants may still hold workers
        cluster._bus.subscribe(self._hear)

    def of(self, futures: "Sequence[Future[Any]]", timeout: float | None) -> Iterator[Any]:
        """Yield in the order of completion. Ending early cancels the rest."""
        done: SimpleQueue[Future[Any]] = SimpleQueue()
        left = len(futures)
        try:
            for future in futures:
                future.add_done_callback(done.put)
            while left:
                future = self._next(done, timeout)
                if fetched := self._fetch(future, timeout):
                    future.release()
                    left -= 1
                    yield fetched.pop()
                else:  # Dask computes it again
                    future.add_done_callback(done.put)
        finally:
            self.cut_short = self.cut_short or left > 0
            for future in futures:
                future.release()

    def _next(self, done: "SimpleQueue[Future[Any]]", timeout: float | None) -> "Future[Any]":
        waited = 0.0
        while timeout is None or waited < timeout:
            started = time.monotonic()
            with suppress(Empty):
                return done.get(timeout=_POLL_SECONDS)
            # Time in the queue doesn't count: after two timeouts, CARS goes on without the tiles.
            if self._cluster.client.nthreads():
                waited += time.monotonic() - started
            else:
                self._cluster.wait(1)
        raise TimeoutError(
            f"No task has finished for {time_text(waited)}. If they are slow, raise `task_timeout`."
        )

    def _fetch(self, future: "Future[Any]", timeout: float | None) -> list[Any]:
        """Return the result in a list, which is empty if it was lost with its worker."""
        try:
            return [future.result(timeout)] if future.done() and future.status != "lost" else []
        except TimeoutError:
            if future.status in ("lost", "pending"):  # its worker died during the fetch
                return []
            raise
        except FutureCancelledError as error:
            kind = StartupError if error.reason == "no workers" else DaskrigError
            raise kind(error.msg or str(error)) from None
        except KilledWorker as error:
            raise self._explained(error) from error

    def _explained(self, error: KilledWorker) -> TaskError:
        death = self._death
        attempts = error.allowed_failures + 1
        what = f"The task {error.task} lost its worker {attempts} times."
        if death and death.cause == "memory":
            message = f"{what} It ran out of memory: {death.detail}. Raise `max_ram_per_worker`."
            return TaskError(message, kind="memory", attempts=attempts)
        why = f" One ended with {death.detail}." if death else ""
        message = f"{what}{why} See `daskrig logs {self._cluster.run_dir}`."
        return TaskError(message, kind="crash", attempts=attempts)

    def _hear(self, event: Event) -> None:
        if isinstance(event, WorkerEnded) and event.cause in ("memory", "crash", "killed"):
            self._death = event

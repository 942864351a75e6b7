"""The driver's connection to one worker, and the runners that it keeps there.

`_worker/runner.py` is the other end, and has the diagram. All here is on the dispatcher's loop.
"""

import asyncio
import uuid
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, Protocol

from distributed import Client, KilledWorker
from distributed.comm import Comm, connect

from daskrig._dask import internals
from daskrig._dask.messages import RELAY, received, send_now
from daskrig._events import WorkerReady
from daskrig._worker import batch_protocol as protocol
from daskrig._worker.batch import KEY_PREFIX
from daskrig._worker.batch_protocol import (
    Forget,
    News,
    Occupied,
    Order,
    Recall,
    Report,
    Reported,
    RunBatch,
    RunnerEnded,
)
from daskrig._worker.runner import run_batches

_PRIORITY = 100  # above a user's graph: a batch waits for one worker, and the graph for any
_LARGE_REPORT_BYTES = 2**20  # The worker is told at once that it needn't keep such a one.
_MOST_SURPRISES = 3
_RETRY_SECONDS = 0.5
_COMPLAIN_SECONDS = 20


class Listener(Protocol):
    def submitted(self, batch: int) -> None: ...
    def reported(self, batch: int, report: Report) -> None: ...
    def occupied(self, batch: int) -> None: ...
    def broken(self, batch: int, error: BaseException) -> None: ...
    def unreachable(self, worker: WorkerReady, error: BaseException) -> bool:
        """Return whether the user was told."""


class Channel:
    def __init__(
        self, client: Client, direct: bool, driver: str, worker: WorkerReady, listener: Listener
    ) -> None:
        self.worker = worker
        self._client = client
        self._direct = direct
        self._driver = driver
        self._listener = listener
        self._comm: Comm | None = None
        self._connection: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._unsent: list[Order] = []  # until there is a connection
        self._runs: dict[int, RunBatch] = {}  # sent, and not yet acknowledged
        self._recalled: set[int] = set()
        self._acknowledged: list[int] = []  # The worker hears of them with the next message.
        # By key, each runner's last message, which may bring a report. It comes on this connection,
        # and the task's end through the scheduler. `_keep_runner` waits for both.
        self._runners: dict[str, asyncio.Future[Reported | None]] = {}
        self._forgotten: deque[Forget] = deque(maxlen=16)  # lately
        self._epoch = 0
        self._is_closed = False

    @property
    def may_report(self) -> bool:
        return bool(self._comm and self._runs)

    def run(self, run: RunBatch) -> None:
        self._runs[run.batch] = run
        self._epoch = max(self._epoch, run.epoch)
        self.tell(run)

    def recall(self, batch: int) -> None:
        self._recalled.add(batch)
        self.tell(Recall(batch))

    def acknowledge(self, batch: int) -> None:
        """Nothing more is wanted of this batch."""
        self._recalled.discard(batch)
        if self._runs.pop(batch, None):
            self._acknowledged.append(batch)

    def forget(self, name: str) -> None:
        self._forgotten.append(Forget(name))
        self.tell(Forget(name))

    def tell(self, message: Order) -> None:
        if self._is_closed:
            return
        if self._comm is None:
            self._unsent.append(message)
            self._connection = self._connection or self.spawn(self._stay_connected())
        elif not isinstance(message, RunBatch):
            self._write(self._comm, message)
        elif message.batch in self._runs:
            self._write(self._comm, message)
            self._listener.submitted(message.batch)
            self._add_runners()

    def close(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel()

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task that ends with the channel."""
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    async def call(self, fn: Callable[..., Any], *args: Any) -> None:
        """Call `fn` on the worker's event loop, and wait until it has returned."""
        address = self.worker.address
        await self._keep_trying(
            lambda: internals.run_on(self._client, address, self._direct, fn, *args)
        )

    async def _stay_connected(self) -> None:
        try:
            while True:
                await self._keep_trying(self._converse)
                await asyncio.sleep(_RETRY_SECONDS)
        except Exception as error:
            self._connection = None
            self._fail_batches(error)

    async def _converse(self) -> None:
        """Return when the connection breaks. Raises `OSError` if it can't be made."""
        hello = {"op": protocol.OPERATION, "driver_id": self._driver, "pid": self.worker.pid}
        address = self.worker.address
        if not self._direct:
            hello = {"op": RELAY, "address": address, "hello": hello}
            address = str(self._client.scheduler.address)  # type: ignore[union-attr]
        comm = await connect(address, **self._client.connection_args)
        try:
            internals.dedicate(comm)
            await comm.write({**hello, "reply": False})
            messages = received(comm)
            if (repeated := await anext(messages, None)) is None:
                raise ConnectionError("it closed the connection")
            for reported in repeated:
                if reported.batch not in self._runs:  # Its acknowledgement was lost.
                    self._acknowledged.append(reported.batch)
                self._hear(reported)
            for last_message in self._runners.values():
                if not last_message.done():  # They may have been lost, so don't wait for them.
                    last_message.set_result(None)
            self._comm = comm
            while self._unsent:
                self.tell(self._unsent.pop(0))
            async for message in messages:
                self._hear(protocol.news_from_wire(message))
                del message  # or its results would stay until the next one comes
        finally:
            comm.abort()
            if self._comm:
                self._comm = None
                # These may have been lost on the way.
                self._unsent += self._runs.values()
                self._unsent += map(Recall, self._recalled)
                self._unsent += self._forgotten

    def _write(self, comm: Comm, message: Order) -> None:
        send_now(comm, (self._acknowledged, protocol.order_to_wire(message)))
        self._acknowledged.clear()

    def _hear(self, message: News) -> None:
        match message:
            case Reported(batch, report):
                if report.final:
                    self.acknowledge(batch)
                self._listener.reported(batch, report)
                if report.size > _LARGE_REPORT_BYTES:
                    self.tell(None)
            case Occupied(batch):
                self._listener.occupied(batch)
            case RunnerEnded(key) if key in self._runners and not self._runners[key].done():
                self._runners[key].set_result(message.after_output)
            case RunnerEnded(_, Reported() as reported):
                self._hear(reported)

    def _add_runners(self) -> None:
        """A runner may end just as a batch arrives, so this is also called after each one's end."""
        while self._comm and len(self._runners) < min(len(self._runs), self.worker.threads):
            key = f"{KEY_PREFIX}-{uuid.uuid4().hex}"
            self._runners[key] = asyncio.get_running_loop().create_future()
            self.spawn(self._keep_runner(key))

    async def _keep_runner(self, key: str) -> None:
        future = None
        last_message = self._runners[key]
        error: BaseException | None = None
        try:
            # Pinned to its worker, the task is not run again behind our back when that one dies.
            future = self._client.submit(
                run_batches,
                *(self._driver, key, self._epoch),
                key=key,
                workers=[self.worker.address],
                priority=_PRIORITY,
            )
            if (error := await internals.wait_for_task(future)) is None:
                # A draining worker stays until the task is released, so its reports all arrive.
                await asyncio.wait([last_message])
        except Exception as problem:
            error = problem
        finally:
            if last_message.done() and (reported := last_message.result()):
                self._hear(reported)
            if future is not None:
                future.release()
        if isinstance(error, KilledWorker):
            # Its worker is dead, and `WorkerEnded` will bring the cause and close this channel.
            # It stays among the runners until then, or a new one would be sent there.
            return
        del self._runners[key]
        if error:
            self._fail_batches(error)
        if self._acknowledged:
            self.tell(None)
        self._add_runners()

    def _fail_batches(self, error: BaseException) -> None:
        for batch in list(self._runs):
            self.acknowledge(batch)
            self._listener.broken(batch, error)

    async def _keep_trying(self, attempt: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        """Until the worker answers or ends. One whose item holds the GIL can't answer for now."""
        loop = asyncio.get_running_loop()
        complain_at = loop.time() + _COMPLAIN_SECONDS
        surprises = 0
        while True:
            try:
                await attempt()
                return
            except (OSError, KeyError) as error:
                if loop.time() > complain_at and self._listener.unreachable(self.worker, error):
                    complain_at = float("inf")
            except Exception:
                # A worker that dies as we connect can make Tornado raise other errors, but once.
                if (surprises := surprises + 1) == _MOST_SURPRISES:
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

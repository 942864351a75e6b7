"""Take a driver's batches from a Dask connection, and run them inside Dask tasks.

A Dask task costs about 7 ms of CPU, and a message 0.3 ms. So one task, a *runner*, runs batch after
batch, and waits a moment for more before it ends. To Dask the thread is simply busy: setup steps,
draining and adaptive scaling treat a runner as they treat any task.

    driver (`_dispatch/channel.py`)     event loop                the task's thread
    Run, Recall, Forget            -->  `serve`: queues them
    submits `run_batches`               `_feed`: hands one over   -->  `batch.run_batch`
    Reported, RunnerEnded          <--  `_feed`: sends the report <--

The report is sent before the next batch begins, so an item that crashes or holds the GIL can't hold
back earlier batches' results. Everything but `run_batches` is on the event loop.
"""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from distributed import Worker, get_worker
from distributed.comm import Comm

from daskrig._dask import internals
from daskrig._dask.messages import received, send
from daskrig._worker import batch
from daskrig._worker.batch import KEY_PREFIX, Report
from daskrig._worker.payloads import LargePayload

OPERATION = "daskrig-batches"
_IDLE_SECONDS = 0.1  # for which a runner waits for a batch
_LOOK_SECONDS = 0.01  # meanwhile, between two looks at whether its thread is wanted


class Run(NamedTuple):
    batch: int
    payload: bytes | LargePayload
    epoch: int  # runners that were submitted in an earlier one must leave it to a new one


class Recall(NamedTuple):
    batch: int


class Forget(NamedTuple):
    function: str


class Reported(NamedTuple):
    batch: int
    report: Report


class RunnerEnded(NamedTuple):
    key: str
    # Output travels through the scheduler, ahead of the task's end. This report waits for both.
    after_output: Reported | None


class Admission(NamedTuple):
    """What has happened since the worker's setup let a task begin."""

    is_outdated: Callable[[], bool] = bool
    has_output: Callable[[], bool] = bool


admission: ContextVar[Admission] = ContextVar("admission")


class _Inbox:
    """One driver's batches on one worker."""

    def __init__(self) -> None:
        self.comm: Comm | None = None
        self.waiting: dict[int, Run] = {}
        self.arrived = asyncio.Event()
        # Each batch until the driver is done with it, with its last report once there is one.
        # After a broken connection both sides repeat themselves, and nothing runs twice.
        self.unsettled: dict[int, Reported | None] = {}

    async def hear(self, settled: list[int], message: Run | Recall | Forget | None) -> None:
        for id in settled:
            self.unsettled.pop(id, None)
            self.waiting.pop(id, None)
        match message:
            case Run(id) if id not in self.unsettled:
                self.unsettled[id] = None
                self.waiting[id] = message
                self.arrived.set()
            case Recall(id) if report := batch.recall(id):
                self.waiting.pop(id, None)
                await self.tell(self.keep(Reported(id, report)))
            case Forget(function):
                batch.forget(function)

    def keep(self, reported: Reported) -> Reported:
        if reported.batch in self.unsettled:
            self.unsettled[reported.batch] = reported
        return reported

    async def tell(self, message: Reported | RunnerEnded) -> None:
        if self.comm:
            await send(self.comm, message)


_inboxes: dict[tuple[str, str], _Inbox] = {}  # by address, since workers may share a process
_busy: set[str] = set()  # the keys of runners that are inside a batch


def listen(worker: Worker) -> None:
    internals.add_operation(worker, OPERATION, partial(_serve, worker=worker))


async def _serve(comm: Comm, driver: str, pid: int, worker: Worker) -> None:
    """Talk to one driver, for as long as the connection lasts."""
    if pid == os.getpid():  # Else it seeks a dead worker, whose address this one has got.
        internals.make_patient(comm)
        inbox = _inboxes.setdefault((worker.address, driver), _Inbox())
        inbox.comm = comm
        await send(comm, [reported for reported in inbox.unsettled.values() if reported])
        async for settled, message in received(comm):
            await inbox.hear(settled, message)
            del message  # or its payload would stay until the next one comes
    await comm.close()


def dismiss(driver: str) -> None:
    """Drop everything of a driver that has gone."""
    for key in [key for key in _inboxes if key[1] == driver]:
        _inboxes.pop(key).waiting.clear()
    batch.dismiss(driver)


def has_free_thread(worker: Worker) -> bool:
    """An idle runner's thread counts as free: it leaves once it is outdated."""
    keys = internals.running_keys(worker)
    taken = [key for key in keys if key in _busy or not str(key).startswith(KEY_PREFIX)]
    return len(taken) < internals.threads_of(worker)


def run_batches(driver: str, key: str, epoch: int) -> None:
    """The Dask task."""
    worker = get_worker()
    loop = internals.event_loop(worker)
    payloads: SimpleQueue[bytes | LargePayload | None] = SimpleQueue()
    reports: asyncio.Queue[Report | None] = asyncio.Queue()
    runner = _Runner(worker, key, epoch, admission.get(Admission()))
    feeding = asyncio.run_coroutine_threadsafe(runner.feed(driver, payloads, reports), loop)
    try:
        while (payload := _take(payloads)) is not None:
            loop.call_soon_threadsafe(reports.put_nowait, batch.run_batch(payload))
            del payload
    finally:
        loop.call_soon_threadsafe(reports.put_nowait, None)
    feeding.result()


def _take(payloads: SimpleQueue[bytes | LargePayload | None]) -> bytes | LargePayload | None:
    while True:
        # An item may leave a signal's handler behind, which then raises while this thread idles.
        with suppress(BaseException):
            return payloads.get()


class _Runner(NamedTuple):
    worker: Worker
    key: str
    epoch: int
    admission: Admission

    async def feed(
        self,
        driver: str,
        payloads: SimpleQueue[bytes | LargePayload | None],
        reports: asyncio.Queue[Report | None],
    ) -> None:
        inbox = _inboxes.get((self.worker.address, driver)) or _Inbox()
        after_output = None
        is_first = True
        try:
            while not after_output and (run := await self._next(inbox, is_first)):
                is_first = False
                id = run.batch
                _busy.add(self.key)
                payloads.put(run.payload)
                del run
                if (report := await reports.get()) is None:  # The task has failed.
                    return
                _busy.discard(self.key)
                if self.admission.has_output():
                    after_output = inbox.keep(Reported(id, report))
                else:
                    await inbox.tell(inbox.keep(Reported(id, report)))
                del report
            await inbox.tell(RunnerEnded(self.key, after_output))
        finally:
            _busy.discard(self.key)
            payloads.put(None)

    async def _next(self, inbox: _Inbox, is_first: bool) -> Run | None:
        """Wait for a batch. Return `None` when this task should end."""
        loop = asyncio.get_running_loop()
        idle_until = loop.time() + _IDLE_SECONDS
        while internals.holds_thread(self.worker, self.key) and not self.admission.is_outdated():
            other_task = internals.next_key(self.worker)
            if run := next(iter(inbox.waiting.values()), None):
                # Scripts that share a worker take turns. Any other task waits: it can go elsewhere.
                turn_is_over = not is_first and str(other_task).startswith(KEY_PREFIX)
                if turn_is_over or run.epoch > self.epoch:
                    return None
                return inbox.waiting.pop(run.batch)
            if other_task is not None or loop.time() > idle_until:
                return None
            inbox.arrived.clear()
            look = loop.call_later(_LOOK_SECONDS, inbox.arrived.set)
            await inbox.arrived.wait()
            look.cancel()
        return None

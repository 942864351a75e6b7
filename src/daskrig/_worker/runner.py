"""Take a driver's batches from a Dask connection, and run them inside Dask tasks.

A Dask task costs about 7 ms of CPU, and a message 0.3 ms. So one task, a *runner*, runs batch after
batch, and waits a moment for more before it ends. To Dask the thread is simply busy: setup steps,
draining and adaptive scaling treat a runner as they treat any task.

    driver (`_dispatch/channel.py`)     event loop                the task's thread
    RunBatch, Recall, Forget       -->  `serve`: queues them
    submits `run_batches`               a runner takes one       -->  `batch.run_batch`
    Reported, RunnerEnded          <--  and sends its report      <--

The report is sent before the next batch begins, so an item that crashes or holds the GIL can't hold
back earlier batches' results. `batch_protocol.py` has the messages and their rules.
"""

import asyncio
import os
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from distributed import Worker, get_worker
from distributed.comm import Comm

from daskrig._dask import internals
from daskrig._dask.messages import received, send_now
from daskrig._system import nans
from daskrig._worker import batch
from daskrig._worker.batch import KEY_PREFIX
from daskrig._worker.batch_protocol import (
    OPERATION,
    Forget,
    News,
    Occupied,
    Order,
    Recall,
    Reported,
    RunBatch,
    RunnerEnded,
    news_to_wire,
    order_from_wire,
)

_IDLE_SECONDS = 0.1  # for which a runner waits for a batch
_LOOK_SECONDS = 0.01  # meanwhile, between two looks at whether its thread is wanted


class Admission(NamedTuple):
    """What has happened since the worker's setup let a task begin."""

    is_outdated: Callable[[], bool] = bool
    has_output: Callable[[], bool] = bool


admission: ContextVar[Admission] = ContextVar("admission")


class _Driver:
    """One driver's batches on one worker."""

    def __init__(self) -> None:
        self.comm: Comm | None = None
        self.waiting: dict[int, RunBatch] = {}
        self.idle: list[_Runner] = []
        self._will_look = False
        # Each batch until the driver is done with it, with its last report once there is one.
        self.remembered: dict[int, Reported | None] = {}

    def hear(self, worker: Worker, acknowledged: list[int], message: Order) -> None:
        for id in acknowledged:
            self.remembered.pop(id, None)
            self.waiting.pop(id, None)
        match message:
            case RunBatch(id) if id not in self.remembered:
                self.remembered[id] = None
                self.waiting[id] = message
                self._wake_runners()
            case Recall(id):
                self._recall(worker, id)
            case Forget(name):
                batch.forget(name)

    def _recall(self, worker: Worker, id: int) -> None:
        is_taken = id in self.remembered and id not in self.waiting
        report = batch.recall(id)
        # A runner that is still loading the batch needs its payload, and will report by itself.
        if report is None or (report.final and is_taken):
            return
        if self.waiting.pop(id, None) and not has_free_thread(worker):
            self.tell(Occupied(id))
        self.keep(reported := Reported(id, report))
        self.tell(reported)

    def keep(self, reported: Reported) -> None:
        if reported.batch in self.remembered:
            self.remembered[reported.batch] = reported

    def tell(self, message: News) -> None:
        if self.comm:
            send_now(self.comm, news_to_wire(message), nans.dumps)

    def look_later(self) -> None:
        def look() -> None:
            self._will_look = False
            self._wake_runners()

        if not self._will_look:
            self._will_look = True
            asyncio.get_running_loop().call_later(_LOOK_SECONDS, look)

    def _wake_runners(self) -> None:
        for runner in self.idle.copy():
            runner.look()


_drivers: dict[tuple[str, str], _Driver] = {}  # by address, since workers may share a process
_busy: set[str] = set()  # the keys of runners that are inside a batch


def listen(worker: Worker) -> None:
    internals.add_operation(worker, OPERATION, partial(_serve, worker=worker))


async def _serve(comm: Comm, driver_id: str, pid: int, worker: Worker) -> None:
    """Talk to one driver, for as long as the connection lasts."""
    if pid == os.getpid():  # Else it seeks a dead worker, whose address this one has got.
        internals.dedicate(comm)
        driver = _drivers.setdefault((worker.address, driver_id), _Driver())
        driver.comm = comm
        send_now(comm, list(filter(None, driver.remembered.values())), nans.dumps)
        async for acknowledged, message in received(comm):
            driver.hear(worker, acknowledged, order_from_wire(message))
            del message  # or its payload would stay until the next one comes
    await comm.close()


def dismiss(driver_id: str) -> None:
    """Drop everything of a driver that has gone."""
    for key in [key for key in _drivers if key[1] == driver_id]:
        _drivers.pop(key).waiting.clear()
    batch.dismiss(driver_id)


def has_free_thread(worker: Worker) -> bool:
    """An idle runner's thread counts as free: it leaves once it is outdated."""
    keys = internals.running_keys(worker)
    taken = [key for key in keys if key in _busy or not str(key).startswith(KEY_PREFIX)]
    return len(taken) < internals.threads_of(worker)


def run_batches(driver_id: str, key: str, epoch: int) -> None:
    """The Dask task."""
    worker = get_worker()
    loop = internals.event_loop(worker)
    driver = _drivers.get((worker.address, driver_id)) or _Driver()
    runner = _Runner(worker, driver, key, epoch, admission.get(Admission()))
    loop.call_soon_threadsafe(runner.begin)
    try:
        while (run := runner.wait_for_batch()) is not None:
            reported = Reported(run.batch, batch.run_batch(run.payload))
            loop.call_soon_threadsafe(runner.finish, reported, runner.admission.has_output())
            del run, reported
    except BaseException:
        loop.call_soon_threadsafe(runner.end)
        raise
    if runner.error:
        raise runner.error


class _Runner:
    """One task's state. `wait_for_batch` is for the task's thread, and the rest for the loop."""

    def __init__(
        self, worker: Worker, driver: _Driver, key: str, epoch: int, admission: Admission
    ) -> None:
        self.admission = admission
        self.error: Exception | None = None
        self._worker = worker
        self._driver = driver
        self._key = key
        self._epoch = epoch
        self._orders: SimpleQueue[RunBatch | None] = SimpleQueue()
        self._has_run = False
        self._idle_since = time.monotonic()

    def wait_for_batch(self) -> RunBatch | None:
        while True:
            try:
                return self._orders.get()
            except BaseException:  # from a signal's handler that an item has left behind
                continue

    def begin(self) -> None:
        self._driver.idle.append(self)
        self.look()

    def finish(self, reported: Reported, has_output: bool) -> None:
        _busy.discard(self._key)
        self._driver.keep(reported)
        if has_output:
            self.end(after_output=reported)
        else:
            self._driver.tell(reported)
            self._idle_since = time.monotonic()
            self._driver.idle.append(self)
            if self._driver.waiting:
                self.look()
            else:
                self._driver.look_later()

    def look(self) -> None:
        """While it is idle: take a batch, end the task, or go on waiting."""
        try:
            self._decide()
        except Exception as error:  # The loop would only log it, and the driver would wait.
            self.error = error
            self.end()

    def _decide(self) -> None:
        driver = self._driver
        other_task = internals.next_key(self._worker)
        run = next(iter(driver.waiting.values()), None)
        if not internals.may_keep_thread(self._worker, self._key) or self.admission.is_outdated():
            self.end()
        elif run is None:
            if other_task is not None or time.monotonic() - self._idle_since > _IDLE_SECONDS:
                self.end()
            else:
                driver.look_later()
        # Scripts that share a worker take turns. Any other task waits: it can go elsewhere.
        elif run.epoch > self._epoch or (self._has_run and str(other_task).startswith(KEY_PREFIX)):
            self.end()
        else:
            driver.idle.remove(self)
            _busy.add(self._key)
            self._has_run = True
            self._orders.put(driver.waiting.pop(run.batch))

    def end(self, after_output: Reported | None = None) -> None:
        if self in self._driver.idle:
            self._driver.idle.remove(self)
        _busy.discard(self._key)
        self._driver.tell(RunnerEnded(self._key, after_output))
        self._orders.put(None)

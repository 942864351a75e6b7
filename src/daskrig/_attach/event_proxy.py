"""In a scheduler: pass a cluster's events to attached drivers, and their requests back.

Each driver has a connection of its own, so each end learns at once that the other has died.
Everything here runs on the scheduler's event loop.
"""

import asyncio
import socket
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from distributed import Scheduler, SchedulerPlugin
from distributed.comm import Comm

from daskrig._dask import internals
from daskrig._dask.messages import RELAY, received, relay, send
from daskrig._events import (
    LIVE_JOB_STATES,
    CallEvent,
    DaskTaskFinished,
    DaskTasksWaiting,
    Demand,
    Event,
    JobChanged,
    RecycleWanted,
    Request,
    Scaled,
    Waiting,
    WorkerDraining,
    WorkerEnded,
    WorkerReady,
    WorkerSampled,
    WorkerStarted,
)
from daskrig._worker import batch, runner

ATTACH = "daskrig-attach"  # the scheduler's handlers
SCALE = "daskrig-scale"
PULSE_SECONDS = 1.0
_GRACE_SECONDS = 0.5  # for a departed driver's items to end by themselves
_TIDY_SECONDS = 5.0
_PURSUIT_SECONDS = 60.0  # for which a departed driver's items are looked out for
_MOST_UNSENT = 100_000  # beyond this, a suspended driver misses samples and finished tasks


class Welcome(NamedTuple):
    """The first message to a driver."""

    address: str  # the scheduler's own
    host: str
    supervised: bool  # daskrig started the workers
    settings: dict[str, Any]
    is_one_machine: bool = False  # as in `Backend`


class Inspected(NamedTuple):
    """What an external worker has. It comes before the worker's events."""

    worker: str
    versions: dict[str, str]
    problem: str = ""


class Settled:
    """The workers that were there when the driver came have been dealt with."""


class Goodbye:
    """From a driver, and back to it once nothing of it is left."""


@dataclass(eq=False)
class Driver:
    """An attached driver, as the proxy knows it."""

    client: str
    owner: bool  # the cluster is this driver's, and is to end if the driver dies
    import_path: Sequence[str]
    unsent: list[object] = field(default_factory=list)
    news: asyncio.Event = field(default_factory=asyncio.Event)
    demands: dict[str, Demand] = field(default_factory=dict)  # by dispatcher: each pool has one
    awaited: Counter[str | None] = field(default_factory=Counter)  # by `Cluster.wait`, by pool
    calls: dict[int, int] = field(default_factory=dict)  # open ones: their numbers in the record

    def tell(self, message: object) -> None:
        dispensable = isinstance(message, WorkerSampled | DaskTaskFinished)
        if len(self.unsent) < _MOST_UNSENT or not dispensable:
            self.unsent.append(message)
            self.news.set()


def finished_task(
    scheduler: Scheduler, key: Any, finish: str, details: dict[str, Any]
) -> DaskTaskFinished | None:
    """Describe the transition of a task out of `processing`, if the task ran."""
    worker = scheduler.workers.get(details.get("worker", ""))
    for span in details.get("startstops") or ():
        if span["action"] == "compute" and worker:
            seconds = span["stop"] - span["start"]
            return DaskTaskFinished(
                str(key), str(worker.name), span["start"], seconds, finish == "erred"
            )
    return None


class EventProxy(SchedulerPlugin):
    """A subclass publishes the events, and carries out the requests."""

    name = "daskrig-proxy"
    supervised: bool
    is_one_machine = False

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.settings: dict[str, Any] = {}
        self.drivers: dict[str, Driver] = {}
        self.end_listeners: set[Callable[[WorkerEnded], None]] = set()
        self._present: dict[tuple[str, str], dict[type, object]] = {}  # what a newcomer is told
        self._senders: dict[Any, str] = {}  # the client of each unfinished Dask task
        self._unfinished: Counter[str] = Counter()
        self._departed: dict[int, float] = {}  # the first batch id of a driver: when it left
        self._tasks: set[asyncio.Task[Any]] = set()
        scheduler.add_plugin(self, name=self.name)
        internals.add_operation(scheduler, ATTACH, self._serve)
        internals.add_operation(scheduler, RELAY, partial(relay, scheduler=scheduler))

    def request(self, event: Request) -> None:
        raise NotImplementedError

    async def joined(self, driver: Driver) -> None:
        """Tell the driver `Settled`, once it may begin."""
        raise NotImplementedError

    async def left(self, driver: Driver) -> None:
        """Called once the driver is no longer among `drivers`."""

    def record(self, driver: Driver, event: CallEvent) -> None:
        """Add news of a driver's calls to the cluster's own record, if it keeps one."""

    def worker_name(self, address: str, dask_name: str) -> str:
        return dask_name

    def spawn(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task. The event loop alone would keep only a weak reference to it."""
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    def publish(self, event: Event | Inspected) -> None:
        """Tell every driver, and remember what one that comes later must know."""
        match event:
            case Inspected() | WorkerStarted() | WorkerReady() | WorkerDraining():
                self._present.setdefault(("worker", event.worker), {})[type(event)] = event
            case WorkerEnded():
                self._present.pop(("worker", event.worker), None)
                for listener in self.end_listeners:
                    listener(event)
            case WorkerSampled():
                self.stop_abandoned_items(event)
            case JobChanged() if event.state in LIVE_JOB_STATES:
                self._present["job", event.job] = {JobChanged: event}
            case JobChanged():
                self._present.pop(("job", event.job), None)
            case Scaled():
                self._present["pool", event.pool or ""] = {Scaled: event}
        for driver in self.drivers.values():
            driver.tell(event)

    def update_graph(
        self, scheduler: Scheduler, *, client: str, tasks: list[Any], **_: Any
    ) -> None:
        """Count the Dask tasks that a driver sends through its client, for its progress."""
        if client not in self.drivers:
            return
        for key in tasks:
            task = scheduler.tasks.get(key)
            unfinished = task is not None and task.state not in ("memory", "erred")
            is_batch = str(key).startswith(batch.KEY_PREFIX)
            if unfinished and not is_batch and key not in self._senders:
                self._senders[key] = client
                self._unfinished[client] += 1

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        if finish not in ("memory", "erred", "forgotten") or key not in self._senders:
            return
        client = self._senders.pop(key)
        self._unfinished[client] -= 1
        if client in self.drivers and (task := finished_task(self.scheduler, key, finish, details)):
            name = self.worker_name(details["worker"], task.worker)
            self.drivers[client].tell(replace(task, worker=name))

    async def _serve(self, comm: Comm, client: str, owner: bool, path: Sequence[str]) -> None:
        """Talk to one driver, for as long as it stays."""
        self.drivers[client] = driver = Driver(client, owner, path)
        place = (self.scheduler.address, socket.gethostname())
        driver.tell(Welcome(*place, self.supervised, self.settings, self.is_one_machine))
        for events in self._present.values():
            driver.unsent += events.values()
        tasks = [self.spawn(self._write(comm, driver)), self.spawn(self.joined(driver))]
        try:
            async for message in received(comm):
                if isinstance(message, Goodbye):
                    driver.owner = False  # It lives, and will stop the cluster properly.
                    break
                self._hear(driver, message)
        finally:
            for task in tasks:
                task.cancel()
            del self.drivers[client]
        await self._clear_up_after(driver)
        await send(comm, [Goodbye()])
        await comm.close()

    async def _write(self, comm: Comm, driver: Driver) -> None:
        """Send the news in bunches. An empty one each second shows that the scheduler lives."""
        tasks = 0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(PULSE_SECONDS):
                    await driver.news.wait()
            if tasks != self._unfinished[driver.client]:
                tasks = self._unfinished[driver.client]
                driver.tell(DaskTasksWaiting(tasks))
            driver.news.clear()
            messages = driver.unsent
            driver.unsent = []
            await send(comm, messages)
            await asyncio.sleep(0.02)

    def _hear(self, driver: Driver, message: Request | CallEvent) -> None:
        match message:
            case Demand():
                driver.demands[message.driver] = message
                self.request(message)
            case Waiting():
                driver.awaited[message.pool] = message.workers or 0
                self._pass_on_waits(message.pool)
            case _ if isinstance(message, CallEvent):
                self.record(driver, message)
            case _:
                self.request(message)

    def _pass_on_waits(self, pool: str | None) -> None:
        most = max((driver.awaited[pool] for driver in self.drivers.values()), default=0)
        self.request(Waiting(most or None, pool=pool))

    async def _clear_up_after(self, driver: Driver) -> None:
        """Drop a driver's demand, and its functions and items on every worker."""
        scheduler = self.scheduler
        client = driver.client
        self._senders = {key: sender for key, sender in self._senders.items() if sender != client}
        del self._unfinished[client]
        for pool in +driver.awaited:
            self._pass_on_waits(pool)
        cleanups: list[Awaitable[Any]] = []
        for name in driver.demands:
            loop = asyncio.get_running_loop()
            self.request(Demand(name, 0))
            self._departed[batch.first_id(name)] = loop.time()
            loop.call_later(_PURSUIT_SECONDS, self._departed.pop, batch.first_id(name), None)
            cleanups += [
                internals.call_on(scheduler, address, runner.dismiss, name)
                for address in scheduler.workers
            ]
        await self.finish([*cleanups, self.left(driver)])

    async def finish(self, cleanups: list[Awaitable[Any]]) -> None:
        """Give cleanups a few seconds. Those for a worker that is stuck carry on by themselves."""

        async def run() -> None:
            await asyncio.gather(*cleanups, return_exceptions=True)

        await asyncio.wait([self.spawn(run())], timeout=_TIDY_SECONDS)

    def stop_abandoned_items(self, sample: WorkerSampled) -> bool:
        """Return whether the worker is running items of a driver that has gone."""
        # The upper half of a batch's id names its driver: see `batch.first_id`.
        firsts = {item.batch >> 32 << 32 for item in sample.running}
        left = [self._departed[first] for first in firsts & self._departed.keys()]
        if left and asyncio.get_running_loop().time() - min(left) > _GRACE_SECONDS:
            self.request(RecycleWanted(sample.worker, "its item's driver has gone", now=True))
        return bool(left)

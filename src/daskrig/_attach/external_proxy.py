"""In a scheduler that daskrig did not start: follow its workers, for as long as drivers stay."""

import asyncio
import pickle
from collections import Counter
from contextlib import suppress
from typing import Any

from distributed import Scheduler

from daskrig._attach import worker_guard
from daskrig._attach.code_bundle import Code, RemoteObject
from daskrig._attach.event_proxy import Driver, EventProxy, Settled
from daskrig._attach.external_worker import Attachment, ExternalWorker
from daskrig._dask import internals
from daskrig._dask.check import check_object
from daskrig._events import RecycleWanted, Request, Scaled

_EXPECT_SECONDS = 60  # for a driver to connect, once it has said that it will
_SETTLE_SECONDS = 10

hosted: set["ExternalProxy"] = set()  # while there is one, `bootstrap` keeps this copy of daskrig


async def expect(client: str, code: Code, dask_scheduler: Scheduler) -> None:
    """Have a proxy ready for this client. A cluster of daskrig's own has one already."""
    check_object(dask_scheduler)
    plugins = internals.plugins(dask_scheduler)
    # The last driver may just have left. Its proxy must be gone before a new one is added.
    while isinstance(proxy := plugins.get(EventProxy.name), ExternalProxy):
        if not proxy.attachment.ending:
            break
        await asyncio.sleep(0.02)
    if proxy is None:
        proxy = ExternalProxy(dask_scheduler, code)
    if isinstance(proxy, ExternalProxy):
        proxy.expected.add(client)
        proxy.attachment.start_task(proxy.give_up_on(client))


class ExternalProxy(EventProxy):
    """It exists from the first driver's arrival until the last has left, and then leaves no trace.

    Everything here runs on the scheduler's event loop.
    """

    supervised = False

    def __init__(self, scheduler: Scheduler, code: Code) -> None:
        super().__init__(scheduler)
        hosted.add(self)
        self.attachment = Attachment(code, self.needed)
        # Clients that have called `expect` and not yet connected. The proxy stays for them.
        self.expected: set[str] = set()
        self.by_address: dict[str, ExternalWorker] = {}
        self._orphaned = False
        self._threads = 0  # of a typical worker
        self._names: Counter[str] = Counter()
        self._restore_target = internals.raise_adaptive_target(scheduler, self.needed)
        plugin = pickle.dumps(RemoteObject(code, None))
        internals.give_to_later_workers(scheduler, worker_guard.CODE_PLUGIN, plugin)
        self.publish(Scaled(len(scheduler.workers)))
        for address in scheduler.workers:
            self._follow(address)

    def needed(self) -> int:
        """Items wait in their drivers, where Dask's adaptive scaling can't see them."""
        drivers = self.drivers.values()
        workers = self.scheduler.workers
        slots = sum(demand.slots for driver in drivers for demand in driver.demands.values())
        if workers:
            self._threads = max(1, self.scheduler.total_nthreads // len(workers))
        elif not self._threads:
            slots = min(slots, 1)  # The first worker shows how large they are.
        awaited = (driver.awaited.total() for driver in drivers)
        return max([-(-slots // (self._threads or 1)), *awaited])

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if not self.attachment.ending:
            self.publish(Scaled(len(scheduler.workers)))
            self._follow(worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        if external := self.by_address.pop(worker, None):
            external.removed.set()
        self.publish(Scaled(len(scheduler.workers)))

    def log_event(self, topic: str, msg: Any) -> None:
        """Only this event of Dask says whether a worker left on purpose."""
        external = self.by_address.get(topic)
        if external and isinstance(msg, dict) and msg.get("action") == "remove-worker":
            external.on_purpose = bool(msg.get("expected"))

    def worker_name(self, address: str, dask_name: str) -> str:
        return self.by_address[address].name if address in self.by_address else dask_name

    def request(self, event: Request) -> None:
        if isinstance(event, RecycleWanted):
            for external in self.attachment.workers:
                if external.name == event.worker:
                    external.recycle(event.reason, event.now)

    async def joined(self, driver: Driver) -> None:
        self.expected.discard(driver.client)
        workers = list(self.attachment.workers)
        with suppress(TimeoutError):
            async with asyncio.timeout(_SETTLE_SECONDS):
                for external in workers:
                    await external.settled.wait()
        driver.tell(Settled())

    async def give_up_on(self, client: str) -> None:
        """A driver may die between `expect` and connecting, and must not keep the proxy here."""
        await asyncio.sleep(_EXPECT_SECONDS)
        self.expected.discard(client)
        await self._leave_if_alone()

    async def left(self, driver: Driver) -> None:
        self._orphaned |= driver.owner
        if driver.demands:
            await asyncio.gather(
                *(external.outlast_abandoned_items() for external in list(self.attachment.workers))
            )
        await self._leave_if_alone()

    async def close(self) -> None:
        hosted.discard(self)
        self.attachment.end()

    def _follow(self, address: str) -> None:
        state = self.scheduler.workers[address]
        # A restarted worker has its old name, and may have its old address.
        self._names[label := str(state.name).rpartition("://")[2]] += 1
        name = label if self._names[label] == 1 else f"{label}.{self._names[label]}"
        self.by_address[address] = external = ExternalWorker(self, self.attachment, state, name)
        self.attachment.workers.add(external)

    async def _leave_if_alone(self) -> None:
        if self.drivers or self.expected or self.attachment.ending:
            return
        self.attachment.end()
        scheduler = self.scheduler
        self._restore_target()
        internals.withhold_from_later_workers(scheduler, worker_guard.CODE_PLUGIN)
        await self.finish([external.withdraw() for external in self.attachment.workers])
        internals.remove_operations(scheduler, "daskrig-")
        scheduler.remove_plugin(self.name)
        hosted.discard(self)
        if self._orphaned:
            try:
                await internals.stop_gateway_cluster(scheduler)
            except Exception:
                await scheduler.close()  # The gateway notices that too, within a minute.

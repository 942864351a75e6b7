"""The relay of a cluster that daskrig started: between its bus and attached drivers."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress

from distributed import Scheduler

from daskrig._attach.event_proxy import SCALE, Driver, EventProxy, Settled
from daskrig._dask import internals
from daskrig._errors import DaskrigError
from daskrig._events import (
    Bus,
    ClusterFailed,
    Demand,
    Event,
    JobChanged,
    Notice,
    RecycleWanted,
    Scaled,
    Waiting,
    WorkerDraining,
    WorkerEnded,
    WorkerReady,
    WorkerSampled,
    WorkerStarted,
)
from daskrig._spec import Spec

_PASSED_ON = (
    ClusterFailed,
    JobChanged,
    Notice,
    Scaled,
    WorkerDraining,
    WorkerEnded,
    WorkerReady,
    WorkerSampled,
    WorkerStarted,
)


class EmbeddedProxy(EventProxy):
    supervised = True
    # Only a cluster that is kept for other drivers lets them scale it, and imports their modules.
    scaler: Callable[[int | tuple[int, int]], None] | None = None
    importer: Callable[[Sequence[str]], None] | None = None

    def __init__(self, scheduler: Scheduler, bus: Bus, spec: Spec) -> None:
        super().__init__(scheduler)
        sizes = {"memory": spec.memory, "max_memory": spec.max_memory}
        self.settings = {name: size and f"{size}B" for name, size in sizes.items()}
        self.settings["threads"] = spec.threads
        self._bus, self._loop = bus, asyncio.get_running_loop()
        bus.subscribe(self._overhear)
        internals.add_operation(scheduler, SCALE, self._scale)

    def request(self, event: Demand | RecycleWanted | Waiting) -> None:
        self._bus.emit(event)

    async def joined(self, driver: Driver) -> None:
        if self.importer:
            self.importer(driver.import_path)
        driver.tell(Settled())

    async def _scale(self, workers: int | tuple[int, int]) -> str:
        """Return why it can't be done, if so."""
        if self.scaler is None:
            return (
                "Only the `Cluster` that started these workers can scale them. Call `scale` there."
            )
        try:
            await asyncio.to_thread(self.scaler, workers)
        except DaskrigError as error:
            return str(error)
        return ""

    def _overhear(self, event: Event) -> None:
        if isinstance(event, _PASSED_ON):
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.publish, event)

"""The relay of a cluster that daskrig started: between its bus and attached drivers."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from distributed import Scheduler

from daskrig._backends.attach.relay import Relay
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


class OwnRelay(Relay):
    supervised = True
    scaler: Callable[[int | tuple[int, int]], None] | None = None  # if drivers may scale it

    def __init__(self, scheduler: Scheduler, bus: Bus, spec: Spec) -> None:
        super().__init__(scheduler)
        sizes = {"memory": spec.memory, "max_memory": spec.max_memory}
        self.settings = {name: size and f"{size}B" for name, size in sizes.items()}
        self.settings["threads"] = spec.threads
        self._bus, self._loop = bus, asyncio.get_running_loop()
        bus.subscribe(self._overhear)

    def request(self, event: Demand | RecycleWanted | Waiting) -> None:
        self._bus.emit(event)

    async def scale(self, workers: int | tuple[int, int]) -> str:
        if self.scaler is None:
            return "Only the `Cluster` that started these workers can scale them."
        try:
            await asyncio.to_thread(self.scaler, workers)
        except DaskrigError as error:
            return str(error)
        return ""

    def _overhear(self, event: Event) -> None:
        if isinstance(event, _PASSED_ON):
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self.publish, event)

"""The proxy of a cluster that daskrig started: between its bus and attached drivers."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from distributed import Scheduler

from daskrig import _events as events
from daskrig._attach.event_proxy import SCALE, Driver, EventProxy, Settled, finished_task
from daskrig._dask import internals
from daskrig._errors import DaskrigError
from daskrig._spec import Spec, pool_specs
from daskrig._worker.batch import KEY_PREFIX

_PASSED_ON = (
    events.ClusterFailed,
    events.JobChanged,
    events.Notice,
    events.Scaled,
    events.WorkerDraining,
    events.WorkerEnded,
    events.WorkerReady,
    events.WorkerSampled,
    events.WorkerStarted,
)


def _for_dispatcher(spec: Spec) -> dict[str, Any]:
    """The settings that an attached driver must know of the workers."""
    sizes = {"memory": spec.memory, "max_memory": spec.max_memory}
    return {name: size and f"{size}B" for name, size in sizes.items()} | {"threads": spec.threads}


class EmbeddedProxy(EventProxy):
    """`_forward` runs on whichever thread emits an event, and the rest on the event loop."""

    supervised = True
    # Only a cluster that is kept for other drivers lets them scale it, and imports their modules.
    scaler: Callable[..., None] | None = None  # as `Cluster.scale`
    importer: Callable[[Sequence[str]], None] | None = None

    def __init__(self, scheduler: Scheduler, bus: events.Bus, spec: Spec) -> None:
        super().__init__(scheduler)
        pools = {name: _for_dispatcher(pool) for name, pool in pool_specs(spec).items()}
        self.settings = _for_dispatcher(spec) | ({"pools": pools} if pools else {})
        self.is_one_machine = spec.backend == "local"
        self._bus = bus
        self._calls = count(1)  # Each driver counts its own from 1, and `daskrig up` makes none.
        self._loop = asyncio.get_running_loop()
        bus.subscribe(self._forward, _PASSED_ON)
        internals.add_operation(scheduler, SCALE, self._scale)

    def request(self, event: events.Request) -> None:
        self._bus.emit(event)

    async def joined(self, driver: Driver) -> None:
        if self.importer:
            self.importer(driver.import_path)
        driver.tell(Settled())

    async def left(self, driver: Driver) -> None:
        for call in driver.calls.values():
            self._bus.emit(events.CallEnded(call, "cancelled"))

    def record(self, driver: Driver, event: events.CallEvent) -> None:
        calls = driver.calls
        if isinstance(event, events.CallStarted):
            calls[event.call] = next(self._calls)
        if isinstance(event, events.ItemsRunning):
            items = (replace(item, call=calls.get(item.call, 0)) for item in event.items)
            self._bus.emit(replace(event, items=tuple(items)))
            return
        self._bus.emit(replace(event, call=calls.get(event.call, 0)))
        if isinstance(event, events.CallEnded):
            calls.pop(event.call, None)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        internals.send_at_once_to(scheduler, worker)

    def transition(self, key: Any, start: str, finish: str, *args: Any, **details: Any) -> None:
        """The cluster's owner hears of every client's Dask tasks, and a driver of its own."""
        super().transition(key, start, finish, *args, **details)
        ran = start == "processing" and finish in ("memory", "erred")
        if not ran or str(key).startswith(KEY_PREFIX):
            return
        if task := finished_task(self.scheduler, key, finish, details):
            self._bus.emit(task)

    async def _scale(self, workers: int | tuple[int, int], pool: str | None = None) -> str:
        """Return why it can't be done, if so."""
        if self.scaler is None:
            return (
                "Only the `Cluster` that started these workers can scale them. Call `scale` there."
            )
        try:
            await asyncio.to_thread(self.scaler, workers, pool=pool)
        except DaskrigError as error:
            return str(error)
        return ""

    def _forward(self, event: events.Event) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.publish, event)

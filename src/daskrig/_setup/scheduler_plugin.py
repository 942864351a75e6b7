"""In the scheduler: keep a driver's plan and steps for its workers, and pass their news back.

Steps pass through as opaque bytes, so the scheduler needs none of the user's modules.
"""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from daskrig._attach.event_proxy import EventProxy
from daskrig._dask import internals
from daskrig._events import WorkerEnded
from daskrig._setup.protocol import OPERATION, PLAN_CHANGED, PLAN_IS_READY, TAG, name_in

_VERDICT_SECONDS = 15  # for the proxy to say why a worker has left


def add_shared_setup_plugin(driver: str, client: str, dask_scheduler: Scheduler) -> None:
    add_setup_plugin(dask_scheduler, driver, client, shared=True)


def add_setup_plugin(scheduler: Scheduler, driver: str, client: str, shared: bool) -> "SetupPlugin":
    """One handler serves every driver: a request names the driver, and a method of its plugin."""

    async def route(driver: str, request: str, **details: Any) -> Any:
        plugin = internals.plugins(scheduler).get(f"{OPERATION}-{driver}")
        return await getattr(plugin, request)(**details) if plugin else None

    internals.add_operation(scheduler, OPERATION, route)
    plugin = SetupPlugin(scheduler, driver, client, shared)
    scheduler.add_plugin(plugin, name=plugin.name)
    return plugin


class SetupPlugin(SchedulerPlugin):
    """One for each driver. All its methods run on the scheduler's event loop.

    `shared`: the driver is an attached script, so others may use these workers too.
    """

    def __init__(self, scheduler: Scheduler, driver: str, client: str, shared: bool) -> None:
        self.name = f"{OPERATION}-{driver}"
        self.before_graph: Callable[[], None] = lambda: None
        self._scheduler = scheduler
        self._driver = driver
        self._client = client
        self._shared = shared
        self._plan = b""
        self._pieces: dict[str, list[bytes]] = {}
        self._workers: dict[str, str] = {}  # names by address, of those that follow the plan
        self._adopted: list[str] = []
        self._leaving: asyncio.Task[None] | None = None
        self._proxy: EventProxy = internals.plugins(scheduler)[EventProxy.name]
        self._unended: dict[str, str] = {}  # the followers, by their names in events
        if shared:  # the owner of the workers hears of their ends from the launchers
            self._proxy.end_listeners.add(self._pass_on_end)

    # The driver's requests.

    async def store(self, key: str, number: int, piece: bytes) -> None:
        # A slice, because a renewed secret is stored again under the same key.
        self._pieces.setdefault(key, [])[number:] = [piece]

    async def publish(self, plan: bytes) -> list[str]:
        """Return the names of the workers that follow it."""
        self.announce(plan)
        return list(self._workers.values())

    async def open(self) -> None:
        """Let in the workers that daskrig has started. They wait until there is a plan."""
        internals.set_event(self._scheduler, PLAN_IS_READY)

    async def invite(self, plugin: bytes) -> list[str]:
        """Give every worker, now and later, the plugin that follows the plan. Return problems."""
        scheduler = self._scheduler
        replies = await internals.give_to_workers(scheduler, self.name, plugin)
        if replies.keys() - self._workers.keys():
            await asyncio.sleep(1)  # one that has just died is no problem, and is about to go
        return [
            f"{address}: {reply.get('exception_text') if isinstance(reply, dict) else reply!r}"
            for address, reply in replies.items()
            if address in scheduler.workers and address not in self._workers
        ]

    async def adopt(self, plugin: bytes) -> list[bytes]:
        """Register a scheduler plugin. Return the plugins that it tried to give to workers."""
        plugins = internals.plugins(self._scheduler)
        before = set(plugins)
        loaded = pickle.loads(plugin)
        with internals.holding_back_plugins(self._scheduler) as meant_for_workers:
            idempotent = getattr(loaded, "idempotent", False)
            await self._scheduler.register_scheduler_plugin(loaded, idempotent=idempotent)
        self._adopted += [name for name in set(plugins) - before if plugins[name] is loaded]
        return meant_for_workers

    async def leave(self) -> None:
        for name in (self.name, *self._adopted):
            internals.plugins(self._scheduler).pop(name, None)
        self._pieces.clear()
        self._proxy.end_listeners.discard(self._pass_on_end)
        await internals.take_from_workers(self._scheduler, self.name)

    # The workers' requests.

    async def follow(self, address: str, worker: str) -> bytes:
        """Add a worker to those that hear of changes, and return the plan as it is now."""
        self._workers[address] = worker
        if self._shared:
            self._unended[self._proxy.worker_name(address, name_in(worker))] = worker
        return self._plan

    async def fetch(self, key: str, number: int) -> bytes | None:
        pieces = self._pieces.get(key, [])
        return pieces[number] if number < len(pieces) else None

    async def post(self, worker: str, message: bytes) -> None:
        self._pass_on(worker, message)

    # Called by the scheduler.

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if worker in self._workers:  # the plan may have changed since it was set up
            self._tell(worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        if (name := self._workers.pop(worker, None)) is not None and self._shared:
            lost = pickle.dumps(WorkerEnded(name, "lost"))  # of no effect after the true cause
            asyncio.get_running_loop().call_later(_VERDICT_SECONDS, self._pass_on, name, lost)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        # The script has closed or died, and its steps must not outlast it.
        if self._shared and client == self._client:
            self._leaving = asyncio.create_task(self.leave())

    def update_graph(self, scheduler: Scheduler, *, client: str, tasks: Any, **_: Any) -> None:
        self.before_graph()
        if self._shared and client == self._client:
            # So that a worker can tell whose steps, preloads and output a task has.
            for task in filter(None, map(scheduler.tasks.get, tasks)):
                task.annotations = {**(task.annotations or {}), TAG: self._driver}

    def announce(self, plan: bytes) -> None:
        self._plan = plan
        for address in self._workers:
            self._tell(address)

    def _pass_on_end(self, event: WorkerEnded) -> None:
        if worker := self._unended.pop(event.worker, None):
            self._pass_on(worker, pickle.dumps(event))

    def _tell(self, address: str) -> None:
        internals.tell_worker(
            self._scheduler, address, PLAN_CHANGED, driver=self._driver, plan=self._plan
        )

    def _pass_on(self, worker: str, message: bytes) -> None:
        internals.tell_client(self._scheduler, self._client, self.name, (worker, message))

"""The place on the scheduler where a driver leaves its setup, and its workers leave their news.

Steps pass through it as opaque bytes, so the scheduler needs none of the user's modules.
"""

import asyncio
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from daskrig._worker.setup.plan import DESK_IS_OPEN, NEWS, OPERATION, TAG


def open_shared_desk(driver: str, client: str, dask_scheduler: Scheduler) -> None:
    open_desk(dask_scheduler, driver, client, shared=True)


def open_desk(scheduler: Scheduler, driver: str, client: str, shared: bool) -> "Desk":
    async def route(driver: str, request: str, **details: Any) -> Any:
        desk = scheduler.plugins.get(f"{OPERATION}-{driver}")
        return await getattr(desk, request)(**details) if desk else None

    scheduler.handlers[OPERATION] = route
    desk = Desk(scheduler, driver, client, shared)
    scheduler.add_plugin(desk, name=desk.name)
    return desk


class Desk(SchedulerPlugin):
    def __init__(self, scheduler: Scheduler, driver: str, client: str, shared: bool) -> None:
        self.name = f"{OPERATION}-{driver}"
        self.before_graph: Callable[[], None] = lambda: None
        self._scheduler, self._driver = scheduler, driver
        self._client, self._shared = client, shared
        self._plan = b""
        self._pieces: dict[str, list[bytes]] = {}
        self._workers: dict[str, str] = {}  # names by address, of those that follow the plan
        self._adopted: list[str] = []
        self._leaving: asyncio.Task[None] | None = None

    # The driver's requests.

    async def store(self, key: str, number: int, piece: bytes) -> None:
        self._pieces.setdefault(key, [])[number:] = [piece]

    async def publish(self, plan: bytes) -> list[str]:
        """Return the names of the workers that follow it."""
        self.announce(plan)
        return list(self._workers.values())

    async def open(self) -> None:
        """Let in the workers that daskrig has started. They wait until there is a plan."""
        self._scheduler.handlers["event_set"](name=DESK_IS_OPEN)

    async def invite(self, plugin: bytes) -> list[str]:
        """Give every worker, now and later, the plugin that follows the plan. Return problems."""
        scheduler = self._scheduler
        scheduler.worker_plugins[self.name] = plugin
        message = {"op": "plugin-add", "plugin": plugin, "name": self.name}
        replies = await scheduler.broadcast(msg=message, on_error="return")
        return [
            f"{address}: {reply.get('exception_text') if isinstance(reply, dict) else reply!r}"
            for address, reply in replies.items()
            if address in scheduler.workers and address not in self._workers
        ]

    async def adopt(self, plugin: bytes) -> list[bytes]:
        """Register a scheduler plugin. Return the plugins that it tried to give to workers."""
        scheduler, meant_for_workers = self._scheduler, []

        async def hold_back(comm: None, plugin: bytes, *_: Any, **__: Any) -> dict[str, Any]:
            meant_for_workers.append(plugin)
            return {}

        methods = ("register_worker_plugin", "register_nanny_plugin")
        before = set(scheduler.plugins)
        loaded = pickle.loads(plugin)
        vars(scheduler).update(dict.fromkeys(methods, hold_back))
        try:
            idempotent = getattr(loaded, "idempotent", False)
            await scheduler.register_scheduler_plugin(loaded, idempotent=idempotent)
        finally:
            for method in methods:
                vars(scheduler).pop(method, None)
        self._adopted += [
            name for name in set(scheduler.plugins) - before if scheduler.plugins[name] is loaded
        ]
        return meant_for_workers

    async def leave(self) -> None:
        scheduler = self._scheduler
        for name in (self.name, *self._adopted):
            scheduler.plugins.pop(name, None)
        self._pieces.clear()
        if scheduler.worker_plugins.pop(self.name, None):
            message = {"op": "plugin-remove", "name": self.name}
            await scheduler.broadcast(msg=message, on_error="ignore")

    # The workers' requests.

    async def follow(self, address: str, worker: str) -> bytes:
        self._workers[address] = worker
        return self._plan

    async def fetch(self, key: str, number: int) -> bytes | None:
        pieces = self._pieces.get(key, [])
        return pieces[number] if number < len(pieces) else None

    async def post(self, worker: str, message: bytes | None) -> None:
        self._pass_on(worker, message)

    # Called by the scheduler.

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if worker in self._workers:  # the plan may have changed since it was set up
            self._tell(worker)

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        if (name := self._workers.pop(worker, None)) is not None:
            self._pass_on(name, None)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if self._shared and client == self._client:
            self._leaving = asyncio.create_task(self.leave())

    def update_graph(self, scheduler: Scheduler, *, client: str, tasks: Any, **_: Any) -> None:
        self.before_graph()
        if self._shared and client == self._client:
            for task in filter(None, map(scheduler.tasks.get, tasks)):
                task.annotations = {**(task.annotations or {}), TAG: self._driver}

    def announce(self, plan: bytes) -> None:
        self._plan = plan
        for address in self._workers:
            self._tell(address)

    def _tell(self, address: str) -> None:
        # On the stream that brings tasks, so no later task can overtake it.
        with suppress(KeyError):  # it has not registered yet
            news = {"op": NEWS, "driver": self._driver, "plan": self._plan}
            self._scheduler.worker_send(address, news)

    def _pass_on(self, worker: str, message: bytes | None) -> None:
        # Dask's `log_event` would keep a copy of each message, for any client to read.
        event = {"op": "event", "topic": self.name, "event": (worker, message)}
        self._scheduler.client_send(self._client, event)

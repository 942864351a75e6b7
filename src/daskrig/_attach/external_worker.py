"""In an external scheduler: have one worker's nanny watch it, and report on it until its end."""

import asyncio
import errno
import pickle
import uuid
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from distributed.scheduler import WorkerState

from daskrig._attach import nanny_monitor, worker_guard
from daskrig._attach.code_bundle import Code, RemoteObject
from daskrig._attach.event_proxy import EventProxy, Inspected
from daskrig._dask import internals
from daskrig._errors import StartupError
from daskrig._events import (
    Notice,
    WorkerDraining,
    WorkerEnded,
    WorkerReady,
    WorkerSampled,
    WorkerStarted,
)
from daskrig._worker.batch import KEY_PREFIX
from daskrig._worker.exceptions import summary

_VERDICT_SECONDS = 10  # for a nanny to say why its worker left
_PAUSED_SECONDS = 3
_SAMPLES_PER_SECOND = 100  # from all workers together
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.ENOENT, errno.EROFS, errno.EACCES)


def versions_of(described: dict[str, Any]) -> dict[str, str]:
    """Pick, from what Dask reports of a node, the versions that matter."""
    packages = described.get("packages", {})
    found = {name: packages.get(name.lower()) for name in ("Python", "dask", "distributed")}
    found["Python"] = ".".join(str(found["Python"] or "").split(".")[:2])
    return {name: str(version) for name, version in found.items() if version}


@dataclass(eq=False)
class Attachment:
    """What a cluster's workers share, from the first driver's arrival until the last leaves."""

    code: Code
    needed: Callable[[], int]  # workers that the drivers could keep busy
    workers: set["ExternalWorker"] = field(default_factory=set)
    ending: bool = False
    _tasks: set[asyncio.Task[Any]] = field(default_factory=set)

    def start_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        """Start a task that `end` cancels."""
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._tasks.discard)
        return task

    def end(self) -> None:
        self.ending = True
        for task in self._tasks - {asyncio.current_task()}:
            task.cancel()


class ExternalWorker:
    """One worker process, from when it registers until its end has been explained.

    Everything here runs on the scheduler's event loop. It is *guarded* once its nanny watches.
    """

    def __init__(
        self, proxy: EventProxy, attachment: Attachment, state: WorkerState, name: str
    ) -> None:
        self._proxy = proxy
        self._attachment = attachment
        self._scheduler = proxy.scheduler
        self._state = state
        self.name = name
        # Tells this process from its replacement, which has the same nanny.
        self._key = uuid.uuid4().hex
        self._nanny = state.nanny or ""
        self.settled = asyncio.Event()
        self.removed = asyncio.Event()
        self.on_purpose = False
        self._guarded = False
        self._draining = False
        self._host = ""
        self._limit = state.memory_limit
        self._sample = WorkerSampled(name, 0, 0, 0.0)
        self._paused_since: float | None = None
        self._told_of_pause = False
        self._installing = proxy.spawn(self._install_guard())
        attachment.start_task(self._live())

    def recycle(self, reason: str, now: bool) -> None:
        if self._guarded and (now or not self._draining):
            self._draining = True
            self._proxy.publish(WorkerDraining(self.name, reason))
            self._attachment.start_task(self._replace(reason, now))

    async def outlast_abandoned_items(self) -> None:
        """Stay until the proxy has had the chance to stop what a departed driver left running."""
        with suppress(Exception):
            while self._guarded and not self.removed.is_set():
                event = await self._report(0)
                if isinstance(event, WorkerEnded) or not self._proxy.stop_abandoned_items(event):
                    return
                await asyncio.sleep(0.1)

    async def withdraw(self) -> None:
        """Take what daskrig has put there out of the worker and its nanny."""
        # A call that is on its way would arrive after these, and leave its work behind.
        await asyncio.wait([self._installing])
        cleanups = [self._ask_nanny(nanny_monitor.stop)] if self._nanny else []
        if not self.removed.is_set():
            cleanups.append(self._call(self._state.address, worker_guard.leave))
        await asyncio.gather(*cleanups, return_exceptions=True)

    async def _live(self) -> None:
        """Dask removes a worker before its nanny has the exit code, so wait for both."""
        following = self._attachment.start_task(self._follow())
        await self.removed.wait()
        ended = None
        if self._guarded:
            with suppress(Exception):
                ended = await asyncio.wait_for(following, _VERDICT_SECONDS)
        following.cancel()
        self.settled.set()
        if ended is None and self.on_purpose:
            ended = WorkerEnded(self.name, "retired", "Dask retired it")
        self._proxy.publish(ended or WorkerEnded(self.name, "lost", "the loss of its connection"))
        self._attachment.workers.discard(self)
        await self._proxy.finish([self.withdraw()])

    async def _follow(self) -> WorkerEnded | None:
        """Publish samples. Return the worker's end, if its nanny reports one."""
        # Shielded, because `withdraw` must be able to wait for it after this is cancelled.
        problem = await asyncio.shield(self._installing)
        self._announce(problem)
        self.settled.set()
        if problem:
            return None
        seconds = 0.1
        while True:
            event = await self._look(seconds)
            if not isinstance(event, WorkerSampled):
                return event
            if event.running and self._guarded:
                # An item that holds the GIL stops the heartbeats, but the nanny sees that it lives.
                internals.keep_alive(self._scheduler, self._state.address)
            self._sample = replace(event, held=self._state.nbytes)
            self._proxy.publish(self._sample)
            self._handle_pause()
            seconds = max(1.0, len(self._attachment.workers) / _SAMPLES_PER_SECOND)

    async def _install_guard(self) -> str:
        """Return why the worker is of no use, if so."""
        state = self._state
        try:
            self._host, *paths = await self._reach_worker()
        except Exception as error:
            return summary(error)
        if paths:
            start = RemoteObject(self._attachment.code, "daskrig._attach.nanny_monitor:start")
            try:
                limit = await self._ask_nanny(start, self.name, state.pid, state.nthreads, paths)
            except StartupError as error:  # its Dask lacks a name
                return summary(error)
            except Exception:
                return ""  # Where the nanny can't watch, the worker is as good as one with none.
            self._guarded = True
            self._limit = limit or self._limit
        return ""

    async def _reach_worker(self) -> Any:
        """A worker that is loading a model, or whose task holds the GIL, can't answer for now."""
        install = RemoteObject(self._attachment.code, "daskrig._attach.worker_guard:install")
        while True:
            try:
                return await self._call(self._state.address, install, self._state.nthreads)
            except OSError as error:
                if error.errno in _DISK_ERRORS or self.removed.is_set() or self._attachment.ending:
                    raise
            await asyncio.sleep(0.5)

    def _announce(self, problem: str) -> None:
        state = self._state
        publish = self._proxy.publish
        guarded = self._guarded
        if problem and self.removed.is_set():  # it ended; it is not unfit
            return
        publish(Inspected(self.name, versions_of(state.versions), problem))
        if not problem:
            publish(WorkerStarted(self.name, "", self._host, state.pid))
            details = (self.name, state.address, self._host, state.pid, state.nthreads, self._limit)
            publish(WorkerReady(*details, guarded=guarded, replaceable=guarded))

    async def _look(self, seconds: float) -> WorkerSampled | WorkerEnded | None:
        """Wait, then take a sample: the nanny's, or else from the worker's heartbeats."""
        while self._guarded:
            try:
                return await self._report(seconds)
            except OSError:
                if self.removed.is_set():
                    return None
                await asyncio.sleep(0.2)
        await asyncio.sleep(seconds)
        metrics = self._state.metrics
        memory = int(metrics.get("memory", 0))
        cpu_seconds = self._sample.cpu_seconds + seconds * metrics.get("cpu", 0) / 100
        return WorkerSampled(self.name, memory, memory, cpu_seconds)

    async def _report(self, seconds: float) -> WorkerSampled | WorkerEnded:
        pickled = await self._ask_nanny(nanny_monitor.report, seconds)
        event: WorkerSampled | WorkerEnded = pickle.loads(pickled)
        return event

    async def _ask_nanny(self, fn: object, *args: Any) -> Any:
        return await self._call(self._nanny, fn, *args)

    async def _call(self, address: str, fn: object, *args: Any) -> Any:
        return await internals.call_on(self._scheduler, address, fn, self._key, *args)

    def _handle_pause(self) -> None:
        """Dask pauses a worker that is nearly full, for ever if the memory has leaked."""
        state = self._state
        now = asyncio.get_running_loop().time()
        idle = not (self._sample.running or state.executing)
        if state.status.name != "paused" or not idle or not self._attachment.needed():
            self._paused_since = None
        elif now - (since := self._paused_since or now) < _PAUSED_SECONDS:
            self._paused_since = since
        elif self._guarded and state.nbytes < 0.1 * state.memory_limit:
            self.recycle("memory that items left behind had filled it", now=False)
        elif not self._told_of_pause:
            self._told_of_pause = True
            text = (
                f"Dask has paused worker {self.name}, because its memory is nearly full. "
                "Items that were sent to it wait until memory is freed, or it is restarted."
            )
            self._proxy.publish(Notice(text))

    async def _replace(self, reason: str, now: bool) -> None:
        """The nanny starts another as soon as this one is dead."""
        state = self._state
        with suppress(Exception):
            if not now:
                await self._ask_nanny(nanny_monitor.drain)
                await self._until(lambda: not self._has_batches())
                if state.has_what or state.processing:  # those of other clients
                    await self._scheduler.retire_workers(
                        workers=[state.address], close_workers=False, remove=False
                    )
                    await self._until(lambda: not state.executing)
            await self._ask_nanny(nanny_monitor.kill, reason)

    def _has_batches(self) -> bool:
        tasks = (*self._state.processing, *self._state.has_what)
        return any(str(task.key).startswith(KEY_PREFIX) for task in tasks)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not (condition() or self.removed.is_set()):
            await asyncio.sleep(0.05)

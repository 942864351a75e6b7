"""Connect the supervisor to the world: the provider, the launchers, Dask's scheduler, the bus."""

import asyncio
import textwrap
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Any

from distributed.comm import Comm

from daskrig._backends.supervisor import messages
from daskrig._backends.supervisor.commands import LOG, Cancel, Explain, Poll, Submit, Tell
from daskrig._backends.supervisor.dask_tasks import DaskTasks
from daskrig._backends.supervisor.provider import Provider, Submission, TryLater
from daskrig._backends.supervisor.state_machine import Supervisor
from daskrig._dask.clients import LoopThread
from daskrig._dask.messages import keep_sending, received
from daskrig._errors import DaskrigError
from daskrig._events import (
    Bus,
    ClusterFailed,
    DaskTaskFinished,
    DaskTasksWaiting,
    Event,
    Notice,
    Request,
)
from daskrig._system import clock
from daskrig._worker import driver_connection, protocol

Send = Callable[[protocol.Order], None]

_TICK = 0.25
_STOP_SECONDS = 15
_LAST_SECONDS = 3  # of a job; its launcher kills the workers 2 s before its end
_SUSPENDED_SECONDS = 10  # without a tick
_our_versions = cache(driver_connection.versions)


class JobController:
    """Only Dask's event loop touches the supervisor, so that needs no lock.

    the user's threads   `start`, `scale`, `stop`, `close`
    Dask's event loop    everything that tells the supervisor something, or obeys it
    daskrig-jobs         the provider's calls, one at a time, because they block
    any thread           `give_up`, `connected`, `heard`, `disconnected` and `_hear`,
                         which only pass their news to the event loop
    """

    def __init__(
        self,
        loop: LoopThread,
        bus: Bus,
        supervisor: Supervisor,
        provider: Provider,
        settings: Callable[[], protocol.Configure],
        dask_tasks: DaskTasks,
    ) -> None:
        self._loop = loop
        self._bus = bus
        self._supervisor = supervisor
        self._provider = provider
        self._settings = settings
        self._dask_tasks = dask_tasks
        self._launchers: dict[str, Send] = {}
        self._admitted: set[str] = set()
        self._closing = False
        self._planned = False
        self._last_told = clock.now()
        self._warned_of_versions = False
        self._answered = threading.Event()
        self._all_stopped = threading.Event()
        self._provider_calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread = threading.Thread(
            target=self._call_provider, name="daskrig-jobs", daemon=True
        )

    def start(self) -> None:
        """Returns when the first jobs have been taken or rejected."""
        self._thread.start()
        self._bus.subscribe(self._hear, Request | DaskTaskFinished)
        self._loop.call(self._begin)
        if not self._answered.wait(10):
            self._bus.emit(
                Notice(f"{self._provider.label} is slow to take the first jobs. Still waiting.")
            )

    def scale(self, low: int, high: int) -> None:
        def scale() -> None:
            self._supervisor.scaling.scale(low, high, clock.now())
            self._supervisor.failures.resume()
            self._plan()

        self._loop.call(scale)

    def stop(self) -> None:
        """Tell the jobs to end. `close` waits for that."""
        self._bus.unsubscribe(self._hear)
        if not self._closing:
            self._loop.call(self._stop_launchers)

    def close(self) -> None:
        self.stop()
        self._all_stopped.wait(_STOP_SECONDS)
        # A submission may be under way. The provider can cancel its jobs only once it is over.
        self._provider_calls.put(None)
        notice = Notice(f"Waiting for the last {self._provider.label} jobs to end.", "info")
        reminder = threading.Timer(10, self._bus.emit, [notice])
        reminder.daemon = True
        try:
            with suppress(RuntimeError):  # no thread can start while Python exits
                reminder.start()
            if self._thread.is_alive():
                self._thread.join()  # a provider's commands have deadlines
            self._provider.close(self._admitted)
        finally:
            reminder.cancel()
            self._loop.call(self._tell, self._supervisor.close)

    def give_up(self, job: str, message: str) -> None:
        """No worker can come of this job, nor of another like it. Any thread may call."""
        self._loop.soon(self._tell, self._supervisor.refused, job, message)

    # Any thread may call these three, in this order, for each job.

    def connected(self, job: str, host: str, send: Send) -> None:
        self._loop.soon(self._admit, job, host, 0.0, send)

    def heard(self, event: Event) -> None:
        self._loop.soon(self._heard, event)

    def disconnected(self, job: str) -> None:
        self._loop.soon(self._disconnected, job)

    # On the event loop.

    def _begin(self) -> None:
        self._tick()
        if not self._supervisor.jobs:
            self._answered.set()

    def _tick(self) -> None:
        """Four times a second: look at the tasks that came through the client, and plan."""
        if self._closing:
            return
        # First, so that one error doesn't end all supervision.
        self._loop.asyncio.call_later(_TICK, self._tick)
        scaling = self._supervisor.scaling
        if tasks := self._count_dask_tasks():
            self._give_up_on_long_tasks(clock.now())
            # A prologue or a setup step may add resources, so first see a worker, if one will come.
            is_known = (scaling.has_workers and not scaling.in_setup) or not scaling.high
            if is_known and not self._supervisor.rules.pool:
                self._dask_tasks.fail_homeless()
        if scaling.low != scaling.high or scaling.idle_timeout:
            scaling.dask_workers = self._dask_tasks.workers(tasks, scaling.threads)
        self._plan()

    def _count_dask_tasks(self) -> int:
        scaling = self._supervisor.scaling
        tasks = self._dask_tasks.count()
        if tasks != scaling.dask_tasks:
            self._bus.emit(DaskTasksWaiting(tasks))
        if tasks and not scaling.dask_tasks:
            self._supervisor.failures.resume()
        scaling.dask_tasks = tasks
        return tasks

    def _give_up_on_long_tasks(self, now: float) -> None:
        """Dask would give a task that outlasts a whole job three more jobs."""
        for job in self._supervisor.jobs.values():
            if job.deadline and job.connected and job.deadline - now < _LAST_SECONDS:
                most = 0.8 * (now - job.connected) - 1  # Its workers also took time to start.
                for worker in filter(None, job.workers.values()):
                    for key in self._dask_tasks.allow_no_retry(worker.address, most):
                        self._bus.emit(Notice(messages.task_too_long(key)))

    def _hear(self, event: Event) -> None:
        if isinstance(event, Request):
            self._loop.soon(self._request, event)
        elif isinstance(event, DaskTaskFinished):
            self._loop.soon(self._supervisor.delivered, event.worker)

    def _request(self, event: Request) -> None:
        self._supervisor.requested(event, clock.now())
        self._plan_soon()

    async def serve(
        self, comm: Comm, job: str, host: str, age: float, versions: dict[str, str]
    ) -> Any:
        """Talk to one batch job's launcher, for as long as it lives."""
        outgoing: asyncio.Queue[protocol.Order] = asyncio.Queue()
        fatal, lesser = messages.other_versions(versions, _our_versions(), host)
        refusal = fatal
        if fatal:
            self._tell(self._supervisor.refused, job, fatal)
        else:
            outgoing.put_nowait(self._settings())
            if not self._admit(job, host, age, outgoing.put_nowait):
                refusal = "this job is no longer needed."
        if lesser and not self._warned_of_versions:
            self._warned_of_versions = True
            self._bus.emit(Notice(lesser))

        try:
            with suppress(OSError):
                # Not pickled, so that a launcher of any version can read it.
                await comm.write({"refusal": refusal, "status": 1 if fatal else 0})
            if not refusal:
                writer = asyncio.create_task(keep_sending(comm, outgoing))
                try:
                    async for event in received(comm):
                        self._heard(event)
                finally:
                    writer.cancel()
        finally:
            if not refusal:
                self._disconnected(job)
            await comm.close()

    def _admit(self, job: str, host: str, age: float, send: Send) -> bool:
        if self._closing or not self._supervisor.connected(job, host, age, clock.now()):
            return False
        self._launchers[job] = send
        self._admitted.add(job)
        self._run_commands()
        return True

    def _heard(self, event: Event) -> None:
        self._tell(self._supervisor.heard, event)
        if isinstance(event, protocol.JobDone):
            self._disconnected(event.job)

    def _disconnected(self, job: str) -> None:
        self._launchers.pop(job, None)
        if not self._closing:
            self._tell(self._supervisor.disconnected, job)
            self._plan_soon()
        elif not self._launchers:
            self._all_stopped.set()

    def _stop_launchers(self) -> None:
        self._closing = True
        for send in set(self._launchers.values()):
            send(protocol.Stop())
        # The connection of a job on a lost node may stay open for long, and brings no answer.
        self._launchers = {
            job: s for job, s in self._launchers.items() if job in self._supervisor.jobs
        }
        if not self._launchers:
            self._all_stopped.set()

    def _tell(self, method: Callable[..., None], *args: Any, **more: Any) -> None:
        """Give the supervisor some news and the time, and carry out what it makes of them."""
        now = clock.now()
        if now - self._last_told > _SUSPENDED_SECONDS:
            self._supervisor.woke(now)
        self._last_told = now
        method(*args, now, **more)
        self._run_commands()

    def _plan_soon(self) -> None:
        # Planning looks at every job, so a burst of news gets one look.
        if not self._planned:
            self._planned = True
            self._loop.asyncio.call_later(len(self._supervisor.jobs) / 10_000, self._plan)

    def _plan(self) -> None:
        self._planned = False
        if not self._closing:
            self._tell(self._supervisor.plan)

    def _run_commands(self) -> None:
        for command in self._supervisor.commands():
            match command:
                case Submit(submission):
                    self._provider_calls.put(partial(self._submit, submission))
                case Poll(ids):
                    self._provider_calls.put(partial(self._poll, ids))
                case Cancel(ids):
                    self._provider_calls.put(partial(self._cancel, ids))
                case Tell(job, order):
                    if send := self._launchers.get(job):
                        send(order)
                case Explain(event, job):
                    self._explain(event, job)
                case _:
                    self._bus.emit(command)

    def _explain(self, event: ClusterFailed | Notice, job: str) -> None:
        tail = self._provider.log_tail(job).strip() if job else ""
        log = f" Its log ends:\n{textwrap.indent(tail, '    ')}" if tail else " It left no log."
        if isinstance(event, Notice):
            self._bus.emit(Notice(event.text.replace(LOG, log)))
        elif not self._closing:
            message = event.message.replace(LOG, log)
            self._bus.emit(ClusterFailed(event.error, message))
            self._dask_tasks.fail(message)
            self._count_dask_tasks()  # now, or one that comes before the next tick would not be new

    # On the provider's thread.

    def _call_provider(self) -> None:
        while call := self._provider_calls.get():
            if not self._closing:
                call()

    def _answer(self, method: Callable[..., None], *args: Any, **more: Any) -> None:
        def answer() -> None:
            self._tell(method, *args, **more)
            self._answered.set()
            self._plan_soon()

        self._loop.soon(answer)

    def _submit(self, submission: Submission) -> None:
        try:
            self._answer(self._supervisor.submitted, submission, self._provider.submit(submission))
        except TryLater as reason:
            self._answer(self._supervisor.submitted, submission, {}, delay=str(reason))
        except Exception as error:
            is_ours = isinstance(error, DaskrigError)
            message = str(error) if is_ours else messages.not_submitted(error)
            self._answer(self._supervisor.rejected, submission, message)

    def _poll(self, ids: list[str]) -> None:
        try:
            self._answer(self._supervisor.polled, self._provider.poll(ids))
        except Exception as error:
            problem = str(error) if isinstance(error, TryLater) else repr(error)
            self._answer(self._supervisor.polled, [], problem=problem)

    def _cancel(self, ids: list[str]) -> None:
        try:
            self._provider.cancel(ids)
        except Exception:
            # The scheduler is down. Later, the supervisor asks again.
            pause = self._provider.poll_seconds[1]
            self._loop.soon(
                self._loop.asyncio.call_later, pause, self._supervisor.not_cancelled, ids
            )

"""Feed the planner, and carry out its commands, on the event loop `daskrig-dispatcher`."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Client

from daskrig._dask.clients import LoopThread
from daskrig._dispatch import state
from daskrig._dispatch.blame import AT_ONCE_SECONDS
from daskrig._dispatch.demand import DemandReporter
from daskrig._dispatch.next_job import NextJob
from daskrig._dispatch.planner import Planner
from daskrig._dispatch.transport import Transport
from daskrig._dispatch.work import Aborted, ItemError, Results, RunHere, Work
from daskrig._dispatch.worker_registry import WorkerRegistry, error_for
from daskrig._errors import ConfigError, DaskrigError, SetupError, TaskError
from daskrig._events import (
    Bus,
    ClusterFailed,
    Event,
    ItemsFinished,
    Notice,
    RecycleWanted,
    Scaled,
    WorkerDraining,
    WorkerEnded,
    WorkerReady,
    WorkerSampled,
)
from daskrig._spec import Spec
from daskrig._system import clock, driver_job
from daskrig._worker import batch as worker_side
from daskrig._worker import payloads
from daskrig._worker.batch_protocol import Batch, Report
from daskrig._worker.exceptions import summary
from daskrig._worker.payloads import LargePayload

UNCONSUMED_BYTES = 64 * 2**20  # of one call's results; beyond this it is sent no more batches
NO_GUARD = (
    "`timeout` can't be enforced on this cluster: its workers have no parent process that could "
    "stop an item. Start them with a nanny, as `dask worker` does, or leave `timeout` out."
)
# Items go by their numbers alone, since their arguments may hold secrets.
_log = logging.getLogger("daskrig.dispatch")
_TICK = 0.1  # the longest wait while there is work
_LAST_RESULTS_SECONDS = 0.5  # for a cancelled call's finished items to reach its checkpoint
_LAST_REPORT_SECONDS = 0.05  # for what a dead worker had sent to be read


class DispatchLoop:
    """Public methods post to the loop, so even a finalizer may call those that don't wait."""

    def __init__(
        self,
        thread: LoopThread,
        spec: Spec,
        bus: Bus,
        registry: WorkerRegistry,
        driver: str,
        client: Client,
        direct: bool,
        folder: Path | None,
    ) -> None:
        self._thread = thread
        self._bus = bus
        self._registry = registry
        self._threads = spec.threads
        self._in_process = spec.backend == "debug"
        self._planner = Planner(
            memory=spec.memory or 0,
            max_memory=spec.max_memory or 0,
            first_id=worker_side.first_id(driver),
            in_process=self._in_process,
        )
        self._transport = Transport(client, direct, driver, folder, self)
        self._works: dict[int, Work] = {}
        self._closing: dict[Work, float] = {}
        self._last_failure: dict[int, ItemError] = {}
        self._demand = DemandReporter(bus, driver, self._planner, self._works)
        self._ends_at = driver_job.ends_at()
        self._next_job = NextJob(self._planner) if self._ends_at < math.inf else None
        self._stopped: DaskrigError | None = None
        self._will_plan = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    @property
    def slots(self) -> int:
        return self._planner.slots

    def hear(self, event: Event) -> None:
        self._thread.soon(self._step, self._hear, event)

    def open(self, work: Work, resumed: bool = False) -> None:
        self._thread.soon(self._open_unless_stopped, work, resumed)
        if self._stopped:  # The thread may have ended too.
            work.inbox.put(Aborted(work, self._stopped))

    def add(
        self,
        work: Work,
        indices: Sequence[int],
        labels: list[Hashable] | None,
        size: int,
        unread: int,
    ) -> None:
        self._thread.soon(self._step, self._add, work, indices, labels, size, unread)

    def consumed(self, work: Work) -> None:
        self._thread.soon(self._step, self._throttle, work)

    def ran_here(self, batch: int, report: Report) -> None:
        self._thread.soon(self.reported, batch, report)

    def cancel(self, work: Work, last_words: Event | None = None) -> None:
        self._thread.soon(self._step, self._cancel, work, last_words)

    def wait_for_cancelled(self) -> None:
        """Wait until the calls that were cancelled have released their checkpoints."""
        closing: SimpleQueue[list[Work]] = SimpleQueue()
        self._thread.soon(lambda: closing.put(list(self._closing)))
        with suppress(Empty):
            for work in closing.get(timeout=30):
                work.closed.wait(30)

    def close(self) -> None:
        """The calls have failed by the time that the thread has been closed."""
        error = DaskrigError("The cluster was closed before the call had finished.")
        self._thread.soon(self._stop, error)

    # All the rest is on the loop. The channels call the first five.

    def submitted(self, batch: int) -> None:
        self._planner.submitted(batch, now := clock.now())
        self._set_timer(now)

    def reported(self, batch: int, report: Report) -> None:
        self._guarded(self._reported, batch, report)
        if self._planner.has_waiting:  # All else can wait for the timer.
            self._plan_soon()

    def occupied(self, batch: int) -> None:
        self._step(self._planner.occupied, batch)

    def broken(self, batch: int, error: BaseException) -> None:
        self._step(self._broken, batch, error)

    def unreachable(self, worker: WorkerReady, error: BaseException) -> bool:
        if self._demand.running.get(worker.worker):  # Its item may be holding the GIL.
            return False
        text = (
            f"Worker {worker.worker} on {worker.host} does not answer at {worker.address} "
            f"({summary(error)}). Still trying. "
            "If a firewall is in the way, set `ports` or `worker_interface`."
        )
        self._bus.emit(Notice(text))
        return True

    def _step(self, handle: Callable[..., object], *args: Any) -> None:
        """Tell the planner one thing. It plans when it has heard all that is there to hear."""
        self._plan_soon()
        self._guarded(handle, *args)

    def _plan_soon(self) -> None:
        if not self._will_plan:
            self._will_plan = True
            self._thread.asyncio.call_soon(self._guarded, self._plan)

    def _guarded(self, handle: Callable[..., object], *args: Any) -> None:
        if self._stopped:
            return
        try:
            if self._next_job:
                self._planner.driver_ends_in(self._ends_at - time.time())
            handle(*args)
            self._obey()
        except BaseException as cause:  # The loop would only log it, and every call would wait.
            error = DaskrigError(
                f"daskrig's dispatcher failed with {summary(cause)}. Please report this."
            )
            error.__cause__ = cause
            self._stop(error)

    def _plan(self) -> None:
        self._will_plan = False
        now = clock.now()
        self._planner.plan(now)
        self._obey()  # The workers needn't wait for the rest.
        if self._closing:
            for work in [work for work, deadline in self._closing.items() if now > deadline]:
                self._release(work)
        self._demand.publish(now)
        if self._next_job:
            self._next_job.ask_if_idle(now)
        self._set_timer(now)

    def _set_timer(self, now: float) -> None:
        """Plan again when a batch may be late, and now and then while there is work."""
        planner = self._planner
        due = now + min(_TICK, max(_TICK / 10, planner.next_due - now))
        if due < self._timer_due and (
            planner.batches or self._closing or not self._demand.at_rest or planner.has_postponed
        ):
            if self._timer:
                self._timer.cancel()
            self._timer_due = due
            self._timer = self._thread.asyncio.call_later(due - now, self._step, self._clear_timer)

    def _clear_timer(self) -> None:
        self._timer_due = math.inf

    def _stop(self, error: DaskrigError) -> None:
        if self._stopped:
            return
        self._stopped = error
        if self._next_job:
            self._next_job.close()
        for work in list(self._works.values()):
            work.inbox.put(Aborted(work, error))
            self._release(work)
        self._transport.close()

    def _hear(self, event: Event) -> None:
        planner = self._planner
        match event:
            case WorkerReady():
                planner.table.join(event, clock.now())
                if not self._in_process and not any(
                    w.ready.guarded for w in planner.table.workers.values()
                ):
                    for work in [work for work in self._works.values() if work.options.timeout]:
                        self._abort(work, ConfigError(NO_GUARD))
            case WorkerDraining():
                planner.worker_draining(event.worker)
            case WorkerSampled():
                planner.worker_sampled(event.running)
                self._demand.running[event.worker] = event.running
            case WorkerEnded() if self._transport.may_report(event.worker):
                # The launcher's news may overtake a report, whose items must not run again.
                planner.worker_leaving(event.worker)
                later = self._thread.asyncio.call_later
                later(_LAST_REPORT_SECONDS, self._step, self._worker_ended, event)
            case WorkerEnded():
                self._worker_ended(event)
            case Scaled():
                planner.wanted_slots = event.workers * self._threads
            case ClusterFailed():
                for call in list(planner.calls.values()):
                    if call.unfinished:
                        self._registry.failure_was_reported()
                        self._abort(self._works[call.id], error_for(event))
                self._demand.withdraw()

    def _worker_ended(self, death: WorkerEnded) -> None:
        self._demand.running.pop(death.worker, None)
        self._transport.worker_ended(death.worker)
        self._planner.worker_ended(death, clock.now())

    def _open_unless_stopped(self, work: Work, resumed: bool) -> None:
        if self._stopped:
            work.inbox.put(Aborted(work, self._stopped))
            self._release(work)
        else:
            self._step(self._open, work, resumed)

    def _open(self, work: Work, resumed: bool) -> None:
        if work.id in self._works:
            return
        self._works[work.id] = work
        call = self._planner.open(work.id, clock.now(), labelled=work.options.affinity is not None)
        call.retries = work.options.retries
        call.succeeded = resumed
        call.aligns = bool(work.function.folding) and not work.options.affinity
        call.steals_at_once = work.steals_at_once
        call.needs_guard = bool(work.options.timeout) and not self._in_process

    def _add(
        self,
        work: Work,
        indices: Sequence[int],
        labels: list[Hashable] | None,
        size: int,
        unread: int,
    ) -> None:
        if (call := self._planner.calls.get(work.id)) and not call.cancelled:
            call.unread = unread
            if indices:
                call.sizer.argument_bytes = size / len(indices)
                self._planner.add(call, indices, labels)

    def _throttle(self, work: Work) -> None:
        if call := self._planner.calls.get(work.id):
            self._planner.pause(call, work.delivered_bytes - work.consumed_bytes > UNCONSUMED_BYTES)

    def _cancel(self, work: Work, last_words: Event | None = None) -> None:
        if last_words:
            self._bus.emit(last_words)
        if (call := self._planner.calls.get(work.id)) and not call.cancelled:
            self._closing[work] = clock.now() + _LAST_RESULTS_SECONDS
            self._planner.cancel(call, clock.now())
        elif work.id not in self._works:  # Ctrl-C came before it was opened
            self._release(work)

    def _abort(self, work: Work, error: BaseException) -> None:
        work.inbox.put(Aborted(work, error))
        self._cancel(work)

    def _broken(self, id: int, cause: BaseException) -> None:
        if batch := self._planner.batches.get(id):
            worker = batch.worker.ready.worker
            error = DaskrigError(
                f"Dask could not run a batch of items on worker {worker}: {summary(cause)}"
            )
            error.__cause__ = cause
            self._abort(
                self._works[batch.call.id], cause if isinstance(cause, SetupError) else error
            )
            self._planner.reported(id, Report(end=0, final=True), clock.now())

    def _reported(self, batch: int, report: Report) -> None:
        if _log.isEnabledFor(logging.DEBUG):
            stage = "has ended" if report.final else "was recalled"
            counts = (len(report.values), len(report.failures))
            _log.debug("Batch %x %s: %d run, %d failed", batch, stage, *counts)
        if (sent := self._planner.batches.get(batch)) is None:
            self._transport.release_if_final(batch, report)
            return
        try:
            self._transport.load_spooled(report)
        except OSError as error:
            self._broken(batch, error)
            return
        if report.failures:
            self._works[sent.call.id].note_failures(report)
        if report.values:
            self._demand.delivered(sent.worker.ready.worker)
        self._transport.release_if_final(batch, report)
        self._planner.reported(batch, report, clock.now())
        self._obey(report)

    def _obey(self, report: Report | None = None) -> None:
        while self._planner.out:
            for command in self._planner.commands():
                match command:
                    case state.Send():
                        self._send(command, self._works[command.call])
                    case state.Succeeded():
                        assert report is not None
                        self._deliver(command, self._works[command.call], report)
                    case state.Drop(batch):
                        self._transport.drop(batch)
                    case state.Recall(batch) if self._in_process:
                        if answer := worker_side.recall(batch):
                            self.ran_here(batch, answer)
                    case state.Recall(batch):
                        self._transport.recall(batch)
                    case state.Failed():
                        self._fail(command, self._works[command.call])
                    case state.Excused():
                        if command.cause == "requeue":
                            from daskrig._checkpoint.store.growth import note_requeue

                            note_requeue(at_once=command.seconds < AT_ONCE_SECONDS)
                        _log.debug(
                            "Item %d of call %d is not blamed for its worker's end (%s): %s",
                            command.index,
                            command.call,
                            command.cause,
                            command.need,
                        )
                    case state.GiveUp(call, deaths):
                        self._give_up(self._works[call], deaths)
                    case state.Closed(call):
                        self._last_failure.pop(call, None)
                        self._release(work := self._works.pop(call))
                        self._transport.forget(work)
                    case RecycleWanted() | Notice():
                        self._bus.emit(command)

    def _send(self, send: state.Send, work: Work) -> None:
        if _log.isEnabledFor(logging.DEBUG):
            what = (len(send.indices), work.id, send.indices[0])
            story = "Batch %x goes to worker %s: %d of the items of call %d, from item %d"
            _log.debug(story, send.batch, send.worker.worker, *what)
        if work.claim:
            work.claim(work, send.indices)
        timeout = work.options.timeout or 0.0
        batch = Batch(
            send.batch,
            work.function,
            work.snapshot.additions,
            work.to_send(send.indices),
            tuple(work.snapshot.table),
            send.budget,
            timeout,
            work.halt,
            send.indices if work.function.folding else (),
            self._ends_at,
        )
        if self._in_process:
            work.inbox.put(RunHere(batch))
        else:
            self._transport.send(batch, send.worker, work)

    def _deliver(self, done: state.Succeeded, work: Work, report: Report) -> None:
        span = slice(done.start, done.start + len(done.indices))
        values = report.values[span]
        seconds = report.seconds[span]
        work.drop_packed(done.indices)
        try:
            work.keep(done.indices, done.start, report)
        except DaskrigError as error:
            self._abort(work, error)
            self._release(work)
            return
        if work in self._closing or work.closed.is_set():
            return
        if not work.quiet:
            start = time.time() - sum(report.seconds[done.start :])
            self._bus.emit(
                ItemsFinished(work.id, done.worker, done.indices, start, seconds, done.attempts)
            )
        size = report.size * len(values) // len(report.values)
        work.batch_items = self._planner.calls[work.id].sizer.full_batch(self.slots)
        results = Results(
            work, done.indices, values, seconds, done.worker, done.attempts, size, report.table
        )
        if work.settle_now and work.settle_now(results):
            return
        work.delivered_bytes += size
        work.inbox.put(results)
        if size:
            self._throttle(work)

    def _fail(self, failed: state.Failed, work: Work) -> None:
        error = ItemError(
            work, failed.index, failed.failure, failed.seconds, failed.worker, failed.attempts
        )
        fate = "for good" if failed.final else "and is tried again"
        _log.debug(
            "Item %d of call %d failed as %s, %s", failed.index, work.id, failed.failure.kind, fate
        )
        error.announce(self._bus, failed.final)
        if failed.final:
            work.drop_packed([failed.index])
            if work.kept:
                work.kept.forget(failed.index)
            self._last_failure[work.id] = error
            if call := self._planner.calls.get(work.id):
                work.batch_items = call.sizer.full_batch(self.slots)
            work.inbox.put(error)

    def _give_up(self, work: Work, deaths: int) -> None:
        last = work.error(self._last_failure[work.id])
        message = f"Stopped early, because {deaths} items in a row killed their workers. "
        message += f"The last:\n{last}"
        self._abort(
            work,
            TaskError(
                message, index=last.index, item=last.item, kind=last.kind, attempts=last.attempts
            ),
        )

    def _release(self, work: Work) -> None:
        self._closing.pop(work, None)
        kept = work.kept
        work.kept = work.inputs = None
        try:
            if kept:
                kept.checkpoint.close()
        except DaskrigError as error:
            self._bus.emit(Notice(str(error)))
        if (
            work.id not in self._works
            and isinstance(code := work.function.frames, LargePayload)
            and code.path
        ):
            payloads.discard(code.name)
            with suppress(OSError):
                os.unlink(code.path)
        if self._in_process:
            worker_side.forget(work.function.id)
        work.closed.set()

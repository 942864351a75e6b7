"""Decide which items go to which worker, and what each report and death means.

There is no I/O and no clock here. Tell the planner what happened, then carry out its commands.
"""

import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Hashable
from itertools import count, islice

from daskrig._dispatch.backlog import Backlog, Homes, LabelledBacklog
from daskrig._dispatch.blame import NO_NEED, History, Need, Scene, judge
from daskrig._dispatch.pace import batch_seconds
from daskrig._dispatch.state import (
    BatchState,
    CallState,
    Closed,
    Command,
    Drop,
    Failed,
    GiveUp,
    Recall,
    Send,
    Succeeded,
    WorkerState,
)
from daskrig._events import RecycleWanted, Running, WorkerEnded, WorkerReady
from daskrig._worker.batch import Report
from daskrig._worker.exceptions import Failure
from daskrig._worker.orders import drain_margin

HOPELESS_DEATHS = 16  # in a row, when no item has succeeded
_ENDLESS_DEATHS = 1000  # in a row, otherwise
_COLLECT_SECONDS = 0.7  # finished results wait no longer than this behind a slow item
_CANCEL_SECONDS = 1.0  # for a cancelled item to finish before its worker is killed
_STEAL_SECONDS = 0.5  # a worker idles this long before it takes labels that are warm elsewhere
_FRESH_SECONDS = 2.0  # suspects wait this long for a fresh worker before one is recycled
_PREFETCH_SECONDS = 2.0  # longer items gain nothing from waiting on the worker


class Planner:
    def __init__(
        self, *, memory: int = 0, max_memory: int = 0, first_id: int = 1, in_process: bool = False
    ) -> None:
        self.calls: dict[int, CallState] = {}
        self.workers: dict[str, WorkerState] = {}
        self.batches: dict[int, BatchState] = {}
        self.wanted_slots = 1
        self._memory, self._max_memory, self._in_process = memory, max_memory, in_process
        self._ids = count(first_id)
        self._slots = 0
        self._homes = Homes()
        self._takers: dict[str, None] = {}  # workers that take ordinary items
        self._free: dict[WorkerState, None] = {}  # with a thread to spare
        self._roomy: dict[WorkerState, None] = {}  # with room for a batch to wait
        self._waiting: OrderedDict[CallState, None] = OrderedDict()  # calls with items to send
        self._needy: dict[Need, deque[tuple[CallState, int]]] = {}
        self._timers: list[tuple[float, int]] = []
        self._jobs: dict[str, float] = {}
        self._fresh_due = 0.0
        self._out: list[Command] = []

    @property
    def slots(self) -> int:
        return 1 if self._in_process else max(self._slots, self.wanted_slots, 1)

    def commands(self) -> list[Command]:
        out, self._out = self._out, []
        return out

    # Calls.

    def open(self, id: int, now: float, *, labelled: bool = False) -> CallState:
        backlog = LabelledBacklog(self._homes) if labelled else Backlog()
        self.calls[id] = call = CallState(id, backlog, now)
        return call

    def add(
        self, call: CallState, indices: list[int], labels: list[Hashable] | None = None
    ) -> None:
        call.backlog.add(indices, labels)
        call.unfinished += len(indices)
        self._waiting[call] = None

    def pause(self, call: CallState, paused: bool) -> None:
        call.paused = paused
        self._waiting[call] = None

    def cancel(self, call: CallState, now: float) -> None:
        if call.cancelled:
            return
        call.cancelled, call.unfinished, call.unread = True, 0, 0
        for need, items in self._needy.items():
            self._needy[need] = deque(entry for entry in items if entry[0] is not call)
        for batch in call.batches:
            batch.kill_at = now + _CANCEL_SECONDS
            heapq.heappush(self._timers, (batch.kill_at, batch.id))
            self._recall(batch)
        self._close_if_done(call)

    def demand(self) -> tuple[int, dict[int, int]]:
        """The threads that could be kept busy, and the items that need each larger memory size."""
        larger: dict[int, int] = {}
        slots = 0
        for call in self.calls.values():
            sizes = [entry.need.memory for entry in call.history.values() if entry.need.memory]
            for size in () if call.cancelled else sizes:
                larger[size] = larger.get(size, 0) + 1
            items = max(0, call.unfinished + call.unread - len(sizes))
            slots += min(
                items, max(len(call.batches) // 2, math.ceil(items * (call.pace.seconds or 1)))
            )
        return slots, larger

    # Workers.

    def worker_ready(self, ready: WorkerReady, now: float) -> None:
        if worker := self.workers.get(ready.worker):
            worker.ready = ready
            return
        born = self._jobs.setdefault(ready.job, now) if ready.deadline and ready.job else now
        self.workers[ready.worker] = worker = WorkerState(ready, born, idle_since=now)
        self._slots += ready.threads
        if not self._is_reserved(worker):
            self._takers[ready.worker] = None
            self._homes.update(self._takers)
        self._sort(worker)

    def worker_draining(self, name: str) -> None:
        if worker := self.workers.get(name):
            self._retire(worker)
            for batch in worker.batches.values():
                self._recall(batch)

    def worker_sampled(self, running: tuple[Running, ...]) -> None:
        for item in running:
            if batch := self.batches.get(item.batch):
                batch.seen_running = True

    def worker_ended(self, death: WorkerEnded, now: float) -> None:
        if (worker := self.workers.pop(death.worker, None)) is None:
            return
        self._retire(worker)
        self._fresh_due = now + _FRESH_SECONDS
        marks = {item.batch: item for item in death.running or ()}
        unexplained = death.running is None or (not marks and death.cause != "killed")
        unexplained = unexplained and death.cause in ("crash", "memory", "killed", "lost")
        for batch in list(worker.batches.values()):
            call, rest = batch.call, batch.indices[batch.done :]
            mark = marks.get(batch.id)
            if call.cancelled:
                pass
            elif mark and batch.done <= mark.position < len(batch.indices):
                self._put_back(
                    call,
                    rest[: mark.position - batch.done] + rest[mark.position - batch.done + 1 :],
                )
                self._judge(batch, mark.position, mark, death)
            elif unexplained and len(rest) == 1:
                self._judge(batch, batch.done, None, death)
            elif unexplained and rest:
                step = -(-len(rest) // 8)
                call.pieces.extend(rest[at : at + step] for at in range(0, len(rest), step))
                self._waiting[call] = None
            else:
                self._put_back(call, rest)
            self._remove(batch, now)

    # Batches.

    def submitted(self, id: int, now: float) -> None:
        """The batch and its function have been handed to Dask."""
        if (batch := self.batches.get(id)) and not self._in_process:
            batch.sent = now
            heapq.heappush(self._timers, (now + 1.5 * batch.expected + batch.call.patience, id))

    def reported(self, id: int, report: Report, now: float) -> None:
        if (batch := self.batches.get(id)) is None:
            return
        call, start, stop = batch.call, batch.done, len(report.values)
        if stop > start:
            call.pace.observe(report.seconds[start:], report.size * (stop - start) // stop)
            for at in sorted(at for at in report.failures if at >= start):
                self._succeed(batch, start, at)
                self._charge(batch, batch.indices[at], report.failures[at], report.seconds[at])
                start = at + 1
            self._succeed(batch, start, stop)
            batch.done = stop
        elif report.final and batch.recalled and not stop and not batch.queued:
            call.patience = min(2 * call.patience + 0.1, 60.0)
        end = max(report.end, batch.done)
        self._put_back(call, batch.indices[end:])
        batch.indices = batch.indices[:end]
        batch.seen_running = True
        if batch.done == len(batch.indices):
            self._remove(batch, now)

    def plan(self, now: float) -> None:
        """Fill the workers, and chase what is late."""
        self._place_needy(now)
        for worker in list(self._free) if self._waiting else ():
            while worker in self._free and self._fill(worker, now):
                pass
            if not self._waiting:
                break
        while self._timers and self._timers[0][0] <= now:
            if batch := self.batches.get(heapq.heappop(self._timers)[1]):
                self._chase(batch, now)
        if self._waiting and self._prefetches(next(iter(self._waiting))):
            for worker in list(self._roomy):
                if not any(batch.recalled for batch in worker.batches.values()):
                    self._fill(worker, now)

    def _fill(self, worker: WorkerState, now: float) -> bool:
        if self._is_reserved(worker) or (
            not worker.ready.replaceable and any(n.alone for n in self._needy)
        ):
            return False
        queued = worker not in self._free
        too_late = False
        for _ in range(len(self._waiting)):
            call = next(iter(self._waiting))
            if call.cancelled or call.paused or not (call.backlog or call.pieces):
                del self._waiting[call]
                continue
            if queued and not self._prefetches(call):
                return False
            self._waiting.move_to_end(call)
            if (call.needs_guard and not worker.ready.guarded) or (
                self._in_process and call.batches
            ):
                continue
            if not self._fits(worker, call.pace.longest * (2.4 if queued else 1.2), now):
                too_late = True
                continue
            size = call.pace.next_batch(self.slots, len(call.backlog) + call.unread)
            if (
                indices := call.pieces.popleft()
                if call.pieces
                else call.backlog.take(worker.ready.worker, size)
            ):
                self._send(call, worker, indices, now)
                return True
            if not queued and now - max(worker.idle_since, call.opened) >= _STEAL_SECONDS:
                self._send(call, worker, call.backlog.steal(size), now).stolen = True
                return True
        if too_late and not worker.batches:
            self._recycle(worker, "too little of its walltime is left for an item", job=True)
        return False

    def _place_needy(self, now: float) -> None:
        for need, items in list(self._needy.items()):
            for worker in list(self._free):
                if items and self._suits(worker, need, now):
                    if not need.alone or (
                        not worker.batches and not (worker.used and worker.ready.replaceable)
                    ):
                        call, index = items.popleft()
                        self._send(call, worker, [index], now, need.alone)
            if not items:
                del self._needy[need]
            elif now >= self._fresh_due:
                self._make_room_for(need, len(items), now)

    def _make_room_for(self, need: Need, items: int, now: float) -> None:
        self._fresh_due = now + _FRESH_SECONDS
        able = [worker for worker in self.workers.values() if self._has_memory(worker, need)]
        wanted = items - sum(worker.leaving and not worker.batches for worker in able)
        able = [worker for worker in able if worker.ready.replaceable and not worker.leaving]
        able.sort(key=lambda worker: len(worker.batches))
        for worker in islice(able, max(0, wanted)):
            if not self._fits(worker, need.seconds, now):
                if not worker.batches:
                    self._recycle(worker, "an item needs a whole walltime", job=True)
            elif need.alone and not any(batch.alone for batch in worker.batches.values()):
                self._recycle(worker, "an item is to be tried alone on a fresh worker")

    def _send(
        self,
        call: CallState,
        worker: WorkerState,
        indices: list[int],
        now: float,
        alone: bool = False,
    ) -> BatchState:
        queued = len(worker.batches) >= worker.ready.threads
        seconds = len(indices) * (call.pace.seconds or 0.3)
        ahead = (
            max(other.sent + other.expected - now for other in worker.batches.values())
            if queued
            else 0.0
        )
        young = self._is_young(worker, now)
        batch = BatchState(
            next(self._ids),
            call,
            worker,
            indices,
            now,
            seconds + max(ahead, 0),
            queued,
            alone,
            not worker.used,
            young,
        )
        self.batches[batch.id] = worker.batches[batch.id] = batch
        call.batches.add(batch)
        worker.used = True
        self._sort(worker)
        budget = min(2 * seconds + 0.05, 1.5 * batch_seconds(self.slots))
        self._out.append(Send(batch.id, call.id, worker.ready, indices, budget))
        return batch

    def _chase(self, batch: BatchState, now: float) -> None:
        age, worker = now - batch.sent, batch.worker
        if batch.kill_at is not None:
            hopeless = all(other.kill_at for other in worker.batches.values())
            if (
                now >= batch.kill_at
                and batch.seen_running
                and hopeless
                and worker.ready.replaceable
            ):
                self._recycle(worker, "it was running a cancelled item", now=True)
                return
        elif batch.recalled or (batch.seen_running and len(batch.indices) == 1):
            return
        elif self._free or (len(batch.indices) > 1 and age > _COLLECT_SECONDS):
            self._recall(batch)
            return
        heapq.heappush(self._timers, (now + min(max(0.05, age / 4), 1.0), batch.id))

    def _recall(self, batch: BatchState) -> None:
        if not batch.recalled:
            batch.recalled = True
            self._out.append(Recall(batch.id))

    def _recycle(
        self, worker: WorkerState, reason: str, now: bool = False, job: bool = False
    ) -> None:
        self._retire(worker)
        self._out.append(RecycleWanted(worker.ready.worker, reason, now, job))

    def _remove(self, batch: BatchState, now: float) -> None:
        worker = batch.worker
        del self.batches[batch.id], worker.batches[batch.id]
        batch.call.batches.remove(batch)
        if not batch.stolen:  # a worker that has begun to steal goes on without waiting again
            worker.idle_since = now
        if batch.alone:
            self._fresh_due = min(self._fresh_due, now)
        self._sort(worker)
        self._out.append(Drop(batch.id))
        self._close_if_done(batch.call)

    def _close_if_done(self, call: CallState) -> None:
        if call.cancelled and not call.batches:
            del self.calls[call.id]
            self._waiting.pop(call, None)
            self._out.append(Closed(call.id))

    # Items.

    def _succeed(self, batch: BatchState, start: int, stop: int) -> None:
        if start == stop:
            return
        call, indices = batch.call, batch.indices[start:stop]
        troubled = [index for index in indices if index in call.history] if call.history else []
        attempts = {
            index: tries + 1 for index in troubled if (tries := call.history.pop(index).attempts)
        }
        call.succeeded, call.deaths_in_a_row = True, 0
        self._finish(call, indices)
        self._out.append(Succeeded(call.id, batch.worker.ready.worker, indices, start, attempts))

    def _judge(
        self, batch: BatchState, position: int, mark: Running | None, death: WorkerEnded
    ) -> None:
        call, ready, index = batch.call, batch.worker.ready, batch.indices[position]
        seconds = mark.seconds if mark else 0.0
        scene = Scene(
            seconds=seconds,
            overdue=bool(mark and mark.overdue),
            seen=mark is not None,
            only=batch.alone
            or (
                ready.threads == 1
                and (mark is not None or (len(batch.worker.batches) == 1 and not batch.queued))
            ),
            fresh=batch.alone or (batch.first and position == 0),
            whole_job=batch.young,
            memory=ready.memory,
            max_memory=self._max_memory,
        )
        history = call.history.setdefault(index, History())
        if failure := judge(death, scene, history):
            self._charge(batch, index, failure, seconds)
        else:
            self._put_back(call, [index], last=death.cause == "killed")

    def _charge(self, batch: BatchState, index: int, failure: Failure, seconds: float) -> None:
        call = batch.call
        if call.cancelled:
            return
        history = call.history.setdefault(index, History())
        history.attempts += 1
        final = history.attempts > call.retries or failure.kind in ("pickle", "walltime")
        self._out.append(
            Failed(
                call.id, batch.worker.ready.worker, index, failure, seconds, history.attempts, final
            )
        )
        if not final:
            self._put_back(call, [index])
            return
        del call.history[index]
        self._finish(call, [index])
        call.deaths_in_a_row = (
            call.deaths_in_a_row + 1 if failure.kind in ("crash", "memory") else 0
        )
        limit = _ENDLESS_DEATHS if call.succeeded else HOPELESS_DEATHS
        if call.deaths_in_a_row >= limit and call.unfinished + call.unread:
            self._out.append(GiveUp(call.id, call.deaths_in_a_row))

    def _finish(self, call: CallState, indices: list[int]) -> None:
        call.backlog.finished(indices)
        call.unfinished = max(0, call.unfinished - len(indices))

    def _put_back(self, call: CallState, indices: list[int], last: bool = False) -> None:
        if call.cancelled or not indices:
            return
        if call.history:
            needs = {
                i: need
                for i in indices
                if i in call.history and (need := call.history[i].need) != NO_NEED
            }
            for index, need in needs.items():
                self._needy.setdefault(need, deque()).append((call, index))
            indices = [index for index in indices if index not in needs]
        (call.backlog.add if last else call.backlog.put_back)(indices)
        self._waiting[call] = None

    # Which worker can take what.

    def _sort(self, worker: WorkerState) -> None:
        self._free.pop(worker, None)
        self._roomy.pop(worker, None)
        if worker.leaving or any(batch.alone for batch in worker.batches.values()):
            return
        if len(worker.batches) < worker.ready.threads or self._in_process:
            self._free[worker] = None
        elif len(worker.batches) < 2 * worker.ready.threads:
            self._roomy[worker] = None

    def _retire(self, worker: WorkerState) -> None:
        if not worker.leaving:
            worker.leaving = True
            self._slots -= worker.ready.threads
            self._takers.pop(worker.ready.worker, None)
            self._homes.update(self._takers)
            self._sort(worker)

    def _prefetches(self, call: CallState) -> bool:
        """A second batch on the worker hides the round trip, but may wait behind a slow item."""
        plenty = len(call.backlog) + call.unread > self.slots
        return plenty and call.pace.seconds is not None and call.pace.longest < _PREFETCH_SECONDS

    def _is_reserved(self, worker: WorkerState) -> bool:
        return 0 < self._memory < worker.ready.memory and self._max_memory > 0

    def _has_memory(self, worker: WorkerState, need: Need) -> bool:
        return worker.ready.memory >= need.memory if need.memory else not self._is_reserved(worker)

    def _suits(self, worker: WorkerState, need: Need, now: float) -> bool:
        return self._has_memory(worker, need) and self._fits(worker, need.seconds, now)

    def _is_young(self, worker: WorkerState, now: float) -> bool:
        deadline = worker.ready.deadline
        return deadline is not None and now - worker.born <= max(1.0, (deadline - worker.born) / 20)

    def _fits(self, worker: WorkerState, seconds: float, now: float) -> bool:
        """A job that has just begun takes anything, since no other would offer more."""
        deadline = worker.ready.deadline
        if deadline is None or self._is_young(worker, now):
            return True
        return now + seconds < deadline - drain_margin(deadline - worker.born) / 2

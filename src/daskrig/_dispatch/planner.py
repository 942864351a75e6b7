"""Decide which items go to which worker, and when to take them back.

There is no I/O and no clock here. Tell the planner what happened, then carry out its commands.
"""

import heapq
import math
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import count, islice
from operator import attrgetter

from daskrig._dispatch.backlog import Backlog, LabelledBacklog
from daskrig._dispatch.batch_size import batch_seconds
from daskrig._dispatch.blame import Need
from daskrig._dispatch.item_tracker import ItemTracker
from daskrig._dispatch.state import (
    BatchState,
    CallState,
    Closed,
    Command,
    Drop,
    Recall,
    Send,
    WorkerState,
)
from daskrig._dispatch.worker_table import WorkerTable, has_time, has_time_for, is_young
from daskrig._events import RecycleWanted, Running, WorkerEnded
from daskrig._worker.batch_protocol import Report

_COLLECT_SECONDS = 0.7  # finished results wait no longer than this behind a slow item
_CANCEL_SECONDS = 1.0  # for a cancelled item to finish before its worker is killed
_STEAL_SECONDS = 0.5  # a worker idles this long before it takes labels that are warm elsewhere
_FRESH_SECONDS = 2.0  # suspects wait this long for a fresh worker before one is recycled
_PREFETCH_SECONDS = 2.0  # longer items gain nothing from waiting on the worker
_BRIEF_SECONDS = 0.005  # even the last items gain more by waiting there than they could lose
_WORTH_SHARING_SECONDS = 0.1
_MOST_COMPARED = 32  # Each of thousands of workers ends up free, and mustn't look at all batches.
_GUESS_SECONDS = 0.3  # for an item, before any has finished


class Planner:
    def __init__(
        self, *, memory: int = 0, max_memory: int = 0, first_id: int = 1, in_process: bool = False
    ) -> None:
        self.calls: dict[int, CallState] = {}
        self.batches: dict[int, BatchState] = {}
        self.table = WorkerTable(memory, max_memory, in_process)
        self.wanted_slots = 1
        self._in_process = in_process
        self._ids = count(first_id)
        self.out: list[Command] = []  # until `commands` takes them
        self._items = ItemTracker(self.out, max_memory)
        self._timers: list[tuple[float, int]] = []
        self._fresh_due = 0.0

    @property
    def slots(self) -> int:
        return 1 if self._in_process else max(self.table.slots, self.wanted_slots, 1)

    @property
    def next_due(self) -> float:
        """When a batch may next be late."""
        return self._timers[0][0] if self._timers else math.inf

    @property
    def has_waiting(self) -> bool:
        """Whether a worker that has become free may be given something."""
        return bool(self._items.waiting or self._items.needy)

    @property
    def has_postponed(self) -> bool:
        return any(call.postponed for call in self.calls.values())

    @property
    def has_work(self) -> bool:
        """Whether any item is running, or could run in this job of the driver's."""
        return any(call.unfinished > call.postponed for call in self.calls.values())

    def driver_ends_in(self, seconds: float) -> None:
        self._items.driver_left = seconds

    def commands(self) -> list[Command]:
        out = self.out.copy()
        self.out.clear()
        return out

    def open(self, id: int, now: float, *, labelled: bool = False) -> CallState:
        backlog = LabelledBacklog(self.table.homes) if labelled else Backlog()
        self.calls[id] = call = CallState(id, backlog, now)
        return call

    def add(
        self, call: CallState, indices: Sequence[int], labels: list[Hashable] | None = None
    ) -> None:
        call.backlog.add(indices, labels)
        call.unfinished += len(indices)
        self._items.waiting[call] = None

    def pause(self, call: CallState, paused: bool) -> None:
        call.paused = paused
        self._items.waiting[call] = None

    def cancel(self, call: CallState, now: float) -> None:
        call.cancelled = True
        call.unfinished = 0
        call.postponed = 0
        call.unread = 0
        call.history.clear()
        for batch in call.batches:
            batch.kill_at = now + _CANCEL_SECONDS
            heapq.heappush(self._timers, (batch.kill_at, batch.id))
            self._recall(batch)
        self._items.drop(call)
        self._close_if_done(call)

    def demand(self) -> tuple[int, dict[int, int]]:
        """The threads that could be kept busy, and the items that need each larger memory size."""
        larger: Counter[int] = Counter()
        slots = 0
        for call in self.calls.values():
            sizes = [entry.need.memory for entry in call.history.values() if entry.need.memory]
            larger.update(sizes)
            items = max(0, call.unfinished - call.postponed + call.unread - len(sizes))
            seconds = math.ceil(items * (call.sizer.seconds or 1))  # one thread for each
            slots += min(items, max(seconds, len(call.batches) // 2))
        return slots, dict(larger)

    def worker_leaving(self, name: str) -> None:
        if worker := self.table.workers.get(name):
            self.table.retire(worker)

    def worker_draining(self, name: str) -> None:
        self.worker_leaving(name)
        if worker := self.table.workers.get(name):
            for batch in worker.batches.values():
                self._recall(batch)

    def worker_sampled(self, running: tuple[Running, ...]) -> None:
        for item in running:
            if batch := self.batches.get(item.batch):
                batch.seen_running = True

    def worker_ended(self, death: WorkerEnded, now: float) -> None:
        if worker := self.table.workers.pop(death.worker, None):
            self.table.retire(worker)
            self._fresh_due = now + _FRESH_SECONDS
            for batch in worker.batches.values():
                self._items.recover(batch, death)
            for batch in list(worker.batches.values()):
                self._remove(batch, now)

    def submitted(self, id: int, now: float) -> None:
        """The batch and its function are on their way to the worker."""
        if batch := self.batches.get(id):
            batch.sent = now
            allowed = 0 if batch.worker.occupied else 1.5 * batch.expected + batch.call.patience
            heapq.heappush(self._timers, (now + allowed, id))

    def occupied(self, id: int) -> None:
        """The batch could not begin, because work that is not this planner's holds its worker."""
        if (batch := self.batches.get(id)) and not batch.queued:
            batch.worker.occupied = True

    def reported(self, id: int, report: Report, now: float) -> None:
        if (batch := self.batches.get(id)) is None:
            return
        # One that began nothing may be stuck, as in its setup, so the others are tried first.
        batch.worker.answered = now if report.values else -math.inf
        if report.end:
            batch.worker.occupied = False
        elif report.final and batch.recalled and not (batch.queued or batch.worker.occupied):
            batch.call.patience = min(2 * batch.call.patience + 0.1, 60.0)
        self._items.collect(batch, report)
        batch.seen_running = True
        if batch.done == len(batch.indices):
            if batch.alone:  # the next suspect needs this worker replaced
                self._fresh_due = now
            self._remove(batch, now)
            if report.values and batch.worker in self.table.free:
                self._share_out(batch.call)

    def plan(self, now: float) -> None:
        """Fill the workers, and chase what is late."""
        waiting = self._items.waiting
        table = self.table
        if self._items.needy:
            self._place_needy(now)
        for worker in self._free_workers() if waiting else ():
            while worker in table.free and self._fill(worker, now):
                pass
            if not waiting:
                break
        while self._timers and self._timers[0][0] <= now:
            if batch := self.batches.get(heapq.heappop(self._timers)[1]):
                self._chase(batch, now)
        for worker in list(table.roomy) if self._prefetches() else ():
            if not (worker.occupied or any(batch.recalled for batch in worker.batches.values())):
                self._fill(worker, now)
            if not self._prefetches():
                break

    def _free_workers(self) -> list[WorkerState]:
        """The one that finished last is the quickest to answer. But new labels are spread out."""
        workers = list(self.table.free)  # The first has been free for longest.
        if type(next(iter(self._items.waiting)).backlog) is not LabelledBacklog:
            workers.sort(key=attrgetter("answered"), reverse=True)
        return sorted(workers, key=attrgetter("occupied"))

    def _prefetches(self) -> bool:
        """A second batch on a worker hides the round trip, but may wait behind a slow item."""
        if (call := next(iter(self._items.waiting), None)) is None:
            return False
        left = len(call.backlog) + call.unread
        sizer = call.sizer
        plenty = left > self.slots and left * (sizer.seconds or 0) > batch_seconds(self.slots) / 4
        is_brief = sizer.seconds is not None and sizer.longest < _BRIEF_SECONDS
        return is_brief or (plenty and sizer.longest < _PREFETCH_SECONDS)

    def _fill(self, worker: WorkerState, now: float) -> bool:
        """Send a batch of the first call that can use this worker. Calls take turns."""
        waiting = self._items.waiting
        ready = worker.ready
        must_empty = not ready.replaceable and any(need.alone for need in self._items.needy)
        if must_empty or self.table.is_reserved(worker):
            return False
        queued = worker not in self.table.free
        too_late = False
        for _ in range(len(waiting)):
            call = next(iter(waiting))
            if call.cancelled or call.paused or not (call.backlog or call.pieces):
                del waiting[call]
                continue
            if queued and not self._prefetches():
                return False
            waiting.move_to_end(call)
            if (call.needs_guard and not ready.guarded) or (self._in_process and call.batches):
                continue
            if not has_time(worker, call.sizer.longest * (2.4 if queued else 1.2), now):
                too_late = True
                continue
            left = len(call.backlog)
            size = call.sizer.next_batch(self.slots, left + call.unread, call.unfinished - left)
            indices: Sequence[int]
            if call.pieces:
                indices = call.pieces.popleft()
            elif (indices := call.backlog.take(ready.worker, size)) and call.aligns:
                indices = _aligned(call, indices)
            if indices:
                self._send(call, worker, indices, now)
                if not (call.backlog or call.pieces):
                    del waiting[call]
                return True
            idled = now - max(worker.idle_since, call.opened) >= _STEAL_SECONDS
            if not queued and (idled or call.steals_at_once):
                self._send(call, worker, call.backlog.steal(size), now).stolen = True
                return True
        if too_late and not worker.batches:
            self._recycle(worker, "too little of its walltime is left for an item", job=True)
        return False

    def _place_needy(self, now: float) -> None:
        due = now >= self._fresh_due
        for need, items in list(self._items.needy.items()):
            for worker in list(self.table.free):
                if items and self.table.suits(worker, need, now):
                    call, index = items.popleft()
                    self._send(call, worker, [index], now, need.alone)
            if not items:
                del self._items.needy[need]
            elif due:
                self._make_room_for(need, len(items), now)

    def _make_room_for(self, need: Need, items: int, now: float) -> None:
        self._fresh_due = now + _FRESH_SECONDS
        able = [w for w in self.table.workers.values() if self.table.has_memory(w, need)]
        wanted = items - sum(worker.leaving and not worker.batches for worker in able)
        able = [worker for worker in able if worker.ready.replaceable and not worker.leaving]
        for worker in heapq.nsmallest(wanted, able, key=lambda worker: len(worker.batches)):
            if not has_time_for(worker, need, now):
                if not worker.batches:
                    self._recycle(worker, "an item needs a whole walltime", job=True)
            elif need.alone and not any(batch.alone for batch in worker.batches.values()):
                self._recycle(worker, "an item is to be tried alone on a fresh worker")

    def _send(
        self,
        call: CallState,
        worker: WorkerState,
        indices: Sequence[int],
        now: float,
        alone: bool = False,
    ) -> BatchState:
        queued = len(worker.batches) >= worker.ready.threads
        seconds = len(indices) * (call.sizer.seconds or _GUESS_SECONDS)
        ahead = [other.sent + other.expected - now for other in worker.batches.values() if queued]
        batch = BatchState(
            next(self._ids),
            call,
            worker,
            indices,
            sent=now,
            expected=seconds + max([0, *ahead]),
            queued=queued,
            alone=alone,
            first=not worker.used,
            young=is_young(worker, now),
        )
        self.batches[batch.id] = worker.batches[batch.id] = batch
        call.batches.add(batch)
        worker.used = True
        self.table.update(worker)
        budget = min(2 * seconds + 0.05, 1.5 * batch_seconds(self.slots))
        self.out.append(Send(batch.id, call.id, worker.ready, indices, budget))
        return batch

    def _chase(self, batch: BatchState, now: float) -> None:
        age = now - batch.sent
        worker = batch.worker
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
        elif self._could_run_elsewhere(age) or (len(batch.indices) > 1 and age > _COLLECT_SECONDS):
            self._recall(batch)
            return
        heapq.heappush(self._timers, (now + min(max(0.05, age / 4), 1.0), batch.id))

    def _share_out(self, call: CallState) -> None:
        """A thread has become free. If it has nothing to take, take back the longest batch.

        That batch need not be late: after a few slow items, much time is allowed for every one.
        """
        if call.backlog or call.pieces or call.unread or type(call.backlog) is LabelledBacklog:
            return
        some = islice(call.batches, _MOST_COMPARED)
        divisible = [batch for batch in some if len(batch.indices) > 1 and not batch.recalled]
        longest = max(divisible, key=attrgetter("expected"), default=None)
        if longest and longest.expected > _WORTH_SHARING_SECONDS:
            self._recall(longest)

    def _could_run_elsewhere(self, age: float) -> bool:
        """A worker that was occupied may be free by now, but is tried only now and then."""
        return any(age > _COLLECT_SECONDS or not worker.occupied for worker in self.table.free)

    def _recall(self, batch: BatchState) -> None:
        if not batch.recalled:
            batch.recalled = True
            self.out.append(Recall(batch.id))

    def _recycle(
        self, worker: WorkerState, reason: str, now: bool = False, job: bool = False
    ) -> None:
        self.table.retire(worker)
        self.out.append(RecycleWanted(worker.ready.worker, reason, now, job))

    def _remove(self, batch: BatchState, now: float) -> None:
        worker = batch.worker
        del self.batches[batch.id], worker.batches[batch.id]
        batch.call.batches.remove(batch)
        if not batch.stolen:  # a worker that has begun to steal goes on without waiting again
            worker.idle_since = now
        self.table.update(worker)
        self.out.append(Drop(batch.id))
        self._close_if_done(batch.call)

    def _close_if_done(self, call: CallState) -> None:
        if call.cancelled and not call.batches:
            del self.calls[call.id]
            self.out.append(Closed(call.id))


def _aligned(call: CallState, indices: Sequence[int]) -> Sequence[int]:
    """Keep one whole part of a reduction's tree, so that the batch returns a single result."""
    count = 1 << (len(indices).bit_length() - 1)
    count = min(count, indices[0] & -indices[0] or count)
    call.backlog.put_back(indices[count:])
    return indices[:count]

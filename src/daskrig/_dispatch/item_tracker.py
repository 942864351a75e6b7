"""The planner's account of the items: which have ended, and which wait to be run again."""

import math
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import replace

from daskrig._dispatch.blame import (
    NO_NEED,
    SUSPECT_REQUEUES,
    ItemHistory,
    Need,
    RequeueScene,
    Scene,
    judge,
    judge_requeue,
    requeue_detail,
)
from daskrig._dispatch.state import (
    BatchState,
    CallState,
    Command,
    Excused,
    Failed,
    GiveUp,
    Succeeded,
)
from daskrig._events import Notice, Running, WorkerEnded
from daskrig._worker.batch_protocol import Report
from daskrig._worker.exceptions import Failure, Requeued
from daskrig._worker.folding import InCombine
from daskrig._worker.marker import COMBINING

_HOPELESS_DEATHS = 16  # in a row, when no item has succeeded
_ENDLESS_DEATHS = 1000  # in a row, otherwise
_PIECES = 8
_LAST_SECONDS = 10.0  # of a driver's job: too few to start a worker in


class ItemTracker:
    def __init__(self, out: list[Command], max_memory: int) -> None:
        self.driver_left = math.inf  # seconds, in a submitted run
        self.waiting: OrderedDict[CallState, None] = OrderedDict()  # calls with items to send
        self.needy: dict[Need, deque[tuple[CallState, int]]] = {}
        self._out = out
        self._max_memory = max_memory

    def collect(self, batch: BatchState, report: Report) -> None:
        """Take the results that are new, and the items that were handed back."""
        start = batch.done
        stop = len(report.values)
        if stop > start:
            batch.call.sizer.observe(report.seconds[start:], report.size * (stop - start) // stop)
            for at in sorted(at for at in report.failures if at >= start):
                self._succeed(batch, start, at)
                failure = report.failures[at]
                if isinstance(failure, Requeued):
                    self._requeue(batch, batch.indices[at], failure, report.seconds[at])
                else:
                    self._charge(batch, batch.indices[at], failure, report.seconds[at])
                start = at + 1
            self._succeed(batch, start, stop)
            batch.done = stop
        end = max(report.end, batch.done)
        self._put_back(batch.call, batch.indices[end:])
        batch.indices = batch.indices[:end]

    def recover(self, batch: BatchState, death: WorkerEnded) -> None:
        """Settle the items of a batch whose worker has ended."""
        call = batch.call
        rest = list(batch.indices[batch.done :])
        if call.cancelled:
            return
        mark = next((item for item in death.running or () if item.batch == batch.id), None)
        in_combine = bool(mark and mark.position <= COMBINING)
        if mark and in_combine:
            mark = replace(mark, position=COMBINING - mark.position)
        # A worker can also die between items, of a batch that it is loading or a result it sends.
        suspect = death.cause in ("crash", "memory", "lost") and not death.running
        suspect = suspect or (death.cause == "killed" and death.running is None)
        if mark and batch.done <= mark.position < len(batch.indices):
            del rest[mark.position - batch.done]
            self._put_back(call, rest)
            self._judge(batch, mark.position, mark, death, in_combine)
        elif suspect and len(rest) == 1:
            self._judge(batch, batch.done, None, death)
        elif suspect:
            step = -(-len(rest) // _PIECES)
            call.pieces.extend(rest[at : at + step] for at in range(0, len(rest), step))
            self.waiting[call] = None
        else:
            self._put_back(call, rest)

    def drop(self, call: CallState) -> None:
        self.waiting.pop(call, None)
        for need, items in self.needy.items():
            self.needy[need] = deque(entry for entry in items if entry[0] is not call)

    def _succeed(self, batch: BatchState, start: int, stop: int) -> None:
        if start == stop:
            return
        call = batch.call
        indices = batch.indices[start:stop]
        troubled = [index for index in indices if index in call.history] if call.history else []
        charged = {index: call.history.pop(index).attempts for index in troubled}
        attempts = {index: tries + 1 for index, tries in charged.items() if tries}
        call.succeeded = True
        call.deaths_in_a_row = 0
        self._finish(call, indices)
        self._out.append(Succeeded(call.id, batch.worker.ready.worker, indices, start, attempts))

    def _judge(
        self,
        batch: BatchState,
        position: int,
        mark: Running | None,
        death: WorkerEnded,
        in_combine: bool = False,
    ) -> None:
        call = batch.call
        ready = batch.worker.ready
        index = batch.indices[position]
        its_turn = mark is not None or next(iter(batch.worker.batches)) == batch.id
        seconds = mark.seconds if mark else 0.0
        others = [item.seconds for item in death.running or () if item.batch != batch.id]
        scene = Scene(
            seconds=seconds,
            overdue=bool(mark and mark.overdue),
            crowded=not batch.alone and any(other >= seconds / 2 for other in others),
            seen=mark is not None,
            only=batch.alone or (ready.threads == 1 and its_turn),
            fresh=batch.alone or (batch.first and position == 0),
            whole_job=batch.young,
            memory=ready.memory,
            max_memory=self._max_memory,
        )
        if death.cause == "walltime" and self.driver_left < _LAST_SECONDS:
            self._postpone(call, index, death.cause, seconds)
        elif failure := judge(death, scene, call.history.setdefault(index, ItemHistory())):
            if in_combine:
                failure = InCombine(**vars(failure))
            self._charge(batch, index, failure, scene.seconds)
        else:
            self._out.append(Excused(call.id, index, death.cause, call.history[index].need))
            # At the back, or whoever is killing workers would find the same item running again.
            self._put_back(call, [index], last=death.cause == "killed")

    def _requeue(self, batch: BatchState, index: int, requeued: Requeued, seconds: float) -> None:
        call = batch.call
        worker = batch.worker
        if call.cancelled:
            return
        # It is owed twice the time that it had, and no worker outlasts the driver.
        if self.driver_left < 2 * requeued.time_left + _LAST_SECONDS < math.inf:
            self._postpone(call, index, "requeue", seconds)
            return
        span = (worker.ready.deadline or math.inf) - worker.born
        scene = RequeueScene(seconds, requeued.time_left, worker.born, span, batch.young)
        history = call.history.setdefault(index, ItemHistory())
        if failure := judge_requeue(scene, history):
            self._charge(batch, index, failure, seconds)
            return
        if history.early_requeues == SUSPECT_REQUEUES and not call.warned_of_requeues:
            call.warned_of_requeues = True
            text = (
                f"Item {index} has raised Requeue early {SUSPECT_REQUEUES} times in a row, "
                f"{requeue_detail(scene)}. It is run again, but check that it gets on."
            )
            self._out.append(Notice(text))
        self._out.append(Excused(call.id, index, "requeue", history.need, seconds))
        self._put_back(call, [index])

    def _postpone(self, call: CallState, index: int, cause: str, seconds: float) -> None:
        """Leave it unfinished, for the driver's next job."""
        call.postponed += 1
        call.history.pop(index, None)
        self._out.append(Excused(call.id, index, cause, NO_NEED, seconds))

    def _charge(self, batch: BatchState, index: int, failure: Failure, seconds: float) -> None:
        call = batch.call
        worker = batch.worker.ready.worker
        if call.cancelled:
            return
        history = call.history.setdefault(index, ItemHistory())
        history.attempts += 1
        final = history.attempts > call.retries or failure.kind in ("pickle", "walltime")
        self._out.append(Failed(call.id, worker, index, failure, seconds, history.attempts, final))
        if not final:
            self._put_back(call, [index])
            return
        del call.history[index]
        self._finish(call, [index])
        deadly = failure.kind in ("crash", "memory")
        call.deaths_in_a_row = call.deaths_in_a_row + 1 if deadly else 0
        limit = _ENDLESS_DEATHS if call.succeeded else _HOPELESS_DEATHS
        if call.deaths_in_a_row >= limit and call.unfinished + call.unread:
            self._out.append(GiveUp(call.id, call.deaths_in_a_row))

    def _finish(self, call: CallState, indices: Sequence[int]) -> None:
        call.backlog.finished(indices)
        call.unfinished = max(0, call.unfinished - len(indices))

    def _put_back(self, call: CallState, indices: Sequence[int], last: bool = False) -> None:
        if call.cancelled or not indices:
            return
        if call.history:
            ordinary = []
            for index in indices:
                if index in call.history and (need := call.history[index].need) != NO_NEED:
                    self.needy.setdefault(need, deque()).append((call, index))
                else:
                    ordinary.append(index)
            indices = ordinary
        (call.backlog.add if last else call.backlog.put_back)(indices)
        self.waiting[call] = None

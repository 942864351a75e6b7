"""Turns finished and failed items into lines of the record, within a budget of bytes."""

import heapq
import math
import struct
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from daskrig._events import ItemFailed, ItemsFinished
from daskrig._observe.record import schema
from daskrig._observe.record.schema import Pair, encode

ITEM_BYTES = 12_000_000
TRACEBACK_BYTES = 3_000_000
PLAIN_FAILURE_BYTES = 1_000_000
SLOWEST = 50
_BYTES_PER_DOUBLING = 400_000
_FAILURES_PER_LINE = 5000


class WriteInterval:
    """Says when to write a periodic line.

    The period doubles as bytes are spent, so that the size of the record grows with the logarithm
    of the run's length.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._spent = 0
        self._last = -math.inf

    def is_due(self, now: float) -> bool:
        doublings = min(self._spent // _BYTES_PER_DOUBLING, 30)
        return now - self._last >= self._seconds * (1 << doublings)

    def spend(self, line: str, now: float) -> str:
        self._spent += len(line)
        self._last = now
        return line


def _index_runs(indices: Sequence[int]) -> list[int]:
    """Write 4, 5, 6, 9 as 4, 3, 9, 1: each run's first index and length."""
    first = indices[0]
    # No index comes twice in a batch, so these are quick ways to tell that it is one run.
    is_dense = indices[-1] == first + len(indices) - 1
    if is_dense and (isinstance(indices, range) or sorted(indices) == indices):
        return [first, len(indices)]
    runs = [first, 0]
    for index in indices:
        if index == runs[-2] + runs[-1]:
            runs[-1] += 1
        else:
            runs += (index, 1)
    return runs


def _as_floats(seconds: Sequence[float]) -> bytes:
    if len(seconds) < 200:  # a short run should not have to import NumPy
        return struct.pack(f"<{len(seconds)}f", *seconds)
    import numpy as np

    return np.asarray(seconds, "<f4").tobytes()


class ItemLines:
    """Keeps each item until the budget is spent; then totals, and the slowest of each call."""

    def __init__(self) -> None:
        self._budget = ITEM_BYTES
        # By call, or by worker, what has not been written yet:
        self._lines: dict[int, schema.ItemsLine] = defaultdict(schema.ItemsLine)
        self._totals: dict[int, schema.TotalsLine] = {}
        self._work: dict[str, schema.WorkRow] = {}
        self._slowest: dict[int, list[schema.ItemRow]] = defaultdict(list)  # written or not
        self._interval = WriteInterval(5)

    @property
    def is_exact(self) -> bool:
        return self._budget > 0

    def add(self, call: int, event: ItemsFinished, start: float) -> None:
        if event.indices:
            line = self._lines[call]
            line.workers.append(event.worker)
            line.starts.append(round(start, 4))
            line.sizes.append(len(event.indices))
            line.indices += _index_runs(event.indices)
            line.seconds += _as_floats(event.seconds)
            line.attempts += [Pair(index, count) for index, count in event.attempts.items()]

    def name(self, call: int, index: int, name: str) -> None:
        self._lines[call].names.append(Pair(index, name[:200]))

    def flush(self, now: float, last: bool) -> Iterator[str]:
        for call, line in self._lines.items():
            line.call = call
            if self.is_exact:
                text = encode(line, now)
                self._budget -= len(text)
            if self.is_exact:
                yield text
                continue
            if line.names:
                yield encode(schema.ItemsLine(call, names=line.names), now)
            if line.seconds:
                self._add_to_totals(line)
        self._lines.clear()
        if self._work and (last or self._interval.is_due(now)):
            lines = [*self._totals.values(), schema.WorkLine(list(self._work.values()))]
            self._totals.clear()
            self._work.clear()
            yield self._interval.spend("".join(encode(line, now) for line in lines), now)

    def _add_to_totals(self, line: schema.ItemsLine) -> None:
        from daskrig._observe.record.tables import histogram_of, slowest_of, unpack

        names = list(dict.fromkeys(line.workers))
        items, spans = unpack(line, {name: number for number, name in enumerate(names)})
        for name, (_, start, end, busy) in zip(line.workers, spans.tolist(), strict=True):
            row = self._work.setdefault(name, schema.WorkRow(name, start, end, 0))
            row.start = round(min(row.start, start), 2)
            row.end = round(max(row.end, end), 2)
            row.busy = round(row.busy + busy, 6)

        totals = self._totals.setdefault(line.call, schema.TotalsLine(line.call))
        totals.count += len(items)
        totals.seconds += float(items["seconds"].sum())
        histogram = Counter({pair.key: pair.value for pair in totals.histogram})
        histogram += histogram_of(items["seconds"])
        totals.histogram = [Pair(number, count) for number, count in sorted(histogram.items())]

        new = [
            schema.ItemRow(index, names[worker], round(start, 4), seconds, attempts)
            for index, worker, start, seconds, attempts in slowest_of(items, SLOWEST).tolist()
        ]
        slowest = heapq.nlargest(SLOWEST, self._slowest[line.call] + new, lambda row: row.seconds)
        self._slowest[line.call] = slowest
        unwritten = {*totals.slowest, *new}
        totals.slowest = [row for row in slowest if row in unwritten]


def clip(text: str, length: int) -> str:
    """Shorten in the middle: a traceback's end says the most."""
    half = length // 2
    return text if len(text) <= length else f"{text[:half]}\n[...]\n{text[-half:]}"


def frames(traceback: str) -> str:
    """Reduce a traceback to where it happened, which items with one cause have in common."""
    return "\n".join(line for line in traceback.splitlines() if line.lstrip().startswith('File "'))


class FailureLines:
    """Keeps every failure. A traceback is written once; a flood of failures is compressed."""

    def __init__(self) -> None:
        self._rows: list[schema.FailureRow] = []
        self._new_tracebacks: list[str] = []
        self._id_by_text: dict[str, int] = {"": 0}
        self._id_by_frames: dict[str, int] = {}
        self._traceback_budget = TRACEBACK_BYTES
        self._plain_budget = PLAIN_FAILURE_BYTES
        self._written_at = 0.0

    def add(self, call: int, event: ItemFailed, now: float) -> None:
        traceback = self._traceback_id(clip(event.traceback, 16_000), now)
        times = {"end": round(now, 3), "seconds": round(max(event.seconds, 0), 6)}
        row = schema.from_event(schema.FailureRow, event, call=call, traceback=traceback, **times)
        self._rows.append(row)

    def _traceback_id(self, text: str, now: float) -> int:
        if text in self._id_by_text:
            return self._id_by_text[text]
        where = frames(text)
        # The second half of the budget is for causes that haven't been seen yet.
        reserved = TRACEBACK_BYTES / 2 if where in self._id_by_frames else 0
        if self._traceback_budget < reserved:
            return self._id_by_frames.get(where, 0)
        number = len(self._id_by_text)
        self._id_by_text[text] = number
        self._id_by_frames.setdefault(where, number)
        self._new_tracebacks.append(encode(schema.TracebackLine(number, text), now))
        self._traceback_budget -= len(self._new_tracebacks[-1])
        return number

    def flush(self, now: float, last: bool) -> Iterator[str]:
        yield from self._new_tracebacks
        self._new_tracebacks.clear()
        # Once there are many, wait for enough of them to compress well.
        can_wait = not last and len(self._rows) < 500 and now < self._written_at + 60
        if self._plain_budget < 0 and can_wait:
            return
        for at in range(0, len(self._rows), _FAILURES_PER_LINE):
            text = encode(schema.FailuresLine(self._rows[at : at + _FAILURES_PER_LINE]), now)
            self._plain_budget -= len(text)
            if self._plain_budget < 0:
                text = encode(schema.PackedLine(zlib.compress(text.encode(), 4)), now)
            yield text
        self._rows.clear()
        self._written_at = now

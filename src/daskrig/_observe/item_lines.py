"""Turns finished and failed items into lines of the record, within a budget of bytes."""

import heapq
import math
import struct
import zlib
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from daskrig._events import ItemFailed
from daskrig._observe import schema
from daskrig._observe.schema import encode

ITEM_BYTES = 12_000_000
TRACEBACK_BYTES = 3_000_000
PLAIN_FAILURE_BYTES = 1_000_000
SLOWEST = 50
_BYTES_PER_DOUBLING = 400_000


class Pace:
    """Says when to write a periodic line. The period doubles as bytes are spent, so that the
    size of the record grows with the logarithm of the run's length."""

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


def index_runs(indices: Sequence[int]) -> list[int]:
    """Write 4, 5, 6, 9 as 4, 3, 9, 1: each run's first index and length."""
    first, count = indices[0], len(indices)
    if indices[-1] == first + count - 1 and list(indices) == list(range(first, first + count)):
        return [first, count]
    runs = [first, 0]
    for index in indices:
        if index == runs[-2] + runs[-1]:
            runs[-1] += 1
        else:
            runs += (index, 1)
    return runs


def time_bin(seconds: float) -> int:
    return int(schema.BINS_PER_DECADE * math.log10(max(seconds / schema.SHORTEST, 1)))


@dataclass
class _Totals:
    count: int = 0
    seconds: float = 0.0
    histogram: Counter[int] = field(default_factory=Counter)
    slowest: list[tuple[float, int, str, float, int]] = field(default_factory=list)  # a heap
    written: set[int] = field(default_factory=set)


class ItemLines:
    """Keeps each item until the budget is spent; then totals, and the slowest of each call."""

    def __init__(self) -> None:
        self._budget = ITEM_BYTES
        self._exact: dict[int, schema.ItemsLine] = {}
        self._seconds: dict[int, bytearray] = defaultdict(bytearray)
        self._totals: dict[int, _Totals] = {}
        self._work: dict[str, tuple[str, float, float, float]] = {}
        self._pace = Pace(5)

    @property
    def is_exact(self) -> bool:
        return self._budget > 0

    def add(
        self,
        call: int,
        worker: str,
        indices: Sequence[int],
        start: float,
        seconds: Sequence[float],
        attempts: Mapping[int, int],
    ) -> None:
        if not indices:
            return
        if self.is_exact:
            runs = index_runs(indices)
            self._budget -= 16 * len(seconds) // 3 + len(worker) + 5 * len(runs) + 17
            self._budget -= 12 * len(attempts)
            line = self._line(call)
            line["workers"].append(worker)
            line["starts"].append(round(start, 4))
            line["sizes"].append(len(indices))
            line["indices"] += runs
            line["attempts"] += attempts.items()
            self._seconds[call] += struct.pack(f"<{len(seconds)}f", *seconds)
            return
        total = sum(seconds)
        self._sum_up(call, worker, indices, start, seconds, attempts, total)
        _, since, until, busy = self._work.get(worker, (worker, start, 0, 0))
        self._work[worker] = (worker, min(since, start), max(until, start + total), busy + total)

    def name(self, call: int, index: int, name: str) -> None:
        self._budget -= len(name) + 12
        self._line(call)["names"].append((index, name[:200]))

    def _line(self, call: int) -> schema.ItemsLine:
        if call not in self._exact:
            self._budget -= 110
            self._exact[call] = schema.ItemsLine(
                call=call,
                workers=[],
                starts=[],
                sizes=[],
                indices=[],
                seconds="",
                attempts=[],
                names=[],
            )
        return self._exact[call]

    def _sum_up(
        self,
        call: int,
        worker: str,
        indices: Sequence[int],
        start: float,
        seconds: Sequence[float],
        attempts: Mapping[int, int],
        total: float,
    ) -> None:
        totals = self._totals.get(call) or self._totals.setdefault(call, _Totals())
        totals.count += len(seconds)
        totals.seconds += total
        if len(seconds) <= SLOWEST:
            totals.histogram.update(map(time_bin, seconds))
            candidates = [(at, start + sum(seconds[:at])) for at in range(len(seconds))]
        else:
            import numpy as np

            times = np.asarray(seconds, dtype=float)
            decades = np.log10(np.maximum(times / schema.SHORTEST, 1))
            counts = np.bincount((schema.BINS_PER_DECADE * decades).astype(int))
            totals.histogram.update({at: n for at, n in enumerate(counts.tolist()) if n})
            longest = np.argpartition(times, -SLOWEST)[-SLOWEST:]
            starts = start + (times.cumsum() - times)[longest]
            candidates = list(zip(longest.tolist(), starts.tolist(), strict=True))
        for at, began in candidates:
            entry = (seconds[at], indices[at], worker, began, attempts.get(indices[at], 1))
            push = heapq.heappush if len(totals.slowest) < SLOWEST else heapq.heappushpop
            push(totals.slowest, entry)

    def flush(self, now: float, last: bool) -> Iterator[str]:
        exact, self._exact = self._exact, {}
        for call, line in exact.items():
            line["seconds"] = b64encode(self._seconds.pop(call, b"")).decode()
            yield encode("items", now, {name: value for name, value in line.items() if value})
        if self._work and (last or self._pace.is_due(now)):
            yield self._pace.spend("".join(self._sums(now)), now)

    def _sums(self, now: float) -> Iterator[str]:
        for call, totals in self._totals.items():
            if not totals.count:
                continue
            line = schema.TotalsLine(
                call=call,
                count=totals.count,
                seconds=totals.seconds,
                histogram=sorted(totals.histogram.items()),
                slowest=[
                    (index, worker, round(start, 4), seconds, attempts)
                    for seconds, index, worker, start, attempts in totals.slowest
                    if index not in totals.written
                ],
            )
            yield encode("totals", now, line)
            written = {entry[1] for entry in totals.slowest}
            self._totals[call] = _Totals(slowest=totals.slowest, written=written)
        work, self._work = self._work.values(), {}
        rows = [(w, round(a, 2), round(b, 2), round(busy, 3)) for w, a, b, busy in work]
        yield encode("work", now, schema.WorkLine(rows=rows))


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
        self._line = schema.FailuresLine(rows=[])
        self._new: list[str] = []
        self._by_text: dict[str, int] = {"": 0}
        self._by_frames: dict[str, int] = {}
        self._traceback_budget = TRACEBACK_BYTES
        self._plain_budget = PLAIN_FAILURE_BYTES
        self._written_at = 0.0

    def add(self, call: int, event: ItemFailed, now: float) -> None:
        traceback = self._traceback(clip(event.traceback, 16_000), now)
        what = (call, event.index, event.item[:200], event.kind, event.message[:500], traceback)
        when = (round(now, 3), round(max(event.seconds, 0), 6), event.attempt, event.final)
        self._line["rows"].append((*what, event.worker, *when))

    def _traceback(self, text: str, now: float) -> int:
        if text in self._by_text:
            return self._by_text[text]
        where = frames(text)
        # The second half of the budget is for causes that haven't been seen yet.
        if self._traceback_budget < (TRACEBACK_BYTES / 2 if where in self._by_frames else 0):
            return self._by_frames.get(where, 0)
        number = self._by_text[text] = len(self._by_text)
        self._by_frames.setdefault(where, number)
        self._new.append(encode("traceback", now, schema.TracebackLine(id=number, text=text)))
        self._traceback_budget -= len(self._new[-1])
        return number

    def flush(self, now: float, last: bool) -> Iterator[str]:
        yield from self._new
        self._new = []
        rows = self._line["rows"]
        # Once there are many, wait for enough of them to compress well.
        if self._plain_budget < 0 and not last and len(rows) < 500 and now < self._written_at + 60:
            return
        self._line, self._written_at = schema.FailuresLine(rows=[]), now
        for at in range(0, len(rows), 5000):
            line = encode("failures", now, schema.FailuresLine(rows=rows[at : at + 5000]))
            self._plain_budget -= len(line)
            if self._plain_budget < 0:
                data = b64encode(zlib.compress(line.encode(), 4)).decode()
                line = encode("packed", now, schema.PackedLine(data=data))
            yield line

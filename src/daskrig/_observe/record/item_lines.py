"""Turns finished and failed items into lines of the record, within a budget of bytes."""

import heapq
import math
import struct
import zlib
from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import Any

from daskrig._events import ItemFailed, ItemsFinished
from daskrig._observe.record import schema
from daskrig._observe.record.schema import encode

ITEM_BYTES = 12_000_000
TRACEBACK_BYTES = 3_000_000
PLAIN_FAILURE_BYTES = 1_000_000
SLOWEST = 50
_BYTES_PER_DOUBLING = 400_000


class WriteInterval:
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
    # No index comes twice in a batch, so these are quick ways to tell that it is one run.
    is_dense = indices[-1] == first + count - 1
    if is_dense and (isinstance(indices, range) or sorted(indices) == indices):
        return [first, count]
    runs = [first, 0]
    for index in indices:
        if index == runs[-2] + runs[-1]:
            runs[-1] += 1
        else:
            runs += (index, 1)
    return runs


def _as_floats(seconds: Sequence[float]) -> bytes:
    if len(seconds) < 200:
        return struct.pack(f"<{len(seconds)}f", *seconds)
    import numpy as np

    return np.asarray(seconds, "<f4").tobytes()


class ItemLines:
    """Keeps each item until the budget is spent; then totals, and the slowest of each call."""

    def __init__(self) -> None:
        self._budget = ITEM_BYTES
        self._lines: dict[int, dict[str, Any]] = defaultdict(lambda: defaultdict(list))
        self._seconds: dict[int, bytearray] = defaultdict(bytearray)
        self._totals: dict[int, schema.TotalsLine] = {}
        self._slowest: dict[int, list[tuple[int, str, float, float, int]]] = defaultdict(list)
        self._work: dict[str, tuple[str, float, float, float]] = {}
        self._pace = WriteInterval(5)

    @property
    def is_exact(self) -> bool:
        return self._budget > 0

    def add(self, call: int, event: ItemsFinished, start: float) -> None:
        if event.indices:
            line = self._lines[call]
            line["workers"].append(event.worker)
            line["starts"].append(round(start, 4))
            line["sizes"].append(len(event.indices))
            line["indices"] += index_runs(event.indices)
            if event.attempts:
                line["attempts"] += event.attempts.items()
            self._seconds[call] += _as_floats(event.seconds)

    def name(self, call: int, index: int, name: str) -> None:
        self._lines[call]["names"].append((index, name[:200]))

    def flush(self, now: float, last: bool) -> Iterator[str]:
        for call in list(self._lines):
            line, seconds = self._lines.pop(call), self._seconds.pop(call, bytearray())
            if self.is_exact:
                fields = {"call": call, **line, "seconds": b64encode(seconds).decode()}
                self._budget -= len(text := encode("items", now, fields))
                if self.is_exact:
                    yield text
                    continue
            if line["names"]:
                yield encode("items", now, {"call": call, "names": line["names"]})
            if seconds:
                self._sum_up(call, line, seconds)
        if self._work and (last or self._pace.is_due(now)):
            rows = [
                (w, round(a, 2), round(b, 2), round(s, 3)) for w, a, b, s in self._work.values()
            ]
            lines = [encode("totals", now, totals) for totals in self._totals.values()]
            lines.append(encode("work", now, schema.WorkLine(rows=rows)))
            self._totals, self._work = {}, {}
            yield self._pace.spend("".join(lines), now)

    def _sum_up(self, call: int, line: dict[str, Any], seconds: bytearray) -> None:
        import numpy as np

        from daskrig._observe.record.history import histogram_of, slowest_of

        workers, starts, sizes = line["workers"], line["starts"], np.array(line["sizes"])
        times, firsts = np.frombuffer(seconds, "<f4").astype(float), sizes.cumsum() - sizes
        for worker, start, busy in zip(
            workers, starts, np.add.reduceat(times, firsts).tolist(), strict=True
        ):
            _, since, until, before = self._work.get(worker, (worker, start, 0, 0))
            self._work[worker] = (
                worker,
                min(since, start),
                max(until, start + busy),
                before + busy,
            )

        empty = schema.TotalsLine(call=call, count=0, seconds=0, histogram=[], slowest=[])
        totals = self._totals.setdefault(call, empty)
        totals["count"] += len(times)
        totals["seconds"] += float(times.sum())
        histogram = Counter(dict(totals["histogram"])) + histogram_of(times)
        totals["histogram"] = sorted(histogram.items())

        attempts, runs, new = dict(line["attempts"]), line["indices"], []
        run_firsts = np.cumsum([0, *runs[1::2]])
        for at in slowest_of(times, SLOWEST).tolist():
            batch, run = (
                int(edges.searchsorted(at, "right")) - 1 for edges in (firsts, run_firsts)
            )
            index = runs[2 * run] + at - int(run_firsts[run])
            start = round(starts[batch] + float(times[firsts[batch] : at].sum()), 4)
            new.append((index, workers[batch], start, float(times[at]), attempts.get(index, 1)))
        self._slowest[call] = heapq.nlargest(SLOWEST, self._slowest[call] + new, itemgetter(3))
        unwritten = {*totals["slowest"], *new}
        totals["slowest"] = [row for row in self._slowest[call] if row in unwritten]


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

"""Items and spans of time as NumPy tables, since a run may have millions of them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from daskrig._observe.record import schema

Table = NDArray[Any]

ITEM = np.dtype(
    [("index", "i8"), ("worker", "i4"), ("start", "f8"), ("seconds", "f8"), ("attempts", "i8")]
)
# A time during which a worker had items, and how much of it they took.
SPAN = np.dtype([("worker", "i4"), ("start", "f8"), ("end", "f8"), ("busy", "f8")])
SAMPLE = np.dtype([(name, "f8") for name in ("time", "peak", "cpu", "held", "running")])


def unpack(line: schema.ItemsLine, worker_numbers: Mapping[str, int]) -> tuple[Table, Table]:
    """Give a row for each item, and a span for each batch."""
    seconds = np.frombuffer(line.seconds, "<f4")
    items = np.zeros(len(seconds), ITEM)
    items["seconds"] = np.where(np.isfinite(seconds), seconds, 0).clip(0, 1e9)

    # Within a run of indices, an item's index and its row differ by the same amount.
    firsts, lengths = np.array(line.indices, "i8").reshape(-1, 2).T
    first_rows = lengths.cumsum() - lengths
    items["index"] = np.arange(len(items)) + (firsts - first_rows).repeat(lengths)

    items["attempts"] = 1
    attempts = {pair.key: pair.value for pair in line.attempts}
    again = np.isin(items["index"], list(attempts))
    items["attempts"][again] = [attempts[index] for index in items["index"][again].tolist()]

    # The items of a batch ran one after another, so each starts when those before it are done.
    sizes = np.array(line.sizes, "i8")
    ends = sizes.cumsum()
    before = np.concatenate([[0], items["seconds"].cumsum()])
    spans = np.zeros(len(sizes), SPAN)
    spans["worker"] = [worker_numbers[name] for name in line.workers]
    spans["start"] = line.starts
    spans["busy"] = before[ends] - before[ends - sizes]
    spans["end"] = spans["start"] + spans["busy"]
    items["worker"] = spans["worker"].repeat(sizes)
    items["start"] = before[:-1] + (spans["start"] - before[ends - sizes]).repeat(sizes)
    return items, spans


def histogram_of(seconds: Table) -> Counter[int]:
    decades = np.log10(np.maximum(seconds / schema.SHORTEST, 1))
    counts = np.bincount((schema.BINS_PER_DECADE * decades).astype(int))
    return Counter({number: count for number, count in enumerate(counts.tolist()) if count})


def bin_edge(number: float) -> float:
    return float(schema.SHORTEST * 10 ** (number / schema.BINS_PER_DECADE))


def slowest_of(items: Table, count: int) -> Table:
    """Pick the items that took longest, in no order."""
    return items[items["seconds"].argpartition(-count)[-count:]] if len(items) > count else items


def spans_of(intervals: list[tuple[float, float]]) -> Table:
    """Make spans that were busy from start to end."""
    return np.array([(0, start, end, end - start) for start, end in intervals], SPAN)


def covered(spans: Table) -> float:
    """Measure the time during which at least one of the spans was open."""
    spans = spans[np.argsort(spans["start"])]
    reached = np.maximum.accumulate(np.concatenate([[0], spans["end"]]))
    return float((reached[1:] - np.maximum(spans["start"], reached[:-1])).clip(0).sum())

"""A run's items as CSV or JSON: a row for each finished item and each failed attempt."""

import csv
import json
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from daskrig._observe.history import History
from daskrig._observe.wording import plain

COLUMNS = (
    *("call", "function", "index", "item", "outcome"),
    *("worker", "start", "end", "seconds", "attempt", "kind", "message"),
)
_CHUNK = 50_000

Row = tuple[int, str, int, str, str, str, float, float, float, int, str, str]


def left_out(history: History) -> int:
    """Count the items that the record holds only as totals."""
    return sum(max(call.done - len(call.items), 0) for call in history.calls.values())


def _as_text(text: str) -> str:
    """Keep a spreadsheet from reading a formula, and a terminal from obeying."""
    text = plain(text)
    return (
        f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text[:1] == "\t" else text
    )


def _rows(history: History, for_sheets: bool) -> Iterator[Row]:
    text = _as_text if for_sheets else str
    workers, began = [text(name) for name in history.workers], history.run["started"]
    functions = {number: text(call.name) for number, call in history.calls.items()}
    for number, call in history.calls.items():
        names = {index: text(name) for index, name in call.names.items()}
        items = call.items[call.items["index"].argsort(kind="stable")]
        items["start"] = (items["start"] + began).round(6)
        items["seconds"] = items["seconds"].round(7)
        for at in range(0, len(items), _CHUNK):
            chunk = items[at : at + _CHUNK]
            ends = (chunk["start"] + chunk["seconds"]).round(6).tolist()
            for (index, worker, start, seconds, tries), end in zip(
                chunk.tolist(), ends, strict=True
            ):
                what = (number, functions[number], index, names.get(index, ""), "finished")
                yield (*what, workers[worker], start, end, seconds, tries, "", "")
    for failure in history.failures:
        outcome = "failed" if failure.final else "retried"
        what = (
            failure.call,
            functions[failure.call],
            failure.position,
            text(failure.item),
            outcome,
        )
        end = round(began + failure.end, 6)
        when = (round(end - failure.seconds, 6), end, failure.seconds, failure.attempt)
        yield (*what, text(failure.worker), *when, text(failure.kind), text(failure.message))


def write_csv(history: History, file: TextIO) -> None:
    writer = csv.writer(file)
    writer.writerow(COLUMNS)
    writer.writerows(_rows(history, for_sheets=True))


def write_json(history: History, file: TextIO) -> None:
    rows, separator = _rows(history, for_sheets=False), ""
    file.write("[")
    while chunk := [dict(zip(COLUMNS, row, strict=True)) for row in islice(rows, _CHUNK)]:
        file.write(separator + json.dumps(chunk)[1:-1])
        separator = ",\n"
    file.write("]\n")

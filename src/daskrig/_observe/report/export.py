"""A run's items as CSV or JSON: a row for each finished item and each failed attempt."""

import json
from collections.abc import Callable, Iterator
from typing import TextIO

from daskrig._observe.messages import plain
from daskrig._observe.record.history import RunHistory

# For a million rows, filling one template is much quicker than `csv` or `json`.
_COLUMNS = {
    "call": "%d",
    "function": "%s",
    "index": "%d",
    "item": "%s",
    "outcome": "%s",
    "worker": "%s",
    "start": "%.6f",
    "end": "%.6f",
    "seconds": "%.7g",
    "attempt": "%d",
    "kind": "%s",
    "message": "%s",
}
_CHUNK = 50_000


def left_out(history: RunHistory) -> int:
    """Count the items that the record holds only as totals."""
    return sum(max(call.done - len(call.items), 0) for call in history.calls.values())


def _cell(text: str) -> str:
    """Quote for CSV. Keep a spreadsheet from reading a formula, and a terminal from obeying."""
    text = plain(text)
    if text.startswith("\t") or text.lstrip().startswith(("=", "+", "-", "@")):
        text = f"'{text}"
    return '"' + text.replace('"', '""') + '"' if text else ""


def _rows(history: RunHistory, template: str, quote: Callable[[str], str]) -> Iterator[str]:
    began = history.run.started
    workers = [quote(name) for name in history.workers]
    finished = quote("finished")
    empty = quote("")
    for call in history.calls.values():
        function = (call.number, quote(call.name))
        names = {index: quote(name) for index, name in call.names.items()}
        items = call.items[call.items["index"].argsort(kind="stable")]
        items["start"] += began
        for at in range(0, len(items), _CHUNK):
            for index, worker, start, seconds, attempt in items[at : at + _CHUNK].tolist():
                what = (index, names.get(index, empty), finished, workers[worker])
                when = (start, start + seconds, seconds, attempt)
                yield template % (*function, *what, *when, empty, empty)
    for failure in history.failures:
        function = (failure.call, quote(history.calls[failure.call].name))
        outcome = quote("failed" if failure.final else "retried")
        what = (failure.index, quote(failure.item), outcome, quote(failure.worker))
        end = began + failure.end
        when = (end - failure.seconds, end, failure.seconds, failure.attempt)
        yield template % (*function, *what, *when, quote(failure.kind), quote(failure.message))


def write_csv(history: RunHistory, file: TextIO) -> None:
    file.write(",".join(_COLUMNS) + "\r\n")
    file.writelines(_rows(history, ",".join(_COLUMNS.values()) + "\r\n", _cell))


def write_json(history: RunHistory, file: TextIO) -> None:
    fields = ",".join(f'"{name}":{form}' for name, form in _COLUMNS.items())
    rows = _rows(history, f",\n{{{fields}}}", json.dumps)
    file.write("[" + next(rows, "").removeprefix(","))
    file.writelines(rows)
    file.write("\n]\n")

"""Whether a submitted driver's checkpoints have grown, so that another job is worth starting.

Their size can't tell: a script that discards its results, or rewrites its inputs, adds records at
every start and never ends. So each checkpoint lists its first new keys in the file that `VARIABLE`
names, and a start counts only if it kept a result that no earlier start did, and used
what they had kept there. An item that raises `Requeue` has saved state of its own, which counts.

A script that skips its finished items by itself uses nothing that was kept, and neither does one
that draws new items in each start. Only the first goes on with the items that were left unfinished,
so those are listed too.
"""

import functools
import os
import zlib
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from daskrig._checkpoint.store.records import NOTE
from daskrig._system.files import append_to_log

VARIABLE = "DASKRIG_JOB_GROWTH"
_MOST_KEYS = 5000  # for each call
_START = b"start\n"
_FOLDER_DIGITS = 8
_REUSED = b"reused:"
_UNFINISHED = b"unfinished:"
_REQUEUED = b"requeued"
_DECLINED = b"declined"  # an item raised `Requeue` at once
_MOST_DECLINED = 3  # starts in a row
_NOTHING_NEW = (
    "Its checkpoints have not grown since it started. Give the calls a `checkpoint=` that stays "
    "the same, or raise --driver-walltime"
)
_NOTHING_REUSED = (
    "It used none of the results that the job before it had kept, and took up none of its "
    "unfinished items. Give the calls the same items and the same `checkpoint=` in each start: "
    "seed any random numbers, and leave the skipping of finished items to the checkpoint"
)
_ALWAYS_DECLINED = (
    f"An item raised Requeue at once in {_MOST_DECLINED} of the driver's jobs in a row. Raise "
    "--driver-walltime, or let the item begin with less time left"
)


class GrowthLog:
    """One open checkpoint's. Outside `daskrig submit` it does nothing."""

    def __init__(self, folder: Path) -> None:
        self._path = Path(os.environ.get(VARIABLE, ""))
        self._room = _MOST_KEYS if self._path.name else 0
        self._folder = zlib.crc32(os.fsencode(folder))
        self._awaits_reuse = bool(self._room)
        self._unfinished: dict[bytes, None] = {}  # keys, in the order in which they were asked for

    def looked_up(self, key: bytes, is_found: bool) -> None:
        if not self._path.name or key.startswith(NOTE):
            return
        if not is_found:
            self._unfinished[key] = None
        elif self._awaits_reuse:
            self._awaits_reuse = False
            append_to_log(self._path, _REUSED + f"{self._folder:08x}\n".encode())

    def add(self, keys: Sequence[bytes]) -> None:
        for key in keys if self._unfinished else ():
            self._unfinished.pop(key, None)
        if self._room:
            results = [key for key in keys if not key.startswith(NOTE)][: self._room]
            self._room -= len(results)
            self._list(b"", results)

    def close(self) -> None:
        self._list(_UNFINISHED, list(islice(self._unfinished, _MOST_KEYS)))

    def _list(self, prefix: bytes, keys: Sequence[bytes]) -> None:
        if keys:
            lines = (prefix + f"{self._folder:08x}{key[:6].hex()}\n".encode() for key in keys)
            append_to_log(self._path, b"".join(lines))


def note_start(path: Path) -> None:
    append_to_log(path, b"\n" + _START)


@functools.cache  # Once is enough.
def note_requeue(at_once: bool) -> None:
    if path := os.environ.get(VARIABLE):
        append_to_log(Path(path), (_DECLINED if at_once else _REQUEUED) + b"\n")


def count_starts(path: Path) -> int:
    return len(_starts(path))


def lack_of_progress(path: Path) -> str:
    """Say why the latest start got no further than the earlier ones, or nothing if it did."""
    *earlier, latest = _starts(path) or [set()]
    before = set().union(*earlier)
    old = _results(before)
    new = _results(latest) - old
    repeated = _results(latest) & old
    continued = _folders(new & _marked(_UNFINISHED, before)) - _folders(repeated)
    reused = _marked(_REUSED, latest) | continued
    ignored = _folders(old) - reused
    builds_on = bool(reused) or not old
    if builds_on and _folders(new) - ignored:
        return ""
    if new:
        return _NOTHING_REUSED
    if _REQUEUED in latest:
        return ""
    if _DECLINED not in latest:
        return _NOTHING_NEW
    # The item may have come late in the job, so a fresh one is worth a try.
    recent = [*earlier, latest][-_MOST_DECLINED:]
    futile = [each for each in recent if _DECLINED in each and _REQUEUED not in each]
    return _ALWAYS_DECLINED if len(futile) == _MOST_DECLINED else ""


def _results(lines: set[bytes]) -> set[bytes]:
    return {line for line in lines - {_REQUEUED, _DECLINED} if b":" not in line}


def _marked(prefix: bytes, lines: set[bytes]) -> set[bytes]:
    return {line.removeprefix(prefix) for line in lines if line.startswith(prefix)}


def _folders(results: set[bytes]) -> set[bytes]:
    return {line[:_FOLDER_DIGITS] for line in results}


def _starts(path: Path) -> list[set[bytes]]:
    try:
        return [set(part.split()) for part in path.read_bytes().split(_START)[1:]]
    except OSError:
        return []

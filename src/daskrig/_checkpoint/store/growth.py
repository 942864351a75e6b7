"""Whether a submitted driver's checkpoints have grown, so that another job is worth starting.

Their size can't tell: a script that discards its results, or rewrites its inputs, adds records at
every start and never ends. So each checkpoint lists its first new keys in the file that `VARIABLE`
names, and a start counts only if it kept a result that no earlier start did. An item that
raises `Requeue` has saved state of its own, which counts too.
"""

import functools
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

from daskrig._checkpoint.store.records import NOTE
from daskrig._system.files import append_to_log

VARIABLE = "DASKRIG_JOB_GROWTH"
_MOST_KEYS = 5000  # for each call
_START = b"start\n"
_RESUMED = b"resumed"
_REQUEUED = b"requeued"


class GrowthLog:
    """One open checkpoint's. Outside `daskrig submit` it does nothing."""

    def __init__(self, folder: Path, kept: int) -> None:
        self._path = Path(os.environ.get(VARIABLE, ""))
        self._room = _MOST_KEYS if self._path.name else 0
        self._folder = zlib.crc32(os.fsencode(folder))
        if self._room and kept:
            append_to_log(self._path, _RESUMED + b"\n")

    def add(self, keys: Sequence[bytes]) -> None:
        if self._room:
            results = [key for key in keys if not key.startswith(NOTE)][: self._room]
            self._room -= len(results)
            lines = (f"{self._folder:08x}{key[:6].hex()}\n" for key in results)
            append_to_log(self._path, "".join(lines).encode())


def note_start(path: Path) -> None:
    append_to_log(path, b"\n" + _START)


@functools.cache  # Once is enough.
def note_requeue() -> None:
    if path := os.environ.get(VARIABLE):
        append_to_log(Path(path), _REQUEUED + b"\n")


def has_requeued(path: Path) -> bool:
    return any(_REQUEUED in latest for latest in _starts(path)[-1:])


def count_starts(path: Path) -> int:
    return len(_starts(path))


def has_grown(path: Path) -> bool:
    """Tell whether the latest start built on the earlier ones, and got further."""
    *earlier, latest = _starts(path) or [set()]
    if _REQUEUED in latest:
        return True
    if earlier and _RESUMED not in latest:  # as with a new folder each time
        return False
    return bool(latest.difference([_RESUMED], *earlier))


def _starts(path: Path) -> list[set[bytes]]:
    try:
        return [set(part.split()) for part in path.read_bytes().split(_START)[1:]]
    except OSError:
        return []

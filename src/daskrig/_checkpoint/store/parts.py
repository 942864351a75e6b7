"""A reduction's combined results in a checkpoint: a file for each, which a larger one replaces.

Each item still has its record, with a random token that stands for one run of it. A file's name
has the sum of its items' tokens, so it can be used only if none of them has changed or moved.
docs/stored-formats.md describes the layout.
"""

import contextlib
import hashlib
import os
import pickle
import re
import threading
import zlib
from bisect import bisect_left, insort
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daskrig._checkpoint.store import files
from daskrig._errors import DaskrigError

_NAME = re.compile(r"daskrig-part-(\d+)-(\d+)-([0-9a-f]+)\.bin")
_reducing = threading.local()


@dataclass(frozen=True)
class Entry:
    """An item's record."""

    token: bytes
    packed: bytes | None  # its result, unless that is in a part

    def __reduce__(self) -> Any:
        return entry, (self.token, self.packed)


def entry(token: bytes, packed: bytes | None) -> Any:
    """Checkpoints refer to this function by its name. Other readers get the item's result."""
    if getattr(_reducing, "is_on", False):
        return Entry(token, packed)
    if packed is None:
        raise DaskrigError("`reduce` has kept this item's result only combined with others.")
    return pickle.loads(packed)


@contextlib.contextmanager
def loading_entries() -> Iterator[None]:
    _reducing.is_on = True
    try:
        yield
    finally:
        _reducing.is_on = False


def term(index: int, token: bytes) -> int:
    """What an item adds to the sum in a file's name."""
    return int.from_bytes(hashlib.blake2b(b"%d:%b" % (index, token), digest_size=16).digest())


class PartFiles:
    """The files in a locked checkpoint. No two cover one item. Any thread may call."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._parts: dict[int, tuple[int, int]] = {}  # by start: the number of items, and the sum
        self._starts: list[int] = []
        found = filter(None, map(_NAME.fullmatch, os.listdir(folder)))
        parts = [(int(name[1]), int(name[2]), int(name[3], 16)) for name in found]
        stop = 0
        for start, items, total in sorted(parts, key=lambda part: (part[0], -part[1])):
            if start < stop:  # A kill came after its replacement had been written.
                self._path(start, items, total).unlink()
            else:
                self._parts[start] = (items, total)
                self._starts.append(start)
                stop = start + items

    def items_from(self, start: int) -> int:
        """How many items the file that begins here covers, or 0."""
        return self._parts.get(start, (0, 0))[0]

    def read(self, start: int, items: int, total: int) -> memoryview | None:
        """`None` if the file is for other items, or damaged."""
        try:
            data = memoryview(files.read(self._path(start, items, total)))
        except FileNotFoundError:
            return None
        return data[4:] if data[:4] == _checksum(data[4:]) and len(data) > 4 else None

    def write(
        self, start: int, items: int, total: int, packed: bytes | memoryview, sync: bool
    ) -> None:
        """`sync` is for one that replaces good files, which a power cut must not cost."""
        with self._lock:
            at = bisect_left(self._starts, start)
            for other in self._starts[max(0, at - 1) : at + 1]:
                # One that covers these items is outdated, and would hide this one after a kill.
                if other <= start and other + self.items_from(other) >= start + items:
                    self._remove(other)
            files.replace(self._path(start, items, total), [_checksum(packed), packed], sync)
            first = bisect_left(self._starts, start)
            for other in self._starts[first : bisect_left(self._starts, start + items)]:
                self._remove(other)
            self._parts[start] = (items, total)
            insort(self._starts, start)

    def clear(self) -> None:
        with self._lock:
            for start in self._starts[::-1]:
                self._remove(start)

    def _remove(self, start: int) -> None:
        self._path(start, *self._parts.pop(start)).unlink(missing_ok=True)
        del self._starts[bisect_left(self._starts, start)]

    def _path(self, start: int, items: int, total: int) -> Path:
        return self._folder / f"daskrig-part-{start}-{items}-{total:x}.bin"


def _checksum(packed: bytes | memoryview) -> bytes:
    return zlib.crc32(packed).to_bytes(4, "little")

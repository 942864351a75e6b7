"""Large payloads, which travel beside the messages about batches instead of inside them."""

import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryFile
from typing import BinaryIO

from daskrig._plain_data import PlainData
from daskrig._system.files import path_of_open_file

_ALIGN = 64
_MOST_HELD = 128  # of a process's 1,024 descriptors
# Copy-on-write: the machine holds one copy, and a function may still change its own.
_OWN = {"access": mmap.ACCESS_COPY}
# Mapping all pages at once is quicker than a fault for every few.
_TO_READ = {"flags": mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0), "prot": mmap.PROT_READ}

_arrived: dict[str, bytearray] = {}
_unchanged: dict[str, BinaryIO] = {}  # those of them that were moved to files without names
# At log-out, systemd removes a user's files in shared memory. One that is open can still be read.
_held: weakref.WeakValueDictionary[str, BinaryIO] = weakref.WeakValueDictionary()


class LargePayload(PlainData):
    """Frames laid end to end: in the file `path`, or else sent ahead in pieces."""

    name: str
    sizes: tuple[int, ...]
    path: str | None = None
    held: tuple[str, int] | None = None  # a path to its maker's descriptor, and the file's inode

    @property
    def offsets(self) -> list[int]:
        """Where each frame starts, and then the total size."""
        return [0, *accumulate(map(_padded, self.sizes))]

    def open(self, only_to_read: bool = False) -> list[memoryview]:
        if unchanged := _unchanged.get(self.name):
            whole = memoryview(mmap.mmap(unchanged.fileno(), 0, **_OWN))
        elif self.path is None:
            whole = memoryview(_arrived[self.name])
        else:
            with self._open_file(self.path) as file:
                whole = memoryview(
                    mmap.mmap(file.fileno(), 0, **(_TO_READ if only_to_read else _OWN))
                )
        return [
            whole[start : start + size]
            for start, size in zip(self.offsets, self.sizes, strict=False)
        ]

    def _open_file(self, path: str) -> BinaryIO:
        try:
            return open(path, "rb")
        except FileNotFoundError:
            with suppress(OSError):
                # The descriptor's number is reused once the payload has been discarded.
                if self.held and os.stat(self.held[0]).st_ino == self.held[1]:
                    return open(self.held[0], "rb")
            raise


class Writer:
    """Adds frames to a file in the folder that driver and workers share."""

    def __init__(self, name: str, folder: Path) -> None:
        self._path = folder / name
        self._sizes: list[int] = []
        self._end = 0
        self._file = open(self._path, "wb", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, pieces: Sequence[bytes | memoryview]) -> int:
        """Write one frame, and return its size. After an `OSError` the earlier ones are whole."""
        at = self._end
        for piece in (memoryview(piece) for piece in pieces):
            while piece:
                written = os.pwrite(self._file.fileno(), piece, at)
                piece = piece[written:]
                at += written
        self._sizes.append(size := at - self._end)
        self._end += _padded(size)
        return size

    def payload(self) -> LargePayload:
        """The frames so far. The file stays open until that is discarded, or not referred to."""
        large = LargePayload(self._path.name, tuple(self._sizes), str(self._path))
        if len(_held) >= _MOST_HELD:
            return large
        fd = os.dup(self._file.fileno())
        _held[large.name] = file = open(fd, "rb", buffering=0)  # noqa: SIM115
        large = replace(large, held=(path_of_open_file(fd), os.fstat(fd).st_ino))
        weakref.finalize(large, file.close)
        return large


def make(name: str, frames: Sequence[bytes | memoryview], folder: Path | None) -> LargePayload:
    """Write the frames to the shared folder, if it exists and has room."""
    if folder is not None:
        try:
            writer = Writer(name, folder)
            for frame in frames:
                writer.add([frame])
            return writer.payload()
        except OSError:
            (folder / name).unlink(missing_ok=True)
    return LargePayload(name, tuple(map(len, frames)))


def _padded(size: int) -> int:
    return -(-size // _ALIGN) * _ALIGN


def receive(name: str, total: int, offset: int, piece: bytes | memoryview) -> None:
    if name not in _arrived:
        _arrived[name] = bytearray(total)
    _arrived[name][offset : offset + len(piece)] = piece


def keep_unchanged(name: str) -> None:
    """From now on, each `open` gives the payload as it arrived, and copies only what is changed."""
    if (data := _arrived.get(name)) is None:
        return
    in_memory = getattr(os, "memfd_create", None)
    file = open(in_memory("daskrig"), "r+b") if in_memory else TemporaryFile()  # noqa: SIM115
    file.write(data)
    file.flush()
    _unchanged[name] = file
    _arrived.pop(name, None)


def discard(name: str) -> None:
    if unchanged := _unchanged.pop(name, None):
        unchanged.close()
    _arrived.pop(name, None)
    if file := _held.pop(name, None):
        file.close()


def names() -> list[str]:
    return [*_arrived, *_unchanged]

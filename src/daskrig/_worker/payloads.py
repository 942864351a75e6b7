"""Large payloads, which travel beside Dask's tasks instead of inside them."""

import mmap
import os
import weakref
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from daskrig._system.files import path_of_open_file

_ALIGN = 64
_MOST_HELD = 128  # of a process's 1,024 descriptors

_arrived: dict[str, bytearray] = {}
# At log-out, systemd removes a user's files in shared memory. One that is open can still be read.
_held: weakref.WeakValueDictionary[str, BinaryIO] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class LargePayload:
    """Frames laid end to end: in the file `path`, or else sent ahead in pieces."""

    name: str
    sizes: tuple[int, ...]
    path: str | None = None
    held: tuple[str, int] | None = None  # a path to its maker's descriptor, and the file's inode

    @property
    def offsets(self) -> list[int]:
        """Where each frame starts, and then the total size."""
        return [0, *accumulate(-(-size // _ALIGN) * _ALIGN for size in self.sizes)]

    def open(self) -> list[memoryview]:
        if self.path is None:
            whole = memoryview(_arrived[self.name])
        else:
            # Copy-on-write: the machine holds one copy, and the function may still change its own.
            with self._open_file(self.path) as file:
                whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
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


def make(name: str, frames: Sequence[bytes | memoryview], folder: Path | None) -> LargePayload:
    """Write the frames to the folder that driver and workers share, if it exists and has room."""
    large = LargePayload(name, tuple(len(frame) for frame in frames))
    if folder is not None:
        path = folder / name
        try:
            with open(path, "wb") as file:
                for frame, offset in zip(frames, large.offsets, strict=False):
                    file.seek(offset)
                    file.write(frame)
                return (
                    _hold(large, path, file)
                    if len(_held) < _MOST_HELD
                    else replace(large, path=str(path))
                )
        except OSError:
            path.unlink(missing_ok=True)
    return large


def _hold(large: LargePayload, path: Path, written: BinaryIO) -> LargePayload:
    """Keep the file open until the payload is discarded, or no longer referred to."""
    fd = os.dup(written.fileno())
    _held[large.name] = file = open(fd, "rb", buffering=0)  # noqa: SIM115
    large = replace(large, path=str(path), held=(path_of_open_file(fd), os.fstat(fd).st_ino))
    weakref.finalize(large, file.close)
    return large


def receive(name: str, total: int, offset: int, piece: bytes | memoryview) -> None:
    if name not in _arrived:
        _arrived[name] = bytearray(total)
    _arrived[name][offset : offset + len(piece)] = piece


def discard(name: str) -> None:
    _arrived.pop(name, None)
    if file := _held.pop(name, None):
        file.close()


def names() -> list[str]:
    return list(_arrived)

"""Large payloads, which travel beside Dask's tasks instead of inside them."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

_ALIGN = 64

_arrived: dict[str, bytearray] = {}


@dataclass(frozen=True)
class LargePayload:
    """Frames laid end to end: in the file `path`, or else sent ahead in pieces."""

    name: str
    sizes: tuple[int, ...]
    path: str | None = None

    @property
    def offsets(self) -> list[int]:
        """Where each frame starts, and then the total size."""
        return [0, *accumulate(-(-size // _ALIGN) * _ALIGN for size in self.sizes)]

    def open(self) -> list[memoryview]:
        if self.path is None:
            whole = memoryview(_arrived[self.name])
        else:
            # Copy-on-write: the machine holds one copy, and the function may still change its own.
            with open(self.path, "rb") as file:
                whole = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        return [
            whole[start : start + size]
            for start, size in zip(self.offsets, self.sizes, strict=False)
        ]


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
            return LargePayload(name, large.sizes, str(path))
        except OSError:
            path.unlink(missing_ok=True)
    return large


def receive(name: str, total: int, offset: int, piece: bytes | memoryview) -> None:
    if name not in _arrived:
        _arrived[name] = bytearray(total)
    _arrived[name][offset : offset + len(piece)] = piece


def discard(name: str) -> None:
    _arrived.pop(name, None)


def names() -> list[str]:
    return list(_arrived)

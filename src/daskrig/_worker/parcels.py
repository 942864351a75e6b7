"""Large payloads, which reach a worker beside Dask's tasks instead of inside them."""

import mmap
from dataclasses import dataclass
from itertools import accumulate

_ALIGN = 64

_arrived: dict[str, bytearray] = {}


@dataclass(frozen=True)
class Parcel:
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


def receive(name: str, total: int, offset: int, piece: bytes | memoryview) -> None:
    if name not in _arrived:
        _arrived[name] = bytearray(total)
    _arrived[name][offset : offset + len(piece)] = piece


def discard(name: str) -> None:
    _arrived.pop(name, None)

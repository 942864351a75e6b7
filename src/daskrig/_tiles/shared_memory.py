"""Arrays on their way between the driver and a worker on the same machine.

A file in shared memory is far quicker than a pickle through the scheduler. New pages cost several
times as much as the copy into them, so a file that has served goes to a folder of spares. It is
used again under a new name, so a second attempt at a tile can't disturb the first.
"""

import contextlib
import os
import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskrig._tiles.description import Array
from daskrig._tiles.grid import Shape
from daskrig._tiles.results import plain

SPARES = "spare"  # a folder within the call's
SMALLEST = 64 << 10
FREE_BYTES = 16 << 20  # left free for the folder's other users


@dataclass(frozen=True, slots=True)
class SharedArray:
    path: str
    shape: Shape
    dtype: np.dtype[Any]


def pack(array: Array, folder: str | None) -> Array | SharedArray:
    """Put an array in `folder`, or return it if it is small or there is no room."""
    array = plain(array)
    if folder is None or array.nbytes < SMALLEST or array.dtype.hasobject:
        return array
    if type(array) is not np.ndarray:
        return array
    path = f"{folder}/{secrets.token_hex(8)}"
    try:
        if not _take_spare(path):
            space = os.statvfs(folder)
            if space.f_bavail * space.f_frsize < array.nbytes + FREE_BYTES:
                return array
        # Written, not mapped: a full folder is then an error instead of SIGBUS.
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.write(_bytes(array))
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(path)
        return array
    return SharedArray(path, array.shape, array.dtype)


def unpack(packed: Array | SharedArray, into: Array | None = None) -> Array:
    """Return the array. A shared one is copied, to `into` if that is in one piece."""
    if not isinstance(packed, SharedArray):
        return packed
    if into is None or not into.flags.c_contiguous:
        into = np.empty(packed.shape, packed.dtype)
    with open(packed.path, "rb") as file:
        file.readinto(_bytes(into))
    # An attempt that was given up may read on while the file is filled for another tile.
    os.stat(packed.path)
    return into


def discard(packed: object) -> None:
    if isinstance(packed, SharedArray):
        folder, name = os.path.split(packed.path)
        with contextlib.suppress(FileNotFoundError):
            os.rename(packed.path, f"{folder}/{SPARES}/{name}")


def _take_spare(path: str) -> bool:
    spares = f"{os.path.dirname(path)}/{SPARES}"
    for name in os.listdir(spares):
        with contextlib.suppress(FileNotFoundError):  # Another process was first.
            os.rename(f"{spares}/{name}", path)
            return True
    return False


def _bytes(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data

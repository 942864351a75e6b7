"""Arrays on their way between the driver and a worker on the same machine.

A file in shared memory is far quicker than a pickle through the scheduler. Each is written once,
under a new name, so a second attempt at a tile can't disturb the first.
"""

import contextlib
import mmap
import os
import tempfile
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskrig._tiles.description import Array
from daskrig._tiles.grid import Shape
from daskrig._tiles.results import plain

SMALLEST = 64 << 10
SPARE_BYTES = 16 << 20  # left free for the folder's other users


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
    path = None
    try:
        space = os.statvfs(folder)
        if space.f_bavail * space.f_frsize < array.nbytes + SPARE_BYTES:
            return array
        descriptor, path = tempfile.mkstemp(dir=folder)
        # Written, not mapped: a full folder is then an error instead of SIGBUS.
        with open(descriptor, "wb") as file:
            file.write(array.reshape(-1).view(np.uint8).data)
    except OSError:
        if path is not None:
            _remove(path)
        return array
    return SharedArray(path, array.shape, array.dtype)


def unpack(packed: Array | SharedArray) -> Array:
    """Return the array. Changes to a shared one stay private."""
    if not isinstance(packed, SharedArray):
        return packed
    with open(packed.path, "rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return np.ndarray(packed.shape, packed.dtype, mapping)


def discard(packed: object) -> None:
    if isinstance(packed, SharedArray):
        _remove(packed.path)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)

"""A mapped array travels as its place in its file, so that what items write reaches the file."""

import mmap
import os
import pickle
import socket
import sys
from typing import Any

# The files that a worker has mapped, with their stamps, until `opened_files` sees them change.
writable: dict[str, tuple[int, int]] = {}


def mapping_of(array: Any) -> Any:
    """The `np.memmap` that holds the whole mapping of which an array is a part, or `None`."""
    whole = _whole(array)
    is_memmap = isinstance(whole, sys.modules["numpy"].memmap)
    return whole if is_memmap and isinstance(whole.base, mmap.mmap) else None


def is_mapped(array: Any) -> bool:
    return mapping_of(array) is not None or is_shared_memory(array)


def is_shared_memory(array: Any) -> bool:
    """As from `np.ndarray(shape, buffer=SharedMemory(...).buf)`, which has no file to open."""
    whole = _whole(array)
    buffer = whole.base.obj if isinstance(whole.base, memoryview) else whole.base
    return isinstance(buffer, mmap.mmap) and whole.flags.writeable


def _whole(array: Any) -> Any:
    return _whole(array.base) if isinstance(array.base, sys.modules["numpy"].ndarray) else array


def reduce_to_read_only(array: Any) -> tuple[Any, ...]:
    """No worker can reach the original. Better that a write fails than that it is lost."""
    return _read_only, (sys.modules["numpy"].array(array),)


def is_writable(whole: Any) -> bool:
    return whole.mode in ("r+", "w+")


def offset_of(array: Any, whole: Any) -> int:
    """Where in the file the array's first element is."""
    return int(whole.offset + array.ctypes.data - whole.ctypes.data)


def reduce(array: Any, whole: Any) -> tuple[Any, ...]:
    np = sys.modules["numpy"]
    if whole.filename is None or not os.path.isfile(whole.filename):
        return reduce_to_read_only(array)
    host = socket.gethostname() if is_writable(whole) and array.flags.writeable else None
    place = (offset_of(array, whole), array.shape, array.strides, array.dtype)
    is_memmap = isinstance(array, np.memmap)
    return _open, (os.fspath(whole.filename), whole.base.size(), host, is_memmap, *place)


def _read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def _open(
    file: str,
    size: int,
    host: str | None,
    is_memmap: bool,
    offset: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    dtype: Any,
) -> Any:
    import numpy as np

    if not os.path.isfile(file) or os.path.getsize(file) != size:
        raise pickle.UnpicklingError(
            f"it holds a mapped array, but {socket.gethostname()} doesn't see the driver's {file}. "
            "Put the file on a shared disk, or pass a copy: `np.array(mapped)`"
        )
    # Machines write whole pages of a shared file back, each over the others' elements.
    mode: Any = "r+" if host == socket.gethostname() else "r"
    whole = np.memmap(file, np.uint8, mode)
    if mode == "r+":
        status = os.stat(file)
        writable[file] = (status.st_size, status.st_mtime_ns)
    array: Any = np.ndarray.__new__(
        np.memmap if is_memmap else np.ndarray, shape, dtype, whole, offset, strides
    )
    if is_memmap:  # so that `flush` works
        vars(array).update(vars(whole))
    return array

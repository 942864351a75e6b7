"""Arrays on their way between the driver and a worker on the same machine.

A file in shared memory is far quicker than a pickle through the scheduler. New pages cost several
times as much as the copy into them, so a file that has served goes to a folder of spares. It is
used again under a new name, so a second attempt at a tile can't disturb the first.

Each process keeps some of the files mapped until the call ends. A copy through such a map takes
half as long as a `read` or `write`, and moves a window of a larger array in one step.
"""

import contextlib
import math
import mmap
import os
import secrets
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from daskrig._plain_data import PlainData
from daskrig._tiles.grid import Array, Shape
from daskrig._tiles.results import native, plain, raw_bytes

SPARES = "spare"  # a folder within the call's
SMALLEST = 64 << 10
FREE_BYTES = 16 << 20  # left free for the folder's other users
MOST_MAPS = 16  # Each holds a file descriptor.
MOST_MAPPED_BYTES = 64 << 20  # A scheduler may count them again for every process.
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


class SharedArray(PlainData):
    path: str
    shape: Shape
    dtype: np.dtype[Any]


class SharedFolder:
    """The files of one call. A worker's threads use it together.

    Without a `path`, arrays stay as they are, and travel as pickles.
    """

    def __init__(self, path: str | None = None) -> None:
        self.path = path
        self._maps: dict[int, mmap.mmap] = {}  # by inode, which outlasts a file's names

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFolder, (self.path,)

    @classmethod
    def make(cls, parent: Path | None, stack: contextlib.ExitStack) -> "SharedFolder":
        """It has no path if there is no room."""
        if parent is None:
            return cls()
        try:
            path = tempfile.mkdtemp(prefix="tiles-", dir=parent)
            stack.callback(shutil.rmtree, path, ignore_errors=True)
            os.mkdir(f"{path}/{SPARES}")
        except OSError:
            return cls()
        folder = cls(path)
        stack.callback(folder._maps.clear)  # A traceback may keep the folder for long.
        return folder

    def pack(self, array: Array) -> Array | SharedArray:
        """Put an array in a file, or return it if it is small or there is no room."""
        is_plain = type(array) is np.ndarray and not array.dtype.hasobject
        if self.path is None or array.nbytes < SMALLEST or not is_plain:
            return plain(array)
        packed = SharedArray(
            f"{self.path}/{secrets.token_hex(8)}", array.shape, native(array.dtype)
        )
        try:
            if not self._take_spare(packed.path):
                space = os.statvfs(self.path)
                if space.f_bavail * space.f_frsize < array.nbytes + FREE_BYTES:
                    return plain(array)
            with open(os.open(packed.path, os.O_RDWR | os.O_CREAT, 0o600), "wb") as file:
                if (mapped := self._mapped(file.fileno(), packed)) is not None:
                    mapped[...] = array
                else:  # Only a write adds pages: a full folder is then an error, not SIGBUS.
                    file.write(raw_bytes(plain(array)))
        except OSError:
            with contextlib.suppress(OSError):
                os.unlink(packed.path)
            return plain(array)
        return packed

    def unpack(self, packed: Array | SharedArray, into: Array | None = None) -> Array:
        """Return the array. A shared one is copied, to `into` where that saves a step."""
        if not isinstance(packed, SharedArray):
            return packed
        with open(packed.path, "r+b") as file:
            mapped = self._mapped(file.fileno(), packed)
            if into is None or (mapped is None and not into.flags.c_contiguous):
                into = np.empty(packed.shape, packed.dtype)
            if mapped is None:
                file.readinto(raw_bytes(into))
            else:
                into[...] = mapped
        # An attempt that was given up may read on while the file is filled for another tile.
        os.stat(packed.path)
        return into

    def recycle(self, packed: object) -> None:
        """Make an array's file a spare."""
        if isinstance(packed, SharedArray):
            with contextlib.suppress(FileNotFoundError):
                os.rename(packed.path, f"{self.path}/{SPARES}/{os.path.basename(packed.path)}")

    def free(self, packed: object) -> None:
        """Give an array's pages back to the system, though other processes may have them mapped."""
        if isinstance(packed, SharedArray):
            with contextlib.suppress(OSError):
                found = self._maps.pop(os.stat(packed.path).st_ino, None)
                os.unlink(packed.path)
                # A shorter file would be SIGBUS for an attempt that still reads it.
                if found is not None and hasattr(mmap, "MADV_REMOVE"):
                    found.madvise(mmap.MADV_REMOVE)

    def _mapped(self, descriptor: int, packed: SharedArray) -> Array | None:
        """The array's place in its file. None if the file is too short, or can't be mapped."""
        status = os.fstat(descriptor)
        size = math.prod(packed.shape) * packed.dtype.itemsize
        if status.st_size < size:
            return None
        found = self._maps.get(status.st_ino)
        if found is None or len(found) < size:
            self._maps.pop(status.st_ino, None)  # The file has grown.
            sizes = [status.st_size, *map(len, list(self._maps.values()))]
            if len(sizes) > MOST_MAPS or sum(sizes) > MOST_MAPPED_BYTES:
                return None
            try:
                found = mmap.mmap(descriptor, status.st_size, _MAP_FLAGS)
            except OSError:  # as under a limit on the address space
                return None
            self._maps[status.st_ino] = found
        return np.ndarray(packed.shape, packed.dtype, found)

    def _take_spare(self, path: str) -> bool:
        spares = f"{self.path}/{SPARES}"
        for name in os.listdir(spares):
            with contextlib.suppress(FileNotFoundError):  # Another process was first.
                os.rename(f"{spares}/{name}", path)
                return True
        return False

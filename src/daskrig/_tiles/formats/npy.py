"""NumPy's `.npy` files and memory maps. Other formats are staged as `.npy` too."""

import contextlib
import math
import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._plain_data import PlainData
from daskrig._system import disk
from daskrig._tiles.formats import staging
from daskrig._tiles.formats.output import FileOutput
from daskrig._tiles.formats.source import Source, file_version, reading
from daskrig._tiles.grid import Array, Grid, Shape, Window, lengths
from daskrig._tiles.metadata.description import Description
from daskrig._tiles.paths import Location
from daskrig._tiles.results import Layout, Writer, native, plain, raw_bytes


class RawFile(PlainData):
    """An array that lies uncompressed in a file."""

    path: str
    offset: int
    shape: Shape
    strides: Shape
    dtype: np.dtype[Any]

    @classmethod
    def of_npy(cls, path: str) -> "RawFile":
        array = np.lib.format.open_memmap(path, mode="r")
        return cls(path, array.offset, array.shape, array.strides, array.dtype)

    @classmethod
    def in_c_order(cls, path: str, offset: int, shape: Shape, dtype: np.dtype[Any]) -> "RawFile":
        strides = (dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(path, offset, tuple(shape), tuple(strides), dtype)

    def __call__(self, window: Window) -> Array:
        shape = lengths(window)
        if not math.prod(shape):
            return np.empty(shape, native(self.dtype))
        first = self._offset(window)
        reaches = [(n - 1) * stride for n, stride in zip(shape, self.strides, strict=True)]
        start = first + sum(min(0, reach) for reach in reaches)
        stop = first + sum(max(0, reach) for reach in reaches) + self.dtype.itemsize
        is_dense = stop - start == math.prod(shape) * self.dtype.itemsize
        span: Any
        with reading(self.path), open(self.path, "rb") as file:
            if is_dense:  # A read costs half as much as the page faults of a mapping.
                span = np.fromfile(file, np.uint8, stop - start, offset=start)
            else:
                # Only the window's span is mapped, and only briefly: pages that stay mapped would
                # count as this process's memory, and login nodes limit the address space.
                start -= start % mmap.ALLOCATIONGRANULARITY
                span = mmap.mmap(file.fileno(), stop - start, access=mmap.ACCESS_READ, offset=start)
            view = np.ndarray(shape, self.dtype, span, first - start, self.strides)
        return view.astype(native(self.dtype), order="C", copy=not is_dense)

    def write(self, window: Window, data: Array) -> None:
        """Write a window of a file in C order. Unlike a mapping, this can report a full disk."""
        if not data.size:
            return
        partial = [axis for axis, n in enumerate(data.shape) if n != self.shape[axis]]
        outer = partial[-1] if partial else 0
        offsets = np.array([self._offset(window)])
        for n, stride in zip(data.shape[:outer], self.strides, strict=False):
            offsets = np.add.outer(offsets, np.arange(n) * stride).ravel()
        content = raw_bytes(plain(data))
        length = len(content) // len(offsets)
        descriptor = os.open(self.path, os.O_WRONLY)
        try:
            for number, offset in enumerate(offsets.tolist()):
                row = content[number * length : (number + 1) * length]
                written = 0
                while written < length:
                    written += os.pwrite(descriptor, row[written:], offset + written)
        finally:
            os.close(descriptor)

    def holds(self, layout: Layout) -> bool:
        return (self.shape, self.dtype) == (layout.shape, layout.dtype)

    def _offset(self, window: Window) -> int:
        steps = zip(window, self.strides, strict=True)
        return self.offset + sum(int(part.start) * stride for part, stride in steps)


def open_path(location: Location, decode: bool | None) -> Source:
    with reading(location.text):
        return _source(location.text, RawFile.of_npy(location.path), None)


def open_memmap(array: Array, name: str) -> Source | None:
    """Let workers read the file behind a memory map, if it holds what the map shows."""
    root = mapped_root(array)
    if root is None or root.mode == "c" or type(array) not in (np.ndarray, np.memmap):
        return None
    path = os.path.realpath(str(root.filename))
    if not _still_maps(root.ctypes.data, path):
        return None
    if root.mode != "r":
        root.flush()
    offset = root.offset + array.ctypes.data - root.ctypes.data
    return _source(name, RawFile(path, offset, array.shape, array.strides, array.dtype), array)


def mapped_root(array: Any) -> "np.memmap[Any, Any] | None":
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    return array if isinstance(array, np.memmap) and array.filename else None


def _still_maps(address: int, path: str) -> bool:
    """A file that was deleted or replaced lives on in its map, and only Linux can tell."""
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="surrogateescape") as maps:
        for line in maps:
            start, stop = (int(end, 16) for end in line.partition(" ")[0].split("-"))
            if start <= address < stop:
                return line.rstrip("\n").split(maxsplit=5)[5:] == [path]
    return False


def _source(name: str, file: RawFile, holder: Any) -> Source:
    contiguous = [axis for axis, step in enumerate(file.strides) if step == file.dtype.itemsize]
    return Source(
        name,
        Description(file.shape, file.dtype),
        read=file,
        remote=file,
        witness=file.path,
        rows_along=max(contiguous, key=file.shape.__getitem__, default=None),
        address=(file.path, ""),
        holder=holder,
        version=lambda: (file_version(file.path), file.offset, file.strides),
    )


@dataclass
class _StageWriter:
    path: str
    file: RawFile | None = None

    def __call__(self, layout: Layout, window: Window, data: Array) -> bool:
        self.file = self.file or RawFile.of_npy(self.path)
        if not self.file.holds(layout):
            return False
        self.file.write(window, data)
        return True


class NpyOutput(FileOutput):
    """Stages tiles in a `.npy` file, which is whole after a kill at any moment."""

    file: RawFile | None = None

    def start(self, layout: Layout, grid: Grid, result: Description) -> None:
        if not os.path.exists(self.stage.data):
            self.stage.create()
            empty = self.stage.data + ".new"
            header = np.lib.format.header_data_from_array_1_0(np.empty(0, layout.dtype))
            with open(empty, "wb") as file:
                try:
                    np.lib.format.write_array_header_1_0(file, header | {"shape": layout.shape})
                except ValueError as error:
                    raise ConfigError(
                        f"{self.name} can't hold {layout}: {error}. Return a simpler dtype."
                    ) from error
                file.truncate(file.tell() + math.prod(layout.shape) * layout.dtype.itemsize)
            os.rename(empty, self.stage.data)
        self.file = RawFile.of_npy(self.stage.data)

    def staged(self, layout: Layout) -> bool:
        try:
            return RawFile.of_npy(self.stage.data).holds(layout)
        except (OSError, ValueError):
            return False

    def write(self, window: Window, data: Array) -> None:
        assert self.file is not None
        self.file.write(window, data)

    def read(self, window: Window) -> Array:
        assert self.file is not None
        return self.file(window)

    def is_filled_with(self, value: Array) -> bool:
        return not any(value.tobytes())

    def writer(self, grid: Grid, local: bool) -> Writer | None:
        # Machines that share a file cache it by the page, and would undo each other's writes.
        return _StageWriter(self.stage.data) if local else None

    def flush(self) -> None:
        if self.file is not None:
            disk.sync(self.file.path)

    def publish(self, layout: Layout, result: Description) -> str | None:
        staging.replace_file(self.stage.data, self.location.path, self.is_durable)
        return None

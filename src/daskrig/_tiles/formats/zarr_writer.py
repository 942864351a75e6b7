"""Writing windows of a Zarr array, so that no two workers ever touch one chunk or shard."""

import contextlib
import itertools
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from daskrig._system import disk
from daskrig._tiles.formats import staging
from daskrig._tiles.formats.zarr_publish import ChunkNames
from daskrig._tiles.formats.zarr_stores import metadata_file, open_at, write_unit
from daskrig._tiles.grid import Array, Grid, Window, cells, pick
from daskrig._tiles.paths import is_url
from daskrig._tiles.results import Layout


class ZarrWriter:
    """Workers call it, and the driver uses `write`."""

    def __init__(
        self, path: str, grid: Grid, stage: str = "", is_durable: bool = False, array: Any = None
    ) -> None:
        self._path = path
        self._grid = grid
        self._stage = stage  # the folder of a stage on a disk, if the array is in one
        self._is_durable = is_durable
        self._opened = {} if array is None else {True: array, False: array}

    def __call__(self, layout: Layout, window: Window, data: Array) -> bool:
        """Tiles that share a chunk are left to the driver."""
        with staging.writing_in(self._stage) if self._stage else contextlib.nullcontext():
            if not is_url(self._path) and metadata_file(self._path) is None:
                return False
            array = self.array()
            if (array.shape, array.dtype) != (layout.shape, layout.dtype):
                return False
            if not self._grid.aligned_with(pick(write_unit(array), layout.axes)):
                return False
            self.write(window, data)
        return True

    def array(self, every_chunk: bool = True) -> Any:
        if every_chunk not in self._opened:
            self._opened[every_chunk] = open_at(self._path, "r+", every_chunk)
        return self._opened[every_chunk]

    def write(self, window: Window, data: Array) -> None:
        array = self.array()
        # Zarr's search for empty chunks takes a tenth of a filter's time. A look at the first
        # value of each chunk nearly always shows that there is none.
        corners = data[tuple(slice(None, None, n) for n in array.chunks)]
        fill = array.metadata.fill_value
        may_be_empty = fill is not None and np.any((corners == fill) | (corners != corners))
        self.array(every_chunk=not may_be_empty)[window] = data
        if self._is_durable and self._stage:
            self._sync(window)

    def _sync(self, window: Window) -> None:
        naming = ChunkNames.of(self.array().metadata.to_dict())
        positions = itertools.product(*cells(window, write_unit(self.array())))
        names = [naming.name(position) for position in positions]
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # it is empty
                disk.sync(f"{self._path}/{name}")
        # A chunk that lost its name in a power cut would read as fill values, with no error.
        for folder in {parent for name in names for parent in PurePosixPath(name).parents}:
            disk.sync_folder(f"{self._path}/{folder}")

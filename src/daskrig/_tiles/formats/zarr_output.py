"""Writing Zarr arrays, so that no two workers ever touch one chunk or shard."""

import contextlib
import itertools
import json
import math
import os
import posixpath
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from daskrig._errors import ConfigError
from daskrig._tiles import staging
from daskrig._tiles.formats.arrays import GivenArray, read_only
from daskrig._tiles.formats.zarr_stores import (
    METADATA,
    address_of,
    is_modern,
    is_shared,
    join,
    metadata_file,
    node_at,
    open_at,
    place_of,
    read_text,
    write_unit,
)
from daskrig._tiles.grid import Grid, Shape, Window, cells
from daskrig._tiles.locations import Location, is_url, library
from daskrig._tiles.output import FileOutput, Model, Output, Writer
from daskrig._tiles.results import Array, Layout
from daskrig._tiles.source import reading

LARGEST_CHUNK = 32 << 20


@dataclass(slots=True)
class _ChunkWriter:
    """A worker's way to write. It leaves tiles that share a chunk to the driver."""

    path: str
    grid: Grid
    durable: bool = False
    every_chunk: bool = False
    array: Any = None

    def __call__(self, layout: Layout, window: Window, data: Array) -> bool:
        if self.array is None:
            self.array = open_at(self.path, "r+", self.every_chunk)
        unit = write_unit(self.array)
        if (self.array.shape, self.array.dtype) != (layout.shape, layout.dtype):
            return False
        if not self.grid.aligned_with(tuple(unit[axis] for axis in layout.axes)):
            return False
        _write(self.array, self.path, window, data, self.durable)
        return True


def _write_in_stage(write: _ChunkWriter, layout: Layout, window: Window, data: Array) -> bool:
    with staging.writing_in(os.path.dirname(write.path)):
        return metadata_file(write.path) is not None and write(layout, window, data)


def _write(array: Any, path: str, window: Window, data: Array, durable: bool) -> None:
    array[window] = data
    if durable and not is_url(path):
        prefix, separator = ("c/", "/") if os.path.exists(f"{path}/zarr.json") else ("", ".")
        positions = itertools.product(*cells(window, write_unit(array)))
        names = [prefix + separator.join(map(str, position)) for position in positions]
        for name in names:
            staging.sync(f"{path}/{name}")
        # A chunk that lost its name in a power cut would read as fill values, with no error.
        for folder in {parent for name in names for parent in PurePosixPath(name).parents}:
            staging.sync_folder(f"{path}/{folder}")


def choose_chunks(layout: Layout, grid: Grid, model: Model) -> tuple[Shape, Shape]:
    """Chunks that each lie in one tile, the source's if they do; and the shape of a tile."""
    theirs = model.source.chunks if model.source else None
    tile = [max(1, n) for n in layout.shape]
    for axis, step in zip(layout.axes, grid.size, strict=True):
        tile[axis] = min(tile[axis], step)
    chunks = list(tile)
    inherited = [theirs[origin] if theirs and origin is not None else n
                 for n, origin in zip(tile, model.origins(layout), strict=True)]  # fmt: skip
    for axis, chunk in enumerate(inherited):
        if tile[axis] % chunk == 0 or (tile[axis] >= layout.shape[axis] and chunk < tile[axis]):
            chunks[axis] = chunk
    from_zarr = model.labels.zarr_format is not None
    if not from_zarr and math.prod(chunks) * layout.dtype.itemsize < 1 << 18:
        chunks = list(tile)  # a file for each strip of a TIFF would be far too many
    for axis in sorted(range(len(chunks)), key=lambda axis: axis in layout.axes):
        while math.prod(chunks) * layout.dtype.itemsize > LARGEST_CHUNK and chunks[axis] > 1:
            n = chunks[axis]
            free = tile[axis] >= layout.shape[axis]
            factor = 2 if free else next((k for k in range(2, 64) if n % k == 0), 0)
            if not factor:
                break
            chunks[axis] = -(-n // factor)
    return tuple(chunks), tuple(-(-n // m) * m for n, m in zip(tile, chunks, strict=True))


class ZarrOutput(FileOutput):
    def __init__(self, location: Location) -> None:
        self._zarr = library("zarr", location.text)
        super().__init__(location)
        self._path = join(location.path, location.member)
        self.place = (self._path, "")
        self._array: Any = None
        self._durable = False
        parts = location.member.split("/") if location.member else []
        self._parents = [join(location.path, "/".join(parts[:n])) for n in range(len(parts))]

    def exists(self) -> bool:
        with reading(self.name):
            node = node_at(self._path)
            parents = [node_at(parent) for parent in self._parents]
        if any(parent and parent[0] == "array" for parent in parents):
            raise ConfigError(
                f"{self.name} lies inside an array, not a group. Choose another path."
            )
        if node is not None and node[0] == "group":
            raise ConfigError(
                f"{self.name} is a Zarr group, which is never overwritten. "
                f"Name an array in it, as in {self.name.rstrip('/') + '/result'!r}."
            )
        if node is None and _holds_other_data(self._path):
            raise ConfigError(
                f"{self.name} exists and is no Zarr array, so it is never overwritten. "
                "Remove it, or choose another path."
            )
        return node is not None

    def start(self, layout: Layout, grid: Grid, model: Model) -> None:
        self.stage.create()
        if node_at(self.stage.data) is None:
            self._create(layout, grid, model)
        self._array = open_at(self.stage.data, "r+", every_chunk=True)

    def _create(self, layout: Layout, grid: Grid, model: Model) -> None:
        labels = model.labels
        chunks, tile = choose_chunks(layout, grid, model)
        group = node_at(self.location.path) if self._parents else None
        version = group[1] if group else labels.zarr_format
        if not is_modern(self._zarr) and version == 3:
            raise ConfigError(f"{self.name} is in Zarr format 3. Run: pip install 'zarr>=3'")
        version = (version or 3) if is_modern(self._zarr) else 2
        prefix = f"{posixpath.basename(self.location.member)}_dim".lstrip("_")
        names = model.dimensions(layout, prefix) if labels.dimensions else None
        settings: dict[str, Any] = {"shape": layout.shape, "dtype": layout.dtype, "chunks": chunks}
        if version == 3:
            settings |= {"dimension_names": names, "shards": tile if labels.sharded else None}
        elif names:
            settings["fill_value"] = None  # xarray would read the default, 0, as missing
        if is_modern(self._zarr):
            array = self._zarr.create_array(self.stage.data, zarr_format=version, **settings)
        else:
            array = self._zarr.open_array(self.stage.data, mode="w", **settings)
        if names and version == 2:
            array.attrs["_ARRAY_DIMENSIONS"] = list(names)

    def staged(self, layout: Layout) -> bool:
        try:
            array = open_at(self.stage.data)
        except (OSError, ValueError):
            return False
        return bool(array.shape == layout.shape and array.dtype == layout.dtype)

    def write(self, window: Window, data: Array) -> None:
        _write(self._array, self.stage.data, window, data, self._durable)

    def writer(self, grid: Grid, local: bool, durable: bool) -> Writer | None:
        self._durable = durable
        write = _ChunkWriter(self.stage.data, grid, durable, every_chunk=True)
        if self.location.is_url:
            return write if is_shared(self._path) else None
        return partial(_write_in_stage, write)

    def publish(self, layout: Layout, model: Model, durable: bool) -> None:
        node = node_at(self.stage.data)
        assert node is not None
        version = {"zarr_format": node[1]} if is_modern(self._zarr) else {}
        for parent in self._parents:
            if node_at(parent) is None:
                self._zarr.open_group(parent, mode="a", **version)
        if self.location.is_url:
            _copy_into_place(self.stage.data, self._path)
        else:
            with staging.undisturbed(self.stage.path):
                _remove_scraps(self.stage.data)
                if os.path.exists(self._path):
                    os.rename(self._path, f"{self.stage.path}/old-{os.urandom(4).hex()}")
                os.rename(self.stage.data, self._path)

    def tidy(self) -> None:
        # A group's consolidated metadata would hide the new array, or describe the old one.
        for parent in reversed(self._parents):
            consolidated = json.loads(read_text(f"{parent}/zarr.json") or "{}")
            if consolidated.get("consolidated_metadata") or read_text(f"{parent}/.zmetadata"):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._zarr.consolidate_metadata(parent)


def _holds_other_data(path: str) -> bool:
    if not is_url(path):
        return bool(os.listdir(path)) if os.path.isdir(path) else os.path.exists(path)
    files, name = staging.file_system(path)
    return bool(files.find(name))


def _remove_scraps(folder: str) -> None:
    """Remove the temporary files of workers that were killed while they wrote."""
    for parent, _, names in os.walk(folder):
        for name in names:
            if name.endswith(".partial"):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{parent}/{name}")


def _copy_into_place(staged: str, url: str) -> None:
    """Object stores can't rename. The metadata goes last, since it makes chunks an array."""
    files, origin = staging.file_system(staged)
    target = staging.file_system(url)[1]
    names = [name.removeprefix(origin) for name in files.find(origin)]
    old = [name.removeprefix(target) for name in files.find(target)]
    last = {f"/{name}" for name in METADATA}
    for group in (last.intersection(old), set(old) - last):
        for name in group:
            files.rm_file(target + name)  # `rm` would take the name for a pattern
    for folder in {posixpath.dirname(target + name) for name in names}:
        files.makedirs(folder, exist_ok=True)
    for batch in (sorted(set(names) - last), sorted(last.intersection(names))):
        if batch:
            files.copy([origin + name for name in batch], [target + name for name in batch])


class _GivenZarr(GivenArray):
    def writer(self, grid: Grid, local: bool, durable: bool) -> Writer | None:
        address = address_of(self.holder)
        if address is None or not is_shared(address):
            return None
        if is_url(address):
            return _ChunkWriter(address, grid, array=self.holder)  # its store has the credentials
        # Opened anew, since a store's own path may depend on the current folder. On another
        # machine, the same path may be another folder.
        return _ChunkWriter(address, grid) if local else None


def given_output(array: Any, name: str) -> Output:
    if array.read_only:
        raise read_only(name)
    output = _GivenZarr(array, name, place_of(array))
    output.unit = tuple(max(1, n) for n in write_unit(array))
    return output

"""Zarr arrays as outputs: their chunks, compression and fill value, and what may be replaced."""

import contextlib
import json
import math
import os
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.choices import compression_of
from daskrig._tiles.formats import staging, zarr_group, zarr_publish, zarr_source
from daskrig._tiles.formats.arrays import GivenArray, refuse_packed, refuse_read_only
from daskrig._tiles.formats.output import Destination, FileOutput
from daskrig._tiles.formats.source import reading
from daskrig._tiles.formats.zarr_publish import ChunkNames, metadata_at
from daskrig._tiles.formats.zarr_stores import (
    forget_listings,
    join,
    node_at,
    open_at,
    path_of,
    read_json,
    write_unit,
)
from daskrig._tiles.formats.zarr_writer import ZarrWriter
from daskrig._tiles.grid import Array, Grid, Shape, Window
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.description import Description
from daskrig._tiles.metadata.gaps import can_hold, is_ordinary
from daskrig._tiles.metadata.place import place_of, with_coordinates
from daskrig._tiles.paths import Location, is_shared, is_url, library
from daskrig._tiles.results import Layout, Writer

LARGEST_CHUNK = 32 << 20
SMALLEST_CHUNK = 256 << 10  # to inherit from another format: a TIFF's strips would be too many
_CODECS: dict[str, tuple[str, dict[str, Any]]] = {
    "zstd": ("zstd", {"level": 3}),
    "deflate": ("gzip", {"level": 4}),
    "blosc": ("blosc", {"cname": "zstd", "clevel": 3}),
    "lz4": ("blosc", {"cname": "lz4", "clevel": 5}),
}


def _choose_chunks(layout: Layout, grid: Grid, result: Description) -> tuple[Shape, Shape]:
    """Chunks that each lie in one tile, the source's if they do; and the shape of a tile."""
    tile = [max(1, n) for n in layout.shape]
    for axis, step in zip(layout.axes, grid.size, strict=True):
        tile[axis] = min(tile[axis], step)
    is_whole = [side >= n for side, n in zip(tile, layout.shape, strict=True)]
    chunks = list(tile)
    for axis, chunk in enumerate(result.storage.chunks or ()):
        if tile[axis] % chunk == 0 or (is_whole[axis] and chunk < tile[axis]):
            chunks[axis] = chunk
    from_zarr = result.storage.zarr_format is not None
    if not from_zarr and math.prod(chunks) * layout.dtype.itemsize < SMALLEST_CHUNK:
        chunks = list(tile)
    for axis in sorted(range(len(chunks)), key=lambda axis: axis in layout.axes):
        while math.prod(chunks) * layout.dtype.itemsize > LARGEST_CHUNK and chunks[axis] > 1:
            n = chunks[axis]
            factor = 2 if is_whole[axis] else next((k for k in range(2, 64) if n % k == 0), 0)
            if not factor:
                break
            chunks[axis] = -(-n // factor)
    return tuple(chunks), tuple(-(-n // m) * m for n, m in zip(tile, chunks, strict=True))


class ZarrOutput(FileOutput):
    """An array in a group gets coordinates beside it. One on its own has only attributes."""

    is_described = True
    honours = ("nodata", "chunks", "attrs")
    compressions = tuple(_CODECS)
    attribute_kinds = "what JSON holds: text, numbers, lists or dicts"

    def __init__(self, location: Location) -> None:
        self._zarr = library("zarr", location.text)
        super().__init__(location)
        self._path = join(location.path, location.member)
        self.address = (self._path, "")
        parts = location.member.split("/") if location.member else []
        self._groups = [join(location.path, "/".join(parts[:n])) for n in range(len(parts))]

    def holds_attribute(self, key: str, value: Any) -> bool:
        try:
            return bool(json.dumps(zarr_group.as_json({key: value})))
        except (TypeError, ValueError):
            return False

    def exists(self) -> bool:
        with reading(self.name):
            node = node_at(self._path)
            groups = [node_at(group) for group in self._groups]
            names = [] if node else zarr_publish.names_in(self._path)
        if any(group and group[0] == "array" for group in groups):
            raise ConfigError(
                f"{self.name} lies inside an array, not a group. Choose another path."
            )
        if node is not None and node[0] == "group":
            raise ConfigError(
                f"{self.name} is a Zarr group, which is never overwritten. "
                f"Name an array in it, as in {self.name.rstrip('/') + '/result'!r}."
            )
        if node is None and os.path.isdir(self._path):
            names += os.listdir(self._path)  # empty folders too
        if names and not any(name.startswith(zarr_publish.INCOMPLETE) for name in names):
            raise ConfigError(
                f"{self.name} exists and is no Zarr array, so it is never overwritten. "
                "Remove it, or choose another path."
            )
        return node is not None

    def check(self, layout: Layout, result: Description) -> None:
        super().check(layout, result)
        # To name a missing library now, and not after the last tile.
        (with_coordinates if self._groups else place_of)(result)
        old = metadata_at(self._path)
        if old is None or self._format(result) == 3:
            return
        # Format 2 keeps attributes in a second file, unless readers use the group's copy.
        attrs = read_json(f"{self._path}/.zattrs") or {}
        misread = cf.is_scaled(attrs) and not any(map(zarr_publish.is_consolidated, self._groups))
        if misread or ChunkNames("", ".", len(layout.shape)).beside(ChunkNames.of(old)) is None:
            raise ConfigError(
                f"{self.name} is {'packed' if misread else 'one-dimensional'} and in Zarr format "
                "2, so a kill while it is overwritten could damage it. Remove it first, or "
                "choose another path."
            )

    def _format(self, result: Description) -> int:
        for group in reversed(self._groups):
            if (node := node_at(group)) is not None:
                return node[1]
        return result.storage.zarr_format or 3

    def start(self, layout: Layout, grid: Grid, result: Description) -> None:
        self.stage.create()
        self._staged = self._writer(grid)
        if node_at(self.stage.data) is not None:
            return
        chunks, tile = _choose_chunks(layout, grid, result)
        chosen = self.chunks(layout, result)
        version = self._format(result)
        self._zarr.create_array(
            self.stage.data,
            shape=layout.shape,
            dtype=layout.dtype,
            chunks=chosen or chunks,
            shards=tile if version == 3 and result.storage.sharded and not chosen else None,
            compressors=_compressor(compression_of(self.choices), version),
            zarr_format=version,
            **self._fill_value(result, version),
        )

    def _fill_value(self, result: Description, version: int) -> dict[str, Any]:
        """The value of the chunks that are left out. It can't wait for the last tile."""
        dtype = result.dtype
        if dtype.kind not in "biufc":
            return {}
        has_nodata = can_hold(dtype, result.nodata)
        if version == 2 and (self._groups or result.dims):
            # xarray takes it for a gap, so it mustn't be a value that may turn out to be data.
            if has_nodata and not is_ordinary(result.nodata):
                return {"fill_value": result.nodata}
            return {"fill_value": math.nan if dtype.kind == "f" and not has_nodata else None}
        if has_nodata:
            return {"fill_value": result.nodata}
        theirs = result.storage.fill_value
        is_number = isinstance(theirs, int | float | np.integer | np.floating)
        return {"fill_value": theirs} if is_number and can_hold(dtype, theirs) else {}

    def staged(self, layout: Layout) -> bool:
        try:
            array = open_at(self.stage.data)
        except (OSError, ValueError):
            return False
        return bool(array.shape == layout.shape and array.dtype == layout.dtype)

    def write(self, window: Window, data: Array) -> None:
        self._staged.write(window, data)

    def read(self, window: Window) -> Array:
        return np.array(self._staged.array()[window])

    def is_filled_with(self, value: Array) -> bool:
        fill = self._staged.array().metadata.fill_value
        return fill is not None and np.asarray(fill, value.dtype).tobytes() == value.tobytes()

    def writer(self, grid: Grid, local: bool) -> Writer | None:
        return self._writer(grid) if is_shared(self._path) else None

    def _writer(self, grid: Grid) -> ZarrWriter:
        stage = "" if self.location.is_url else self.stage.path
        return ZarrWriter(self.stage.data, grid, stage, self.is_durable)

    def publish(self, layout: Layout, result: Description) -> str | None:
        stage = self.stage
        chosen = self.choices.attrs or {}
        with contextlib.nullcontext() if self.location.is_url else staging.undisturbed(stage.path):
            if self._groups:
                result = with_coordinates(result)
                zarr_group.publish(stage, self._path, self._groups, result, chosen, self.is_durable)
                return None
            attrs = _place_attributes(result)
            dims = [name or f"dim_{axis}" for axis, name in enumerate(result.dims or ())] or None
            zarr_group.write_metadata(stage.data, dims, {**chosen, **attrs}, result.nodata)
            zarr_publish.put(stage.data, self._path, (), self.is_durable)
        is_lost = (result.coordinates and not attrs) or (result.place and result.place.gcps)
        inside = self.name.rstrip("/") + "/result"
        return f"coordinates. An array in a group, such as {inside}, has" if is_lost else None

    def tidy(self) -> None:
        forget_listings(self._path)
        zarr_publish.consolidate(self._groups)


def _compressor(name: str | None, version: int) -> Any:
    if name in (None, "none"):
        return None if name else "auto"
    kind, settings = _CODECS[str(name)]
    return {"id": kind, **settings} if version == 2 else {"name": kind, "configuration": settings}


def _place_attributes(result: Description) -> dict[str, Any]:
    """The place of an array that has no group, for GeoZarr's readers."""
    place = place_of(result)
    if place is None or place.transform is None:
        return {}
    attrs: dict[str, Any] = {"spatial:transform": place.transform}
    if result.dims:
        attrs["spatial:dimensions"] = [result.dim(axis) or f"dim_{axis}" for axis in place.axes]
    if place.crs is not None:
        attrs["proj:wkt2" if "[" in place.crs else "proj:code"] = place.crs
    return attrs


class _GivenZarr(GivenArray):
    def writer(self, grid: Grid, local: bool) -> Writer | None:
        path = path_of(self.holder)
        if path is None or not is_shared(path):
            return None
        if is_url(path):
            return ZarrWriter(path, grid, array=self.holder)  # its store has the credentials
        # Opened anew, since a store's own path may depend on the current folder. On another
        # machine, the same path may be another folder.
        return ZarrWriter(path, grid) if local else None


def given_output(array: Any, name: str) -> Destination:
    refuse_read_only(name, array.read_only)
    refuse_packed(name, cf.is_scaled(cf.packing(array.dtype, array.attrs)))
    path = path_of(array)
    output = _GivenZarr(array, name, None if path is None else (path, ""))
    output.nodata = cf.nodata_of(zarr_source.attributes(array))
    output.unit = tuple(max(1, n) for n in write_unit(array))
    return output

"""Writing Zarr arrays, so that no two workers ever touch one chunk or shard."""

import base64
import contextlib
import itertools
import json
import math
import os
import posixpath
import struct
import warnings
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles import cf, staging
from daskrig._tiles.choices import compression_of
from daskrig._tiles.description import Array, Description, Variable
from daskrig._tiles.formats import zarr_publish, zarr_source
from daskrig._tiles.formats.arrays import GivenArray, packed_output, read_only
from daskrig._tiles.formats.zarr_publish import ChunkNames, metadata_at
from daskrig._tiles.formats.zarr_stores import (
    forget_listings,
    join,
    metadata_file,
    node_at,
    open_at,
    path_of,
    read_json,
    write_unit,
)
from daskrig._tiles.gaps import can_hold, is_ordinary
from daskrig._tiles.grid import Grid, Shape, Window, cells, slab_grid
from daskrig._tiles.output import Destination, FileOutput, Writer
from daskrig._tiles.paths import Location, is_shared, is_url, library
from daskrig._tiles.place import place_of, with_coordinates
from daskrig._tiles.results import Layout, native
from daskrig._tiles.source import reading

LARGEST_CHUNK = 32 << 20
SMALLEST_CHUNK = 256 << 10  # to inherit from another format: a TIFF's strips would be too many
_CODECS: dict[str, tuple[str, dict[str, Any]]] = {
    "zstd": ("zstd", {"level": 3}),
    "deflate": ("gzip", {"level": 4}),
    "blosc": ("blosc", {"cname": "zstd", "clevel": 3}),
    "lz4": ("blosc", {"cname": "lz4", "clevel": 5}),
}


@dataclass(slots=True)
class _StagedArray:
    """Writes windows of the array on a stage."""

    path: str
    durable: bool = False
    _opened: dict[bool, Any] = field(default_factory=dict)

    def array(self, every_chunk: bool = True) -> Any:
        if every_chunk not in self._opened:
            self._opened[every_chunk] = open_at(self.path, "r+", every_chunk)
        return self._opened[every_chunk]

    def write(self, window: Window, data: Array) -> None:
        array = self.array()
        # Zarr's search for empty chunks takes a tenth of a filter's time. A look at the first
        # value of each chunk nearly always shows that there is none.
        corners = data[tuple(slice(None, None, n) for n in array.chunks)]
        fill = array.metadata.fill_value
        may_be_empty = fill is not None and np.any((corners == fill) | (corners != corners))
        self.array(every_chunk=not may_be_empty)[window] = data
        if self.durable and not is_url(self.path):
            self._sync(window)

    def _sync(self, window: Window) -> None:
        naming = ChunkNames.of(self.array().metadata.to_dict())
        positions = itertools.product(*cells(window, write_unit(self.array())))
        names = [naming.name(position) for position in positions]
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # it is empty
                staging.sync(f"{self.path}/{name}")
        # A chunk that lost its name in a power cut would read as fill values, with no error.
        for folder in {parent for name in names for parent in PurePosixPath(name).parents}:
            staging.sync_folder(f"{self.path}/{folder}")


def _takes_whole_chunks(array: Any, grid: Grid, layout: Layout) -> bool:
    """Whether a worker may write. Tiles that share a chunk are left to the driver."""
    if (array.shape, array.dtype) != (layout.shape, layout.dtype):
        return False
    unit = write_unit(array)
    return grid.aligned_with(tuple(unit[axis] for axis in layout.axes))


def _write_on_stage(
    staged: _StagedArray, grid: Grid, layout: Layout, window: Window, data: Array
) -> bool:
    with contextlib.ExitStack() as stack:
        if not is_url(staged.path):
            stack.enter_context(staging.writing_in(os.path.dirname(staged.path)))
            if metadata_file(staged.path) is None:
                return False
        if not _takes_whole_chunks(staged.array(), grid, layout):
            return False
        staged.write(window, data)
        return True


def choose_chunks(layout: Layout, grid: Grid, result: Description) -> tuple[Shape, Shape]:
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

    def __init__(self, location: Location) -> None:
        self._zarr = library("zarr", location.text)
        super().__init__(location)
        self._path = join(location.path, location.member)
        self.address = (self._path, "")
        self._staged = _StagedArray("")
        self._durable = False
        parts = location.member.split("/") if location.member else []
        self._groups = [join(location.path, "/".join(parts[:n])) for n in range(len(parts))]

    def plan(self, source: Description, axes: Shape) -> None:
        super().plan(source, axes)
        try:
            json.dumps(_as_json(self.choices.attrs or {}))
        except (TypeError, ValueError) as error:
            raise ConfigError(
                f"{self.name} keeps `attrs` as JSON: {error}. Give text, numbers or lists."
            ) from None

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
        self._staged = _StagedArray(self.stage.data, self._durable)
        if node_at(self.stage.data) is not None:
            return
        chunks, tile = choose_chunks(layout, grid, result)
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

    def writer(self, grid: Grid, local: bool, durable: bool) -> Writer | None:
        self._durable = self._staged.durable = durable
        write = partial(_write_on_stage, _StagedArray(self.stage.data, durable), grid)
        return write if is_shared(self._path) else None

    def publish(self, layout: Layout, result: Description, durable: bool) -> str | None:
        local = not self.location.is_url
        with staging.undisturbed(self.stage.path) if local else contextlib.nullcontext():
            if self._groups:
                self._publish_in_group(with_coordinates(result), durable)
                return None
            attrs = _place_attributes(result)
            dims = [result.dim(axis) or f"dim_{axis}" for axis in range(len(result.shape))]
            self._label_result(dims if result.dims else None, attrs, result)
            self._put(self.stage.data, self._path, durable)
        is_lost = (result.coordinates and not attrs) or (result.place and result.place.gcps)
        inside = self.name.rstrip("/") + "/result"
        return f"coordinates. An array in a group, such as {inside}, has" if is_lost else None

    def _publish_in_group(self, result: Description, durable: bool) -> None:
        version = metadata_at(self.stage.data)["zarr_format"]
        for path in self._groups:
            if node_at(path) is None:
                self._zarr.open_group(path, mode="a", zarr_format=version)
        arrays = self._arrays()
        labels = self._labels(result, arrays)
        # Coordinates that only the overwritten array has are in the way of ours. It needs them
        # to the last, so ours go in under other names first, and then again under their own.
        outdated = self._own_labels(arrays)
        if labels.clashes & outdated:
            self._add(labels, result, version, durable)
            self._remove(outdated & (labels.clashes | self._dependent(labels.clashes, arrays)))
            arrays = self._arrays()
            provisional = self._own_labels(arrays)
            self._add(self._labels(result, arrays), result, version, durable)
            self._remove(provisional - self._own_labels(self._arrays()))
        else:
            self._add(labels, result, version, durable)

    def _arrays(self) -> dict[str, Variable]:
        forget_listings(self._path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of files in the group that aren't Zarr's
            group = self._zarr.open_group(self._groups[-1], mode="r", use_consolidated=False)
            return {name: zarr_source.as_variable(array) for name, array in group.arrays()}

    def _labels(self, result: Description, arrays: dict[str, Variable]) -> cf.Labels:
        name = posixpath.basename(self._path)
        others = {key: each for key, each in arrays.items() if key != name}
        lengths = {
            d: n for each in others.values() for d, n in zip(each.dims, each.shape, strict=True)
        }
        return cf.labels_for(result, name, others.get, lengths.get)

    def _own_labels(self, arrays: dict[str, Variable]) -> set[str]:
        """The coordinates of the array at our path that no other array uses."""
        uses = {key: {*each.dims, *cf.described_by(each.attrs)} for key, each in arrays.items()}
        own = uses.pop(posixpath.basename(self._path), set()) & uses.keys()
        return own.difference(*(names for key, names in uses.items() if key not in own))

    def _dependent(self, dims: set[str], arrays: dict[str, Variable]) -> set[str]:
        return {name for name, each in arrays.items() if dims & set(each.dims)}

    def _remove(self, names: set[str]) -> None:
        for name in names:
            zarr_publish.remove_array(join(self._groups[-1], name), self._groups)

    def _add(self, labels: cf.Labels, result: Description, version: int, durable: bool) -> None:
        for name, variable in labels.variables.items():
            staged = f"{self.stage.path}/coordinate-{os.urandom(4).hex()}"
            self._write_coordinate(staged, variable, version)
            self._put(staged, join(self._groups[-1], name), durable)
        self._label_result(labels.dims, labels.attrs, result)
        self._put(self.stage.data, self._path, durable)

    def _label_result(
        self, dims: list[str] | None, attrs: cf.Attributes, result: Description
    ) -> None:
        _label(self.stage.data, dims, {**(self.choices.attrs or {}), **attrs}, result.nodata)

    def _write_coordinate(self, path: str, variable: Variable, version: int) -> None:
        attrs = dict(variable.attrs)
        fill = attrs.pop("_FillValue", None)
        array = self._zarr.create_array(
            path,
            shape=variable.shape,
            dtype=str if variable.dtype.kind == "U" else native(variable.dtype),
            chunks=slab_grid(variable.shape, None, cf.SLAB_VALUES).size,
            zarr_format=version,
            fill_value=fill,
            config={"write_empty_chunks": True},
        )
        for window in cf.windows(variable.shape):
            array[window] = variable.read(window)
        _label(path, list(variable.dims), attrs, fill)

    def _put(self, staged: str, target: str, durable: bool) -> None:
        if is_url(target) or (os.path.exists(target) and os.listdir(target)):
            zarr_publish.put(staged, target, self._groups, durable)
            return
        for name in zarr_publish.names_in(staged):
            if name.endswith(".partial"):  # from a worker that was killed while it wrote
                os.unlink(f"{staged}/{name}")
        os.rename(staged, target)

    def tidy(self) -> None:
        forget_listings(self._path)
        zarr_publish.consolidate(self._groups)


def _compressor(name: str | None, version: int) -> Any:
    if name in (None, "none"):
        return None if name else "auto"
    kind, settings = _CODECS[str(name)]
    return {"id": kind, **settings} if version == 2 else {"name": kind, "configuration": settings}


def _as_json(attrs: cf.Attributes) -> dict[str, Any]:
    return {
        key: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for key, value in attrs.items()
    }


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


def _label(path: str, dims: list[str] | None, attrs: cf.Attributes, nodata: Any) -> None:
    """Give a staged array its dimensions, attributes and gaps, as xarray stores them."""
    metadata = metadata_at(path)
    array = open_at(path)
    plain = _as_json(attrs)
    if nodata is not None and array.dtype.kind in "iuf":
        nodata = array.dtype.type(nodata).item()
        if metadata["zarr_format"] == 3:
            is_float = array.dtype.kind == "f"
            encoded = base64.b64encode(struct.pack("<d", nodata)).decode() if is_float else nodata
            plain["_FillValue"] = encoded
        elif not math.isnan(nodata) and (dims is None or array.metadata.fill_value != nodata):
            plain["missing_value"] = nodata
    if metadata["zarr_format"] == 3:
        metadata |= {"attributes": plain} | ({"dimension_names": dims} if dims else {})
        zarr_publish.write_json(f"{path}/zarr.json", metadata)
    else:
        names = {} if dims is None else {"_ARRAY_DIMENSIONS": dims}
        zarr_publish.write_json(f"{path}/.zattrs", plain | names)


@dataclass(slots=True)
class _GivenWriter:
    path: str
    grid: Grid
    array: Any = None

    def __call__(self, layout: Layout, window: Window, data: Array) -> bool:
        if self.array is None:
            self.array = open_at(self.path, "r+")
        if not _takes_whole_chunks(self.array, self.grid, layout):
            return False
        self.array[window] = data
        return True


class _GivenZarr(GivenArray):
    def writer(self, grid: Grid, local: bool, durable: bool) -> Writer | None:
        path = path_of(self.holder)
        if path is None or not is_shared(path):
            return None
        if is_url(path):
            return _GivenWriter(path, grid, self.holder)  # its store has the credentials
        # Opened anew, since a store's own path may depend on the current folder. On another
        # machine, the same path may be another folder.
        return _GivenWriter(path, grid) if local else None


def given_output(array: Any, name: str) -> Destination:
    if array.read_only:
        raise read_only(name)
    if cf.is_scaled(cf.packing(array.dtype, array.attrs)):
        raise packed_output(name)
    path = path_of(array)
    output = _GivenZarr(array, name, None if path is None else (path, ""))
    output.nodata = cf.nodata_of(zarr_source.attributes(array))
    output.unit = tuple(max(1, n) for n in write_unit(array))
    return output

"""Zarr arrays: formats 2 and 3, through version 2 or 3 of the library."""

import contextlib
import dataclasses
import itertools
import json
import math
import os
import posixpath
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles import staging
from daskrig._tiles.formats.arrays import GivenArray, read_only
from daskrig._tiles.grid import Grid, Shape, Window, cells
from daskrig._tiles.locations import Location, is_url, library, only_member, public
from daskrig._tiles.output import FileOutput, Model, Output, Writer
from daskrig._tiles.results import Array, Layout
from daskrig._tiles.source import Labels, Place, Source, file_version, reading

LARGEST_CHUNK = 32 << 20
_METADATA = ("zarr.json", ".zarray")


def _is_modern(zarr: Any) -> bool:
    return hasattr(zarr, "create_array")


def _open(path: str, mode: str = "r") -> Any:
    return library("zarr", public(path)).open_array(store=path, mode=mode)


def _join(path: str, member: str) -> str:
    return f"{path}/{member}" if member else path


def _text(path: str) -> bytes | None:
    try:
        if is_url(path):
            files, name = staging.file_system(path)
            return bytes(files.cat_file(name))
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def _node(path: str) -> tuple[str, int] | None:
    """Whether a path is an "array" or a "group", and in which format."""
    if (text := _text(f"{path}/zarr.json")) is not None:
        return json.loads(text)["node_type"], 3
    for name, kind in ((".zarray", "array"), (".zgroup", "group")):
        if _text(f"{path}/{name}") is not None:
            return kind, 2
    return None


def _unit(array: Any) -> Shape:
    """What can only be written whole."""
    return tuple(getattr(array, "shards", None) or array.chunks)


@dataclass(frozen=True, slots=True)
class _Reader:
    array: Any
    name: str

    def __call__(self, window: Window) -> Array:
        with reading(self.name):
            return np.asarray(self.array[window])


def open_path(location: Location) -> Source:
    zarr = library("zarr", location.text)
    with reading(location.text):
        member = location.member
        node = _node(_join(location.path, member))
        if node is not None and node[1] == 3 and not _is_modern(zarr):
            raise ConfigError(f"{location.text} is in Zarr format 3. Run: pip install 'zarr>=3'")
        if node is None or node[0] == "group":
            if _node(location.path) is None:
                raise FileNotFoundError("there is no Zarr array or group at that path")
            member = only_member(location, _arrays(zarr.open(location.path, mode="r")), "array")
        return _describe(_open(_join(location.path, member)), location.text)


def _arrays(group: Any) -> list[str]:
    """The names of a group's arrays, leaving out coordinates and single values."""
    if not hasattr(group, "arrays"):
        return []
    names = [name for name, array in group.arrays() if array.shape and _names(array) != (name,)]
    names += [f"{name}/{inner}" for name, child in group.groups() for inner in _arrays(child)]
    return sorted(names)


def _names(array: Any) -> tuple[str, ...] | None:
    names = getattr(getattr(array, "metadata", None), "dimension_names", None)
    names = names or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and len(names) == len(array.shape) and all(names) else None


def _address(array: Any) -> str | None:
    """An array's folder or URL. None if its store lives only in this process."""
    store = array.store
    kind, files = type(store).__name__, getattr(store, "fs", None)
    if kind in ("LocalStore", "DirectoryStore", "NestedDirectoryStore"):
        return os.path.realpath(_join(str(getattr(store, "root", None) or store.path), array.path))
    if kind not in ("FsspecStore", "FSStore") or files is None:
        return None
    files = getattr(files, "sync_fs", files)
    url: str = files.unstrip_protocol(_join(store.path.rstrip("/"), array.path))
    return os.path.realpath(url.removeprefix("file://")) if url.startswith("file://") else url


def _place(array: Any) -> Place | None:
    address = _address(array)
    return None if address is None else (address, "")


def _is_shared(address: str | None) -> bool:
    return address is not None and not address.startswith("memory://")


def _metadata_file(folder: str) -> str | None:
    return next(filter(os.path.isfile, (f"{folder}/{name}" for name in _METADATA)), None)


def open_array(array: Any, name: str) -> Source:
    return dataclasses.replace(_describe(array, public(_address(array) or name)), holder=array)


def _describe(array: Any, name: str) -> Source:
    address, read = _address(array), _Reader(array, name)
    packed = [key for key in ("scale_factor", "add_offset") if key in array.attrs]
    notice = (
        f"{name} has the attribute {' and '.join(packed)}, and the function gets the stored "
        "values. To decode them, open it with xarray and pass the DataArray."
    )
    source = Source(
        name,
        tuple(array.shape),
        np.dtype(array.dtype),
        read,
        chunks=tuple(max(1, n) for n in array.chunks),
        place=_place(array),
        labels=Labels(
            _names(array),
            zarr_format=getattr(getattr(array, "metadata", None), "zarr_format", 2),
            sharded=getattr(array, "shards", None) is not None,
        ),
        notices=(notice,) if packed else (),
    )
    if address is None or not _is_shared(address):
        return source
    # Zarr reads a chunk that it can't find as fill values, so a worker must prove its sight.
    if is_url(address):
        return dataclasses.replace(
            source, remote=_CheckedReader(read), version=lambda: _listing(array)
        )
    return dataclasses.replace(
        source,
        remote=_Reader(array, name) if _is_absolute(array) else _LateReader(address, name),
        witness=_metadata_file(address),
        version=lambda: _folder_version(address),
    )


def _is_absolute(array: Any) -> bool:
    return os.path.isabs(getattr(array.store, "root", None) or array.store.path)


@dataclass(slots=True)
class _LateReader:
    """Opens the array again, for a store whose path depends on the current folder."""

    path: str
    name: str
    array: Any = None

    def __call__(self, window: Window) -> Array:
        if self.array is None:
            self.array = _open(self.path)
        return _Reader(self.array, self.name)(window)


@dataclass(slots=True)
class _CheckedReader:
    read: _Reader
    checked: bool = False

    def __call__(self, window: Window) -> Array:
        if not self.checked:
            _reopen(self.read.array)
            self.checked = True
        return self.read(window)


def _reopen(array: Any) -> None:
    """Fail unless this process sees the array in its store."""
    found = library("zarr", "Zarr").open_array(store=array.store, path=array.path, mode="r")
    if (found.shape, found.dtype) != (array.shape, array.dtype):
        raise FileNotFoundError("another array is at that address")


def _folder_version(folder: str) -> object:
    paths = (f"{parent}/{name}" for parent, _, names in os.walk(folder) for name in names)
    return sorted((path.removeprefix(folder), *file_version(path)) for path in paths)


def _listing(array: Any) -> object:
    files = array.store.fs
    files = type(files)(*files.storage_args, **files.storage_options | {"asynchronous": False})
    files.invalidate_cache()
    found = files.find(_join(array.store.path.rstrip("/"), array.path), detail=True)
    marks = ("size", "ETag", "etag", "mtime", "LastModified", "last_modified")
    return sorted((name, *(str(info.get(mark)) for mark in marks)) for name, info in found.items())


@dataclass(slots=True)
class _StageWriter:
    path: str
    grid: Grid
    durable: bool
    array: Any = None

    def __call__(self, layout: Layout, window: Window, data: Array) -> bool:
        # Zarr would make the folder again, after the driver has published or removed it.
        if not is_url(self.path) and _metadata_file(self.path) is None:
            return False
        if self.array is None:
            self.array = _open(self.path, "r+")
        unit = _unit(self.array)
        if (self.array.shape, self.array.dtype) != (layout.shape, layout.dtype):
            return False
        if not self.grid.aligned_with(tuple(unit[axis] for axis in layout.axes)):
            return False
        _write(self.array, self.path, window, data, self.durable)
        return True


def _write(array: Any, path: str, window: Window, data: Array, durable: bool) -> None:
    array[window] = data
    if durable and not is_url(path):
        prefix, separator = ("c/", "/") if os.path.exists(f"{path}/zarr.json") else ("", ".")
        for position in itertools.product(*cells(window, _unit(array))):
            with contextlib.suppress(FileNotFoundError):  # a chunk of fill values has no file
                staging.sync(f"{path}/{prefix}{separator.join(map(str, position))}")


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
    from_zarr = model.source is not None and model.source.labels.zarr_format is not None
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
        self._path = _join(location.path, location.member)
        self.place = (self._path, "")
        self._array: Any = None
        self._durable = False
        parts = location.member.split("/") if location.member else []
        self._parents = [_join(location.path, "/".join(parts[:n])) for n in range(len(parts))]

    def exists(self) -> bool:
        with reading(self.name):
            node = _node(self._path)
            parents = [_node(parent) for parent in self._parents]
        if any(parent and parent[0] == "array" for parent in parents):
            raise ConfigError(f"{self.name} lies inside an array, not a group.")
        if node is not None and node[0] == "group":
            raise ConfigError(
                f"{self.name} is a Zarr group, which is never overwritten. "
                f"Name an array in it, as in {self.name.rstrip('/') + '/result'!r}."
            )
        in_the_way = (
            os.listdir(self._path) if os.path.isdir(self._path) else os.path.exists(self._path)
        )
        if node is None and in_the_way:
            raise ConfigError(
                f"{self.name} exists and is no Zarr array, so it is never overwritten. "
                "Remove it, or choose another path."
            )
        return node is not None

    def start(self, layout: Layout, grid: Grid, model: Model) -> None:
        if _node(self.stage.data) is None:
            self.stage.create()
            self._create(layout, grid, model)
        self._array = _open(self.stage.data, "r+")

    def _create(self, layout: Layout, grid: Grid, model: Model) -> None:
        labels = model.source.labels if model.source else Labels()
        chunks, tile = choose_chunks(layout, grid, model)
        group = _node(self.location.path) if self._parents else None
        version = group[1] if group else labels.zarr_format
        if not _is_modern(self._zarr) and version == 3:
            raise ConfigError(f"{self.name} is in Zarr format 3. Run: pip install 'zarr>=3'")
        version = (version or 3) if _is_modern(self._zarr) else 2
        prefix = f"{posixpath.basename(self.location.member)}_dim".lstrip("_")
        names = model.dimensions(layout, prefix) if labels.dimensions else None
        settings: dict[str, Any] = {"shape": layout.shape, "dtype": layout.dtype, "chunks": chunks}
        if version == 3:
            settings |= {"dimension_names": names, "shards": tile if labels.sharded else None}
        elif names:
            settings["fill_value"] = None  # xarray would read the default, 0, as missing
        if _is_modern(self._zarr):
            if settings.get("fill_value", 0) is None or layout.dtype.kind in "fc":
                # A chunk of -0.0 counts as empty in some versions, and would come back as 0.0.
                settings["config"] = {"write_empty_chunks": True}
            array = self._zarr.create_array(self.stage.data, zarr_format=version, **settings)
        else:
            array = self._zarr.open_array(self.stage.data, mode="w", **settings)
        if names and version == 2:
            array.attrs["_ARRAY_DIMENSIONS"] = list(names)

    def staged(self, layout: Layout) -> bool:
        try:
            array = _open(self.stage.data)
        except (OSError, ValueError):
            return False
        return bool(array.shape == layout.shape and array.dtype == layout.dtype)

    def write(self, window: Window, data: Array) -> None:
        _write(self._array, self.stage.data, window, data, self._durable)

    def writer(self, grid: Grid, local: bool, durable: bool) -> Writer | None:
        self._durable = durable
        return _StageWriter(self.stage.data, grid, durable) if _is_shared(self._path) else None

    def publish(self, layout: Layout, model: Model, durable: bool) -> None:
        node = _node(self.stage.data)
        assert node is not None
        version = {"zarr_format": node[1]} if _is_modern(self._zarr) else {}
        for parent in self._parents:
            if _node(parent) is None:
                self._zarr.open_group(parent, mode="a", **version)
        if self.location.is_url:
            _copy_into_place(self.stage.data, self._path)
        else:
            _remove_scraps(self.stage.data)
            if os.path.exists(self._path):
                os.rename(self._path, f"{self.stage.path}/old-{os.urandom(4).hex()}")
            os.rename(self.stage.data, self._path)

    def tidy(self) -> None:
        # A group's consolidated metadata would hide the new array, or describe the old one.
        for parent in reversed(self._parents):
            consolidated = json.loads(_text(f"{parent}/zarr.json") or "{}")
            if consolidated.get("consolidated_metadata") or _text(f"{parent}/.zmetadata"):
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._zarr.consolidate_metadata(parent)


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
    last = {f"/{name}" for name in _METADATA}
    for group in (last.intersection(old), set(old) - last):
        if group:
            files.rm([target + name for name in group])
    for folder in {posixpath.dirname(target + name) for name in names}:
        files.makedirs(folder, exist_ok=True)
    for batch in (sorted(set(names) - last), sorted(last.intersection(names))):
        if batch:
            files.copy([origin + name for name in batch], [target + name for name in batch])


@dataclass(slots=True)
class _GivenWriter:
    array: Any
    grid: Grid

    def __call__(self, layout: Layout, window: Window, data: Array) -> bool:
        unit = _unit(self.array)
        if layout.shape != self.array.shape or layout.dtype != self.array.dtype:
            return False
        if not self.grid.aligned_with(tuple(unit[axis] for axis in layout.axes)):
            return False
        self.array[window] = data
        return True


class _GivenZarr(GivenArray):
    def writer(self, grid: Grid, local: bool, durable: bool) -> Writer | None:
        address = _address(self.holder)
        if address is None or not _is_shared(address):
            return None
        # On another machine, the same path may be another folder.
        if is_url(address) or (local and _is_absolute(self.holder)):
            return _GivenWriter(self.holder, grid)
        return None


def given_output(array: Any, name: str) -> Output:
    if array.read_only:
        raise read_only(name)
    output = _GivenZarr(array, name, _place(array))
    output.unit = tuple(max(1, n) for n in _unit(array))
    return output

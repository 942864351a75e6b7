"""Reading Zarr arrays."""

import base64
import contextlib
import posixpath
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.formats.decoding import decoded
from daskrig._tiles.formats.source import Source, reading
from daskrig._tiles.formats.zarr_stores import forget_listings, join, node_at, open_at, path_of
from daskrig._tiles.grid import Array, Window
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.description import Description, Storage, Variable
from daskrig._tiles.paths import Location, is_shared, library, only_member, public

# For the start of a codec's name, the package that has it.
_CODEC_PACKAGES = {
    "imagecodecs": "imagecodecs",
    "pcodec": "'numcodecs[pcodec]'",
    "zfpy": "'numcodecs[zfpy]'",
    "msgpack": "'numcodecs[msgpack]'",
    "crc32c": "'numcodecs[crc32c]'",
    "blosc2": "ocf-blosc2",
    "wavpack": "wavpack-numcodecs",
    "flac": "flac-numcodecs",
    "gribscan": "gribscan",
    "grib": "kerchunk",
}


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    with reading(name):
        try:
            yield
        except (ValueError, KeyError) as error:
            text = f"{type(error).__name__} {error}"
            codec = re.search(
                r"(?is)(?:unknown ?codec|codec not available).*?['\"]+([\w.:/-]+)", text
            )
            if codec is None:
                raise
            short = codec[1].removeprefix("numcodecs.")
            known = [each for start, each in _CODEC_PACKAGES.items() if short.startswith(start)]
            fix = f"Run: pip install {known[0]}" if known else "Install the package that has it"
            raise ConfigError(
                f"{name} needs the codec {codec[1]!r}, which Zarr can't find. {fix}\n"
                "  If it is installed, register its codecs before the call."
            ) from error


def _read(array: Any, name: str, window: Window) -> Array:
    with _reading(name):
        return np.asarray(array[window])


def open_path(location: Location, decode: bool | None) -> Source:
    zarr = library("zarr", location.text)
    with _reading(location.text):
        forget_listings(location.path)
        member = location.member
        node = node_at(join(location.path, member))
        if node is None or node[0] == "group":
            if node_at(location.path) is None:
                raise FileNotFoundError("there is no Zarr array or group at that path")
            member = only_member(location, _arrays(zarr.open(location.path, mode="r")), "array")
        return _describe(open_at(join(location.path, member)), location.text, decode)


def open_dataset(array: Any, name: str, decode: bool | None) -> Source:
    return replace(_describe(array, public(path_of(array) or name), decode), holder=array)


def _arrays(group: Any) -> list[str]:
    """The names of a group's arrays, leaving out coordinates and single values."""
    if not hasattr(group, "arrays"):
        return []
    arrays = dict(group.arrays())
    names = [name for name, array in arrays.items() if array.shape and dims_of(array) != (name,)]
    coordinates = {
        name for node in (group, *arrays.values()) for name in cf.described_by(node.attrs)
    }
    names = [name for name in names if name not in coordinates] or names
    names += [f"{name}/{inner}" for name, child in group.groups() for inner in _arrays(child)]
    return sorted(names)


def dims_of(array: Any) -> tuple[str, ...] | None:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and len(names) == len(array.shape) and all(names) else None


def attributes(array: Any) -> dict[str, Any]:
    """With the `_FillValue` that xarray would see."""
    attrs = dict(array.attrs)
    if array.metadata.zarr_format == 2:
        # Any other program's fill value is most likely Zarr's default, 0, and no gap.
        if "_ARRAY_DIMENSIONS" in attrs and array.metadata.fill_value is not None:
            attrs["_FillValue"] = array.metadata.fill_value
    elif isinstance(attrs.get("_FillValue"), str) and array.dtype.kind == "f":
        with contextlib.suppress(ValueError, struct.error):  # JSON has no NaN, so it is in base64.
            (attrs["_FillValue"],) = struct.unpack("<d", base64.b64decode(attrs["_FillValue"]))
    return attrs


def as_variable(array: Any) -> Variable:
    dims = dims_of(array) or ("",) * len(array.shape)
    if array.dtype.kind in "OTU" and len(array.shape) < 2:
        return Variable.of(dims, np.array(np.asarray(array[...]).tolist(), str), attributes(array))
    read = partial(_read, array, array.path)
    return Variable(dims, array.shape, array.dtype, attributes(array), read)


def _find(array: Any, name: str) -> Variable | None:
    """The array of that name in the same group."""
    path = path_of(array)
    try:
        if array.path:
            member = posixpath.join(posixpath.dirname(array.path), name)
            return as_variable(library("zarr", name).open_array(array.store, path=member, mode="r"))
        # It was opened by its own path, so its store doesn't reach the group.
        if path is not None and node_at(posixpath.dirname(path)) is not None:
            return as_variable(open_at(join(posixpath.dirname(path), name)))
    except (FileNotFoundError, PermissionError, ValueError):
        pass
    return None


def _describe(array: Any, name: str, decode: bool | None) -> Source:
    path = path_of(array)
    read = partial(_read, array, name)
    attrs = attributes(array)
    storage = Storage(
        chunks=tuple(max(1, n) for n in array.chunks),
        zarr_format=array.metadata.zarr_format,
        sharded=array.shards is not None,
        fill_value=array.metadata.fill_value,
    )
    description = Description(
        tuple(array.shape), np.dtype(array.dtype), dims=dims_of(array), storage=storage
    )
    description = cf.describe(description, attrs, partial(_find, array))
    source = Source(name, description, read, address=None if path is None else (path, ""))
    if path is not None and is_shared(path):
        # No files here: `identity` lists those of every Zarr array that a reader holds.
        source = replace(source, remote=read, version=lambda: array.path)
    if decode is False or not cf.packing(source.dtype, attrs):
        return source
    return decoded(source, attrs).read_as("decoded")

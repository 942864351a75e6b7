"""Reading Zarr arrays."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.formats.netcdf import described_by
from daskrig._tiles.formats.zarr_stores import (
    address_of,
    is_modern,
    is_shared,
    join,
    node_at,
    open_at,
    place_of,
)
from daskrig._tiles.grid import Window
from daskrig._tiles.locations import Location, library, only_member, public
from daskrig._tiles.results import Array
from daskrig._tiles.source import Labels, Source, reading


def _read(array: Any, name: str, window: Window) -> Array:
    with reading(name):
        return np.asarray(array[window])


def open_path(location: Location) -> Source:
    zarr = library("zarr", location.text)
    with reading(location.text):
        member = location.member
        node = node_at(join(location.path, member))
        if node is not None and node[1] == 3 and not is_modern(zarr):
            raise ConfigError(f"{location.text} is in Zarr format 3. Run: pip install 'zarr>=3'")
        if node is None or node[0] == "group":
            if node_at(location.path) is None:
                raise FileNotFoundError("there is no Zarr array or group at that path")
            member = only_member(location, _arrays(zarr.open(location.path, mode="r")), "array")
        return _describe(open_at(join(location.path, member)), location.text)


def open_array(array: Any, name: str) -> Source:
    return dataclasses.replace(_describe(array, public(address_of(array) or name)), holder=array)


def _arrays(group: Any) -> list[str]:
    """The names of a group's arrays, leaving out coordinates and single values."""
    if not hasattr(group, "arrays"):
        return []
    arrays = dict(group.arrays())
    names = [name for name, array in arrays.items() if array.shape and _names(array) != (name,)]
    labels = {name for node in (group, *arrays.values()) for name in described_by(node.attrs)}
    names = [name for name in names if name not in labels] or names
    names += [f"{name}/{inner}" for name, child in group.groups() for inner in _arrays(child)]
    return sorted(names)


def _names(array: Any) -> tuple[str, ...] | None:
    names = getattr(getattr(array, "metadata", None), "dimension_names", None)
    names = names or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and len(names) == len(array.shape) and all(names) else None


def _describe(array: Any, name: str) -> Source:
    address, read = address_of(array), partial(_read, array, name)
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
        place=place_of(array),
        labels=Labels(
            _names(array),
            zarr_format=getattr(getattr(array, "metadata", None), "zarr_format", 2),
            sharded=getattr(array, "shards", None) is not None,
        ),
        notices=(notice,) if packed else (),
    )
    if address is None or not is_shared(address):
        return source
    # Its version needs no files: stamps list those of every Zarr array that a reader holds.
    return dataclasses.replace(source, remote=read, version=lambda: array.path)

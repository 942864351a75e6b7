"""Publishing a Zarr array in a group, with its coordinates beside it as xarray stores them."""

import base64
import math
import os
import posixpath
import struct
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from daskrig._tiles.formats import zarr_publish, zarr_source
from daskrig._tiles.formats.staging import Stage
from daskrig._tiles.formats.zarr_publish import metadata_at
from daskrig._tiles.formats.zarr_stores import forget_listings, join, node_at, open_at
from daskrig._tiles.grid import slab_grid
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.coordinates import Additions, additions_for
from daskrig._tiles.metadata.description import Description, Variable
from daskrig._tiles.paths import library
from daskrig._tiles.results import native


def publish(
    stage: Stage,
    path: str,
    groups: Sequence[str],
    result: Description,
    attrs: cf.Attributes,
    durable: bool,
) -> None:
    """`groups` are those above `path`, the outermost first."""
    name = posixpath.basename(path)
    version = metadata_at(stage.data)["zarr_format"]
    for group in groups:
        if node_at(group) is None:
            library("zarr", name).open_group(group, mode="a", zarr_format=version)

    def add(added: Additions) -> None:
        for key, variable in added.variables.items():
            staged = f"{stage.path}/coordinate-{os.urandom(4).hex()}"
            _write_coordinate(staged, variable, version)
            zarr_publish.put(staged, join(groups[-1], key), groups, durable)
        write_metadata(stage.data, added.dims, {**attrs, **added.attrs}, result.nodata)
        zarr_publish.put(stage.data, path, groups, durable)

    def remove(keys: set[str]) -> None:
        for key in keys:
            zarr_publish.remove_array(join(groups[-1], key), groups)

    arrays = _arrays_in(groups[-1])
    added = _additions(result, name, arrays)
    outdated = _own_coordinates(name, arrays)
    add(added)
    if added.clashes & outdated:
        # Coordinates that only the overwritten array had were in the way of ours. It needed them
        # to the last, so ours went in under other names. Now they go in again under their own.
        dependent = {key for key, each in arrays.items() if added.clashes & set(each.dims)}
        remove(outdated & (added.clashes | dependent))
        arrays = _arrays_in(groups[-1])
        add(_additions(result, name, arrays))
        remove(_own_coordinates(name, arrays) - _own_coordinates(name, _arrays_in(groups[-1])))


def _arrays_in(path: str) -> dict[str, Variable]:
    forget_listings(path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of files in the group that aren't Zarr's
        group = library("zarr", "Zarr").open_group(path, mode="r", use_consolidated=False)
        return {name: zarr_source.as_variable(array) for name, array in group.arrays()}


def _additions(result: Description, name: str, arrays: dict[str, Variable]) -> Additions:
    others = {key: each for key, each in arrays.items() if key != name}
    sides = {d: n for each in others.values() for d, n in zip(each.dims, each.shape, strict=True)}
    return additions_for(result, name, others.get, sides.get)


def _own_coordinates(name: str, arrays: dict[str, Variable]) -> set[str]:
    """The coordinates of one array that no other array uses."""
    uses = {key: {*each.dims, *cf.described_by(each.attrs)} for key, each in arrays.items()}
    own = uses.pop(name, set()) & uses.keys()
    return own.difference(*(names for key, names in uses.items() if key not in own))


def _write_coordinate(path: str, variable: Variable, version: int) -> None:
    attrs = dict(variable.attrs)
    fill = attrs.pop("_FillValue", None)
    array = library("zarr", "Zarr").create_array(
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
    write_metadata(path, variable.dims, attrs, fill)


def write_metadata(
    path: str, dims: Sequence[str] | None, attrs: cf.Attributes, nodata: Any
) -> None:
    """Give a staged array its dimensions, attributes and gaps, as xarray stores them."""
    metadata = metadata_at(path)
    array = open_at(path)
    plain = as_json(attrs)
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


def as_json(attrs: cf.Attributes) -> dict[str, Any]:
    return {
        key: value.tolist() if isinstance(value, np.ndarray | np.generic) else value
        for key, value in attrs.items()
    }

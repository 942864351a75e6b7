"""xarray's `DataArray` as a source that is never loaded whole, and as a result."""

import contextlib
import math
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.formats import stale_place
from daskrig._tiles.formats.arrays import is_like
from daskrig._tiles.formats.decoding import decoded
from daskrig._tiles.formats.source import Source, ask_for_decode, file_version
from daskrig._tiles.grid import Array, Window
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.description import Description, Storage, Variable
from daskrig._tiles.metadata.place import with_current_transform
from daskrig._tiles.results import native


def open_xarray(
    array: Any, name: str, decode: bool | None, open_data: Callable[[Any], Source]
) -> Source:
    """Its values are taken as xarray holds them, unless `decode` says otherwise."""
    source = _open_values(array, name, open_data)
    attrs = dict(array.attrs)
    attrs.setdefault("grid_mapping", array.encoding.get("grid_mapping"))
    attrs["coordinates"] = " ".join(str(each) for each in array.coords if each not in array.dims)
    description = replace(source.description, dims=tuple(map(str, array.dims)))
    description = cf.describe(description, attrs, partial(_find, array))
    if description.nodata is None and array.encoding.keys() & set(cf.FILLS):
        description = replace(description, nodata=math.nan if array.dtype.kind == "f" else None)
    source = replace(source, description=description, data_array=array)
    source = stale_place.checked(source, array)

    # rioxarray names these only where they differ from band to band.
    # They stay on a band that was selected, and no longer say which one is its own.
    is_raster = "band" in (*array.dims, *array.coords) or "rasterio_dtype" in array.encoding
    if decode is not False and attrs.keys() & {"scales", "offsets"} and is_raster:
        raise ConfigError(
            f"The bands of {name} have different scales or offsets. Pass decode=False for the "
            "stored values. For real ones, pass the file's path and decode=True."
        )
    if decode is None and "rasterio_dtype" in array.encoding and cf.is_scaled(attrs):
        raise ask_for_decode(name.capitalize(), "a scale or offset")
    if decode is False and cf.is_scaled(array.encoding):
        raise ConfigError(
            f"decode=False asks for stored values, but xarray has decoded {name} already. "
            "Open it with mask_and_scale=False."
        )
    if decode:
        if not cf.is_scaled(attrs):  # rioxarray gives every raster a scale of 1
            attrs = {key: attrs[key] for key in attrs.keys() - {"scale_factor", "add_offset"}}
        unpacked = array.copy(deep=False)
        unpacked.attrs = cf.without_packing(array.attrs)
        source = replace(decoded(source, attrs).read_as("decoded"), data_array=unpacked)
    return source


def _open_values(array: Any, name: str, open_data: Callable[[Any], Source]) -> Source:
    variable = array.variable
    # xarray has no public way to tell whether `data` would load the file.
    if variable.chunks is not None or getattr(variable, "_in_memory", False):
        source = open_data(variable.data)
        if not is_like(variable.data, "dask", "Array"):
            return source
    else:
        read = partial(_load, variable)
        preferred = array.encoding.get("preferred_chunks") or {}
        chunks: Any = tuple(preferred.get(dimension) for dimension in array.dims)
        regular = all(isinstance(n, int) and n > 0 for n in chunks)
        storage = Storage(chunks if regular else None)
        source = Source(name, Description(array.shape, array.dtype, storage=storage), read, read)

    path = array.encoding.get("source")
    if not (isinstance(path, str) and os.path.isfile(path)):
        return source
    path = os.path.realpath(path)
    graph_version = source.version

    def version() -> object:
        return file_version(path), graph_version() if graph_version else _selection(array)

    member = "" if path.lower().endswith((".tif", ".tiff")) else str(array.name)
    holds_the_data = not path.lower().endswith(".vrt")
    return replace(
        source, witness=path, version=version if holds_the_data else None, address=(path, member)
    )


def _load(variable: Any, window: Window) -> Array:
    return np.array(variable[window].values)


def _selection(array: Any) -> object:
    """Which part of its file a lazy array shows, as far as that can be seen."""
    corner = array.variable[tuple(slice(0, 64) for _ in array.dims)].values
    coordinates = {
        str(name): value.values for name, value in array.coords.items() if value.ndim < 2
    }
    return str(array.name), array.dims, corner, coordinates


def _find(array: Any, name: str) -> Variable | None:
    import xarray

    if name not in array.coords:
        # xarray leaves a grid mapping behind in the file, unless it is told otherwise.
        if name not in array.dims and "source" in array.encoding:
            with (
                contextlib.suppress(OSError, ValueError, KeyError),
                xarray.open_dataset(array.encoding["source"], decode_cf=False) as file,
            ):
                return Variable.of((), 0, file[name].attrs)
        return None
    variable = array.coords.variables[name]
    if variable.dtype.kind == "O" and all(isinstance(each, str) for each in variable.values.flat):
        return Variable.of(variable.dims, variable.values.astype(str), variable.attrs)
    if variable.dtype.kind in "MmO":
        variable = variable.to_base_variable()
        for coder in (xarray.coders.CFDatetimeCoder(), xarray.coders.CFTimedeltaCoder()):
            variable = coder.encode(variable)
    dims = tuple(map(str, variable.dims))
    return Variable(dims, variable.shape, variable.dtype, variable.attrs, partial(_load, variable))


def data_array_like(
    original: Any, data: Array, result: Description, scaled: Collection[int]
) -> Any:
    """A result as a `DataArray`, with the name, attributes and coordinates of its source.

    `scaled` are the axes of the source along which the result has other pixels.
    """
    kept = {dim for dim in original.dims if str(dim) in (result.dims or ())}
    by_name = {str(dim): dim for dim in kept}
    dims = []
    for axis in range(data.ndim):
        unnamed = f"dim_{axis}"
        while unnamed in by_name:
            unnamed += "_"
        dims.append(by_name.get(result.dim(axis) or "", unnamed))
    dropped = [name for name, value in original.coords.items() if not kept >= set(value.dims)]

    # On another dtype, the packing would make a saved result read back as other numbers.
    same = data.dtype == native(original.dtype)
    attrs = dict(original.attrs) if same else cf.without_packing(original.attrs)
    if result.nodata is None or math.isnan(result.nodata):
        attrs = {key: value for key, value in attrs.items() if key not in cf.FILLS}
    elif not same and (data == result.nodata).any():
        attrs["_FillValue"] = data.dtype.type(result.nodata)
    moved = {original.dims[axis] for axis in scaled}
    stale = [name for name, value in original.coords.items() if moved & set(value.dims)]
    coords = original.drop_vars([*dropped, *stale]).coords
    array = type(original)(data, coords=coords, dims=dims, name=original.name, attrs=attrs)
    if moved:
        array = _with_new_pixels(array, with_current_transform(result), stale)
    if original.encoding.get("grid_mapping") in coords:
        array.encoding["grid_mapping"] = original.encoding["grid_mapping"]
    return array


def _with_new_pixels(array: Any, result: Description, stale: list[Any]) -> Any:
    for name in stale:
        if (each := result.coordinates.get(str(name))) is not None:
            values = cf.real_values(each)
            about_time = ("units", "calendar") if values.dtype.kind in "MO" else ()
            attrs = {key: value for key, value in each.attrs.items() if key not in about_time}
            array = array.assign_coords({name: (each.dims, values, attrs)})
    for name in cf.mapping_names(result.grid_mapping)[:1]:
        if name in array.coords and name in result.coordinates:
            array = array.assign_coords({name: ((), 0, dict(result.coordinates[name].attrs))})
    array.attrs.pop("res", None)
    for key in array.attrs.keys() & {"transform", "spatial:transform"}:
        del array.attrs[key]
        if result.place is not None and result.place.transform is not None:
            array.attrs[key] = result.place.transform
    return array

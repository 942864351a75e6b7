"""Arrays of Dask, xarray and netCDF4, which are only ever loaded a window at a time."""

import contextlib
import math
import os
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles import cf
from daskrig._tiles.description import Array, Description, Storage, Variable
from daskrig._tiles.formats.arrays import is_like
from daskrig._tiles.grid import Window
from daskrig._tiles.paths import library
from daskrig._tiles.place import mapping_of, with_current_transform
from daskrig._tiles.results import native
from daskrig._tiles.source import Source, ask_for_decode, file_version

PATCH = 64  # pixels along each axis


def _compute(array: Any, scheduler: Any, window: Window) -> Array:
    block: Array = np.array(array[window].compute(scheduler=scheduler), subok=True)
    return block


def _load(variable: Any, window: Window) -> Array:
    return np.array(variable[window].values)


def open_dask(array: Any, name: str) -> Source:
    from distributed import futures_of

    if any(np.isnan(n) for n in array.shape):
        raise ConfigError(f"The shape of {name} is unknown. Call its compute_chunk_sizes() first.")
    # Only their own client can fetch the chunks of a persisted array.
    futures = futures_of(array)
    read = partial(_compute, array, futures[0].client.get if futures else "synchronous")
    chunks = tuple(max(1, n) for n in array.chunksize)
    return Source(
        name,
        Description(tuple(array.shape), array.dtype, storage=Storage(chunks)),
        read,
        remote=None if futures else read,
        holder=array,
        version=lambda: array.name,
        costly=len(array.dask) > 8 * array.npartitions,
    )


def wrapped(array: Any) -> list[Any]:
    """The objects that `from_array` and `from_zarr` put behind a Dask array."""
    layers = array.dask.layers
    return [
        each for name in layers if name.startswith("original-") for each in layers[name].values()
    ]


def with_netcdf_coordinates(source: Source) -> Source:
    """netCDF4 masks and scales values for itself, so only their place is taken from the file."""
    variable = source.holder

    def find(name: str) -> Variable | None:
        group = variable.group()
        while name not in group.variables and group.parent is not None:
            group = group.parent
        if (found := group.variables.get(name)) is None:
            return None
        attrs = _without_packing(found.__dict__) if found.scale else found.__dict__

        def read(window: Window) -> Array:
            masked = np.ma.asarray(found[window or ...])
            values = masked.filled(np.nan) if masked.dtype.kind == "f" else masked.data
            return np.asarray(values, str if found.dtype is str else None)

        corner = read(tuple(slice(0, None if found.ndim == 1 else 1) for _ in found.shape))
        return Variable(found.dimensions, found.shape, corner.dtype, attrs, read)

    plain = source.description
    described = cf.describe(replace(plain, dims=variable.dimensions), variable.__dict__, find)
    return replace(source, description=replace(described, nodata=plain.nodata))


def open_xarray(
    array: Any, name: str, decode: bool | None, open_data: Callable[[Any], Source]
) -> Source:
    """Its values are taken as xarray holds them, unless `decode` says otherwise."""
    source = _open_values(array, name, open_data)
    attrs = dict(array.attrs)
    attrs.setdefault("grid_mapping", array.encoding.get("grid_mapping"))
    attrs["coordinates"] = " ".join(str(each) for each in array.coords if each not in array.dims)
    if "nodatavals" in attrs:  # from xarray's old `open_rasterio`
        attrs.setdefault("_FillValue", attrs["nodatavals"])
    description = replace(source.description, dims=tuple(map(str, array.dims)))
    description = cf.describe(description, attrs, partial(_find, array))
    if description.nodata is None and array.encoding.keys() & set(cf.FILLS):
        description = replace(description, nodata=math.nan if array.dtype.kind == "f" else None)
    source = replace(source, description=description, data_array=array)
    source = _without_stale_points(source, array)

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
        unpacked.attrs = _without_packing(array.attrs)
        source = replace(cf.decoded(source, attrs).read_as("decoded"), data_array=unpacked)
    return source


def _without_stale_points(source: Source, array: Any) -> Source:
    """Control points and RPCs count the file's pixels, and slicing leaves them as they were."""
    described = source.description
    mapping = mapping_of(described)
    path = array.encoding.get("source")
    if mapping is None or not mapping.attrs.keys() & {"gcps", "rpcs"} or not isinstance(path, str):
        return source
    if "rasterio_dtype" not in array.encoding or not os.path.isfile(path):
        return source
    rioxarray = library("rioxarray", source.name)
    is_scaled = "scale_factor" in array.encoding
    with rioxarray.open_rasterio(path, mask_and_scale=is_scaled) as original:
        theirs = original[original.rio.grid_mapping].attrs
        stale = [key for key in ("gcps", "rpcs") if mapping.attrs.get(key, "") == theirs.get(key)]
        ours = {dim: n for dim, n in array.sizes.items() if dim in ("y", "x")}
        is_whole = list(ours.items()) == [(dim, original.sizes[dim]) for dim in "yx"]
        if not stale or (is_whole and not _is_flipped(array, original)):
            return source
        if original.rio.transform().is_identity:
            return replace(source, is_misplaced=True)
    attrs = {key: value for key, value in mapping.attrs.items() if key not in stale}
    name = cf.mapping_names(described.grid_mapping)[0]  # Its coordinates still place it.
    coordinates = {**described.coordinates, name: replace(mapping, attrs=attrs)}
    return replace(source, description=replace(described, coordinates=coordinates))


def _is_flipped(array: Any, original: Any) -> bool:
    """Without coordinates only the pixels can tell: a patch of them fits the file better so."""
    if all(dim in each.coords for dim in "yx" for each in (array, original)):
        return any(_rises(array[dim].values) != _rises(original[dim].values) for dim in "yx")
    patch = {dim: slice(n := array.sizes[dim] // 3, n + PATCH) for dim in "yx"}
    ours = array.isel(patch).transpose(..., "y", "x").values
    ours = ours.reshape(-1, *ours.shape[-2:])[0]

    def matches(y: int, x: int) -> int:
        bands = original[:, ::y, ::x].isel(patch).values
        return int((bands == ours).sum(axis=(1, 2)).max())

    return max(matches(1, -1), matches(-1, 1), matches(-1, -1)) > matches(1, 1)


def _rises(values: Array) -> bool:
    return bool(values[-1] > values[0])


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


def _without_packing(attrs: cf.Attributes) -> dict[str, Any]:
    return {key: value for key, value in attrs.items() if key not in cf.ABOUT_STORED_VALUES}


def like(original: Any, data: Array, result: Description, scaled: Collection[int]) -> Any:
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
    attrs = dict(original.attrs) if same else _without_packing(original.attrs)
    if result.nodata is None or math.isnan(result.nodata):
        attrs = {key: value for key, value in attrs.items() if key not in cf.FILLS}
    elif not same and (data == result.nodata).any():
        attrs["_FillValue"] = data.dtype.type(result.nodata)
    moved = {original.dims[axis] for axis in scaled}
    stale = [name for name, value in original.coords.items() if moved & set(value.dims)]
    coords = original.drop_vars([*dropped, *stale]).coords
    labelled = type(original)(data, coords=coords, dims=dims, name=original.name, attrs=attrs)
    if moved:
        labelled = _with_new_pixels(labelled, with_current_transform(result), stale)
    if original.encoding.get("grid_mapping") in coords:
        labelled.encoding["grid_mapping"] = original.encoding["grid_mapping"]
    return labelled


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

"""Dask arrays and xarray's `DataArray`s, which are only ever loaded a window at a time."""

import dataclasses
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.formats import netcdf
from daskrig._tiles.formats.arrays import is_like
from daskrig._tiles.grid import Window
from daskrig._tiles.output import Model
from daskrig._tiles.results import Array, Layout, native
from daskrig._tiles.source import Auxiliary, Coordinate, Labels, Source, file_version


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
    return Source(
        name,
        tuple(array.shape),
        array.dtype,
        read,
        remote=None if futures else read,
        chunks=tuple(max(1, n) for n in array.chunksize),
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


def open_xarray(array: Any, name: str, open_data: Callable[[Any, str], Source]) -> Source:
    variable = array.variable
    # xarray has no public way to tell whether `data` would load the file.
    if variable.chunks is not None or getattr(variable, "_in_memory", False):
        source = open_data(variable.data, name)
        lazy = is_like(variable.data, "dask", "Array")
    else:
        lazy = True
        read = partial(_load, variable)
        preferred = array.encoding.get("preferred_chunks") or {}
        chunks = tuple(preferred.get(dimension) for dimension in array.dims)
        source = Source(
            name,
            array.shape,
            array.dtype,
            read,
            remote=read,
            chunks=chunks if all(isinstance(n, int) and n > 0 for n in chunks) else None,  # type: ignore[arg-type]
        )
    path = array.encoding.get("source")
    if lazy and isinstance(path, str) and os.path.isfile(path):
        path, graph = os.path.realpath(path), source.version

        def version() -> object:
            return file_version(path), graph() if graph else _describe(array)

        place = (path, "" if path.lower().endswith((".tif", ".tiff")) else str(array.name))
        source = dataclasses.replace(source, witness=path, version=version, place=place)
    packing = netcdf.read_packing(array.dtype, array.attrs)
    if packing and (packing.scale not in (None, 1) or packing.offset not in (None, 0)):
        notice = (
            f"The values of {name} are packed ({packing}), and the function gets them as stored. "
            f"Only a returned DataArray of {native(array.dtype)} keeps the packing attributes."
        )
        source = dataclasses.replace(source, notices=(*source.notices, notice))
    return dataclasses.replace(source, labels=_labels(array))


def _describe(array: Any) -> object:
    """Which part of its file a lazy array shows, as far as that can be seen."""
    corner = array.variable[tuple(slice(0, 64) for _ in array.dims)].values
    coordinates = {
        str(name): value.values for name, value in array.coords.items() if value.ndim < 2
    }
    return str(array.name), array.dims, corner, coordinates


def _labels(array: Any) -> Labels:
    from xarray.conventions import encode_cf_variable

    mapping = netcdf.words(array.attrs.get("grid_mapping", array.encoding.get("grid_mapping")))

    def coordinates() -> dict[str, Coordinate]:
        stacked = [name for name, index in array.indexes.items() if index.nlevels > 1]
        named = [name for name in array.dims if name in array.coords and name not in stacked]
        encoded = {name: encode_cf_variable(array[name].variable) for name in named}
        return {str(name): Coordinate(value.values, value.attrs) for name, value in encoded.items()}

    def auxiliaries() -> dict[str, Auxiliary]:
        found = {}
        for name, value in array.coords.variables.items():
            if name in netcdf.mappings(mapping):
                found[name] = Auxiliary(value.attrs)
            elif name not in array.dims and value.dtype.kind in "iufMm":
                each = value if value.dtype.kind in "iuf" else encode_cf_variable(value)
                found[str(name)] = Auxiliary(
                    each.attrs, tuple(map(str, each.dims)), each.shape, partial(_load, each)
                )
        return found

    dimensions = tuple(map(str, array.dims))
    labels = Labels(dimensions, coordinates, auxiliaries, " ".join(mapping), xarray=array)
    rio = getattr(array, "rio", None)  # there if the caller has imported rioxarray
    if rio is None or rio.crs is None:
        return labels
    georeference = {"crs": rio.crs, "transform": rio.transform()}
    return dataclasses.replace(labels, georeference=georeference, nodata=rio.nodata)


def labelled(data: Array, layout: Layout, model: Model) -> Any:
    """Give a result the coordinates and attributes of the source, if that was a `DataArray`."""
    original = model.labels.xarray
    if original is None:
        return data
    origins = model.origins(layout)
    kept = {original.dims[origin] for origin in origins if origin is not None}
    dimensions = []
    for axis, origin in enumerate(origins):
        name = f"dim_{axis}" if origin is None else original.dims[origin]
        while origin is None and name in kept:
            name += "_"
        dimensions.append(name)
    dropped = [name for name, value in original.coords.items() if not kept >= set(value.dims)]
    # On another dtype, they would make a saved result read back as other numbers.
    stale = () if data.dtype == native(original.dtype) else netcdf.ABOUT_STORED_VALUES
    return type(original)(
        data,
        coords=original.drop_vars(dropped).coords,
        dims=dimensions,
        name=original.name,
        attrs={key: value for key, value in original.attrs.items() if key not in stale},
    )

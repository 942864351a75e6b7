"""Arrays of Dask and netCDF4, which are only ever loaded a window at a time."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.formats.source import Source
from daskrig._tiles.grid import Array, Window
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.description import Description, Storage, Variable


def _compute(array: Any, scheduler: Any, window: Window) -> Array:
    block: Array = np.array(array[window].compute(scheduler=scheduler), subok=True)
    return block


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
        attrs = cf.without_packing(found.__dict__) if found.scale else found.__dict__

        def read(window: Window) -> Array:
            masked = np.ma.asarray(found[window or ...])
            values = masked.filled(np.nan) if masked.dtype.kind == "f" else masked.data
            return np.asarray(values, str if found.dtype is str else None)

        corner = read(tuple(slice(0, None if found.ndim == 1 else 1) for _ in found.shape))
        return Variable(found.dimensions, found.shape, corner.dtype, attrs, read)

    plain = source.description
    described = cf.describe(replace(plain, dims=variable.dimensions), variable.__dict__, find)
    return replace(source, description=replace(described, nodata=plain.nodata))

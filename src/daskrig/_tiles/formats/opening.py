"""From what the caller passed as `source` and `out`, to sources and outputs."""

import contextlib
import importlib
import itertools
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.choices import Output
from daskrig._tiles.formats import arrays, data_arrays, lazy, npy
from daskrig._tiles.formats.arrays import is_like
from daskrig._tiles.formats.output import Destination, FileOutput
from daskrig._tiles.formats.pickling import zarr_arrays_in
from daskrig._tiles.formats.source import Address, Source
from daskrig._tiles.metadata import cf
from daskrig._tiles.paths import Format, Location, locate

# For each format: the module that reads it, the one that writes it, and its class there.
_MODULES: dict[Format, tuple[str, str, str]] = {
    "npy": ("npy", "npy", "NpyOutput"),
    "zarr": ("zarr_source", "zarr_output", "ZarrOutput"),
    "raster": ("raster_source", "tiff_output", "TiffOutput"),
    "hdf5": ("hdf5_source", "hdf5_output", "Hdf5Output"),
}
# The library and class of each format's open objects.
_OPEN: dict[Format, tuple[str, str]] = {
    "zarr": ("zarr", "Array"),
    "raster": ("rasterio", "DatasetBase"),
    "hdf5": ("h5py", "Dataset"),
}


def _module(name: str) -> Any:
    """Importing every format would take a twentieth of a second, while the workers wait."""
    return importlib.import_module(f"daskrig._tiles.formats.{name}")


def _format_of(value: Any) -> Format | None:
    return next((name for name, kind in _OPEN.items() if is_like(value, *kind)), None)


def open_sources(given: Any, decode: bool | None) -> list[Source]:
    if decode not in (None, True, False):
        raise ConfigError(f"`decode` is True, False or None, not {decode!r}.")
    if given is None:
        return []
    if isinstance(given, list) and not all(map(_is_path, given)):
        raise ConfigError(
            "`source` is a list. Pass a tuple for several sources, or numpy.asarray(it) for one."
        )
    return [open_source(value, name, decode) for name, value in _named(given, "source")]


def open_location(location: Location, decode: bool | None) -> Source:
    return cast(Source, _module(_MODULES[location.format][0]).open_path(location, decode))


def open_source(value: Any, name: str, decode: bool | None) -> Source:
    if _is_path(value):
        return open_location(locate(value), decode)
    if isinstance(value, np.ndarray):
        mapped = npy.open_memmap(value, name)
        return mapped or arrays.open_array(value, name, decode, _mapped(value))
    if kind := _format_of(value):
        return cast(Source, _module(_MODULES[kind][0]).open_dataset(value, name, decode))
    if is_like(value, "xarray", "DataArray"):
        return data_arrays.open_xarray(
            value, name, decode, partial(open_source, name=name, decode=False)
        )
    if is_like(value, "dask", "Array"):
        return lazy.open_dask(value, name)
    if is_like(value, "netCDF4", "Variable"):
        return lazy.with_netcdf_coordinates(arrays.open_array(value, name, decode, None))
    if _is_array(value, "__getitem__"):
        return arrays.open_array(value, name, decode, None)
    raise _not_an_array(value, name)


def open_outputs(given: Any) -> list[Destination]:
    """There are none if the function's first result is to say how many there are."""
    if given is None:
        return []
    return [_open_output(value, name) for name, value in _named(given, "output")]


def _open_output(value: Any, name: str) -> Destination:
    if value is None:
        return arrays.NewArray()
    if isinstance(value, Output) and not _is_path(value.path):
        given = type(value.path).__name__
        raise ConfigError(f"`Output` takes a path, not a {given}. Pass that as `out` itself.")
    if _is_path(value):
        location = locate(value)
        _, module, writer = _MODULES[location.format]
        output: FileOutput = getattr(_module(module), writer)(location)
        output.choices = value if isinstance(value, Output) else output.choices
        return output
    if is_like(value, "xarray", "DataArray"):
        if not getattr(value.variable, "_in_memory", False):
            raise ConfigError(f"{name} is a lazy DataArray, which can't be filled. Give a path.")
        inner = _open_output(value.data, name)
        inner.nodata = cf.nodata_of(value.attrs)
        return inner
    if isinstance(value, np.ndarray):
        arrays.refuse_read_only(name, not value.flags.writeable)
        return arrays.GivenArray(value, name, _mapped(value))
    if kind := _format_of(value):
        return cast(Destination, _module(_MODULES[kind][1]).given_output(value, name))
    if is_like(value, "dask", "Array"):
        raise ConfigError(f"{name} is a Dask array, which can't be filled. Give a path.")
    if _is_array(value, "__setitem__"):
        return arrays.GivenArray(value, name)
    raise _not_an_array(value, name)


def refuse_overlaps(sources: Sequence[Source], outputs: Sequence[Destination]) -> None:
    for source, output in itertools.product(sources, outputs):
        if any(_overlap(each, output) for each in (source, *behind(source))):
            raise ConfigError(
                f"The output would overwrite its own source: {source.name} is still needed "
                "for halos and retries. Write the result somewhere else."
            )
    for first, second in itertools.combinations(outputs, 2):
        if _overlap(first, second):
            raise ConfigError(f"Two results would go to {first.name}. Give each its own output.")


def behind(source: Source) -> list[Source]:
    """What a lazy array reads from."""
    values = lazy.wrapped(source.holder) if is_like(source.holder, "dask", "Array") else []
    found = []
    for value in (*values, *zarr_arrays_in(source.remote)):
        with contextlib.suppress(ConfigError):
            found.append(replace(open_source(value, source.name, False), holder=value))
    return found


def _overlap(a: Source | Destination, b: Destination) -> bool:
    if isinstance(a.holder, np.ndarray) and isinstance(b.holder, np.ndarray):
        if np.shares_memory(a.holder, b.holder):
            return True
        if npy.mapped_root(a.holder) is npy.mapped_root(b.holder):
            return False
    elif a.holder is not None and a.holder is b.holder:
        return True
    return a.address is not None and a.address == b.address


def _mapped(array: Any) -> Address | None:
    root = npy.mapped_root(array)
    return None if root is None else (os.path.realpath(str(root.filename)), "")


def _named(given: Any, noun: str) -> list[tuple[str, Any]]:
    if not isinstance(given, tuple | list):
        return [(f"the {noun}", given)]
    if not given:
        raise ConfigError(f"The tuple of {noun}s is empty. Pass at least one, or None.")
    return [(f"{noun} {number}", value) for number, value in enumerate(given)]


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_array(value: Any, method: str) -> bool:
    return all(hasattr(value, name) for name in ("shape", "dtype", method))


def _not_an_array(value: Any, name: str) -> ConfigError:
    several = is_like(value, "xarray", "Dataset") or any(
        is_like(value, library, "Group") for library in ("zarr", "h5py")
    )
    fix = "Pass one of its arrays, as in data['name']." if several else "Pass an array or a path."
    return ConfigError(f"{name.capitalize()} is a {type(value).__name__}. {fix}")

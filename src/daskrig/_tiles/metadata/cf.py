"""The CF conventions, which NetCDF, Zarr and xarray share: packed values, and coordinates."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from daskrig._tiles.grid import Array, Shape, Window, slabs, whole
from daskrig._tiles.metadata.description import Description, Place, Variable
from daskrig._tiles.paths import library

FILLS = ("_FillValue", "missing_value")
PACKING = ("scale_factor", "add_offset", *FILLS, "_Unsigned")
ABOUT_STORED_VALUES = (*PACKING, "valid_range", "valid_min", "valid_max")
MAPPING_SIGNS = {"crs_wkt", "spatial_ref", "grid_mapping_name", "GeoTransform"}  # in a grid mapping
SLAB_VALUES = 1 << 20
_NOT_COPIED = ("CLASS", "NAME", "REFERENCE_LIST", "DIMENSION_LIST", "_Netcdf4", "_ARRAY", "bounds")

Attributes = Mapping[str, Any]
Find = Callable[[str], Variable | None]  # the variable of that name, beside an array


# Values and gaps


def packing(dtype: np.dtype[Any], attrs: Attributes) -> dict[str, Any]:
    """The attributes that make real values differ from stored ones."""
    if dtype.kind not in "iuf":
        return {}
    found: dict[str, Any] = {}
    for name in PACKING[:-1]:
        value = np.asarray(attrs.get(name, []))
        if value.dtype.kind == "U":
            with contextlib.suppress(ValueError):  # Text such as "none" marks nothing.
                found[name] = float(value.item())
        elif value.dtype.kind in "iuf" and not np.isnan(value).all():  # NaN is a gap as it is.
            found[name] = attrs[name]
    if dtype.kind in "iu" and "_Unsigned" in attrs:
        found["_Unsigned"] = attrs["_Unsigned"]
    if attrs.get("dtype") == "bool":  # as xarray stores it
        found["dtype"] = "bool"
    return found


def nodata_of(attrs: Attributes) -> Any:
    fills = [np.ravel(attrs[name]) for name in FILLS if name in attrs]
    return next((f[0].item() for f in fills if f.size and f.dtype.kind in "iuf"), None)


def is_scaled(attrs: Attributes) -> bool:
    return bool(
        np.any(attrs.get("scale_factor", 1) != 1) or np.any(attrs.get("add_offset", 0) != 0)
    )


def decode(stored: Array, attrs: Attributes) -> Array:
    xarray = library("xarray", "Decoding packed values")
    variable = ([f"axis{n}" for n in range(stored.ndim)], stored, dict(attrs))
    dataset = xarray.decode_cf(xarray.Dataset({"values": variable}), decode_timedelta=False)
    return np.asarray(dataset["values"].values)


def real_values(variable: Variable, window: Window | None = None) -> Array:
    """A coordinate's values, unpacked, and as dates if they count from one."""
    stored = variable.read(whole(variable.shape) if window is None else window)
    attrs = packing(variable.dtype, variable.attrs)
    if " since " in str(variable.attrs.get("units")):
        attrs |= {
            key: variable.attrs[key] for key in ("units", "calendar") if key in variable.attrs
        }
        try:
            return decode(stored, attrs)
        except (ValueError, OverflowError):  # such as "months since", which has no dates
            del attrs["units"]
    return decode(stored, attrs) if attrs else stored


# Reading coordinates


def words(value: object) -> list[str]:
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    return text.split() if isinstance(text, str) else []


def mapping_names(grid_mapping: object) -> list[str]:
    """The variables that `crs`, or the long form `crs: x y`, names."""
    parts = words(grid_mapping)
    return [word[:-1] for word in parts if word.endswith(":")] or parts


def mapping_attrs(array: Description) -> list[str]:
    """Its grid mappings, in a form that can be compared."""
    found = filter(None, map(array.coordinates.get, mapping_names(array.grid_mapping)))
    return [as_text(each.attrs) for each in found]


def as_text(attrs: Attributes) -> str:
    return repr({key: np.ravel(attrs[key]).tolist() for key in sorted(attrs) if key not in FILLS})


def described_by(attrs: Attributes) -> list[str]:
    """The variables that only say where this one's values lie."""
    names = words(attrs.get("coordinates")) + words(attrs.get("bounds"))
    return names + mapping_names(attrs.get("grid_mapping"))


def describe(array: Description, attrs: Attributes, find: Find) -> Description:
    """Add the gaps, coordinates and place that an array's attributes name."""
    nodata = nodata_of(attrs)
    dims = [dim for dim in array.dims or () if dim]
    lengths = dict(zip(array.dims or (), array.shape, strict=False))
    mappings = mapping_names(attrs.get("grid_mapping"))
    coordinates = {}
    for name in (*dims, *words(attrs.get("coordinates")), *mappings):
        if (found := find(name)) is None:
            continue
        if name in mappings:  # only its attributes matter
            found = Variable.of((), np.int32(0), _without(found.attrs, FILLS))
        fits = tuple(map(lengths.get, found.dims)) == found.shape
        if fits and found.dtype.kind in "iufU":
            coordinates[name] = replace(found, attrs=storable(found.attrs))

    grid_mapping = " ".join(words(attrs.get("grid_mapping")))
    if not mappings:  # xarray's arithmetic drops the attribute, and keeps the variable
        unnamed = [name for name, each in coordinates.items() if MAPPING_SIGNS & set(each.attrs)]
        grid_mapping = unnamed[0] if len(unnamed) == 1 else ""
    array = replace(array, nodata=nodata, coordinates=coordinates, grid_mapping=grid_mapping)
    return array if grid_mapping else replace(array, place=_place_in_attributes(array, attrs))


def _place_in_attributes(array: Description, attrs: Attributes) -> Place | None:
    """As older programs state it, and as a Zarr array that has no group does."""
    crs = attrs.get("proj:wkt2") or attrs.get("proj:code") or attrs.get("crs")
    crs = f"EPSG:{crs}" if isinstance(crs, int | np.integer) else crs
    if not (isinstance(crs, str) and any(sign in crs for sign in ":=[")):
        crs = None
    stated = np.ravel(attrs.get("spatial:transform", attrs.get("transform", [])))
    is_transform = stated.dtype.kind in "iuf" and stated.size in (6, 9)
    transform = tuple(map(float, stated[:6])) if is_transform else None
    last = len(array.shape) - 1
    if last < 1 or not (crs or "spatial:transform" in attrs):
        return None
    names = attrs.get("spatial:dimensions", ())
    axes = [axis for axis in range(last + 1) if array.dim(axis) in names]
    axes = axes or sorted(array.axes_of("y") + array.axes_of("x"))
    rows, columns = axes if len(axes) == 2 else (last - 1, last)
    return Place((rows, columns), crs, transform)


def _without(attrs: Attributes, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in attrs.items() if not name.startswith(names)}


def storable(attrs: Attributes) -> dict[str, Any]:
    return {
        name: value
        for name, value in _without(attrs, (*_NOT_COPIED, "coordinates")).items()
        if isinstance(value, str) or np.asarray(value).dtype.kind in "iuf"
    }


def windows(shape: Shape) -> list[Window]:
    """The pieces in which to go through a variable."""
    return list(slabs(shape, None, SLAB_VALUES)) if shape else [()]


def without_packing(attrs: Attributes) -> dict[str, Any]:
    return {key: value for key, value in attrs.items() if key not in ABOUT_STORED_VALUES}

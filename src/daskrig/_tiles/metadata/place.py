"""Between the two ways to say where pixels lie: GDAL's transform, and CF's coordinates.

rioxarray translates the CRS. It is imported only if there is one, because that takes a second.
"""

import contextlib
import json
from dataclasses import replace
from typing import Any

import numpy as np

from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.description import Description, Place, Variable
from daskrig._tiles.paths import library

TOLERANCE = 0.05  # of a pixel: coordinates in single precision are no closer to their grid
_ROUNDING = 1e-6  # of a pixel
_MAPPING = "spatial_ref"

Transform = tuple[float, ...]


def place_of(array: Description) -> Place | None:
    """The array's place as GDAL would say it. None if it has none, or no regular grid."""
    axes = map_axes(array)
    if axes is None:
        return None
    stated = array.place or Place(axes)
    if (mapping := mapping_of(array)) is not None:
        stated = _read_mapping(mapping, axes)
    elif stated.crs is None and not array.grid_mapping and _is_in_degrees(array, axes):
        stated = replace(stated, crs="EPSG:4326")
    if stated.gcps:
        return stated
    transform = _transform(array, axes, stated.transform, stated.crs)
    # A CRS alone would put an irregular grid in the wrong place.
    is_crs_alone = array.place is not None and stated.crs and not any(map(array.coordinate, axes))
    if not (transform or stated.rpcs or is_crs_alone):
        return None
    return replace(stated, transform=transform)


def crs_of(array: Description) -> str | None:
    """The CRS that the array states, whether or not its grid is regular."""
    if (mapping := mapping_of(array)) is not None:
        return _read_mapping(mapping, (0, 1)).crs
    return array.place.crs if array.place else None


def with_coordinates(array: Description) -> Description:
    """The same array with its place as CF says it."""
    if mapping_of(array) is not None:
        return with_current_transform(array)
    place = array.place
    if place is None or not (place.crs or place.transform or place.gcps or place.rpcs):
        return array
    dims = list(array.dims or [None] * len(array.shape))
    for axis, name in zip(place.axes, "yx", strict=True):
        dims[axis] = dims[axis] or name
    attrs, axis_attrs = _write_mapping(place)
    added = {_MAPPING: Variable.of((), np.int32(0), attrs)}
    if place.transform is not None:
        a, b, c, d, e, f = place.transform
        # A rotated grid has no coordinates of one axis each. Its GeoTransform says it all.
        steps = [("y", e, f), ("x", a, c)] if b == d == 0 else []
        for axis, (role, step, start) in zip(place.axes, steps, strict=False):
            centres = start + step * (np.arange(array.shape[axis]) + 0.5)
            added[str(dims[axis])] = Variable.of([str(dims[axis])], centres, axis_attrs[role])
    coordinates = {**added, **array.coordinates}
    array = replace(array, dims=tuple(dims), coordinates=coordinates, grid_mapping=_MAPPING)
    return with_current_transform(array)


def pixels_apart(first: Transform, second: Transform, height: int, width: int) -> float:
    """How far apart two transforms put the corners of an array."""
    ours = np.reshape(first, (2, 3))
    theirs = np.reshape(second, (2, 3))
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    pixel = np.abs(ours[:, :2]).max(axis=1, keepdims=True)
    return float((np.abs((ours - theirs) @ corners) / pixel).max())


def map_axes(array: Description) -> tuple[int, int] | None:
    """The axes of the rows and the columns."""
    xs = array.axes_of("x")
    ys = array.axes_of("y")
    if len(xs) == len(ys) == 1 and xs != ys:
        return min(xs + ys), max(xs + ys)
    if array.place is not None:
        return array.place.axes
    last = len(array.shape) - 1
    return (last - 1, last) if mapping_of(array) is not None and last > 0 else None


def mapping_of(array: Description) -> Variable | None:
    names = cf.mapping_names(array.grid_mapping)
    return array.coordinates.get(names[0]) if names else None


def _is_in_degrees(array: Description, axes: tuple[int, int]) -> bool:
    def is_geographic(each: Variable | None) -> bool:
        return each is not None and (
            str(each.attrs.get("units")).startswith(("degrees_", "degree_"))
            or each.attrs.get("standard_name") in ("latitude", "longitude")
            or each.dims[0] in ("lat", "lon", "latitude", "longitude")
        )

    return all(is_geographic(array.coordinate(axis)) for axis in axes)


def stored_transform(mapping: Variable) -> Transform | None:
    with contextlib.suppress(KeyError, ValueError):
        c, a, b, f, d, e = map(float, str(mapping.attrs["GeoTransform"]).strip("[]").split())
        return a, b, c, d, e, f
    return None


def geotransform(transform: Transform) -> str:
    return " ".join(repr(float(transform[n])) for n in (2, 0, 1, 5, 3, 4))


def with_current_transform(array: Description) -> Description:
    """Slicing a DataArray leaves its GeoTransform behind, and readers would trust it."""
    mapping = mapping_of(array)
    axes = map_axes(array)
    if mapping is None or axes is None or (stored := stored_transform(mapping)) is None:
        return array
    attrs = {key: value for key, value in mapping.attrs.items() if key != "GeoTransform"}
    current = _transform(array, axes, stored, None)
    if current == stored:
        return array
    if current is not None and not is_transposed(array, axes):
        attrs["GeoTransform"] = geotransform(current)
    name = cf.mapping_names(array.grid_mapping)[0]
    return replace(array, coordinates={**array.coordinates, name: replace(mapping, attrs=attrs)})


def is_transposed(array: Description, axes: tuple[int, int]) -> bool:
    return array.axes_of("x") == [axes[0]]


def _transform(
    array: Description, axes: tuple[int, int], stored: Transform | None, crs: str | None
) -> Transform | None:
    """The transform that the coordinates give, because `stored` may be from before a slicing."""
    height, width = (array.shape[axis] for axis in axes)
    if stored is not None and is_transposed(array, axes):
        stored = tuple(stored[n] for n in (1, 0, 2, 4, 3, 5))
    y_axis, x_axis = reversed(axes) if is_transposed(array, axes) else axes
    # rioxarray gives a rotated grid the coordinates `xc` and `yc`, each of two axes.
    x = array.coordinate(x_axis) or array.coordinates.get("xc")
    y = array.coordinate(y_axis) or array.coordinates.get("yc")
    if x is None or y is None:
        return stored
    dims = [array.dim(axis) for axis in axes]
    found: list[float] = []
    for coordinate, known in ((x, stored and stored[:3]), (y, stored and stored[3:])):
        terms = _fit(coordinate, dims, known)
        if terms is None:
            return None
        found += [term * _to_crs_units(coordinate, array, crs) for term in terms]
    # The stored one is exact, where coordinates have been rounded.
    if stored is not None and pixels_apart(tuple(found), stored, height, width) < _ROUNDING:
        return stored
    return tuple(found)


def _fit(coordinate: Variable, dims: list[str | None], known: Any) -> list[float] | None:
    """A coordinate's step for each column, its step for each row, and its value at the corner."""
    if coordinate.dtype.kind not in "iuf" or not set(coordinate.dims) <= set(dims):
        return None
    steps = [0.0, 0.0]
    first = 0.0
    for position, dim in enumerate(coordinate.dims):
        line = [slice(0, 1)] * len(coordinate.dims)
        line[position] = slice(0, coordinate.shape[position])
        values = cf.real_values(coordinate, tuple(line)).ravel().astype(float)
        term = 1 - dims.index(dim)
        if len(values) > 1:
            steps[term] = (values[-1] - values[0]) / (len(values) - 1)
        elif len(values) and known:
            steps[term] = known[term]
        else:
            return None
        first = values[0]
        error = np.abs(values - first - steps[term] * np.arange(len(values))).max()
        # Single precision can't hold fine steps far from zero.
        rounding = np.spacing(np.abs(values).max().astype(np.result_type(coordinate.dtype, "f4")))
        if not error <= TOLERANCE * abs(steps[term]) + rounding:
            return None
    return [*steps, first - sum(steps) / 2] if any(steps) else None


def _to_crs_units(coordinate: Variable, array: Description, crs: str | None) -> float:
    """CF lets a projection's coordinates have other units than its CRS."""
    units = str(coordinate.attrs.get("units"))
    mapping = mapping_of(array)
    if crs is None or mapping is None:
        return 1.0
    if units.startswith("rad"):  # the scanning angles of a geostationary satellite
        return float(mapping.attrs.get("perspective_point_height", 1))
    if units == "km" or units.startswith("kilomet"):
        parsed = library("rasterio", "A CRS").CRS.from_user_input(crs)
        return 1000 / float(parsed.linear_units_factor[1]) if parsed.is_projected else 1.0
    return 1.0


def _small_data_array(mapping_attrs: Any) -> Any:
    library("rioxarray", "Keeping the CRS from one format to another")
    coordinates = {"y": [0.0], "x": [0.0], _MAPPING: ((), 0, dict(mapping_attrs))}
    return library("xarray", "A CRS").DataArray([[0]], coordinates, ("y", "x"))


def _read_mapping(mapping: Variable, axes: tuple[int, int]) -> Place:
    rio = _small_data_array(mapping.attrs).rio
    rpcs = None
    if "rpcs" in mapping.attrs:
        rpcs = library("rasterio.rpc", "A CRS").RPC(**json.loads(mapping.attrs["rpcs"]))
    crs = rio.crs.to_wkt() if rio.crs else None
    return Place(axes, crs, stored_transform(mapping), rio.get_gcps() or (), rpcs)


def _write_mapping(place: Place) -> tuple[dict[str, Any], dict[str, Any]]:
    """The attributes of a grid mapping, and those of the coordinates `x` and `y`."""
    small = _small_data_array({})
    if place.crs:
        small = small.rio.write_crs(place.crs).rio.write_coordinate_system()
    if place.gcps:
        small = small.rio.write_gcps(place.gcps, place.crs)
    attrs = dict(small[_MAPPING].attrs)
    if place.transform:
        attrs["GeoTransform"] = geotransform(place.transform)
    if place.rpcs:
        attrs["rpcs"] = json.dumps(place.rpcs.to_dict())
    return attrs, {role: small[role].attrs for role in "xy"}

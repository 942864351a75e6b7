"""Whether the place that a `DataArray` states still fits its pixels.

Coordinates follow a slice or a flip. Control points, RPCs and a transform don't: they go on
counting the pixels of the file that the array came from. So where no coordinates stand in for
them, they are believed only if the caller wrote them, or the array is seen to be the whole file.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskrig._tiles.formats.source import Source
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.place import map_axes, mapping_of, stored_transform
from daskrig._tiles.paths import library

_POINTS = ("gcps", "rpcs")
_TRANSFORMS = ("GeoTransform", "transform", "spatial:transform")
_NO_TRANSFORM = (None, (1, 0, 0, 0, 1, 0))


def checked(source: Source, array: Any) -> Source:
    """Without stale points, if coordinates still place it. Otherwise marked as misplaced."""
    described = source.description
    if (axes := map_axes(described)) is None:
        return source
    mapping = mapping_of(described)
    stored = stored_transform(mapping) if mapping else described.place and described.place.transform
    has_transform = stored not in _NO_TRANSFORM
    has_points = mapping is not None and bool(mapping.attrs.keys() & _POINTS)
    has_coordinates = all(map(described.coordinate, axes)) or "xc" in described.coordinates
    if not has_points and (has_coordinates or not has_transform):
        return source
    if _fits(array, [array.dims[axis] for axis in axes], _POINTS if has_points else _TRANSFORMS):
        return source
    if mapping is None or not (has_transform and has_coordinates):
        return replace(source, is_misplaced=True)
    attrs = {key: value for key, value in mapping.attrs.items() if key not in _POINTS}
    name = cf.mapping_names(described.grid_mapping)[0]
    coordinates = {**described.coordinates, name: replace(mapping, attrs=attrs)}
    return replace(source, description=replace(described, coordinates=coordinates))


def _fits(array: Any, dims: list[Any], keys: Sequence[str]) -> bool:
    ours = _stated(array)
    with contextlib.suppress(Exception), _reopened(array) as original:  # unless it has no file
        theirs = _stated(original)
        are_own = [ours[key] != theirs.get(key) for key in keys if key in ours]
        return (bool(are_own) and all(are_own)) or _has_pixels_of(original, array, dims)
    # Arithmetic makes xarray forget the file, but leaves traces of one.
    signs = ("AREA_OR_POINT", "GeoTransform") if keys == _POINTS else ("AREA_OR_POINT",)
    mappings = [each for each in array.coords.values() if each.attrs.keys() & keys]
    if not (ours.keys() & signs or any("source" in each.encoding for each in (array, *mappings))):
        return True
    # For a raster with no transform, rioxarray's coordinates count the file's pixels.
    return dims == ["y", "x"] and all(
        np.array_equal(array[dim], np.arange(array.sizes[dim]) + 0.5) for dim in dims
    )


def _stated(array: Any) -> dict[str, str]:
    holders = [array, *(each for each in array.coords.values() if not each.ndim)]
    return {key: str(value) for each in holders for key, value in each.attrs.items()}


@contextlib.contextmanager
def _reopened(array: Any) -> Iterator[Any]:
    path = array.encoding["source"]
    options = {"mask_and_scale": cf.is_scaled(array.encoding)}
    if "rasterio_dtype" in array.encoding:
        with library("rioxarray", "A raster").open_rasterio(path, **options) as original:
            yield original
    else:
        with library("xarray", "A file").open_dataset(path, decode_coords="all", **options) as file:
            yield file[array.name]


def _has_pixels_of(original: Any, array: Any, dims: list[Any]) -> bool:
    sizes = [(dim, array.sizes[dim]) for dim in dims]
    if sizes != [(dim, n) for dim, n in original.sizes.items() if dim in dims]:
        return False
    if all(dim in each.coords for dim in dims for each in (array, original)):
        return all(np.array_equal(array[dim], original[dim]) for dim in dims)
    # Only the values can show a flip. One row has to be that of a band in the file.
    rows, columns = dims
    row = {rows: array.sizes[rows] // 3}
    ours = array.isel({dim: 0 for dim in array.dims if dim != columns} | row).values
    theirs = original.isel(row).transpose(..., columns).values
    return bool(((theirs == ours) | (ours != ours)).all(axis=-1).any())

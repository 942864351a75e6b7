"""The coordinates and the place of a result with larger or smaller pixels than its source."""

import copy
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from daskrig._tiles.grid import Array, Window
from daskrig._tiles.metadata import cf, place
from daskrig._tiles.metadata.description import Description, Place, Variable

_LONGITUDE = ("lon", "longitude", "degrees_east", "degree_east")


def rescaled(
    array: Description, scales: Mapping[int, Fraction], lengths: Mapping[int, int]
) -> Description:
    """The same ground in other pixels. Both mappings are by axis. The first corner stays."""
    scales = {axis: scale for axis, scale in scales.items() if scale != 1}
    if not scales:
        return array
    coordinates = {}
    for name, each in array.coordinates.items():
        axes = [axis for axis in scales if array.dim(axis) in each.dims]
        # Names have nothing between them, and a single value doesn't say how wide its pixel is.
        if axes and (each.dtype.kind not in "iuf" or any(array.shape[n] < 2 for n in axes)):
            continue
        for axis in axes:
            along = each.dims.index(str(array.dim(axis)))
            each = _coordinate(name, each, along, scales[axis], lengths[axis])
        coordinates[name] = each
    if (mapping := place.mapping_of(array)) is not None and (axes_ := place.map_axes(array)):
        y, x = reversed(axes_) if place.is_transposed(array, axes_) else axes_
        name = cf.mapping_names(array.grid_mapping)[0]
        coordinates[name] = _mapping(mapping, float(scales.get(y, 1)), float(scales.get(x, 1)))
    moved = array.place
    tags = dict(array.storage.tags)
    if moved is not None:
        y, x = reversed(moved.axes) if place.is_transposed(array, moved.axes) else moved.axes
        moved = _place(moved, float(scales.get(y, 1)), float(scales.get(x, 1)))
        for key, axis in (("TIFFTAG_YRESOLUTION", y), ("TIFFTAG_XRESOLUTION", x)):
            if key in tags:
                tags[key] = str(float(tags[key]) * scales.get(axis, 1))
    shape = tuple(lengths.get(axis, n) for axis, n in enumerate(array.shape))
    storage = replace(array.storage, tags=tags)
    return replace(
        array, shape=shape, coordinates=coordinates, place=moved, valid=None, storage=storage
    )


def _coordinate(name: str, old: Variable, axis: int, scale: Fraction, length: int) -> Variable:
    shape = (*old.shape[:axis], length, *old.shape[axis + 1 :])
    attrs = cf.without_packing(old.attrs)
    hints = (name, attrs.get("standard_name"), attrs.get("units"))
    is_longitude = any(str(each).lower() in _LONGITUDE for each in hints)
    read = partial(_centres, old, axis, scale, is_longitude)
    return Variable(old.dims, shape, np.dtype(float), attrs, read)


def _centres(
    old: Variable, axis: int, scale: Fraction, is_longitude: bool, window: Window
) -> Array:
    """The mean over each new pixel, along lines through the old values that go on at the ends."""
    count = math.ceil(1 / scale)
    steps = np.arange(window[axis].start * count, window[axis].stop * count) + 0.5
    positions = steps * scale.denominator / (count * scale.numerator) - 0.5
    before = np.floor(positions).clip(0, old.shape[axis] - 2).astype(int)
    first = int(before.min(initial=old.shape[axis] - 2))
    span = slice(first, int(before.max(initial=first)) + 2)
    packed = replace(old, attrs=cf.packing(old.dtype, old.attrs))
    values = cf.real_values(packed, (*window[:axis], span, *window[axis + 1 :])).astype(float)
    values = np.moveaxis(values, axis, -1)
    if is_longitude:  # Halfway from 179 to -179 is not 0.
        values += np.cumsum(_turns(values), axis=-1)
    low = values[..., before - first]
    samples = low + (values[..., before - first + 1] - low) * (positions - before)
    means = samples.reshape(*samples.shape[:-1], len(steps) // count, count).mean(axis=-1)
    return np.asarray(np.moveaxis(means, -1, axis))


def _turns(degrees: Array) -> Array:
    steps = np.nan_to_num(np.diff(degrees, axis=-1, prepend=degrees[..., :1]))
    return np.asarray(-360 * np.round(steps / 360))


def _transform(old: place.Transform, y: float, x: float) -> place.Transform:
    a, b, c, d, e, f = old
    return a / x, b / y, c, d / x, e / y, f


def _rpcs(old: Mapping[str, Any], y: float, x: float) -> dict[str, Any]:
    """They count from the centre of the first pixel, where a transform counts from its corner."""
    new = dict(old)
    for name, scale in (("line", y), ("samp", x)):
        new[f"{name}_off"] = (old[f"{name}_off"] + 0.5) * scale - 0.5
        new[f"{name}_scale"] = old[f"{name}_scale"] * scale
    return new


def _place(old: Place, y: float, x: float) -> Place:
    points = list(map(copy.copy, old.gcps))
    for point in points:
        point.row *= y
        point.col *= x
    return replace(
        old,
        transform=old.transform and _transform(old.transform, y, x),
        gcps=points or (),
        rpcs=old.rpcs and type(old.rpcs)(**_rpcs(old.rpcs.to_dict(), y, x)),
    )


def _mapping(old: Variable, y: float, x: float) -> Variable:
    attrs = dict(old.attrs)
    if (transform := place.stored_transform(old)) is not None:
        attrs["GeoTransform"] = place.geotransform(_transform(transform, y, x))
    if "rpcs" in attrs:
        attrs["rpcs"] = json.dumps(_rpcs(json.loads(attrs["rpcs"]), y, x))
    if "gcps" in attrs:
        points = json.loads(attrs["gcps"])
        for point in points["features"]:
            point["properties"]["row"] *= y
            point["properties"]["col"] *= x
        attrs["gcps"] = json.dumps(points)
    return replace(old, attrs=attrs)

"""Refusing sources that lie on different pixels, since tiles pair them by position."""

import itertools
from collections.abc import Sequence

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.formats.source import Source
from daskrig._tiles.grid import Array
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.description import Description, Variable
from daskrig._tiles.metadata.place import TOLERANCE, crs_of, pixels_apart, place_of
from daskrig._tiles.paths import library

_SAMPLE = 64  # along each axis of a coordinate that has several


def refuse_misaligned(sources: Sequence[Source], tolerance: float = TOLERANCE) -> None:
    """`tolerance` is in pixels."""
    for first, second in itertools.combinations(sources, 2):
        difference = _of_places(first.description, second.description, tolerance)
        if difference := difference or _of_coordinates(first, second, tolerance):
            raise ConfigError(
                f"The pixels of {first.name} and {second.name} don't match: {difference}.\n"
                "  Resample one onto the other's grid first, with rioxarray's `reproject_match`, "
                "rasterio's `WarpedVRT` or xarray's `interp_like`. To pair them by position all "
                "the same, pass plain arrays."
            )


def _of_places(a: Description, b: Description, tolerance: float) -> str | None:
    if not all(each.place or each.coordinates for each in (a, b)):
        return None
    are_plain_cf = all(
        each.place is None and any(map(each.coordinate, each.axes_of("x"))) for each in (a, b)
    )
    if are_plain_cf and cf.mapping_attrs(a) == cf.mapping_attrs(b):
        return None  # Their coordinates tell the rest, with no need for GDAL.
    ours = place_of(a)
    theirs = place_of(b)
    crs = ours.crs if ours else crs_of(a)
    other_crs = theirs.crs if theirs else crs_of(b)
    corner = ours.transform[2::3] if ours and ours.transform else (1.0, 1.0)
    if crs and other_crs and (difference := _of_crs(crs, other_crs, corner)):
        return difference
    if ours is None or theirs is None:
        for regular, other in ((ours, b), (theirs, a)):
            irregular = [other.coordinate(n) for n in other.axes_of("x") + other.axes_of("y")]
            if regular and len(irregular) == 2 and all(c and c.shape[0] > 1 for c in irregular):
                return "one has a transform, and the other has unevenly spaced coordinates"
        return None
    if ours.transform and theirs.transform:
        height, width = (a.shape[axis] for axis in ours.axes)
        apart = pixels_apart(ours.transform, theirs.transform, height, width)
        if apart > tolerance:
            return (
                f"their transforms are {ours.transform} and {theirs.transform}, "
                f"up to {apart:.3g} pixels apart"
            )
    if tolerance > TOLERANCE:
        return None
    points = [[(p.row, p.col, p.x, p.y) for p in each.gcps] for each in (ours, theirs)]
    return "their control points differ" if all(points) and points[0] != points[1] else None


def _of_crs(first: str, second: str, corner: Sequence[float]) -> str | None:
    rasterio = library("rasterio", "Comparing CRSs")
    a = rasterio.CRS.from_user_input(first)
    b = rasterio.CRS.from_user_input(second)
    if a == b:
        return None
    codes = {a.to_authority(), b.to_authority()}
    if None in codes or len(codes) == 1 or ("OGC", "CRS84") in codes:
        # One CRS can be written in many ways. It is the same if points stay where they are.
        xs = [corner[0], corner[0] + 1]
        ys = [corner[1], corner[1] + 1]
        try:
            moved = library("rasterio.warp", "Comparing CRSs").transform(a, b, xs, ys)
        except Exception:  # GDAL knows no way from one to the other
            moved = np.nan
        if np.allclose(moved, [xs, ys], rtol=1e-9, atol=1e-7):
            return None
    return f"their CRSs are {a.to_string()[:80]} and {b.to_string()[:80]}"


def _of_coordinates(one: Source, other: Source, tolerance: float) -> str | None:
    a = one.description
    b = other.description
    names = [a.dim(axis) for axis in one.axes]
    other_names = [b.dim(axis) for axis in other.axes]
    if names != other_names and set(names) == set(other_names):
        return f"their tiled axes are {tuple(names)} and {tuple(other_names)}, so transpose one"
    pairs = [
        (a.dim(ours), a.coordinate(ours), b.coordinate(theirs))
        for ours, theirs in zip(one.axes, other.axes, strict=True)
    ]
    pairs += [
        (name, each, b.coordinates.get(name))
        for name, each in a.coordinates.items()
        if len(each.dims) > 1 and set(each.dims) <= set(names)
    ]
    for name, first, second in pairs:
        if first is None or second is None or first.shape != second.shape:
            continue
        values = _sample(first)
        other_values = _sample(second)
        wrong = np.flatnonzero(~_agree(values, other_values, tolerance))
        if len(wrong):
            return (
                f"their coordinates {name!r} differ, as in "
                f"{values.flat[wrong[0]]} and {other_values.flat[wrong[0]]}"
            )
    return None


def _sample(coordinate: Variable) -> Array:
    if len(coordinate.shape) == 1:
        return cf.real_values(coordinate)
    middle = tuple(slice(n // 2, min(n, n // 2 + _SAMPLE)) for n in coordinate.shape)
    return cf.real_values(coordinate, middle)


def _agree(first: Array, second: Array, tolerance: float) -> Array:
    kinds = {first.dtype.kind, second.dtype.kind}
    if kinds == {"M"}:
        first, second = (each.astype("M8[us]").astype(float) for each in (first, second))
    elif not kinds <= set("iuf"):
        return np.asarray(first.astype(str) == second.astype(str))
    values = first.astype(float)
    steps = [np.abs(np.diff(values, axis=axis)) for axis in range(values.ndim)]
    pixel = max((np.nanmean(step) for step in steps if np.isfinite(step).any()), default=0)
    rounding = 1e-7 if "float32" in (first.dtype.name, second.dtype.name) else 0
    return np.asarray(np.isclose(values, second, rounding, tolerance * pixel, equal_nan=True))

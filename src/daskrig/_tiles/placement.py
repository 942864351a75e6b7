"""Where on Earth pixels lie: whether sources agree on it, and whether an output can say it."""

from collections.abc import Iterator, Sequence

import numpy as np

from daskrig._tiles.formats.netcdf import mappings
from daskrig._tiles.grid import Shape
from daskrig._tiles.locations import Location
from daskrig._tiles.source import Coordinate, Labels, Source

_TOLERANCE = 0.05  # of a pixel


def lost_labels(labels: Labels, location: Location) -> str:
    """Name what a path loses, if it gets no georeferencing from a GeoTIFF."""
    if location.format == "npy":  # nobody expects it there
        return ""
    has_coordinates = bool(labels.coordinates() or labels.auxiliaries())
    if location.suffix == "nc" and has_coordinates:
        kept = labels.auxiliaries().keys() >= set(mappings(labels.grid_mapping.split()))
        return "" if kept else "grid mapping"
    if any(labels.georeference.values()):
        has_nodata = labels.nodata is not None and location.format != "geotiff"
        return "georeferencing and nodata" if has_nodata else "georeferencing"
    return "coordinates" if has_coordinates else ""


def misplaced(placed: Sequence[tuple[Source, Shape]]) -> Iterator[str]:
    """A notice for each source that lies elsewhere than an earlier one."""
    if len(placed) < 2:
        return
    ticks = [_ticks(source, axes) for source, axes in placed]
    for later, (second, _) in enumerate(placed):
        for earlier, (first, _) in enumerate(placed[:later]):
            shifted = any(map(_differ, ticks[earlier], ticks[later]))
            if what := _georeference_difference(first, second) or "coordinates" * shifted:
                yield (
                    f"The {what} of {first.name} and {second.name} differ, but tiles pair their "
                    "pixels by position. If they are not on one grid, resample one first."
                )
                break


def _georeference_difference(first: Source, second: Source) -> str:
    a, b = first.labels.georeference, second.labels.georeference
    if a.get("crs") and b.get("crs") and a["crs"] != b["crs"]:
        return "CRSs"
    if "transform" not in a or "transform" not in b:
        return ""
    ours, theirs = (np.reshape(tuple(each["transform"])[:6], (2, 3)) for each in (a, b))
    height, width = (1, *first.shape)[-2:]
    corners = np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    apart = np.abs((ours - theirs) @ corners).max()
    return "transforms" if apart > _TOLERANCE * np.abs(ours[:, :2]).max() else ""


def _ticks(source: Source, axes: Shape) -> list[Coordinate | None]:
    names, coordinates = source.labels.dimensions, source.labels.coordinates()
    return [coordinates.get(names[axis]) if names else None for axis in axes]


def _differ(a: Coordinate | None, b: Coordinate | None) -> bool:
    if a is None or b is None or a.values.shape != b.values.shape or a.values.size < 2:
        return False
    if {a.values.dtype.kind, b.values.dtype.kind} - set("iuf"):
        return False
    if "since" in str(a.attributes.get("units")):  # times may count from different days
        return False
    ours = a.values.astype(float)
    return bool(np.abs(ours - b.values).max() > _TOLERANCE * np.abs(np.diff(ours)).mean())

"""One description of an array, whatever its format: its values, gaps, axes and place."""

from collections.abc import Mapping, Sequence
from dataclasses import field, replace
from typing import Any, Literal

import numpy as np

from daskrig._errors import ConfigError
from daskrig._plain_data import PlainData
from daskrig._tiles.axes import unfit_axes, whole_numbers
from daskrig._tiles.grid import Array, Reader, Shape, whole

# For each axis of a result, the axis of the source that it stands for.
Origins = Sequence[int | None]

_ROLES = {
    "x": {"x", "lon", "longitude", "rlon", "easting", "grid_longitude", "projection_x_coordinate"},
    "y": {"y", "lat", "latitude", "rlat", "northing", "grid_latitude", "projection_y_coordinate"},
    "time": {"t", "time", "times", "valid_time", "date"},
}
_ROLES["x"] |= {"degrees_east", "degree_east", "west_east"}
_ROLES["y"] |= {"degrees_north", "degree_north", "south_north"}


class Variable(PlainData):
    """A coordinate or grid mapping, as CF stores it. It may be as large as its array."""

    dims: tuple[str, ...]
    shape: Shape
    dtype: np.dtype[Any]
    attrs: Mapping[str, Any]
    read: Reader

    @classmethod
    def of(cls, dims: Sequence[str], values: Any, attrs: Mapping[str, Any]) -> "Variable":
        array = np.asarray(values)
        return cls(tuple(dims), array.shape, array.dtype, attrs, lambda at: np.asarray(array[at]))

    @property
    def values(self) -> Array:
        return self.read(whole(self.shape))


class Place(PlainData):
    """Where on Earth the pixels lie, as GDAL says it."""

    axes: tuple[int, int]  # those of the rows and of the columns
    crs: str | None = None
    transform: tuple[float, ...] | None = None  # a to f, as in rasterio
    gcps: Sequence[Any] = ()
    rpcs: Any = None


class Storage(PlainData):
    """How a source is stored. An output of the same format follows it where it can."""

    chunks: Shape | None = None
    zarr_format: int | None = None
    sharded: bool = False
    fill_value: Any = None  # of the chunks that Zarr leaves out
    stack: Literal["ome", "imagej", "plain"] | None = None  # the kind of a TIFF of many pages
    tags: Mapping[str, str] = field(default_factory=dict)
    bands: Mapping[str, Any] = field(default_factory=dict)  # attributes of a rasterio dataset
    palette: Mapping[int, Any] | None = None


class Description(PlainData):
    """A format states the place by `place` or by `coordinates`. The module `place` translates."""

    shape: Shape
    dtype: np.dtype[Any]
    nodata: Any = None  # the value that marks gaps
    valid: Reader | None = None  # a mask band, over the two axes of `place`
    dims: tuple[str | None, ...] | None = None
    coordinates: Mapping[str, Variable] = field(default_factory=dict)
    grid_mapping: str = ""  # CF's attribute, which names some of `coordinates`
    place: Place | None = None
    storage: Storage = field(default_factory=Storage)

    def dim(self, axis: int) -> str | None:
        return self.dims[axis] if self.dims else None

    def find_axis(self, key: Any) -> int:
        """An axis by the name or number that the caller gave. A number keeps its sign."""
        if not isinstance(key, str):
            (axis,) = whole_numbers("axes", [key], None, shown=key)
            if not -len(self.shape) <= axis < len(self.shape):
                raise unfit_axes(key, self.shape)
            return axis
        names = [name or "" for name in self.dims or ()]
        for spellings, wanted in ((names, key), ([name.lower() for name in names], key.lower())):
            if key and spellings.count(wanted) == 1:
                return spellings.index(wanted)
        has = f"Its axes are {tuple(self.dims)}" if self.dims else "It names none, so use numbers"
        raise ConfigError(f"The source has no axis named {key!r}. {has}.")

    def by_axis(self, values: Mapping[Any, Any]) -> dict[int, Any]:
        """The caller's dict, with axes from 0 as its keys."""
        return {self.find_axis(key) % len(self.shape): value for key, value in values.items()}

    def axes_named(self, other: "Description", axes: Shape) -> Shape | None:
        """Where this array has those axes of the other, if it has all their names."""
        dims = self.dims or ()
        names = [other.dim(axis) for axis in axes]
        is_found = all(name is not None and dims.count(name) == 1 for name in names)
        return tuple(map(dims.index, names)) if is_found else None

    def coordinate(self, axis: int) -> Variable | None:
        """The values along one axis."""
        name = self.dim(axis)
        found = self.coordinates.get(name) if name else None
        return found if found is not None and found.dims == (name,) else None

    def axes_of(self, role: Literal["x", "y", "time"]) -> list[int]:
        """The axes that their names or CF's attributes give this role."""
        found = []
        for axis in range(len(self.shape)):
            coordinate = self.coordinate(axis)
            attrs = coordinate.attrs if coordinate else {}
            hints = [self.dim(axis), *map(attrs.get, ("axis", "standard_name", "units"))]
            words = {str(hint).lower() for hint in hints}
            if " since " in str(attrs.get("units")):
                words = {"time"}
            if words & _ROLES[role]:
                found.append(axis)
        return found

    def for_result(self, shape: Shape, dtype: np.dtype[Any], origins: Origins) -> "Description":
        """What holds for a result of this array: all that belongs to the axes which remain."""
        dims = tuple(None if origin is None else self.dim(origin) for origin in origins)
        coordinates = {
            name: each for name, each in self.coordinates.items() if set(each.dims) <= set(dims)
        }
        place = None
        if self.place is not None and set(self.place.axes) <= set(origins):
            rows, columns = map(list(origins).index, self.place.axes)
            place = replace(self.place, axes=(rows, columns))

        storage = self.storage
        if (theirs := storage.chunks) is not None:
            pairs = zip(origins, shape, strict=True)
            chunks = tuple(max(1, n) if origin is None else theirs[origin] for origin, n in pairs)
            storage = replace(storage, chunks=chunks)
        if (shape, dtype) != (self.shape, self.dtype):
            storage = replace(storage, bands={}, palette=None)
        return replace(
            self,
            shape=shape,
            dtype=dtype,
            valid=self.valid if place else None,
            dims=dims if any(dims) else None,
            coordinates=coordinates,
            place=place,
            storage=storage,
        )

"""NetCDF's conventions on top of HDF5: packed values, and named dimensions."""

import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskrig._tiles.grid import slabs
from daskrig._tiles.results import Array, native
from daskrig._tiles.source import Auxiliary, Coordinate, Reader

PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value")
ABOUT_STORED_VALUES = (*PACKING, "_Unsigned", "valid_range", "valid_min", "valid_max")
_SLAB_VALUES = 1 << 20
_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable."
_INTERNAL = ("CLASS", "NAME", "REFERENCE_LIST", "DIMENSION_LIST", "_Netcdf4", "bounds")


@dataclass(frozen=True, slots=True)
class Packing:
    """How stored numbers stand for real ones. It decodes as xarray does."""

    stored: np.dtype[Any]
    dtype: np.dtype[Any]
    missing: tuple[Any, ...]
    scale: Any
    offset: Any

    def decode(self, raw: Array) -> Array:
        values = raw.astype(self.stored, copy=False).astype(self.dtype)
        for value in self.missing:
            values[raw == value] = np.nan
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values

    def __str__(self) -> str:
        steps = [f"{value} becomes NaN" for value in self.missing]
        steps += [] if self.scale is None else [f"the scale is {self.scale:g}"]
        steps += [] if self.offset is None else [f"the offset is {self.offset:g}"]
        return ", ".join(steps) or "it is unsigned"


def read_packing(dtype: np.dtype[Any], attributes: Mapping[str, Any]) -> Packing | None:
    if dtype.kind not in "iuf":
        return None
    numbers = {name: _numbers(attributes.get(name, [])) for name in PACKING}
    scale, offset = (next(iter(numbers[name]), None) for name in PACKING[:2])
    fills = numbers["_FillValue"] + numbers["missing_value"]
    missing = tuple(dict.fromkeys(value for value in fills if not np.isnan(value)))
    stored = native(dtype)
    if dtype.kind == "i" and attributes.get("_Unsigned") in ("true", b"true"):
        stored = np.dtype(f"u{dtype.itemsize}")
    if scale is None and offset is None:
        if not missing:
            return None if stored == native(dtype) else Packing(stored, stored, (), None, None)
        single = dtype.itemsize <= (4 if dtype.kind == "f" else 2)
    elif offset is None:
        single = isinstance(scale, np.float32)
    else:
        single = isinstance(scale, np.float32) and isinstance(offset, np.float32)
        single = single and not (dtype.kind in "iu" and dtype.itemsize == 4)
    return Packing(stored, np.dtype("float32" if single else "float64"), missing, scale, offset)


def _numbers(attribute: Any) -> list[Any]:
    values = np.ravel(attribute)
    try:
        return list(values if values.dtype.kind in "iuf" else values.astype(float))
    except (TypeError, ValueError):  # such as "none"
        return []


def read_dimensions(dataset: Any) -> tuple[str, ...] | None:
    if "DIMENSION_LIST" not in dataset.attrs or not all(len(axis) for axis in dataset.dims):
        return None
    return tuple(posixpath.basename(axis[0].name) for axis in dataset.dims)


def read_coordinates(dataset: Any) -> dict[str, Coordinate]:
    found = {}
    for scale in (axis[0] for axis in dataset.dims if len(axis)):
        if scale.ndim == 1 and _ONLY_A_DIMENSION not in str(scale.attrs.get("NAME")):
            found[posixpath.basename(scale.name)] = Coordinate(scale[()], _storable(scale.attrs))
    return found


def _storable(attributes: Mapping[str, Any]) -> dict[str, Any]:
    ours = {name: attributes[name] for name in attributes if not name.startswith(_INTERNAL)}
    return {
        name: value
        for name, value in ours.items()
        if isinstance(value, str | bytes) or np.asarray(value).dtype.kind in "iuf"
    }


def words(value: object) -> list[str]:
    text = value.decode(errors="replace") if isinstance(value, bytes) else value
    return text.split() if isinstance(text, str) else []


def mappings(grid_mapping: Sequence[str]) -> list[str]:
    """The variables that `crs`, or the long form `crs: x y`, names."""
    return [word[:-1] for word in grid_mapping if word.endswith(":")] or list(grid_mapping)


def described_by(attributes: Mapping[str, Any]) -> list[str]:
    """The variables that only say where this one's values lie."""
    names = words(attributes.get("coordinates")) + words(attributes.get("bounds"))
    return names + mappings(words(attributes.get("grid_mapping")))


def read_auxiliaries(dataset: Any, reader: Callable[[str], Reader]) -> dict[str, Auxiliary]:
    found = {}
    for name in words(dataset.attrs.get("coordinates")):
        node = _in_scope(dataset.parent, name)
        if not getattr(node, "is_scale", True) and node.dtype.kind in "iuf":
            dimensions = read_dimensions(node) or ()
            found[name] = Auxiliary(
                _storable(node.attrs), dimensions, node.shape, reader(node.name)
            )
    for name in mappings(words(dataset.attrs.get("grid_mapping"))):
        if (node := _in_scope(dataset.parent, name)) is not None:
            found[name] = Auxiliary(_storable(node.attrs))
    return found


def attach_auxiliaries(
    dataset: Any, names: Sequence[str], auxiliaries: Mapping[str, Auxiliary], grid_mapping: str
) -> None:
    """Keep those whose axes remain: the file's own if it has the same, or else copies."""
    sizes, stored = dict(zip(names, dataset.shape, strict=True)), {}
    for name, each in auxiliaries.items():
        if tuple(map(sizes.get, each.dimensions)) == each.shape:
            scales = [dataset.dims[names.index(dimension)][0] for dimension in each.dimensions]
            stored[name] = _auxiliary(dataset.parent, posixpath.basename(name), each, scales)
    mapped = mappings(grid_mapping.split())
    if coordinates := [stored[name] for name in stored if name not in mapped]:
        dataset.attrs["coordinates"] = " ".join(coordinates)
    if mapped and stored.keys() >= set(mapped):
        renamed = stored | {f"{name}:": f"{stored[name]}:" for name in mapped}
        dataset.attrs["grid_mapping"] = " ".join(renamed.get(w, w) for w in grid_mapping.split())


def _auxiliary(group: Any, name: str, auxiliary: Auxiliary, scales: Sequence[Any]) -> str:
    windows = list(slabs(auxiliary.shape, None, _SLAB_VALUES)) if auxiliary.shape else [()]
    attributes = _storable(auxiliary.attributes)
    while (found := _in_scope(group, name)) is not None:
        if (
            getattr(found, "shape", None) == auxiliary.shape
            and [axis[0] for axis in found.dims if len(axis)] == scales
            and all(_same(found.attrs.get(key), value) for key, value in attributes.items())
            and (
                "grid_mapping_name" in attributes
                or all(_same(found[window], auxiliary.read(window)) for window in windows)
            )
        ):
            return name
        name += "_"
    dtype = auxiliary.read(windows[0]).dtype
    copy = group.create_dataset(name, auxiliary.shape, dtype, track_order=True)
    for window in windows:
        copy[window] = auxiliary.read(window)
    copy.attrs.update(attributes)
    for axis, scale in enumerate(scales):
        copy.dims[axis].attach_scale(scale)
    return name


def _same(first: Any, second: Any) -> bool:
    a, b = np.ravel(first), np.ravel(second)
    if a.dtype.kind in "iuf" and b.dtype.kind in "iuf":
        return np.array_equal(a, b, equal_nan=True)
    # xarray writes the units of a time with or without its midnight.
    ours, theirs = (" ".join(words(each)).removesuffix(" 00:00:00") for each in (first, second))
    return a.dtype.kind in "SU" and ours == theirs


def attach_dimensions(
    dataset: Any, names: Sequence[str], coordinates: Mapping[str, Coordinate]
) -> None:
    """Give each axis a dimension: the file's own if it has one that fits, or a new one."""
    for axis, (name, length) in enumerate(zip(names, dataset.shape, strict=True)):
        coordinate = coordinates.get(name)
        if coordinate is not None and (
            coordinate.values.shape != (length,) or coordinate.values.dtype.kind not in "iuf"
        ):
            coordinate = None
        dataset.dims[axis].attach_scale(_dimension(dataset.parent, name, length, coordinate))


def detach_dimensions(dataset: Any) -> None:
    if "DIMENSION_LIST" in dataset.attrs:
        for axis in dataset.dims:
            for scale in axis.values():
                axis.detach_scale(scale)


def _dimension(group: Any, name: str, length: int, coordinate: Coordinate | None) -> Any:
    while (found := _in_scope(group, name)) is not None:
        if getattr(found, "is_scale", False) and _fits(found, length, coordinate):
            return found
        name += "_"
    if coordinate is None:
        scale = group.create_dataset(name, (length,), "f4", track_order=True)
        scale.make_scale(f"{_ONLY_A_DIMENSION}{length:10}")
        return scale
    scale = group.create_dataset(name, data=coordinate.values, track_order=True)
    scale.make_scale(name)
    scale.attrs.update(_storable(coordinate.attributes))
    return scale


def _fits(scale: Any, length: int, coordinate: Coordinate | None) -> bool:
    if _ONLY_A_DIMENSION in str(scale.attrs.get("NAME")):
        # NetCDF keeps the length of an unlimited dimension in its variables.
        return bool(scale.shape == (length,) or scale.maxshape == (None,))
    if scale.shape != (length,):
        return False
    return coordinate is None or np.array_equal(scale[()], coordinate.values)


def _in_scope(group: Any, name: str) -> Any:
    while name not in group and group.name != "/":
        group = group.parent
    return group.get(name)

"""Which coordinates a new array needs in a file or group that may hold others."""

from collections.abc import Callable
from dataclasses import field, replace

import numpy as np

from daskrig._plain_data import PlainData
from daskrig._tiles.metadata import cf
from daskrig._tiles.metadata.description import Description, Variable


class Additions(PlainData):
    """What to add to a group, so that a new array in it has its coordinates."""

    dims: list[str] = field(default_factory=list)  # of the array
    attrs: dict[str, str] = field(default_factory=dict)  # of the array
    variables: dict[str, Variable] = field(default_factory=dict)  # that the group lacks
    clashes: set[str] = field(default_factory=set)  # names that mean something else there


def additions_for(
    array: Description, name: str, find: cf.Find, length_of: Callable[[str], int | None]
) -> Additions:
    """Share the group's own dimensions and coordinates where they are the same.

    Where they differ, ours get a `_` added. `length_of` gives a dimension's length, if it exists.
    """
    added = Additions()
    renamed: dict[str, str] = {}

    def add(wanted: str, variable: Variable | None, length: int | None) -> str:
        chosen = wanted.replace("/", "_")
        while True:
            ours = variable
            if ours is not None:
                dims = [chosen] if length is not None else [renamed[dim] for dim in ours.dims]
                ours = replace(ours, dims=tuple(dims))
            if chosen != name and chosen not in renamed.values():
                theirs = find(chosen)
                if theirs is None and length_of(chosen) is None:
                    added.variables.update({chosen: ours} if ours else {})
                    break
                if length_of(chosen) == length and _same(ours, theirs):
                    break
                added.clashes.add(chosen)
            chosen += "_"
        renamed[wanted] = chosen
        return chosen

    for axis, length in enumerate(array.shape):
        dim = array.dim(axis) or f"{name}_dim_{axis}"
        added.dims.append(add(dim, array.coordinate(axis), length))
    others = [each for each in array.coordinates if each not in renamed]
    for each in others:
        add(each, array.coordinates[each], None)

    if others:
        # The grid mapping is listed too, as rioxarray does, so that xarray keeps it with the array.
        added.attrs["coordinates"] = " ".join(renamed[each] for each in others)
    mappings = cf.mapping_names(array.grid_mapping)
    if mappings and set(mappings) <= set(others):
        renamed |= {f"{each}:": f"{renamed[each]}:" for each in mappings}
        parts = [renamed.get(word, word) for word in array.grid_mapping.split()]
        added.attrs["grid_mapping"] = " ".join(parts)
    return added


def _same(ours: Variable | None, theirs: Variable | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    if cf.MAPPING_SIGNS & set(ours.attrs):
        return cf.as_text(ours.attrs) == cf.as_text(cf.storable(theirs.attrs))
    if (ours.dims, ours.shape) != (theirs.dims, theirs.shape):
        return False
    for window in cf.windows(ours.shape):
        a = cf.real_values(ours, window)
        b = cf.real_values(theirs, window)
        numbers = a.dtype.kind in "iuf" and b.dtype.kind in "iuf"
        if not np.array_equal(a, b, equal_nan=numbers):
            return False
    return True

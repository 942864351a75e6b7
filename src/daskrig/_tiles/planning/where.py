"""Which tiles `where=` keeps."""

import math
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles.formats.opening import open_source
from daskrig._tiles.formats.source import Source
from daskrig._tiles.grid import SLAB_BYTES, Array, Grid, Shape, pick, slabs
from daskrig._tiles.metadata.description import Description
from daskrig._tiles.metadata.gaps import any_on_axes
from daskrig._tiles.metadata.place import TOLERANCE
from daskrig._tiles.metadata.scaling import rescaled
from daskrig._tiles.planning.alignment import refuse_misaligned

# Of a coarse pixel: half for a mask that was made by striding, and one for its last, partial cell.
COARSE_TOLERANCE = 1.5


def kept_tiles(where: Any, grid: Grid, first: Description, axes: Shape) -> Array:
    """For each tile, in the grid's shape, whether to compute it. `first` is the first source."""
    if where is None:
        return np.ones(grid.counts, bool)
    if callable(where):
        answers = (_is_true(where(grid.tile(index))) for index in range(len(grid)))
        return np.fromiter(answers, bool, len(grid)).reshape(grid.counts)
    mask = open_source(where, "`where`", decode=True)
    positions = _positions(mask, first, axes)
    lengths = pick(mask.shape, positions)
    if any(m > n or (n and not m) for m, n in zip(lengths, grid.extent, strict=True)):
        raise ConfigError(
            f"`where` is {lengths} on the tiled axes, and the source is {grid.extent}. "
            "Give a mask of the same ground, at the source's resolution or coarser."
        )
    kept = np.zeros(grid.counts, bool)
    if not all(grid.extent):
        return kept
    _refuse_other_ground(mask, positions, first, axes)
    spans = list(map(_spans, grid.extent, grid.size, lengths))
    for window in slabs(mask.shape, mask.chunks, SLAB_BYTES // mask.dtype.itemsize):
        found = any_on_axes(_truth(mask.read(window)), positions)
        tiles = []
        for axis, (starts, stops) in enumerate(spans):
            part = window[positions[axis]]
            near = slice(stops.searchsorted(part.start, "right"), starts.searchsorted(part.stop))
            lines = np.moveaxis(found, axis, 0)
            ranges = zip(starts[near] - part.start, stops[near] - part.start, strict=True)
            found = np.stack([lines[max(0, a) : b].any(axis=0) for a, b in ranges], axis)
            tiles.append(near)
        kept[tuple(tiles)] |= found
    return kept


def _is_true(answer: Any) -> bool:
    if answer is None:
        raise ConfigError("`where` returned None. Return True for a tile that is to be computed.")
    return bool(_truth(np.asanyarray(answer)).any())


def _truth(values: Array) -> Array:
    """Files hold masks as numbers, and their gaps are false."""
    values = np.ma.filled(values, 0)
    if values.dtype.kind == "b":
        return values
    if values.dtype.kind in "iu":
        return np.asarray(values != 0)
    if values.dtype.kind == "f" and not (np.abs(values - np.round(values)) > 0).any():
        return np.asarray(np.abs(values) > 0)
    raise ConfigError(
        f"`where` holds {values.dtype} that is neither true nor false. "
        "Give a boolean mask, such as `data > 0`."
    )


def _positions(mask: Source, first: Description, axes: Shape) -> Shape:
    """Where the mask has the tiled axes."""
    if positions := mask.description.axes_named(first, axes):
        return positions
    if len(mask.shape) == len(axes):
        return tuple(sorted(axes).index(axis) for axis in axes)
    if len(mask.shape) == len(first.shape):
        return axes
    raise ConfigError(
        f"`where` has the shape {mask.shape}. Give a mask over the {len(axes)} tiled axes, "
        "or a function of the `Tile`."
    )


def _refuse_other_ground(mask: Source, positions: Shape, first: Description, axes: Shape) -> None:
    lengths = {axis: mask.shape[theirs] for axis, theirs in zip(axes, positions, strict=True)}
    scales = {axis: Fraction(length, first.shape[axis]) for axis, length in lengths.items()}
    coarse = replace(mask, name="the source", description=rescaled(first, scales, lengths))
    tolerance = TOLERANCE if set(scales.values()) == {1} else COARSE_TOLERANCE
    refuse_misaligned([replace(coarse, axes=axes), replace(mask, axes=positions)], tolerance)


def _spans(length: int, size: int, cells: int) -> tuple[Array, Array]:
    """For each tile along an axis, the first of the mask's cells that it touches, and the end.

    Cells that don't divide the axis may be stretched over it, or have any whole width that gives
    their number, with the rest kept or dropped. No true pixel may be lost, so all of these count.
    """
    widths = [Fraction(length, cells)]
    if length % cells:
        narrowest = length // (cells + 1) + 1
        widest = math.ceil(length / max(1, cells - 1)) - 1
        widths += map(Fraction, (narrowest, widest)) if narrowest <= widest else ()
    starts = np.arange(0, length, size)
    lasts = np.minimum(starts + size, length)
    first = starts * max(widths).denominator // max(widths).numerator
    end = -(-lasts * min(widths).denominator // min(widths).numerator)
    return np.minimum(first, cells - 1), np.minimum(end, cells)

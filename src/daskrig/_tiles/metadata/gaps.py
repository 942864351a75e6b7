"""Which value marks the missing pixels of a result.

NaN always does. The source's nodata does only if the function treats it as a gap: the zeros of a
0/1 mask are data, though the source's zeros were not. No single tile can tell, so each reports
what it has `Seen`, and the driver decides at the end.
"""

import enum
import math
from typing import Any

import numpy as np

from daskrig._plain_data import PlainData
from daskrig._tiles.grid import Array, Shape, Tile, widen


class Seen(enum.IntFlag):
    """What a result holds. Checkpoints store these numbers."""

    NAN = 1
    NODATA = 2  # the source's nodata
    ON_DATA = 4  # nodata, where the source had data
    FAR_FROM_GAPS = 8  # nodata, where the source had no gap within the halo either
    CHANGED = 16  # other values than the source's
    VARIED = 32  # two values or more, apart from nodata
    LOOKED = 64  # Every tile reports this, so a checkpoint without it has no such facts.


class GapSearch(PlainData):
    """What workers look for in results."""

    outputs: frozenset[int] | None  # those that have to mark their gaps; None for all
    halo: Shape
    nodata: Any
    source: int  # the one that has the nodata
    source_axes: Shape  # its tiled axes

    @property
    def is_needed(self) -> bool:
        return self.outputs != frozenset()

    def covers(self, number: int) -> bool:
        return self.outputs is None or number in self.outputs

    def original(self, blocks: list[Array], sides: Shape) -> Array | None:
        """A copy of the block that has the nodata, if results have to be compared with it.

        It is in the result's pixels. One that covers any gap is a gap.
        """
        if not (self.is_needed and is_ordinary(self.nodata)):
            return None
        block = blocks[self.source]
        for axis, side in zip(self.source_axes, sides, strict=True):
            if side not in (0, block.shape[axis]):
                starts = np.arange(side) * block.shape[axis] // side
                gaps = np.logical_or.reduceat(block == self.nodata, starts, axis)
                block = np.where(gaps, self.nodata, block.take(starts, axis))
        return block.copy()

    def look_at(self, result: Array, axes: Shape, block: Array | None, tile: Tile) -> Seen:
        """`result` is cropped, and `block` is from `original`."""
        seen = Seen.LOOKED
        if result.dtype.kind == "f" and np.isnan(result).any():
            seen |= Seen.NAN
        if not can_hold(result.dtype, self.nodata) or math.isnan(self.nodata):
            return seen
        marked = result == result.dtype.type(self.nodata)
        if marked.any():
            seen |= Seen.NODATA
        if block is None:
            return seen

        others = result[~marked]
        if others.size and others.min() != others.max():
            seen |= Seen.VARIED
        source = block[widen(tile.crop, self.source_axes, block.shape)]
        alike = source.shape == result.shape
        if not alike or not (marked | (result == source)).all():
            seen |= Seen.CHANGED
        if Seen.NODATA not in seen:
            return seen

        gaps = any_on_axes(block == self.nodata, self.source_axes)
        flat = any_on_axes(marked, axes)
        if (marked & (source != self.nodata) if alike else flat & ~gaps[tile.crop]).any():
            seen |= Seen.ON_DATA
            if (flat & ~_near(gaps, tile, self.halo)).any():
                seen |= Seen.FAR_FROM_GAPS
        return seen


def choose_nodata(nodata: Any, source: np.dtype[Any], result: np.dtype[Any], seen: Seen) -> Any:
    """The value that marks a result's gaps, given the source's. None if it has none."""
    is_gap = can_hold(result, nodata)
    if is_gap and is_ordinary(nodata):
        if Seen.ON_DATA in seen:
            # It either masks pixels and leaves the rest alone, or widens the gaps by its reach.
            is_gap = Seen.VARIED in seen and not (
                Seen.CHANGED in seen and Seen.FAR_FROM_GAPS in seen
            )
        else:
            is_gap = Seen.NODATA in seen or result == source
    if Seen.NAN in seen and result.kind == "f" and not (is_gap and Seen.NODATA in seen):
        return math.nan
    return result.type(nodata).real.item() if is_gap else None


def is_ordinary(nodata: Any) -> bool:
    """Whether arithmetic gives this value by chance, as it does 0 or 255, and not -9999."""
    return nodata is not None and bool(-1 <= nodata <= 255)


def can_hold(dtype: np.dtype[Any], value: Any) -> bool:
    if value is None:
        return False
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return float(value).is_integer() and bool(limits.min <= int(value) <= limits.max)
    if dtype.kind in "fc":
        return not math.isfinite(value) or abs(float(value)) <= float(np.finfo(dtype).max)
    return False


def any_on_axes(mask: Array, axes: Shape) -> Array:
    """For each position on `axes`, whether the mask is true anywhere along the others."""
    moved = np.moveaxis(mask, axes, range(len(axes)))
    others = tuple(range(len(axes), mask.ndim))
    return np.asarray(moved.any(axis=others)) if others else moved


def _near(gaps: Array, tile: Tile, halos: Shape) -> Array:
    """Which of a tile's pixels have a gap within the halo."""
    for axis, (crop, halo) in enumerate(zip(tile.crop, halos, strict=True)):
        length = gaps.shape[axis]
        before = np.insert(gaps.cumsum(axis, dtype="i4"), 0, 0, axis)
        positions = np.arange(crop.start, crop.stop)
        first = np.maximum(positions - halo, 0)
        last = np.minimum(positions + halo + 1, length)
        gaps = before.take(last, axis) > before.take(first, axis)
    return gaps

"""The seam check for a `combine` that selects, as `max` does.

A maximum hides whatever is wrong with the other pixels, and seldom lies at a cut. So these trials
use tiles so small that every pixel is near their edge.
"""

import contextlib
import functools
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskrig._tiles.grid import Array, Shape, Window, lengths, overlap, with_side
from daskrig._tiles.seams.numbers import numbers_in
from daskrig._tiles.seams.region import THINNEST_BLOCK, Region, spot_to_cut
from daskrig._tiles.seams.trials import (
    FOR_FILTERS,
    PARTS_DIFFER,
    Trials,
    short_halo_advice,
    wider_halo_advice,
)
from daskrig._tiles.seams.windows import centred

ROUNDING = 1e-5  # of a number's largest size in all trials
_WIDTHS = (1, 2, 4, 8, 16, 32)  # of the halos that may be suggested
# Each one's side without the halo, and how far its cut lies from a point with data.
_SMALL_WINDOWS = ((2, 0), (4, -1), (4, 0), (4, 1), (8, 0), (32, 0), (96, 0))


def check_selection(
    trials: Trials, combine: Callable[[Any, Any], Any], windows: Sequence[Window]
) -> None:
    if trials.work.tile_by is not None:
        _check_crops(trials, windows)
    answers = trials.ask_each(windows, _values_of_small_windows)
    if _filters_whole_blocks(combine, [each for answer in answers for each in answer or ()]):
        raise trials.refusal(PARTS_DIFFER, FOR_FILTERS)


def _check_crops(trials: Trials, windows: Sequence[Window]) -> None:
    def is_short(halo: Shape) -> bool:
        return any(trials.ask_each(windows, partial(_reads_beyond, halo=halo, axes=trials.seamed)))

    own = trials.grid.halo
    if not is_short(own):
        return
    widest = max(max(lengths(window)) for window in windows) // 4
    wider = (tuple(max(n, old) for old in own) for n in _WIDTHS if min(own) < n <= widest)
    advice = short_halo_advice(own)
    if halo := next((halo for halo in wider if not is_short(halo)), None):
        advice = wider_halo_advice(halo)
    raise trials.refusal("a tile's value changes with what lies beyond the halo", advice)


def _filters_whole_blocks(combine: Callable[[Any, Any], Any], tried: list[list[bytes]]) -> bool:
    """Whether some window's parts don't add up, and the value goes by where its pixels lie.

    The largest of the tiles' means doesn't add up either, but is the same for shuffled pixels.
    """
    rows = []
    for values in tried:
        with contextlib.suppress(Exception):  # The values are no numbers.
            shuffled, whole, *parts = map(pickle.loads, values)
            own = numbers_in(whole)
            in_parts = np.isin(own, numbers_in(parts))
            combined = numbers_in(functools.reduce(combine, parts))
            rows.append(np.stack([own, numbers_in(shuffled), combined, in_parts]))
    if len({row.shape for row in rows}) != 1:
        return False
    wholes, shuffles, combined, in_parts = np.stack(rows, axis=1)
    differs = _differ(combined, wholes)
    # Where two pixels tie, only the winner's position differs, and some part has the whole's.
    is_wrong = differs & (differs.all(axis=1, keepdims=True) | (in_parts == 0))
    return bool((is_wrong.any(axis=0) & _differ(shuffles, wholes).any(axis=0)).any())


def _differ(found: Array, expected: Array) -> Array:
    """Each has a row for each trial. A column's numbers are of one kind, and so of one size."""
    largest = np.abs(expected).max(axis=0, where=np.isfinite(expected), initial=0)
    return ~np.isclose(found, expected, 0, ROUNDING * largest, equal_nan=True)


# The rest runs on a worker.


def _reads_beyond(region: Region, halo: Shape, axes: Sequence[int]) -> bool:
    """Whether a small tile's value changes if its block is the whole region."""

    def value(write: Window, read: Window) -> Array:
        return numbers_in(region.work.call(*region.tile_reading(write, read)))

    grid = replace(region.work.grid, halo=halo)
    writes = list(_small_tiles(region, halo, axes))
    reads = [overlap(grid.around(write, 0).read, region.window) for write in writes]
    own = np.stack(list(map(value, writes, reads)))
    wide = np.stack([value(write, region.window) for write in writes])
    # A number that is the same for every tile is the block's, and may well change with it.
    is_cropped = _differ(wide[:1], wide).any(axis=0)
    if not any(region.work.grid.halo) and _differ(own[:1], own)[:, ~is_cropped].any():
        return False  # With no halo it needn't crop, and may add `tile.write` to its positions.
    if not _differ(own, wide)[:, is_cropped].any():
        return False
    is_random = _differ(np.stack(list(map(value, writes, reads))), own).any()
    return not is_random


def _small_tiles(region: Region, halo: Shape, axes: Sequence[int]) -> Iterator[Window]:
    """Those with a point of data on their first or last line, or just beyond their halo."""
    spot = spot_to_cut(region)
    side = THINNEST_BLOCK
    # With a boundary, the function may count on the call's halo on every side.
    bounds = region.window
    for axis, width in enumerate(region.work.grid.halo):
        if region.work.grid.is_padded(axis):
            bounds = with_side(bounds, axis, bounds[axis].start + width, bounds[axis].stop - width)
    for axis in axes:
        for offset in (-side - halo[axis], 1 - side, 0, halo[axis], halo[axis] + 1):
            centre = list(spot)
            centre[axis] += offset + side // 2
            yield centred(tuple(centre), (side,) * len(spot), bounds)


def _values_of_small_windows(region: Region) -> list[list[bytes]]:
    """For each: the value of its shuffled pixels, then `Region.values`. Empty if it is random."""
    halo = region.work.grid.halo
    spot = spot_to_cut(region)
    found = []
    for side, shift in _SMALL_WINDOWS:
        cut = tuple(at + shift for at in spot)
        small = region.part(centred(cut, tuple(side + 2 * n for n in halo), region.window))
        with contextlib.suppress(Exception):  # The function refuses so small a block.
            found.append([small.shuffled().value(halo), *small.values(cut, halo)])
    return found if region.value(halo) == region.value(halo) else []

"""On a worker: measuring how far a function reads, so that an error can name the halo."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from daskrig._tiles.grid import Shape, Window, lengths, middle, overlap, widen
from daskrig._tiles.labels.pieces import counts_up
from daskrig._tiles.seams.region import Region, Results
from daskrig._tiles.seams.rounding import FEW_VALUES

# How far a function reads along an axis: so many pixels, around the edge, as far as an object
# goes, or without limit.
Reach = int | Literal["wraps", "labels", "objects"] | None


def measure_reach(region: Region, spot: Shape) -> list[Reach]:
    """For each tiled axis, the least halo with which a cut across it changes nothing."""
    region = replace(region, margin=tuple(n // 2 for n in lengths(region.window)))
    trials = [(region, region.compute(), spot)]
    # Flat stretches hide how far a function reads. Noise made of the same values doesn't.
    noise = region.noise()
    try:
        trials.append((noise, noise.compute(), middle(region.window)))
    except Exception:  # the function takes only real data
        trials.append((region, trials[0][1], middle(region.window)))
    return [_reach_along(axis, trials) for axis in range(len(spot))]


def _reach_along(axis: int, trials: Sequence[tuple[Region, Results, Shape]]) -> Reach:
    def halo_of(width: int) -> Shape:
        margin = trials[0][0].margin
        return (*margin[:axis], width, *margin[axis + 1 :])

    def works(width: int, exact: bool = False) -> bool:
        for region, expected, spot in trials:
            halo = halo_of(width)
            if region.compare(expected, region.halves(spot, [axis]), halo, exact):
                return False
            beside = region.beside_features(axis, width)
            if region.compare(expected, beside, halo, exact, lenient=True):
                return False
        return True

    region, expected, centre = trials[-1]
    length = lengths(region.window)[axis]
    widest = length // 2 - 2
    if widest < 1:
        return None
    # Two widths, because a function that works on cells of pixels passes at some by luck.
    if not (works(widest) and works(widest - 1)):
        if any(renumbers(each, full, each.halves(spot, [axis])[1]) for each, full, spot in trials):
            return "labels"
        if region.work.grid.is_padded(axis):
            return None
        for each, full, _ in reversed(trials):
            halves = each.halves(centre, [axis])
            if any(each.compare(full, halves, halo_of(n)) for n in (widest, widest - 1)):
                return "wraps" if _is_right_inside(each, full, halves, axis) else None
        return None

    too_small = -1
    enough = widest
    while enough - too_small > 1:
        width = (too_small + enough) // 2
        if works(width):
            enough = width
        else:
            too_small = width
    # A halo may work only because both blocks hold the region's maximum. These two share nothing.
    width = min(widest, 2 * enough + 2)
    ends = [
        region.slab(axis, 0, length // 2 - width),
        region.slab(axis, length // 2 + width, length),
    ]
    # Or because one block is nearly the whole region. A single line is cut on both sides.
    real, real_results, spot = trials[0]
    position = spot[axis] - real.window[axis].start
    pieces = [*ends, real.slab(axis, position, position + 1)]
    if real.compare(real_results, pieces, halo_of(width), lenient=True):
        return None
    if enough > region.work.grid.halo[axis] and _follows_objects(region, axis, halo_of(widest)):
        return "objects"
    # A Gaussian's last pixels change less than rounding does. Go on to where no bit differs.
    wider = range(enough, min(widest, enough * 3 // 2) + 1)
    if len(wider) > 1 and works(wider[-1], exact=True):
        enough = next(width for width in wider if works(width, exact=True))
    # The faint edge of a filter seldom changes a rounded result, so a sample can miss it.
    is_rounded = any(
        result.dtype.kind not in "fc" or len(np.unique(result)) <= FEW_VALUES
        for result, _ in expected
    )
    return 2 * enough if is_rounded and enough > region.work.grid.halo[axis] else enough


def _follows_objects(region: Region, axis: int, halo: Shape) -> bool:
    """Whether a hollow object as large as the region makes the function read farther."""
    lowest, highest = region.extremes()
    inside = tuple(slice(part.start + 1, part.stop - 1) for part in region.window)
    region = region.painted([region.window], highest).painted([inside], lowest)
    halves = region.halves(middle(region.window), [axis])
    with contextlib.suppress(Exception):  # the function takes only real data
        return bool(region.compare(region.compute(), halves, halo, lenient=True))
    return False


def _is_right_inside(region: Region, expected: Results, halves: list[Window], axis: int) -> bool:
    """Whether only the pixels near the region's own edges are wrong."""
    quarter = lengths(region.window)[axis] // 4
    inside = region.slab(axis, quarter, lengths(region.window)[axis] - quarter)
    pieces = [overlap(half, inside) for half in halves]
    return quarter > 2 and not any(
        region.compare(expected, pieces, (width,) * len(inside))
        for width in (quarter - 1, quarter - 2)
    )


def renumbers(region: Region, expected: Results, piece: Window) -> bool:
    """Whether a tile finds the same objects as the whole region, and gives them other numbers."""
    for (full, axes), (tiled, _) in zip(expected, region.compute(piece), strict=True):
        reference = full[widen(region.in_result(piece), axes, full.shape)]
        if not counts_up(full):
            continue
        # Classes count up too, but keep their numbers away from the seam. Labels don't.
        is_renumbered = np.count_nonzero(tiled != reference) > np.count_nonzero(tiled) / 2
        if is_renumbered and np.array_equal(reference == 0, tiled == 0):
            pairs = np.unique(np.stack([tiled.ravel(), reference.ravel()]), axis=1)
            if pairs.shape[1] == len(np.unique(tiled)):
                return True
    return False

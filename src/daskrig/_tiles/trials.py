"""Calling the function on a few windows before the real run, to learn how it behaves.

This is the workers' side. Each question gets a `Region`, and nothing that it computes is kept.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from daskrig._tiles.grid import (
    Shape,
    Tile,
    Window,
    lengths,
    middle,
    overlap,
    widen,
    within,
)
from daskrig._tiles.labels import pieces as label_pieces
from daskrig._tiles.region import Region, Results, spot_with_data, varies
from daskrig._tiles.results import Form
from daskrig._tiles.rounding import FEW_VALUES
from daskrig._tiles.windows import centred
from daskrig._tiles.work import Work, settings_of

Question = tuple[Window, Callable[[Region], Any]]
# How far a function reads along an axis: so many pixels, around the edge, as far as an object
# goes, or without limit.
Reach = int | Literal["wraps", "labels", "objects"] | None


@dataclass(frozen=True, kw_only=True)
class Trials(Work):
    """Each item is a question."""

    questions: Sequence[Question]

    @classmethod
    def of(cls, work: Work, questions: Sequence[Question]) -> "Trials":
        settings = settings_of(work)
        # The windows are far apart, so no chunk is worth keeping.
        settings["inputs"] = tuple(replace(each, cache_capacity=0) for each in work.inputs)
        return cls(**settings, questions=questions)

    def tile(self, index: int) -> Tile:
        return self.window_tile(self.questions[index][0])

    def __call__(self, index: int, sent: Any) -> Any:
        blocks = self.blocks(self.tile(index), sent)
        if not isinstance(blocks, list):
            return blocks
        window, ask = self.questions[index]
        return ask(Region(self, window, blocks))


@dataclass(frozen=True, slots=True)
class Sample:
    """What a first look at one region showed."""

    spot: Shape  # where it was cut
    has_data: bool
    is_telling: bool = False  # the result varies there, so that a seam would have shown
    evidence: str | None = None  # of a seam
    is_refused: bool = False  # the function raised, perhaps at the window's size
    is_random: bool = False
    has_labels: bool = False  # it numbers objects
    shifts_axes: bool = False  # a result has its tiled axes elsewhere than the source
    gaps_matter: bool | None = None  # as `has_seams_at_gaps` says, if it was asked


def sample(region: Region, sides: Shape, even_if_flat: bool, at_gaps: bool = False) -> Sample:
    """Cut a small window where the region has data, and compare the pieces with the whole."""
    spot = spot_with_data(region, at_gaps)
    has_data = spot is not None
    spot = spot or middle(region.window)
    if not has_data and not even_if_flat:
        return Sample(spot, has_data)
    grid = region.work.grid
    small = region.part(centred(spot, sides, region.window))
    try:
        expected = small.compute()
        evidence = small.compare(expected, small.halves(spot), grid.halo)
        evidence = evidence or _compare_beside_features(small, expected)
        if evidence and not small.is_repeatable(expected):
            return Sample(spot, has_data, is_random=True)
    except Exception:
        return Sample(spot, has_data, is_refused=True)
    if not evidence and region.work.returns == "arrays" and _labels_noise(small, expected):
        return Sample(spot, has_data, evidence="objects get other numbers", has_labels=True)
    is_telling = any(varies(result, axes).any() for result, axes in expected)
    shifts_axes = any(axes != region.work.axes.places for _, axes in expected)
    return Sample(spot, has_data, is_telling, evidence, shifts_axes=shifts_axes)


def sample_and_try_gap(region: Region, sides: Shape) -> Sample:
    found = sample(region, sides, even_if_flat=True)
    if not found.has_data or found.evidence or found.is_random or found.is_refused:
        return found
    return replace(found, gaps_matter=has_seams_at_gaps(region))


def _compare_beside_features(region: Region, expected: Results) -> str | None:
    grid = region.work.grid
    cut = [axis for axis, count in enumerate(grid.counts) if count > 1]
    pieces = [piece for axis in cut for piece in region.beside_features(axis, grid.halo[axis])]
    with contextlib.suppress(Exception):  # the function refuses a thin block
        return region.compare(expected, pieces, grid.halo, lenient=True)
    return None


def has_seams_at_gaps(region: Region) -> bool:
    """Whether a gap would show a seam. The gap is made up, so this is only a reason to search."""
    gaps = [region.gap_value(number) for number in range(len(region.blocks))]
    if all(gap is None for gap in gaps):
        return False
    centre = tuple(slice(n, n + 1) for n in middle(region.window))
    with np.errstate(all="ignore"):
        found = sample(region.painted([centre], gaps), lengths(region.window), False, at_gaps=True)
    return found.evidence is not None


def _labels_noise(region: Region, expected: Results) -> bool:
    """A window with one object numbers it 1, however it is cut. Noise has many objects."""
    if not any(label_pieces.counts_up(result) and result.any() for result, _ in expected):
        return False
    noise = region.noise()
    seam = middle(region.window)
    try:
        expected = noise.compute()
        return _renumbers(noise, expected, noise.halves(seam)[1]) and noise.is_repeatable(expected)
    except Exception:  # the function takes only real data
        return False


def compare_real_tiles(region: Region, pieces: Sequence[Window]) -> str | None:
    expected = region.compute()
    evidence = region.compare(expected, pieces, region.work.grid.halo)
    return evidence if evidence and region.is_repeatable(expected) else None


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
        if any(_renumbers(each, full, each.halves(spot, [axis])[1]) for each, full, spot in trials):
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
    place = spot[axis] - real.window[axis].start
    pieces = [*ends, real.slab(axis, place, place + 1)]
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
    inside = list(region.window)
    inside[axis] = slice(inside[axis].start + quarter, inside[axis].stop - quarter)
    pieces = [overlap(half, tuple(inside)) for half in halves]
    return quarter > 2 and not any(
        region.compare(expected, pieces, (width,) * len(inside))
        for width in (quarter - 1, quarter - 2)
    )


def _renumbers(region: Region, expected: Results, piece: Window) -> bool:
    """Whether a tile finds the same objects as the whole region, and gives them other numbers."""
    for (full, axes), (tiled, _) in zip(expected, region.compute(piece), strict=True):
        reference = full[widen(region.in_result(piece), axes, full.shape)]
        if not label_pieces.counts_up(full):
            continue
        # Classes count up too, but keep their numbers away from the seam. Labels don't.
        is_renumbered = np.count_nonzero(tiled != reference) > np.count_nonzero(tiled) / 2
        if is_renumbered and np.array_equal(reference == 0, tiled == 0):
            pairs = np.unique(np.stack([tiled.ravel(), reference.ravel()]), axis=1)
            if pairs.shape[1] == len(np.unique(tiled)):
                return True
    return False


def follow_axes(region: Region) -> dict[int, list[list[int]]]:
    """For each untiled axis of the first source, the axes of each result that grow with it."""
    before = region.compute()
    first = region.blocks[0]
    followers = {}
    for axis in sorted(set(range(first.ndim)) - set(region.work.inputs[0].axes)):
        longer = [*range(first.shape[axis]), 0]
        blocks = [b.take(longer, axis) if b.shape == first.shape else b for b in region.blocks]
        try:
            after = replace(region, blocks=blocks).compute()
            followers[axis] = [
                np.flatnonzero(np.subtract(new.shape, old.shape) == 1).tolist()
                for (old, _), (new, _) in zip(before, after, strict=True)
            ]
        except Exception:  # the function takes only the real length
            continue
    return followers


def form_of(region: Region) -> Form | str:
    """The form of the whole result, or what the function raises."""
    work = region.work
    try:
        with np.errstate(all="ignore"):
            tile = work.window_tile(region.window)
            return work.uncropped(tile, region.blocks, work.grid.result_extents())[0]
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def label_gaps(region: Region) -> Shape | str:
    """How far apart the parts of one label lie along each tiled axis, or why no halo helps."""
    try:
        layout, labels = region.labels()
    except label_pieces.ReusedLabelsError as error:
        return str(error)
    gaps = label_pieces.widest_gaps(labels, layout.axes)
    scales = region.work.grid.scales
    return tuple(-(-gap // scale) for gap, scale in zip(gaps, scales, strict=True))


def label_level(region: Region) -> int:
    """Skipped tiles may hide the corner at which real objects meet. In noise, many do."""
    level = label_pieces.level_of(region.labels()[1])
    with contextlib.suppress(Exception):  # the function takes only real data
        level = max(level, label_pieces.level_of(region.noise().labels()[1]))
    return level


def values_of_parts(region: Region, halos: Sequence[Shape]) -> list[list[bytes]]:
    """For `combine`, and each halo: the value of the whole region, and those of its parts."""
    spot = spot_with_data(region) or middle(region.window)
    return [region.values(spot, halo) for halo in halos]


def values_apart(region: Region) -> list[list[bytes]]:
    """The same with no halo, in pairs for the region and for noise.

    The first pair is as it is. The others have a band along the cuts that no object crosses:
    thin or wide, of the lowest value or the highest.
    """
    spot = spot_with_data(region) or middle(region.window)
    cuts = within(region.halves(spot)[1], region.window)
    both = [region, region.noise()]
    trials = list(both)
    widths = (0, min(lengths(region.window)) // 8)
    for width, values in itertools.product(widths, region.extremes()):
        bands = [
            region.slab(axis, max(0, cut.start - width), cut.start + width + 1)
            for axis, cut in enumerate(cuts)
            if cut.start
        ]
        trials += [each.painted(bands, values) for each in both]
    return [each.values(spot, (0,) * len(spot)) for each in trials]


def stretches(region: Region, axis: int) -> bool:
    """Whether pixels move when a block ends within a step of the scale, as the array does."""
    grid = region.work.grid
    step = grid.steps[axis]
    length = lengths(region.window)[axis] // step * step
    write = region.slab(axis, 0, length)
    rest = grid.extent[axis] % step
    # Two uneven blocks, because a half may be rounded up in one and down in the next.
    even, longer, *uneven = (
        region.slab(axis, 0, length + grid.halo[axis] + more)
        for more in (0, step, rest, rest + step)
    )
    return any(
        each.compare_reads(write, even, read) and not each.compare_reads(write, even, longer)
        for each in (region, region.noise())
        for read in uneven
    )


def compare_with_more(region: Region, write: Window, read: Window) -> str | None:
    """Whether a tile's result changes with what lies beyond its block, which is the region."""
    evidence = region.compare_reads(write, read, region.window)
    is_random = evidence and region.compare_reads(write, region.window, region.window)
    return None if is_random else evidence

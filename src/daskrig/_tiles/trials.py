"""Calling the function on a few windows before the real run, to learn how it behaves.

This is the workers' side. Each question gets a `Region`, and nothing that it computes is kept.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np

from daskrig._snapshot.items import pack_result
from daskrig._tiles.boundary import read_beyond
from daskrig._tiles.description import Array
from daskrig._tiles.gaps import any_on_axes, can_hold
from daskrig._tiles.grid import (
    Boundary,
    Grid,
    Shape,
    Tile,
    Window,
    lengths,
    middle,
    overlap,
    round_up,
    widen,
    within,
)
from daskrig._tiles.labels import pieces as label_pieces
from daskrig._tiles.results import Form, Layout, ResultError
from daskrig._tiles.rounding import FEW_VALUES, difference, far_from_cuts, unequal
from daskrig._tiles.windows import centred
from daskrig._tiles.work import Work, settings_of

THINNEST_BLOCK = 8  # many functions refuse a block of one or two lines

Results = list[tuple[Array, Shape]]  # each with its tiled axes
Question = tuple[Window, Callable[["Region"], Any]]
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
class Region:
    """The sources' blocks for one window, which is treated as if it were the whole array."""

    work: Work
    window: Window
    blocks: list[Array]
    margin: Shape = ()  # if not `margin_of` the grid

    def part(self, window: Window) -> "Region":
        window = self.work.grid.snapped(window)
        return Region(self.work, window, self._cut(window, ()))

    def noise(self) -> "Region":
        return replace(self, blocks=[_noise_like(block) for block in self.blocks])

    def painted(self, windows: Sequence[Window], rank: int) -> "Region":
        """With the lowest of its values in these windows, or for a `rank` of -1 the highest."""
        blocks = [block.copy() for block in self.blocks]
        for block, source in zip(blocks, self.work.inputs, strict=True):
            value = _values_of(block)[rank]
            for window in windows:
                block[widen(within(window, self.window), source.axes, block.shape)] = value
        return replace(self, blocks=blocks)

    def tile(self, write: Window, halo: Shape, shift: int = 0) -> tuple[Tile, list[Array]]:
        """A tile in the region, and its blocks."""
        grid = self.work.grid
        write = grid.snapped(write)
        index = (next(grid.touching(write), 0) + shift) % len(grid)
        widened = replace(grid, halo=tuple(map(round_up, halo, grid.steps)))
        tile = widened.around(write, index, self.window)
        return tile, self._cut(tile.read, grid.boundary)

    def in_result(self, piece: Window) -> Window:
        """Where a tile lies in the region's result."""
        grid = self.work.grid
        extent = self.work.extent
        return within(grid.scaled(grid.snapped(piece), extent), grid.scaled(self.window, extent))

    def compute(self, write: Window | None = None, halo: Shape = (), shift: int = 0) -> Results:
        """The results for the whole region, or for a tile in it."""
        grid = self.work.grid
        halo = halo or (grid.halo if write else self.margin or margin_of(grid))
        return _copies(*self.work.compute(*self.tile(write or self.window, halo, shift)))

    def labels(self) -> tuple[Layout, Array]:
        return self.work.labels(*self.tile(self.window, (0,) * len(self.window)))

    def values(self, spot: Shape, halo: Shape) -> list[bytes]:
        """The function's value for the whole region, then for the parts that meet at a point."""
        before, after = self.halves(self.seam_at(spot))
        sides = [[a] if a == b else [a, b] for a, b in zip(before, after, strict=True)]
        parts = [self.window, *itertools.product(*sides)]
        return [pack_result(self.work.call(*self.tile(part, halo))) for part in parts]

    def compare_reads(self, write: Window, first: Window, second: Window) -> str | None:
        """How a tile's results differ between two blocks. Beyond the region, its data repeats."""
        pairs = zip(self._from_block(write, first), self._from_block(write, second), strict=True)
        for (expected, _), (other, _) in pairs:
            if text := difference(expected, other, np.ones((), bool), self.input_step):
                return text
        return None

    def _from_block(self, write: Window, read: Window) -> Results:
        work = self.work
        tile = replace(work.window_tile(write), read=read, crop=within(write, read))
        *others, last = work.grid.result_extents()

        def compute(extent: Shape) -> Results:
            blocks = self._cut(read, ["wrap"] * len(read))
            return _copies(*replace(work, extent=extent).compute(tile, blocks))

        for extent in others:  # A function that stretches may round each length its own way.
            with contextlib.suppress(ResultError):
                return compute(extent)
        return compute(last)

    def _cut(self, read: Window, boundary: Sequence[Boundary]) -> list[Array]:
        blocks = []
        for block, source in zip(self.blocks, self.work.inputs, strict=True):
            window = widen(within(read, self.window), source.axes, block.shape)
            part = read_beyond(block.__getitem__, window, block.shape, source.axes, boundary)
            blocks.append(part.copy())  # The function may change its blocks.
        return blocks

    @property
    def input_step(self) -> float:
        """The coarsest rounding step of the sources."""
        steps = [np.finfo(block.dtype).eps for block in self.blocks if block.dtype.kind in "fc"]
        return float(max(steps, default=0))

    def is_repeatable(self, expected: Results) -> bool:
        """If not, the function is random or goes by `tile.index`, and has no whole-array result."""
        for shift in (1, -1):
            for (first, _), (again, _) in zip(expected, self.compute(shift=shift), strict=True):
                if difference(first, again, np.ones((), bool), 0):
                    return False
        return True

    def compare(
        self,
        expected: Results,
        pieces: Sequence[Window],
        halo: Shape,
        exact: bool = False,
        lenient: bool = False,
    ) -> str | None:
        """How the results of tiles differ from `expected`, which is for the whole region.

        `lenient` allows the most for rounding, in pieces too thin or flat to show its size.
        """
        extent = lengths(self.in_result(self.window))
        for piece in pieces:
            inner = self.in_result(piece)
            if not all(lengths(inner)):
                continue
            for (full, axes), (tiled, _) in zip(expected, self.compute(piece, halo), strict=True):
                reference = full[widen(inner, axes, full.shape)]
                if (reference.shape, reference.dtype) != (tiled.shape, tiled.dtype):
                    return "the result's shape or dtype depends on the tile"
                if exact and unequal(reference, tiled).any():
                    return "some bits differ"
                far = far_from_cuts(inner, extent, axes, full.ndim) | lenient
                if text := difference(reference, tiled, far, self.input_step, full):
                    return text
        return None

    def seam_at(self, spot: Shape) -> list[int | None]:
        """A point, on only the axes that the real run cuts."""
        counts = self.work.grid.counts
        return [place if count > 1 else None for place, count in zip(spot, counts, strict=True)]

    def halves(self, seam: Sequence[int | None]) -> list[Window]:
        """The two tiles that meet at a point, corner to corner. None leaves an axis whole."""
        before = []
        after = []
        for part, cut in zip(self.window, seam, strict=True):
            if cut is not None:
                cut = min(max(cut, part.start + 1), part.stop - 1)
            before.append(part if cut is None else slice(part.start, cut))
            after.append(part if cut is None else slice(cut, part.stop))
        return [tuple(before), tuple(after)]

    def slab(self, axis: int, start: int, stop: int) -> Window:
        """The region, cut to a range along one axis. The range counts from the region's start."""
        origin = self.window[axis].start
        return (*self.window[:axis], slice(origin + start, origin + stop), *self.window[axis + 1 :])

    def beside_features(self, axis: int, halo: int) -> list[Window]:
        """Tiles whose halo ends just short of a lone object or gap. Dense data has none.

        A cut through a point shows little, because the halo on either side holds the point.
        """
        pieces = []
        least = max(halo + 1, THINNEST_BLOCK)
        gap_edges = [_varies(gaps, tuple(range(gaps.ndim))) for gaps in self.gaps()]
        for mask in self.changes() + gap_edges:
            lines = any_on_axes(mask, (axis,))
            starts = np.flatnonzero(lines[1:] & ~lines[:-1]) + 1
            ends = np.flatnonzero(lines[:-1] & ~lines[1:])
            for start in starts[starts >= least][:1].tolist():
                pieces.append(self.slab(axis, 0, start - halo))
            for end in ends[len(lines) - ends >= least][-1:].tolist():
                pieces.append(self.slab(axis, end + halo, len(lines)))
        return [piece for n, piece in enumerate(pieces) if piece not in pieces[:n]]

    def changes(self) -> list[Array]:
        """For each source that isn't flat, where its values change."""
        pairs = zip(self.blocks, self.work.inputs, strict=True)
        return [mask for block, source in pairs if (mask := _varies(block, source.axes)).any()]

    def gaps(self) -> list[Array]:
        """For each source that has both gaps and data, which positions have a gap."""
        masks = []
        for number, (block, source) in enumerate(zip(self.blocks, self.work.inputs, strict=True)):
            values = np.asarray(block)
            is_gap = np.ma.getmaskarray(block) | (values != values)
            if (gap := self.gap_value(number)) is not None:
                is_gap |= values == gap
            masks.append(any_on_axes(is_gap, source.axes))
        return [mask for mask in masks if mask.any() and not mask.all()]

    def gap_value(self, number: int) -> Any:
        """What marks a gap in a source's block. None if nothing can."""
        dtype = self.blocks[number].dtype
        survey = self.work.survey
        if number == survey.source and can_hold(dtype, survey.nodata):
            return dtype.type(survey.nodata)
        return np.nan if dtype.kind == "f" else None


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
        evidence = small.compare(expected, small.halves(small.seam_at(spot)), grid.halo)
        evidence = evidence or _compare_beside_features(small, expected)
        if evidence and not small.is_repeatable(expected):
            return Sample(spot, has_data, is_random=True)
    except Exception:
        return Sample(spot, has_data, is_refused=True)
    if not evidence and region.work.returns == "arrays" and _labels_noise(small, expected):
        return Sample(spot, has_data, evidence="objects get other numbers", has_labels=True)
    is_telling = any(_varies(result, axes).any() for result, axes in expected)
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
    blocks = [block.copy() for block in region.blocks]
    centre = tuple(slice(n // 2, n // 2 + 1) for n in lengths(region.window))
    gaps = [region.gap_value(number) for number in range(len(blocks))]
    if all(gap is None for gap in gaps):
        return False
    for block, source, gap in zip(blocks, region.work.inputs, gaps, strict=True):
        if gap is not None:
            block[widen(centre, source.axes, block.shape)] = gap
    with np.errstate(all="ignore"):
        found = sample(replace(region, blocks=blocks), lengths(region.window), False, at_gaps=True)
    return found.evidence is not None


def _labels_noise(region: Region, expected: Results) -> bool:
    """A window with one object numbers it 1, however it is cut. Noise has many objects."""
    if not any(label_pieces.counts_up(result) and result.any() for result, _ in expected):
        return False
    noise = region.noise()
    seam = region.seam_at(middle(region.window))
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
    def cut(region: Region, spot: Shape) -> list[Window]:
        return region.halves([place if n == axis else None for n, place in enumerate(spot)])

    def halo_of(width: int) -> Shape:
        margin = trials[0][0].margin
        return (*margin[:axis], width, *margin[axis + 1 :])

    def works(width: int, exact: bool = False) -> bool:
        for region, expected, spot in trials:
            halo = halo_of(width)
            if region.compare(expected, cut(region, spot), halo, exact):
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
        if any(_renumbers(each, full, cut(each, spot)[1]) for each, full, spot in trials):
            return "labels"
        if region.work.grid.is_padded(axis):
            return None
        for each, full, _ in reversed(trials):
            halves = cut(each, centre)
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
    blocks = []
    for block, source in zip(region.blocks, region.work.inputs, strict=True):
        values = _values_of(block)
        hollow = np.full(block.shape, values[-1])
        hollow[widen((slice(1, -1),) * len(halo), source.axes, block.shape)] = values[0]
        blocks.append(hollow)
    region = replace(region, blocks=blocks)
    seam = [place if n == axis else None for n, place in enumerate(middle(region.window))]
    with contextlib.suppress(Exception):  # the function takes only real data
        return bool(region.compare(region.compute(), region.halves(seam), halo, lenient=True))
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
    tile = work.window_tile(region.window)
    try:
        with np.errstate(all="ignore"):
            value = work.call(tile, region.blocks)
        *others, last = work.grid.result_extents()
        for extent in others:
            with contextlib.suppress(ResultError):
                return work.check(value, tile, region.blocks, extent)[0]
        return work.check(value, tile, region.blocks, last)[0]
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def label_gaps(region: Region) -> Shape | str:
    """How far apart the parts of one label lie along each tiled axis, or why no halo helps."""
    try:
        layout, labels = region.labels()
    except label_pieces.ReusedLabelsError as error:
        return str(error)
    gaps = label_pieces.widest_gaps(labels, layout.axes)
    scales = region.work.grid.scale or [Fraction(1)] * len(gaps)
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
    cuts = within(region.halves(region.seam_at(spot))[1], region.window)
    both = [region, region.noise()]
    trials = list(both)
    for width, end in itertools.product((0, min(lengths(region.window)) // 8), (0, -1)):
        bands = [
            region.slab(axis, max(0, cut.start - width), cut.start + width + 1)
            for axis, cut in enumerate(cuts)
            if cut.start
        ]
        trials += [each.painted(bands, end) for each in both]
    return [each.values(spot, (0,) * len(spot)) for each in trials]


def stretches(region: Region, axis: int) -> bool:
    """Whether pixels move when a block ends within a step of the scale, as the array does."""
    grid = region.work.grid
    step = grid.steps[axis]
    length = lengths(region.window)[axis] // step * step
    write = region.slab(axis, 0, length)
    even, longer, uneven = (
        region.slab(axis, 0, length + grid.halo[axis] + more)
        for more in (0, step, grid.extent[axis] % step)
    )
    return any(
        each.compare_reads(write, even, uneven) and not each.compare_reads(write, even, longer)
        for each in (region, region.noise())
    )


def compare_with_more(region: Region, write: Window, read: Window) -> str | None:
    """Whether a tile's result changes with what lies beyond its block, which is the region."""
    evidence = region.compare_reads(write, read, region.window)
    is_random = evidence and region.compare_reads(write, region.window, region.window)
    return None if is_random else evidence


def margin_of(grid: Grid) -> Shape:
    """How much of the boundary a whole region gets: twice the halo, which may be too small."""
    wide = [2 * halo for halo in grid.halo] if any(grid.halo) else [4 * n for n in grid.steps]
    return tuple(width if grid.is_padded(axis) else 0 for axis, width in enumerate(wide))


def _copies(form: Form, results: list[Array | None]) -> Results:
    """Because the function may use its result's buffer again."""
    pairs = zip(results, form.layouts, strict=True)
    return [(np.array(result), layout.axes) for result, layout in pairs if layout]


def _varies(array: Array, axes: Shape) -> Array:
    """Which positions on the tiled axes differ from the one before."""
    found = np.zeros([array.shape[axis] for axis in axes], bool)
    array = np.asarray(array)
    if not array.size or (array == array.flat[0]).all():  # the usual case in a search for data
        return found
    for number, axis in enumerate(axes):
        lines = np.moveaxis(array, axis, 0)
        steps = np.moveaxis(unequal(lines[1:], lines[:-1]), 0, axis)
        found[(slice(None),) * number + (slice(1, None),)] |= any_on_axes(steps, axes)
    return found


def spot_with_data(region: Region, at_gaps: bool = False) -> Shape | None:
    """A point in the middle of where the sources vary, or on a gap's edge. None without one."""
    masks = [_rim(gaps) for gaps in region.gaps()] if at_gaps else region.changes()
    if not masks:
        return None
    everywhere = np.logical_and.reduce(masks)
    mask = everywhere if everywhere.any() else masks[0]
    spot = []
    for part in region.window:
        counts = np.count_nonzero(mask.reshape(len(mask), -1), axis=1).cumsum()
        median = int(np.searchsorted(counts, counts[-1] / 2))
        spot.append(part.start + median)
        mask = mask[median]
    return tuple(spot)


def _rim(mask: Array) -> Array:
    """The true positions that have a false neighbour."""
    axes = tuple(range(mask.ndim))
    return np.asarray(mask & (_varies(mask, axes) | np.flip(_varies(np.flip(mask), axes))))


def _noise_like(block: Array) -> Array:
    return np.random.default_rng(0).choice(_values_of(block), block.shape)


def _values_of(block: Array) -> Array:
    """In order, and finite if any are."""
    values = np.unique(np.asarray(block))
    finite = values[np.isfinite(values)] if block.dtype.kind == "f" else values
    return finite if len(finite) else values

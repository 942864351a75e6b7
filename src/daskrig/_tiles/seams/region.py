"""A window of the sources on a worker, and the ways in which a trial cuts and changes it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskrig._plain_data import PlainData
from daskrig._snapshot.items import pack_result
from daskrig._tiles.grid import (
    Array,
    Boundary,
    Grid,
    Shape,
    Tile,
    Window,
    lengths,
    middle,
    round_up,
    widen,
    with_side,
    within,
)
from daskrig._tiles.metadata.gaps import any_on_axes, can_hold
from daskrig._tiles.results import Form, Layout
from daskrig._tiles.seams.rounding import difference, far_from_cuts, unequal
from daskrig._tiles.worker.boundary import read_beyond
from daskrig._tiles.worker.work import Work

THINNEST_BLOCK = 8  # many functions refuse a block of one or two lines

Results = list[tuple[Array, Shape]]  # each with its tiled axes


class Region(PlainData):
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

    def shuffled(self) -> "Region":
        """With the lines along each tiled axis in another order, the same for every source."""
        random = np.random.default_rng(0)
        orders = [random.permutation(n) for n in lengths(self.window)]
        blocks = []
        for block, source in zip(self.blocks, self.work.inputs, strict=True):
            for order, axis in zip(orders, source.axes, strict=True):
                block = block.take(order, axis)
            blocks.append(block)
        return replace(self, blocks=blocks)

    def painted(self, windows: Sequence[Window], values: Sequence[Any]) -> "Region":
        """With one value for each source in these windows. None leaves a source as it is."""
        blocks = [block.copy() for block in self.blocks]
        for block, source, value in zip(blocks, self.work.inputs, values, strict=True):
            for window in windows if value is not None else ():
                block[widen(within(window, self.window), source.axes, block.shape)] = value
        return replace(self, blocks=blocks)

    def extremes(self) -> tuple[list[Any], list[Any]]:
        """The lowest value of each source, and the highest."""
        values = list(map(_values_of, self.blocks))
        return [each[0] for each in values], [each[-1] for each in values]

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

    def value(self, halo: Shape, part: Window | None = None, shift: int = 0) -> bytes:
        """The function's value for the whole region, or for a tile in it."""
        return pack_result(self.work.call(*self.tile(part or self.window, halo, shift)))

    def values(self, spot: Shape, halo: Shape) -> list[bytes]:
        """The function's value for the whole region, then for the parts that meet at a point."""
        parts = [self.window, *quarters(*self.halves(spot))]
        return [self.value(halo, part) for part in parts]

    def tile_reading(self, write: Window, read: Window) -> tuple[Tile, list[Array]]:
        """A tile with any block. Beyond the region, its data repeats."""
        tile = Tile(self.work.window_tile(write).index, read, write, within(write, read))
        return tile, self._cut(read, ["wrap"] * len(read))

    def compare_reads(self, write: Window, *reads: Window) -> str | None:
        """How a tile's results differ between two blocks."""
        extents = self.work.grid.result_extents()
        both = [_copies(*self.work.compute(*self.tile_reading(write, n), extents)) for n in reads]
        return _first_difference(both[0], both[1], self.input_step)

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
        return not any(_first_difference(expected, self.compute(shift=n), 0) for n in (1, -1))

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

    def halves(self, spot: Shape, axes: Sequence[int] = ()) -> list[Window]:
        """The two tiles that meet at a point: along `axes`, or else those that the run cuts."""
        before = list(self.window)
        after = list(self.window)
        for axis in axes or np.flatnonzero(np.array(self.work.grid.counts) > 1):
            part = self.window[axis]
            cut = min(max(spot[axis], part.start + 1), part.stop - 1)
            before[axis] = slice(part.start, cut)
            after[axis] = slice(cut, part.stop)
        return [tuple(before), tuple(after)]

    def slab(self, axis: int, start: int, stop: int) -> Window:
        """The region, cut to a range along one axis. The range counts from the region's start."""
        origin = self.window[axis].start
        return with_side(self.window, axis, origin + start, origin + stop)

    def beside_features(self, axis: int, halo: int) -> list[Window]:
        """Tiles whose halo ends just short of a lone object or gap. Dense data has none.

        A cut through a point shows little, because the halo on either side holds the point.
        """
        pieces = []
        least = max(halo + 1, THINNEST_BLOCK)
        gap_edges = [varies(gaps, tuple(range(gaps.ndim))) for gaps in self.gaps()]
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
        return [mask for block, source in pairs if (mask := varies(block, source.axes)).any()]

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
        gaps = self.work.gaps
        if number == gaps.source and can_hold(dtype, gaps.nodata):
            return dtype.type(gaps.nodata)
        return np.nan if dtype.kind == "f" else None


Question = tuple[Window, Callable[[Region], Any]]


def as_trial(work: Work, questions: Sequence[Question]) -> Work:
    """Work whose items are these questions. Nothing that it computes is kept."""
    windows, asked = zip(*questions, strict=True)
    # The windows are far apart, so no chunk is worth keeping.
    inputs = tuple(replace(each, cache_capacity=0) for each in work.inputs)
    return replace(work, inputs=inputs, trial_windows=windows, task=partial(_answer, asked))


def _answer(
    asked: Sequence[Callable[[Region], Any]], work: Work, index: int, blocks: list[Array]
) -> Any:
    return asked[index](Region(work, work.trial_windows[index], blocks))


def quarters(before: Window, after: Window) -> list[Window]:
    """All the parts that meet where two `halves` do."""
    sides = [[a] if a == b else [a, b] for a, b in zip(before, after, strict=True)]
    return list(itertools.product(*sides))


def margin_of(grid: Grid) -> Shape:
    """How much of the boundary a whole region gets: twice the halo, which may be too small."""
    wide = [2 * halo for halo in grid.halo] if any(grid.halo) else [4 * n for n in grid.steps]
    return tuple(width if grid.is_padded(axis) else 0 for axis, width in enumerate(wide))


def _first_difference(expected: Results, other: Results, input_step: float) -> str | None:
    for (first, _), (second, _) in zip(expected, other, strict=True):
        if text := difference(first, second, np.ones((), bool), input_step):
            return text
    return None


def _copies(form: Form, results: list[Array | None]) -> Results:
    """Because the function may use its result's buffer again."""
    pairs = zip(results, form.layouts, strict=True)
    return [(np.array(result), layout.axes) for result, layout in pairs if layout]


def varies(array: Array, axes: Shape) -> Array:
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


def spot_to_cut(region: Region) -> Shape:
    """A point with data, or else the middle."""
    return spot_with_data(region) or middle(region.window)


def _rim(mask: Array) -> Array:
    """The true positions that have a false neighbour."""
    axes = tuple(range(mask.ndim))
    return np.asarray(mask & (varies(mask, axes) | np.flip(varies(np.flip(mask), axes))))


def _noise_like(block: Array) -> Array:
    return np.random.default_rng(0).choice(_values_of(block), block.shape)


def _values_of(block: Array) -> Array:
    """In order, and finite if any are."""
    values = np.unique(np.asarray(block))
    finite = values[np.isfinite(values)] if block.dtype.kind == "f" else values
    return finite if len(finite) else values

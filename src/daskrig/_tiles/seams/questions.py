"""The smaller questions that a trial can ask. Each gets a `Region`, and runs on a worker."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from daskrig._snapshot.items import pack_result
from daskrig._tiles.grid import Shape, Window, lengths, middle, within
from daskrig._tiles.labels.pieces import ReusedLabelsError, level_of, widest_gaps
from daskrig._tiles.results import Form
from daskrig._tiles.seams.region import Region, quarters, spot_to_cut


def compare_real_tiles(region: Region, pieces: Sequence[Window]) -> str | None:
    expected = region.compute()
    evidence = region.compare(expected, pieces, region.work.grid.halo)
    return evidence if evidence and region.is_repeatable(expected) else None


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


def form_of(region: Region, extents: Sequence[Shape] = ()) -> Form | str:
    """The form of the whole result, or what the function raises."""
    work = region.work
    try:
        with np.errstate(all="ignore"):
            tile = work.window_tile(region.window)
            return work.uncropped(tile, region.blocks, extents or work.grid.result_extents())[0]
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def label_gaps(region: Region) -> Shape | str:
    """How far apart the parts of one label lie along each tiled axis, or why no halo helps."""
    try:
        layout, labels = region.labels()
    except ReusedLabelsError as error:
        return str(error)
    gaps = widest_gaps(labels, layout.axes)
    scales = region.work.grid.scales
    return tuple(-(-gap // scale) for gap, scale in zip(gaps, scales, strict=True))


def label_level(region: Region) -> int:
    """Skipped tiles may hide the corner at which real objects meet. In noise, many do."""
    level = level_of(region.labels()[1])
    with contextlib.suppress(Exception):  # the function takes only real data
        level = max(level, level_of(region.noise().labels()[1]))
    return level


def values_of_parts(region: Region, halos: Sequence[Shape]) -> list[list[bytes]]:
    """For `combine`, and each halo: the value of the whole region, and those of its parts."""
    spot = spot_to_cut(region)
    return [region.values(spot, halo) for halo in halos]


def values_repeated(region: Region, shift: int) -> list[list[bytes]]:
    """The region's value beside itself: first under a shifted tile index, then as it is.

    So often that a random one won't agree by chance.
    """
    halo = region.work.grid.halo
    first = region.value(halo)
    return [[first, region.value(halo, shift=each)] for each in (shift, 0, 0, 0, 0, 0)]


def values_with_more(region: Region, write: Window, read: Window) -> list[list[bytes]]:
    """A tile's value from the wider block `read`: with that from its own, and with its parts'."""

    def value(part: Window, block: Window) -> bytes:
        return pack_result(region.work.call(*region.tile_reading(part, block)))

    halves = replace(region, window=write).halves(middle(write))
    parts = [value(part, read) for part in quarters(*halves)]
    wide = value(write, read)
    return [[wide, value(write, region.window)], [wide, *parts]]


def values_apart(region: Region) -> list[list[bytes]]:
    """The same with no halo, in pairs for the region and for noise.

    The first pair is as it is. The others have a band along the cuts that no object crosses:
    thin or wide, of the lowest value or the highest.
    """
    spot = spot_to_cut(region)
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


def values_reordered(region: Region) -> list[list[bytes]]:
    """With no halo, the region's value: beside its shuffled pixels', and beside its parts'.

    A function that takes every second, third or tenth pixel takes the same ones at one of the cuts.
    """
    halo = (0,) * len(region.window)
    cuts = [tuple(part.start + offset for part in region.window) for offset in (60, 64)]
    shuffled = [region.value(halo), region.shuffled().value(halo)]
    return [shuffled, *(region.values(cut, halo) for cut in cuts)]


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

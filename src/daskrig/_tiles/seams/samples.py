"""On a worker: the first look at a window, which for most functions is the whole check."""

import contextlib
from dataclasses import replace

import numpy as np

from daskrig._plain_data import PlainData
from daskrig._tiles.grid import Shape, lengths, middle
from daskrig._tiles.labels.pieces import counts_up
from daskrig._tiles.seams.reach import renumbers
from daskrig._tiles.seams.region import Region, Results, spot_with_data, varies
from daskrig._tiles.seams.windows import centred


class Sample(PlainData):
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


def sample(
    region: Region,
    sides: Shape,
    even_if_flat: bool = False,
    at_gaps: bool = False,
    try_gap: bool = False,
) -> Sample:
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
    shifts_axes = any(axes != region.work.axes.positions for _, axes in expected)
    found = Sample(spot, has_data, is_telling, evidence, shifts_axes=shifts_axes)
    if try_gap and has_data and not evidence:
        return replace(found, gaps_matter=has_seams_at_gaps(region))
    return found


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
        found = sample(region.painted([centre], gaps), lengths(region.window), at_gaps=True)
    return found.evidence is not None


def _labels_noise(region: Region, expected: Results) -> bool:
    """A window with one object numbers it 1, however it is cut. Noise has many objects."""
    if not any(counts_up(result) and result.any() for result, _ in expected):
        return False
    noise = region.noise()
    seam = middle(region.window)
    try:
        expected = noise.compute()
        return renumbers(noise, expected, noise.halves(seam)[1]) and noise.is_repeatable(expected)
    except Exception:  # the function takes only real data
        return False

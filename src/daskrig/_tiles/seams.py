"""The seam check: would tiling change the result? This is the driver's side of `trials`.

It has to be cheap, and must never stop a correct call. So it goes in steps:

1. Small windows are cut in two where they hold data. For most functions nothing differs: done.
   If a made-up gap would make a difference, real gaps are searched for and cut too.
2. Otherwise the function's reach is measured. A reach beyond the halo settles it.
3. A function with no such reach may still be right on the real grid, as one is that averages
   cells of 2 by 2. So real tiles are computed apart and together, and only that counts.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from daskrig._errors import ConfigError
from daskrig._tiles import trials
from daskrig._tiles.grid import Grid, Shape, Window, middle, whole
from daskrig._tiles.trials import Question, Reach, Sample, centred

WINDOWS = 4
# If those show nothing, larger regions are searched for data: so many in each round.
SEARCHES = (4, 16, 64, 256)
GAP_SEARCHES = (4, 16)  # fewer, because a source without gaps pays for them all
SHARE = 4096  # a window has about this fraction of the array, within the next two bounds
SMALLEST_WINDOW = 96 * 96
LARGEST_WINDOW = 512 * 512
LARGEST_MEASURED = 1024 * 1024
LEAST_CONTEXT = 32  # pixels on each side of a real seam
_GOLDEN = 0.618

# Gives each question's answer, or None if its worker raised or died.
Ask = Callable[[Sequence[Question]], list[Any]]


def check_seams(ask: Ask, name: str, grid: Grid, axes: Shape, largest: int) -> None:
    """Raise if tiling changes the result. `largest` is how many positions a block may have."""
    if len(grid) == 1:
        return
    sides = window_sides(grid, largest)
    samples = _sample(ask, grid, sides, largest)
    if any(each.is_random for each in samples):
        return
    suspects = [each for each in samples if each.evidence]
    refused = [each for each in samples if each.is_refused]
    if not suspects and not (refused and not any(each.is_telling for each in samples)):
        return

    reach: list[Reach] = []
    if any(each.has_labels for each in suspects):
        reach = ["labels"]
    elif suspects:
        reach = _measure(ask, grid, suspects[0].spot, sides, largest)
    evidence = suspects[0].evidence if "labels" in reach or _too_small(grid, reach) else None
    spots = [each.spot for each in suspects[:2] or refused[:1]]
    if "wraps" in reach:
        # Only the array's own edges go wrong: in its corners, and level with the data.
        level = tuple(0 if each == "wraps" else n for each, n in zip(reach, spots[0], strict=True))
        spots = [level, (0,) * len(axes), tuple(n - 1 for n in grid.extent)]
    for spot in spots:
        evidence = evidence or next(filter(None, ask(_real_seams(grid, spot))), None)
    if evidence:
        advice = _advice(grid, axes, reach)
        raise ConfigError(
            f"Tiling changes the result of {name}: at a seam, {evidence}.\n  {advice}\n"
            "  If it is meant to depend on its tile, pass check_seams=False."
        )


def window_sides(grid: Grid, largest: int, wanted: int | None = None) -> Shape:
    """The shape of a window of about `wanted` positions, apart from the halo."""
    wanted = wanted or min(max(math.prod(grid.extent) // SHARE, SMALLEST_WINDOW), LARGEST_WINDOW)
    side = max(32, round(wanted ** (1 / len(grid.extent))))
    while True:
        pairs = zip(grid.extent, grid.halo, strict=True)
        sides = tuple(min(n, side + 2 * halo) for n, halo in pairs)
        if side <= 4 or math.prod(map(max, sides, grid.size)) <= max(
            largest, math.prod(grid.block)
        ):
            return sides
        side = side * 3 // 4


def scattered(count: int) -> Callable[[int], int]:
    """A walk through `range(count)` that visits each number once, in long strides."""
    stride = max(1, round(count * _GOLDEN))
    while math.gcd(stride, count) > 1:
        stride += 1
    return lambda step: (count // 2 + step * stride) % count


def _sample(ask: Ask, grid: Grid, sides: Shape, largest: int) -> list[Sample]:
    question = partial(trials.sample, sides=sides, even_if_flat=True)
    windows = _spread(grid, sides, range(WINDOWS), sides)
    # The first also answers the question about gaps below, which saves most calls a round trip.
    first = partial(trials.sample_and_try_gap, sides=sides)
    answers = ask([(windows[0], first), *((window, question) for window in windows[1:])])

    question = partial(trials.sample, sides=sides, even_if_flat=False)
    cell = window_sides(grid, largest, LARGEST_WINDOW)
    # A region overlaps its neighbours, in case the data changes only from one to the next.
    shape = tuple(side + 2 for side in map(max, cell, grid.size))
    start = 0
    for count in SEARCHES:
        windows = _spread(grid, cell, range(start, start + count), shape)
        if _is_settled(answers) or not windows:
            break
        answers += ask([(window, question) for window in windows])
        start += count
    samples = sorted(filter(None, answers), key=lambda each: not each.has_data)
    if not samples or any(each.evidence or each.is_random or each.is_refused for each in samples):
        return samples

    # A function may fill or widen gaps and leave all else alone, so only a gap shows its reach.
    window = centred(samples[0].spot, sides, whole(grid.extent))
    gaps_matter = samples[0].gaps_matter
    if gaps_matter is None:
        gaps_matter = ask([(window, trials.has_seams_at_gaps)])[0]
    if not gaps_matter:
        return samples
    question = partial(trials.sample, sides=sides, even_if_flat=False, at_gaps=True)
    start = 0
    for count in GAP_SEARCHES:
        windows = _spread(grid, cell, range(start, start + count), shape)
        if not windows or any(each.evidence for each in samples):
            break
        samples += filter(None, ask([(window, question) for window in windows]))
        start += count
    return samples


def _spread(grid: Grid, cell: Shape, steps: range, shape: Shape) -> list[Window]:
    """Windows of `shape` all over the array, each on a tile, or on a `cell` if that is larger."""
    cells = Grid(grid.extent, tuple(map(max, cell, grid.size)), (0,) * len(cell))
    walk = scattered(len(cells))
    spots = [middle(cells.tile(walk(step)).write) for step in steps if step < len(cells)]
    return [centred(spot, shape, whole(grid.extent)) for spot in spots]


def _is_settled(answers: list[Sample | None]) -> bool:
    samples = list(filter(None, answers))
    with_data = [each for each in samples if each.has_data]
    return (
        len(samples) < len(answers)  # a source can't be read, or the function kills its worker
        or any(each.evidence or each.is_random for each in samples)
        or any(each.is_telling or each.is_refused for each in with_data)
        or len(with_data) > SEARCHES[1]  # the result is flat wherever the source isn't
    )


def _measure(ask: Ask, grid: Grid, spot: Shape, small: Shape, largest: int) -> list[Reach]:
    reach: list[Reach] = []
    for sides in dict.fromkeys([small, window_sides(grid, largest, LARGEST_MEASURED)]):
        window = centred(spot, sides, whole(grid.extent))
        reach = ask([(window, partial(trials.measure_reach, spot=spot))])[0] or reach
        if all(
            each is not None for each, count in zip(reach, grid.counts, strict=False) if count > 1
        ):
            break
    return reach


def _too_small(grid: Grid, reach: Sequence[Reach]) -> bool:
    along = zip(reach, grid.halo, grid.counts, strict=False)
    return any(isinstance(each, int) and each > halo and count > 1 for each, halo, count in along)


def _real_seams(grid: Grid, spot: Shape) -> list[Question]:
    """For each axis that is cut, the tile at `spot` and a neighbour."""
    tile = grid.tile(next(grid.touching(tuple(slice(n, n + 1) for n in spot)))).write
    questions: list[Question] = []
    for axis, (part, step, length) in enumerate(zip(tile, grid.size, grid.extent, strict=True)):
        if step >= length:
            continue

        def span(start: int, stop: int, axis: int = axis, length: int = length) -> Window:
            return (*tile[:axis], slice(max(0, start), min(length, stop)), *tile[axis + 1 :])

        seam = part.stop if part.stop < length else part.start
        # Whole tiles, so that the window starts where a real block does.
        context = step * math.ceil(LEAST_CONTEXT / step)
        window = grid.around(span(seam - context, seam + context), 0).read
        pieces = [span(seam - step, seam), span(seam, seam + step)]
        questions.append((window, partial(trials.compare_real_tiles, pieces=pieces)))
    return questions


def _advice(grid: Grid, axes: Shape, reach: Sequence[Reach]) -> str:
    if all(isinstance(each, int) for each in reach) and not _too_small(grid, reach):
        return (
            f"Either the halo is too small ({_halo_text(grid.halo)}), or the function isn't local. "
            "Raise `halo` to the distance from which it reads."
        )
    if "labels" in reach:
        return (
            "It numbers objects, and each tile starts again from 1, whatever the halo. Let `tiles` "
            "compute the mask, and label that as a whole, with scipy.ndimage.label or, if it is "
            "too large for memory, dask_image.ndmeasure.label."
        )
    cut = [number for number, count in enumerate(grid.counts) if count > 1]
    unbounded = [number for number in cut if not isinstance(reach[number], int)]
    pairs = zip(reach, grid.halo, strict=True)
    halo = [max(each, old) if isinstance(each, int) else old for each, old in pairs]
    if not unbounded:
        return f"It reads farther than the halo reaches. Pass {_halo_text(halo)}."
    names = " and ".join(f"axis {axes[number]}" for number in unbounded)
    others = [number for number in range(len(axes)) if number not in unbounded]
    keep_whole = ""
    if others:
        keep_whole = (
            f"Keep that whole, with axes={tuple(axes[number] for number in others)} and "
            f"{_halo_text([halo[number] for number in others])}. "
        )
    if "wraps" in reach:
        return (
            f"It wraps around the edges of {names}, and a halo stops at the array's edge. "
            f"{keep_whole}To tile it, first pad the source with numpy.pad(mode='wrap'), use "
            "another mode in the function, and crop the result."
        )
    return (
        f"The function isn't local: along {names}, it reads farther than any halo that was tried. "
        f"{keep_whole}If it uses something of the whole block, such as its mean, compute that "
        "first and bind it with functools.partial."
    )


def _halo_text(halo: Sequence[int]) -> str:
    return f"halo={halo[0] if len(set(halo)) == 1 else tuple(halo)}"

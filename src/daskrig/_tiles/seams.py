"""The seam check: would tiling change the result? This is the driver's side of `trials`.

It has to be cheap, and must never stop a correct call. So it goes in steps:

1. Small windows are cut in two where they hold data. For most functions nothing differs: done.
   If a made-up gap would make a difference, real gaps are searched for and cut too.
2. Otherwise the function's reach is measured. A reach beyond the halo settles it.
3. A function with no such reach may still be right on the real grid, as one is that averages
   cells of 2 by 2. So real tiles are computed apart and together, and only that counts.

Two faults show in no such window, and have a trial each: a function that stretches a block which
`scale` doesn't divide, and a reach beyond a tile whose neighbours `where` skips.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from daskrig._errors import ConfigError
from daskrig._tiles import trials
from daskrig._tiles.axes import Axes
from daskrig._tiles.grid import Grid, Shape, Window, lengths, overlap, round_up, whole
from daskrig._tiles.region import margin_of
from daskrig._tiles.trials import Question, Reach, Sample
from daskrig._tiles.windows import Windows

WINDOWS = 4
# If those show nothing, larger regions are searched for data: so many in each round.
SEARCHES = (4, 16, 64, 256)
GAP_SEARCHES = (4, 16)  # fewer, because a source without gaps pays for them all
LARGEST_MEASURED = 1024 * 1024
LEAST_CONTEXT = 32  # pixels on each side of a real seam

# Gives each question's answer, or None if its worker raised or died.
Ask = Callable[[Sequence[Question]], list[Any]]


def check_seams(ask: Ask, name: str, windows: Windows, tiled: Axes) -> Shape | None:
    """Raise if tiling changes the result. Return a point with data, if a check could be made."""
    grid = windows.grid
    if not _seamed(grid):
        return None
    sides = windows.sides()
    samples = _sample(ask, windows, sides)
    if not samples or any(each.is_random for each in samples):
        return None
    _refuse_stretching(ask, name, windows.at(samples[0].spot, sides), grid, tiled)
    suspects = [each for each in samples if each.evidence]
    is_refused = any(each.is_refused for each in samples)
    if suspects or (is_refused and not any(each.is_telling for each in samples)):
        _refuse_seams(ask, name, windows, tiled, samples)
    cramped = [each.spot for each in samples if windows.is_cramped(each.spot)]
    spots = [each.spot for each in suspects[:1] if windows.kept is not None] + cramped[:WINDOWS]
    questions = [each for spot in filter(windows.is_kept, spots) for each in _beyond(grid, spot)]
    if evidence := next(filter(None, ask(questions)), None):
        raise refusal(name, f"beside a skipped tile, {evidence}", _advice(grid, tiled.places, []))
    return samples[0].spot


def _refuse_stretching(ask: Ask, name: str, window: Window, grid: Grid, tiled: Axes) -> None:
    uneven = [axis for axis in _seamed(grid) if grid.extent[axis] % grid.steps[axis]]
    answers = ask([(window, partial(trials.stretches, axis=axis)) for axis in uneven])
    for axis in itertools.compress(uneven, answers):
        raise ConfigError(
            f"Tiling changes the result of {name}: axis {tiled.places[axis]} is "
            f"{grid.extent[axis]} long, which isn't a multiple of {grid.steps[axis]}, and the "
            "function stretches such a block to fit, so every pixel depends on the whole length.\n"
            "  Cut the source to a multiple, or have the function drop or pad the rest first."
        )


def _refuse_seams(
    ask: Ask, name: str, windows: Windows, tiled: Axes, samples: list[Sample]
) -> None:
    grid = windows.grid
    suspects = [each for each in samples if each.evidence]
    refused = [each for each in samples if each.is_refused]
    reach: list[Reach] = []
    if any(each.has_labels for each in suspects):
        reach = ["labels"]
    elif suspects:
        reach = _measure(ask, windows, suspects[0].spot)
    is_proven = "labels" in reach or "objects" in reach or _too_small(grid, reach)
    evidence = suspects[0].evidence if is_proven else None
    spots = [each.spot for each in suspects[:2] or refused[:1]]
    if "wraps" in reach:
        # Only the array's own edges go wrong: in its corners, and level with the data.
        level = tuple(0 if each == "wraps" else n for each, n in zip(reach, spots[0], strict=True))
        spots = [level, (0,) * len(level), tuple(n - 1 for n in grid.extent)]
    for spot in filter(windows.is_kept, spots):
        evidence = evidence or next(filter(None, ask(_real_seams(windows, spot))), None)
    if evidence:
        axes = tiled.places
        if tiled.from_end and any(each.shifts_axes for each in samples):
            axes = tuple(axis - tiled.ndim for axis in axes)  # as in the result, too
        if None in reach and windows.is_cramped(spots[0]):
            reach = []  # There was no room to try a wide halo.
        raise refusal(name, f"at a seam, {evidence}", _advice(grid, axes, reach))


def refusal(name: str, evidence: str, advice: str) -> ConfigError:
    return ConfigError(
        f"Tiling changes the result of {name}: {evidence}.\n  {advice}\n"
        "  If it is meant to depend on its tile, pass check_seams=False."
    )


def _seamed(grid: Grid) -> list[int]:
    """The tiled axes on which the halo matters: those that are cut, or have a boundary."""
    margin = margin_of(grid)
    return [number for number, count in enumerate(grid.counts) if count > 1 or margin[number]]


def _sample(ask: Ask, places: Windows, sides: Shape) -> list[Sample]:
    question = partial(trials.sample, sides=sides, even_if_flat=True)
    windows = places.spread(sides, range(WINDOWS), sides)
    # The first also answers the question about gaps below, which saves most calls a round trip.
    first = partial(trials.sample_and_try_gap, sides=sides)
    answers = ask([(windows[0], first), *((window, question) for window in windows[1:])])

    question = partial(trials.sample, sides=sides, even_if_flat=False)
    for windows in places.searches(SEARCHES):
        if _is_settled(answers):
            break
        answers += ask([(window, question) for window in windows])
    samples = sorted(filter(None, answers), key=lambda each: not each.has_data)
    if not samples or any(each.evidence or each.is_random or each.is_refused for each in samples):
        return samples

    # A function may fill or widen gaps and leave all else alone, so only a gap shows its reach.
    window = places.at(samples[0].spot, sides)
    gaps_matter = samples[0].gaps_matter
    if gaps_matter is None:
        gaps_matter = ask([(window, trials.has_seams_at_gaps)])[0]
    if not gaps_matter:
        return samples
    question = partial(trials.sample, sides=sides, even_if_flat=False, at_gaps=True)
    for windows in places.searches(GAP_SEARCHES):
        if any(each.evidence for each in samples):
            break
        samples += filter(None, ask([(window, question) for window in windows]))
    return samples


def _is_settled(answers: list[Sample | None]) -> bool:
    samples = list(filter(None, answers))
    with_data = [each for each in samples if each.has_data]
    return (
        len(samples) < len(answers)  # a source can't be read, or the function kills its worker
        or any(each.evidence or each.is_random for each in samples)
        or any(each.is_telling or each.is_refused for each in with_data)
        or len(with_data) > SEARCHES[1]  # the result is flat wherever the source isn't
    )


def _measure(ask: Ask, windows: Windows, spot: Shape) -> list[Reach]:
    reach: list[Reach] = []
    for sides in dict.fromkeys([windows.sides(), windows.sides(LARGEST_MEASURED)]):
        question = partial(trials.measure_reach, spot=spot)
        reach = ask([(windows.at(spot, sides), question)])[0] or reach
        if not reach or all(reach[number] is not None for number in _seamed(windows.grid)):
            break
    return reach


def _too_small(grid: Grid, reach: Sequence[Reach]) -> bool:
    along = [(reach[number], grid.halo[number]) for number in _seamed(grid) if reach]
    return any(isinstance(each, int) and each > halo for each, halo in along)


def _real_seams(windows: Windows, spot: Shape) -> list[Question]:
    """For each axis with seams, the tile at `spot` and a neighbour."""
    grid = windows.grid
    tile = grid.tile_at(spot).write
    bounds = windows.bounds(spot, tuple(2 * (n + LEAST_CONTEXT) for n in grid.block))
    questions: list[Question] = []
    for axis in _seamed(grid):

        def span(start: int, stop: int, axis: int = axis) -> Window:
            return overlap((*tile[:axis], slice(start, stop), *tile[axis + 1 :]), bounds)

        step = grid.size[axis]
        seam = tile[axis].stop if tile[axis].stop < bounds[axis].stop else tile[axis].start
        # Whole tiles, so that the window starts where a real block does.
        context = round_up(LEAST_CONTEXT, step)
        window = overlap(grid.around(span(seam - context, seam + context), 0).read, bounds)
        pieces = [span(seam - step, seam), span(seam, seam + step)]
        pieces = [piece for piece in pieces if all(lengths(piece))]
        questions.append((window, partial(trials.compare_real_tiles, pieces=pieces)))
    return questions


def _beyond(grid: Grid, spot: Shape) -> Iterator[Question]:
    """For each axis with seams, the tile at `spot` between made-up neighbours."""
    tile = grid.tile_at(spot)
    array = whole(grid.extent)
    block = overlap(tile.read, array)
    for axis in _seamed(grid):
        context = round_up(LEAST_CONTEXT, grid.size[axis])
        wide = slice(block[axis].start - context, block[axis].stop + context)
        read = overlap((*block[:axis], wide, *block[axis + 1 :]), array)
        yield block, partial(trials.compare_with_more, write=tile.write, read=read)


def _advice(grid: Grid, axes: Shape, reach: Sequence[Reach]) -> str:
    if all(isinstance(each, int) for each in reach) and not _too_small(grid, reach):
        return (
            f"Either the halo is too small ({halo_text(grid.halo)}), or the function isn't local. "
            "Raise `halo` to the distance from which it reads."
        )
    if "labels" in reach:
        return (
            "It numbers objects, and each tile starts again from 1. Pass labels=True and a halo of "
            "at least 1, to have them numbered over the whole array."
        )
    if "objects" in reach:
        return (
            "How far it reads depends on the objects in the data, as when it fills holes, so no "
            "sample can measure it. Pass a halo that is wider than the largest object."
        )
    cut = _seamed(grid)
    unbounded = [number for number in cut if not isinstance(reach[number], int)]
    pairs = zip(reach, grid.halo, strict=True)
    halo = [max(each, old) if isinstance(each, int) else old for each, old in pairs]
    halo = list(map(round_up, halo, grid.steps))
    if not unbounded:
        return f"It reads farther than the halo reaches. Pass {halo_text(halo)}."
    names = " and ".join(f"axis {axes[number]}" for number in unbounded)
    others = [number for number in range(len(axes)) if number not in unbounded]
    keep_whole = ""
    if others:
        keep_whole = (
            f"Keep that whole, with axes={tuple(axes[number] for number in others)} and "
            f"{halo_text([halo[number] for number in others])}. "
        )
    if "wraps" in reach:
        return (
            f"It wraps around the edges of {names}, and a halo stops at the array's edge. Pass "
            f'boundary="wrap", or one value for each tiled axis. {keep_whole}'
        ).rstrip()
    return (
        f"The function isn't local: along {names}, it reads farther than any halo that was tried. "
        f"{keep_whole}If it uses something of the whole block, such as its mean, compute that "
        "first and bind it with functools.partial."
    )


def halo_text(halo: Sequence[int]) -> str:
    return f"halo={halo[0] if len(set(halo)) == 1 else tuple(halo)}"

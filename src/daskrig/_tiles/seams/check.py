"""The seam check: would tiling change the result?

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
from collections.abc import Sequence
from functools import partial

from daskrig._errors import ConfigError
from daskrig._tiles.grid import Shape, Window, lengths, overlap, pick, round_up, with_side
from daskrig._tiles.seams import questions
from daskrig._tiles.seams.reach import Reach, measure_reach
from daskrig._tiles.seams.region import Question
from daskrig._tiles.seams.samples import Sample, has_seams_at_gaps, sample
from daskrig._tiles.seams.trials import Trials, halo_text, short_halo_advice
from daskrig._tiles.seams.windows import LEAST_CONTEXT, SEARCHES, WINDOWS

GAP_SEARCHES = (4, 16)  # fewer than `SEARCHES`, because a source without gaps pays for them all
LARGEST_MEASURED = 1024 * 1024


def check_seams(trials: Trials) -> Shape | None:
    """Raise if tiling changes the result. Return a point with data, if a check could be made."""
    windows = trials.windows
    samples = _sample(trials) if trials.seamed else []
    if not samples or any(each.is_random for each in samples):
        return None
    _refuse_stretching(trials, windows.at(samples[0].spot, windows.sides()))
    suspects = [each for each in samples if each.evidence]
    is_refused = any(each.is_refused for each in samples)
    if suspects or (is_refused and not any(each.is_telling for each in samples)):
        _refuse_seams(trials, samples)
    cramped = [each.spot for each in samples if windows.is_cramped(each.spot)]
    spots = [each.spot for each in suspects[:1] if windows.kept is not None] + cramped[:WINDOWS]
    if found := trials.ask_beyond(spots, questions.compare_with_more):
        advice = short_halo_advice(trials.grid.halo)
        raise trials.refusal(f"beside a skipped tile, {found[0]}", advice)
    return samples[0].spot


def _refuse_stretching(trials: Trials, window: Window) -> None:
    grid = trials.grid
    uneven = [axis for axis in trials.seamed if grid.extent[axis] % grid.steps[axis]]
    answers = trials.ask([(window, partial(questions.stretches, axis=axis)) for axis in uneven])
    for axis in itertools.compress(uneven, answers):
        position = trials.work.axes.positions[axis]
        raise ConfigError(
            f"Tiling changes the result of {trials.name}: axis {position} is "
            f"{grid.extent[axis]} long, which isn't a multiple of {grid.steps[axis]}, and the "
            "function stretches such a block to fit, so every pixel depends on the whole length.\n"
            "  Cut the source to a multiple, or have the function drop or pad the rest first."
        )


def _refuse_seams(trials: Trials, samples: list[Sample]) -> None:
    suspects = [each for each in samples if each.evidence]
    refused = [each for each in samples if each.is_refused]
    reach: list[Reach] = []
    if any(each.has_labels for each in suspects):
        reach = ["labels"]
    elif suspects:
        reach = _measure(trials, suspects[0].spot)
    is_proven = "labels" in reach or "objects" in reach or _too_small(trials, reach)
    evidence = suspects[0].evidence if is_proven else None
    spots = [each.spot for each in suspects[:2] or refused[:1]]
    if "wraps" in reach:
        # Only the array's own edges go wrong: in its corners, and level with the data.
        level = tuple(0 if each == "wraps" else n for each, n in zip(reach, spots[0], strict=True))
        spots = [level, (0,) * len(level), tuple(n - 1 for n in trials.grid.extent)]
    for spot in filter(trials.windows.is_kept, spots):
        evidence = evidence or next(filter(None, trials.ask(_real_seams(trials, spot))), None)
    if evidence:
        tiled = trials.work.axes
        axes = tiled.positions
        if tiled.from_end and any(each.shifts_axes for each in samples):
            axes = tuple(axis - tiled.ndim for axis in axes)  # as in the result, too
        if None in reach and trials.windows.is_cramped(spots[0]):
            reach = []  # There was no room to try a wide halo.
        raise trials.refusal(f"at a seam, {evidence}", _advice(trials, axes, reach))


def _sample(trials: Trials) -> list[Sample]:
    question = partial(sample, sides=trials.windows.sides())
    first, *others = trials.windows.first()
    # The first also answers the question about gaps below, which saves most calls a round trip.
    asked = [(first, partial(question, even_if_flat=True, try_gap=True))]
    answers = trials.ask(asked + [(each, partial(question, even_if_flat=True)) for each in others])
    for windows in trials.windows.searches(SEARCHES):
        if _is_settled(answers):
            break
        answers += trials.ask_each(windows, question)
    samples = sorted(filter(None, answers), key=lambda each: not each.has_data)
    if not samples or any(each.evidence or each.is_random or each.is_refused for each in samples):
        return samples

    # A function may fill or widen gaps and leave all else alone, so only a gap shows its reach.
    gaps_matter = samples[0].gaps_matter
    if gaps_matter is None:
        gaps_matter = trials.ask_at(samples[0].spot, has_seams_at_gaps)
    for windows in trials.windows.searches(GAP_SEARCHES) if gaps_matter else ():
        if any(each.evidence for each in samples):
            break
        samples += filter(None, trials.ask_each(windows, partial(question, at_gaps=True)))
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


def _measure(trials: Trials, spot: Shape) -> list[Reach]:
    reach: list[Reach] = []
    for sides in dict.fromkeys([trials.windows.sides(), trials.windows.sides(LARGEST_MEASURED)]):
        reach = trials.ask_at(spot, partial(measure_reach, spot=spot), sides) or reach
        if not reach or all(reach[axis] is not None for axis in trials.seamed):
            break
    return reach


def _too_small(trials: Trials, reach: Sequence[Reach]) -> bool:
    along = [(reach[axis], trials.grid.halo[axis]) for axis in trials.seamed if reach]
    return any(isinstance(each, int) and each > halo for each, halo in along)


def _real_seams(trials: Trials, spot: Shape) -> list[Question]:
    """For each axis with seams, the tile at `spot` and a neighbour."""
    grid = trials.grid
    tile = grid.tile_at(spot).write
    bounds = trials.windows.bounds(spot, tuple(2 * (n + LEAST_CONTEXT) for n in grid.block))
    asked: list[Question] = []
    for axis in trials.seamed:
        step = grid.size[axis]
        seam = tile[axis].stop if tile[axis].stop < bounds[axis].stop else tile[axis].start
        # Whole tiles, so that the window starts where a real block does.
        context = round_up(LEAST_CONTEXT, step)
        wide = overlap(with_side(tile, axis, seam - context, seam + context), bounds)
        window = overlap(grid.around(wide, 0).read, bounds)
        both = [overlap(with_side(tile, axis, n, n + step), bounds) for n in (seam - step, seam)]
        pieces = [piece for piece in both if all(lengths(piece))]
        asked.append((window, partial(questions.compare_real_tiles, pieces=pieces)))
    return asked


def _advice(trials: Trials, axes: Shape, reach: Sequence[Reach]) -> str:
    grid = trials.grid
    if all(isinstance(each, int) for each in reach) and not _too_small(trials, reach):
        return short_halo_advice(grid.halo)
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
    unbounded = [number for number in trials.seamed if not isinstance(reach[number], int)]
    pairs = zip(reach, grid.halo, strict=True)
    wanted = [max(each, old) if isinstance(each, int) else old for each, old in pairs]
    halo = tuple(map(round_up, wanted, grid.steps))
    if not unbounded:
        return f"It reads farther than the halo reaches. Pass {halo_text(halo)}."
    names = " and ".join(f"axis {axes[number]}" for number in unbounded)
    others = [number for number in range(len(axes)) if number not in unbounded]
    keep_whole = ""
    if others:
        keep_whole = (
            f"Keep that whole, with axes={pick(axes, others)} and {halo_text(pick(halo, others))}. "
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

"""The seam check for `combine`: do the values of a window's parts add up to its whole?"""

import contextlib
import functools
import itertools
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from daskrig._plain_data import PlainData
from daskrig._tiles.grid import Array, Shape, Window, lengths, middle
from daskrig._tiles.seams import questions
from daskrig._tiles.seams.numbers import numbers_in
from daskrig._tiles.seams.region import spot_with_data
from daskrig._tiles.seams.selection import check_selection
from daskrig._tiles.seams.trials import (
    FOR_FILTERS,
    PARTS_DIFFER,
    Trials,
    short_halo_advice,
    wider_halo_advice,
)
from daskrig._tiles.seams.windows import SEARCHES, WINDOWS

Combine = Callable[[Any, Any], Any]
ROUNDING = 1e-4  # of the largest value: sums in single precision depend on their order
_FOR_OBJECTS = (
    "If it counts or measures objects, each tile has its own part of one: number them first, with "
    "labels=True and a halo. The largest label is then their count."
)


class _Sums(PlainData):
    """The numbers in a window's values. Sorted, because a table's rows come tile by tile."""

    combined: Array  # from its parts
    whole: Array
    adds_up: bool
    is_a_part: bool  # The whole equals one part, as a maximum does.
    is_cropped: bool  # Else all parts are the same, and so are of their blocks, not their tiles.
    selects: bool  # Combined with itself, the whole gains no number.


def check_values(trials: Trials, combine: Combine) -> None:
    """Raise if a window's parts don't add up to its whole, for a reason that can be named.

    A value such as a row for each tile has no whole-array result, and never adds up.
    """
    spots = _spots_with_data(trials)
    _check_windows(trials, combine, spots)
    if trials.work.tile_by is None:
        return
    # Among skipped tiles a window may be too small to show how far the function reads.
    cramped = list(filter(trials.windows.is_cramped, spots))
    for answer in trials.ask_beyond(cramped, questions.values_with_more):
        sums = _all_sums(combine, answer)
        if sums and sums[1].adds_up and sums[1].is_cropped and not sums[0].adds_up:
            if _is_random(trials, combine, trials.windows.at(spots[0], trials.windows.sides())):
                return
            evidence = "beside a skipped tile, its value changes with what lies beyond the halo"
            raise trials.refusal(evidence, short_halo_advice(trials.grid.halo))


def _check_windows(trials: Trials, combine: Combine, spots: Sequence[Shape]) -> None:
    grid = trials.grid
    takes_tile = trials.work.tile_by is not None

    def compare(where: Sequence[Window], question: Callable[..., Any]) -> list[list[_Sums]]:
        return [_all_sums(combine, answer) for answer in trials.ask_each(where, question)]

    tried = [trials.windows.at(spot, trials.windows.sides()) for spot in spots]
    found = compare(tried, partial(questions.values_of_parts, halos=[grid.halo]))
    pairs = [(window, sums[0]) for window, sums in zip(tried, found, strict=True) if sums]
    if pairs and all(sums.selects for _, sums in pairs):
        if _is_random(trials, combine, pairs[0][0]):
            return
        check_selection(trials, combine, tried)
        # If a part has the whole's winner and another part wins, the two have tied.
        pairs = [(window, sums) for window, sums in pairs if not sums.is_a_part]
    suspects = [(window, sums) for window, sums in pairs if not sums.adds_up]
    if not suspects:
        return
    window, first = suspects[0]
    # Without its `tile`, a function can only cut off a halo that is there on every side.
    cannot_crop = any(grid.halo) and not (takes_tile or grid.boundary)
    if not cannot_crop and _is_random(trials, combine, window):
        return
    widths = [2**n for n in range(max(lengths(window)).bit_length() + 1)]
    halos = [(0,) * len(window), *(tuple(max(n, old) for old in grid.halo) for n in widths)]
    halos = list(dict.fromkeys(halos if takes_tile else halos[:1]))
    (sums,) = compare([window], partial(questions.values_of_parts, halos=halos))
    working = [halo for halo, each in zip(halos, sums, strict=False) if each.adds_up]
    cannot_crop &= bool(sums) and first.combined.shape == first.whole.shape
    if halos[0] in working or (cannot_crop and not _agree(first.combined, sums[0].combined)):
        advice = (
            "It counts the halo too. Take a parameter named `tile`, and crop with `tile.crop`. "
            + _FOR_OBJECTS
        )
    elif working and 4 * max(working[0]) < max(lengths(window)):
        advice = wider_halo_advice(working[0])
    elif working:
        advice = "It isn't local, or reads much farther than the halo reaches."
    elif _fails_by_rounding(apart := compare([window], questions.values_apart)[0]):
        return
    elif _counts_objects(apart):
        advice = (
            f"They add up only if nothing in the data crosses a seam. {_FOR_OBJECTS} If it "
            "filters, give it a halo and a parameter named `tile`, and crop with `tile.crop`."
        )
    elif sums and _has_own_bins(sums[0]):
        advice = "Each block has bins of its own. Give a histogram its `range`, or the bins' edges."
    elif _filters(*compare([window], questions.values_reordered)):
        advice = FOR_FILTERS
    else:
        return
    raise trials.refusal(PARTS_DIFFER, advice)


def _is_random(trials: Trials, combine: Combine, window: Window) -> bool:
    """Then one of the many trials that look for a cause would add up by chance."""
    shift = 1 if trials.windows.kept is None else 0  # The function must not see a skipped tile.
    (answer,) = trials.ask_each([window], partial(questions.values_repeated, shift=shift))
    rounding = ROUNDING / 100
    if not (sums := _all_sums(combine, answer)):
        return False
    shifted, *repeated = sums
    # A value may hold its tile's index beside others. One that the index has seeded has no others.
    is_seeded = bool(shifted.whole.size) and not np.isin(shifted.combined, shifted.whole).any()
    is_seeded &= not _agree(shifted.combined, shifted.whole, rounding)
    return is_seeded or not all(_agree(each.combined, each.whole, rounding) for each in repeated)


def _spots_with_data(trials: Trials) -> list[Shape]:
    """Or a few without, if there is none to be found."""
    windows = trials.windows
    searches = itertools.chain([windows.first()], windows.searches(SEARCHES))
    for regions in searches if trials.work.inputs else ():
        spots = filter(None, trials.ask_each(regions, spot_with_data))
        if kept := list(filter(windows.is_kept, spots)):
            return kept[:WINDOWS]
    return list(map(middle, windows.first()))


def _has_own_bins(sums: _Sums) -> bool:
    """Whether the parts count all that the whole does, but not in the same bins."""
    is_alike = sums.combined.shape == sums.whole.shape and _are_counts(sums.whole)
    return is_alike and bool(sums.combined.sum() == sums.whole.sum())


def _fails_by_rounding(sums: Sequence[_Sums]) -> bool:
    """As a sum near 0 does, though that of noise adds up. `sums` are of `values_apart`."""
    return bool(sums) and sums[1].adds_up and not _are_counts(sums[0].whole)


def _filters(sums: Sequence[_Sums]) -> bool:
    """Whether the value goes by where the pixels lie. `sums` are of `values_reordered`."""
    is_alike = all(each.combined.shape == each.whole.shape for each in sums)
    return bool(sums) and is_alike and not any(each.adds_up for each in sums)


def _counts_objects(sums: Sequence[_Sums]) -> bool:
    """Whether the parts add up once a band keeps them apart. `sums` are of `values_apart`."""
    return any(
        all(each.adds_up for each in pair) and not all(each.is_a_part for each in pair)
        for pair in zip(sums[2::2], sums[3::2], strict=True)
    )


def _all_sums(combine: Combine, answer: Sequence[Sequence[bytes]] | None) -> list[_Sums]:
    try:
        return [_sums(combine, *each) for each in answer or ()]
    except Exception:  # The values are no numbers.
        return []


def _sums(combine: Combine, whole: bytes, *parts: bytes) -> _Sums:
    def sorted_numbers(value: Any) -> Array:
        return np.sort(numbers_in(value))

    expected = sorted_numbers(pickle.loads(whole))
    combined = sorted_numbers(functools.reduce(combine, map(pickle.loads, parts)))
    is_a_part = any(_agree(sorted_numbers(pickle.loads(part)), expected) for part in parts)
    is_cropped = len(set(parts)) > 1
    selects = False
    with contextlib.suppress(Exception):  # `combine` may refuse to see a tile twice.
        twice = sorted_numbers(combine(pickle.loads(whole), pickle.loads(whole)))
        is_old = np.isin(twice, expected) | np.isnan(twice)
        selects = twice.shape == expected.shape and bool(is_old.all())
    return _Sums(combined, expected, _agree(combined, expected), is_a_part, is_cropped, selects)


def _are_counts(values: Array) -> bool:
    return bool((values == values.round()).all() and np.abs(values).max(initial=0) < 1 << 24)


def _agree(first: Array, second: Array, rounding: float = ROUNDING) -> bool:
    largest = np.abs(second[np.isfinite(second)]).max(initial=0)
    slack = 0 if _are_counts(first) else rounding * largest
    return first.shape == second.shape and np.allclose(first, second, 0, slack, equal_nan=True)

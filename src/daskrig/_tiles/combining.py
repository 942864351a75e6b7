"""`combine=`: reducing the tiles' values in their order, and the seam check for such values."""

import contextlib
import dataclasses
import functools
import itertools
import numbers
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from daskrig._errors import ConfigError
from daskrig._tiles import seams, trials
from daskrig._tiles.call import Call
from daskrig._tiles.description import Array
from daskrig._tiles.grid import Window, lengths
from daskrig._tiles.records import Records
from daskrig._tiles.region import spot_with_data
from daskrig._tiles.work import common_axes

Combine = Callable[[Any, Any], Any]
ROUNDING = 1e-4  # of the largest value: sums in single precision depend on their order
_FOR_OBJECTS = (
    "If it counts or measures objects, each tile has its own part of one: number them first, with "
    "labels=True and a halo. The largest label is then their count."
)


@dataclasses.dataclass(frozen=True)
class _Sums:
    """The numbers in a window's values. Sorted, because a table's rows come tile by tile."""

    combined: Array  # from its parts
    whole: Array
    adds_up: bool
    is_a_part: bool  # The whole equals one part, as a maximum does.


class Fold:
    """Takes tiles in any order. One that comes before its turn waits in the records."""

    def __init__(self, combine: Combine, order: Sequence[int], records: Records) -> None:
        self._total: Any = None
        self._combine = combine
        self._order = order
        self._records = records
        self._done = 0

    def take(self, index: int, payload: bytes) -> None:
        is_next = index == self._order[self._done]
        self._records.put(index, payload, is_needed=not is_next)
        if is_next:
            self._add(payload)
            self.catch_up()

    def catch_up(self) -> None:
        while self._done < len(self._order) and (
            payload := self._records.get(self._order[self._done])
        ):
            self._add(payload)

    def result(self) -> Any:
        for index in self._order[self._done :]:
            self._add(self._records[index])
        return self._total

    def _add(self, payload: bytes) -> None:
        value = pickle.loads(payload)
        self._total = self._combine(self._total, value) if self._done else value
        self._done += 1


def combine_tiles(call: Call, combine: Combine, check_seams: bool) -> Any:
    order = call.indices
    if not order:
        raise ConfigError("`where` keeps no tile, so there is nothing to combine. Check the mask.")
    if call.work.tile_by and call.work.inputs:
        common_axes(call.work.inputs)  # A refusal comes better from here than from every tile.
    records = call.records("value")
    left = records.missing(order)
    if check_seams and len(left) == len(order) and len(call.work.grid) > 1:
        with call.checking():
            _check_seams(call, combine)
    fold = Fold(combine, order, records)
    fold.catch_up()
    call.compute(call.work, left, fold.take)
    return fold.result()


def _check_seams(call: Call, combine: Combine) -> None:
    """Raise if a window's parts don't add up to its whole, for a reason that can be named.

    A value such as a row for each tile has no whole-array result, and never adds up.
    """
    grid = call.work.grid
    takes_tile = call.work.tile_by is not None

    def compare(where: Sequence[Window], question: Callable[..., Any]) -> list[list[_Sums]]:
        answers = call.ask([(window, question) for window in where])
        with contextlib.suppress(Exception):  # The values are no numbers.
            return [[_sums(combine, *each) for each in answer or ()] for answer in answers]
        return [[] for _ in where]

    tried = _windows_with_data(call)
    found = compare(tried, functools.partial(trials.values_of_parts, halos=[grid.halo]))
    pairs = zip(tried, found, strict=True)
    suspects = [(window, sums[0]) for window, sums in pairs if sums and not sums[0].adds_up]
    if not suspects:
        return
    window, first = suspects[0]
    widths = [2**n for n in range(max(lengths(window)).bit_length() + 1)]
    halos = [(0,) * len(window), *(tuple(max(n, old) for old in grid.halo) for n in widths)]
    halos = list(dict.fromkeys(halos if takes_tile else halos[:1]))
    (sums,) = compare([window], functools.partial(trials.values_of_parts, halos=halos))
    working = [halo for halo, each in zip(halos, sums, strict=False) if each.adds_up]
    # Without its `tile`, a function can only cut off a halo that is there on every side.
    cannot_crop = any(grid.halo) and not (takes_tile or grid.boundary)
    cannot_crop &= bool(sums) and first.combined.shape == first.whole.shape
    if halos[0] in working or (cannot_crop and not _agree(first.combined, sums[0].combined)):
        advice = (
            "It counts the halo too. Take a parameter named `tile`, and crop with `tile.crop`. "
            + _FOR_OBJECTS
        )
    elif working and 4 * max(working[0]) < max(lengths(window)):
        advice = f"It reads farther than the halo reaches. Try {seams.halo_text(working[0])}."
    elif working:
        advice = "It isn't local, or reads much farther than the halo reaches."
    elif _counts_objects(*compare([window], trials.values_apart)):
        advice = (
            f"They add up only if nothing in the data crosses a seam. {_FOR_OBJECTS} If it "
            "filters, give it a halo and a parameter named `tile`, and crop with `tile.crop`."
        )
    else:
        return
    raise seams.refusal(call.name, "the combined parts of a window differ from its whole", advice)


def _windows_with_data(call: Call) -> list[Window]:
    """Or a few without, if there is none to be found."""
    windows = call.windows
    sides = windows.sides()
    usual = windows.spread(sides, range(seams.WINDOWS), sides)
    searches = itertools.chain([usual], windows.searches(seams.SEARCHES))
    for regions in searches if call.work.inputs else ():
        spots = list(filter(None, call.ask([(each, spot_with_data) for each in regions])))
        if spots := list(filter(windows.is_kept, spots)):
            return [windows.at(spot, sides) for spot in spots[: seams.WINDOWS]]
    return usual


def _counts_objects(sums: Sequence[_Sums]) -> bool:
    """Whether the parts add up once a band keeps them apart. `sums` are of `values_apart`."""
    if not sums:
        return False
    real, noise = sums[:2]
    if noise.adds_up and not _are_counts(real.whole):
        return False  # A sum near 0 has failed by rounding.
    return any(
        all(each.adds_up for each in pair) and not all(each.is_a_part for each in pair)
        for pair in zip(sums[2::2], sums[3::2], strict=True)
    )


def _sums(combine: Combine, whole: bytes, *parts: bytes) -> _Sums:
    def sorted_numbers(value: Any) -> Array:
        return np.sort(np.concatenate([[], *_numbers(value)]))

    expected = sorted_numbers(pickle.loads(whole))
    combined = sorted_numbers(functools.reduce(combine, map(pickle.loads, parts)))
    is_a_part = any(_agree(sorted_numbers(pickle.loads(part)), expected) for part in parts)
    return _Sums(combined, expected, _agree(combined, expected), is_a_part)


def _are_counts(values: Array) -> bool:
    return bool((values == values.round()).all() and np.abs(values).max(initial=0) < 1 << 24)


def _agree(first: Array, second: Array) -> bool:
    largest = np.abs(second[np.isfinite(second)]).max(initial=0)
    slack = 0 if _are_counts(first) else ROUNDING * largest
    return first.shape == second.shape and np.allclose(first, second, 0, slack, equal_nan=True)


def _numbers(value: Any) -> Iterator[Array]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = dataclasses.astuple(value)
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple | set | frozenset):
        for each in value:
            yield from _numbers(each)
    elif names := getattr(getattr(value, "dtype", None), "names", None):
        yield from _numbers([value[name] for name in names])
    elif isinstance(value, numbers.Real) or hasattr(value, "__array__"):
        yield np.asarray(value).astype(float, casting="same_kind").ravel()
    else:
        raise TypeError

"""`combine=`: reducing the tiles' values in their order, and the seam check for such values."""

import contextlib
import dataclasses
import functools
import numbers
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from daskrig._tiles import seams, trials
from daskrig._tiles.description import Array
from daskrig._tiles.grid import Shape, Window, lengths
from daskrig._tiles.records import Records
from daskrig._tiles.windows import Windows

Combine = Callable[[Any, Any], Any]
_Sums = tuple[Array, Array]  # the numbers in the combined parts of a window, and in its whole
ROUNDING = 1e-4  # of the largest value: sums in single precision depend on their order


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


def check_seams(
    ask: seams.Ask, name: str, windows: Windows, combine: Combine, takes_tile: bool
) -> None:
    """Raise if a window's parts don't add up to its whole, and would with another halo.

    A value such as a row for each tile has no whole-array result, and never adds up.
    """
    grid = windows.grid
    if len(grid) == 1 or not (takes_tile or any(grid.halo)):
        return

    def compare(where: Sequence[Window], halos: list[Shape]) -> list[list[_Sums]]:
        question = functools.partial(trials.values_of_parts, halos=halos)
        answers = ask([(window, question) for window in where])
        with contextlib.suppress(Exception):  # The values are no numbers.
            return [[_sums(combine, *each) for each in answer or ()] for answer in answers]
        return [[] for _ in where]

    sides = windows.sides()
    tried = windows.spread(sides, range(seams.WINDOWS), sides)
    found = zip(tried, compare(tried, [grid.halo]), strict=True)
    suspects = [(window, sums[0]) for window, sums in found if sums and not _agree(*sums[0])]
    if not suspects:
        return
    window, (parts, whole) = suspects[0]
    widths = [2**n for n in range(max(lengths(window)).bit_length() + 1)]
    halos = [(0,) * len(sides), *(tuple(max(n, old) for old in grid.halo) for n in widths)]
    halos = list(dict.fromkeys(halos if takes_tile else halos[:1]))
    (sums,) = compare([window], halos)
    working = [halo for halo, each in zip(halos, sums, strict=False) if _agree(*each)]
    # Without its `tile`, a function can only cut off a halo that is there on every side.
    cannot_crop = bool(sums) and not (takes_tile or grid.boundary) and parts.shape == whole.shape
    if halos[0] in working or (cannot_crop and not _agree(parts, sums[0][0])):
        advice = "It counts the halo too. Take a parameter named `tile`, and crop with `tile.crop`."
    elif working and 4 * max(working[0]) < max(lengths(window)):
        advice = f"It reads farther than the halo reaches. Try {seams.halo_text(working[0])}."
    elif working:
        advice = "It isn't local, or reads much farther than the halo reaches."
    else:
        return
    raise seams.refusal(name, "the combined parts of a window differ from its whole", advice)


def _sums(combine: Combine, whole: bytes, *parts: bytes) -> _Sums:
    """Sorted, because the rows of a table come tile by tile."""
    values = (functools.reduce(combine, map(pickle.loads, parts)), pickle.loads(whole))
    first, second = (np.sort(np.concatenate([[], *_numbers(each)])) for each in values)
    return first, second


def _agree(first: Array, second: Array) -> bool:
    are_counts = (first == first.round()).all() and np.abs(first).max(initial=0) < 1 << 24
    slack = 0 if are_counts else ROUNDING * np.abs(second[np.isfinite(second)]).max(initial=0)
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

"""Notice a `combine` that is written for a running total, and so would give a wrong answer."""

from collections.abc import Callable
from copy import copy
from typing import Any

import numpy as np

from daskrig._errors import ConfigError

_SAMPLES = 4
_MOST_BYTES = 2**16
_TOLERANCE = 0.01  # of the largest number involved; far above rounding, even of 16-bit floats


class AssociativityCheck:
    """Tries the first few results both ways. Only numbers can be compared without doubt."""

    def __init__(self, combine: Callable[[Any, Any], Any]) -> None:
        self.is_over = False
        self._combine = combine
        self._samples: list[Any] = []

    def add(self, value: Any) -> None:
        """Raises `ConfigError`."""
        if not _is_numeric(value):
            self.is_over = True
            return
        self._samples.append(copy(value))  # `combine` may change its arguments.
        self.is_over = len(self._samples) == _SAMPLES
        if len(self._samples) >= 3:
            self._try(*self._samples[-3:])

    def _try(self, a: Any, b: Any, c: Any) -> None:
        combine = self._combine
        try:
            with np.errstate(all="ignore"):
                left = combine(combine(copy(a), copy(b)), copy(c))
                right = combine(copy(a), combine(copy(b), copy(c)))
                differ = _differ(left, right, [a, b, c])
        except Exception:  # If it matters, the real reduction meets it too.
            return
        if differ:
            raise ConfigError(
                "`combine` is not associative, so `reduce` can't give what a loop would.\n"
                f"  For three results, combine(combine(a, b), c) is {left!s:.60}\n"
                f"  and combine(a, combine(b, c)) is {right!s:.60}.\n"
                "  It gets two results of one kind, not a total and an item. Do what concerns one "
                "item in `fn`, or use `functools.reduce` on the list from `map`."
            )


def _is_numeric(value: Any) -> bool:
    if type(value) is np.ndarray or isinstance(value, np.number):
        return bool(value.dtype.kind in "iufc" and value.nbytes <= _MOST_BYTES)
    return type(value) in (int, float, complex)


def _differ(left: Any, right: Any, operands: list[Any]) -> bool:
    if not (_is_numeric(left) and _is_numeric(right)):
        return False
    if type(left) is type(right) is int:
        return left != right
    scale = max(np.max(np.abs(each * 1.0)) for each in (left, right, *operands))
    # Sorted, since a selection of the largest values may come in any order.
    gaps = np.sort(left * 1.0, axis=None) - np.sort(right * 1.0, axis=None)
    return bool(np.max(np.abs(gaps)) > _TOLERANCE * scale)

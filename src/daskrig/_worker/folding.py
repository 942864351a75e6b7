"""The tree of a reduction, and combining a batch's large results before they leave the worker.

The tree depends on positions alone. A part covers `count` items from `start`, where `count` is a
power of two that divides `start`, and is its two halves combined. So whoever holds both halves may
combine them, a worker or the driver, and the bits are the same however the items were batched.

A part travels as the result of its last item. Its other items have the result `ABSORBED`.
"""

import enum
import functools
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from daskrig._errors import ConfigError
from daskrig._plain_data import PlainData
from daskrig._snapshot import identities
from daskrig._snapshot.items import pack_result
from daskrig._worker.exceptions import Failure, capture, summary
from daskrig._worker.marker import COMBINING, POSITION, TIMEOUT


class _Mark(enum.Enum):
    ABSORBED = 0


ABSORBED = _Mark.ABSORBED
ABSORBED_PICKLE = pickle.dumps(ABSORBED, 5)


class Span(NamedTuple):
    start: int
    items: int

    @property
    def stop(self) -> int:
        return self.start + self.items

    def __str__(self) -> str:
        return f"items {self.start} to {self.stop - 1}"


class Folding(PlainData):
    """Which results a worker combines."""

    least_bytes: int  # Smaller ones cost the driver less than they would cost here.
    shrinks_only: bool  # Stop once a part has under `least_bytes` for each item, for a checkpoint.


class Broken(PlainData):
    """Stands for a part that could not be made."""

    failure: Failure


class InCombine(Failure):
    """The worker has died in `combine`. It is counted against the item that came last."""


def first(fn: Callable[..., Any], combine: Callable[..., Any], /, *args: Any) -> Any:
    """A reduction's function. It carries `combine`, to workers and into the fingerprint.

    Checkpoints know it by its module, its name and its parameters.
    """
    value = fn(*args)
    refuse_unordered(combine, value)
    return value


def refuse_unordered(combine: Callable[..., Any], value: Any) -> None:
    """`max(nan, 1)` is NaN and `max(1, nan)` is 1, so a NaN could hide any of its neighbours."""
    key = None
    if type(combine) is functools.partial:
        key = combine.keywords.get("key")
        combine = combine.func
    if (combine is max or combine is min) and _is_unordered(key(value) if key else value):
        name = combine.__name__
        raise ConfigError(
            f"A result is NaN, NaT or masked, which `{name}` keeps or drops depending on the order."
            f"\n  Pass combine=np.f{name} to ignore NaN, or np.{name}imum to keep it. Or return "
            "a value that always loses, such as an infinity."
        )


def _is_unordered(value: Any) -> bool:
    while isinstance(value, tuple | list) and value:
        value = value[0]
    try:
        return not value == value  # noqa: SIM201  A masked value is neither equal nor unequal.
    except Exception:  # Then `max` fails too, if it has to look at it.
        return False


class _Report(Protocol):
    values: list[Any]
    size: int


@dataclass
class _Held:
    span: Span
    position: int  # of its last item, in the batch
    size: int  # of its pickle, roughly
    value: Any
    packed: bytes | None  # until it is combined


class Combiner:
    """Takes the place of a report's `values.append`. `flush` may come from any thread."""

    def __init__(
        self,
        folding: Folding,
        carrier: Any,  # a `partial` of `first`
        indices: Sequence[int],
        report: _Report,
        slot: Any,
        escapes: tuple[type[BaseException], ...],
    ) -> None:
        self._folding = folding
        self._combine = carrier.args[1]
        self._escapes = escapes
        self._indices = indices
        self._report = report
        self._slot = slot
        self._timeout = slot[TIMEOUT]
        self._held: list[_Held] = []
        self._sizes: dict[int, int] = {}  # of the first part with each number of items
        self._flushed = 0
        self._lock = threading.Lock()

    def keep(self, packed: Any) -> None:
        values = self._report.values
        is_large = type(packed) is bytes and len(packed) >= self._folding.least_bytes
        # Only in the driver are two results' copies of one object the same again.
        if not is_large or identities.is_in(packed):
            values.append(packed)
            return
        # This time is no item's, but the next one's clock is already running.
        self._slot[TIMEOUT] = 0
        began = time.monotonic()
        with self._lock:
            position = len(values)
            span = Span(self._indices[position], 1)
            self._held.append(_Held(span, position, len(packed), None, packed))
            values.append(ABSORBED_PICKLE)
            self._slot[POSITION] = COMBINING - position
            while self._can_join():
                self._join()
            self._slot[POSITION] = position
        self._slot[TIMEOUT] = self._timeout and self._timeout + time.monotonic() - began

    def flush(self, wait: bool) -> int:
        """Put the parts in the report. Returns how many of its values can be sent.

        Whoever recalls the batch must not `wait` for `combine`. The final report comes next.
        """
        if self._lock.acquire(blocking=wait):
            try:
                while self._held:
                    self._put(self._held.pop())
                self._flushed = len(self._report.values)
            finally:
                self._lock.release()
        return self._flushed

    def _can_join(self) -> bool:
        if len(self._held) < 2:
            return False
        left, right = self._held[-2:]
        items = left.span.items
        if self._folding.shrinks_only and left.size < items * self._folding.least_bytes:
            return False
        return left.span.start % (2 * items) == 0 and right.span == (left.span.stop, items)

    def _join(self) -> None:
        right = self._held.pop()
        left = self._held.pop()
        whole = _Held(Span(left.span.start, 2 * left.span.items), right.position, 0, None, None)
        try:
            # Copies, as the driver would get: `combine` may change what the function still holds.
            halves = [pickle.loads(x.packed) if x.packed else x.value for x in (left, right)]
        except Exception:  # The driver will load it, or say which item's it is.
            for half in (left, right):
                self._put(half)
            return
        self._report.size -= left.size + right.size
        try:
            whole.value = self._combine(*halves)
        except self._escapes:
            raise
        except BaseException as error:
            self._report.values[whole.position] = _broken(capture(error))
            return
        if whole.span.items not in self._sizes:
            self._sizes[whole.span.items] = len(_packed(whole.value))
        whole.size = self._sizes[whole.span.items]
        self._report.size += whole.size
        self._held.append(whole)

    def _put(self, part: _Held) -> None:
        self._report.values[part.position] = part.packed or _packed(part.value)


def _packed(value: Any) -> bytes:
    try:
        return pack_result(value)
    except Exception as error:
        what = f"a {type(value).__name__} that can't be pickled ({summary(error)})"
        return _broken(Failure("pickle", f"returned {what}"))


def _broken(failure: Failure) -> bytes:
    return pickle.dumps(Broken(failure), 0)


def is_broken(packed: Any) -> bool:
    """Results are pickled with protocol 5, so this needs no unpickling."""
    return isinstance(packed, bytes | memoryview) and packed[0] != pickle.PROTO[0]

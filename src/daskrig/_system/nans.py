"""Pickle `np.nan` and `math.nan` by name, so that each arrives as itself.

A NaN equals nothing, so `x is np.nan`, `x in (None, np.nan)` and a dict's keys go by its identity.

Pickle has no hook for floats but `persistent_id`, whose ids `pickle.loads` can't read. So each NaN
gets a random number as its id, whose opcodes are then replaced by a name of the same length. That
hook slows pickle, so it is for values whose plain pickle has shown a NaN.
"""

import functools
import importlib
import os
import pickle
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

_ANY_NAN = pickle.BINFLOAT + b"\x7f\xf8\0\0\0\0\0\0"
_DIGITS = os.urandom(7)
_LARGEST_FRAME = 2**17  # A longer piece is the inside of one text or buffer.


def may_be_in(data: bytes) -> bool:
    return _ANY_NAN in data


def are_in(pieces: Iterable[Any]) -> bool:
    """The same for what a pickler has written piece by piece, without a look at large buffers."""
    for piece in pieces:  # It runs for each item, and `any` or `in` would take twice as long.
        if type(piece) is bytes and len(piece) < _LARGEST_FRAME and piece.find(_ANY_NAN) >= 0:
            return True
    return False


def persistent_id(obj: Any) -> int | None:
    """A pickler that uses this must pass what it writes through `named`."""
    return _stand_ins()[0].get(id(obj)) if type(obj) is float and obj != obj else None


def named(piece: bytes) -> bytes:
    for opcodes, name in _stand_ins()[1].items():
        piece = piece.replace(opcodes, name)
    return piece


def dumps(value: Any) -> bytes:
    pieces: list[Any] = []
    file = SimpleNamespace(write=pieces.append)
    pickle.Pickler(file, 5).dump(value)
    if not are_in(pieces):
        return _joined(pieces)
    pieces.clear()
    _Pickler(file, 5).dump(value)
    return named(_joined(pieces))


def _joined(pieces: list[Any]) -> bytes:
    if len(pieces) == 1:
        return pieces[0]  # type: ignore[no-any-return]
    return b"".join([each.raw() if type(each) is pickle.PickleBuffer else each for each in pieces])


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> int | None:
        return persistent_id(obj)


@functools.cache
def _stand_ins() -> tuple[dict[int, int], dict[bytes, bytes]]:
    """Each NaN's number, by its id, and what replaces each number's opcodes."""
    numbers = {}
    names = {}
    for module in ("numpy", "math"):
        name = pickle.GLOBAL + f"{module}\nnan\n".encode()
        digits = _DIGITS[: len(name) - 4] + b"\x40"  # The last keeps it positive, and this long.
        numbers[id(importlib.import_module(module).nan)] = int.from_bytes(digits, "little")
        names[pickle.LONG1 + bytes([len(digits)]) + digits + pickle.BINPERSID] = name
    return numbers, names

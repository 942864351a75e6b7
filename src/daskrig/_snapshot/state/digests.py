"""Digests that tell whether two values are equal, within one process."""

import copyreg
import functools
import hashlib
import pickle
import sys
import types
import weakref
from collections.abc import Container
from typing import Any

from daskrig._snapshot.code.bytecode import reads
from daskrig._snapshot.code.user_code import cells_of, is_code, is_users


class Digest(pickle.Pickler):
    """Tells whether two values in one process are equal. If in doubt, it says that they aren't."""

    def __init__(self, value: Any, without: Container[str] = ()) -> None:
        super().__init__(file := HashFile(), 5)
        self.memo = FIRST_MEMO
        self._without = without  # names of the script's variables to leave out
        self.is_whole = True  # no part of the value is known only by its identity
        try:
            self.dump(value)
        except Exception:
            self.is_whole = False
            file.write(b"%d" % id(value))
        self.bytes = file.digest()

    def reducer_override(self, obj: Any) -> Any:
        if obj is getattr(copyreg, "__newobj__", None):
            return NotImplemented
        kind = type(obj)
        if kind is types.FunctionType and not _is_in_module(obj) and is_users(obj):
            # Each call has its own copy of the script's functions, and of their globals.
            used = {name: obj.__globals__.get(name) for name in reads(obj.__code__).globals}
            values = [*used.items(), *cells_of(obj).items()]
            values = [pair for pair in values if pair[0] not in self._without]
            state = (obj.__defaults__, obj.__kwdefaults__, vars(obj), values)
            return described, (hash(obj.__code__),), state
        if kind is types.FunctionType and obj.__closure__:
            return described, (hash(obj.__code__),), (obj.__defaults__, cells_of(obj))
        if kind is functools.partial:
            return described, (), (obj.func, obj.args, obj.keywords, vars(obj))
        if kind is types.CodeType:
            return described, (hash(obj),)
        if issubclass(kind, staticmethod | classmethod):
            return described, (obj.__func__,)
        if kind is property:
            return described, (obj.fget, obj.fset)
        by_identity = described, (id(obj),)
        if is_code(obj):
            return by_identity
        if kind in (weakref.WeakKeyDictionary, weakref.WeakValueDictionary):
            return described, (), dict(obj)
        if kind.__name__ == "memmap":  # It may be larger than memory.
            return described, (obj.filename, obj.offset, obj.shape)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(obj) if reducer else obj.__reduce_ex__(5)
        except Exception:
            self.is_whole = False
            return by_identity
        return by_identity if isinstance(reduced, str) else reduced


def _is_in_module(fn: types.FunctionType) -> bool:
    name = fn.__globals__.get("__name__", "")
    return name != "__main__" and getattr(sys.modules.get(name), "__dict__", 0) is fn.__globals__


def described(*parts: Any) -> None:
    """A name to write in pickles that are only hashed, and never loaded."""


# To write that name takes longer than all the rest of a small digest, so it counts as written.
FIRST_MEMO: Any = {id(described): (0, described)}


class NullFile:
    """Counts what a pickler writes, and raises `OverflowError` beyond a limit."""

    def __init__(self, limit: float = float("inf")) -> None:
        self.left = limit

    def write(self, data: Any, /) -> None:
        self.left -= memoryview(data).nbytes
        if self.left < 0:
            raise OverflowError


class HashFile(NullFile):
    def __init__(self, limit: float = float("inf")) -> None:
        self.left = limit
        self._hash = hashlib.sha1(usedforsecurity=False)
        self.digest = self._hash.digest

    def write(self, data: Any, /) -> None:
        super().write(data)
        self._hash.update(data.raw() if type(data) is pickle.PickleBuffer else data)

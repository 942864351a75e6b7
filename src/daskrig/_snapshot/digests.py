"""Digests that tell whether two values are equal, within one process."""

import copyreg
import hashlib
import pickle
import types
import weakref
from collections.abc import Container
from typing import Any

from daskrig._snapshot.bytecode import reads
from daskrig._snapshot.user_code import cells_of, is_code, is_users, module_of


class Digest:
    """Tells whether two values in one process are equal. If in doubt, it says that they aren't."""

    def __init__(self, value: Any, without: Container[str] = ()) -> None:
        self.without = without  # names of the script's variables to leave out
        self.is_whole = True  # no part of the value is known only by its identity
        file = HashFile()
        try:
            _Hasher(file, self).dump(value)
        except Exception:
            self.is_whole = False
            file.write(b"%d" % id(value))
        self.bytes = file.digest()


class _Hasher(pickle.Pickler):
    def __init__(self, file: "HashFile", digest: Digest) -> None:
        super().__init__(file, 5)
        self._digest = digest

    def reducer_override(self, obj: Any) -> Any:
        if obj is described or obj is getattr(copyreg, "__newobj__", None):
            return NotImplemented
        kind = type(obj)
        if kind is types.FunctionType and is_users(obj) and not module_of(obj.__globals__):
            # Each call has its own copy of the script's functions, and of their globals.
            used = {name: obj.__globals__.get(name) for name in reads(obj.__code__).globals}
            without = self._digest.without
            values = [
                pair for pair in (*used.items(), *cells_of(obj).items()) if pair[0] not in without
            ]
            state = (obj.__defaults__, obj.__kwdefaults__, vars(obj), values)
            return described, (hash(obj.__code__),), state
        if kind is types.FunctionType and obj.__closure__:
            return described, (hash(obj.__code__),), (obj.__defaults__, cells_of(obj))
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
            self._digest.is_whole = False
            return by_identity
        return by_identity if isinstance(reduced, str) else reduced


def described(*parts: Any) -> None:
    """A name to write in pickles that are only hashed, and never loaded."""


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
        super().__init__(limit)
        self._hash = hashlib.sha1(usedforsecurity=False)
        self.digest = self._hash.digest

    def write(self, data: Any, /) -> None:
        super().write(data)
        self._hash.update(data.raw() if type(data) is pickle.PickleBuffer else data)


def digest_of(*pieces: Any) -> bytes:
    digest = hashlib.sha1(usedforsecurity=False)
    for piece in pieces:
        digest.update(piece)
    return digest.digest()

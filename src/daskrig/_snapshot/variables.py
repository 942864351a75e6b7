"""One place that holds a value: a module's global, a class's attribute, a closure's cell..."""

import contextlib
import copyreg
import hashlib
import os
import pickle
import threading
import time
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

from daskrig._snapshot.bytecode import reads
from daskrig._snapshot.user_code import cells_of, is_users, module_of

Key = tuple[int, Any, int]
_MAPPINGS = (dict, MutableMapping)  # The first is the usual one, and much quicker to test for.
_MOST_SEARCHED = 100_000


class _Missing:
    def __reduce__(self) -> str:
        return "MISSING"


MISSING = _Missing()


@dataclass(frozen=True)
class Reference:
    """Unpickles as `find(*arguments)`: the worker's own object, and not a copy of the driver's."""

    find: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.find, self.arguments


@dataclass(frozen=True)
class Unsent:
    """Stands for a value that the script has set, and that can't be pickled."""

    title: str
    reason: str


@dataclass(eq=False)
class Variable:
    owner: Any  # a mapping, a class, a context variable, or anything with attributes
    name: Any
    value: Any
    is_cache: bool = False

    @property
    def key(self) -> Key:
        return key_of(self.owner, self.name)


def key_of(owner: Any, name: Any) -> Key:
    per_thread = isinstance(owner, (threading.local, ContextVar))
    return id(owner), name, threading.get_ident() if per_thread else 0


def read(owner: Any, name: Any) -> Any:
    if isinstance(owner, type):
        return vars(owner).get(name, MISSING)
    if isinstance(owner, _MAPPINGS):
        return owner.get(name, MISSING)
    if isinstance(owner, ContextVar):
        return owner.get(MISSING)
    try:
        return getattr(owner, name, MISSING)
    except ValueError:  # an empty cell
        return MISSING


def write(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, ContextVar):
        if value is not MISSING:  # Each batch has a context of its own, which ends with it.
            owner.set(value)
    elif read(owner, name) is value:
        return
    elif isinstance(owner, type) and value is MISSING:
        type.__delattr__(owner, name)
    elif isinstance(owner, type):
        type.__setattr__(owner, name, value)
    elif isinstance(owner, _MAPPINGS) and value is MISSING:
        del owner[name]
    elif isinstance(owner, _MAPPINGS):
        owner[name] = value
    elif value is MISSING:
        delattr(owner, name)
    elif name in slots_of(owner):  # The class may be frozen.
        object.__setattr__(owner, name, value)
    else:
        setattr(owner, name, value)
    if owner is os.environ and name == "TZ":
        time.tzset()


def slots_of(value: Any) -> dict[str, Any]:
    """What an instance of the user's classes keeps in `__slots__`."""
    return {
        name: getattr(value, name)
        for cls in type(value).__mro__
        if is_users(cls)
        for name, member in vars(cls).items()
        if type(member) is types.MemberDescriptorType and hasattr(value, name)
    }


def file_of(handle: Any) -> str | None:
    """The name of the file that a library's object has open for reading."""
    if is_users(type(handle)) or isinstance(handle, dict):
        return None
    with contextlib.suppress(Exception):  # It may be closed.
        if not str(getattr(handle, "mode", "r")).startswith("r"):
            return None
        for attribute in ("filename", "filepath", "name"):
            found = getattr(handle, attribute, None)
            found = found() if callable(found) else found
            if isinstance(found, str) and os.path.isfile(found):
                return found
    return None


class Digest:
    """Tells whether two values in one process are equal. If in doubt, it says that they aren't."""

    def __init__(self, value: Any) -> None:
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
            state = (obj.__defaults__, obj.__kwdefaults__, cells_of(obj), used)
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
        if issubclass(kind, type | types.FunctionType | types.ModuleType):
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


def name_within(roots: Iterable[tuple[str, Any]], wanted: Callable[[Any], bool]) -> str | None:
    """How code would name the nearest object that is `wanted`: `rng`, `model.rng`, `pool[3]`."""
    queue = deque(roots)
    seen: set[int] = set()
    while queue and len(seen) < _MOST_SEARCHED:
        name, value = queue.popleft()
        if id(value) not in seen:
            seen.add(id(value))
            if wanted(value):
                return name or None
            queue.extend(_parts_of(name, value))
    return None


def _parts_of(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if kind is types.FunctionType and is_users(value):
        code = value.__code__
        defaults = reversed(value.__defaults__ or ())
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), defaults, strict=False)
        yield from (value.__kwdefaults__ or {}).items()
        yield from cells_of(value).items()
        yield from ((each, value.__globals__.get(each)) for each in reads(code).globals)
    elif kind is partial:
        yield "", value.func
        yield from value.keywords.items()
        yield from ((f"bound argument {n}", each) for n, each in enumerate(value.args, 1))
    elif kind in (types.MethodType, types.BuiltinMethodType):
        yield name or "self", value.__self__
        yield "", getattr(value, "__func__", None)
    elif issubclass(kind, dict):
        yield from ((f"{name}[{key!r:.40}]", each) for key, each in value.items())
    elif issubclass(kind, list | tuple):
        yield from ((f"{name}[{n}]", each) for n, each in enumerate(value))
    elif is_users(value) or not issubclass(kind, type | types.ModuleType | types.FunctionType):
        owner = value.__name__ if issubclass(kind, type) else name or "self"
        attributes = getattr(value, "__dict__", {})
        yield from ((f"{owner}.{key}", each) for key, each in attributes.items())
        yield "", kind if is_users(kind) else None

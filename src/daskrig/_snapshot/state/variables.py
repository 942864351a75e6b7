"""One place that holds a value: a module's global, a class's attribute, a closure's cell..."""

import contextlib
import enum
import os
import threading
import time
import types
from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

from daskrig._plain_data import PlainData
from daskrig._snapshot.code.user_code import is_users

Key = tuple[int, Any, int]
_MAPPINGS = (dict, MutableMapping)  # The first is the usual one, and much quicker to test for.


class _Missing:
    def __reduce__(self) -> str:
        return "MISSING"


MISSING = _Missing()


class Reference(PlainData):
    """Unpickles as `find(*arguments)`: the worker's own object, and not a copy of the driver's."""

    find: Callable[..., Any]
    arguments: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.find, self.arguments


class Unsent(PlainData):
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


def entries_of(value: Any) -> dict[Any, Any] | None:
    """The parts of a value that can travel one by one, if it can't as a whole."""
    if issubclass(type(value), dict):
        return value  # type: ignore[no-any-return]
    is_plain = is_users(type(value)) or type(value).__name__ in ("SimpleNamespace", "Namespace")
    return getattr(value, "__dict__", None) if is_plain else None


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


_IMMUTABLE = (type(None), int, float, complex, str, bytes, frozenset, PurePath, enum.Enum)
_CONTAINERS = (dict, list, set, WeakKeyDictionary, WeakValueDictionary)


def is_blank(value: Any) -> bool:
    return value is None or (issubclass(type(value), _CONTAINERS) and not value)


def is_immutable(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_immutable, value))
    return issubclass(type(value), _IMMUTABLE)

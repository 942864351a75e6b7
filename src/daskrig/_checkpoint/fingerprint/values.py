"""Spell the values that a function reads, which may hold code, caches and open files."""

import inspect
import io
import os
import pickle
import threading
import types
import weakref
from contextvars import ContextVar
from typing import Any, Protocol

from daskrig._checkpoint.fingerprint import arrays
from daskrig._checkpoint.fingerprint.content import (
    ATOMS,
    Speller,
    hash_of,
    name_among_its_like,
    public_name,
)
from daskrig._checkpoint.fingerprint.names import PLUMBING
from daskrig._snapshot.code.user_code import cells_of, is_library_function, is_users
from daskrig._snapshot.driver.ownership import Ownership
from daskrig._snapshot.state import mapped_arrays
from daskrig._snapshot.state.digests import NullFile
from daskrig._snapshot.state.variables import file_of, is_immutable, slots_of


class Follower(Protocol):
    """Is told of the code and the libraries that a value holds."""

    ownership: Ownership
    libraries: set[str]
    words: set[str]

    def label(self, thing: Any) -> str: ...
    def module(self, name: str) -> None: ...


class ValueSpeller(Speller):
    """Spells the user's code by its label, and libraries' by name."""

    def __init__(self, parts: Follower) -> None:
        super().__init__()
        self.is_assigned = parts.ownership.script.may_assign
        self._parts = parts

    def code(self, value: Any) -> bytes:
        if isinstance(value, types.ModuleType):
            self._parts.module(value.__name__)
            return self.tagged("module", value.__name__)
        if is_users(value):
            return self.tagged("own", self._parts.label(value))
        self._parts.libraries.add(str(value.__module__))
        if isinstance(value, type):
            return self.tagged("library", public_name(value))
        wrapped = getattr(value, "__wrapped__", None)
        if "<locals>" not in value.__code__.co_qualname or is_library_function(value):
            return self.tagged("library", public_name(value))
        # A library made this function, perhaps around one of the user's.
        held = list(cells_of(value).values())
        if registry := getattr(value, "registry", None):  # functools.singledispatch
            held = [registry]
        elif wrapped:  # Its containers are likely to be caches.
            held = [x for x in held if type(x) in (*ATOMS, tuple) or inspect.isfunction(x)]
        return self.tagged("made", value.__code__.co_qualname, wrapped, held)

    def opaque(self, value: Any, reason: str) -> bytes:
        fields = getattr(value, "__dict__", None) if is_users(type(value)) else None
        text = self.tagged("opaque", type(value), fields)
        file = file_of(value)
        called = name_among_its_like(value) if type(value) is object else None
        if details := slots_of(value) or (file and os.path.basename(file)) or called:
            self.details.append((text, details))
        return text

    def compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind is io.BytesIO and not value.closed:
            return self.tagged("buffer", value.getvalue())
        if str(kind.__module__).partition(".")[0] in PLUMBING or value is os.environ:
            if value is os.environ:
                self._parts.words.add("environ")
            return self._plumbing(value)
        if not is_users(kind):
            home = getattr(value, "__module__", None) if inspect.isroutine(value) else None
            self._parts.libraries.add(str(home or kind.__module__))
        whole = mapped_arrays.mapping_of(value) if kind.__name__ == "memmap" else None
        if whole is not None and whole.filename:
            # As with any file, its name counts here, and its size and time among the inputs.
            layout = (
                mapped_arrays.offset_of(value, whole),
                value.shape,
                value.strides,
                value.dtype,
            )
            text = self.tagged("memmap", str(value.filename), layout)
            if whole.mode == "c":  # The script's changes are in no file.
                self.details.append((text, value.view(kind.__base__)))
            return text
        if not (inspect.isfunction(value) or isinstance(value, type) or is_users(kind)):
            # Numba's dispatchers, `lru_cache` and the like: their own state is a cache.
            wrapped = inspect.getattr_static(value, "__wrapped__", None)
            if inspect.isfunction(wrapped) and is_users(inspect.unwrap(wrapped)):
                return self.tagged("wrapper", wrapped)
        if not self.without_bookkeeping and arrays.is_tree(value):
            # Format 1 went by its pickle, which is the same from run to run for the smallest.
            self.has_bookkeeping = True
            return self.tagged(*self._pickled_parts(value, []))
        if kind is ContextVar:
            self.details.append((b"", value.get(None)))
        return super().compound(value)

    def _plumbing(self, value: Any) -> bytes:
        if file := file_of(value):
            self.details.append((b"", os.path.basename(file)))
        if isinstance(value, threading.local) and vars(value):
            self.details.append((b"", dict(vars(value))))
        if isinstance(value, weakref.WeakKeyDictionary | weakref.WeakValueDictionary) and value:
            self.details.append((b"", dict(value)))
        return self.tagged("plumbing")


def shows_its_content(value: Any) -> bool:
    """Not so an open file, a connection, or what `np.frompyfunc` makes."""
    if is_immutable(value) or issubclass(type(value), dict | list | tuple | set):
        return True
    if type(value).__module__.partition(".")[0] in PLUMBING - {"_io"}:
        return True  # There is none to show.
    try:
        pickle.Pickler(NullFile(1 << 16), 5).dump(value)
    except OverflowError:
        return True
    except Exception:
        return False
    return True


def pickle_digest(value: Any) -> bytes:
    try:
        return hash_of(pickle.dumps(value, 5))
    except Exception:
        return os.urandom(16)  # Nothing can be said of it, so it counts as changed.

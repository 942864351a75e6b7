"""Values spelled as bytes that depend on their content alone.

Pickles won't do: they differ with the order of sets, with which strings happen to be one object,
and with the versions of libraries. Checkpoints' keys are made from this spelling, so it is a stored
format: the frozen sample in the tests holds it still.

So what the spelling leaves out, and a function could still tell apart, is collected beside it, as
`details`.
"""

import copyreg
import enum
import functools
import hashlib
import itertools
import operator
import struct
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, MappingView
from fractions import Fraction
from pathlib import PurePath
from typing import Any

from daskrig._checkpoint.fingerprint import arrays
from daskrig._snapshot.code.sources import users_modules
from daskrig._snapshot.code.user_code import is_code, is_users

_FLOAT = struct.Struct("<cd")
_LONG = 256
_MOST_RETRACED = 200_000


class Unnameable(Exception):
    """A value has no content that another process would find the same."""


def hash_of(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=16).digest()


def _bytes(data: bytes, tag: bytes = b"b") -> bytes:
    return b"%b%d:%b" % (tag, len(data), data if len(data) <= _LONG else hash_of(data))


def _float(number: float) -> bytes:
    return _FLOAT.pack(b"f", number) if number == number else b"n"


def _spell_text(text: str) -> bytes:
    return _bytes(text.encode("utf-8", "surrogatepass"), b"s")


_field_name = functools.lru_cache(1024)(_spell_text)  # Item after item has the same ones.

ATOMS: dict[type, Callable[[Any], bytes]] = {
    type(None): lambda _: b"N",
    bool: lambda flag: b"T" if flag else b"F",
    int: b"i%x;".__mod__,
    float: _float,
    complex: lambda number: b"c" + _float(number.real) + _float(number.imag),
    str: _spell_text,
    bytes: _bytes,
}


def public_name(thing: Any) -> str:
    """`package.module.name`, without the private modules that releases move things between."""
    first, *rest = (getattr(thing, "__module__", None) or "").split(".")
    public = itertools.takewhile(lambda part: not part.startswith("_"), rest)
    return ".".join((first, *public, getattr(thing, "__qualname__", None) or thing.__name__))


class _Fields(dict[Any, Any]):
    """An object's attributes, whose order no function sees."""


class Speller:
    """Spells one value. Subclasses say what to make of code, and of what has no content."""

    def __init__(self) -> None:
        self.details: list[tuple[bytes, Any]] = []  # each with the spelling of its object
        self.is_ordered = False  # The order of each dict's keys is a detail.
        self.is_assigned: Callable[[str], bool] = lambda attribute: False
        self.without_bookkeeping = False
        self.has_bookkeeping = False
        # Both keep their objects alive, so that no id is used twice.
        self._done: dict[int, tuple[bytes, object]] = {}
        self._open: dict[int, tuple[int, object]] = {}
        self._loops = 0
        self._retraced = 0

    def spell(self, value: Any) -> bytes:
        if atom := ATOMS.get(type(value)):
            return atom(value)
        if done := self._done.get(id(value)):
            return done[0]
        if opened := self._open.get(id(value)):
            self._loops += 1
            return b"@%d;" % opened[0]
        self._open[id(value)] = (len(self._open), value)
        loops = self._loops
        text = self.compound(value)
        if len(text) > _LONG:
            text = b"#" + hash_of(text)
        # What is part of a cycle stays open, and is known by its number from now on.
        if loops == self._loops:
            del self._open[id(value)]
            self._done[id(value)] = (text, value)
        return text

    def spell_details(self) -> bytes:
        """Empty if there are none."""
        texts = []
        while self.details:  # Spelling one may add more.
            text, detail = self.details.pop()
            texts.append(hash_of(text + self.spell(detail)))
        return b"".join(sorted(texts))

    def tagged(self, tag: str, *parts: Any) -> bytes:
        return b"<%b:%b>" % (tag.encode(), b"".join(map(self.spell, parts)))

    def code(self, value: Any) -> bytes:
        """Spell a function, class or module."""
        raise NotImplementedError

    def opaque(self, value: Any, reason: str) -> bytes:
        raise Unnameable(reason)

    def compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind is tuple:
            return b"(%b)" % b"".join(map(self.spell, value))
        if kind is list:
            return b"[%b]" % b"".join(map(self.spell, value))
        if kind is dict or kind is types.MappingProxyType or kind is _Fields:
            text = self._mapping(value.items())
            if self.is_ordered and len(value) > 1 and kind is not _Fields:
                self.details.append((text, list(value)))
            return text
        if kind is set or kind is frozenset:
            return self._set(value)
        if is_code(value):
            return self.code(value)
        if is_module_function(value):
            return self.tagged("named", type(value.__self__).__module__, value.__name__)
        if kind is types.MethodType:
            return self.tagged("method", value.__func__, value.__self__)
        if kind is functools.partial:
            return self.tagged("partial", value.func, value.args, _Fields(value.keywords))
        details: list[Any] = []
        try:
            parts = (
                _standard_parts(value)
                or arrays.parts(value, details)
                or self._pickled_parts(value, details)
            )
        except (RecursionError, MemoryError):
            raise
        except Exception as error:
            return self.opaque(value, f"it holds a {public_name(kind)} ({error})")
        text = self.tagged(*parts)
        if details:
            self.details.append((text, details))
        return text

    def _pickled_parts(self, value: Any, details: list[Any]) -> tuple[Any, ...]:
        """What pickle would store of an object."""
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            wrapped = getattr(value, "__wrapped__", None)
            module = (getattr(value, "__module__", None) or "").partition(".")[0]
            if isinstance(wrapped, types.FunctionType):
                return "wrapper", wrapped
            # NumPy's ufuncs have a module only in some versions.
            return "named", "" if module == "numpy" else module, reduced
        padded: list[Any] = [*reduced, None, None, None]
        build, arguments, state, members, entries = padded[:5]
        if build is getattr(copyreg, "__newobj__", None):
            build, *arguments = arguments
        if (lasting := arrays.without_bookkeeping(value, state)) is not state:
            self.has_bookkeeping = True
            state = lasting if self.without_bookkeeping else state
        if type(state) is dict:
            cached = [name for name in state if _is_cached_property(type(value), name)]
            details += [(name, state[name]) for name in cached if self.is_assigned(name)]
            state = _Fields({k: v for k, v in state.items() if k not in cached}) or None
        if not (arguments or state or members or entries):
            details += name_among_its_like(value)
        entries = (list if isinstance(value, OrderedDict) else dict)(entries or ())
        return "object", build, tuple(arguments), state, list(members or ()), entries

    def _mapping(self, items: Iterable[tuple[Any, Any]]) -> bytes:
        pairs = [(_field_name(k) if type(k) is str else self._alone(k), v) for k, v in items]
        pairs.sort(key=operator.itemgetter(0))
        return b"{%b}" % b"".join(sorted([key + self.spell(value) for key, value in pairs]))

    def _set(self, members: Iterable[Any]) -> bytes:
        return b"<set:%b>" % b"".join(sorted(map(self._alone, members)))

    def _alone(self, value: Any) -> bytes:
        """Spell one of several values that have no order, leaving no trace for the next."""
        depth = len(self._open)
        text = self.spell(value)
        while len(self._open) > depth:
            self._open.popitem()
            self._retraced += 1
        if self._retraced > _MOST_RETRACED:
            raise Unnameable("it holds objects that refer to each other through many sets")
        return text


def _standard_parts(value: Any) -> tuple[Any, ...] | None:
    """A tag and parts, for types whose pickles differ between versions of Python, or fail."""
    if isinstance(value, PurePath):
        return "path", str(value)
    if isinstance(value, enum.Enum):
        return "enum", type(value), value.name, value.value
    if isinstance(value, Fraction):
        return "fraction", value.numerator, value.denominator
    if isinstance(value, set | frozenset):
        return "subset", type(value), set(value), getattr(value, "__dict__", None)
    if isinstance(value, MappingView):
        return "view", type(value), list(value)  # type: ignore[call-overload]
    if type(value) is struct.Struct:
        return "struct", value.format
    if type(value) is bytearray:
        return "bytearray", bytes(value)
    if type(value) is memoryview:
        return "memoryview", value.format, value.shape, value.tobytes()
    if type(value) is object:
        raise TypeError("it has no content")
    return None


def name_among_its_like(value: Any) -> list[str]:
    """Instances without attributes, such as `FAST = Mode()`, differ only in what they are called.

    So this is the first variable that holds it, where one beside it holds another like it.
    """
    kind: Any = type(value)
    if kind.__eq__ is not object.__eq__ or not (kind is object or is_users(kind)):
        return []
    modules = sorted(users_modules(), key=lambda each: each.__name__)
    for owner in (kind, *modules, sys.modules["__main__"]):
        alike = {name: each for name, each in list(vars(owner).items()) if type(each) is kind}
        names = [name for name, each in alike.items() if each is value]
        if 0 < len(names) < len(alike):
            return names[:1]
    return []


def _is_cached_property(kind: type, name: Any) -> bool:
    return isinstance(getattr(kind, str(name), None), functools.cached_property)


def is_module_function(value: Any) -> bool:
    """Whether this is like `random.random`: a method of an object that its module hides."""
    if type(value) not in (types.BuiltinMethodType, types.MethodType):
        return False
    module = type(value.__self__).__module__
    hides = module == "random" or module.startswith("numpy.random")
    return hides and getattr(sys.modules[module], value.__name__, None) is value

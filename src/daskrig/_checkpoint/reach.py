"""Follows a function to the user's code and the values that it reaches, naming each."""

import argparse
import contextlib
import dataclasses
import enum
import functools
import inspect
import io
import itertools
import os
import sys
import types
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from daskrig._checkpoint import sources
from daskrig._checkpoint.compiled import Use, code_digest, reads
from daskrig._checkpoint.content import (
    ATOMS,
    Speller,
    Unnameable,
    hash_of,
    is_module_function,
    public_name,
)
from daskrig._checkpoint.identity import hashed

# Objects from these packages are plumbing: they differ from run to run, and are no input.
_PLUMBING = {
    *("_io", "_thread", "asyncio", "concurrent", "io", "logging", "multiprocessing", "queue"),
    *("socket", "subprocess", "tempfile", "threading", "weakref"),
    *("distributed", "loguru", "rich", "structlog", "tqdm"),
}
_MISSING = object()


class Reach:
    """The named parts of one function."""

    def __init__(self, fn: Any) -> None:
        self._state: set[Hashable] = set()
        # A variable may be read before the code that shows it to be working state is reached.
        while True:
            self.parts: dict[str, str] = {}
            self._labels: dict[int, tuple[str, object]] = {}
            self._taken: Counter[str] = Counter()
            self._seen: set[Hashable] = set()
            self._todo: deque[Callable[[], None]] = deque()
            self._again = False
            self._root(fn)
            while self._todo:
                self._todo.popleft()()
            if not self._again:
                break

    def label(self, thing: Any) -> str:
        """What to call one of the user's functions or classes, whose parts will be added."""
        if id(thing) not in self._labels:
            is_class = isinstance(thing, type)
            name = thing.__qualname__ if is_class else thing.__code__.co_qualname
            label = self._unique(name.rpartition("<locals>.")[2])
            self._labels[id(thing)] = (label, thing)
            visit = self._class if is_class else self._function
            self._todo.append(functools.partial(visit, thing, label))
        return self._labels[id(thing)][0]

    def module(self, name: str) -> None:
        """Add a whole module, where there's no telling which of its parts are used."""
        if name != "__main__" and name not in self._seen:
            self._seen.add(name)
            if found := sources.module_source(name):
                self.parts[f"the module {name}"] = hashed(found[0])
                self._todo.extend(functools.partial(self.module, other) for other in found[1])

    def _unique(self, name: str) -> str:
        self._taken[name] += 1
        return name if self._taken[name] == 1 else f"{name} ({self._taken[name]})"

    def _add(self, name: str, value: Any) -> None:
        # Only numbers are shown: a string may be a password.
        if (
            value is None
            or type(value) in (bool, float)
            or (type(value) is int and abs(value) < 1e15)
        ):
            text = repr(value)
        else:
            try:
                text = hashed(hash_of(_Values(self).spell(value)))
            except (RecursionError, Unnameable):
                text = f"a {type(value).__name__} too intricate to compare"
        self.parts[self._unique(name)] = text

    def _root(self, fn: Any) -> None:
        arguments: tuple[Any, ...] = ()
        keywords: dict[str, Any] = {}
        while type(fn) is functools.partial:
            fn, arguments, keywords = fn.func, fn.args + arguments, fn.keywords | keywords
        positional = [(name, value) for value, name in zip(arguments, _positions(fn), strict=False)]
        for name, value in [*positional, *sorted(keywords.items())]:
            self._add(f"the bound argument {name}", value)
        if isinstance(fn, types.MethodType) and not is_module_function(fn):
            self._add(f"the {type(fn.__self__).__name__} that the method is bound to", fn.__self__)
            fn = fn.__func__
        if _is_users(fn):
            self.parts["the function"] = self.label(fn)
        else:
            self._add("the function" if inspect.isroutine(fn) else "the callable object", fn)

    def _function(self, fn: types.FunctionType, label: str) -> None:
        code = fn.__code__
        digests = filter(None, (sources.source_digest(code), code_digest(code)))
        self.parts[f"the code of {label}"] = hashed(*digests)
        positional = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(positional, reversed(fn.__defaults__ or ()), strict=False))
        for name, value in sorted((defaults | (fn.__kwdefaults__ or {})).items()):
            self._add(f"the default {name} of {label}", value)
        for name, value in sorted(vars(fn).items()):
            if not name.startswith("_"):
                self._add(f"the attribute {label}.{name}", value)
        found = reads(code)
        cells = dict(zip(code.co_freevars, fn.__closure__ or (), strict=True))
        for name, use in sorted(found.cells.items()):
            with contextlib.suppress(ValueError):  # The cell is still empty.
                value = cells[name].cell_contents
                self._variable(
                    f"the variable {{}} that {label} closes over", name, id(cells[name]), value, use
                )
        for name, use in sorted(found.globals.items()):
            if not name.startswith("__") or not name.endswith("__"):
                value = fn.__globals__.get(name, _MISSING)
                self._variable("the global {}", name, (id(fn.__globals__), name), value, use)
        for statement in sorted(found.imports):
            for name in sources.imported(fn.__globals__.get("__package__") or "", *statement):
                self.module(name)

    def _variable(self, title: str, name: str, place: Hashable, value: Any, use: Use) -> None:
        if place not in self._state and use.is_working_state(value):
            self._state.add(place)
            self._again |= place in self._seen
        if place in self._state or value is _MISSING:
            return
        self._seen.add(place)
        if use.keys_written and isinstance(value, dict | list):
            entries = value.items() if isinstance(value, dict) else enumerate(value)
            value = {key: entry for key, entry in entries if key not in use.keys_written}
        for path in sorted(use.paths):
            followed, target = _follow(value, path)
            if (place, followed) not in self._seen:
                self._seen.add((place, followed))
                # A function under its own name needs no second mention.
                if not (_is_users(target) and self.label(target) == (name, *followed)[-1]):
                    self._add(title.format(".".join((name, *followed))), target)

    def _class(self, cls: type, label: str) -> None:
        fields: dict[str, Any] = dict(getattr(cls, "__pydantic_fields__", {}))
        if dataclasses.is_dataclass(cls):
            fields = {field.name: field for field in dataclasses.fields(cls)}
        outline: list[Any] = [cls.__bases__, type(cls)]
        for name, field in fields.items():
            given = (field.default, field.default_factory)
            # cloudpickle replaces MISSING with a copy when a class comes back from a worker.
            missing = type(dataclasses.MISSING)
            outline.append((name, [part for part in given if type(part) is not missing]))
        if issubclass(cls, enum.Enum):
            outline.append({name: member.value for name, member in cls.__members__.items()})
        methods = {}
        for name, value in sorted(vars(cls).items()):
            if name in fields or name.startswith(("__annotate", "_abc_")):
                continue
            if functions := _functions_in(value):
                if written := [fn for fn in functions if not _is_generated(fn)]:
                    methods[name] = written
            elif not (
                (name.startswith("_") and name.endswith("_"))
                or cls in type(value).__mro__  # A Protocol refuses `isinstance`.
                or (inspect.isdatadescriptor(value) and not _is_users(type(value)))
            ):
                self._add(f"the attribute {label}.{name}", value)
        self._add(f"the class {label}", (outline, methods))


class _Values(Speller):
    """Spells the user's code by its label, and libraries' by name."""

    def __init__(self, reach: Reach) -> None:
        super().__init__()
        self._reach = reach

    def code(self, value: Any) -> bytes:
        if isinstance(value, types.ModuleType):
            self._reach.module(value.__name__)
            return self.tagged("module", value.__name__)
        if _is_users(value):
            return self.tagged("own", self._reach.label(value))
        if isinstance(value, type):
            return self.tagged("library", public_name(value))
        wrapped = getattr(value, "__wrapped__", None)
        if "<locals>" not in value.__code__.co_qualname or _is_library_function(value):
            return self.tagged("library", public_name(value))
        # A library made this function, perhaps around one of the user's.
        held = []
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):
                held.append(cell.cell_contents)
        if registry := getattr(value, "registry", None):  # functools.singledispatch
            held = [registry]
        elif wrapped:  # Its containers are likely to be caches.
            held = [x for x in held if type(x) in (*ATOMS, tuple) or inspect.isfunction(x)]
        return self.tagged("made", value.__code__.co_qualname, wrapped, held)

    def opaque(self, value: Any, reason: str) -> bytes:
        fields = getattr(value, "__dict__", None) if _is_users(type(value)) else None
        return self.tagged("opaque", type(value), fields)

    def compound(self, value: Any) -> bytes:
        kind = type(value)
        if kind is io.BytesIO and not value.closed:
            return self.tagged("buffer", value.getvalue())
        if str(kind.__module__).partition(".")[0] in _PLUMBING or value is os.environ:
            return self.tagged("plumbing")
        if kind.__name__ == "memmap" and getattr(value, "filename", None):
            # As with any file, its name counts and its contents don't.
            whole = value
            while isinstance(whole.base, kind):
                whole = whole.base
            offset = value.offset + value.ctypes.data - whole.ctypes.data
            layout = (offset, value.shape, value.strides, value.dtype)
            return self.tagged("memmap", str(value.filename), layout)
        if not (inspect.isfunction(value) or isinstance(value, type) or _is_users(kind)):
            # Numba's dispatchers, `lru_cache` and the like: their own state is a cache.
            wrapped = inspect.getattr_static(value, "__wrapped__", None)
            if inspect.isfunction(wrapped) and _is_users(inspect.unwrap(wrapped)):
                return self.tagged("wrapper", wrapped)
        return super().compound(value)


def _is_library_function(fn: Any) -> bool:
    """Whether a library's module offers this function under its name."""
    module = sys.modules.get(fn.__module__)
    return not sources.is_users_module(module) and getattr(module, fn.__name__, None) is fn


def _is_users(thing: Any) -> bool:
    if type(thing) is types.FunctionType:
        in_script = thing.__globals__.get("__name__") == "__main__"
        return in_script or (
            sources.is_users_file(thing.__code__.co_filename) and not _is_library_function(thing)
        )
    if not issubclass(type(thing), type):
        return False
    module = sys.modules.get(thing.__module__)
    # `make_dataclass` and `new_class` give their own module to the classes that they make.
    made = thing.__module__ in ("types", "abc") and thing.__name__ not in vars(module)
    is_heap_type = thing.__flags__ & 1 << 9
    return bool(is_heap_type) and (made or sources.is_users_module(module))


def _is_generated(fn: Any) -> bool:
    """Whether `dataclass`, `NamedTuple` or the like wrote this method, as each version pleases."""
    inner = inspect.unwrap(fn)
    if not inspect.isfunction(inner):
        return False
    if not _is_users(inner):
        return "<locals>" not in inner.__code__.co_qualname or inner.__name__.startswith("_")
    return inner.__code__.co_qualname.startswith("__create_fn__") or str(
        inner.__globals__.get("__name__")
    ).startswith("namedtuple_")


def _functions_in(member: Any) -> list[Any]:
    if isinstance(member, staticmethod | classmethod):
        return [member.__func__]
    if isinstance(member, property):
        return [fn for fn in (member.fget, member.fset, member.fdel) if fn]
    if isinstance(member, functools.cached_property):
        return [member.func]
    if isinstance(member, functools.partialmethod):
        return [functools.partial(member.func, *member.args, **member.keywords)]
    if isinstance(member, functools.singledispatchmethod):
        return [member.dispatcher]
    wraps = inspect.getattr_static(member, "__wrapped__", None) is not None
    return [member] if (wraps and callable(member)) or inspect.isfunction(member) else []


def _follow(value: Any, path: tuple[str, ...]) -> tuple[tuple[str, ...], Any]:
    """Narrow `settings.dt` to that attribute, so that the rest of `settings` is free to change."""
    for depth, name in enumerate(path):
        kind = type(value)
        if issubclass(kind, types.ModuleType):
            narrow = sources.is_users_module(value)
        else:
            plain = kind in (argparse.Namespace, types.SimpleNamespace) or _is_users(kind)
            narrow = plain and not inspect.isdatadescriptor(getattr(kind, name, None))
            narrow &= not isinstance(getattr(kind, name, None), functools.cached_property)
        if not narrow or name not in getattr(value, "__dict__", ()):
            return path[:depth], value
        value = vars(value)[name]
    return path, value


def _positions(fn: Any) -> Iterator[str]:
    """The names of a function's positional parameters, and then numbers."""
    try:
        parameters = inspect.signature(fn).parameters.values() if not inspect.isbuiltin(fn) else ()
    except (TypeError, ValueError):
        parameters = ()
    names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    yield from names
    yield from map(str, itertools.count(len(names) + 1))

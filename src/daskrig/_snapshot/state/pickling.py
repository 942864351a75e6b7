"""Pickle by value what cloudpickle would get wrong."""

import builtins
import copyreg
import enum
import functools
import io
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from daskrig._snapshot.code.bytecode import once_for_each
from daskrig._snapshot.code.user_code import (
    CACHED_FUNCTION,
    cells_of,
    innermost,
    is_users,
    send_whole_unless_importable,
    wrapped_by,
)

ATOMS = frozenset({int, float, bool, type(None)})  # values that need no pickle of their own
_FUNCTION_SLOTS = ["__name__", "__qualname__", "__module__", "__doc__", "__annotations__"]
_FUNCTION_SLOTS += ["__defaults__", "__kwdefaults__"]
_DISPATCH_CODE = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]


def _reduce_code(code: types.CodeType) -> Any:
    """Tracebacks and debuggers need the file's name, which cloudpickle may blank."""
    build, fields = _CLOUDPICKLES[types.CodeType](code)
    blank = "<dynamic-code>"
    return build, tuple(code.co_filename if type(f) is str and f == blank else f for f in fields)


def _reduce_weak_dictionary(weak: Any) -> Any:
    return type(weak), (), dict(weak), None, None, _fill_weak_dictionary


_CLOUDPICKLES = cloudpickle.Pickler.dispatch_table.maps[0]
# Types that plain pickle refuses, with their reducers.
SPECIAL_TYPES: dict[type, Callable[[Any], Any]] = _CLOUDPICKLES | {
    types.CodeType: once_for_each(_reduce_code),
    weakref.WeakKeyDictionary: _reduce_weak_dictionary,
    weakref.WeakValueDictionary: _reduce_weak_dictionary,
    functools.cached_property: lambda own: (_cached_property, (own.func, own.attrname)),
}


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Subclasses say, in `reduce_class`, what becomes of a class that can't be imported."""

    # cloudpickle's is a chain of this and its own, which is slow to look into for each object.
    dispatch_table: Any = copyreg.dispatch_table

    def __init__(self, file: Any, **options: Any) -> None:
        super().__init__(file, protocol=5, **options)

    def reduce_class(self, cls: type, whole: tuple[Any, ...]) -> Any:
        return whole

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in SPECIAL_TYPES:
            return SPECIAL_TYPES[kind](obj)
        if kind is CACHED_FUNCTION and is_users(innermost(obj)):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if is_dispatcher(obj) and is_users(innermost(obj)):
            registry = dict(obj.registry)
            return functools.singledispatch, (wrapped_by(obj),), registry, None, None, _register
        if kind is not types.FunctionType and not issubclass(kind, type):
            return NotImplemented
        if isinstance(obj.__module__, str):
            send_whole_unless_importable(obj.__module__)
        reduced = super().reducer_override(obj)
        # Built-in types without a name, such as that of `None`, are reduced without a state.
        if kind is types.FunctionType or reduced is NotImplemented or len(reduced) == 2:
            return reduced
        if vars(obj).get("__slots__") and not issubclass(obj, enum.Enum):
            # cloudpickle leaves slots out, and the copy's instances would not fit the original.
            reduced[1][3]["__slots__"] = obj.__slots__
        return self.reduce_class(obj, reduced)


def pack_whole(value: Any) -> bytes:
    """Pickle for a process that knows nothing of this call, such as an item's child."""
    file = io.BytesIO()
    ByValuePickler(file).dump(value)
    return file.getvalue()


def is_dispatcher(fn: Any) -> bool:
    """Whether `functools.singledispatch` has made it."""
    return type(fn) is types.FunctionType and fn.__code__ is _DISPATCH_CODE


def reduce_function(
    fn: types.FunctionType, arguments: tuple[Any, ...], used: dict[str, Any], imports: list[Any]
) -> tuple[Any, ...]:
    """As cloudpickle would, but with these globals, and without a search of all modules."""
    slots = {name: getattr(fn, name) for name in _FUNCTION_SLOTS}
    state = (slots, vars(fn), used, cells_of(fn), imports)
    return _function, arguments, state, None, None, _fill_function


def _function(*arguments: Any) -> types.FunctionType:
    arguments[1].setdefault("__builtins__", builtins)
    return types.FunctionType(*arguments)


def _fill_function(fn: types.FunctionType, state: tuple[Any, ...]) -> None:
    slots, attributes, used, cells, _ = state
    for name, value in slots.items():
        setattr(fn, name, value)
    vars(fn).update(attributes)
    fn.__globals__.update(used)
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        if name in cells:
            cell.cell_contents = cells[name]


def _fill_weak_dictionary(weak: Any, entries: dict[Any, Any]) -> None:
    weak.update(entries)
    weak.held = entries  # What holds them in the driver need not have been sent.


def _cached(fn: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _cached_property(fn: Any, name: str | None) -> Any:
    made = functools.cached_property(fn)
    made.attrname = name
    return made


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, fn in registry.items():
        dispatcher.register(kind, fn)

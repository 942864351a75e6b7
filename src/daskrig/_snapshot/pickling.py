"""Pickle by value what cloudpickle would get wrong."""

import copyreg
import enum
import functools
import io
import types
from typing import Any

import cloudpickle

from daskrig._snapshot.user_code import (
    CACHED_FUNCTION,
    is_users,
    send_whole_unless_importable,
    wrapped_by,
)

ATOMS = frozenset({int, float, bool, type(None)})  # values that need no pickle of their own
DISPATCH_CODE = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]


class ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Subclasses say, in `reduce_class`, what becomes of a class that can't be imported."""

    def __init__(self, file: Any, **options: Any) -> None:
        # cloudpickle's table is a chain of two, which is slow to look into for each object.
        own_table = cloudpickle.Pickler.dispatch_table.maps[0]
        self.dispatch_table = copyreg.dispatch_table | own_table
        super().__init__(file, protocol=5, **options)

    def reduce_class(self, cls: type, whole: tuple[Any, ...]) -> Any:
        return whole

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.CodeType:
            # Tracebacks and debuggers need the file's name, which cloudpickle may blank.
            build, fields = self.dispatch_table[types.CodeType](obj)
            return build, tuple(obj.co_filename if _is_blank(field) else field for field in fields)
        if kind is functools.cached_property:
            return _cached_property, (obj.func, obj.attrname)
        if kind is CACHED_FUNCTION and is_users(_innermost(obj)):
            return _cached, (obj.__wrapped__, obj.cache_parameters())
        if (
            kind is types.FunctionType
            and obj.__code__ is DISPATCH_CODE
            and is_users(_innermost(obj))
        ):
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


def _is_blank(field: object) -> bool:
    return isinstance(field, str) and field == "<dynamic-code>"


def _innermost(wrapper: Any) -> Any:
    inner = wrapped_by(wrapper)
    return wrapper if inner is None else _innermost(inner)


def _cached(fn: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _cached_property(fn: Any, name: str | None) -> Any:
    made = functools.cached_property(fn)
    made.attrname = name
    return made


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, fn in registry.items():
        dispatcher.register(kind, fn)

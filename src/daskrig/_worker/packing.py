"""Pickles of functions, arguments and results.

Each argument tuple and each result is pickled alone, when it is made. So a failure names its
item, and items that share or reuse a buffer don't see each other's changes.

A class that workers can't import, such as one from the script, travels whole only once. After
that it goes by a token, in both directions. That is much faster, and results come back as
instances of the driver's own class, even from a checkpoint.
"""

import enum
import io
import pickle
import sys
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, cached_property, reduce
from types import CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import cloudpickle

from daskrig._worker import decorators

ATOMS = frozenset({int, float, bool, type(None)})  # values that need no pickle of their own
_BULK = 64 * 1024  # buffers from this size stay outside a function's pickle
_DECORATED = (decorators.CACHED, cached_property, FunctionType)

_tokens: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_classes: WeakValueDictionary[str, type] = WeakValueDictionary()


def named_class(token: str) -> type:
    """Find a class by `module:qualname:id`. Checkpoints refer to this function by its name."""
    if (known := _classes.get(token)) is not None:
        return known
    module, qualname, _ = token.split(":")
    with suppress(KeyError, AttributeError):
        found: Any = reduce(getattr, qualname.split("."), sys.modules[module])
        if isinstance(found, type):
            return found
    for other, cls in reversed(list(_classes.items())):
        if other.startswith(f"{module}:{qualname}:"):
            return cls
    raise pickle.UnpicklingError(f"the class {module}.{qualname} is not defined")


def _token_for(cls: type) -> str:
    if cls not in _tokens:
        _tokens[cls] = token = f"{cls.__module__}:{cls.__qualname__}:{uuid.uuid4().hex[:12]}"
        _classes[token] = cls
    return _tokens[cls]


def _known_token(cls: type) -> str | None:
    """Under `debug`, items run beside the script, whose classes need not have been sent."""
    in_script = vars(sys.modules["__main__"]).get(cls.__qualname__) is cls
    return _token_for(cls) if in_script else _tokens.get(cls)


@cache
def _send_whole_unless_importable(name: str) -> None:
    """A file that was loaded by its path, as plugins and tests often are, is like the script."""
    module, package = sys.modules.get(name), name.partition(".")[0]
    if name != "__main__" and str(getattr(module, "__file__", "")).endswith(".py"):
        with suppress(Exception):
            if not any(finder.find_spec(package, None) for finder in sys.meta_path):
                cloudpickle.register_pickle_by_value(module)


def _is_blank(field: object) -> bool:
    return isinstance(field, str) and field == "<dynamic-code>"


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Asks `refer` for a token for each class that would otherwise be pickled whole."""

    def __init__(
        self, file: io.BytesIO, refer: Callable[[type], str | None], **options: Any
    ) -> None:
        super().__init__(file, protocol=5, **options)
        self._refer = refer

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            # Tracebacks and debuggers need the file's name, which cloudpickle may blank.
            build, fields = self.dispatch_table[CodeType](obj)
            return build, tuple(obj.co_filename if _is_blank(field) else field for field in fields)
        if isinstance(obj, _DECORATED) and (rebuilt := decorators.reduce(obj)):
            return rebuilt
        if isinstance(obj, FunctionType | type) and isinstance(obj.__module__, str):
            _send_whole_unless_importable(obj.__module__)
        if not isinstance(obj, type) or obj.__module__ in ("builtins", "types"):
            return super().reducer_override(obj)
        if obj not in _tokens and super().reducer_override(obj) is NotImplemented:
            return NotImplemented
        token = self._refer(obj)
        if token:
            return named_class, (token,)
        whole = super().reducer_override(obj)
        if vars(obj).get("__slots__") and not issubclass(obj, enum.Enum):
            # cloudpickle leaves slots out, and the copy's instances would not fit the original.
            whole[1][3]["__slots__"] = obj.__slots__  # type: ignore[attr-defined]
        return whole


def pack(value: Any, refer: Callable[[type], str | None] = _known_token) -> bytes:
    """Pickle an argument tuple or a result."""
    try:
        data = pickle.dumps(value, 5)
        if data.find(b"__main__") < 0:
            return data
    except Exception:
        pass
    return pack_thoroughly(value, refer)


def pack_thoroughly(value: Any, refer: Callable[[type], str | None] = _known_token) -> bytes:
    file = io.BytesIO()
    _Pickler(file, refer).dump(value)
    return file.getvalue()


class Packer:
    """Pickles the function and the arguments of one call, in the driver."""

    def __init__(self, in_process: bool = False) -> None:
        self.definitions: dict[str, bytes] = {}  # classes that only the arguments use
        self._sent: set[str] = set()
        self._in_process = in_process
        self._pack = pack

    def function(self, fn: Any) -> list[memoryview]:
        """Return a pickle, then views of the large arrays that it leaves out."""
        bulk: list[memoryview] = []

        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < _BULK:
                return True
            bulk.append(buffer.raw())
            return False

        frames = [memoryview(self._define(fn, buffer_callback=set_aside)), *bulk]
        if cloudpickle.list_registry_pickle_by_value():  # plain pickle knows nothing of these
            self._pack = pack_thoroughly
        return frames

    def arguments(self, args: tuple[Any, ...]) -> bytes:
        return self._pack(args, self._refer)

    def _refer(self, cls: type) -> str:
        token = _token_for(cls)
        if token not in self._sent:
            # A new mapping, because another thread may be sending the old one.
            self.definitions = {**self.definitions, token: self._define(cls)}
        return token

    def _define(self, obj: Any, **options: Any) -> bytes:
        met: dict[str, type] = {}

        def note(cls: type) -> str | None:
            token = _token_for(cls)
            met[token] = cls
            # Loading a whole class beside its original would replace the original's methods.
            return token if self._in_process else None

        file = io.BytesIO()
        pickler = _Pickler(file, note, **options)
        pickler.dump(obj)
        pickler.dump(dict(met))
        self._sent.update(met)
        return file.getvalue()


def load_definition(frames: Sequence[Any]) -> tuple[Any, dict[str, type]]:
    """Load a function or class. Its classes answer to their tokens for as long as they are kept."""
    unpickler = pickle.Unpickler(io.BytesIO(frames[0]), buffers=frames[1:])
    obj = unpickler.load()
    classes: dict[str, type] = unpickler.load()
    for token, cls in classes.items():
        _tokens[cls] = token
        _classes[token] = cls
    return obj, classes

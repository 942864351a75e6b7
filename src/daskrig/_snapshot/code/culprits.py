"""Find the name by which the user knows an object, for an error that is about it."""

import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from daskrig._snapshot.code.bytecode import reads
from daskrig._snapshot.code.user_code import cells_of, defaults_of, is_code, is_users

_MOST_SEARCHED = 100_000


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
        yield from defaults_of(value).items()
        yield from cells_of(value).items()
        yield from ((each, value.__globals__.get(each)) for each in reads(value.__code__).globals)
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
    elif is_users(value) or not is_code(value):
        owner = value.__name__ if issubclass(kind, type) else name or "self"
        attributes = getattr(value, "__dict__", {})
        yield from ((f"{owner}.{key}", each) for key, each in attributes.items())
        yield "", kind if is_users(kind) else None

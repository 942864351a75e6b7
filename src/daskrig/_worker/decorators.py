"""Pickle what the decorators of `functools` make in a script, which cloudpickle can't."""

import functools
from typing import Any

import cloudpickle

CACHED = type(functools.cache(abs))
_DISPATCH_CODE = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]


def reduce(obj: Any) -> tuple[Any, ...] | None:
    """Say how to decorate again on the worker, where caches start empty."""
    if type(obj) is functools.cached_property:
        return _cached_property, (obj.func, obj.attrname)
    if not isinstance(obj, CACHED) and getattr(obj, "__code__", None) is not _DISPATCH_CODE:
        return None
    if obj.__module__ not in {"__main__", *cloudpickle.list_registry_pickle_by_value()}:
        return None
    if isinstance(obj, CACHED):
        return _cached, (obj.__wrapped__, obj.cache_parameters())
    return functools.singledispatch, (obj.__wrapped__,), dict(obj.registry), None, None, _register


def _cached(fn: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(fn)


def _cached_property(fn: Any, name: str | None) -> Any:
    made = functools.cached_property(fn)
    made.attrname = name
    return made


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, fn in registry.items():
        dispatcher.register(kind, fn)

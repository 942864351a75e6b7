"""Pickle arguments that hold futures, so that a worker finds their values in their places."""

import pickle
import threading
from concurrent.futures import Future
from typing import Any

from daskrig._snapshot.state.variables import Reference

_loading = threading.local()  # `values` are those of the item that is being unpickled


def reduce(future: Future[Any], awaited: list[Future[Any]]) -> Any:
    """A future that has no value yet is added to `awaited`, and leaves its position there."""
    if future.done() and not future.cancelled() and future.exception() is None:
        return _same, (future.result(),)
    awaited.append(future)
    return _value, (len(awaited) - 1,)


def join(arguments: bytes, values: list[bytes]) -> bytes:
    """Make one pickle. Each of `values` is that of a tuple with an awaited future's value."""
    return pickle.dumps(Reference(_load, (arguments, values)), 5)


def _load(arguments: bytes, values: list[bytes]) -> Any:
    _loading.values = [pickle.loads(value)[0] for value in values]
    try:
        return pickle.loads(arguments)
    finally:
        del _loading.values


def _value(position: int) -> Any:
    return _loading.values[position]


def _same(value: Any) -> Any:
    return value

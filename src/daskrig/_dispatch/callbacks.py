"""Make standard futures, give them their results, and choose where their callbacks run.

Every private name of `concurrent.futures` that daskrig uses is here.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from daskrig._dispatch import chains
from daskrig._system.condition import Condition

Callback = Callable[[Future[Any]], object]

in_callback = ContextVar("in_callback", default=False)
_log = logging.getLogger("concurrent.futures")


def new_future() -> Future[Any]:
    future: Future[Any] = Future()
    future._condition.__class__ = Condition  # The dispatcher's thread takes it too.
    return future


def resolve(future: Future[Any], value: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        call_safely(chains.set_result, future, value)
    else:
        call_safely(future.set_exception, error)


def call_safely(action: Callable[..., object], *args: Any) -> None:
    try:
        action(*args)
    except BaseException:  # A future lets a callback's `SystemExit` through, to end our thread.
        _log.exception("exception calling callback")


def has_later_callbacks(future: Future[Any]) -> bool:
    """The first is always daskrig's own."""
    return len(future._done_callbacks) > 1  # type: ignore[attr-defined]


def take_later_callbacks(future: Future[Any]) -> list[Callback]:
    """For the first callback. The future has ended, so no other thread adds to its list."""
    callbacks = future._done_callbacks  # type: ignore[attr-defined]
    later: list[Callback] = callbacks[1:]
    del callbacks[1:]
    return later


def run_callbacks(
    future: Future[Any], callbacks: list[Callback], unfinished: set[Future[Any]]
) -> None:
    """As the future would. Then it counts as finished."""
    token = in_callback.set(True)
    try:
        for callback in callbacks:
            try:
                callback(future)
            except Exception:
                _log.exception("exception calling callback for %r", future)
    finally:
        in_callback.reset(token)
        unfinished.discard(future)

"""Take away the environment variables that items set, once their batch has ended.

What an import or a setup step sets belongs to the worker, even while items run. Only the stack can
tell whose a change is, so `os.putenv` and `os.unsetenv`, which `os.environ` calls, are watched.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from daskrig._snapshot import modules, overlay
from daskrig._snapshot.variables import MISSING, Key, Variable, read

_WORKERS_OWN = ("importlib._bootstrap", "daskrig._setup.", "distributed.")
_putenv = os.putenv
_unsetenv = os.unsetenv


@dataclass(eq=False)
class _Batch:
    left: dict[str, Any]
    thread: int = field(default_factory=threading.get_ident)
    keys: dict[str, Key] = field(default_factory=dict)


_batches: list[_Batch] = []  # guarded by the overlay's lock


@contextlib.contextmanager
def watched(left: dict[str, Any]) -> Iterator[None]:
    """`left` gets what the items have set, with `MISSING` for what they have removed."""
    batch = _Batch(left)
    with overlay.lock:
        _batches.append(batch)
        vars(os).update(_WATCHERS)
    try:
        yield
    finally:
        with overlay.lock:
            left |= {name: read(os.environ, name) for name in batch.keys}
            overlay.take_away(list(batch.keys.values()), None)
            for name in batch.keys.keys() - os.environ if batch.keys else ():
                _unsetenv(name)  # in case an item has called `os.putenv` itself
            _batches.remove(batch)
            if not _batches:
                vars(os).update(putenv=_putenv, unsetenv=_unsetenv)


def _watcher(change: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(change)
    def watch(name: Any, *value: Any) -> None:
        change(name, *value)
        _note(os.fsdecode(name), os.fsdecode(value[0]) if value else MISSING)

    return watch


def _note(name: str, value: Any) -> None:
    """`os.environ` still has the old value."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if module == overlay.__name__:
            return
        if module == "daskrig._worker.batch" or module.startswith(_WORKERS_OWN):
            break
        frame = frame.f_back
    # Any other thread of a worker is one that an item has started.
    is_items = not module.startswith(_WORKERS_OWN) if frame else modules.is_worker
    if not is_items:
        overlay.set_at_rest(os.environ, name, value)
        return
    with overlay.lock:
        own = [each for each in _batches if each.thread == threading.get_ident()]
        for batch in (own or _batches)[-1:]:
            if name not in batch.keys:
                batch.left[name] = value
                batch.keys[name] = overlay.hold(Variable(os.environ, name, value))


_WATCHERS = {"putenv": _watcher(_putenv), "unsetenv": _watcher(_unsetenv)}

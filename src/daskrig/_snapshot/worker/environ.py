"""Take away the environment variables that items set, once their batch has ended.

What an import or a setup step sets belongs to the worker, even while items run. Only the stack can
tell whose a change is, so `os.putenv` and `os.unsetenv`, which `os.environ` calls, are watched.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from daskrig._snapshot.state.variables import MISSING, Key, Variable, read
from daskrig._snapshot.worker import modules, overlay

_WORKERS_OWN = ("importlib._bootstrap", "daskrig._setup.", "distributed.")
_putenv = os.putenv
_unsetenv = os.unsetenv


class Watch:
    """One batch's, until `end`. `left` gets what items set, or `MISSING` for what they remove."""

    def __init__(self, left: dict[str, Any]) -> None:
        self.left = left
        self.thread = threading.get_ident()
        self.keys: dict[str, Key] = {}
        with overlay.lock:
            _watches.append(self)
            vars(os).update(_WATCHERS)

    def end(self) -> None:
        with overlay.lock:
            if self.keys:
                self.left |= {name: read(os.environ, name) for name in self.keys}
                overlay.take_away(list(self.keys.values()), None)
                for name in self.keys.keys() - os.environ:
                    _unsetenv(name)  # in case an item has called `os.putenv` itself
            _watches.remove(self)
            if not _watches:
                vars(os).update(putenv=_putenv, unsetenv=_unsetenv)


_watches: list[Watch] = []  # guarded by the overlay's lock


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
        own = [each for each in _watches if each.thread == threading.get_ident()]
        for watch in (own or _watches)[-1:]:
            if name not in watch.keys:
                watch.left[name] = value
                watch.keys[name] = overlay.hold(Variable(os.environ, name, value))


_WATCHERS = {"putenv": _watcher(_putenv), "unsetenv": _watcher(_unsetenv)}

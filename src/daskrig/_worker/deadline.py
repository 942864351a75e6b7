"""What an item can know of its worker's end. The launcher keeps it in the marker."""

import math
import os
import signal
import threading
import time
from concurrent.futures import Executor

from daskrig._worker.marker import LOOKED, STOP_AT, Marker

_RETURN_SECONDS = 2.0  # for a `Requeue` to reach the driver

_driver_ends_at = math.inf
_marker: Marker | None = None
_main_thread: Executor | None = None  # until it has been given a handler for SIGTERM


def time_left() -> float:
    """Return the seconds until this item's worker has to stop, or `math.inf` if nothing says so.

    That is a few seconds before its job's walltime ends, or its submitted driver's if that is
    sooner. A pre-emption's warning shortens it.

    ```python
    if daskrig.time_left() < 300:
        save(state)
        raise daskrig.Requeue
    ```
    """
    if _marker is None:
        return math.inf
    now = time.monotonic()
    _marker.header[LOOKED] = now
    _catch_sigterm()
    own = (_marker.header[STOP_AT] or math.inf) - now
    return max(0.0, min(own, _driver_ends_at - _RETURN_SECONDS - time.time()))


def note_driver_end(ends_at: float) -> None:
    """Workers end with their driver."""
    global _driver_ends_at
    _driver_ends_at = ends_at


def follow(marker: Marker, main_thread: Executor) -> None:
    """In a worker that a launcher has started."""
    global _marker, _main_thread
    _marker = marker
    _main_thread = main_thread
    os.register_at_fork(after_in_child=_release_sigterm)


def _catch_sigterm() -> None:
    """A scheduler signals every process of a job. Only a worker whose items ask outlives that."""
    global _main_thread
    main_thread = _main_thread
    _main_thread = None
    if main_thread is None or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, _on_sigterm)
    else:
        main_thread.submit(signal.signal, signal.SIGTERM, _on_sigterm)


def _release_sigterm() -> None:
    """An item's child process must still end when the item terminates it."""
    global _main_thread
    _main_thread = None
    if signal.getsignal(signal.SIGTERM) is _on_sigterm:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _on_sigterm(*_: object) -> None:
    if _marker and _marker.is_watching_time():
        _marker.note_sigterm()
    else:
        _release_sigterm()
        signal.raise_signal(signal.SIGTERM)

"""Close open clusters when the driver exits, or is told to end."""

import atexit
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_CLOSE_SECONDS = 30

_closers: list[Callable[[], None]] = []
_closing: list[int] = []  # the threads that are in `finish_first`
received: signal.Signals | None = None  # the signal of which the driver is about to die


def remember(close: Callable[[], None]) -> None:
    """Call `close` at exit, and on SIGTERM or SIGHUP.

    Signals that the program handles or ignores itself are left to it.
    """
    _closers.append(close)
    atexit.unregister(_close_all)
    atexit.register(_close_all)  # last in, so that it runs before Dask's own handlers
    with suppress(ValueError):  # only the main thread may set handlers
        for number in _SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _close_and_die)


def forget(close: Callable[[], None]) -> None:
    _closers[:] = [other for other in _closers if other != close]
    if not _closers:
        _restore_signals()


@contextmanager
def finish_first() -> Iterator[None]:
    """Put off dying until this thread has closed a cluster, which no other can take over."""
    _closing.append(threading.get_ident())
    try:
        yield
    finally:
        _closing.remove(threading.get_ident())
        if received and threading.current_thread() is threading.main_thread():
            _close_and_die(received, None)


def _restore_signals() -> None:
    with suppress(ValueError):
        for number in _SIGNALS:
            if signal.getsignal(number) is _close_and_die:
                signal.signal(number, signal.SIG_DFL)


def _close_all() -> None:
    for close in _closers[::-1]:
        close()


def _close_and_die(number: int, frame: object) -> None:
    """Die of the same signal afterwards, so that the parent sees the true cause."""
    global received
    received = signal.Signals(number)
    _restore_signals()
    if threading.get_ident() in _closing:
        deadline = threading.Timer(_CLOSE_SECONDS, os.kill, [os.getpid(), number])
        with suppress(RuntimeError):  # no thread can start while Python exits
            deadline.start()
        return
    # The signal may have come while this thread held a lock that closing needs.
    closing = threading.Thread(target=_close_all, daemon=True)
    with suppress(RuntimeError):
        closing.start()
        closing.join(_CLOSE_SECONDS)
    os.kill(os.getpid(), number)


def _disown() -> None:
    """A forked child must not close its parent's clusters."""
    global received
    received = None
    _closers.clear()
    _restore_signals()


# Python's exit collects garbage several times, each for 50 ms with Dask loaded. This skips only the
# first: the later ones, which finalize what is left, can't be turned off.
atexit.register(gc.disable)
os.register_at_fork(after_in_child=_disown)

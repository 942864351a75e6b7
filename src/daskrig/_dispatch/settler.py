"""The thread that settles futures, and so runs their callbacks, one at a time.

A callback may wait for another future, which only this thread would settle. So while a callback
waits, a new thread takes its place. One that is merely slow keeps its turn.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from daskrig._dispatch import chains

Ending = tuple[Future[Any], Any, BaseException | None]  # with its value, or its error

_LOOK_SECONDS = 0.05
_PATIENCE_SECONDS = 30.0
_WAITING_MODULES = ("threading", "selectors")


def resolve(future: Future[Any], value: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    try:
        if error is None:
            chains.set_result(future, value)
        else:
            future.set_exception(error)
    except BaseException:  # A future lets a callback's `SystemExit` through, to end our thread.
        logging.getLogger("concurrent.futures").exception("exception calling callback")


class Settler:
    def __init__(self, endings: Iterator[Ending], say: Callable[[str], None]) -> None:
        self._endings = endings
        self._say = say
        self._lock = threading.Lock()  # guards the next two
        self._since: float | None = None  # when the thread began to resolve a future
        self._thread = self._new_thread()
        self._ended = threading.Event()
        self._thread.start()
        threading.Thread(target=self._watch, name="daskrig-callbacks", daemon=True).start()

    def join(self, seconds: float) -> None:
        """Wait for the endings to run out."""
        if threading.current_thread() is not self._thread:
            self._ended.wait(seconds)

    def _new_thread(self) -> threading.Thread:
        return threading.Thread(target=self._run, name="daskrig-futures", daemon=True)

    def _run(self) -> None:
        this_thread = threading.current_thread()
        for ending in self._endings:
            self._since = time.monotonic()
            resolve(*ending)
            del ending
            with self._lock:
                if self._thread is not this_thread:
                    return
                self._since = None
        self._ended.set()

    def _watch(self) -> None:
        told = False
        while not self._ended.wait(_LOOK_SECONDS):
            with self._lock:
                seconds = time.monotonic() - (self._since or float("inf"))
                is_replaced = seconds > _LOOK_SECONDS and self._is_waiting()
                if is_replaced:
                    self._since = None
                    self._thread = self._new_thread()
                    self._thread.start()
            if is_replaced:  # It may wait for a dependant of the future that has just failed.
                threading.Thread(target=chains.pass_down_all, daemon=True).start()
            elif seconds > _PATIENCE_SECONDS and not told:
                told = True
                self._say(
                    f"A future's done-callback has been running for {seconds:.0f} s, and no other "
                    "future can end meanwhile. To wait for one there, use its `result()`."
                )

    def _is_waiting(self) -> bool:
        with suppress(KeyError):
            frame = sys._current_frames()[self._thread.ident or 0]
            return frame.f_globals.get("__name__") in _WAITING_MODULES
        return False

"""The thread that settles futures, and so runs their callbacks, one at a time.

A callback may wait for another future, which only this thread would settle. So while a callback
waits, a new thread takes its place. One that is merely slow keeps its turn.

A small result for which no callback waits skips this thread: see `FutureTable._settle_now`.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from daskrig._dispatch import chains
from daskrig._dispatch.callbacks import in_callback

Action = Callable[[], object]  # anything that may run a callback

_LOOK_SECONDS = 0.05
_QUIET_SECONDS = 5.0  # for which closing waits without a word
_PATIENCE_SECONDS = 30.0
_WAITING_MODULES = ("threading", "selectors")


class Settler:
    def __init__(self, actions: Iterator[Action], say: Callable[[str], None]) -> None:
        self._actions = actions
        self._say = say
        self._lock = threading.Lock()  # guards the next four
        self._since: float | None = None  # when the thread began to resolve a future
        self._replaced: list[threading.Thread] = []  # those that are still in their callbacks
        self._last_end = 0.0  # of an action
        self._thread = self._new_thread()
        self._ended = threading.Event()
        self._is_active = threading.Event()  # The watcher sleeps until it is set.
        self._thread.start()
        threading.Thread(target=self._watch, name="daskrig-callbacks", daemon=True).start()

    def join(self) -> None:
        """Wait for the actions to run out, for as long as callbacks keep ending."""
        began = time.monotonic()
        has_told = False
        while not in_callback.get() and (thread := self._a_busy_thread()):
            now = time.monotonic()
            if now - max(began, self._last_end) > _PATIENCE_SECONDS:
                self._say("A future's done-callback has not ended, and is left unfinished.")
                return
            if now - began > _QUIET_SECONDS and not has_told:
                has_told = True
                self._say("The cluster is waiting for its futures' done-callbacks.")
            thread.join(1)

    def _a_busy_thread(self) -> threading.Thread | None:
        with self._lock:
            return next(filter(threading.Thread.is_alive, [self._thread, *self._replaced]), None)

    def _new_thread(self) -> threading.Thread:
        return threading.Thread(target=self._run, name="daskrig-futures", daemon=True)

    def _run(self) -> None:
        this_thread = threading.current_thread()
        for action in self._actions:
            self._since = time.monotonic()
            if not self._is_active.is_set():
                self._is_active.set()
            action()
            del action
            with self._lock:
                self._last_end = time.monotonic()
                if self._thread is not this_thread:
                    self._replaced.remove(this_thread)
                    return
                self._since = None
        self._ended.set()
        self._is_active.set()

    def _watch(self) -> None:
        told = False
        while not self._ended.wait(_LOOK_SECONDS):
            # Cleared first: a future that begins to be resolved after our look then sets it again.
            self._is_active.clear()
            if self._since is None and not self._ended.is_set():
                self._is_active.wait()
            with self._lock:
                seconds = time.monotonic() - (self._since or float("inf"))
                is_replaced = seconds > _LOOK_SECONDS and self._is_waiting()
                if is_replaced:
                    self._since = None
                    self._replaced.append(self._thread)
                    self._thread = self._new_thread()
                    self._thread.start()
            if is_replaced:  # It may wait for a dependant of the future that has just failed.
                threading.Thread(target=chains.pass_down_all, daemon=True).start()
            elif seconds > _PATIENCE_SECONDS and not told:
                told = True
                self._say(
                    f"A future's done-callback has been running for {seconds:.0f} s, and holds up "
                    "other futures. To wait for one there, use its `result()`."
                )

    def _is_waiting(self) -> bool:
        with suppress(KeyError):
            frame = sys._current_frames()[self._thread.ident or 0]
            return frame.f_globals.get("__name__") in _WAITING_MODULES
        return False

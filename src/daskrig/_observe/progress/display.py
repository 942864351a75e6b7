"""Decides what progress to show, and where."""

import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import NamedTuple

from daskrig import _events as events
from daskrig._observe import messages
from daskrig._observe.progress import notebook, terminal
from daskrig._observe.progress.views import LogView, Panel, View
from daskrig._observe.record.schema import CallState, RunStatus
from daskrig._units import count_text, time_text

_TOO_QUICK_TO_SHOW = 0.2  # seconds


def refresh_seconds() -> float:
    """A log gets a line now and then, so it needs fewer looks than a bar."""
    return 0.2 if terminal.is_terminal() or notebook.shell() else 1.0


def call_panel(call: CallState, state: RunStatus) -> Panel:
    state = state.of_pool(call.pool)
    title = messages.one_line(call.name, 30)
    fraction = None
    if call.total is not None:
        fraction = (call.done + call.failed) / call.total if call.total else 1
    if call.outcome != "running":
        return Panel(title, fraction, messages.call_text(call))
    figures = f"{messages.call_text(call)}, {messages.workers_text(state)}"
    return Panel(title, fraction, figures, *_notes(state, {call.call}))


def wait_panel(wanted: int, state: RunStatus, age: float, pool: str = "") -> Panel:
    state = state.of_pool(pool)
    figures = f"{state.workers:,}/{wanted:,} ready, {time_text(max(round(age), 1))} so far"
    fraction = min(state.workers / max(wanted, 1), 1)
    title = f"Waiting for the pool {pool}" if pool else "Waiting for workers"
    return Panel(title, fraction, figures, *_notes(state, set()))


def background_panel(state: RunStatus) -> Panel | None:
    """Explain why futures or Dask's own tasks, which have no bar, are held up, if they are."""
    submits = {call.call for call in state.calls if call.kind == "submit"}
    notes, news = _notes(state, submits)
    no_worker = not state.workers and bool(state.jobs)
    if not (submits or state.dask_waiting) or not (notes or no_worker):
        return None
    title = "Futures" if submits else count_text(state.dask_waiting, "Dask task")
    return Panel(f"{title} in progress", None, messages.workers_text(state), notes, news)


def _notes(state: RunStatus, calls: set[int]) -> tuple[tuple[str, ...], frozenset[str]]:
    """Say why the work waits, and name the news among it, for a log."""
    notes = []
    news: set[str] = set()
    for name in state.pools or [""]:
        pool = state.of_pool(name)
        if messages.is_queued(pool) or (pool.jobs and not pool.workers):
            whose = f" of the pool {name}" if name else ""
            notes.append(f"jobs{whose}: {messages.jobs_text(pool)}")
            news |= {jobs.reason for jobs in pool.jobs} | {pool.shortage}
    for item in state.running:
        if item.unusual and item.call in calls:
            notes.append(messages.running_text(item))
            news.add("a long item")
            break
    return tuple(notes), frozenset(news - {""})


def _is_debugging() -> bool:
    """Tell whether some thread is stopped in pdb, or a debugger built on it."""
    if "bdb" not in sys.modules:
        return False
    frame: FrameType | None
    for frame in sys._current_frames().values():
        while frame:
            if frame.f_code.co_name in ("interaction", "trace_dispatch"):
                return True
            frame = frame.f_back
    return False


class _Bar(NamedTuple):
    view: View
    since: float
    workers: int = 0  # for a wait
    pool: str = ""


class ProgressDisplay:
    """Keeps a view for each call and wait of one cluster, and shows them on each `refresh`.

    `hear` runs on the thread that emits the event, which for a call's start is the caller's, so a
    notebook's view finds its cell. `refresh` runs on the progress thread.
    """

    def __init__(self, run_status: Callable[[], RunStatus], always: bool) -> None:
        self._run_status = run_status
        self._always = always
        self._calls: dict[int, _Bar] = {}
        self._waits: list[_Bar] = []
        self._background: _Bar | None = None
        self._lock = threading.RLock()  # a signal handler may close the cluster
        self._closed = False

    def hear(self, event: events.CallStarted | events.CallEnded | events.Waiting) -> None:
        match event:
            case events.CallStarted() if event.kind != "submit":
                with self._lock:
                    self._calls[event.call] = self._open()
            case events.CallEnded() if event.call in self._calls:
                with self._lock:
                    self._close(self._calls.pop(event.call, None), event.call)
            case events.Waiting():
                pool = event.pool or ""
                with self._lock:
                    if event.workers is not None:
                        self._waits.append(self._open(event.workers, pool))
                    elif ended := next((w for w in self._waits if w.pool == pool), None):
                        self._waits.remove(ended)
                        self._close(ended)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for bar in [*self._calls.values(), *self._waits, self._background]:
                self._close(bar)
            self._calls.clear()
            self._waits.clear()

    def refresh(self) -> None:
        with self._lock:
            if not self._closed:  # or a late refresh would draw a bar that nobody removes
                self._refresh(self._run_status(), time.monotonic())

    def _open(self, workers: int = 0, pool: str = "") -> _Bar:
        view: Callable[[bool], View] = LogView
        if notebook.shell():
            view = notebook.NotebookView
        elif terminal.is_terminal():
            view = terminal.TerminalView
        return _Bar(view(self._always), time.monotonic(), workers, pool)

    def _close(self, bar: _Bar | None, call: int | None = None) -> None:
        """A call's bar leaves its last figures behind."""
        if bar and bar.view.is_visible:
            state = self._run_status()
            panels = (call_panel(each, state) for each in state.calls if each.call == call)
            bar.view.close(next(panels, None))

    def _refresh(self, state: RunStatus, now: float) -> None:
        panels = [
            (self._calls[call.call], call_panel(call, state))
            for call in state.calls
            if call.call in self._calls
        ]
        panels += [(w, wait_panel(w.workers, state, now - w.since, w.pool)) for w in self._waits]
        if not panels and (panel := background_panel(state)):
            self._background = self._background or self._open()
            panels.append((self._background, panel))
        else:
            self._close(self._background)
            self._background = None
        if panels and not _is_debugging():
            for bar, panel in panels:
                if now - bar.since >= _TOO_QUICK_TO_SHOW:
                    bar.view.update(panel, now - bar.since)

"""Show the workers' output in the driver, as if it had been made there."""

import contextvars
import logging
import re
import sys
import threading
import warnings
from collections import deque
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import Any

from daskrig._events import Bus, Notice
from daskrig._forwarding.capture import LOG_FORMAT, Entry, is_dasks, level_of
from daskrig._system.condition import Condition
from daskrig._system.secrets import scrubbed
from daskrig._units import count_text

_MOST_WAITING = 50_000  # lines, from all workers together
_MOST_WARNINGS = 10_000  # remembered as shown


def driver_levels(log_level: int | None) -> dict[str, int]:
    """The level of each logger that has one. `log_level` replaces the root's, and is a floor."""
    floor = max(log_level or 0, logging.root.manager.disable + 1)
    levels = {
        name: logger.level
        for name, logger in logging.root.manager.loggerDict.copy().items()
        if isinstance(logger, logging.Logger) and logger.level and not is_dasks(name)
    }
    levels[""] = logging.root.level if log_level is None else log_level
    return {name: max(level, floor) for name, level in levels.items()}


class OutputPrinter:
    """It has a thread of its own, so that a slow terminal or handler can't hold up Dask.

    `add` is called on Dask's event loop, `settle` and `close` on a caller's thread. `_run` and all
    that follows it run on `daskrig-output`.
    """

    def __init__(self, bus: Bus, log_level: int | None, logs: Path, keeps_logs: bool) -> None:
        self._bus = bus
        self._log_level = log_level
        self._logs = logs
        self._keeps_logs = keeps_logs
        self._posts: deque[tuple[str, list[Entry]]] = deque()
        self._waiting = 0
        self._changed = Condition()
        self._closed = False
        self._dropped = 0
        self._flooding = False
        self._warned: set[tuple[str, str, int]] = set()
        self._thread = threading.Thread(target=self._run, name="daskrig-output", daemon=True)
        # ipykernel keeps the current cell in a context variable.
        self._context = contextvars.copy_context()
        get_ipython = getattr(sys.modules.get("IPython"), "get_ipython", None)
        self._shell = get_ipython() if get_ipython else None
        if self._shell:
            self._shell.events.register("pre_run_cell", self._follow_cell)

    def add(self, worker: str, entries: list[Entry]) -> None:
        with self._changed:
            if self._closed:
                return
            if self._waiting > _MOST_WAITING:
                self._dropped += len(entries)
                return
            self._posts.append((worker, entries))
            self._waiting += len(entries)
            self._changed.notify_all()
            if self._thread.ident is None:
                self._thread.start()

    def settle(self, seconds: float) -> None:
        """Wait until what has arrived is shown."""
        if self._posts and threading.current_thread() is not self._thread:
            with self._changed:
                self._changed.wait_for(lambda: not self._posts, seconds)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread.ident and threading.current_thread() is not self._thread:
            self._thread.join(30)
        if self._shell:
            self._shell.events.unregister("pre_run_cell", self._follow_cell)
        if self._dropped:
            lines = count_text(self._dropped, "line")
            self._bus.emit(Notice(f"{lines} of the workers' output came too fast to be shown."))

    def _follow_cell(self, *_: object) -> None:
        self._context = contextvars.copy_context()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._posts or self._closed)
                if not self._posts:
                    return
                # It stays in the queue until it is shown, because `settle` waits for an empty one.
                worker, entries = self._posts[0]
            self._context.run(self._show, worker, entries)
            with self._changed:
                self._posts.popleft()
                self._waiting -= len(entries)
                self._changed.notify_all()

    def _show(self, worker: str, entries: list[Entry]) -> None:
        levels = driver_levels(self._log_level)
        for kind, content in entries:
            with suppress(Exception):  # a closed pipe, or a handler's own trouble
                match kind:
                    case "stdout" | "stderr":
                        _write(getattr(sys, kind), f"[{worker}] {content}\n")
                    case "log" if content["levelno"] >= level_of(content["name"], levels):
                        self._log(worker, content)
                    case "warning":
                        self._warn(worker, *content)
                    case "dropped":
                        self._note_flood(worker, content)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        if self._keeps_logs:
            path = self._logs / (re.sub(r"[^\w.-]+", "-", worker)[:200] + ".log")
            with suppress(OSError), open(path, "a", encoding="utf-8", errors="replace") as log:
                log.writelines(f"{scrubbed(_as_text(*entry))}\n" for entry in entries)

    def _log(self, worker: str, fields: dict[str, Any]) -> None:
        labelled = {"worker": worker, **fields, "msg": f"[{worker}] {fields['msg']}"}
        record = logging.makeLogRecord(labelled)
        logger = logging.getLogger(fields["name"])
        if logger.hasHandlers() or self._log_level is None:
            logger.handle(record)
        else:  # logging's last resort shows only warnings
            _write(sys.stderr, logging.Formatter().format(record) + "\n")

    def _warn(
        self, worker: str, text: str, lineage: list[tuple[str, str]], filename: str, line: int
    ) -> None:
        if (text, filename, line) in self._warned:
            return
        if len(self._warned) < _MOST_WARNINGS:
            self._warned.add((text, filename, line))
        modules = sys.modules.copy().items()
        homes = (n for n, m in modules if getattr(m, "__dict__", {}).get("__file__") == filename)
        # The label comes last, because the user's filters match a message's start.
        details = (f"{text} [{worker}]", _category(lineage), filename, line)
        try:
            warnings.warn_explicit(*details, module=next(homes, filename.removesuffix(".py")))
        except Warning:  # an "error" filter, and there is no caller here to stop
            warnings.showwarning(*details)

    def _note_flood(self, worker: str, lines: int) -> None:
        with self._changed:
            self._dropped += lines
        if not self._flooding:
            self._flooding = True
            place = "its own log" if self._keeps_logs else self._logs / f"{worker}.log"
            text = f"Worker {worker} has too much output, so some is not shown. All is in {place}."
            self._bus.emit(Notice(text))


def _write(stream: Any, text: str) -> None:
    try:
        stream.write(text)
    except UnicodeEncodeError as error:
        stream.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))


def _category(lineage: list[tuple[str, str]]) -> type[Warning]:
    """The nearest class that the driver has loaded."""
    for module, name in lineage:
        with suppress(KeyError, AttributeError):
            found: Any = reduce(getattr, name.split("."), sys.modules[module])
            if isinstance(found, type) and issubclass(found, Warning):
                return found
    return UserWarning


def _as_text(kind: str, content: Any) -> str:
    match kind:
        case "log":
            return LOG_FORMAT.format(logging.makeLogRecord(content))
        case "warning":
            text, lineage, filename, line = content
            return f"{filename}:{line}: {lineage[0][1]}: {text}"
        case "dropped":
            return f"[{count_text(content, 'line')} left out]"
    return str(content)

"""Collect what tasks print, log and warn, for the driver. All of it reaches the log file too."""

import asyncio
import codecs
import logging
import os
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TextIO

from daskrig._system.secrets import scrubbed
from daskrig._worker import output

BURST_LINES = 5_000
LINES_PER_SECOND = 50
LONGEST_LINE = 10_000
_LINE_BYTES = 400  # a longer line counts as several
_DASKS_LOGGERS = ("distributed", "tornado", "asyncio", "bokeh")
LOG_FORMAT = logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s")

# "stdout" or "stderr" with a line, "log" with a record's fields, "warning", or "dropped".
Entry = tuple[str, Any]


def is_dasks(logger: str) -> bool:
    return logger.partition(".")[0] in _DASKS_LOGGERS


def level_of(logger: str, levels: Mapping[str, int]) -> int:
    while logger and logger not in levels:
        logger = logger.rpartition(".")[0]
    return levels.get(logger, logging.WARNING)


class RateLimit:
    """A burst, and then a steady rate."""

    def __init__(self, now: float) -> None:
        self._left = float(BURST_LINES)
        self._since = now

    def spend(self, size: int, now: float) -> bool:
        self._left = min(BURST_LINES, self._left + (now - self._since) * LINES_PER_SECOND)
        self._since = now
        if self._left < 1:
            return False
        self._left -= max(1, size / _LINE_BYTES)
        return True


class Outbox:
    """One driver's output on this worker. Any thread may add to it, and none ever waits."""

    def __init__(self, wake: Callable[[], object], attached: bool, shares_terminal: bool) -> None:
        self.attached = attached
        self.pid = os.getpid()
        self.shares_terminal = shares_terminal  # with the driver, so that all would show twice
        self.levels: Mapping[str, int] = {}
        self.unfinished: dict[str, str] = {}  # lines that were begun outside any task
        self._wake = wake
        self._entries: deque[Entry] = deque(maxlen=3 * BURST_LINES)
        self._dropped = 0
        self._woken = False
        # Apart, so that chatter can't crowd out a warning.
        self._allowances = {urgent: RateLimit(time.monotonic()) for urgent in (False, True)}
        if not _outboxes:
            _hook()
        _outboxes.append(self)

    @property
    def has_output(self) -> bool:
        return bool(self._entries or self._dropped)

    def set_levels(self, levels: Mapping[str, int]) -> None:
        if levels != self.levels:
            self.levels = levels
            _adjust_levels()

    def admits(self, size: int, urgent: bool = False) -> bool:
        """Whether there is room for an entry of this size. If not, it counts as dropped."""
        if self._allowances[urgent].spend(size, time.monotonic()):
            return True
        self._dropped += 1
        return False

    def add(self, kind: str, content: Any) -> None:
        self._entries.append((kind, content))
        if not self._woken:
            self._woken = True
            with suppress(RuntimeError):  # the worker's loop has closed
                self._wake()

    def add_line(self, stream: str, line: str) -> None:
        line = _shortened(line.rstrip("\r").rpartition("\r")[2])
        if self.admits(len(line)):
            self.add(stream, line)

    def add_text(self, stream: str, text: str, unfinished: dict[str, str]) -> None:
        *lines, rest = (unfinished.get(stream, "") + text).split("\n")
        # Of a progress bar that redraws itself, only the last state is kept.
        unfinished[stream] = rest[rest.rfind("\r", 0, -1) + 1 :][: LONGEST_LINE + 1]
        for line in lines:
            self.add_line(stream, line)

    def finish_lines(self, unfinished: dict[str, str]) -> None:
        while unfinished:
            stream, line = unfinished.popitem()
            if line:
                self.add_line(stream, line)

    def note_lost(self, lines: int) -> None:
        self._dropped += lines

    def take(self) -> list[Entry]:
        self._woken = False
        # `_woken` was cleared first, so an entry that comes meanwhile wakes the sender again.
        entries = [self._entries.popleft() for _ in range(len(self._entries))]
        dropped = self._dropped
        self._dropped = 0
        return [*entries, ("dropped", dropped)] if dropped else entries

    def close(self) -> None:
        _outboxes.remove(self)
        _adjust_levels()
        if not _outboxes:
            _hooks.close()


class _Descriptors:
    """Hears what `_worker/output.py` reads. It is taken to be the latest task's."""

    def __init__(self) -> None:
        self.outbox: Outbox | None = None
        self.unfinished: dict[str, str] = {}
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders = {"stdout": decoder("replace"), "stderr": decoder("replace")}

    def __call__(self, stream: str, data: bytes, lost_bytes: int) -> None:
        if self.outbox:
            self.outbox.note_lost(lost_bytes and 1 + lost_bytes * data.count(b"\n") // len(data))
            self.outbox.add_text(stream, self._decoders[stream].decode(data), self.unfinished)


_descriptors = _Descriptors()
_outboxes: list[Outbox] = []
_task: ContextVar[tuple[Outbox | None, dict[str, str]] | None] = ContextVar("task", default=None)
_inside_hook: ContextVar[bool] = ContextVar("inside_hook", default=False)
_original_levels: dict[str, int] = {}
_hooks = ExitStack()


def begin_task(outbox: Outbox | None) -> None:
    """Send this context's output to `outbox`. A stranger's task has none."""
    _task.set((outbox, {}))
    if output.reader:
        output.reader.listener = _descriptors
        output.reader.on_mark = _finish_lines
        output.reader.share_secrets()
        _descriptors.outbox = outbox


def end_task() -> None:
    """Send the last line, even if it has no line break."""
    if output.reader:
        output.reader.share_secrets()
        output.reader.forward()
    _finish_lines()


def _finish_lines() -> None:
    """One item's last line must not run into the next one's first."""
    outbox, unfinished = _task.get() or (None, {})
    if outbox and (unfinished or _descriptors.unfinished):
        outbox.finish_lines(unfinished)
        outbox.finish_lines(_descriptors.unfinished)


def _destination() -> tuple[Outbox | None, dict[str, str]]:
    """The outbox for what the current thread writes, and the lines that it has begun."""
    if _inside_hook.get():
        return None, {}
    if (found := _task.get()) is None:
        # A thread that a task started, or `client.run`. With two attached scripts, nothing
        # says whose it is.
        scripts = [outbox for outbox in _outboxes if outbox.attached]
        likely = scripts if len(scripts) == 1 else [box for box in _outboxes if not box.attached]
        found = (likely[0], likely[0].unfinished) if likely else (None, {})
    # A process that a task has forked has a copy of the outbox, which nobody would empty.
    return found if found[0] and found[0].pid == os.getpid() else (None, {})


@contextmanager
def _only_once() -> Iterator[None]:
    """What a handler prints is the same news again."""
    token = _inside_hook.set(True)
    try:
        yield
    finally:
        _inside_hook.reset(token)


class _Tee:
    """Stands in for `sys.stdout` or `sys.stderr`, and copies whole lines to an outbox."""

    def __init__(self, stream: TextIO, kind: str) -> None:
        self._stream = stream
        self._kind = kind

    def write(self, text: str) -> int:
        outbox, unfinished = _destination()
        if outbox and output.reader and not unfinished.get(self._kind):
            output.reader.forward(flush=False)  # What a subprocess wrote before comes first.
        if not (outbox and outbox.shares_terminal):
            with suppress(OSError):  # a log on a full disk must not fail the item
                self._stream.write(scrubbed(text) if isinstance(text, str) else text)
        if outbox:
            outbox.add_text(self._kind, text, unfinished)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def writelines(self, lines: Any) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _hook() -> None:
    """Divert this process's output, until the last outbox closes."""

    def replace(owner: Any, name: str, ours: Any) -> None:
        theirs = getattr(owner, name)
        setattr(owner, name, ours)

        @_hooks.callback
        def restore() -> None:
            if getattr(owner, name) is ours:
                setattr(owner, name, theirs)

    call_handlers = logging.Logger.callHandlers
    show_warning = warnings.showwarning
    log = sys.stderr

    # A handler on the root would miss loggers that don't propagate, and disable `basicConfig`.
    def forward_record(logger: logging.Logger, record: logging.LogRecord) -> None:
        outbox = None if is_dasks(record.name) else _destination()[0]
        with _only_once():
            if outbox and record.levelno >= level_of(record.name, outbox.levels):
                with suppress(Exception):  # its arguments don't fit; logging will say so
                    message = _shortened(record.getMessage())
                    if outbox.admits(len(message), urgent=record.levelno >= logging.WARNING):
                        outbox.add("log", _fields(record, message))
                    if not outbox.shares_terminal and not _reaches_a_stream(logger):
                        log.write(scrubbed(LOG_FORMAT.format(record)) + "\n")
                    if not logger.hasHandlers():
                        return
            call_handlers(logger, record)

    def forward_warning(message: Any, category: type, filename: str, line: int, *more: Any) -> None:
        outbox = _destination()[0]
        text = _shortened(str(message))
        from_dask = _task.get() is None and _is_dasks_thread()
        if outbox and not from_dask and outbox.admits(len(text), urgent=True):
            lineage = [(cls.__module__, cls.__qualname__) for cls in category.__mro__]
            outbox.add("warning", (text, lineage, filename, line))
            if outbox.shares_terminal:
                return
        with _only_once():
            show_warning(message, category, filename, line, *more)

    replace(logging.Logger, "callHandlers", forward_record)
    replace(warnings, "showwarning", forward_warning)
    for name in ("stdout", "stderr"):
        if (stream := getattr(sys, name)) is not None:
            replace(sys, name, _Tee(stream, name))


def _is_dasks_thread() -> bool:
    """Whether this thread runs an event loop, or is the main one. Any other may be an item's."""
    with suppress(RuntimeError):
        return bool(asyncio.get_running_loop())
    return threading.current_thread() is threading.main_thread()


def _reaches_a_stream(logger: logging.Logger | None) -> bool:
    while logger:
        if any(type(handler) is logging.StreamHandler for handler in logger.handlers):
            return True
        logger = logger.parent if logger.propagate else None
    return False


def _fields(record: logging.LogRecord, message: str) -> dict[str, Any]:
    """Plain values only: the driver may not have the classes of the others."""
    fields = {
        name: value if type(value) in (int, float, bool, type(None)) else _shortened(str(value))
        for name, value in vars(record).items()
        if name not in ("msg", "args", "exc_info", "message")
    }
    if record.exc_info:
        fields["exc_text"] = LOG_FORMAT.formatException(record.exc_info)[-LONGEST_LINE:]
    return {**fields, "msg": message}


def _shortened(text: str) -> str:
    return f"{text[:LONGEST_LINE]} [...]" if len(text) > LONGEST_LINE else text


def _adjust_levels() -> None:
    """Let through whatever any driver wants. The worker's own log never gets less than before."""
    for name, level in _original_levels.items():
        logging.getLogger(name).setLevel(level)
    _original_levels.clear()
    loggers = {name: logging.getLogger(name) for outbox in _outboxes for name in outbox.levels}
    before = {name: logger.getEffectiveLevel() for name, logger in loggers.items()}
    for name, logger in loggers.items():
        _original_levels[name] = logger.level
        wanted = min(level_of(name, outbox.levels) for outbox in _outboxes)
        logger.setLevel(max(1, min(wanted, before[name])))

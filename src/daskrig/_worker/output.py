"""What is written to a worker's file descriptors 1 and 2, as by a subprocess or a C library.

    the worker                 the launcher                        shared memory
    descriptors 1, 2 --pipe--> `Pipes.move`: masks it, logs it --> a ring for each
    `Reader`: forwards it, and quotes its end in a failure    <--

The launcher empties the pipes, since the worker can't while an item holds the GIL, or after a
crash. Files in their place would lose their content to each `> /dev/stderr`.
"""

import ctypes
import fcntl
import logging
import mmap
import os
import pickle
import select
import sys
import termios
import textwrap
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from daskrig._system import secrets
from daskrig._system.files import quotable
from daskrig._worker.leaks import LOOK_SECONDS
from daskrig._worker.marker import DOOMED, Marker

_RING_BYTES = 2**20  # What the worker has not read by then is only in the log.
_SECRETS_BYTES = 4 * 2**20  # Pages that are never touched cost nothing.
_PIECE_BYTES = 64 * 1024
_QUOTED_LINES = 15
_QUOTED_CHARACTERS = 2000
_LAUNCHER_SECONDS = 2.0  # for which a worker waits for it
# The numbers of a stream.
_MOVED = 0  # bytes
_MOVES = 1  # begun and ended, so it is odd while bytes are neither in the pipe nor in the ring
_MARK = 2  # where the running item's output begins


class _Stream:
    def __init__(self, name: str) -> None:
        self.name = name
        self.numbers = memoryview(mmap.mmap(-1, 24)).cast("q")
        self.unlogged = b""  # a line's start, since half of a secret can't be recognised
        self._ring = mmap.mmap(-1, _RING_BYTES)
        self.read_end, self.write_end = os.pipe()
        os.set_blocking(self.read_end, False)

    def add(self, data: bytes) -> None:
        at = self.numbers[_MOVED] % _RING_BYTES
        first = min(len(data), _RING_BYTES - at)
        self._ring[at : at + first] = data[:first]
        self._ring[: len(data) - first] = data[first:]
        self.numbers[_MOVED] += len(data)

    def between(self, start: int, stop: int) -> bytes:
        at = start % _RING_BYTES
        data = self._ring[at : at + stop - start]
        return data + self._ring[: stop - start - len(data)]

    def close(self) -> None:
        os.close(self.read_end)
        os.close(self.write_end)
        self._ring.close()

    def written(self) -> int:
        """In the worker: the bytes so far, with those that are still in the pipe."""
        for _ in _patiently():
            moves = self.numbers[_MOVES]
            try:
                waiting = fcntl.ioctl(self.read_end, termios.FIONREAD, b"\0\0\0\0")
            except OSError:  # An item has closed it.
                break
            total = self.numbers[_MOVED] + int.from_bytes(waiting, sys.byteorder)
            if moves == self.numbers[_MOVES] and not moves % 2:
                return total
        return self.numbers[_MOVED]


class Pipes:
    """One worker's, made before it is forked. The methods are for the launcher."""

    def __init__(self, log: str) -> None:
        self.streams = (_Stream("stdout"), _Stream("stderr"))
        self.secrets = mmap.mmap(-1, _SECRETS_BYTES)  # the worker's: a length, and a pickle
        self._last_move = 0.0
        try:
            self.log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError:  # without the run folder, output goes where the launcher's does
            self.log = os.dup(1)

    @property
    def descriptors(self) -> list[int]:
        """To wait for. The launcher keeps the other ends open too, so none is ever at its end."""
        return [stream.read_end for stream in self.streams]

    def move(self) -> bool:
        """Take a piece from each pipe. Returns whether there was any."""
        has_moved = False
        for stream in self.streams:
            stream.numbers[_MOVES] += 1
            with suppress(BlockingIOError):
                data = os.read(stream.read_end, _PIECE_BYTES)
                has_moved = True
                text = stream.unlogged + data
                end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
                end = len(text) if len(text) - end > 16 * _PIECE_BYTES else end
                self._write_log(text[:end])
                stream.unlogged = text[end:]
                stream.add(data)
                self._last_move = time.monotonic()
            stream.numbers[_MOVES] += 1
        return has_moved

    def log_unfinished_lines(self, after_seconds: float = 1.0) -> None:
        for stream in self.streams:
            if stream.unlogged and time.monotonic() >= self._last_move + after_seconds:
                self._write_log(stream.unlogged)
                stream.unlogged = b""

    def last_words(self) -> str:
        """Once the worker has ended: the end of what its last item wrote."""
        for _ in range(32):  # A process that has escaped the kill may never stop.
            if not self.move():
                break
        self.log_unfinished_lines(after_seconds=0)
        with self._masking():
            return _quote(self.streams, [stream.numbers[_MARK] for stream in self.streams])

    def close(self) -> None:
        os.close(self.log)
        self.secrets.close()
        for stream in self.streams:
            stream.close()

    def _write_log(self, data: bytes) -> None:
        if data:
            with self._masking(), suppress(OSError):  # a full disk must not stop the item
                text = secrets.scrubbed(data.decode(errors="surrogateescape"))
                os.write(self.log, text.encode(errors="surrogateescape"))

    @contextmanager
    def _masking(self) -> Iterator[None]:
        """Only for a moment, or the next worker to be forked would have this one's secrets."""
        if size := int.from_bytes(self.secrets[:4]):
            with suppress(Exception):  # They are being replaced.
                secrets.hide(self, pickle.loads(self.secrets[4 : 4 + size]), tell=False)
        try:
            yield
        finally:
            secrets.forget(self)


class Reader:
    """The worker's side. Any thread may call."""

    def __init__(self, pipes: Pipes, marker: Marker) -> None:
        # Gets a stream's name, its new bytes, and the number of those before them that were lost.
        self.listener: Callable[[str, bytes, int], None] | None = None
        self.on_mark: Callable[[], None] = lambda: None
        self._pipes = pipes
        self._header = marker.header
        self._streams = pipes.streams
        self._pid = os.getpid()
        self._forwarded = [0, 0]
        self._lock = threading.RLock()
        self._marks = threading.local()
        self._busy_until = 0.0
        self._shared_secrets: Sequence[str] = ()
        self._poller = select.poll()
        for descriptor in pipes.descriptors:
            self._poller.register(descriptor, select.POLLIN)
        self._flush_c = _buffer_c_by_lines()

    def mark(self, now: float) -> float:
        """An item begins. Returns when to call again: short items that are silent can't wait."""
        self._flush()
        self._marks.at = marks = self._written()
        for stream, mark in zip(self._streams, marks, strict=True):
            # The signals of a kill may end the item that it is for, whose output is still needed.
            if stream.numbers[_MARK] != mark and not self._header[DOOMED]:
                stream.numbers[_MARK] = mark
                self._busy_until = now + 10
                self.forward(flush=False)
        self.on_mark()
        return now if now < self._busy_until else now + LOOK_SECONDS

    def quote(self) -> str:
        """The end of what has been written since this thread's last `mark`."""
        self.forward()
        text = _quote(self._streams, self._marks.at)
        self.mark(time.monotonic())
        return text

    def forward(self, flush: bool = True) -> None:
        """Give the listener all that has been written so far."""
        if flush:
            self._flush()
        if os.getpid() != self._pid:
            return
        with self._lock:  # Another thread may have counted bytes that it is still handing on.
            if (written := self._written()) == self._forwarded:
                return
        for number, stream in enumerate(self._streams):
            for _ in _patiently():
                if stream.numbers[_MOVED] >= written[number]:
                    break
            with self._lock:
                stop = stream.numbers[_MOVED]
                # The launcher may be writing over the oldest part.
                start = max(self._forwarded[number], stop - _RING_BYTES // 2)
                lost = start - self._forwarded[number]
                self._forwarded[number] = stop
                if self.listener and stop > start:
                    self.listener(stream.name, stream.between(start, stop), lost)

    def share_secrets(self) -> None:
        if (hidden := secrets.hidden()) is not self._shared_secrets:
            self._shared_secrets = hidden
            # If need be, without the longest: a secret file's lines are among the others.
            while len(data := pickle.dumps(hidden)) > _SECRETS_BYTES - 4:
                hidden = hidden[1 + len(hidden) // 100 :]
            self._pipes.secrets[: 4 + len(data)] = len(data).to_bytes(4) + data

    def keep_forwarding(self) -> None:
        while True:
            time.sleep(0.2)
            if [stream.numbers[_MOVED] for stream in self._streams] != self._forwarded:
                self.forward()

    def _written(self) -> list[int]:
        """Mostly the pipes are empty, and one system call shows that."""
        out, err = self._streams
        try:
            # In this order, the order in which bytes pass, none can be missed.
            if not (self._poller.poll(0) or out.numbers[_MOVES] % 2 or err.numbers[_MOVES] % 2):
                return [out.numbers[_MOVED], err.numbers[_MOVED]]
        except RuntimeError:  # Another thread is polling.
            pass
        return [out.written(), err.written()]

    def _flush(self) -> None:
        self._flush_c()
        try:
            sys.__stdout__.flush()  # type: ignore[union-attr]
        except Exception:  # An item may have closed it.
            return


class _Printed:
    """Python's own stream. `_forwarding` sends on what it is given, so it bypasses the pipe."""

    def __init__(self, stream: Any, log: int) -> None:
        self._stream = stream
        self._log = open(log, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        self._place = self._destination()

    def write(self, text: str) -> int:
        # Nothing forwards a forked child's, and an item may have redirected the descriptor.
        is_ours = self._destination() == self._place
        return (self._log if is_ours else self._stream).write(text)

    def flush(self) -> None:
        self._log.flush()
        self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _destination(self) -> tuple[int, int]:
        return os.getpid(), os.fstat(self._stream.fileno()).st_ino


reader: Reader | None = None  # in a worker that daskrig has started


def install(pipes: Pipes, marker: Marker) -> None:
    """In a worker that has just been forked."""
    global reader
    for number, stream in enumerate(pipes.streams, 1):
        os.dup2(stream.write_end, number)
        os.close(stream.write_end)
        original = getattr(sys, stream.name)
        original.reconfigure(line_buffering=True)
        setattr(sys, stream.name, printed := _Printed(original, pipes.log))
        for handler in logging.getLogger("distributed").handlers + logging.root.handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is original:
                handler.setStream(printed)
    reader = Reader(pipes, marker)
    threading.Thread(target=reader.keep_forwarding, name="daskrig-output", daemon=True).start()


def _buffer_c_by_lines() -> Callable[[], object]:
    """As on a terminal, or a crash would take the last lines with it. Returns what flushes."""
    try:
        libc = ctypes.CDLL(None)
        stdout = ctypes.c_void_p.in_dll(libc, "__stdoutp" if sys.platform == "darwin" else "stdout")
    except (OSError, ValueError):
        return bool
    # glibc resets a stream that is in use only if it is given a buffer, which must last.
    buffer = ctypes.create_string_buffer(8192)
    libc.setvbuf(stdout, buffer, 1, ctypes.c_size_t(len(buffer)))
    flush = partial(libc.fflush, stdout)
    vars(flush)["buffer"] = buffer
    return flush


def _patiently() -> Iterator[None]:
    yield
    deadline = time.monotonic() + _LAUNCHER_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.00005)
        yield


def _quote(streams: Sequence[_Stream], marks: Sequence[int]) -> str:
    parts = []
    for stream, mark in zip(streams, marks, strict=True):
        stop = stream.numbers[_MOVED]
        data = stream.between(min(stop, max(mark, stop - _PIECE_BYTES)), stop)
        # Masked before it is cut. Of a line that redraws itself, the last state is kept.
        lines = secrets.scrubbed(data.decode(errors="replace")).rstrip().split("\n")
        shown = [line.rstrip("\r").rpartition("\r")[2] for line in lines[-_QUOTED_LINES:]]
        if text := quotable("\n".join(shown))[-_QUOTED_CHARACTERS:]:
            parts.append(f"Its output on {stream.name} ends:\n{textwrap.indent(text, '  ')}")
    return "\n".join(parts)

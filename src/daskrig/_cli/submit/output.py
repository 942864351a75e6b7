"""Log a submitted command's output, masked as a worker's is.

The command's clusters tell their secrets through a named pipe, so that none reaches a disk. They
stay masked after a cluster has closed, since that is when an uncaught error is printed.
"""

import json
import os
import select
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from daskrig._system import secrets

_PIECE_BYTES = 64 * 1024
_LONGEST_LINE = 2**20
_LINE_SECONDS = 1.0  # of silence, before an unfinished line is logged


class MaskedOutput:
    def __init__(self, private: Path) -> None:
        self._temporary = ""
        self.secrets_path = str(private / f"secrets-{os.urandom(4).hex()}")
        try:
            os.mkfifo(self.secrets_path, 0o600)
        except OSError:  # Not every shared file system has named pipes.
            self._temporary = tempfile.mkdtemp(prefix="daskrig-")
            self.secrets_path = os.path.join(self._temporary, "secrets")
            os.mkfifo(self.secrets_path, 0o600)
        self._secrets = os.open(self.secrets_path, os.O_RDWR | os.O_NONBLOCK)
        self._read_end, self.write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        self._unheard = b""
        self._unlogged = b""  # a line's start, since half of a secret can't be recognised
        self._last_move = 0.0
        self._lock = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._run, name="daskrig-command-output", daemon=True).start()

    def flush(self) -> None:
        """Log what has been written so far."""
        with self._lock:
            for _ in range(32):  # A process that has escaped the kill may never stop.
                if not self._move():
                    break
            if self._unlogged:
                self._log(self._unlogged + b"\n")
                self._unlogged = b""

    def close(self) -> None:
        self.flush()
        if self._temporary:
            shutil.rmtree(self._temporary, ignore_errors=True)

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._read_end, select.POLLIN)
        poller.register(self._secrets, select.POLLIN)
        while True:
            poller.poll(1000 * _LINE_SECONDS)
            with self._lock:
                if not self._move() and time.monotonic() > self._last_move + _LINE_SECONDS:
                    self._log(self._unlogged)
                    self._unlogged = b""

    def _move(self) -> bool:
        data = _read(self._read_end)
        # In this order: a secret is told before anything can print it.
        while told := _read(self._secrets):
            *lines, self._unheard = (self._unheard + told).split(b"\n")
            values = []
            for line in lines:
                with suppress(ValueError):
                    values.append(json.loads(line))
            secrets.hide(self, values, tell=False)
        if data:
            text = self._unlogged + data
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
            end = len(text) if len(text) - end > _LONGEST_LINE else end
            self._log(text[:end])
            self._unlogged = text[end:]
            self._last_move = time.monotonic()
        return bool(data)

    def _log(self, data: bytes) -> None:
        text = secrets.scrubbed(data.decode(errors="surrogateescape"))
        data = text.encode(errors="surrogateescape")
        with suppress(OSError):  # A full disk must not stop the command.
            while data:
                data = data[os.write(1, data) :]


def _read(descriptor: int) -> bytes:
    with suppress(BlockingIOError):
        return os.read(descriptor, _PIECE_BYTES)
    return b""

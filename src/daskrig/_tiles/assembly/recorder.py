"""Noting finished tiles in a checkpoint, never before their data is on the disk."""

import contextlib
import threading
from collections.abc import Callable

from daskrig._checkpoint import Store

PAUSE_SECONDS = 0.2
MOST_PENDING_BYTES = 32 << 20


class Recorder:
    """Adds tiles to a checkpoint after `flush` has put their data on the disk.

    It has its own thread, so that many tiles share a flush, and none waits for the next to finish.
    """

    def __init__(self, checkpoint: Store, flush: Callable[[], None]) -> None:
        self._checkpoint = checkpoint
        self._flush = flush
        self._pending: dict[bytes, bytes] = {}
        self._pending_bytes = 0
        self._error: Exception | None = None
        self._changing = threading.Lock()
        self._saving = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="daskrig-tile-recorder", daemon=True)
        self._thread.start()

    def add(self, key: bytes, payload: bytes) -> None:
        if self._error is not None:
            raise self._error
        with self._changing:
            self._pending[key] = payload
            self._pending_bytes += len(payload)
        if self._pending_bytes > MOST_PENDING_BYTES:
            self.save()

    def save(self) -> None:
        with self._saving:
            # After a failed flush, a second one may succeed although the data is gone.
            if self._error is not None:
                raise self._error
            with self._changing:
                records = self._pending
                self._pending = {}
                self._pending_bytes = 0
            try:
                if records:
                    self._flush()
                    self._checkpoint.add(list(records), list(records.values()))
            except Exception as error:
                self._error = error
                raise

    def close(self) -> None:
        """Save what can be saved. Call `save` first to hear of a failure."""
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        with contextlib.suppress(Exception):  # `add` and `save` raise it on the caller's thread.
            while not self._closed.wait(PAUSE_SECONDS):
                self.save()
            self.save()

"""A few shared numbers in which a worker notes what it is running.

Its parent reads them without the worker's help: while an item holds the GIL, and after a crash.
"""

import mmap
import time

from daskrig._events import Running

# The header.
DRAINING = 0  # 0, or why the worker is to take no more items
HELD = 1  # bytes of Dask results
DOOMED = 2  # it is being killed, by signals that may cut an item's waits short
CLOSING = 3  # Dask is closing it in good order; noted only for a nanny
STEPS = 4  # of setup, that are running
STOP_AT = 5  # when `time_left` reaches 0; 0 for never
LOOKED = 6  # when an item last called it
TASKS = 7  # it has tasks or results of Dask's own
ASKED = 1.0  # values of DRAINING
FULL = 2.0
STALE = 3.0
TERMINATED = 4.0

# One slot for each thread.
BATCH = 0  # 0 when idle
POSITION = 1
STARTED = 2  # on the monotonic clock, which a machine's processes share
TIMEOUT = 3  # 0 for none
WITHHELD = -1  # a POSITION: its batch has ended in a doomed worker
COMBINING = -2  # less an item's position: a reduction's `combine` runs, after that item

SAVE_SECONDS = 20.0  # after SIGTERM, for an item that watches its time

_HEADER = 8
_WIDTH = 4


class Marker:
    """Shared with forked children, or through the file `fd`, which has `Marker.size` bytes."""

    def __init__(self, threads: int, fd: int = -1) -> None:
        numbers = memoryview(mmap.mmap(fd, self.size(threads))).cast("d")
        self.header = numbers[:_HEADER]
        self.slots = [numbers[at : at + _WIDTH] for at in range(_HEADER, len(numbers), _WIDTH)]

    @staticmethod
    def size(threads: int) -> int:
        return 8 * (_HEADER + _WIDTH * threads)

    def is_watching_time(self) -> bool:
        """Whether a running item has called `time_left` so lately that it may soon do so again."""
        now = time.monotonic()
        since = now - self.header[LOOKED]
        return any(since < min(item.seconds, SAVE_SECONDS) for item in self.running())

    def note_sigterm(self) -> None:
        """Its item may save its state, but not succeed: its child processes got the signal too."""
        self.header[STOP_AT] = time.monotonic()
        self.header[DOOMED] = 1
        self.header[DRAINING] = TERMINATED

    def only_withholds(self) -> bool:
        return {item.position for item in self.running()} == {WITHHELD}

    def running(self) -> tuple[Running, ...]:
        now = time.monotonic()
        rows = [slot.tolist() for slot in self.slots]
        return tuple(
            Running(int(batch), int(position), now - started, 0 < timeout < now - started)
            for batch, position, started, timeout in rows
            if batch
        )

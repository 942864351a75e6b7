"""The time for deadlines that several parts of a driver share."""

import time

_OFFSET = time.time() - time.monotonic()


def now() -> float:
    """Seconds since the epoch, which don't jump when the system's clock is set."""
    return _OFFSET + time.monotonic()

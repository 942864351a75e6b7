"""Wait for something that sends no news of itself, by looking again and again."""

import time
from collections.abc import Iterator


def polls(seconds: float, pause: float, longest: float = 0.0) -> Iterator[float]:
    """Yield the time waited so far: at once, and after each pause, until `seconds` have passed.

    With `longest`, the pause grows to that.
    """
    start = time.monotonic()
    while True:
        yield (waited := time.monotonic() - start)
        if waited >= seconds:
            return
        time.sleep(pause)
        pause = min(1.5 * pause, longest or pause)

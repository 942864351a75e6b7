"""Wait for setup on the caller's thread. Under `debug`, that thread also runs the steps."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from daskrig._system.condition import Condition


class Waiter:
    """`until` and `running_steps` are for the caller's thread, and the rest for any other."""

    def __init__(self) -> None:
        self.changed = Condition()  # It also guards whatever `is_over` looks at.
        self._steps: list[Callable[[], None]] = []
        self._callers = 0

    def wake(self, *_: object) -> None:
        with self.changed:
            self.changed.notify_all()

    def run(self, step: Callable[[], None]) -> None:
        """Run a step on the thread that waits for it, if any does, so that `breakpoint()` works."""
        with self.changed:
            if self._callers:
                self._steps.append(step)
                self.changed.notify_all()
            else:
                threading.Thread(target=step, name="daskrig-setup", daemon=True).start()

    @contextmanager
    def running_steps(self) -> Iterator[None]:
        with self.changed:
            self._callers += 1
        try:
            yield
        finally:
            with self.changed:
                self._callers -= 1
                left_over = self._steps
                self._steps = []
            # One may have been queued after the last look, and somebody must run it.
            for step in left_over:
                self.run(step)

    def until(self, is_over: Callable[[], bool]) -> Iterator[float]:
        """Yield the seconds so far, at least twice a second, so that the caller can give up."""
        began = time.monotonic()
        while True:
            with self.changed:
                if not self._steps and not is_over():
                    self.changed.wait(0.5)
                step = self._steps.pop(0) if self._steps else None
                if not step and is_over():
                    return
            if step:
                step()
                began = time.monotonic()
            else:
                yield time.monotonic() - began

"""Which batches may run at the same time, on a worker with several threads.

Modules, the environment and the current folder belong to the whole process. So a batch waits for
those that need other values there. Every later batch waits behind it, or it could wait for ever.
"""

import threading
from collections.abc import Callable
from typing import Any

from daskrig._system.condition import Condition

turn = threading.Lock()  # held by the one thread that is waiting or loading
changed = Condition()  # guards the next
running: list[tuple[int, Any]] = []  # each batch's thread, and its `LoadedSnapshot`


def others() -> list[Any]:
    this_thread = threading.get_ident()
    return [snapshot for thread, snapshot in running.copy() if thread != this_thread]


def wait_for(is_compatible: Callable[[Any], bool]) -> None:
    """Wait until all other batches are. None can begin meanwhile, since it is this one's turn."""
    if running:
        with changed:
            changed.wait_for(lambda: all(map(is_compatible, others())))

"""Let a worker sleep while it has no task of Dask's own.

Dask's periodic callbacks spill results, look for lost ones, and tell the scheduler of both. They
take about 0.5% of a core, and our batches need none of them.
"""

import asyncio
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from distributed import Worker, WorkerPlugin

from daskrig._dask import internals, periodic
from daskrig._worker.batch import KEY_PREFIX
from daskrig._worker.marker import HELD, TASKS, Marker

_LOOK_SECONDS = 0.5
_HEARTBEAT_SECONDS = 30.0  # at rest, so that the scheduler's figures don't grow too old


class Rest(WorkerPlugin):
    """Everything here is on the worker's event loop."""

    def __init__(self, worker: Worker, marker: Marker, parent: Connection) -> None:
        self._worker = worker
        self._header = marker.header
        self._parent = parent
        self._wanted = asyncio.Event()
        self._announced = 0.0

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        if not str(key).startswith(KEY_PREFIX):
            self._header[TASKS] = 1
            self._wanted.set()
        if finish == "executing" and time.monotonic() - self._announced > _LOOK_SECONDS:
            self._announced = time.monotonic()
            with suppress(OSError):
                self._parent.send(("busy",))  # The launcher seldom looks at an idle worker.

    async def run(self, may_rest: bool) -> None:
        worker = self._worker
        while True:
            self._header[HELD] = internals.held_bytes(worker)
            self._header[TASKS] = periodic.has_tasks(worker, except_prefix=KEY_PREFIX)
            if may_rest and not self._header[TASKS]:
                await self._rest()
            await asyncio.sleep(_LOOK_SECONDS)

    async def _rest(self) -> None:
        self._wanted.clear()
        with periodic.suspended(self._worker):
            while not self._wanted.is_set():
                try:
                    await asyncio.wait_for(self._wanted.wait(), _HEARTBEAT_SECONDS)
                except TimeoutError:
                    await periodic.send_heartbeat(self._worker)

"""In a worker that daskrig did not start: note the running items, for its nanny to read."""

import faulthandler
import os
import signal
import socket
import tempfile
from contextlib import suppress

from distributed import Worker, WorkerPlugin

from daskrig._dask import internals
from daskrig._dask.check import check_object
from daskrig._snapshot.worker import modules
from daskrig._worker import batch, runner
from daskrig._worker.batch_protocol import OPERATION
from daskrig._worker.marker import CLOSING, Marker
from daskrig._worker.monitor import record_stacks

CODE_PLUGIN = "daskrig-code"
_GUARD_PLUGIN = "daskrig-guard"

_keys: dict[str, str] = {}  # of the last installation, by address: workers may share a process


async def install(key: str, threads: int, dask_worker: Worker) -> list[str]:
    """Return the host's name, then the paths of the marker and the stack file, given a nanny."""
    check_object(dask_worker)
    _keys[dask_worker.address] = key
    runner.listen(dask_worker)
    if not dask_worker.nanny:
        return [socket.gethostname()]
    modules.install()
    guard = _Guard(threads)
    await internals.add_plugin(dask_worker, _GUARD_PLUGIN, guard)
    return [socket.gethostname(), *guard.paths]


async def leave(key: str, dask_worker: Worker) -> None:
    if _keys.get(dask_worker.address, key) != key:
        return  # The next driver has installed its own meanwhile.
    internals.remove_operations(dask_worker, OPERATION)
    for name in (_GUARD_PLUGIN, CODE_PLUGIN):
        await internals.remove_plugin(dask_worker, name)


class _Guard(WorkerPlugin):
    def __init__(self, threads: int) -> None:
        marker_fd, marker_path = tempfile.mkstemp(prefix="daskrig-marker-")
        os.write(marker_fd, bytes(Marker.size(threads)))
        self._marker = Marker(threads, marker_fd)
        os.close(marker_fd)
        self._stack_fd, stack_path = tempfile.mkstemp(prefix="daskrig-stack-")
        self.paths = (marker_path, stack_path)

    def setup(self, worker: Worker) -> None:
        self._exit = os._exit
        self._had_faulthandler = faulthandler.is_enabled()
        batch.guard = batch.Guard(self._marker)
        record_stacks(self._stack_fd)
        faulthandler.register(signal.SIGTERM, self._stack_fd, chain=True)  # a nanny's memory kill

    def teardown(self, worker: Worker) -> None:
        if worker.status.name == "closing":
            self._marker.header[CLOSING] = 1
        batch.guard = None
        os._exit = self._exit
        faulthandler.unregister(signal.SIGTERM)
        faulthandler.unregister(signal.SIGURG)
        faulthandler.disable()
        if self._had_faulthandler:
            faulthandler.enable(2)
        os.close(self._stack_fd)
        for path in self.paths:
            with suppress(OSError):
                os.unlink(path)

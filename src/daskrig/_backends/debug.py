"""The `debug` back end: one Dask worker in the driver, whose items run on the calling thread."""

import os
import shutil
import socket
import tempfile
from contextlib import AbstractContextManager, suppress

import dask.config
from distributed import Worker

from daskrig._backend import Backend
from daskrig._backends.embedded.scheduler import EmbeddedScheduler
from daskrig._dask import internals
from daskrig._events import Notice, Scaled, WorkerEnded, WorkerReady, WorkerStarted
from daskrig._spec.spec import resolution_of
from daskrig._worker.child import security

_NAME = "debug"


class DebugBackend(Backend):
    hub: EmbeddedScheduler | None = None
    worker: Worker | None = None
    _scratch = ""

    def start(self) -> None:
        if resolution_of(self.spec).origins["memory"] != "default":
            self.bus.emit(
                Notice("`memory` is ignored under `debug`, where items run in the driver.")
            )
        self.hub = hub = EmbeddedScheduler(self.spec, self.bus, self.run_dir)
        hub.start("127.0.0.1")
        self.client, self.dashboard = hub.client, hub.dashboard
        self._scratch = tempfile.mkdtemp(prefix="daskrig-")
        address = hub.thread.run(self._start_worker(hub))
        host, pid = socket.gethostname(), os.getpid()
        self.bus.emit(Scaled(1))
        self.bus.emit(WorkerStarted(_NAME, "", host, pid))
        self.bus.emit(WorkerReady(_NAME, address, host, pid, 1, guarded=False, replaceable=False))

    def scale(self, workers: int | tuple[int, int]) -> None:
        """There is always one worker."""

    def as_worker(self) -> AbstractContextManager[None]:
        assert self.worker is not None
        return internals.acting_as(self.worker)

    def close(self) -> None:
        if self.hub is None:
            return
        self.hub.close_client()
        if self.worker is not None:
            with suppress(TimeoutError):
                self.hub.thread.run(self.worker.close(timeout=1), 10)
            internals.forget_log_handler(self.worker)
            self.bus.emit(WorkerEnded(_NAME, "retired", "the cluster closed", ()))
        self.hub.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    async def _start_worker(self, hub: EmbeddedScheduler) -> str:
        with dask.config.set(distributed=hub.config["distributed"]):
            self.worker = internals.QuietWorker(
                hub.scheduler.address,
                name=_NAME,
                nthreads=1,
                memory_limit=0,
                resources=dict(self.spec.resources) or None,
                local_directory=self._scratch,
                security=security(hub.key_file),
                protocol=hub.scheduler.address.partition(":")[0],
                host="127.0.0.1",
            )
            await self.worker
        internals.stop_watching_garbage_collection()
        return self.worker.address

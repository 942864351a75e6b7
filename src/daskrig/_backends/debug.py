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
from daskrig._spec.spec import pool_specs, resolution_of
from daskrig._worker.network import security

_NAME = "debug"


class DebugBackend(Backend):
    embedded: EmbeddedScheduler
    worker: Worker

    def start(self) -> None:
        if resolution_of(self.spec).origins["memory"] != "default":
            self.bus.emit(
                Notice("`memory` is ignored under `debug`, where items run in the driver.")
            )
        scratch = tempfile.mkdtemp(prefix="daskrig-")
        self._undo.callback(shutil.rmtree, scratch, ignore_errors=True)
        self.embedded = embedded = EmbeddedScheduler(self.spec, self.bus, self.run_dir)
        self._undo.callback(embedded.close)
        embedded.start("127.0.0.1")
        self.client = embedded.open_client()
        self.dashboard = embedded.dashboard
        address = embedded.thread.run(self._start_worker(embedded, scratch))
        host = socket.gethostname()
        pid = os.getpid()
        self.bus.emit(Scaled(1))
        self.bus.emit(WorkerStarted(_NAME, "", host, pid))
        self.bus.emit(WorkerReady(_NAME, address, host, pid, 1, guarded=False, replaceable=False))

    def scale(self, workers: int | tuple[int, int]) -> None:
        """There is always one worker."""

    def as_worker(self) -> AbstractContextManager[None]:
        return internals.acting_as(self.worker)

    def _close_worker(self) -> None:
        self.embedded.close_client()
        with suppress(TimeoutError):
            self.embedded.thread.run(self.worker.close(timeout=1), 10)
        internals.forget_log_handler(self.worker)
        self.bus.emit(WorkerEnded(_NAME, "retired", "the cluster closed", ()))

    async def _start_worker(self, embedded: EmbeddedScheduler, scratch: str) -> str:
        resources: dict[str, float] = {}
        for name, pool in pool_specs(self.spec).items():  # it runs every pool's graphs too
            resources |= {name: 1, **pool.resources}
        resources |= self.spec.resources
        with dask.config.set(distributed=embedded.config["distributed"]):
            self.worker = internals.QuietWorker(
                embedded.scheduler.address,
                name=_NAME,
                nthreads=1,
                memory_limit=0,
                resources=resources or None,
                local_directory=scratch,
                security=security(embedded.key_file),
                protocol=embedded.scheduler.address.partition(":")[0],
                host="127.0.0.1",
            )
            self._undo.callback(self._close_worker)
            await self.worker
        internals.stop_watching_garbage_collection()
        return self.worker.address

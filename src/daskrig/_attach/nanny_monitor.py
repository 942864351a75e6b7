"""In a nanny that daskrig did not start: watch its worker as a launcher would.

The scheduler calls these functions, on the nanny's event loop. Events go back as pickles.
"""

import asyncio
import dataclasses
import os
import pickle
import time

from distributed import Nanny

from daskrig._dask import internals
from daskrig._dask.check import check_object
from daskrig._events import WorkerEnded, WorkerSampled
from daskrig._system import processes
from daskrig._units import size_text
from daskrig._worker.marker import ASKED, CLOSING, DRAINING, Marker
from daskrig._worker.monitor import WorkerMonitor

_TICK = 0.05
_FORGOTTEN_SECONDS = 300  # with no word from the scheduler

_monitors: dict[str, "_NannyMonitor"] = {}  # several nannies may share a process


async def start(
    key: str, name: str, pid: int, threads: int, paths: list[str], dask_worker: Nanny
) -> int:
    """Begin to watch. Returns the memory limit that is enforced."""
    check_object(dask_worker)
    if key not in _monitors:
        _monitors[key] = _NannyMonitor(key, name, pid, threads, paths, dask_worker)
    return _monitors[key].limit


async def report(key: str, seconds: float) -> bytes:
    """The worker's end as soon as it comes, or else a sample after `seconds`."""
    monitor = _monitors[key]
    monitor.asked = time.monotonic()
    await asyncio.wait([monitor.ended], timeout=seconds)
    return pickle.dumps(monitor.ended.result() if monitor.ended.done() else monitor.sample())


def drain(key: str) -> None:
    _monitors[key].worker.marker.header[DRAINING] = ASKED


def kill(key: str, reason: str) -> None:
    if not (monitor := _monitors[key]).ended.done():
        monitor.worker.kill("recycled", reason)


def stop(key: str) -> None:
    """Stop watching."""
    if monitor := _monitors.pop(key, None):
        monitor.task.cancel()


class _NannyMonitor:
    def __init__(
        self, key: str, name: str, pid: int, threads: int, paths: list[str], nanny: Nanny
    ) -> None:
        self._key = key
        self._nanny = nanny
        self._exit_code = internals.exit_code_reader(nanny, pid)
        self.limit = internals.enforced_memory(nanny)
        with open(paths[0], "r+b") as file:
            marker = Marker(threads, file.fileno())
        stack_fd = os.open(paths[1], os.O_RDONLY)
        # Both processes have them open now, so not even a SIGKILL leaves a file behind.
        for path in paths:
            os.unlink(path)
        self.worker = WorkerMonitor(name, pid, marker, stack_fd, self.limit)
        self.asked = time.monotonic()
        self.ended: asyncio.Future[WorkerEnded] = asyncio.Future()
        self.task = asyncio.create_task(self._watch())
        self.task.add_done_callback(lambda _: os.close(stack_fd))

    def sample(self) -> WorkerSampled:
        sample = self.worker.sample()
        if sample.running:
            return sample
        memory = processes.memory_of(self.worker.pid)
        return dataclasses.replace(sample, memory=memory, peak=max(memory, sample.peak))

    async def _watch(self) -> None:
        while (code := self._exit_code()) is None:
            if time.monotonic() - self.asked > _FORGOTTEN_SECONDS:
                stop(self._key)
            elif self.worker.marker.running():  # other people's tasks are the nanny's business
                self.worker.check()
            await asyncio.sleep(_TICK)
        self.ended.set_result(self._explain(self.worker.ended(code)))

    def _explain(self, ended: WorkerEnded) -> WorkerEnded:
        if ended.cause not in ("crash", "killed"):
            return ended
        if internals.was_killed_for_memory(self._nanny, self.worker.pid):
            detail = (
                f"the limit is {size_text(self.limit)}, and the peak seen was "
                f"{size_text(ended.peak)} when Dask's nanny killed it"
            )
            return dataclasses.replace(ended, cause="memory", detail=detail)
        if self.worker.marker.header[CLOSING]:
            return dataclasses.replace(ended, cause="retired", detail="Dask closed it")
        return ended

"""Let a worker leave its scheduler without losing Dask's results."""

import asyncio
import time
from functools import partial

from distributed import Scheduler, Worker

from daskrig._dask import internals

_OPERATION = "daskrig_leave"
_TRIES = 20
_RETRY_SECONDS = 0.5


async def leave(worker: Worker) -> None:
    """On a paused worker. Its replacement, which is starting, may be the only one to take over."""
    address = worker.address
    for _ in range(_TRIES):
        if worker.data:
            await worker.scheduler.retire_workers(
                workers=[address], close_workers=False, remove=False, stimulus_id=_stimulus()
            )
        if await internals.operation(worker, _OPERATION)(address=address):
            return
        internals.pause(worker)
        await asyncio.sleep(_RETRY_SECONDS)
    await internals.operation(worker, _OPERATION)(address=address, force=True)


def serve(scheduler: Scheduler) -> None:
    internals.add_operation(scheduler, _OPERATION, partial(_remove_if_safe, scheduler=scheduler))


async def _remove_if_safe(scheduler: Scheduler, address: str, force: bool = False) -> bool:
    """Dask lets a worker retire once any second copy exists, even on one that is retiring too.

    Nothing is awaited between the look and the removal, so no other worker can count on this one.
    """
    if (worker := scheduler.workers.get(address)) is None:
        return True
    staying = scheduler.running
    is_safe = all(
        any(other is not worker and other in staying for other in task.who_has or ())
        for task in worker.has_what
    )
    if is_safe or force:
        # Leaving properly keeps Dask from holding this exit against the tasks queued there.
        await scheduler.remove_worker(address, expected=True, close=False, stimulus_id=_stimulus())
    return is_safe


def _stimulus() -> str:
    return f"drain-{time.time()}"

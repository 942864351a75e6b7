"""What Dask does periodically on a worker. Everything here is for that worker's event loop."""

from collections.abc import Iterator
from contextlib import contextmanager

from distributed import Worker

from daskrig._dask.internals import is_closing

# Those of users' plugins, and "keep-alive", are never stopped.
_FOR_TASKS = "find-missing heartbeat memory_monitor monitor shift_counters tick ticks"


def has_tasks(worker: Worker, except_prefix: str) -> bool:
    return any(not str(key).startswith(except_prefix) for key in worker.state.tasks)


@contextmanager
def suspended(worker: Worker) -> Iterator[None]:
    for name in worker.periodic_callbacks.keys() & _FOR_TASKS.split():
        worker.periodic_callbacks[name].stop()
    try:
        yield
    finally:
        if not is_closing(worker):
            worker.start_periodic_callbacks()


async def send_heartbeat(worker: Worker) -> None:
    worker.monitor.update()
    await worker.heartbeat()

"""Every use of Dask's private or undocumented names.

`tests/test_private_dask.py` fails when a release of Dask changes one of them.
"""

import asyncio
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import distributed.gc
import distributed.worker
from distributed import Client, Future, Scheduler, Worker
from distributed.core import Status, clean_exception
from distributed.protocol.pickle import dumps


class QuietScheduler(Scheduler):
    """A scheduler with no HTTP port. Dask's opens one even with its dashboard off."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass


class QuietWorker(Worker):
    """A worker with no HTTP port."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass


def send_at_once(node: Client | Worker | Scheduler) -> None:
    """Stop holding messages back. Dask waits up to 10 ms at each hop, to send several together."""
    if isinstance(node, Client):
        streams = [node.scheduler_comm]
    elif isinstance(node, Worker):
        streams = [node.batched_stream]
    else:
        streams = list(node.client_comms.values())
    for stream in streams:
        if stream is not None:
            stream.interval = 0


def send_at_once_to(scheduler: Scheduler, address: str) -> None:
    """Also keep the connection when the worker reads nothing, as while an item holds the GIL."""
    stream: Any = scheduler.stream_comms[address]
    stream.interval = 0

    def be_patient() -> None:
        with suppress(AttributeError, OSError):  # it has closed, or this is not Linux
            stream.comm.stream.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)

    asyncio.get_running_loop().call_later(1, be_patient)  # the stream has no socket yet


def forget_log_handler(node: Scheduler | Worker) -> None:
    """Remove the handler that a node adds to Dask's logger, and leaves until it is collected."""
    name = "distributed.scheduler" if isinstance(node, Scheduler) else "distributed.worker"
    logging.getLogger(name).removeHandler(node._deque_handler)


async def settled(future: "Future[Any]") -> BaseException | None:
    """Wait for a task without fetching its result. Returns why it has none, if so."""
    state = future._state
    assert state is not None
    await state.wait()
    if state.status == "error":
        return clean_exception(state.exception, state.traceback)[1]
    return state.exception if state.status == "cancelled" else None


async def fetch(client: Client, key: str, address: str | None) -> Any:
    """Fetch one result from a worker, or through the scheduler. Raises `OSError` or `KeyError`.

    `Client.gather` merges concurrent requests, so one stuck worker would hold up the others.
    """
    if address is None:
        reply = await client.scheduler.gather(keys=[key])  # type: ignore[union-attr]
    else:
        reply = await distributed.worker.get_data_from_worker(client.rpc, [key], address)
    return reply["data"][key]


async def run_on(
    client: Client, address: str, direct: bool, fn: Callable[..., Any], *args: Any
) -> Any:
    """Call `fn` on a worker's event loop. `Client.run` opens a new connection each time."""
    if not direct:
        return (await client._run(fn, *args, workers=[address]))[address]
    return (await client.rpc(address).run(function=dumps(fn), args=dumps(args)))["result"]


def pause(worker: Worker) -> None:
    """Start no more tasks."""
    if worker.status == Status.running:
        worker.status = Status.paused


def is_executing(worker: Worker) -> bool:
    return bool(worker.state.executing_count or worker.state.long_running)


def held_bytes(worker: Worker) -> int:
    return int(worker.state.nbytes)


def tasks_to_run(scheduler: Scheduler, except_prefix: str) -> int:
    """Count the tasks that are running or could be."""
    groups = [
        group for name, group in scheduler.task_groups.items() if not name.startswith(except_prefix)
    ]
    return sum(
        group.states[state] for group in groups for state in ("processing", "queued", "no-worker")
    )


def cancel_unfinished(scheduler: Scheduler, reason: str, except_prefix: str) -> None:
    """Make every client's unfinished futures raise, with this reason."""
    for name, client in list(scheduler.clients.items()):
        keys = [task.key for task in client.wants_what if task.state not in ("memory", "erred")]
        if keys := [key for key in keys if not str(key).startswith(except_prefix)]:
            scheduler.stimulus_cancel(keys, name, force=True, reason="no workers", msg=reason)


@contextmanager
def acting_as(worker: Worker) -> Iterator[None]:
    """Make `distributed.get_worker()` answer on this thread."""
    variable = getattr(distributed.worker, "_worker_cvar", None)
    if variable is not None:
        token = variable.set(worker)
        try:
            yield
        finally:
            variable.reset(token)
    else:
        state = distributed.worker.thread_state
        state.execution_state = worker.execution_state
        try:
            yield
        finally:
            del state.execution_state


def stop_watching_garbage_collection() -> None:
    """A node adds a callback to every collection in its process, and logs if they take long."""
    distributed.gc.disable_gc_diagnosis(force=True)

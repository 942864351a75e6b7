"""Every use of Dask's private or undocumented names, and every change to how Dask behaves.

A name that is used here must be listed in `check.py`. Functions that take a scheduler, a worker or
a nanny are for that node's event loop.
"""

import asyncio
import inspect
import logging
import socket
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, contextmanager, suppress
from functools import partial, update_wrapper
from itertools import pairwise
from typing import Any, NamedTuple

import distributed.comm.tcp
import distributed.gc
import distributed.threadpoolexecutor
import distributed.worker
import tornado.tcpserver
from distributed import Client, Future, Nanny, Scheduler, Worker, WorkerPlugin
from distributed.client import FutureCancelledError as FutureCancelledError
from distributed.comm import get_address_host_port as get_address_host_port
from distributed.comm import parse_host_port as parse_host_port
from distributed.core import Status, clean_exception
from distributed.deploy.utils import nprocesses_nthreads as nprocesses_nthreads
from distributed.protocol.pickle import dumps
from distributed.protocol.serialize import Serialized, deserialize
from distributed.versions import VersionMismatchWarning as VersionMismatchWarning
from distributed.versions import get_versions as get_versions
from distributed.worker_state_machine import ExecuteFailureEvent
from tornado.iostream import SSLIOStream

from daskrig._dask.check import check_object

_SMALL_BUFFER = 4096
_ORIGINAL_TCP = vars(distributed.comm.tcp).copy()


class QuietScheduler(Scheduler):
    """A scheduler with no HTTP port. Dask's opens one even with its dashboard off."""

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass


class QuietWorker(Worker):
    """A worker with no HTTP port, which doesn't wait for its running tasks when it is closed."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_object(self)

    def start_http_server(self, *args: Any, **kwargs: Any) -> None:
        pass

    async def close(self, *args: Any, **kwargs: Any) -> Any:
        return await super().close(*args, **{**kwargs, "executor_wait": False})


def drop_unused_timers(scheduler: Scheduler) -> None:
    """Before it starts. Each would look for its timeout four times a second, even with none set."""
    if not scheduler.idle_timeout:
        scheduler.periodic_callbacks.pop("idle-timeout", None)
    if not scheduler.no_workers_timeout:
        scheduler.periodic_callbacks.pop("no-workers-timeout", None)


def task_threads(count: int) -> Any:
    """A worker's pool of threads. If it has only one, that is the caller: see `run_tasks`."""
    pool: Any = distributed.threadpoolexecutor.ThreadPoolExecutor(
        count, thread_name_prefix="Dask-Default-Threads"
    )
    if count == 1:
        pool._threads.add(threading.current_thread())
    return pool


def run_tasks(pool: Any) -> None:
    """Be the pool's one thread, until it is shut down."""
    module = distributed.threadpoolexecutor
    while not pool._shutdown:
        # An item may leave a signal's handler behind, which then raises while this thread idles.
        with suppress(BaseException):
            if threading.current_thread() not in pool._threads:  # A task has seceded on it.
                module.thread_state.executor = pool
                module.rejoin()
            module._worker(pool, pool._work_queue)


def skip_system_certificates() -> None:
    """Tornado loads them for the first TLS connection that it accepts, and never uses them there.

    That would cost the driver and every worker about 0.1 s.
    """
    vars(tornado.tcpserver)["SSLIOStream"] = partial(SSLIOStream, ssl_options={})


class _DashboardLink(NamedTuple):
    """Stands in for a client's cluster. It is false, so Dask asks it for nothing else."""

    dashboard_link: str | None

    def __bool__(self) -> bool:
        return False


def set_dashboard_link(client: Client, link: str | None) -> None:
    """Without this, a client whose scheduler has no HTTP port can't be shown in a notebook."""
    vars(client)["cluster"] = _DashboardLink(link)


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
            _streamline(stream)


def _streamline(stream: Any) -> None:
    stream.interval = 0
    stream.recent_message_log = deque(maxlen=0)  # it would keep the last thousand batches


def send_at_once_to(scheduler: Scheduler, address: str) -> None:
    stream: Any = scheduler.stream_comms[address]
    _streamline(stream)
    # Later, because the stream has no connection yet.
    asyncio.get_running_loop().call_later(1, lambda: make_patient(stream.comm))


def make_patient(comm: Any) -> None:
    """Keep a connection when its other end reads nothing, as while an item holds the GIL."""
    with suppress(AttributeError, OSError):  # it has closed, or this is not Linux
        comm.stream.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 0)


def dedicate(comm: Any) -> None:
    """Prepare a connection that is read without pause, for many small messages of bytes."""
    make_patient(comm)
    comm.allow_offload = False  # or Dask measures each message, to see if a thread should pack it
    vars(distributed.comm.tcp).update(sliding_window=_window_quickly, host_array=_allocate_quickly)
    with suppress(AttributeError):
        # Else Tornado stops and resumes its watch of the socket in the middle of each message.
        comm.stream.reading = lambda: True
        _read_only_when_told(comm.stream)


def _window_quickly(size: int, values: Iterable[int]) -> Iterable[tuple[int, ...]]:
    """Dask cuts every message into chunks with this, and toolz's takes ten times as long."""
    return pairwise(values) if size == 2 else _ORIGINAL_TCP["sliding_window"](size, values)


def _allocate_quickly(size: int) -> memoryview:
    """Dask's goes through NumPy, which is quicker only for large buffers."""
    if size < _SMALL_BUFFER:
        return memoryview(bytearray(size))
    return _ORIGINAL_TCP["host_array"](size)  # type: ignore[no-any-return]


def _read_only_when_told(stream: Any) -> None:
    """Tornado tries the socket before it waits. Right after a message, that is nearly always vain.

    It also lets go of the GIL, so the thread that the message has woken stops and starts again.
    """
    try_now = stream._try_inline_read
    stream._read_buffer_size  # noqa: B018  A Tornado without one of these names is left as it is.
    decrypted = getattr(stream.socket, "pending", int)  # The loop is not told of these bytes.
    watch = partial(stream._add_io_state, stream.io_loop.READ)

    def read_or_wait() -> None:
        if stream._read_buffer_size or stream.closed() or decrypted():
            try_now()
        else:
            watch()

    stream._try_inline_read = read_or_wait


def is_buffered(comm: object) -> bool:
    """TCP and TLS connections write to a buffer. WebSockets wait for the network."""
    return isinstance(comm, distributed.comm.tcp.TCP)


def event_loop(node: Client | Worker) -> asyncio.AbstractEventLoop:
    loop: asyncio.AbstractEventLoop = node.loop.asyncio_loop  # type: ignore[union-attr]
    return loop


def forget_log_handler(node: Scheduler | Worker) -> None:
    """Remove the handler that a node adds to Dask's logger, and leaves until it is collected."""
    name = "distributed.scheduler" if isinstance(node, Scheduler) else "distributed.worker"
    with suppress(AttributeError):  # The node is being closed because the check found no such name.
        logging.getLogger(name).removeHandler(node._deque_handler)


async def wait_for_task(future: "Future[Any]") -> BaseException | None:
    """On any loop: wait for a task without fetching its result. Returns why it has none, if so."""
    state = future._state
    assert state is not None
    await _on_loop_of(future.client, state.wait())
    if state.status == "error":
        return clean_exception(state.exception, state.traceback)[1]
    return state.exception if state.status == "cancelled" else None


async def run_on(
    client: Client, address: str, direct: bool, fn: Callable[..., Any], *args: Any
) -> Any:
    """On any loop: call `fn` on a worker's. `Client.run` opens a new connection each time."""

    async def run() -> Any:
        if not direct:
            return (await client._run(fn, *args, workers=[address]))[address]
        return (await client.rpc(address).run(function=dumps(fn), args=dumps(args)))["result"]

    return await _on_loop_of(client, run())


def _on_loop_of(client: Client, coroutine: Coroutine[Any, Any, Any]) -> Awaitable[Any]:
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, event_loop(client)))


def pause(worker: Worker) -> None:
    """Start no more tasks."""
    if worker.status == Status.running:
        worker.status = Status.paused


def is_closing(worker: Worker) -> bool:
    return worker.status in (Status.closing, Status.closed) or "daskrig_ends" in vars(worker)


async def tear_down_plugins(worker: Worker) -> None:
    """Once each, newest first, although Dask may begin to close the worker at any moment."""
    if worker.status in (Status.closing, Status.closed):
        await worker.finished()
        return
    vars(worker)["daskrig_ends"] = True
    plugins = worker.plugins
    worker.plugins = {}
    for plugin in reversed(plugins.values()):
        try:
            ending = plugin.teardown(worker=worker) if hasattr(plugin, "teardown") else None
            if inspect.isawaitable(ending):
                await ending
        except Exception:
            logging.getLogger("daskrig").exception("The teardown of a plugin failed")


def is_executing(worker: Worker) -> bool:
    return bool(worker.state.executing_count or worker.state.long_running)


def held_bytes(worker: Worker) -> int:
    return int(worker.state.nbytes)


def known_tasks(worker: Worker) -> int:
    return len(worker.state.tasks)


def tasks_to_run(scheduler: Scheduler, except_prefix: str) -> int:
    """Count the tasks that are running or could be."""
    groups = [
        group for name, group in scheduler.task_groups.items() if not name.startswith(except_prefix)
    ]
    return sum(
        group.states[state] for group in groups for state in ("processing", "queued", "no-worker")
    )


def allow_no_retry(
    scheduler: Scheduler, address: str, seconds: float, except_prefix: str
) -> list[str]:
    """Make the tasks that have run this long on a worker fail if it dies. Returns the new ones."""
    worker = scheduler.workers.get(address)
    tasks = [
        task
        for task, ran in (worker.executing.items() if worker else ())
        if ran > seconds and task.suspicious < scheduler.allowed_failures
        if not str(task.key).startswith(except_prefix)
    ]
    for task in tasks:
        task.suspicious = scheduler.allowed_failures
    return [str(task.key) for task in tasks]


def cancel_unfinished(
    scheduler: Scheduler, reason: str, except_prefix: str, among: set[Any] | None = None
) -> None:
    """Make every client's unfinished futures raise, with this reason. `among` holds keys."""
    for name, client in list(scheduler.clients.items()):
        keys = [task.key for task in client.wants_what if task.state not in ("memory", "erred")]
        keys = [key for key in keys if among is None or key in among]
        if keys := [key for key in keys if not str(key).startswith(except_prefix)]:
            scheduler.stimulus_cancel(keys, name, force=True, reason="no workers", msg=reason)


@contextmanager
def acting_as(worker: Worker) -> Iterator[None]:
    """Make `distributed.get_worker()` answer on this thread."""
    token = distributed.worker._worker_cvar.set(worker)
    try:
        yield
    finally:
        distributed.worker._worker_cvar.reset(token)


def stop_watching_garbage_collection() -> None:
    """A node adds a callback to every collection in its process, and logs if they take long."""
    distributed.gc.disable_gc_diagnosis(force=True)


# Messages of our own, on Dask's connections.


def add_operation(node: Scheduler | Worker, name: str, handler: Callable[..., Any]) -> None:
    """Answer the requests whose `op` is `name`."""
    if isinstance(handler, partial):
        update_wrapper(handler, handler.func)  # Dask logs a handler's name.
    node.handlers[name] = handler


def operation(node: Client | Worker, name: str) -> Callable[..., Awaitable[Any]]:
    """The function that makes such a request of the node's scheduler. It takes keywords."""
    ask: Callable[..., Awaitable[Any]] = getattr(node.scheduler, name)
    return ask


def remove_operations(node: Scheduler | Worker, prefix: str) -> None:
    for name in [name for name in node.handlers if name.startswith(prefix)]:
        del node.handlers[name]


def set_event(scheduler: Scheduler, name: str) -> None:
    """Set a `distributed.Event` without a client."""
    scheduler.handlers["event_set"](name=name)


async def wait_for_event(worker: Worker, name: str) -> None:
    await worker.scheduler.event_wait(name=name)


def tell_worker(scheduler: Scheduler, address: str, operation: str, **details: Any) -> None:
    """Send on the stream that brings tasks, so that no later task can overtake it."""
    with suppress(KeyError):  # it has not registered yet
        scheduler.worker_send(address, {"op": operation, **details})


def listeners(worker: Worker) -> dict[str, Callable[..., Any]]:
    """Who hears each operation of `tell_worker`. The caller may add to it."""
    return worker.stream_handlers


def tell_client(scheduler: Scheduler, client: str, topic: str, event: object) -> None:
    """Reach one subscriber of a topic. `log_event` would keep a copy for any client to read."""
    scheduler.client_send(client, {"op": "event", "topic": topic, "event": event})


# Plugins.


def give_to_later_workers(scheduler: Scheduler, name: str, plugin: bytes) -> None:
    scheduler.worker_plugins[name] = plugin


def withhold_from_later_workers(scheduler: Scheduler, name: str) -> bool:
    """Return whether they would have got it."""
    return scheduler.worker_plugins.pop(name, None) is not None


async def give_to_workers(scheduler: Scheduler, name: str, plugin: bytes) -> dict[str, Any]:
    """Return each worker's reply or error. Dask's own method gives up at the first error."""
    give_to_later_workers(scheduler, name, plugin)
    message = {"op": "plugin-add", "plugin": plugin, "name": name}
    return await scheduler.broadcast(msg=message, on_error="return")


async def take_from_workers(scheduler: Scheduler, name: str) -> None:
    if withhold_from_later_workers(scheduler, name):
        await scheduler.broadcast(msg={"op": "plugin-remove", "name": name}, on_error="ignore")


@contextmanager
def holding_back_plugins(scheduler: Scheduler) -> Iterator[list[bytes]]:
    """Collect the plugins that are registered for workers and nannies, instead of sending them."""
    held = []

    async def hold_back(comm: None, plugin: bytes, *_: Any, **__: Any) -> dict[str, Any]:
        held.append(plugin)
        return {}

    methods = ("register_worker_plugin", "register_nanny_plugin")
    vars(scheduler).update(dict.fromkeys(methods, hold_back))
    try:
        yield held
    finally:
        for method in methods:
            vars(scheduler).pop(method, None)


def plugins(node: Scheduler | Worker) -> dict[str, Any]:
    """Its plugins by name. One that the caller puts there is not set up again."""
    return node.plugins


async def add_plugin(worker: Worker, name: str, plugin: WorkerPlugin) -> None:
    await worker.plugin_add(plugin, name=name, catch_errors=False)


async def remove_plugin(worker: Worker, name: str) -> None:
    if name in worker.plugins:
        await worker.plugin_remove(name)


# Setup.


def surround_tasks(
    worker: Worker,
    context: Callable[[Mapping[str, Any]], AbstractAsyncContextManager[None]],
    refusal: type[Exception],
) -> None:
    """Run each task, and report its end, inside `context(annotations)`.

    If entering raises `refusal`, the task fails with it, and does not run.
    """
    plain: Callable[..., Awaitable[Any]] = worker.execute

    async def execute(key: Any, *, stimulus_id: str) -> Any:
        task = worker.state.tasks[key]
        run_id = task.run_id
        try:
            async with context(task.annotations or {}):
                return await plain(key, stimulus_id=stimulus_id)
        except refusal as error:
            return ExecuteFailureEvent.from_exception(
                error.with_traceback(None),
                key=key,
                run_id=run_id,
                stimulus_id=f"refused-{time.time()}",
            )

    worker.execute = execute  # type: ignore[method-assign]


def precede_tasks(worker: Worker, first: Callable[[], None]) -> None:
    """Call `first` on each task's thread, before the task. This replaces an earlier one."""
    pool: Any = worker.executor

    def run(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        first()
        return fn(*args, **kwargs)

    if isinstance(pool, distributed.threadpoolexecutor.ThreadPoolExecutor):
        vars(pool)["submit"] = partial(type(pool).submit, pool, run)


def running_keys(worker: Worker) -> set[Any]:
    """A closing worker forgets the keys of tasks that still hold their threads."""
    return {*worker.active_keys, *worker.active_threads.copy().values()}


def threads_of(worker: Worker) -> int:
    return worker.state.nthreads


def may_keep_thread(worker: Worker, key: str) -> bool:
    """Not if the task has seceded or been cancelled, or the worker takes no more work.

    Nor if a job waits that was given straight to the threads, as setup steps are.
    """
    task = worker.state.tasks.get(key)
    jobs = getattr(worker.executor, "_work_queue", None)
    is_running = task is not None and task.state == "executing" and worker.status == Status.running
    return is_running and (jobs is None or jobs.empty())


def next_key(worker: Worker) -> Any:
    """The key of a task that waits for one of the worker's threads, or `None`."""
    waiting = worker.state.ready or worker.state.constrained
    return waiting.peek().key if waiting else None


# Clusters that daskrig did not start.


async def call_on(scheduler: Scheduler, address: str, fn: Any, *args: Any) -> Any:
    """Call `fn` on the event loop of a worker or a nanny."""
    reply = await scheduler.rpc(address).run(function=dumps(fn), args=dumps(args))
    if reply["status"] == "error":
        raise clean_exception(unpacked(reply["exception"]))[1] or RuntimeError("the call failed")
    return unpacked(reply["result"])


def unpacked(value: Any) -> Any:
    """A scheduler's connections leave results and exceptions serialised."""
    if isinstance(value, Serialized):
        return deserialize(value.header, value.frames)
    return getattr(value, "data", value)


def exit_code_reader(nanny: Nanny, pid: int) -> Callable[[], int | None]:
    """A function that tells how the nanny's present worker exited, once it has."""
    process = nanny.process and nanny.process.process
    if not process or process.pid != pid:
        raise ProcessLookupError(f"the nanny's worker is not process {pid}")
    return lambda: process.exitcode


def enforced_memory(nanny: Nanny) -> int:
    """The worker's memory limit, or 0 if the nanny lets it pass that."""
    manager = nanny.memory_manager
    return (manager.memory_limit or 0) if manager.memory_terminate_fraction is not False else 0


def was_killed_for_memory(nanny: Nanny, pid: int) -> bool:
    return nanny.memory_manager._last_terminated_pid == pid


def keep_alive(scheduler: Scheduler, address: str) -> None:
    """Keep `worker-ttl` from removing a worker whose heartbeats have stopped."""
    if worker := scheduler.workers.get(address):
        worker.last_seen = time.time()


def gateway_choices(options: Any, name: str) -> tuple[str, ...]:
    """What one of dask-gateway's `Options` may be set to, if it is a selection."""
    return tuple(getattr(options._fields[name], "options", ()))


async def stop_gateway_cluster(scheduler: Scheduler) -> None:
    """Have the gateway that started this scheduler stop its cluster, as it does for an idle one."""
    await scheduler.services["gateway"].gateway.shutdown()


def raise_adaptive_target(scheduler: Scheduler, least: Callable[[], int]) -> Callable[[], None]:
    """Make whatever adapts this cluster ask for `least()` workers or more. Returns the undoing."""
    own = scheduler.adaptive_target
    handler = scheduler.handlers["adaptive_target"]

    def adaptive_target(target_duration: Any = None) -> int:
        return max(own(target_duration=target_duration), least())

    def undo() -> None:
        del vars(scheduler)["adaptive_target"]
        scheduler.handlers["adaptive_target"] = handler

    vars(scheduler)["adaptive_target"] = scheduler.handlers["adaptive_target"] = adaptive_target
    return undo

"""The life of one worker process: set up, register with Dask, work, drain, exit."""

import asyncio
import atexit
import functools
import logging
import os
import random
import signal
import sys
import threading
import time
import traceback
from concurrent.futures import Executor
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from os import _exit
from types import FunctionType
from typing import Any, NoReturn

import cloudpickle
import dask.config
import uvloop
from distributed import Worker
from distributed.comm import CommClosedError, get_address_host

from daskrig._dask import handover, internals
from daskrig._errors import SetupError, StartupError
from daskrig._plain_data import PlainData
from daskrig._snapshot.code.user_code import CACHED_FUNCTION
from daskrig._snapshot.state.pickling import pack_whole
from daskrig._snapshot.worker import modules
from daskrig._system import processes
from daskrig._system.network import address_towards
from daskrig._worker import batch, deadline, node_folder, runner
from daskrig._worker.leaks import LeakCheck
from daskrig._worker.marker import Marker
from daskrig._worker.network import interface_address, security
from daskrig._worker.protocol import Configure
from daskrig._worker.rest import Rest

_FETCH_SECONDS = 120  # for the driver to fetch a draining worker's last results
_HANDOVER_SECONDS = 120  # for other workers to take over its Dask results


class WorkerSettings(PlainData):
    """What distinguishes one worker from the launcher's others."""

    name: str
    memory: int
    scratch: str


def serve(settings: Configure, own: WorkerSettings, marker: Marker, parent: Connection) -> NoReturn:
    """Run until the worker is told to end. `parent` hears ("ready" | "idle" | "failed", ...).

    Dask's event loop gets a thread of its own. That leaves the main thread to the items, as in the
    serial loop: only there can code set a signal's handler, or be interrupted by one.
    """
    atexit._clear()
    if "numpy.random" in sys.modules:  # else every fork would draw the same numbers
        sys.modules["numpy.random"].seed()
    ForkingPickler.reducer_override = _script_code_travels_whole  # type: ignore[method-assign]
    for handler in logging.getLogger("distributed").handlers:
        handler.addFilter(_shorten_lost_connections)
    main_thread = internals.task_threads(1)
    pool = main_thread if settings.threads == 1 else internals.task_threads(settings.threads)

    def run_loop_and_exit() -> None:
        status = 1
        try:
            _run_loop(settings, own, marker, parent, pool)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            with suppress(Exception):
                sys.stdout.flush()
            _exit(status)  # The main thread may be in an item that never ends.

    loop_thread = threading.Thread(target=run_loop_and_exit, name="daskrig-event-loop", daemon=True)
    _let_set_handlers(loop_thread, main_thread)
    deadline.follow(marker, main_thread)
    loop_thread.start()
    internals.run_tasks(main_thread)
    while True:
        signal.pause()


def _let_set_handlers(thread: threading.Thread, main_thread: Executor) -> None:
    """Dask runs plugins and imports tasks' modules on its loop, and some set a signal's handler."""
    set_handler = signal.signal

    @functools.wraps(set_handler)
    def set_from_either(signalnum: int, handler: Any) -> Any:
        if threading.current_thread() is not thread:
            return set_handler(signalnum, handler)
        main_thread.submit(set_handler, signalnum, handler)  # It may be busy with an item.
        return signal.getsignal(signalnum)

    signal.signal = set_from_either


def _run_loop(
    settings: Configure, own: WorkerSettings, marker: Marker, parent: Connection, pool: Executor
) -> None:
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    try:
        worker = loop.run_until_complete(_register(settings, own, marker, pool))
    except BaseException as error:
        ours = isinstance(error, SetupError | StartupError)
        traceback.print_exc()
        text = str(error) if ours else traceback.format_exc()
        parent.send(("failed", text, isinstance(error, SetupError)))
    else:
        parent.send(("ready", worker.address))
        loop.run_until_complete(_work(worker, marker, parent))
    atexit._run_exitfuncs()


async def _register(
    settings: Configure, own: WorkerSettings, marker: Marker, pool: Executor
) -> Worker:
    if settings.interface:
        host = interface_address(settings.interface, "worker_interface")
    else:
        host = address_towards(get_address_host(settings.scheduler)) or "127.0.0.1"
    leaks = LeakCheck(own.memory, marker) if own.memory else None
    batch.guard = batch.Guard(marker, leaks, follows_driver=True)
    modules.start_from(settings.import_path)
    modules.install()
    ports = [0]
    if settings.ports:
        ports = list(range(settings.ports[0], settings.ports[1] + 1))
        random.shuffle(ports)  # so that a replacement seldom has a dead worker's address
    node_folder.parent = node_folder.parent_for(os.path.dirname(own.scratch))
    preparation = settings.setup_plugin()
    worker = internals.QuietWorker(
        settings.scheduler,
        name=own.name,
        nthreads=settings.threads,
        executor=pool,
        memory_limit=own.memory,
        resources=settings.resources or None,
        local_directory=own.scratch,
        security=security(settings.key_file),
        protocol=settings.scheduler.partition(":")[0],
        host=f"[{host}]" if ":" in host else host,
        port=ports,
        plugins=(preparation,),
    )
    runner.listen(worker)
    try:
        await worker
    except Exception:
        if preparation.failure:  # Dask wraps it in an error of its own
            raise SetupError(preparation.failure) from None
        raise
    internals.send_at_once(worker)
    return worker


async def _work(worker: Worker, marker: Marker, parent: Connection) -> None:
    orders: asyncio.Queue[str] = asyncio.Queue()

    def read_order() -> None:
        try:
            orders.put_nowait(parent.recv())
        except (EOFError, OSError):  # the launcher is dead
            processes.kill_family(os.getpid())

    async def notice_closing() -> None:
        await worker.finished()
        orders.put_nowait("stop")

    asyncio.get_running_loop().add_reader(parent.fileno(), read_order)
    os.set_blocking(parent.fileno(), True)  # The loop has undone that, and `Connection` needs it.
    rest = Rest(worker, marker, parent)
    await internals.add_plugin(worker, "daskrig-rest", rest)
    tasks = [asyncio.create_task(rest.run(_may_rest())), asyncio.create_task(notice_closing())]
    while await orders.get() == "drain":
        tasks.append(asyncio.create_task(_drain(worker, parent, orders)))
    for task in tasks:
        task.cancel()
    with suppress(OSError):
        parent.send(("closing",))
    await internals.tear_down_plugins(worker)


def _may_rest() -> bool:
    """Not if a dashboard shows its heartbeats, or the user has the scheduler count on them."""
    needs = ("distributed.scheduler.http.routes", "distributed.scheduler.worker-ttl")
    return not any(dask.config.get(name) for name in needs)


async def _drain(worker: Worker, parent: Connection, orders: asyncio.Queue[str]) -> None:
    internals.pause(worker)
    while internals.is_executing(worker):
        await asyncio.sleep(0.02)
    until = time.monotonic() + _FETCH_SECONDS
    while time.monotonic() < until and any(
        str(key).startswith(batch.KEY_PREFIX) for key in list(worker.data)
    ):
        await asyncio.sleep(0.02)
    parent.send(("idle",))
    with suppress(Exception):
        async with asyncio.timeout(_HANDOVER_SECONDS):
            await handover.leave(worker)
    orders.put_nowait("stop")


def _shorten_lost_connections(record: logging.LogRecord) -> bool:
    """When the driver dies, Dask's tracebacks would bury the last that the items printed."""
    error = record.exc_info and record.exc_info[1]
    if isinstance(error, OSError if record.funcName == "heartbeat" else CommClosedError):
        record.msg = f"{record.getMessage()} ({error})"
        record.args = ()
        record.exc_info = record.exc_text = None
    return True


def _script_code_travels_whole(_: Any, obj: Any) -> Any:
    """Let an item give `multiprocessing` the script's functions, which it can't import here."""
    if isinstance(obj, FunctionType | type | CACHED_FUNCTION) and obj.__module__ == "__main__":
        return cloudpickle.loads, (pack_whole(obj),)
    return NotImplemented

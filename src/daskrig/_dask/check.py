"""The private and undocumented names of Dask that daskrig relies on, and a check that they exist.

Many are used on Dask's event loop, where an `AttributeError` is only logged, and the run would wait
for ever. So each process checks before it begins: the modules when `_dask` is imported, and each
client, scheduler, worker or nanny when daskrig gets hold of it. That takes about a millisecond.

A name is a path. Each step is an attribute, a key of a mapping, or a parameter of a function.
"""

import importlib
import inspect
import os
from collections.abc import Mapping
from functools import reduce
from typing import Any

import distributed

from daskrig._errors import StartupError

TESTED = "2026.11.0"  # the newest `distributed` that the tests have passed with

IN_MODULES = {
    "client": "FutureCancelledError FutureState.exception FutureState.traceback FutureState.wait",
    "comm": "get_address_host_port parse_host_port tcp.TCP",
    "core": "Status.closed Status.closing Status.paused Status.running clean_exception",
    "deploy.utils": "nprocesses_nthreads",
    "gc": "disable_gc_diagnosis.force",
    "node": "ServerNode.start_http_server",
    "process": "AsyncProcess.exitcode AsyncProcess.pid",
    "protocol.pickle": "dumps",
    "protocol.serialize": "Serialized deserialize",
    "scheduler": """
        ClientState.wants_what TaskGroup.states TaskState.suspicious WorkerState.executing
        WorkerState.last_seen
    """,
    "threadpoolexecutor": "ThreadPoolExecutor.submit _worker.work_queue rejoin thread_state",
    "versions": "VersionMismatchWarning error_message.workers get_versions",
    "worker": "Worker.close.executor_wait _worker_cvar",
    "worker_state_machine": """
        ExecuteFailureEvent.from_exception.run_id TaskState.run_id TaskState.state
    """,
}
IN_OBJECTS = {
    "Future": "_state",
    "Client": """
        _run.workers cluster connection_args rpc scheduler_comm.interval
        scheduler_comm.recent_message_log loop.asyncio_loop
    """,
    "Scheduler": """
        _deque_handler adaptive_target.target_duration client_comms client_send clients plugins
        handlers.adaptive_target handlers.event_set handlers.event_wait connection_args
        handlers.retire_workers remove_worker.expected running rpc services stream_comms
        stimulus_cancel.msg stimulus_cancel.reason task_groups total_nthreads worker_plugins
        worker_send allowed_failures register_nanny_plugin register_worker_plugin
        idle_timeout no_workers_timeout periodic_callbacks
    """,
    "Worker": """
        _deque_handler active_keys active_threads batched_stream.interval
        execute.stimulus_id handlers.plugin-add handlers.plugin-remove handlers.run plugins
        plugin_add.catch_errors plugin_remove state.constrained state.executing_count
        state.ready.peek state.long_running state.nbytes state.nthreads state.tasks
        stream_handlers heartbeat monitor.update periodic_callbacks start_periodic_callbacks
    """,
    "Nanny": """
        handlers.run memory_manager._last_terminated_pid memory_manager.memory_limit
        memory_manager.memory_terminate_fraction process.process
    """,
}
IN_THREAD_POOL = "_shutdown _threads _work_queue"


def check_modules() -> None:
    """Raises `StartupError`."""
    for name, paths in IN_MODULES.items():
        try:
            module = importlib.import_module(f"distributed.{name}")
        except ImportError:
            raise _unsupported(f"distributed.{name}") from None
        _check(module, module.__name__, paths)
    pool = distributed.threadpoolexecutor.ThreadPoolExecutor(1)
    _check(pool, "ThreadPoolExecutor", IN_THREAD_POOL)
    check_object(distributed.Future("daskrig-check", None))


def check_object(thing: object) -> None:
    """Check a client, scheduler, worker, nanny or future. Raises `StartupError`."""
    for kind, paths in IN_OBJECTS.items():
        if isinstance(thing, getattr(distributed, kind)):
            _check(thing, kind, paths)


def _check(owner: object, label: str, paths: str) -> None:
    for path in paths.split():
        try:
            reduce(_member, path.split("."), owner)
        except (AttributeError, KeyError):
            raise _unsupported(f"{label}.{path}") from None


def _member(owner: Any, name: str) -> Any:
    if isinstance(owner, Mapping):
        return owner[name]
    if inspect.isroutine(owner):
        return inspect.signature(owner).parameters[name]
    return getattr(owner, name)


def _unsupported(name: str) -> StartupError:
    return StartupError(
        f"daskrig can't work with the Dask on {os.uname().nodename}: distributed "
        f"{distributed.__version__} has no `{name}`. Upgrade daskrig, or install the version that "
        f"it was tested with: `pip install distributed=={TESTED}`"
    )

"""The private or undocumented names of Dask that attaching needs."""

import time
from collections.abc import Callable
from typing import Any

from distributed import Nanny, Scheduler
from distributed.core import clean_exception
from distributed.protocol.pickle import dumps
from distributed.protocol.serialize import Serialized, deserialize


async def call_on(scheduler: Scheduler, address: str, fn: Any, *args: Any) -> Any:
    """Call `fn` on the event loop of a worker or a nanny."""
    reply = await scheduler.rpc(address).run(function=dumps(fn), args=dumps(args))
    if reply["status"] == "error":
        raise clean_exception(**reply)[1] or RuntimeError("the call failed")
    if isinstance(result := reply["result"], Serialized):  # a scheduler unpacks nothing itself
        return deserialize(result.header, result.frames)
    return getattr(result, "data", result)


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


def vouch_for(scheduler: Scheduler, address: str) -> None:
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
    own, handler = scheduler.adaptive_target, scheduler.handlers["adaptive_target"]

    def adaptive_target(target_duration: Any = None) -> int:
        return max(own(target_duration=target_duration), least())

    def undo() -> None:
        del vars(scheduler)["adaptive_target"]
        scheduler.handlers["adaptive_target"] = handler

    vars(scheduler)["adaptive_target"] = scheduler.handlers["adaptive_target"] = adaptive_target
    return undo

"""The private names of Dask that setup and forwarding use."""

import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from typing import Any

from distributed import Worker
from distributed.worker_state_machine import ExecuteFailureEvent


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


def has_free_thread(worker: Worker) -> bool:
    return len(worker.active_keys) < worker.state.nthreads

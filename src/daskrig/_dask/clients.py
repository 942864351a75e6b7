"""Run Dask's event loop and client in the driver, and leave the driver as it was."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from pathlib import Path
from typing import Any, TypeVar

import dask.config
from distributed import Client, default_client
from tornado.ioloop import IOLoop

from daskrig._dask import internals
from daskrig._dask.check import check_object

T = TypeVar("T")

_DIVERTED = ("distributed", "tornado", "asyncio")  # loggers
_CLOSE_SECONDS = 30  # The dispatcher may be writing a checkpoint to a slow disk.

_lock = threading.Lock()
_open_clients = 0
_in_use: set[str] = set()  # the ids of clients that a `Cluster` has
_borrowed: set[str] = set()
_scheduler_setting: list[Any] = []  # Dask's `scheduler`, if it was set before our first client


class LoopThread:
    """An event loop of our own, on a thread of its own.

    What Dask logs there goes to a file, not to the user's terminal. Any other thread may call `run`
    and `call`, which wait for the result; any thread at all may call `soon`, which doesn't.
    """

    loop: IOLoop

    def __init__(
        self,
        log: Path,
        name: str = "daskrig-dask",
        new_loop: Callable[[], asyncio.AbstractEventLoop] = asyncio.new_event_loop,
    ) -> None:
        self._log = logging.FileHandler(log, delay=True, encoding="utf-8")
        self._log.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
        self._log.handleError = lambda record: None  # type: ignore[method-assign]
        self._loggers: list[logging.Logger] = []
        self.asyncio = new_loop()
        self._context = Context()
        self._thread = threading.Thread(target=self.asyncio.run_forever, name=name, daemon=True)
        self._thread.start()
        self.loop = self.call(IOLoop.current)
        for name, logger in list(logging.Logger.manager.loggerDict.items()):
            if isinstance(logger, logging.Logger) and name.partition(".")[0] in _DIVERTED:
                logger.addFilter(self._divert)
                self._loggers.append(logger)

    def run(self, coroutine: Coroutine[Any, Any, T], timeout: float = 120) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self.asyncio).result(timeout)

    def call(self, fn: Callable[..., T], *args: Any) -> T:
        async def call() -> T:
            return fn(*args)

        return self.run(call())

    def soon(self, fn: Callable[..., object], *args: Any) -> None:
        with suppress(RuntimeError):  # the loop has closed
            # Not in the caller's context, where `dask.annotate` may be in force.
            self.asyncio.call_soon_threadsafe(fn, *args, context=self._context)

    def close(self) -> None:
        async def cancel_the_rest() -> None:
            if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=1)

        if threading.current_thread() is self._thread:  # A listener is closing the cluster.
            self.soon(self.asyncio.stop)
            return
        with suppress(TimeoutError):
            self.run(cancel_the_rest(), _CLOSE_SECONDS)
        self.soon(self.asyncio.stop)
        self._thread.join(5)
        if not self._thread.is_alive():
            self.loop.close()
        for logger in self._loggers:
            logger.removeFilter(self._divert)
        with suppress(OSError):
            self._log.close()

    def _divert(self, record: logging.LogRecord) -> bool:
        if record.thread != self._thread.ident:
            return True
        if record.levelno >= logging.WARNING:
            with suppress(OSError):
                self._log.handle(record)
        return False


def open_client(address: str, loop: LoopThread, **options: Any) -> Client:
    """Connect a client, which is Dask's default until `close_client`."""
    global _open_clients
    with _lock:
        if not _open_clients:
            config = dask.config.config
            _scheduler_setting[:] = [config["scheduler"]] if "scheduler" in config else []
        _open_clients += 1
    # In two steps, so that a client whose start is interrupted can still be closed.
    client = Client.__new__(Client)
    try:
        Client.__init__(client, address, loop=loop.loop, **options)
        check_object(client)
    except BaseException:
        with suppress(AttributeError):  # it failed before there was anything to close
            close_client(client)
        raise
    _in_use.add(client.id)
    internals.send_at_once(client)
    return client


def borrow_client(target: object) -> Client | None:
    """The user's own client, if it is Dask's default and no other `Cluster` has it."""
    if not isinstance(target, Client) or target.asynchronous or target.status != "running":
        return None
    with _lock, suppress(ValueError):
        if target.id not in _in_use and id(default_client()) == id(target):
            check_object(target)
            _borrowed.add(target.id)
            _in_use.add(target.id)
            return target
    return None


def close_client(client: Client) -> None:
    """Close a client, unless it was borrowed."""
    _in_use.discard(getattr(client, "id", ""))
    if getattr(client, "id", "") in _borrowed:
        _borrowed.remove(client.id)
        return
    try:
        with suppress(TimeoutError, OSError):
            client.close(timeout=5)
    finally:
        _restore_default()


def _restore_default() -> None:
    # Dask puts the setting back only when clients close in the reverse order of their opening.
    global _open_clients
    with _lock:
        _open_clients -= 1
        if _open_clients:
            return
        with suppress(ValueError):
            if default_client().status == "running" and not _scheduler_setting:
                return  # the user has opened one meanwhile
        dask.config.config.pop("scheduler", None)
        if _scheduler_setting:
            dask.config.config["scheduler"] = _scheduler_setting[0]

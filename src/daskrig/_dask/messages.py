"""Pickled messages of our own, over one of Dask's connections.

They are opaque bytes to Dask, which would otherwise turn tuples into lists and refuse the rest.
"""

import asyncio
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from distributed import Scheduler
from distributed.comm import Comm, connect
from distributed.protocol import to_serialize

from daskrig._dask import internals
from daskrig._system.collector import call_uncollected

RELAY = "daskrig-relay"  # the scheduler's operation for `relay`
_FRAME_BYTES = 2**16  # a larger message is a frame of its own, which Dask doesn't copy

_last_write: WeakKeyDictionary[Comm, asyncio.Task[None]] = WeakKeyDictionary()
_pickled = partial(pickle.dumps, protocol=5)


async def send(comm: Comm, message: object) -> None:
    """A closed connection is no error here: whoever reads from it notices."""
    await _write(comm, _frames(_pickled(message)))


def send_now(comm: Comm, message: object, dumps: Callable[[object], bytes] = _pickled) -> None:
    """Send in order, from a callback of the event loop, on a `dedicate`d connection."""
    frames = _frames(dumps(message))
    if not internals.is_buffered(comm):
        _last_write[comm] = asyncio.create_task(_write(comm, frames, after=_last_write.get(comm)))
        return
    # The write never waits, so it needs no task, and is over before another thread gets a turn.
    try:
        comm.write(frames).send(None)
    except (StopIteration, OSError):
        return
    raise RuntimeError("Writing to a Dask connection had to wait. Please report this.")


def _frames(data: bytes) -> list[Any]:
    # As a view, or Dask would join the frame's pieces into `bytes` again.
    return [to_serialize(memoryview(data)) if len(data) > _FRAME_BYTES else data]


async def _write(comm: Comm, frames: list[Any], after: Awaitable[None] | None = None) -> None:
    if after:
        await after
    with suppress(OSError):
        await comm.write(frames)


async def keep_sending(comm: Comm, outgoing: asyncio.Queue[Any]) -> None:
    """Send what is put in the queue, in order, until the task is cancelled."""
    while True:
        await send(comm, await outgoing.get())


async def received(comm: Comm) -> AsyncIterator[Any]:
    """Yield each message, until the connection closes."""
    with suppress(OSError):
        while True:
            yield call_uncollected(pickle.loads, internals.unpacked((await comm.read())[0]))


async def relay(comm: Comm, address: str, hello: dict[str, Any], scheduler: Scheduler) -> None:
    """In a scheduler: join a client to an operation of a worker that it can't reach itself."""

    async def pass_on(source: Comm, target: Comm) -> None:
        internals.make_patient(target)
        with suppress(OSError):
            while True:
                await target.write(await source.read())
        await target.close()

    with suppress(OSError):
        if address in scheduler.workers:
            onward = await connect(address, deserialize=False, **scheduler.connection_args)
            await onward.write({**hello, "reply": False})
            await asyncio.gather(pass_on(comm, onward), pass_on(onward, comm))
    await comm.close()

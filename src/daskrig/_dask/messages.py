"""Pickled messages of our own, over one of Dask's connections.

They are opaque bytes to Dask, which would otherwise turn tuples into lists and refuse the rest.
"""

import asyncio
import pickle
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from distributed.comm import Comm


async def send(comm: Comm, message: object) -> None:
    """A closed connection is no error here: whoever reads from it notices."""
    with suppress(OSError):
        await comm.write({"data": pickle.dumps(message)})


async def keep_sending(comm: Comm, outgoing: asyncio.Queue[Any]) -> None:
    """Send what is put in the queue, in order, until the task is cancelled."""
    while True:
        await send(comm, await outgoing.get())


async def received(comm: Comm) -> AsyncIterator[Any]:
    """Yield each message, until the connection closes."""
    with suppress(OSError):
        while True:
            yield pickle.loads((await comm.read())["data"])

"""A driver's connection to the proxy in a scheduler that runs elsewhere."""

import asyncio
import threading
from collections.abc import Callable

from distributed import Client
from distributed.comm import Comm, connect

from daskrig._attach.event_proxy import ATTACH, PULSE_SECONDS, Goodbye
from daskrig._dask.clients import LoopThread
from daskrig._dask.messages import keep_sending, received
from daskrig._worker.protocol import own_import_path

_GOODBYE_SECONDS = 12


class ProxyConnection:
    """`hear` gets each message, `tick` the seconds of silence, and `lost` is called at the end.

    All three run on the event loop. `send` and `close` are for other threads.
    """

    def __init__(
        self,
        thread: LoopThread,
        hear: Callable[[object], None],
        tick: Callable[[float], None],
        lost: Callable[[], None],
    ) -> None:
        self._thread = thread
        self._hear = hear
        self._tick = tick
        self._lost = lost
        self._outgoing: asyncio.Queue[object] = asyncio.Queue()
        self._tasks: list[asyncio.Task[None]] = []
        self._silence = 0.0
        self._leaving = False
        self._ended = threading.Event()

    async def open(self, client: Client, address: str, owner: bool) -> None:
        comm = await connect(address, **client.connection_args)
        driver = {"client": client.id, "owner": owner, "path": own_import_path()}
        await comm.write({"op": ATTACH, "reply": False, **driver})
        work = (self._read(comm), keep_sending(comm, self._outgoing), self._count_silence())
        self._tasks += map(asyncio.create_task, work)

    def send(self, message: object) -> None:
        self._thread.soon(self._outgoing.put_nowait, message)

    def close(self) -> None:
        """Wait for the proxy to clear up, which it also does if this process just dies."""
        self._leaving = True
        if self._tasks:
            self.send(Goodbye())
            self._ended.wait(_GOODBYE_SECONDS if self._silence < 5 else 1)
        for task in self._tasks:
            self._thread.soon(task.cancel)

    async def _read(self, comm: Comm) -> None:
        try:
            async for messages in received(comm):
                self._silence = 0.0
                for message in messages:
                    if isinstance(message, Goodbye):
                        return
                    self._hear(message)
        finally:
            comm.abort()
            self._ended.set()
            if not self._leaving:
                self._lost()

    async def _count_silence(self) -> None:
        # Counting ticks leaves out any time for which this process itself was suspended.
        while True:
            await asyncio.sleep(PULSE_SECONDS / 2)
            self._silence += PULSE_SECONDS / 2
            self._tick(self._silence)

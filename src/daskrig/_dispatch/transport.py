"""Take batches to their workers' channels, with whatever is too large to ride in them."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distributed import Client

from daskrig._dask import internals
from daskrig._dispatch.channel import Channel, Listener
from daskrig._dispatch.work import Work
from daskrig._events import WorkerReady
from daskrig._forwarding.printer import driver_levels
from daskrig._worker import payloads, spool
from daskrig._worker.batch_protocol import Batch, Report, RunBatch
from daskrig._worker.payloads import LargePayload

_INLINE_BYTES = 2**20  # larger batches go ahead, or through shared memory
_PIECE_BYTES = 16 * 2**20
_PIECES_AT_ONCE = 8


@dataclass
class _Sent:
    worker: WorkerReady
    payload: bytes | LargePayload
    task: asyncio.Task[None] | None = None  # that sends its large parts ahead


class Transport:
    """The dispatcher's thread calls the first methods, which return at once.

    The rest are for Dask's event loop, where it listens to the channels.
    """

    def __init__(
        self, client: Client, direct: bool, driver: str, folder: Path | None, listener: Listener
    ) -> None:
        self._client = client
        self._loop = internals.event_loop(client)
        self._direct = direct
        self._driver = driver
        self._folder = folder
        self._listener = listener
        self._channels: dict[str, Channel] = {}
        # `send` adds one before the loop hears of it, and only the loop removes it.
        self._batches: dict[int, _Sent] = {}
        # By function, the workers that it went to, each with its transfer if it is large.
        self._visited: dict[str, dict[str, asyncio.Task[None] | None]] = {}
        self._pieces = asyncio.Semaphore(_PIECES_AT_ONCE)
        self._levels: dict[str, int] = {}
        self._epoch = 0

    def send(self, batch: Batch, worker: WorkerReady, work: Work) -> None:
        data = batch.pickled()
        payload: bytes | LargePayload = data
        if len(data) > _INLINE_BYTES:
            payload = payloads.make(f"{self._driver}-batch-{batch.id}", [data], self._folder)
            data = b"" if payload.path else data
        # New log levels reach a worker ahead of the next Dask task, so the batch must wait for one.
        if (levels := driver_levels(None)) != self._levels:
            self._levels = levels
            self._epoch += 1
        self._batches[batch.id] = sent = _Sent(worker, payload)
        self._soon(self._start, sent, RunBatch(batch.id, payload, self._epoch), data, work)

    def recall(self, batch: int) -> None:
        self._soon(self._recall, batch)

    def drop(self, batch: int) -> None:
        if batch in self._batches:  # Mostly it went with its last report.
            self._soon(self._drop, batch)

    def forget(self, work: Work) -> None:
        """Free a call's function, wherever it went."""
        self._soon(self._forget, work.function.id)

    def worker_ended(self, name: str) -> None:
        self._soon(self._close, [name])

    def close(self) -> None:
        self._soon(lambda: self._close(list(self._channels)))

    def _soon(self, callback: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback, *args)

    # From the channels.

    def submitted(self, batch: int) -> None:
        self._listener.submitted(batch)

    def reported(self, batch: int, report: Report) -> None:
        try:
            if batch in self._batches:
                if report.spooled:
                    spool.restore(report.values, report.spooled)
                self._listener.reported(batch, report)
        except OSError as error:
            self._listener.broken(batch, error)
        if report.final:
            self._release(batch)
            if report.spooled:
                self._remove_file(report.spooled.name)

    def occupied(self, batch: int) -> None:
        self._listener.occupied(batch)

    def broken(self, batch: int, error: BaseException) -> None:
        self._listener.broken(batch, error)

    def unreachable(self, worker: WorkerReady, error: BaseException) -> bool:
        return self._listener.unreachable(worker, error)

    # On the event loop.

    def _start(self, sent: _Sent, run: RunBatch, data: bytes, work: Work) -> None:
        name = sent.worker.worker
        if name not in self._channels:
            self._channels[name] = Channel(
                self._client, self._direct, self._driver, sent.worker, self
            )
        channel = self._channels[name]
        visited = self._visited.setdefault(work.function.id, {})
        code = work.function.frames
        if name not in visited:
            visited[name] = None
            if isinstance(code, LargePayload) and not code.path:
                visited[name] = channel.spawn(self._send_ahead(code, work.frames, channel))
        transfer = visited[name]

        async def send_after_large_parts() -> None:
            try:
                if transfer:
                    await asyncio.shield(transfer)
                if _goes_ahead(run.payload):
                    assert isinstance(run.payload, LargePayload)
                    await self._send_ahead(run.payload, [data], channel)
                channel.run(run)
            except Exception as error:
                self.broken(run.batch, error)

        if transfer or _goes_ahead(run.payload):
            sent.task = channel.spawn(send_after_large_parts())
        else:
            channel.run(run)

    async def _send_ahead(
        self, large: LargePayload, frames: Sequence[bytes], channel: Channel
    ) -> None:
        *offsets, total = large.offsets
        for frame, offset in zip(frames, offsets, strict=True):
            for start in range(0, len(frame), _PIECE_BYTES):
                async with self._pieces:
                    piece = frame[start : start + _PIECE_BYTES]
                    details = (large.name, total, offset + start, piece)
                    sending = channel.spawn(channel.call(payloads.receive, *details))
                    try:
                        await asyncio.shield(sending)
                    except asyncio.CancelledError:
                        # It has a connection of its own, and may land after the order to forget.
                        sending.add_done_callback(lambda _: channel.forget(large.name))
                        raise

    def _recall(self, batch: int) -> None:
        if (sent := self._batches.get(batch)) and (
            channel := self._channels.get(sent.worker.worker)
        ):
            channel.recall(batch)

    def _drop(self, batch: int) -> None:
        if batch in self._batches:
            self._release(batch)
            self._remove_file(spool.file_name(batch))  # Its worker may have died with one.

    def _release(self, batch: int) -> None:
        if (sent := self._batches.pop(batch, None)) is None:
            return
        if sent.task:
            sent.task.cancel()
        channel = self._channels.get(sent.worker.worker)
        if channel:
            channel.acknowledge(batch)
        if isinstance(sent.payload, LargePayload):
            if sent.payload.path:
                self._remove_file(sent.payload.name)
            elif channel:
                channel.forget(sent.payload.name)

    def _remove_file(self, name: str) -> None:
        if self._folder:
            payloads.discard(name)
            (self._folder / name).unlink(missing_ok=True)

    def _forget(self, function: str) -> None:
        for name, transfer in self._visited.pop(function, {}).items():
            if transfer:
                transfer.cancel()
            if channel := self._channels.get(name):
                channel.forget(function)

    def _close(self, workers: list[str]) -> None:
        for name in workers:
            if channel := self._channels.pop(name, None):
                channel.close()


def _goes_ahead(payload: bytes | LargePayload) -> bool:
    return isinstance(payload, LargePayload) and not payload.path

"""Take batches to their workers' channels, with whatever is too large to ride in them."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeGuard

from distributed import Client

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
    channel: Channel
    payload: bytes | LargePayload
    task: asyncio.Task[None] | None = None  # that sends its large parts ahead


class Transport:
    """Everything here is on the dispatcher's event loop."""

    def __init__(
        self, client: Client, direct: bool, driver: str, folder: Path | None, listener: Listener
    ) -> None:
        self._client = client
        self._direct = direct
        self._driver = driver
        self._folder = folder
        self._listener = listener
        self._channels: dict[str, Channel] = {}
        self._batches: dict[int, _Sent] = {}
        # By function, the workers that it went to, each with its transfer if it is large.
        self._visited: dict[str, dict[Channel, asyncio.Task[None] | None]] = {}
        self._pieces = asyncio.Semaphore(_PIECES_AT_ONCE)
        self._levels: dict[str, int] = {}
        self._epoch = 0

    def send(self, batch: Batch, worker: WorkerReady, work: Work) -> None:
        data = batch.pickled()
        payload: bytes | LargePayload = data
        if len(data) > _INLINE_BYTES:
            payload = payloads.make(f"{self._driver}-batch-{batch.id}", [data], self._folder)
            data = b"" if payload.path else data
        self._notice_log_levels()
        channel = self._channel_to(worker)
        transfer = self._send_function(work, channel)
        self._batches[batch.id] = sent = _Sent(channel, payload)
        run = RunBatch(batch.id, payload, self._epoch)
        if transfer or _goes_ahead(payload):
            sent.task = channel.spawn(self._run_after(transfer, run, data, channel))
        else:
            channel.run(run)

    def recall(self, batch: int) -> None:
        if sent := self._batches.get(batch):
            sent.channel.recall(batch)

    def load_spooled(self, report: Report) -> None:
        if report.spooled:
            spool.restore(report.values, report.spooled)

    def release_if_final(self, batch: int, report: Report) -> None:
        if report.final:
            self._release(batch)
            if report.spooled:
                self._remove_file(report.spooled.name)

    def drop(self, batch: int) -> None:
        if batch in self._batches:  # Mostly it is finished.
            self._release(batch)
            self._remove_file(spool.file_name(batch))  # Its worker may have died with one.

    def forget(self, work: Work) -> None:
        """Free a call's function, wherever it went."""
        for channel, transfer in self._visited.pop(work.function.id, {}).items():
            if transfer:
                transfer.cancel()
            channel.forget(work.function.id)

    def may_report(self, worker: str) -> bool:
        return worker in self._channels and self._channels[worker].may_report

    def worker_ended(self, name: str) -> None:
        if channel := self._channels.pop(name, None):
            channel.close()
            for visited in self._visited.values():
                visited.pop(channel, None)

    def close(self) -> None:
        for channel in self._channels.values():
            channel.close()

    def _notice_log_levels(self) -> None:
        """New ones reach a worker ahead of the next Dask task, so a batch must wait for one."""
        # A process may have thousands of loggers. Setting the level of any empties this cache.
        cache = vars(logging.root)["_cache"]
        if self._driver not in cache:
            cache[self._driver] = True
            if (levels := driver_levels(None)) != self._levels:
                self._levels = levels
                self._epoch += 1

    def _channel_to(self, worker: WorkerReady) -> Channel:
        if (channel := self._channels.get(worker.worker)) is None:
            channel = Channel(self._client, self._direct, self._driver, worker, self._listener)
            self._channels[worker.worker] = channel
        return channel

    def _send_function(self, work: Work, channel: Channel) -> asyncio.Task[None] | None:
        """Once for each worker, if it is too large to ride in the batches."""
        visited = self._visited.setdefault(work.function.id, {})
        if channel not in visited:
            visited[channel] = None
            if _goes_ahead(code := work.function.frames):
                visited[channel] = channel.spawn(self._send_ahead(code, work.frames, channel))
        return visited[channel]

    async def _run_after(
        self, transfer: asyncio.Task[None] | None, run: RunBatch, data: bytes, channel: Channel
    ) -> None:
        try:
            if transfer:
                await asyncio.shield(transfer)
            if _goes_ahead(run.payload):
                await self._send_ahead(run.payload, [data], channel)
            channel.run(run)
        except Exception as error:
            self._listener.broken(run.batch, error)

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

    def _release(self, batch: int) -> None:
        sent = self._batches.pop(batch, None)
        if sent is None:
            return
        if sent.task:
            sent.task.cancel()
        sent.channel.acknowledge(batch)
        if _goes_ahead(sent.payload):
            sent.channel.forget(sent.payload.name)
        elif isinstance(sent.payload, LargePayload):
            self._remove_file(sent.payload.name)

    def _remove_file(self, name: str) -> None:
        if self._folder:
            payloads.discard(name)
            (self._folder / name).unlink(missing_ok=True)


def _goes_ahead(payload: object) -> TypeGuard[LargePayload]:
    return isinstance(payload, LargePayload) and not payload.path

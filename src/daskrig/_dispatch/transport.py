"""Take batches to their workers as Dask tasks, and bring the reports back."""

import asyncio
import pickle
import uuid
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from distributed import Client, KilledWorker

from daskrig._dask import internals
from daskrig._dispatch.work import Work
from daskrig._events import WorkerReady
from daskrig._worker import batch as worker_side
from daskrig._worker import payloads
from daskrig._worker.batch import KEY_PREFIX, Batch, Report
from daskrig._worker.payloads import LargePayload

_INLINE_BYTES = 2**20  # larger batches bypass the scheduler
_PIECE_BYTES = 16 * 2**20
_PIECES_AT_ONCE = 8
_MOST_SURPRISES = 3
_PRIORITY = 100  # above a user's graph: a batch waits for one worker, and the graph for any


class Listener(Protocol):
    """Called on Dask's event loop."""

    def submitted(self, batch: int) -> None: ...
    def reported(self, batch: int, report: Report) -> None: ...
    def broken(self, batch: int, error: BaseException) -> None: ...
    def unreachable(self, worker: WorkerReady, error: BaseException) -> None: ...


class Transport:
    """Its public methods may be called from any thread, and return at once."""

    def __init__(
        self, client: Client, direct: bool, folder: Path | None, listener: Listener
    ) -> None:
        self._client = client
        self._direct = direct
        self._folder = folder
        self._listener = listener
        self._batches: dict[int, tuple[asyncio.Task[None], WorkerReady]] = {}
        self._transfers: dict[str, dict[str, asyncio.Task[None]]] = {}
        self._visited: dict[str, dict[str, WorkerReady]] = {}
        self._tasks: dict[str, set[asyncio.Task[None]]] = {}
        self._pieces = asyncio.Semaphore(_PIECES_AT_ONCE)
        self._gone: set[str] = set()

    def send(self, batch: Batch, worker: WorkerReady, work: Work) -> None:
        data = pickle.dumps(batch, 5)
        payload: bytes | LargePayload = data
        if len(data) > _INLINE_BYTES:
            payload = payloads.make(
                f"{work.function.driver}-batch-{batch.id}", [data], self._folder
            )
            data = b"" if payload.path else data

        def start() -> None:
            self._visited.setdefault(work.function.id, {})[worker.worker] = worker
            task = self._spawn(worker, self._run_batch(batch.id, payload, data, worker, work))
            self._batches[batch.id] = (task, worker)

        self._soon(start)

    def recall(self, batch: int) -> None:
        async def ask(worker: WorkerReady) -> None:
            if report := await self._run_until_answered(worker, worker_side.recall, batch):
                self._listener.reported(batch, report)

        def start() -> None:
            if batch in self._batches:
                worker = self._batches[batch][1]
                self._spawn(worker, ask(worker))

        self._soon(start)

    def drop(self, batch: int) -> None:
        self._soon(lambda: batch in self._batches and self._batches.pop(batch)[0].cancel())

    def forget(self, work: Work) -> None:
        """Free a call's function, wherever it went."""
        function = work.function

        def start() -> None:
            for transfer in self._transfers.pop(function.id, {}).values():
                transfer.cancel()
            for worker in self._visited.pop(function.id, {}).values():
                self._run_once(worker, worker_side.forget, function.id)

        self._soon(start)

    def worker_ended(self, name: str) -> None:
        def start() -> None:
            self._gone.add(name)
            for task in self._tasks.pop(name, ()):
                task.cancel()

        self._soon(start)

    def close(self) -> None:
        for name in list(self._tasks):
            self.worker_ended(name)

    def _soon(self, callback: Callable[[], object]) -> None:
        if (loop := self._client.loop) is not None:
            with suppress(RuntimeError):  # the loop has stopped
                loop.add_callback(lambda: (callback(), None)[1])

    def _spawn(
        self, worker: WorkerReady, coroutine: Coroutine[Any, Any, None]
    ) -> asyncio.Task[None]:
        task = asyncio.create_task(coroutine)
        tasks = self._tasks.setdefault(worker.worker, set())
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())
        return task

    def _run_once(self, worker: WorkerReady, fn: Callable[..., None], *args: Any) -> None:
        if worker.worker not in self._gone:
            self._spawn(
                worker, internals.run_on(self._client, worker.address, self._direct, fn, *args)
            )

    async def _run_batch(
        self,
        batch: int,
        payload: bytes | LargePayload,
        data: bytes,
        worker: WorkerReady,
        work: Work,
    ) -> None:
        future = None
        try:
            code = work.function.frames
            if isinstance(code, LargePayload) and not code.path:
                transfers = self._transfers.setdefault(code.name, {})
                if worker.worker not in transfers:
                    transfers[worker.worker] = self._spawn(
                        worker, self._send_ahead(code, work.frames, worker)
                    )
                await asyncio.shield(transfers[worker.worker])
            if isinstance(payload, LargePayload) and not payload.path:
                await self._send_ahead(payload, [data], worker)
            # Pinned to its worker, the task is not run again behind our back when that one dies.
            key = f"{KEY_PREFIX}-{uuid.uuid4().hex}"
            future = self._client.submit(
                worker_side.run_batch,
                payload,
                key=key,
                workers=[worker.address],
                priority=_PRIORITY,
            )
            self._listener.submitted(batch)
            error = await internals.settled(future)
            if error is None:
                self._listener.reported(batch, worker_side.unspool(await self._fetch(key, worker)))
            elif not isinstance(error, KilledWorker):  # a death is reported with its cause
                self._listener.broken(batch, error)
        except Exception as error:
            self._listener.broken(batch, error)
        finally:
            if future is not None:
                future.release()
            if self._folder:
                for name in (
                    f"{work.function.driver}-batch-{batch}",
                    worker_side.spool_name(batch),
                ):
                    payloads.discard(name)
                    (self._folder / name).unlink(missing_ok=True)
            if isinstance(payload, LargePayload) and not payload.path:
                self._run_once(worker, payloads.discard, payload.name)

    async def _send_ahead(
        self, large: LargePayload, frames: Sequence[bytes], worker: WorkerReady
    ) -> None:
        *offsets, total = large.offsets
        for frame, offset in zip(frames, offsets, strict=True):
            for start in range(0, len(frame), _PIECE_BYTES):
                async with self._pieces:
                    piece = frame[start : start + _PIECE_BYTES]
                    await self._run_until_answered(
                        worker, payloads.receive, large.name, total, offset + start, piece
                    )

    async def _fetch(self, key: str, worker: WorkerReady) -> Any:
        address = worker.address if self._direct else None
        return await self._keep_trying(worker, lambda: internals.fetch(self._client, key, address))

    async def _run_until_answered(
        self, worker: WorkerReady, fn: Callable[..., Any], *args: Any
    ) -> Any:
        return await self._keep_trying(
            worker,
            lambda: internals.run_on(self._client, worker.address, self._direct, fn, *args),
        )

    async def _keep_trying(
        self, worker: WorkerReady, attempt: Callable[[], Coroutine[Any, Any, Any]]
    ) -> Any:
        """Until the worker answers or ends. One whose item holds the GIL can't answer for now."""
        loop = asyncio.get_running_loop()
        complain_at = loop.time() + 20
        surprises = 0
        while True:
            try:
                return await attempt()
            except (OSError, KeyError) as error:
                if loop.time() > complain_at:
                    complain_at = float("inf")
                    self._listener.unreachable(worker, error)
            except Exception:
                # A worker that dies as we connect can make Tornado raise other errors, but once.
                if (surprises := surprises + 1) == _MOST_SURPRISES:
                    raise
            await asyncio.sleep(0.5)

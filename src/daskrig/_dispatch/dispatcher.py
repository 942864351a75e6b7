"""Begin calls."""

import os
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal

from distributed import Client

from daskrig._dask.clients import LoopThread
from daskrig._dispatch.call import Call, Stream
from daskrig._dispatch.loop import NO_GUARD, DispatchLoop
from daskrig._dispatch.options import Options
from daskrig._dispatch.reading import as_columns
from daskrig._dispatch.work import Message, Work
from daskrig._dispatch.worker_registry import WorkerRegistry
from daskrig._errors import ConfigError, DaskrigError, TaskError
from daskrig._events import Bus, CallStarted, ItemsRestored, Notice, WorkerReady
from daskrig._snapshot.code import sources
from daskrig._snapshot.context import CallContext
from daskrig._snapshot.snapshot import Snapshot, Unsendable
from daskrig._snapshot.state.generators import SeenGenerators
from daskrig._snapshot.worker.restore import Place, current_folder
from daskrig._spec import Spec
from daskrig._worker import payloads
from daskrig._worker.batch_protocol import Function
from daskrig._worker.exceptions import summary
from daskrig._worker.protocol import own_import_path

if TYPE_CHECKING:
    from daskrig._checkpoint.inputs import Inputs
    from daskrig._checkpoint.store.folder import Store

Kind = Literal["map", "stream", "tiles", "submit", "reduce"]

_INLINE_BYTES = 16 * 1024  # a function this small rides in every batch, and is loaded once


def name_of(fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__name__", type(fn).__name__))


class Dispatcher:
    def __init__(
        self,
        thread: LoopThread,
        spec: Spec,
        bus: Bus,
        registry: WorkerRegistry,
        client: Client,
        direct: bool,
        shared_folder: Path | None,
        as_worker: Callable[[], AbstractContextManager[None]],
        context: CallContext,
        calls: Iterator[int] | None = None,  # their numbers, which all of a cluster's pools share
    ) -> None:
        self.spec = spec
        self.bus = bus
        self.registry = registry
        self.client = client
        self.shared_folder = shared_folder
        self.as_worker = as_worker
        self._context = context
        sources.read_all()
        self.id = uuid.uuid4().hex[:12]
        self.in_process = spec.backend == "debug"
        self.loop = DispatchLoop(
            thread, spec, bus, registry, self.id, client, direct, shared_folder
        )
        self._calls = calls or count(1)
        self._open = True
        self._has_told_of_turns = False
        self._pid = os.getpid()
        registry.forward_to(self.loop.hear)

    def workers(self) -> list[WorkerReady]:
        return self.registry.ready()

    def slots(self) -> int:
        present = sum(worker.threads for worker in self.workers())
        return max(1, present, self.registry.wanted * self.spec.threads)

    def map(
        self, fn: Callable[..., Any], iterables: Sequence[Iterable[Any]], options: Options
    ) -> list[Any]:
        with ExitStack() as undo:
            return self._begin(fn, iterables, options, undo, kind="map").collect(options.errors)

    def stream(
        self,
        fn: Callable[..., Any],
        iterables: Sequence[Iterable[Any]],
        options: Options,
        **details: Any,
    ) -> Stream[Any]:
        """See `_begin` for the details."""
        with ExitStack() as undo:
            call = self._begin(fn, iterables, options, undo, **{"kind": "stream", **details})
            stream: Stream[Any] = Stream(call)
            call.read_ahead()
            undo.pop_all()
        return stream

    def snapshot(self, fn: Any, name: str, seen: SeenGenerators | None = None) -> Snapshot:
        """Take the account of a call's code and state."""
        try:
            return Snapshot(fn, self._context, seen=seen)
        except Unsendable as error:
            cause = error.__cause__ or error
            if isinstance(cause, ConfigError):
                raise cause from None
            culprit = f"`{error.name}`" if error.name else "Something that it carries or refers to"
            raise TaskError(
                f"The function {name} can't be pickled ({summary(cause)}).\n"
                f"  {culprit} can't be sent to workers. Open files, locks and connections inside "
                "the function, or build them with `Preload`.",
                kind="pickle",
                attempts=0,
            ) from cause

    def make_work(
        self,
        name: str,
        snapshot: Snapshot,
        options: Options,
        inbox: SimpleQueue[Message],
        notes_files: bool = False,
        are_calls: bool = False,
    ) -> Work:
        if snapshot.findings.needs_own_process:
            self._tell_of_turns(name)
        number = next(self._calls)
        id = f"{self.id}-function-{number}"
        frames = snapshot.take_frames()
        sent: tuple[bytes, ...] | payloads.LargePayload
        pieces: list[bytes] = []
        if sum(map(len, frames)) <= _INLINE_BYTES:
            sent = tuple(map(bytes, frames))
        else:
            sent = payloads.make(id, frames, self.shared_folder)
            if self.in_process:
                for frame, offset in zip(frames, sent.offsets, strict=False):
                    payloads.receive(id, sent.offsets[-1], offset, frame)
            elif not sent.path:
                pieces = [bytes(frame) for frame in frames]
        function = Function(id, sent, self.id, current_place(), notes_files, self.shared_folder)
        function = replace(function, are_calls=are_calls)
        return Work(number, name, options, snapshot, function, pieces, inbox)

    def check(self, fn: Any, options: Options) -> None:
        """Raise whatever stands in the way of a call."""
        self.check_open()
        if not callable(fn):
            raise TypeError(
                f"The first argument must be the function to run, not a {type(fn).__name__}."
            )
        self.registry.raise_unreported_failure()
        if options.timeout and self.in_process:
            self._say("`timeout` is ignored under `debug`, where items run in the driver.")
        elif (
            options.timeout and (workers := self.workers()) and not any(w.guarded for w in workers)
        ):
            raise ConfigError(NO_GUARD)

    def check_open(self) -> None:
        if not self._open:
            raise DaskrigError(
                "The cluster is closed. Make the call inside its `with` block, or start another."
            )
        if os.getpid() != self._pid:
            raise DaskrigError(
                "A cluster can't be used from a forked process. Use threads, or start another."
            )

    def close(self) -> None:
        if self._open:
            self._open = False
            self.loop.close()

    def _say(self, text: str) -> None:
        self.bus.emit(Notice(text))

    def _tell_of_turns(self, name: str) -> None:
        threads = max([self.spec.threads, *(worker.threads for worker in self.workers())])
        if threads > 1 and not (self._has_told_of_turns or self.in_process):
            self._has_told_of_turns = True
            self._say(
                f"{name} changes the current folder or the environment, which a worker's threads "
                "share, so each worker runs one of its items at a time. Pass `cwd=` and `env=` to "
                "`subprocess` instead, or use more workers with `threads=1`."
            )

    def _begin(
        self,
        fn: Callable[..., Any],
        iterables: Sequence[Iterable[Any]],
        options: Options,
        undo: ExitStack,  # ends the call, wherever Ctrl-C or an error cuts its start short
        *,
        kind: Kind,
        name: str | None = None,
        total: int | None = None,  # items in the input, where it has no length
        grid: tuple[int, ...] = (),
        restored: int = 0,  # items that the caller has left out of the input
        indices: Iterable[int] | None = None,  # of the items, if not 0, 1, 2...
        label: Callable[[int], str] | None = None,  # names an item in messages
        quiet: bool = False,  # keep it out of progress and the record
        ahead: int | None = None,  # the most items to have read and not yet yielded
        inputs: "Inputs | None" = None,  # of a checkpoint that the caller keeps
        seen: SeenGenerators | None = None,  # generators that earlier calls' items were given
        prepare: Callable[[Work], None] | None = None,  # may change it before it is opened
    ) -> Call:
        self.check(fn, options)
        total = length_of(kind, iterables) if total is None else total
        rows: Iterator[tuple[Any, ...]] = zip(*iterables, strict=True)
        if total is None and len(iterables) > 1:
            rows = _checked(kind, rows)
        items = enumerate(rows) if indices is None else zip(indices, rows, strict=True)
        name = name or name_of(fn)
        snapshot = self.snapshot(fn, name, seen)
        kept = None
        if options.checkpoint:
            from daskrig._checkpoint.results import KeptResults

            self.loop.wait_for_cancelled()
            ours = [str(self.spec.runs_dir)]
            kept = KeptResults(
                options.checkpoint, snapshot, options.key, options.if_changed, ours, self._say
            )
            undo.callback(_close_quietly, kept.checkpoint)
        columns = None
        if not (kept or options.affinity or indices):
            columns = as_columns(iterables, snapshot, lazily=kind != "map")
        work = self.make_work(name, snapshot, options, SimpleQueue(), bool(kept or inputs))
        work.columns = columns
        work.kept = kept
        work.inputs = inputs
        work.label = label
        work.quiet = quiet
        work.steals_at_once = kind == "tiles"
        work.halt = kind == "map" and options.errors == "raise"
        work.in_memory = all(type(iterable) in (range, list, tuple) for iterable in iterables)
        if prepare:
            prepare(work)
        may_block = kind == "stream" and total is None and not self.in_process
        call = Call(
            self.loop,
            self.bus,
            work,
            items,
            total=total,
            may_block=may_block,
            ahead=ahead,
            as_worker=self.as_worker,
        )
        undo.callback(call.end, "cancelled")
        if not quiet:
            self.bus.emit(
                CallStarted(work.id, kind, name, None if total is None else total + restored, grid)
            )
            if restored:
                self.bus.emit(ItemsRestored(work.id, restored))
        self.loop.open(work, resumed=bool(restored or (kept and kept.checkpoint.kept)))
        return call


def _close_quietly(checkpoint: "Store") -> None:
    with suppress(DaskrigError):  # The dispatcher's thread has mostly closed it, and reported this.
        checkpoint.close()


def current_place() -> Place:
    return _place(current_folder(), *sys.path)


@lru_cache(1)
def _place(folder: str, *_import_path: str) -> Place:
    return Place(folder, own_import_path())


def _unequal(method: str, evidence: object) -> ValueError:
    return ValueError(
        f"The inputs of `{method}` have different lengths: {evidence}. "
        "For a constant argument, use `functools.partial`."
    )


def _checked(method: str, rows: Iterator[tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    try:
        yield from rows
    except ValueError as error:
        if not str(error).startswith("zip() argument"):
            raise
        raise _unequal(
            method, str(error).replace("zip() ", "").replace("argument", "input")
        ) from None


def length_of(method: str, iterables: Sequence[Iterable[Any]]) -> int | None:
    if not iterables:
        raise TypeError(f"`{method}` needs the function's inputs: `cluster.{method}(fn, items)`.")
    lengths = []
    for iterable in iterables:
        try:
            lengths.append(len(iterable))  # type: ignore[arg-type]
        except (TypeError, OverflowError):
            continue
    if len(set(lengths)) > 1:
        raise _unequal(method, ", ".join(map(str, lengths)))
    return lengths[0] if len(lengths) == len(iterables) else None

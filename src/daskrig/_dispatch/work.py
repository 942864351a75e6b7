"""What the thread that makes a call shares with the dispatcher's thread."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from daskrig._dispatch.failures import short_repr, task_error
from daskrig._dispatch.options import Options
from daskrig._errors import DaskrigError, TaskError
from daskrig._events import Bus, ItemFailed
from daskrig._plain_data import PlainData
from daskrig._snapshot.columns import Columns
from daskrig._snapshot.items import Items, result_loader
from daskrig._snapshot.snapshot import Snapshot
from daskrig._worker.batch_protocol import Batch, Function, Report
from daskrig._worker.exceptions import Failure
from daskrig._worker.folding import InCombine

if TYPE_CHECKING:
    from daskrig._checkpoint.inputs import Inputs
    from daskrig._checkpoint.results import KeptResults


@dataclass(eq=False)
class Work:
    """The caller adds an item to the mappings before it posts the item's index."""

    id: int
    name: str
    options: Options
    snapshot: Snapshot
    function: Function
    frames: list[bytes]  # of a function that goes to each worker in pieces
    inbox: SimpleQueue["Message"]
    halt: bool = False  # the first failure ends the call
    quiet: bool = False
    steals_at_once: bool = False
    in_memory: bool = False  # the input is, so reading it early has no effects
    label: Callable[[int], str] | None = None
    claim: Callable[["Work", Sequence[int]], None] | None = None  # told of items as they are sent
    settle_now: Callable[["Results"], bool] | None = None  # may take them in place of the inbox
    reader: Callable[..., Any] | None = None  # in place of the usual `Reader`
    kept: "KeptResults | None" = None
    inputs: "Inputs | None" = None  # told of opened files, where the caller keeps the results
    columns: Columns | None = None  # small, plain items; it then stands in for the next two
    args: dict[int, tuple[Any, ...]] = field(default_factory=dict)
    packed: dict[int, bytes] = field(default_factory=dict)
    closed: threading.Event = field(default_factory=threading.Event)
    # Written by the dispatcher.
    batch_items: int = 1
    delivered_bytes: int = 0
    # Written by the caller.
    consumed_bytes: int = 0

    def args_of(self, index: int) -> tuple[Any, ...]:
        return self.columns[index] if self.columns else self.args.get(index, ())

    def pop_args(self, indices: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        """Let go of each item's arguments as they are taken."""
        return self.columns.originals(indices) if self.columns else map(self.args.pop, indices)

    def to_send(self, indices: Sequence[int]) -> Items:
        if self.columns:
            return self.columns.to_send(indices)
        return list(map(self.packed.__getitem__, indices))

    def drop_packed(self, indices: Sequence[int]) -> None:
        for index in () if self.columns else indices:
            del self.packed[index]

    def drop_args(self, indices: Sequence[int]) -> None:
        for index in () if self.columns else indices:
            del self.args[index]

    def keep(self, indices: Sequence[int], start: int, report: Report) -> None:
        """Tell the checkpoint of results, which are at `start` and onward in the report."""
        if self.kept or self.inputs:
            positions = enumerate(indices, start) if report.opened else ()
            opened = {index: report.opened[at] for at, index in positions if at in report.opened}
            if self.kept:
                self.kept.keep(indices, report.values[start : start + len(indices)], opened)
            elif self.inputs:
                self.inputs.note(list(opened.values()))

    def note_failures(self, report: Report) -> None:
        """Tell the checkpoint of the files that failed items opened."""
        failed = [report.opened[at] for at in report.failures if at in report.opened]
        with suppress(DaskrigError):  # The next result meets the same trouble, and reports it.
            if failed and self.kept:
                self.kept.note_failures(failed)
            elif failed and self.inputs:
                self.inputs.note(failed)

    def describe(self, index: int) -> str:
        return (
            self.label(index) if self.label else f"{self.name}({short_repr(self.args_of(index))})"
        )

    def error(self, failed: "ItemError") -> TaskError:
        text = failed.describe()
        is_named = self.label or isinstance(failed.failure, InCombine)
        return task_error(
            failed.failure,
            index=failed.index,
            item=self.args_of(failed.index),
            name=text[:1].upper() + text[1:] if is_named else f"Item {failed.index}, {text},",
            attempts=failed.attempts,
            worker=failed.worker,
        )


class Results(PlainData):
    work: Work
    indices: Sequence[int]
    values: list[Any]  # plain values and pickles
    seconds: Sequence[float]
    worker: str
    attempts: Mapping[int, int]  # by index, where not 1
    size: int
    table: Sequence[bytes] = ()  # of the pickles

    @cached_property
    def load(self) -> Callable[[Any], Any]:
        return result_loader(self.table)


class ItemError(PlainData):
    work: Work
    index: int
    failure: Failure
    seconds: float = 0.0
    worker: str = ""
    attempts: int = 1

    def describe(self) -> str:
        if isinstance(self.failure, InCombine):
            return f"`combine`, for results up to that of item {self.index},"
        return self.work.describe(self.index)

    def announce(self, bus: Bus, final: bool = True) -> None:
        work = self.work
        failure = self.failure
        if not work.quiet:
            text = failure.text + failure.output
            what = (self.describe(), failure.kind, failure.message, text)
            when = (self.worker, self.seconds, self.attempts, final)
            bus.emit(ItemFailed(work.id, self.index, *what, *when))


class Aborted(PlainData):
    """The whole call has failed."""

    work: Work
    error: BaseException


class RunHere(PlainData):
    """Under `debug`, the caller runs the batch."""

    batch: Batch


Message = Results | ItemError | Aborted | RunHere | None  # None only wakes the caller

"""What a driver and a worker tell each other about batches, on a Dask connection.

Each order comes with acknowledgements: the ids of batches of which the driver wants nothing more.
A connection may break while both ends live, so neither trusts a message to have arrived:

- The worker remembers each batch, and its latest report, until that is acknowledged. It ignores an
  order to run a batch that it remembers, so nothing runs twice.
- On a new connection, the worker first sends the reports that it remembers, so none is lost. The
  driver then repeats its orders for the batches that are still open.
"""

import math
import pickle
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from daskrig._plain_data import PlainData
from daskrig._snapshot.items import Items
from daskrig._snapshot.worker.opened_files import Opened
from daskrig._snapshot.worker.restore import Addition, Place
from daskrig._system import nans
from daskrig._worker.exceptions import Failure
from daskrig._worker.folding import Folding
from daskrig._worker.payloads import LargePayload

OPERATION = "daskrig-batches"  # the worker's handler


class Function(PlainData):
    """What the batches of one call have in common."""

    id: str
    frames: tuple[bytes, ...] | LargePayload  # of its snapshot
    driver: str
    place: Place
    notes_files: bool = False  # for a checkpoint
    shared_folder: Path | None = None
    folding: Folding | None = None  # for a reduction
    are_calls: bool = False  # Each item is a `submit`, which must not see what another has changed.

    @cached_property
    def pickled(self) -> bytes:
        """It rides in every batch, so it is pickled once, and a worker loads it once."""
        return pickle.dumps(replace(self), 5)


_load_function = lru_cache(64)(pickle.loads)


class Batch(NamedTuple):
    id: int
    function: Function
    additions: Sequence[Addition]  # to the snapshot, for what the items bring
    items: Items
    table: Sequence[bytes]  # of their pickles
    budget: float  # seconds, after which the rest is handed back
    timeout: float  # per item; 0 for none
    halt: bool  # hand the rest back after a failure
    indices: Sequence[int] = ()  # of the items, for a reduction
    driver_ends_at: float = math.inf

    def pickled(self) -> bytes:
        fields = (self.id, self.function.pickled, *self[2:])
        return pickle.dumps(fields, 5) if type(self.items) is list else nans.dumps(fields)

    @staticmethod
    def load(pickled: bytes | memoryview) -> "Batch":
        id, function, *rest = pickle.loads(pickled)
        return Batch(id, _load_function(function), *rest)


@dataclass
class Report:
    """The results of a batch's first items."""

    end: int  # items from this position on will not be run
    final: bool = False
    values: list[Any] = field(default_factory=list)  # plain, or pickles; None for a failure
    seconds: "array[float]" = field(default_factory=lambda: array("d"))
    failures: dict[int, Failure] = field(default_factory=dict)  # by position
    size: int = 0  # of the pickles
    table: list[bytes] = field(default_factory=list)  # of the pickles
    opened: dict[int, Opened] = field(default_factory=dict)  # by position
    spooled: LargePayload | None = None  # the file of the values that are `Spooled`


class RunBatch(NamedTuple):
    batch: int
    payload: bytes | LargePayload
    epoch: int  # runners that were submitted in an earlier one must leave it to a new one


class Recall(NamedTuple):
    batch: int


class Forget(NamedTuple):
    name: str  # of a function, or of a payload that was sent ahead


class Reported(NamedTuple):
    batch: int
    report: Report


class Occupied(NamedTuple):
    """The answer to a `Recall`, ahead of its report, if other work holds all the threads."""

    batch: int


class RunnerEnded(NamedTuple):
    key: str
    # Output travels through the scheduler, ahead of the task's end. This report waits for both.
    after_output: Reported | None


Order = RunBatch | Recall | Forget | None  # None only carries acknowledgements
News = Reported | Occupied | RunnerEnded

# Naming its classes takes pickle longer than all the rest of a small message. So the commonest
# message in each direction travels as a plain tuple.


def order_to_wire(order: Order) -> Any:
    return tuple(order) if type(order) is RunBatch else order


def order_from_wire(data: Any) -> Order:
    return RunBatch(*data) if type(data) is tuple else data


def news_to_wire(news: News) -> Any:
    if type(news) is not Reported:
        return news
    end, final, values, seconds, *rest = vars(news.report).values()
    return news.batch, end, final, values, seconds.tobytes(), *rest


def news_from_wire(data: Any) -> News:
    if type(data) is not tuple:
        return data  # type: ignore[no-any-return]
    id, end, final, values, seconds, *rest = data
    return Reported(id, Report(end, final, values, array("d", seconds), *rest))

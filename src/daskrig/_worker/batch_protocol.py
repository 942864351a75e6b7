"""What a driver and a worker tell each other about batches, on a Dask connection.

Each order comes with acknowledgements: the ids of batches of which the driver wants nothing more.
A connection may break while both ends live, so neither trusts a message to have arrived:

- The worker remembers each batch, and its latest report, until that is acknowledged. It ignores an
  order to run a batch that it remembers, so nothing runs twice.
- On a new connection, the worker first sends the reports that it remembers, so none is lost. The
  driver then repeats its orders for the batches that are still open.
"""

from array import array
from typing import Any, NamedTuple

from daskrig._worker.batch import Report
from daskrig._worker.payloads import LargePayload

OPERATION = "daskrig-batches"  # the worker's handler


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
    return news.batch, vars(news.report) | {"seconds": news.report.seconds.tobytes()}


def news_from_wire(data: Any) -> News:
    if type(data) is not tuple:
        return data  # type: ignore[no-any-return]
    id, fields = data
    return Reported(id, Report(**fields | {"seconds": array("d", fields["seconds"])}))

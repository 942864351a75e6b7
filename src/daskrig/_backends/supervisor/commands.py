"""What the supervisor is told at the start, and the commands that it gives."""

import operator
from collections.abc import Callable

from daskrig._backends.supervisor.provider import Submission
from daskrig._events import ClusterFailed, Event, Notice
from daskrig._plain_data import PlainData
from daskrig._worker.protocol import Order

LOG = "\0"  # in a message: the end of the job's log goes here


class Rules(PlainData):
    label: str  # "Slurm"
    memory: int  # per worker
    cores: int = 1  # per worker
    pool: str = ""
    workers_per_job: int = 1
    walltime: float | None = None
    max_pending: int | None = None
    start_timeout: float = 300.0
    queue_timeout: float | None = None
    poll_seconds: tuple[float, float] = (1.0, 30.0)
    booked: Callable[[int, int], int] = operator.mul  # a job's memory, from its workers and theirs


class Submit(PlainData):
    submission: Submission


class Poll(PlainData):
    ids: list[str]


class Cancel(PlainData):
    ids: list[str]


class Tell(PlainData):
    job: str
    order: Order


class Explain(PlainData):
    """Emit the event, after putting the end of the job's log in place of `LOG` in its text."""

    event: ClusterFailed | Notice
    job: str


Command = Submit | Poll | Cancel | Tell | Explain | Event

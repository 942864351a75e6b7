"""What the driver and a launcher tell each other, besides events."""

import os
import site
import sys
from typing import Any

from daskrig._events import Event
from daskrig._plain_data import PlainData

OPERATION = "daskrig_launcher"  # the scheduler's handler, which a launcher calls
UNREACHABLE = 75  # a launcher's exit status when it can't reach the driver


class Configure(PlainData):
    """The first order: what all the launcher's workers have in common."""

    scheduler: str
    key_file: str | None  # the certificate and its key; None without TLS
    threads: int
    gpus: int
    resources: dict[str, float]
    lifetime: float | None
    interface: str | None
    ports: tuple[int, int] | None
    folder: str
    import_path: tuple[str, ...]
    log_folder: str
    scratch: str | None
    dask: dict[str, Any]
    sample_seconds: float
    setup_plugin: type[Any]  # a Dask plugin that sets a worker up, and keeps any `failure`
    leftovers: tuple[str, ...] = ()  # folders to remove if the driver dies


class StartJob(PlainData):
    job: str
    workers: int
    memory: int


class SetDeadline(PlainData):
    job: str
    seconds_left: float


class Preempted(PlainData):
    """The scheduler has warned that it will take the job away."""

    job: str
    seconds_left: float


class RetireJob(PlainData):
    """Drain the job's workers, and don't replace them."""

    job: str


class Recycle(PlainData):
    worker: str
    reason: str
    now: bool


class Stop(PlainData):
    """End all workers now, and exit."""


Order = Configure | StartJob | SetDeadline | Preempted | RetireJob | Recycle | Stop


class JobDone(Event):
    """A job has no workers left, and will start none."""

    job: str
    problem: str = ""  # why its workers could not start
    in_setup: bool = False  # the problem is a setup step's
    evicted: bool = False  # it was signalled, and only the scheduler knows why


def drain_margin(walltime: float) -> float:
    """How long before its job's end a worker takes its last item."""
    return min(60.0, max(5.0, 0.05 * walltime), walltime / 4)


def own_import_path() -> tuple[str, ...]:
    """The import path without this interpreter's own libraries: workers may have another."""
    libraries = os.path.dirname(os.path.dirname(os.__file__))
    theirs = tuple(
        map(os.path.abspath, [libraries, *site.getsitepackages(), site.getusersitepackages()])
    )
    folders = [os.path.abspath(folder) for folder in sys.path if folder or os.path.isdir(".")]
    return tuple(
        folder for folder in folders if not f"{folder}/".startswith(tuple(f"{t}/" for t in theirs))
    )

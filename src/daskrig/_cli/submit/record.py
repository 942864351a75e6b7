"""A submitted run's files, and its jobs in the queue. docs/stored-formats.md lists the files.

Processes on several machines share them, so each is written whole, and a job's script is written
before the job is sent: whoever lists the scripts knows every name that may be in the queue.
"""

import dataclasses
import json
import os
import re
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import msgspec

from daskrig import _runs
from daskrig._backends.batch.dialect import JobRequest, Settings
from daskrig._backends.batch.scheduler import (
    BatchScheduler,
    QueueFull,
    Refused,
    to_cancel,
)
from daskrig._backends.batch.script import job_script
from daskrig._backends.batch.watchdog import sweep
from daskrig._backends.shell import quote
from daskrig._backends.supervisor.provider import JobStatus, TryLater
from daskrig._cli.user_command import shell_status
from daskrig._errors import ConfigError
from daskrig._events import LIVE_JOB_STATES
from daskrig._runs import Run, write_whole

FORMAT = 1
COMMAND = "private/command.sh"
NEXT = "private/next"
GROWTH = "growth"
CANCELLED = 128 + signal.SIGTERM
STOPPED = 124  # as from `timeout`
_DAMAGE = (ValueError, RecursionError, msgspec.ValidationError)
# With the host's name, these tell which of several clusters a command speaks to.
_SITE_VARIABLES = ("SLURM_CONF", "SGE_ROOT", "SGE_CELL", "PBS_SERVER", "CONDOR_CONFIG")


def this_site() -> list[str]:
    return [socket.gethostname(), *(os.environ.get(name, "") for name in _SITE_VARIABLES)]


@dataclass(frozen=True)
class SubmitRequest:
    command: str  # to show
    folder: str
    python: str
    backend: str
    site: list[str]
    settings: Settings | None = None
    job: JobRequest | None = None  # Its name lacks the number. None: there is no scheduler.
    holds_workers: bool = False
    cluster: str = ""
    format: int = FORMAT


@dataclass(frozen=True)
class Ending:
    state: str
    exit_status: int
    text: str

    @classmethod
    def of_command(cls, status: int) -> Self:
        code = shell_status(status)
        if status < 0:
            name = signal.strsignal(-status)
            return cls("failed", code, f"the command died of signal {-status} ({name})")
        return cls("failed" if code else "finished", code, f"the command exited with status {code}")

    @classmethod
    def read(cls, run: Run) -> Self | None:
        try:
            return msgspec.convert(json.loads((run.path / _runs.ENDED).read_bytes()), cls)
        except OSError:
            return None
        except _DAMAGE:
            return cls("killed", 1, f"{_runs.ENDED} is damaged, so how it ended is unknown")

    def write(self, run: Run) -> None:
        """The first account stands. On a full disk, the scheduler's will do later."""
        if not Ending.read(run):
            with suppress(OSError):
                _write(run.path / _runs.ENDED, self)


BY_CANCEL = Ending("cancelled", CANCELLED, "`daskrig cancel` stopped it")


@dataclass(frozen=True)
class Receipt:
    """What is known of one job. Its id may not be."""

    id: str = ""
    was_listed: bool = False


class SubmittedRun:
    def __init__(self, run: Run) -> None:
        self.run = run
        path = run.path / _runs.SUBMITTED
        try:
            self.request = msgspec.convert(json.loads(path.read_bytes()), SubmitRequest)
            if self.request.format > FORMAT:
                raise ValueError("a newer daskrig wrote it")
        except (OSError, *_DAMAGE) as error:
            raise ConfigError(
                f"{path} can't be read: {error}. Use the daskrig that submitted the run, or "
                "cancel its job by hand and delete that file."
            ) from None

    @classmethod
    def begin(cls, run: Run, request: SubmitRequest) -> Self:
        _write(run.path / _runs.SUBMITTED, request)
        return cls(run)

    @cached_property
    def scheduler(self) -> BatchScheduler:
        assert self.request.settings
        return BatchScheduler(self.request.settings, self.run.path / "jobs")

    def log(self, number: int) -> Path:
        return self._file(number, "log")

    def name(self, number: int) -> str:
        assert self.request.job
        return f"{self.request.job.name}{number}"

    def driver_command(self, number: int) -> list[str]:
        # -P: a file in the current folder must not stand in for a module.
        module = "daskrig._cli.submit.driver"
        return [self.request.python, "-P", "-m", module, str(self.run.path), str(number)]

    def receipts(self) -> dict[int, Receipt]:
        """By the job's number, in order."""
        names = (path.name for path in (self.run.path / "jobs").glob("driver-*.sh"))
        numbers = sorted(int(n) for name in names for n in re.findall(r"^driver-(\d+)\.sh$", name))
        found = dict.fromkeys(numbers, Receipt())
        for number in numbers:
            with suppress(OSError, *_DAMAGE):
                text = self._file(number, "id").read_bytes()
                found[number] = msgspec.convert(json.loads(text), Receipt)
        return found

    def age(self, number: int) -> float:
        with suppress(OSError):
            return time.time() - self._file(number, "sh").stat().st_mtime
        return 0.0

    def listed(self) -> dict[int, JobStatus]:
        """Return the latest jobs that the queue knows, by number. Raises `TryLater`."""
        # A job cancels the earlier ones when it starts, so only the last few can be live.
        receipts = dict(list(self.receipts().items())[-3:])
        numbers = {self.name(number): number for number in receipts}
        ids = [receipt.id for receipt in receipts.values()]
        found = self.scheduler.find(numbers, ids if all(ids) else []) if numbers else []
        return {numbers[job.name]: job for job in found}

    def is_in_queue(self) -> bool:
        """Raises `TryLater`."""
        return any(job.state in LIVE_JOB_STATES for job in self.listed().values())

    def is_same_cluster(self) -> bool:
        """Clusters may share a home folder, and one's queue says nothing of the other's."""
        request = self.request
        if request.site == this_site():
            return True
        here = self.scheduler.dialect.cluster_name(self.scheduler.ask)
        return bool(here) and here == request.cluster

    def send(self) -> str:
        """Submit the next job, and return its id. Raises `Refused`, `TryLater` or `OSError`."""
        request = self.request
        scheduler = self.scheduler
        assert request.job
        number = max(self.receipts(), default=0) + 1
        path = self._file(number, "sh")
        job = replace(request.job, name=self.name(number), number=number, script=path.name)
        job = replace(job, folder=str(path.parent))
        body = [
            f"cd {quote(request.folder)} 2>/dev/null",
            f"exec {' '.join(map(quote, self.driver_command(number)))}",
        ]
        needed = f'"$daskrig_run/{COMMAND}"'
        text = job_script(scheduler.dialect, job, scheduler.settings, self.run.path, needed, body)
        try:
            id = scheduler.submit(job, text)[0]
        except (Refused, QueueFull):
            path.unlink(missing_ok=True)
            raise
        self._note(number, Receipt(id))
        with suppress(TryLater):
            # If the queue has listed it once, its absence later is no mere delay.
            self._note(number, Receipt(id, bool(scheduler.find([job.name], [id]))))
        return id

    def cancel_jobs(self, but: int = 0) -> None:
        """Cancel the driver's jobs. Raises `TryLater`."""
        if jobs := [job for number, job in self.listed().items() if number != but]:
            self.scheduler.cancel([job.name for job in jobs], to_cancel(jobs))

    def sweep_clusters(self) -> None:
        """Once the command is dead, cancel its clusters' jobs. Raises `TryLater`."""
        for cluster in self.run.clusters():
            if not cluster.local_driver():
                cluster.forget_driver()  # or other machines take it for live for ten minutes
                sweep(cluster.path)
                with suppress(OSError):  # `sweep` trusts only the driver's own machine
                    (cluster.path / _runs.LEDGER).unlink()

    def _file(self, number: int, suffix: str) -> Path:
        return self.run.path / "jobs" / f"driver-{number}.{suffix}"

    def _note(self, number: int, receipt: Receipt) -> None:
        with suppress(OSError):  # Its name is enough.
            _write(self._file(number, "id"), receipt)


def _write(path: Path, record: SubmitRequest | Ending | Receipt) -> None:
    write_whole(path, json.dumps(dataclasses.asdict(record)).encode())

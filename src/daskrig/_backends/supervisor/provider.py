"""What the supervisor needs from anything that runs launchers."""

from collections.abc import Collection, Sequence
from typing import Protocol

from daskrig._errors import DaskrigError
from daskrig._events import JobState
from daskrig._plain_data import PlainData

ENDING = "ending"  # the reason of a running job that the scheduler is taking down
PREEMPTED = "pre-empted"  # that of one that runs on for a grace time, which is `seconds_left`


def launch_file(pool: str) -> str:
    """Where, in the run's folder, a pool's batch jobs read how to reach the driver."""
    return f"private/launch-{pool}.json" if pool else "private/launch.json"


class Submission(PlainData):
    """Identical jobs to start."""

    name: str  # unique within the run
    count: int
    memory: int  # per worker

    @property
    def jobs(self) -> list[str]:
        """Our names for the jobs. Each launcher introduces itself by one."""
        return [f"{self.name}-{number}" for number in range(1, self.count + 1)]


class JobStatus(PlainData):
    """What a scheduler says about one job."""

    id: str
    state: JobState
    reason: str = ""
    exit_code: int | None = None
    node: str = ""
    seconds_left: float | None = None  # until its walltime ends, if it is running
    name: str = ""  # a batch scheduler's for the submission that it came with


class TryLater(DaskrigError):
    """The scheduler is down, slow or at a limit. The message says which."""


class Provider(Protocol):
    """Starts, watches and stops jobs. One thread makes all calls, and they may block."""

    label: str  # for messages: "Slurm"
    poll_seconds: tuple[float, float]  # the shortest and longest time between polls

    def submit(self, submission: Submission) -> dict[str, str]:
        """Return the scheduler's id for each job that it took, which may be fewer than all.

        The rest are asked for again at once, as a new submission. Raises `StartupError` if it
        will never take any, and `TryLater` if it took none for now, or may have: then the same
        submission comes again, unless it is no longer needed.
        """

    def poll(self, ids: Sequence[str]) -> list[JobStatus]:
        """Return the state of these jobs, leaving out any that it can't tell yet.

        Raises `TryLater` if the scheduler doesn't answer.
        """

    def cancel(self, ids: Sequence[str]) -> None:
        """End these jobs, which may have ended already. Raises `TryLater`."""

    def log_tail(self, job: str) -> str:
        """Return the last lines that a job, known by our name, printed."""

    def close(self, connected: Collection[str] = ()) -> None:
        """Leave no job behind. Those that ever connected, by our names, have been told to stop."""

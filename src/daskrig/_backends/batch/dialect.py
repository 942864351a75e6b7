"""What daskrig needs to know about a scheduler. docs/dialects.md is the public side of this.

A dialect only builds text and reads text. Dialects from other packages can't import this file,
so they are given plain objects, return plain ones, and get these defaults mixed in.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from daskrig._backends.batch.site import Ask, Site
from daskrig._events import JobState

# One job as a scheduler lists it: `id`, `name`, and any fields of `JobStatus`.
Row = Mapping[str, Any]


@dataclass(frozen=True)
class Settings:
    """The settings that are the same for all jobs of a run. None has a line break."""

    backend: str
    queue: str | None = None
    account: str | None = None
    qos: str | None = None
    memory_request: str = "job"
    directives: Sequence[str] = ()
    submit_args: Sequence[str] = ()
    cancel_args: Sequence[str] = ()


@dataclass(frozen=True)
class JobRequest:
    """What one submit command asks for. The command runs in `folder`."""

    name: str  # for the scheduler; no other command ever uses it
    script: str
    cores: int
    gpus: int
    memory: int
    seconds: int
    folder: str = ""  # which holds the script, and the logs
    count: int = 1  # more than 1: an array, numbered from 1
    submission: str = "job"
    number: int = 1  # within the submission, unless it is an array
    # The rest is for the job of `daskrig submit`.
    is_driver: bool = False  # the scheduler may start it again, since it resumes
    notify: str = ""  # a mail address
    nodes: int = 1  # `cores`, `gpus` and `memory` are for each
    whole_nodes: bool = False  # in place of `cores` and `memory`

    @property
    def mebibytes(self) -> int:
        return math.ceil(self.memory / 2**20)

    @property
    def mebibytes_per_core(self) -> int:
        return math.ceil(self.mebibytes / self.cores)

    def stem(self, index: str) -> str:
        """Return our name for the job, given the scheduler's way to write an array index."""
        return f"{self.submission}-{index if self.count > 1 else self.number}"

    def ids(self, found: Sequence[str], spelling: str) -> list[str]:
        """Return its jobs' ids, from the last of the numbers that the submit command printed."""
        if not found or self.count == 1:
            return list(found[-1:])
        return [spelling.format(found[-1], index) for index in range(1, self.count + 1)]


SMALLEST_JOB = JobRequest("daskrig", "job.sh", cores=1, gpus=0, memory=2**28, seconds=60)


class Dialect:
    label = "the scheduler"
    prefix = "#"  # of a directive
    array_index = ""  # the shell variable that numbers an array's jobs; empty: no arrays
    limit_words = r"(?!)"  # in a refusal: the queue is full for now
    outage_words = r"timed? ?out|connection refused|try again"  # it may have been taken
    version_command: Sequence[str] = ()
    passes_environment = True  # a job starts with the submit command's variables
    moves_jobs = False  # to other servers. `parse_history` then learns where to look for them
    refusal_advice = ""  # how to look up the site's rules
    sizing_options = r"(?!)"  # with their values: those of the user's that a driver can do without
    mail_directives: Sequence[str] = ()  # `{}` stands for the address
    trial_command: Sequence[str] = ()  # judges the script on its input, and submits nothing
    refuses_long_jobs = False
    identity: tuple[Sequence[str], str] = ((), "(?!)")  # a command, and what names its cluster

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def user_gave(self, pattern: str) -> bool:
        """Tell whether the user's own directives or arguments have a word that starts like this."""
        words = " ".join([*self.settings.directives, *self.settings.submit_args])
        return re.search(rf"(?<![^\s,\"']){pattern}", words) is not None

    def for_version(self, text: str) -> "Dialect":
        """Return the dialect that suits what `version_command` printed."""
        return self

    def environment(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return the environment for the scheduler's commands, given the driver's."""
        return dict(variables)

    def directives(self, job: JobRequest) -> list[str]:
        """Return the job's requests, without `prefix`. The user's own are put after them."""
        raise NotImplementedError

    def check_command(self, job: JobRequest) -> list[str]:
        """Ask, once for a run, whether the job could ever start. It may fail."""
        return []

    def parse_check(self, text: str) -> str:
        """Return why it could not, if that is certain."""
        return ""

    def submit_command(self, job: JobRequest) -> list[str]:
        raise NotImplementedError

    def submit_input(self, job: JobRequest, script: str) -> str:
        return ""

    def own_jobs_command(self, limit: str) -> list[str]:
        """List the jobs that count towards this limit. If there is none, waiting won't help."""
        return []

    def parse_submitted(self, job: JobRequest, text: str) -> list[str]:
        """Return the id of each of the `job.count` jobs in order, or none if it doesn't say."""
        raise NotImplementedError

    def queue_command(self, names: Sequence[str], ids: Sequence[str]) -> list[str]:
        """List at least the jobs with these names. `ids` are all of theirs, or else empty."""
        raise NotImplementedError

    def answered(self, exit_code: int, errors: str) -> bool:
        """Tell whether `queue_command` listed all that there is."""
        return exit_code == 0

    def parse_queue(self, text: str) -> list[Row]:
        raise NotImplementedError

    def history_command(self, names: Sequence[str], ids: Sequence[str]) -> list[str]:
        """Ask how jobs ended that the queue no longer lists. It may fail."""
        return []

    def parse_history(self, text: str) -> list[Row]:
        return self.parse_queue(text)

    def short_id(self, id: str) -> str:
        """Return the part of an id that every command spells alike."""
        return id

    def reason_command(self, id: str) -> list[str]:
        """Ask why a job waits, where the queue doesn't say. It may fail."""
        return []

    def parse_reason(self, text: str) -> str:
        return ""

    def cancel_command(self, ids: Sequence[str]) -> list[str]:
        raise NotImplementedError

    def parse_interruption(self, log: str, is_ending: bool) -> JobState:
        """Tell why a driver's job got a signal. `pending` leaves it to the scheduler.

        That is the answer where a user's cancelling can't be told from a pre-emption: only after
        the latter does the scheduler start the job again.
        """
        return "cancelled" if is_ending else "pending"

    def requeue_command(self, id: str) -> list[str]:
        """Have a running job start again, where its node may not submit another."""
        return []

    def no_mail_command(self, id: str) -> list[str]:
        """Call off a running job's mail."""
        return []

    # For `daskrig init` and `daskrig submit`. These take several commands, so they are given `ask`.

    def survey(self, ask: Ask) -> Site | None:
        """Find the site's queues and the user's accounts, if this scheduler has such things."""
        return None

    def time_limits(self, ask: Ask) -> tuple[float, float]:
        """Return the longest job that is safe to ask for, and the longest that could ever start.

        Any is safe where one that is too long is refused, and doesn't wait for ever.
        """
        return math.inf if self.refuses_long_jobs else 0, math.inf

    def cluster_name(self, ask: Ask) -> str:
        """Tell clusters apart that share a home folder: the same on all login nodes of one."""
        command, pattern = self.identity
        return " ".join(re.findall(pattern, ask(command), re.MULTILINE))


def name_pattern(names: Sequence[str]) -> str:
    """Return a wildcard for these names, which within a run differ only in their number."""
    return names[0].rstrip("0123456789") + "*"


def is_plain(text: str) -> bool:
    """Tell whether every scheduler reads this as one word, as it stands."""
    return re.fullmatch(r"\w[\w@.,:/+=-]*", text, re.ASCII) is not None


def clock_text(seconds: int) -> str:
    """Write `HH:MM:SS`, with as many hours as it takes."""
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def clock_seconds(text: str) -> int | None:
    """Read `[[D-]HH:]MM:SS`. Anything else, such as `UNLIMITED`, is None."""
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text.strip())
    if not match:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds

"""Runs a dialect's commands.

Whatever a dialect raises on text that it didn't expect counts as "no answer", never as news.
"""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

from daskrig._backends.batch.dialect import SMALLEST_JOB, JobRequest, Row, Settings
from daskrig._backends.batch.dialects import dialect_for
from daskrig._backends.batch.script import job_script
from daskrig._backends.supervisor.provider import ENDING, JobStatus, TryLater
from daskrig._errors import StartupError
from daskrig._events import LIVE_JOB_STATES, JobState
from daskrig._system import commands
from daskrig._system.files import quotable

COMMAND_SECONDS = 45.0
EXTRA_SECONDS = 10.0  # for what a run can do without: history and reasons
MOST_MOVES = 3  # of a job from server to server, that one poll follows
IDS_PER_COMMAND = 2000  # or names: below the limit on an argument's length


class Refused(Exception):
    """The scheduler didn't take a submission. The message is its own."""


class QueueFull(TryLater):
    """The scheduler didn't take a submission, but will when other jobs have ended."""


class Unconfirmed(TryLater):
    """The scheduler may or may not have taken a submission."""


class BatchScheduler:
    def __init__(self, settings: Settings, folder: Path | None = None) -> None:
        """Its commands run in `folder`, by default the current one."""
        self.settings = settings
        self._folder = folder or Path.cwd()
        self._is_checked = False
        self._given_up: set[str] = set()
        self.dialect = dialect_for(settings)
        self._environment = dict(os.environ)
        if self.dialect.version_command:
            reply = self._run(self.dialect.version_command, EXTRA_SECONDS)
            self.dialect = self.dialect.for_version(reply.output + reply.errors)
        self._environment = self.dialect.environment(os.environ)

    def require_commands(self) -> None:
        dialect = self.dialect
        job = SMALLEST_JOB
        for program, *_ in (
            dialect.submit_command(job),
            dialect.queue_command([job.name], []),
            dialect.cancel_command(["1"]),
        ):
            if not shutil.which(program, path=self._environment.get("PATH")):
                raise StartupError(
                    f"{dialect.label}'s `{program}` command was not found on this machine's PATH.\n"
                    f"  Run this on a login node, or load the module that has `{program}`. "
                    'To work on this machine instead, use the "local" back end.'
                )

    def check(self, job: JobRequest) -> str:
        """Return why such a job could never start, if the scheduler takes it all the same."""
        command = self.dialect.check_command(job)
        return self.dialect.parse_check(self._run(command, EXTRA_SECONDS).words) if command else ""

    def try_out(self, job: JobRequest) -> str:
        """Return the scheduler's words if it would refuse this job. Nothing is submitted."""
        dialect = self.dialect
        if not dialect.trial_command:
            return self.check(job)
        script = job_script(dialect, job, self.settings, self._folder, "/", [])
        reply = self._run(
            [*dialect.trial_command, *self.settings.submit_args], COMMAND_SECONDS, script
        )
        is_passing = _line_with(dialect.outage_words, reply.words)
        return reply.words if reply.exit_code and not is_passing else ""

    def ask(self, command: Sequence[str]) -> str:
        """Return the output of a command that a run can do without, or nothing if it failed."""
        reply = self._run(command, EXTRA_SECONDS) if command else None
        return reply.output if reply and reply.exit_code == 0 else ""

    def requeue(self, id: str) -> bool:
        command = self.dialect.requeue_command(id)
        return bool(command) and self._run(command, EXTRA_SECONDS).exit_code == 0

    def submit(self, job: JobRequest, script: str) -> list[str]:
        """Write the script, send it, and return the jobs' ids.

        Raises `Refused`, `QueueFull`, `Unconfirmed` or `OSError`.
        """
        if not self._is_checked and (never := self.check(job)):
            raise Refused(never)
        self._is_checked = True
        path = self._folder / job.script
        path.write_bytes(os.fsencode(script))
        path.chmod(0o755)
        try:
            return self._send(job, script)
        except Unconfirmed:  # Only the answer may have been lost.
            with suppress(TryLater):
                # Of an array that is listed in part, we can't tell which job is which.
                if len(ids := ids_in_order(self.find([job.name]))) == job.count:
                    return ids
            raise

    def _send(self, job: JobRequest, script: str) -> list[str]:
        dialect = self.dialect
        command = dialect.submit_command(job)
        reply = self._run(command, COMMAND_SECONDS, dialect.submit_input(job, script))
        if reply.exit_code == 0:
            with suppress(Exception):
                if len(ids := dialect.parse_submitted(job, reply.output)) == job.count:
                    return ids
            raise Unconfirmed(f"{reply.program} gave no job id: {reply.summary}")
        finished = reply.exit_code is not None and reply.exit_code > 0
        if finished and (limit := _line_with(dialect.limit_words, reply.words)):
            if job.count == 1 and (command := dialect.own_jobs_command(limit)):
                own = self._run(command, EXTRA_SECONDS)
                if own.exit_code == 0 and not re.search(r"^\d", own.output, re.MULTILINE):
                    raise Refused(reply.words)
            raise QueueFull(f"submit limit reached: {limit}")
        outage = _line_with(dialect.outage_words, reply.words)
        if outage or not finished:
            raise Unconfirmed(f"{dialect.label} is not answering: {outage or reply.summary}")
        raise Refused(reply.words)

    def find(self, names: Collection[str], ids: Sequence[str] = ()) -> list[JobStatus]:
        """Return the jobs with these names that the scheduler knows. Raises `TryLater`."""
        dialect = self.dialect
        found = self._list(names, ids)
        for _ in range(MOST_MOVES if dialect.moves_jobs else 0):
            listed = {job.id for job in found}
            missing = [id for id in ids if id not in listed]
            if not missing:
                break
            before = dialect.queue_command(sorted(names), missing)
            self.history(names, missing)
            if dialect.queue_command(sorted(names), missing) == before:
                break
            found += [job for job in self._list(names, missing) if job.id not in listed]
        return found

    def _list(self, names: Collection[str], ids: Sequence[str]) -> list[JobStatus]:
        queries = {
            tuple(self.dialect.queue_command(some_names, some_ids)): None
            for some_names in _chunks(sorted(names))
            for some_ids in (_chunks(ids) if ids else [ids])
        }
        found = []
        for command in queries:
            reply = self._run(command, COMMAND_SECONDS)
            if reply.exit_code is None or not self.dialect.answered(reply.exit_code, reply.errors):
                raise TryLater(f"{self.dialect.label} is not answering: {reply.summary}")
            try:
                found += _statuses(self.dialect.parse_queue(reply.output), names)
            except Exception as error:
                why = quotable(f"{type(error).__name__}: {error}")[:200]
                raise TryLater(f"{reply.program}'s answer can't be read ({why})") from error
        return self._as_asked(found, ids)

    def _as_asked(self, jobs: list[JobStatus], ids: Sequence[str]) -> list[JobStatus]:
        spelled = {self.dialect.short_id(id): id for id in ids}
        return [replace(job, id=spelled.get(self.dialect.short_id(job.id), job.id)) for job in jobs]

    def history(self, names: Collection[str], ids: Sequence[str]) -> list[JobStatus]:
        command = self.dialect.history_command(sorted(names), ids[:IDS_PER_COMMAND])
        if text := self._extra("history", command):
            with suppress(Exception):
                return self._as_asked(_statuses(self.dialect.parse_history(text), names), ids)
        return []

    def reason(self, id: str) -> str:
        if text := self._extra("reason", self.dialect.reason_command(id)):
            with suppress(Exception):
                return quotable(self.dialect.parse_reason(text))
        return ""

    def cancel(self, names: Collection[str], ids: Sequence[str]) -> None:
        """Raises `TryLater`."""
        for some in _chunks(ids):
            command = self.dialect.cancel_command(some)
            reply = self._run(command, COMMAND_SECONDS)
            # Most of them also complain of jobs that had ended anyway.
            if reply.exit_code != 0 and set(some) & set(to_cancel(self.find(names, some))):
                if self.dialect.cancel_command(some) == command:
                    raise TryLater(f"{reply.program} failed: {reply.summary}")
                self.cancel(names, some)  # The search has shown where they have moved.

    def _extra(self, kind: str, command: Sequence[str]) -> str:
        if not command or kind in self._given_up:
            return ""
        reply = self._run(command, EXTRA_SECONDS)
        if reply.exit_code is None:  # It is missing here, or costs the site too much.
            self._given_up.add(kind)
            return ""
        return reply.output

    def _run(self, command: Sequence[str], seconds: float, given: str = "") -> commands.Reply:
        folder = self._folder if self._folder.is_dir() else Path("/")
        return commands.run(command, seconds, self._environment, folder, given)


def to_cancel(jobs: Iterable[JobStatus]) -> list[str]:
    return [job.id for job in jobs if job.state in LIVE_JOB_STATES and job.reason != ENDING]


def ids_in_order(jobs: Iterable[JobStatus]) -> list[str]:
    """Sort the jobs of an array by index."""
    ids = {job.id for job in jobs}
    return sorted(ids, key=lambda id: [int(number) for number in re.findall(r"\d+", id)])


def _statuses(rows: Iterable[Row], names: Collection[str]) -> list[JobStatus]:
    """Keep the rows with these names, and trust none of their types."""
    found = []
    for row in (row for row in rows if row["name"] in names):
        if row["state"] not in get_args(JobState):
            raise ValueError(f"{row['state']!r} is not a state")
        code = row.get("exit_code")
        left = row.get("seconds_left")
        status = JobStatus(
            id=quotable(str(row["id"])),
            state=row["state"],
            reason=quotable(row.get("reason") or ""),
            exit_code=None if code is None else int(code),
            node=quotable(row.get("node") or ""),
            seconds_left=None if left is None else float(left),
            name=row["name"],
        )
        found.append(status)
    return found


def _chunks(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (ids[at : at + IDS_PER_COMMAND] for at in range(0, len(ids), IDS_PER_COMMAND))


def _line_with(pattern: str, text: str) -> str:
    return next((line for line in text.split("\n") if re.search(pattern, line, re.IGNORECASE)), "")

"""Runs a dialect's commands."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from daskrig._backends.batch.dialect import Job, Row, Settings
from daskrig._backends.batch.dialects import dialect_for
from daskrig._backends.fleet.jobs import ENDING, TryLater
from daskrig._errors import StartupError
from daskrig._events import LIVE_JOB_STATES

T = TypeVar("T")

COMMAND_SECONDS = 45.0
EXTRA_SECONDS = 10.0  # for what a run can do without: history and reasons
IDS_PER_COMMAND = 2000  # or names: below the limit on an argument's length


class Refused(Exception):
    """The scheduler didn't take a submission. The message is its own."""


class QueueFull(TryLater):
    """The scheduler didn't take a submission, but will when other jobs have ended."""


class Unconfirmed(TryLater):
    """The scheduler may or may not have taken a submission."""


@dataclass(frozen=True)
class Reply:
    program: str
    exit_code: int | None  # None: it didn't finish
    output: str
    errors: str

    @property
    def words(self) -> str:
        """What it said, to quote to the user."""
        text = re.sub(r"[^\S\n]+", " ", f"{self.errors}\n{self.output}")
        lines = ["".join(filter(str.isprintable, line)).strip() for line in text.split("\n")]
        said = "\n".join([line[:500] for line in lines if line][:20])
        return said or f"{self.program} exited with status {self.exit_code}"

    @property
    def summary(self) -> str:
        return self.words.split("\n")[0][:200]


class Scheduler:
    def __init__(self, settings: Settings, folder: Path) -> None:
        self._folder = folder
        self._given_up: set[str] = set()
        self.dialect = dialect_for(settings)
        self._environment = dict(os.environ)
        if self.dialect.version_command:
            reply = self._run(self.dialect.version_command, EXTRA_SECONDS)
            self.dialect = self.dialect.for_version(reply.output + reply.errors)
        self._environment = self.dialect.environment(os.environ)

    def require_commands(self, job: Job) -> None:
        dialect = self.dialect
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

    def check(self, job: Job) -> str:
        """Return why such a job could never start, if the scheduler takes it all the same."""
        command = self.dialect.check_command(job)
        return self.dialect.parse_check(self._run(command, EXTRA_SECONDS).words) if command else ""

    def submit(self, job: Job, script: str) -> list[str]:
        """Return the ids. Raises `Refused`, `QueueFull` or `Unconfirmed`."""
        dialect = self.dialect
        command = dialect.submit_command(job)
        reply = self._run(command, COMMAND_SECONDS, dialect.submit_input(job, script))
        if reply.exit_code == 0:
            if len(ids := dialect.parse_submitted(job, reply.output)) == job.count:
                return ids
            raise Unconfirmed(f"{reply.program} gave no job id: {reply.summary}")
        finished = reply.exit_code is not None and reply.exit_code > 0
        if finished and (limit := _line_with(dialect.limit_words, reply.words)):
            raise QueueFull(f"submit limit reached: {limit}")
        outage = _line_with(dialect.outage_words, reply.words)
        if outage or not finished:
            raise Unconfirmed(f"{dialect.label} is not answering: {outage or reply.summary}")
        raise Refused(reply.words)

    def find(self, names: Collection[str], ids: Sequence[str] = ()) -> list[Row]:
        """Return the jobs with these names that the scheduler knows. Raises `TryLater`."""
        commands = {
            tuple(self.dialect.queue_command(some_names, some_ids)): None
            for some_names in _chunks(sorted(names))
            for some_ids in (_chunks(ids) if ids else [ids])
        }
        rows: list[Row] = []
        for command in commands:
            reply = self._run(command, COMMAND_SECONDS)
            if reply.exit_code is None or not self.dialect.answered(reply.exit_code, reply.errors):
                raise TryLater(f"{self.dialect.label} is not answering: {reply.summary}")
            try:
                rows += self.dialect.parse_queue(reply.output)
            except (ValueError, LookupError, SyntaxError) as error:
                raise TryLater(f"{reply.program}'s answer can't be read: {error}") from error
        return [row for row in rows if row["name"] in names]

    def history(self, names: Collection[str], ids: Sequence[str]) -> list[Row]:
        command = self.dialect.history_command(sorted(names), ids[:IDS_PER_COMMAND])
        rows = self._extra("history", command, self.dialect.parse_history) or []
        return [row for row in rows if row["name"] in names]

    def reason(self, id: str) -> str:
        command = self.dialect.reason_command(id)
        return self._extra("reason", command, self.dialect.parse_reason) or ""

    def cancel(self, names: Collection[str], ids: Sequence[str]) -> None:
        """Raises `TryLater`."""
        for some in _chunks(ids):
            reply = self._run(self.dialect.cancel_command(some), COMMAND_SECONDS)
            # Most of them also complain of jobs that had ended anyway.
            if reply.exit_code != 0 and set(some) & set(to_cancel(self.find(names, some))):
                raise TryLater(f"{reply.program} failed: {reply.summary}")

    def _extra(self, kind: str, command: Sequence[str], parse: Callable[[str], T]) -> T | None:
        if not command or kind in self._given_up:
            return None
        reply = self._run(command, EXTRA_SECONDS)
        if reply.exit_code is None:  # It is missing here, or costs the site too much.
            self._given_up.add(kind)
            return None
        try:
            return parse(reply.output)
        except (ValueError, LookupError, SyntaxError):
            return None

    def _run(self, command: Sequence[str], seconds: float, given: str = "") -> Reply:
        # Files, not pipes: a site's wrapper may leave a process behind that holds them open.
        with contextlib.ExitStack() as stack:
            try:
                files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(3)]
                files[0].write(os.fsencode(given))
                files[0].seek(0)
                # In its own session, so that Ctrl-C doesn't cut a submission in half.
                process = subprocess.Popen(
                    command,
                    stdin=files[0],
                    stdout=files[1],
                    stderr=files[2],
                    cwd=self._folder if self._folder.is_dir() else "/",
                    env=self._environment,
                    start_new_session=True,
                )
            except OSError as error:
                return Reply(command[0], None, "", f"{command[0]}: {error.strerror}")
            try:
                code, note = process.wait(seconds), ""
            except subprocess.TimeoutExpired:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                code, note = None, f"{command[0]} timed out after {seconds:g} s\n"
            for file in files:
                file.seek(0)
            output, errors = (file.read().decode(errors="replace") for file in files[1:])
            return Reply(command[0], code, output, note + errors)


def to_cancel(rows: Sequence[Row]) -> list[str]:
    live = (row for row in rows if row["state"] in LIVE_JOB_STATES)
    return [row["id"] for row in live if row.get("reason") != ENDING]


def _chunks(ids: Sequence[str]) -> Iterator[Sequence[str]]:
    return (ids[at : at + IDS_PER_COMMAND] for at in range(0, len(ids), IDS_PER_COMMAND))


def _line_with(pattern: str, text: str) -> str:
    return next((line for line in text.split("\n") if re.search(pattern, line, re.IGNORECASE)), "")

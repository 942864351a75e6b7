"""Starts, watches and stops the jobs of one run on a batch scheduler."""

import itertools
import os
import re
import secrets
import sys
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from daskrig._backends.batch import script
from daskrig._backends.batch.dialect import JobRequest
from daskrig._backends.batch.ledger import Ledger
from daskrig._backends.batch.refusals import rejection
from daskrig._backends.batch.scheduler import (
    BatchScheduler,
    QueueFull,
    Refused,
    Unconfirmed,
    ids_in_order,
    to_cancel,
)
from daskrig._backends.batch.watchdog import Watchdog
from daskrig._backends.supervisor.backoff import Backoff
from daskrig._backends.supervisor.provider import JobStatus, Submission, TryLater, launch_file
from daskrig._errors import StartupError
from daskrig._events import LIVE_JOB_STATES
from daskrig._runs import write_whole
from daskrig._spec import Spec
from daskrig._system.files import log_tail
from daskrig._system.polling import polls

SINGLES_AT_ONCE = 20  # without arrays; the supervisor asks again for the rest
MISSING_SECONDS = 4.0  # an ended job may not be in the history yet
UNLISTED_SECONDS = 90.0  # nor a new one in the queue, where a site answers from a cache
UNCONFIRMED_SECONDS = 600.0  # how long a lost submission is looked out for
REASON_SECONDS = (3.0, 120.0)  # between two questions why jobs wait, at first and at most
EXIT_SECONDS = 8.0  # at the end, for jobs to exit by themselves
STARTING_EXIT_SECONDS = 2.0  # for one that never connected, and may be in a long prologue
CLOSE_SECONDS = 25.0
# Slurm without cgroups calls such a job failed or cancelled, and PBS without history forgets it.
MEMORY_KILL = re.compile(r"error: Exceeded job memory limit|PBS: job killed: p?v?mem\b")


class BatchProvider:
    """See `Provider`. The thread `daskrig-jobs` makes the calls, except for two.

    `log_tail` only reads files, on Dask's event loop. `close` comes after that thread has ended.
    """

    poll_seconds = (1.0, 30.0)

    def __init__(
        self, spec: Spec, run_dir: Path, notify: Callable[[str], None], pool: str = ""
    ) -> None:
        self._pool = pool
        self._spec = spec
        self._notify = notify
        self._run_dir = run_dir.absolute()
        self._folder = self._run_dir / "jobs"
        self._driver_folder = Path.cwd()
        settings = script.settings_of(spec)
        self._scheduler = BatchScheduler(settings, self._folder)
        self._scheduler.require_commands()
        self.label = self._scheduler.dialect.label

        passed_on = self._scheduler.dialect.passes_environment
        self._exports = "" if passed_on else script.exports(os.environ)

        token = secrets.token_hex(4)
        self._new_names = (f"daskrig-{token}-{number}" for number in itertools.count(1))
        self._names: dict[str, str] = {}  # the scheduler's name, by id
        self._ours: dict[str, str] = {}  # our name, by id
        self._unconfirmed: dict[JobRequest, float] = {}  # when each was sent
        self._missing_since: dict[str, float] = {}
        self._ever_listed: set[str] = set()
        self._pending_reason = ""
        self._reason_pace = Backoff(*REASON_SECONDS)
        self._largest_array = sys.maxsize if self._scheduler.dialect.array_index else 1
        self._room = sys.maxsize  # a guess at what submit limits leave

        self._ledger = Ledger(self._run_dir, pool)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._ledger.begin(settings)
        except OSError as error:
            raise self._unwritable(error) from error
        # One serves all pools. Its provider is the first to begin, and the last to close.
        self._watchdog = None if pool else Watchdog(self._run_dir)

    def submit(self, submission: Submission) -> dict[str, str]:
        """Try one array, and else single jobs. A refusal halves what is tried next time."""
        one = script.job_of(self._spec, submission.memory)
        one = replace(one, submission=submission.name, folder=str(self._folder))
        if found := self._look_for_unconfirmed(submission):
            return found
        count = min(submission.count, self._largest_array, self._room)
        array_refused = False
        if count > 1:
            try:
                taken = self._send(replace(one, count=count, script=f"{submission.name}.sh"))
            except QueueFull:
                self._room = count // 2
            except Refused:
                array_refused = True  # Sites word this as they like; a single job tells.
            else:
                self._room = max(self._room, 2 * count)
                return taken
        taken = {}
        wanted = min(submission.count, SINGLES_AT_ONCE)
        for number, name in enumerate(submission.jobs[:wanted], 1):
            file = f"{submission.name if number == 1 else name}.sh"
            try:
                taken |= self._send(replace(one, number=number, script=file))
            except (TryLater, Refused) as error:
                if isinstance(error, QueueFull):
                    self._room = 1
                if taken:
                    break
                if isinstance(error, TryLater):
                    raise
                raise rejection(self._scheduler.dialect, str(error)) from None
        else:
            self._room = max(self._room, 2 * wanted)
        if array_refused:
            self._largest_array = count // 2
        return taken

    def _send(self, job: JobRequest) -> dict[str, str]:
        job = replace(job, name=next(self._new_names))
        dialect = self._scheduler.dialect
        text = script.render(dialect, job, self._spec, self._run_dir, self._driver_folder)
        try:
            if self._exports:
                variables = self._run_dir / script.VARIABLES_FILE
                variables.parent.mkdir(mode=0o700, exist_ok=True)
                # In one move, since a job of another pool may be reading it.
                write_whole(variables, os.fsencode(self._exports), 0o600)
                self._exports = ""
            # Before the command runs: the driver may die while it does.
            self._ledger.intend(job.name)
            return self._adopt(job, self._scheduler.submit(job, text))
        except Unconfirmed:
            self._unconfirmed[job] = time.monotonic()
            raise
        except (Refused, QueueFull):
            self._ledger.settle(job.name, [])
            raise
        except OSError as error:
            raise self._unwritable(error) from error

    def _adopt(self, job: JobRequest, ids: list[str]) -> dict[str, str]:
        taken = {job.stem(str(index)): id for index, id in enumerate(ids, 1)}
        self._names |= dict.fromkeys(ids, job.name)
        self._ours |= {id: name for name, id in taken.items()}
        self._ledger.settle(job.name, ids)
        return taken

    def _look_for_unconfirmed(self, retried: Submission | None = None) -> dict[str, str]:
        """Adopt a submission that turned up late if it is the one being retried; cancel others."""
        if not self._unconfirmed:
            return {}
        found = self._scheduler.find([job.name for job in self._unconfirmed])
        taken: dict[str, str] = {}
        for job, since in list(self._unconfirmed.items()):
            own = [status for status in found if status.name == job.name]
            ids = ids_in_order(own)
            is_retry = retried and retried.name == job.submission and retried.count >= job.count
            if is_retry and len(ids) == job.count and not taken:
                taken = self._adopt(job, ids)
            elif ids:
                self._scheduler.cancel([job.name], to_cancel(own))
            if ids or time.monotonic() - since > UNCONFIRMED_SECONDS:
                del self._unconfirmed[job]
        return taken

    def _unwritable(self, error: OSError) -> StartupError:
        return StartupError(
            f"The job script can't be written to {self._folder}: {error.strerror}.\n"
            "  Free some space there, or set `runs_dir` to another folder that jobs can see."
        )

    def poll(self, ids: Sequence[str]) -> list[JobStatus]:
        # One that is still to be retried is left for `submit` to adopt.
        sent = {name.rpartition("-")[0] for name in self._ours.values()}
        if self._unconfirmed and all(job.submission in sent for job in self._unconfirmed):
            self._look_for_unconfirmed()
        ids = [id for id in ids if id in self._ours]
        if not ids:
            return []
        found = {job.id: job for job in self._scheduler.find(self._names_of(ids), ids)}
        if missing := [id for id in ids if id not in found]:
            history = self._scheduler.history(self._names_of(missing), missing)
            found = {job.id: job for job in history} | found
        statuses = [self._status(id, found.get(id)) for id in ids]
        return self._with_reasons([status for status in statuses if status])

    def _names_of(self, ids: Iterable[str]) -> set[str]:
        return {self._names[id] for id in ids if id in self._names}

    def _status(self, id: str, listed: JobStatus | None) -> JobStatus | None:
        """For a job that the scheduler has forgotten, the script's own note gives the exit code."""
        vague = not listed or listed.state in ("failed", "cancelled", "gone")
        if vague and any(map(MEMORY_KILL.search, self._log_tails(self._ours[id]))):
            return JobStatus(id, "out_of_memory")
        if listed:
            self._ever_listed.add(id)
            self._missing_since.pop(id, None)
            if listed.state != "gone":
                return listed
        note = re.search(rf"{script.EXIT_NOTE} ([1-9]\d*)\Z", self.log_tail(self._ours[id]))
        if note:
            return JobStatus(id, "failed", exit_code=int(note[1]))
        since = self._missing_since.setdefault(id, time.monotonic())
        patience = MISSING_SECONDS if id in self._ever_listed else UNLISTED_SECONDS
        if listed or time.monotonic() - since >= patience:
            return JobStatus(id, "gone")
        return None

    def _with_reasons(self, statuses: list[JobStatus]) -> list[JobStatus]:
        """Ask why jobs wait, where the queue doesn't say: seldom, and for one job of each state."""
        silent = {status.state: status.id for status in statuses if not status.reason}
        pace = self._reason_pace
        now = time.monotonic()
        if "pending" not in silent:
            self._pending_reason = ""
            pace.reset()
        elif now >= pace.until:
            if pace.pause:  # not at first sight: most jobs start before it matters
                self._pending_reason = self._scheduler.reason(silent["pending"])
            pace.setback(now)
        held = self._scheduler.reason(silent["held"]) if "held" in silent else ""
        reasons = {"pending": self._pending_reason, "held": held}
        return [replace(s, reason=s.reason or reasons.get(s.state, "")) for s in statuses]

    def cancel(self, ids: Sequence[str]) -> None:
        self._scheduler.cancel(self._names_of(ids), ids)

    def log_tail(self, job: str) -> str:
        return next(filter(None, self._log_tails(job)), "")

    def _log_tails(self, job: str) -> Iterable[str]:
        # The scheduler's own file has what a job printed if it couldn't open its log.
        names = (f"{job}.log", f"{job}.out", ".out-".join(job.rsplit("-", 1)))
        return (log_tail(self._folder / name) for name in names)

    def close(self, connected: Collection[str] = ()) -> None:
        with suppress(OSError):  # Without it, a job that starts now exits at once.
            (self._run_dir / launch_file(self._pool)).unlink()
        try:
            self._empty_the_queue(connected)
        except TryLater as error:
            self._notify(
                f"Some jobs may still be in the queue ({error}). daskrig keeps trying to cancel "
                "them for some minutes; `daskrig clean` does it at any time."
            )
        else:
            if not self._unconfirmed:  # Otherwise the watchdog looks out for a while.
                self._ledger.clear()
            if self._watchdog and not self._ledger.path.exists():
                self._watchdog.dismiss()
        finally:
            if self._watchdog:
                self._watchdog.release()

    def _empty_the_queue(self, connected: Collection[str]) -> None:
        """Cancel queued jobs, and give running ones a moment, so that they end as completed."""
        cancelled: set[str] = set()
        with suppress(TryLater):
            self._look_for_unconfirmed()
        ids = list(self._names)
        for waited in polls(CLOSE_SECONDS, 0.2, 1.0) if ids else ():
            names = self._names_of(ids)
            try:
                live = [s for s in self._scheduler.find(names, ids) if s.state in LIVE_JOB_STATES]
            except TryLater:
                self._scheduler.cancel(names, ids)  # which may work where listing doesn't
                return
            due = [job for job in live if waited >= self._grace(job, connected)]
            self._scheduler.cancel(names, [id for id in to_cancel(due) if id not in cancelled])
            cancelled.update(to_cancel(due))
            if not (ids := [job.id for job in live]):
                return

    def _grace(self, job: JobStatus, connected: Collection[str]) -> float:
        if job.state != "running":
            return 0.0
        return EXIT_SECONDS if self._ours.get(job.id) in connected else STARTING_EXIT_SECONDS

"""Starts, watches and stops jobs on hosts that have no queue of their own.

A job is pending until a host has a slot for it, and again if it fails there before it connects.
So the supervisor hears of no failure that another host can make good.
"""

import math
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from daskrig._backends.hosts import messages
from daskrig._backends.hosts.placement import Host, Placement, Slot
from daskrig._backends.hosts.session import Session
from daskrig._backends.supervisor.provider import JobStatus, Submission
from daskrig._events import (
    LIVE_JOB_STATES,
    Bus,
    ClusterFailed,
    Demand,
    Event,
    JobChanged,
    JobState,
    Notice,
    Waiting,
    WorkerStarted,
)
from daskrig._system import driver_job
from daskrig._system.files import append_to_log, log_tail
from daskrig._worker import protocol

_EXIT_SECONDS = 5.0  # for a host to end a job, before its command is killed
HEADING = "daskrig: starting on"  # in a job's log, before each attempt


class RemoteShell(ABC):
    """What differs between `ssh` and `srun`."""

    label: str
    logins_at_once: int
    lost_code: int | None = None  # its exit code when the connection breaks
    login_fix: str  # what to do when it can't run anything on a host
    environment: dict[str, str]

    @abstractmethod
    def command(self, host: str) -> list[str]:
        """The words to put before a command to run it on a host."""

    def seconds_left(self) -> float | None:
        """Until the hosts are taken away. It may block."""
        return None

    def ending(self) -> str:
        """Why no job can start any more, if so."""
        return ""


@dataclass(eq=False)
class _Job:
    name: str
    extra: bool  # for a larger worker
    attempt: "_Attempt | None" = None
    ended: JobStatus | None = None


@dataclass(eq=False)
class _Attempt:
    """One attempt to run a job on a host."""

    job: _Job
    slot: Slot
    session: Session
    connected: bool = False
    kill_at: float | None = None  # set once we have hung up


@dataclass(eq=False)
class HostProvider:
    """See `Provider`. Any thread may call any method, so `_lock` guards all the state.

    Besides `daskrig-jobs`, each session's thread calls `_advance`, the user's threads call `scale`,
    and whichever thread emits an event calls `_hear`.
    """

    _shell: RemoteShell
    _placement: Placement
    _input_for: Callable[[str, Slot], bytes]
    _give_up: Callable[[str, str], None]
    _memory: int  # of an ordinary worker
    _workers_per_job: int
    _run_dir: Path
    _bus: Bus

    poll_seconds = (0.2, 1.0)  # a poll asks nobody

    def __post_init__(self) -> None:
        self.label = self._shell.label
        self._folder = self._run_dir / "jobs"
        self._lock = threading.Lock()
        self._jobs: dict[str, _Job] = {}
        self._attempts: list[_Attempt] = []
        self._named: set[Host] = set()  # in a notice, since their last success
        self._awaited = 0  # workers that `Cluster.wait` waits for
        self._busy: set[str] = set()  # drivers that have work
        self._closed = False
        self._bus.subscribe(self._hear)

    def submit(self, submission: Submission) -> dict[str, str]:
        with self._lock:
            if not self._jobs:
                self._placement.try_again()
            extra = submission.memory > self._memory
            self._jobs |= {name: _Job(name, extra) for name in submission.jobs}
        self._advance()
        return {name: name for name in submission.jobs}

    def poll(self, ids: Sequence[str]) -> list[JobStatus]:
        left = self._shell.seconds_left()
        self._advance()
        with self._lock:
            troubles = (host.trouble.partition("\n")[0] for host in self._placement.troubled())
            reason = next(troubles, "waiting for a place").rstrip(".:")
            return [_status(self._jobs[id], reason, left) for id in ids if id in self._jobs]

    def cancel(self, ids: Sequence[str]) -> None:
        with self._lock:
            for id in ids:
                self._forget(id)

    def log_tail(self, job: str) -> str:
        return log_tail(self._folder / f"{job}.log")

    def scale(self, jobs: int) -> None:
        with self._lock:
            self._placement.jobs = jobs

    def close(self, connected: object = ()) -> None:
        self._bus.unsubscribe(self._hear)
        with self._lock:
            self._closed = True
            sessions = [attempt.session for attempt in self._attempts]
            for attempt in self._attempts:
                _hang_up(attempt)
        for number, seconds in ((signal.SIGTERM, _EXIT_SECONDS), (signal.SIGKILL, 2.0)):
            deadline = time.monotonic() + seconds
            for session in sessions:
                session.join(deadline - time.monotonic())
            for session in sessions:
                session.signal(number)

    def _hear(self, event: Event) -> None:
        if not isinstance(event, WorkerStarted | JobChanged | Waiting | Demand):
            return
        with self._lock:
            match event:
                case WorkerStarted() if (job := self._jobs.get(event.job)) and job.attempt:
                    job.attempt.connected = True
                    self._placement.connected(job.attempt.slot)
                    self._named.discard(job.attempt.slot.host)
                case JobChanged() if event.state not in LIVE_JOB_STATES:
                    self._forget(event.job)
                case Waiting():
                    self._awaited = event.workers or 0
                    if event.workers:
                        self._placement.try_again()
                case Demand():
                    self._busy.discard(event.driver)
                    if event.slots:
                        self._busy.add(event.driver)

    def _forget(self, name: str) -> None:
        if (job := self._jobs.pop(name, None)) and job.attempt:
            _hang_up(job.attempt)

    def _advance(self) -> None:
        """Take note of what the sessions did, and start those that can start. Any thread may."""
        with self._lock:
            if self._closed:
                return
            now = time.monotonic()
            failed = [self._review(attempt, now) for attempt in list(self._attempts)]
            waiting = [job for job in self._jobs.values() if not job.attempt and not job.ended]
            ending = self._shell.ending()
            if not ending:
                failed.append(self._start(waiting, now))
            elif driver_job.ends_at() < math.inf:  # Its next job goes on, so nothing has failed.
                return
            hopeless = not self._attempts and (ending or self._placement.is_hopeless(now))
            # Until the supervisor has heard that a job ended, it thinks that the run can go on.
            if hopeless and waiting and len(waiting) == len(self._jobs):
                del self._jobs[waiting[0].name]
                message = ending or messages.no_host(self._placement.troubled())
                self._give_up(waiting[0].name, message)
            news = [] if hopeless else self._news(any(failed))
        # Outside the lock, because `_hear` takes it.
        for event in news:
            self._bus.emit(event)

    def _review(self, attempt: _Attempt, now: float) -> bool:
        """Returns whether its host has just failed."""
        job = attempt.job
        host = attempt.slot.host
        code = attempt.session.exit_code
        if attempt.session.logged_in and not attempt.slot.logged_in:
            self._placement.logged_in(attempt.slot)
        if code is None:
            if attempt.kill_at and now > attempt.kill_at:
                overdue = now > attempt.kill_at + _EXIT_SECONDS
                attempt.session.signal(signal.SIGKILL if overdue else signal.SIGTERM)
            return False
        self._attempts.remove(attempt)
        self._placement.leave(attempt.slot)
        job.attempt = None
        if attempt.kill_at:
            return False
        log = self._last_attempt(job)
        if attempt.connected and code in (protocol.UNREACHABLE, self._shell.lost_code):
            job.ended = JobStatus(job.name, "node_failed", f"{host.name} was lost", node=host.name)
            self._placement.failed(host, messages.lost(host, log), now, lost=True)
        elif attempt.connected or (code == 0 and attempt.slot.logged_in):
            state: JobState = "cancelled" if code > 128 else "failed" if code else "completed"
            job.ended = JobStatus(job.name, state, exit_code=code, node=host.name)
            return False
        elif not attempt.slot.logged_in:
            fix = self._shell.login_fix
            self._placement.failed(host, messages.not_reached(host, log, fix), now)
        elif code == protocol.UNREACHABLE:
            self._placement.failed(host, messages.no_route(host, log), now)
        else:
            self._placement.failed(host, messages.no_worker(host, log, code), now)
        return True

    def _last_attempt(self, job: _Job) -> str:
        *earlier, last = self.log_tail(job.name).split(HEADING)
        return last.partition("\n")[2] if earlier else last

    def _start(self, waiting: list[_Job], now: float) -> bool:
        """Returns whether a host failed at once."""
        failed = False
        for extra in (False, True):
            for job in (job for job in waiting if job.extra == extra):
                if not (slot := self._placement.take(now, extra)):
                    break
                host = slot.host
                log = self._folder / f"{job.name}.log"
                append_to_log(log, f"{HEADING} {host.name}\n".encode(errors="replace"))
                try:
                    command = self._shell.command(host.name)
                    given = self._input_for(job.name, slot)
                    session = Session(command, self._shell.environment, given, log, self._advance)
                except OSError as error:
                    self._placement.leave(slot)
                    fix = "Check this machine's limits on processes and open files"
                    self._placement.failed(host, messages.not_reached(host, str(error), fix), now)
                    failed = True
                else:
                    job.attempt = _Attempt(job, slot, session)
                    self._attempts.append(job.attempt)
        return failed

    def _news(self, failure: bool) -> list[Event]:
        """What to tell the user of hosts in trouble. `failure`: one has just failed."""
        troubled = self._placement.troubled()
        doubtful = [attempt for attempt in self._attempts if attempt.slot.host.trouble]
        # A host may refuse more logins, and go on running the workers that it has.
        settled = all(attempt.connected and not attempt.slot.host.lost for attempt in doubtful)
        usable = (self._placement.usable_slots() + len(doubtful)) * self._workers_per_job
        if failure and settled and self._awaited > usable > 0 and not self._busy:
            awaited = self._awaited
            self._awaited = 0
            self._named.update(troubled)
            return [ClusterFailed("StartupError", messages.too_few(troubled, usable, awaited))]
        # If no host works, one error names them all.
        if not any(attempt.connected for attempt in self._attempts):
            troubled = [host for host in troubled if host.lost]
        unnamed = [host for host in troubled if host not in self._named]
        self._named.update(unnamed)
        rest = "It will be tried again. Meanwhile, any other hosts run its items."
        return [Notice(f"{host.trouble}\n  {rest}") for host in unnamed]


def _status(job: _Job, reason: str, left: float | None) -> JobStatus:
    if job.ended:
        return job.ended
    if job.attempt:
        return JobStatus(job.name, "running", seconds_left=left)
    return JobStatus(job.name, "pending", reason)


def _hang_up(attempt: _Attempt) -> None:
    attempt.session.hang_up()
    if not attempt.session.logged_in and not attempt.connected:  # nothing runs on the host yet
        attempt.session.signal(signal.SIGTERM)
    attempt.kill_at = attempt.kill_at or time.monotonic() + _EXIT_SECONDS

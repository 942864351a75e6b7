"""Starts, watches and stops jobs on hosts that have no queue of their own.

A job is pending until a host has a seat for it, and again if it fails there before it connects.
So the supervisor hears of no failure that another host can make good.
"""

import signal
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from daskrig._backends.hosts import messages
from daskrig._backends.hosts.placement import Host, Placement, Slot
from daskrig._backends.hosts.session import Session, append
from daskrig._backends.supervisor.provider import JobStatus, Submission, log_tail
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
from daskrig._worker import protocol

_EXIT_SECONDS = 5.0  # for a host to end a job, before its command is killed
HEADING = "daskrig: starting on"  # in a job's log, before each attempt


class RemoteShell(Protocol):
    """What differs between `ssh` and `srun`."""

    label: str
    arrivals_at_once: int
    lost_code: int | None  # its exit code when the connection breaks
    arrival_fix: str  # what to do when it can't run anything on a host
    environment: dict[str, str]

    def command(self, host: str) -> list[str]:
        """The words to put before a command to run it on a host."""

    def seconds_left(self) -> float | None:
        """Until the hosts are taken away. It may block."""

    def ending(self) -> str:
        """Why no job can start any more, if so."""


@dataclass(eq=False)
class _Job:
    name: str
    extra: bool
    visit: "_Attempt | None" = None
    ended: JobStatus | None = None


@dataclass(eq=False)
class _Attempt:
    """One attempt to run a job on a host."""

    job: _Job
    seat: Slot
    session: Session
    arrived: bool = False
    connected: bool = False
    kill_at: float | None = None  # set once we have hung up


class HostProvider:
    poll_seconds = (0.2, 1.0)  # a poll asks nobody

    def __init__(
        self,
        carrier: RemoteShell,
        seating: Placement,
        given: Callable[[str, Slot], bytes],
        give_up: Callable[[str, str], None],
        memory: int,
        workers_per_job: int,
        run_dir: Path,
        bus: Bus,
    ) -> None:
        self.label = carrier.label
        self._carrier, self._seating, self._given = carrier, seating, given
        self._give_up = give_up
        self._memory, self._workers_per_job = memory, workers_per_job
        self._folder, self._bus = run_dir / "jobs", bus
        self._lock = threading.Lock()
        self._jobs: dict[str, _Job] = {}
        self._visits: list[_Attempt] = []
        self._named: set[Host] = set()
        self._awaited = 0
        self._busy: set[str] = set()
        self._closed = False
        bus.subscribe(self._hear)

    def submit(self, submission: Submission) -> dict[str, str]:
        with self._lock:
            if not self._jobs:
                self._seating.try_again()
            extra = submission.memory > self._memory
            self._jobs |= {name: _Job(name, extra) for name in submission.jobs}
        self._advance()
        return {name: name for name in submission.jobs}

    def poll(self, ids: Sequence[str]) -> list[JobStatus]:
        left = self._carrier.seconds_left()
        self._advance()
        with self._lock:
            troubles = (host.trouble.partition("\n")[0] for host in self._seating.troubled())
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
            self._seating.jobs = jobs

    def close(self, connected: object = ()) -> None:
        self._bus.unsubscribe(self._hear)
        with self._lock:
            self._closed = True
            sessions = [visit.session for visit in self._visits]
            for visit in self._visits:
                _hang_up(visit)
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
                case WorkerStarted() if (job := self._jobs.get(event.job)) and job.visit:
                    job.visit.connected = True
                    self._seating.connected(job.visit.seat)
                    self._named.discard(job.visit.seat.host)
                case JobChanged() if event.state not in LIVE_JOB_STATES:
                    self._forget(event.job)
                case Waiting():
                    self._awaited = event.workers or 0
                    if event.workers:
                        self._seating.try_again()
                case Demand():
                    (self._busy.add if event.slots else self._busy.discard)(event.driver)

    def _forget(self, name: str) -> None:
        if (job := self._jobs.pop(name, None)) and job.visit:
            _hang_up(job.visit)

    def _advance(self) -> None:
        """Take note of what the sessions did, and start those that can start. Any thread may."""
        with self._lock:
            if self._closed:
                return
            now = time.monotonic()
            failed = [self._review(visit, now) for visit in list(self._visits)]
            waiting = [job for job in self._jobs.values() if not job.visit and not job.ended]
            ending = self._carrier.ending()
            if not ending:
                failed.append(self._start(waiting, now))
            hopeless = not self._visits and (ending or self._seating.is_hopeless(now))
            # Until the supervisor has heard that a job ended, it thinks that the run can go on.
            if hopeless and waiting and len(waiting) == len(self._jobs):
                del self._jobs[waiting[0].name]
                message = ending or messages.no_host(self._seating.troubled())
                self._give_up(waiting[0].name, message)
            news = [] if hopeless else self._news(any(failed))
        for event in news:
            self._bus.emit(event)

    def _review(self, visit: _Attempt, now: float) -> bool:
        """Returns whether its host has just failed."""
        job, host, code = visit.job, visit.seat.host, visit.session.exit_code
        if visit.session.arrived and not visit.arrived:
            visit.arrived = True
            self._seating.arrived(visit.seat)
        if code is None:
            if visit.kill_at and now > visit.kill_at:
                overdue = now > visit.kill_at + _EXIT_SECONDS
                visit.session.signal(signal.SIGKILL if overdue else signal.SIGTERM)
            return False
        self._visits.remove(visit)
        self._seating.leave(visit.seat, visit.arrived)
        job.visit = None
        if visit.kill_at:
            return False
        log = self._last_attempt(job)
        if visit.connected and code in (protocol.UNREACHABLE, self._carrier.lost_code):
            job.ended = JobStatus(job.name, "node_failed", f"{host.name} was lost", node=host.name)
            self._seating.failed(host, messages.lost(host, log), now, lost=True)
        elif visit.connected or (code == 0 and visit.arrived):
            state: JobState = "cancelled" if code > 128 else "failed" if code else "completed"
            job.ended = JobStatus(job.name, state, exit_code=code, node=host.name)
            return False
        elif not visit.arrived:
            fix = self._carrier.arrival_fix
            self._seating.failed(host, messages.not_reached(host, log, fix), now)
        elif code == protocol.UNREACHABLE:
            self._seating.failed(host, messages.no_route(host, log), now)
        else:
            self._seating.failed(host, messages.no_worker(host, log, code), now)
        return True

    def _last_attempt(self, job: _Job) -> str:
        *earlier, last = self.log_tail(job.name).split(HEADING)
        return last.partition("\n")[2] if earlier else last

    def _start(self, waiting: list[_Job], now: float) -> bool:
        """Returns whether a host failed at once."""
        failed = False
        for extra in (False, True):
            for job in (job for job in waiting if job.extra == extra):
                if not (seat := self._seating.take(now, extra)):
                    break
                host, log = seat.host, self._folder / f"{job.name}.log"
                append(log, f"{HEADING} {host.name}\n".encode(errors="replace"))
                try:
                    command, given = self._carrier.command(host.name), self._given(job.name, seat)
                    session = Session(command, self._carrier.environment, given, log, self._advance)
                except OSError as error:
                    self._seating.leave(seat, arrived=False)
                    fix = "Check this machine's limits on processes and open files"
                    self._seating.failed(host, messages.not_reached(host, str(error), fix), now)
                    failed = True
                else:
                    job.visit = _Attempt(job, seat, session)
                    self._visits.append(job.visit)
        return failed

    def _news(self, failure: bool) -> list[Event]:
        troubled = self._seating.troubled()
        usable = self._seating.usable_seats() * self._workers_per_job
        settled = not any(visit.seat.host.trouble for visit in self._visits)
        if failure and settled and self._awaited > usable > 0 and not self._busy:
            awaited, self._awaited = self._awaited, 0
            self._named.update(troubled)
            return [ClusterFailed("StartupError", messages.too_few(troubled, usable, awaited))]
        # If no host works, one error names them all.
        if not any(visit.connected for visit in self._visits):
            troubled = [host for host in troubled if host.lost]
        unnamed = [host for host in troubled if host not in self._named]
        self._named.update(unnamed)
        rest = "It will be tried again. Meanwhile, any other hosts run its items."
        return [Notice(f"{host.trouble}\n  {rest}") for host in unnamed]


def _status(job: _Job, reason: str, left: float | None) -> JobStatus:
    if job.ended:
        return job.ended
    if job.visit:
        return JobStatus(job.name, "running", seconds_left=left)
    return JobStatus(job.name, "pending", reason)


def _hang_up(visit: _Attempt) -> None:
    visit.session.hang_up()
    if not visit.session.arrived and not visit.connected:  # nothing runs on the host yet
        visit.session.signal(signal.SIGTERM)
    visit.kill_at = visit.kill_at or time.monotonic() + _EXIT_SECONDS

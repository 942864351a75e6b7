"""The jobs that may be alive, and their workers."""

from dataclasses import dataclass, field, replace

from daskrig._backends.supervisor.commands import Command, Rules, Tell
from daskrig._events import (
    Cause,
    Event,
    JobChanged,
    JobState,
    Running,
    WorkerEnded,
    WorkerReady,
    WorkerSampled,
    WorkerStarted,
)
from daskrig._worker import protocol

CAUSES: dict[JobState, Cause] = {
    "cancelled": "evicted",
    "preempted": "evicted",
    "node_failed": "evicted",
    "expired": "walltime",
    "out_of_memory": "memory",
}
_AT_THE_DEADLINE_SECONDS = 5.0


@dataclass(eq=False)
class Job:
    name: str
    label: str  # its scheduler's
    memory: int
    submitted: float
    id: str = ""  # until the scheduler has answered
    state: JobState = "pending"
    reason: str = ""
    node: str = ""
    running_since: float | None = None
    connected: float | None = None
    heard: float = 0.0  # from its launcher, last
    silent_since: float | None = None  # its launcher has gone, and we don't know why yet
    runs_in_silence: bool = False  # the scheduler's last word since then was "running"
    deadline: float | None = None
    worked: bool = False  # one of its workers has been ready
    delivered: bool = False  # one of its workers has finished an item, or a task of Dask's
    last_busy: float = 0.0  # when one was last seen running an item
    signalled: bool = False  # its launcher says that the scheduler ended it
    ended: float = 0.0
    exit_code: int | None = None
    unanswered: bool = False  # the driver was suspended while it may have been starting
    expiring: bool = False  # its deadline is so near that a replacement is due
    retired: bool = False  # we asked it to go
    for_walltime: bool = False  # because it had too little time left
    workers: dict[str, WorkerReady | None] = field(default_factory=dict)
    running: dict[str, tuple[Running, ...]] = field(default_factory=dict)
    resident: dict[str, int] = field(default_factory=dict)  # bytes, by worker
    in_setup: set[str] = field(default_factory=set)  # ready workers that are running a later step

    def __str__(self) -> str:
        return f"{self.label} job {self.id or self.name}" + (
            f" on {self.node}" if self.node else ""
        )

    @property
    def leaving(self) -> bool:
        return self.retired or self.silent_since is not None

    def is_out_of_time(self, now: float) -> bool:
        """Whether its walltime is the reason if its workers leave now."""
        if self.retired or self.deadline is None or self.connected is None:
            return self.for_walltime
        # Its launcher drains them by itself.
        return self.deadline - now < protocol.drain_margin(self.deadline - self.connected) + 1

    def is_expiring(self, queue_wait: float, now: float) -> bool:
        """Whether a replacement that is submitted now would be in time, and no sooner."""
        if self.deadline is None or self.connected is None or not self.worked:
            return False
        span = self.deadline - self.connected
        lead = protocol.drain_margin(span) + 1.2 * queue_wait + 3
        return self.deadline - now < min(0.9 * span, lead)


class JobTable:
    """Each change adds its events and orders to `out`, for the supervisor to hand over."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.jobs: dict[str, Job] = {}
        self.by_id: dict[str, Job] = {}
        self.by_worker: dict[str, Job] = {}
        self.to_cancel: list[str] = []
        self.ended: list[Job] = []  # since the supervisor last planned
        self.out: list[Command] = []
        self.queue_wait = 0.0  # about as long as recent jobs waited

    def working(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.worked and not job.leaving]

    def follow_worker(self, event: Event, now: float) -> None:
        """Pass on a launcher's event, unless it is of a job that we have given up on."""
        match event:
            case WorkerStarted() if job := self.jobs.get(event.job):
                job.workers[event.worker] = None
                self.by_worker[event.worker] = job
            case WorkerReady() if job := self.by_worker.get(event.worker):
                job.workers[event.worker] = event = replace(event, deadline=job.deadline)
                job.worked = True
            case WorkerSampled() if job := self.by_worker.get(event.worker):
                job.running[event.worker] = event.running
                if event.resident:  # A last sample may be of a dead process.
                    job.resident[event.worker] = event.resident
                job.heard = now
                if event.running:
                    job.last_busy = now
                if event.in_setup and job.workers[event.worker]:
                    job.in_setup.add(event.worker)
                else:
                    job.in_setup.discard(event.worker)
            case WorkerEnded() if job := self.by_worker.pop(event.worker, None):
                del job.workers[event.worker]
                job.running.pop(event.worker, None)
                job.resident.pop(event.worker, None)
                job.in_setup.discard(event.worker)
                if event.cause == "retired" and not event.running and job.is_out_of_time(now):
                    detail = "replaced just before its job's end" if job.retired else event.detail
                    event = replace(event, cause="walltime", detail=detail, running=())
            case WorkerStarted() | WorkerReady() | WorkerSampled() | WorkerEnded():
                return
        self.out.append(event)

    def set_deadline(self, job: Job, deadline: float, now: float) -> None:
        job.deadline = deadline
        job.expiring = False
        if job.connected:
            self.out.append(Tell(job.name, protocol.SetDeadline(job.name, deadline - now)))
        if not job.leaving:
            self.out += [
                replace(ready, deadline=deadline) for ready in job.workers.values() if ready
            ]

    def trim(self, jobs: list[Job], wanted: int, now: float) -> int:
        """Retire the jobs of one size that are too many, and return how many are lacking."""
        lasting = list[Job]()
        expiring = list[Job]()
        for job in jobs:
            # It stays so. A replacement that comes quickly shortens the lead, and would otherwise
            # be retired itself, as one too many.
            job.expiring = job.expiring or job.is_expiring(self.queue_wait, now)
            (expiring if job.expiring else lasting).append(job)
        if len(lasting) > wanted:
            for job in sorted(lasting, key=_keep_priority)[: len(lasting) - wanted]:
                self.retire(job, now)
        # One that is about to expire makes way as soon as its replacement works.
        working = min(wanted, sum(job.worked for job in lasting))
        overlap = max(0, len(expiring) + working - wanted)
        for job in sorted(expiring, key=lambda job: job.deadline or 0)[:overlap]:
            # After a long queue, a replacement is asked for early, and may come at once.
            is_old = now - (job.connected or now) > (job.deadline or now) - now
            self.retire(job, now, for_walltime=working > 0 and is_old)
        return max(0, wanted - len(lasting))

    def retire(self, job: Job, now: float, for_walltime: bool = False) -> None:
        """Let a job go: a connected one drains, and any other is cancelled once it has an id."""
        if not job.leaving:
            job.retired = True
            job.for_walltime = for_walltime
            if job.connected:
                self.out.append(Tell(job.name, protocol.RetireJob(job.name)))
            elif job.id:
                self.cancel(job, "no longer needed", now)

    def cancel(self, job: Job, reason: str, now: float, state: JobState = "cancelled") -> None:
        self.to_cancel += filter(None, [job.id])
        self.end(job, state, reason, now)

    def end(
        self, job: Job, state: JobState, reason: str, now: float, exit_code: int | None = None
    ) -> None:
        """Forget a job, and end the workers whose own end we never heard."""
        detail = f"its job ended as {state.replace('_', ' ')}" + (f" ({reason})" if reason else "")
        last_seen = job.silent_since or now
        expired = job.deadline is not None and last_seen > job.deadline - _AT_THE_DEADLINE_SECONDS
        unexplained: Cause = "evicted" if job.signalled else "lost"
        cause = "walltime" if expired else CAUSES.get(state, unexplained)
        too_large = {worker for worker, size in job.resident.items() if size > job.memory}
        for worker in list(job.workers):
            running = job.running.get(worker) if cause == "walltime" else None
            bystander = cause == "memory" and too_large and worker not in too_large
            own = "evicted" if bystander else cause
            self.follow_worker(WorkerEnded(worker, own, detail, running), now)
        job.ended = now
        job.exit_code = exit_code
        job.state = state
        job.reason = reason
        del self.jobs[job.name]
        self.by_id.pop(job.id, None)
        self.ended.append(job)
        self.announce(job)

    def announce(self, job: Job) -> None:
        """A job with neither an id nor a connection may not exist, so nobody hears of it."""
        if job.id or job.connected:
            workers = self._rules.workers_per_job
            booked = (workers, workers * self._rules.cores, self._rules.booked(workers, job.memory))
            self.out.append(
                JobChanged(job.name, job.id, job.state, job.reason, *booked, job.exit_code)
            )


def _keep_priority(job: Job) -> tuple[bool, bool, bool, bool, float]:
    """Order jobs so that the one to do without comes first."""
    busy = bool(job.in_setup) or any(job.running.values())
    return bool(job.connected), job.state == "running", bool(job.id), busy, -job.submitted

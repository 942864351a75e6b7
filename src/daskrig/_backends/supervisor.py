"""Decide when to submit, poll, retire and give up on jobs.

There is no I/O and no clock here. Tell the supervisor what happened, call `plan`, and carry out
its commands. Events among the commands are to be emitted.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from daskrig._backends.jobs import JobStatus, Submission
from daskrig._backends.sizing import Sizing
from daskrig._events import (
    LIVE_JOB_STATES,
    Cause,
    ClusterFailed,
    Event,
    JobChanged,
    JobState,
    Notice,
    RecycleWanted,
    Running,
    Scaled,
    WorkerDraining,
    WorkerEnded,
    WorkerReady,
    WorkerSampled,
    WorkerStarted,
)
from daskrig._units import count_text, size_text, time_text
from daskrig._worker import orders

_FAILURES_IN_A_ROW = 3
_VERDICT_SECONDS = 15.0  # for the scheduler to say why a job fell silent
_CAUSES: dict[JobState, Cause] = {
    "cancelled": "evicted",
    "preempted": "evicted",
    "node_failed": "evicted",
    "expired": "walltime",
    "out_of_memory": "memory",
}


@dataclass(frozen=True)
class Rules:
    label: str  # "Slurm"
    memory: int  # per worker
    cores: int = 1  # per worker
    workers_per_job: int = 1
    walltime: float | None = None
    max_pending: int | None = None
    start_timeout: float = 300.0
    queue_timeout: float | None = None
    poll_seconds: tuple[float, float] = (1.0, 30.0)


@dataclass(frozen=True)
class Submit:
    submission: Submission


@dataclass(frozen=True)
class Poll:
    ids: list[str]


@dataclass(frozen=True)
class Cancel:
    ids: list[str]


@dataclass(frozen=True)
class Tell:
    job: str
    order: orders.Order


@dataclass(frozen=True)
class Explain:
    """Emit the event, after putting the end of the job's log in place of `LOG` in its text."""

    event: ClusterFailed | Notice
    job: str


LOG = "\0"
Command = Submit | Poll | Cancel | Tell | Explain | Event


@dataclass(eq=False)
class Job:
    name: str
    memory: int
    submitted: float
    id: str = ""  # until the scheduler has answered
    state: JobState = "pending"
    reason: str = ""
    node: str = ""
    running_since: float | None = None
    connected: float | None = None
    silent_since: float | None = None  # its launcher has gone, and we don't know why yet
    deadline: float | None = None
    worked: bool = False  # one of its workers has been ready
    leaving: bool = False
    workers: dict[str, WorkerReady | None] = field(default_factory=dict)
    running: dict[str, tuple[Running, ...]] = field(default_factory=dict)


class Supervisor:
    def __init__(self, rules: Rules, sizing: Sizing) -> None:
        self.rules, self.sizing = rules, sizing
        self.jobs: dict[str, Job] = {}  # those that may be alive
        self.halted = False
        self._by_id: dict[str, Job] = {}
        self._by_worker: dict[str, Job] = {}
        self._names = count(1)
        self._submitting = self._polling = False
        self._submit_at = self._poll_at = 0.0
        self._submit_pause = 0.0
        self._poll_pause = rules.poll_seconds[0]
        self._to_cancel: list[str] = []
        self._failures = 0.0
        self._queue_wait = 0.0
        self._shortfall = ""
        self._scaled: Scaled | None = None
        self._out: list[Command] = []

    def commands(self) -> list[Command]:
        out, self._out = self._out, []
        return out

    def resume(self) -> None:
        """Somebody wants workers anew, so try again after a failure."""
        if self.halted:
            self.halted, self._failures, self._submit_at = False, 0, 0.0

    # From the provider.

    def submitted(
        self, submission: Submission, ids: Mapping[str, str], now: float, delay: str = ""
    ) -> None:
        """Jobs without an id were not taken, for the reason `delay`."""
        self._submitting = False
        for job in filter(None, map(self.jobs.get, submission.jobs)):
            if job.name in ids:
                job.id = ids[job.name]
                self._by_id[job.id] = job
                self._announce(job)
                if job.leaving and not job.connected:
                    self._cancel(job, "no longer needed", now)
            elif not job.connected:
                del self.jobs[job.name]
        self._shortfall = delay
        if len(ids) < submission.count:
            self._pause_submitting(now)
        else:
            self._submit_pause = self._submit_pause if self._failures else 0.0
        self._poll_soon(now)

    def rejected(self, submission: Submission, message: str, now: float) -> None:
        self.submitted(submission, {}, now)
        if submission.memory > self.rules.memory:
            needed = f"An item needs a worker with {size_text(submission.memory)}. Lower `max_memory` if the site has none."
            self._out.append(ClusterFailed("StartupError", f"{needed}\n  {message}"))
        else:
            self._trouble(message, now)

    def polled(self, statuses: Sequence[JobStatus], now: float, problem: str = "") -> None:
        self._polling = False
        self._poll_pause = min(self._poll_pause * 1.5, self.rules.poll_seconds[1])
        self._poll_at = now + self._poll_pause
        if problem or not self._submit_pause:
            self._shortfall = problem
        for status in statuses:
            if job := self._by_id.get(status.id):
                self._update(job, status, now)

    def not_cancelled(self, ids: Sequence[str]) -> None:
        self._to_cancel += ids

    # From launchers.

    def connected(self, name: str, host: str, age: float, now: float) -> bool:
        """Returns whether the job is wanted. It has been running for `age` seconds."""
        job = self.jobs.get(name)
        if job is None or job.leaving or job.connected:
            return False
        job.connected, job.node, job.state, job.reason = now, host, "running", ""
        self._queue_wait = max(now - job.submitted, self._queue_wait / 2)
        self._announce(job)
        self._out.append(Tell(name, orders.StartJob(name, self.rules.workers_per_job, job.memory)))
        if self.rules.walltime:
            self._set_deadline(
                job, min(job.deadline or float("inf"), now + self.rules.walltime - age), now
            )
        elif job.deadline:
            self._set_deadline(job, job.deadline, now)
        return True

    def refused(self, name: str, message: str, now: float) -> None:
        """A launcher can't work with this driver."""
        if job := self.jobs.get(name):
            self._end(job, "failed", message, now)
            self._trouble(message, now)

    def disconnected(self, name: str, now: float) -> None:
        if (job := self.jobs.get(name)) and job.silent_since is None:
            job.silent_since, job.leaving = now, True
            self._out += [WorkerDraining(worker, "its job fell silent") for worker in job.workers]
            self._poll_pause, self._poll_at = (
                self.rules.poll_seconds[0],
                min(self._poll_at, now + self.rules.poll_seconds[0] / 4),
            )

    def heard(self, event: Event, now: float) -> None:
        match event:
            case orders.JobDone():
                self._done(event, now)
                return
            case WorkerStarted() if job := self.jobs.get(event.job):
                job.workers[event.worker] = None
                self._by_worker[event.worker] = job
            case WorkerReady() if job := self._by_worker.get(event.worker):
                if not any(other.worked for other in self.jobs.values()):
                    self.sizing.last_busy = now  # time in the queue is not idleness
                job.workers[event.worker] = event = replace(event, deadline=job.deadline)
                job.worked, self._failures = True, 0
            case WorkerSampled() if job := self._by_worker.get(event.worker):
                job.running[event.worker] = event.running
            case WorkerEnded() if job := self._by_worker.pop(event.worker, None):
                del job.workers[event.worker]
                job.running.pop(event.worker, None)
            case WorkerStarted() | WorkerReady() | WorkerSampled() | WorkerEnded():
                return  # of a job that we have given up on
        self._out.append(event)

    # From the dispatcher.

    def recycle(self, request: RecycleWanted, now: float) -> None:
        if (job := self._by_worker.get(request.worker)) and request.job:
            self._retire(job, now)
        elif job:
            self._out.append(
                Tell(job.name, orders.Recycle(request.worker, request.reason, request.now))
            )

    def plan(self, now: float) -> None:
        for job in list(self.jobs.values()):
            self._check_patience(job, now)
        per_job = self.rules.workers_per_job
        wanted = {
            **self.sizing.larger(self.rules.memory),
            self.rules.memory: self.sizing.wanted(now),
        }
        wanted = {memory: -(-workers // per_job) for memory, workers in wanted.items()}
        scaled = Scaled(wanted[self.rules.memory] * per_job, self._shortfall)
        if scaled != self._scaled:
            self._scaled = scaled
            self._out.append(scaled)
        staying = [job for job in self.jobs.values() if not job.leaving]
        lasting = [job for job in staying if not self._is_expiring(job, now)]
        have = Counter(job.memory for job in lasting)
        for memory, jobs in have.items():
            if (surplus := jobs - wanted.get(memory, 0)) > 0:
                spare = [job for job in lasting if job.memory == memory]
                spare.sort(
                    key=lambda job: (bool(job.connected), any(job.running.values()), -job.submitted)
                )
                for job in spare[:surplus]:
                    self._retire(job, now)
        for job in staying:
            if not wanted.get(job.memory):
                self._retire(job, now)
        for memory, jobs in wanted.items():
            self._submit(jobs - have[memory], memory, now)
        if not self._polling and now >= self._poll_at and self._by_id:
            self._polling = True
            self._out.append(Poll(list(self._by_id)))
        if self._to_cancel:
            self._out.append(Cancel(self._to_cancel))
            self._to_cancel = []

    def close(self, now: float) -> None:
        """Account for whatever has not reported its own end."""
        for job in list(self.jobs.values()):
            for worker in list(job.workers):
                self.heard(WorkerEnded(worker, "retired", "the cluster closed"), now)
            self._end(job, "completed" if job.connected else "cancelled", "the cluster closed", now)

    def _submit(self, jobs: int, memory: int, now: float) -> None:
        if jobs <= 0 or self.halted or self._submitting or now < self._submit_at:
            return
        if self.rules.max_pending:
            jobs = min(
                jobs,
                self.rules.max_pending - sum(job.state != "running" for job in self.jobs.values()),
            )
        if jobs > 0:
            submission = Submission(f"j{next(self._names)}", jobs, memory)
            self.jobs |= {name: Job(name, memory, now) for name in submission.jobs}
            self._submitting = True
            self._out.append(Submit(submission))

    def _is_expiring(self, job: Job, now: float) -> bool:
        """Whether a replacement that is submitted now would be in time, and no sooner."""
        if job.deadline is None or job.connected is None:
            return False
        span = job.deadline - job.connected
        return job.deadline - now < min(
            span / 2, orders.drain_margin(span) + 1.2 * self._queue_wait
        )

    def _update(self, job: Job, status: JobStatus, now: float) -> None:
        job.node = job.node or status.node
        if status.state not in LIVE_JOB_STATES:
            self._ended_by_itself(job, status, now)
        elif status.state == "held":
            reason = f"{self._call(job)} is held, and will not start: {status.reason or 'no reason is given'}."
            self._cancel(job, status.reason, now)
            self._trouble(
                f"{reason}\n  Correct what the reason names, then try `daskrig doctor`.", now
            )
        elif (
            job.silent_since is not None and status.state == "pending"
        ):  # requeued under its old name
            self._cancel(job, "pre-empted", now, "preempted")
        elif not job.connected and (job.state, job.reason) != (status.state, status.reason):
            job.state, job.reason = status.state, status.reason
            job.running_since = now if status.state == "running" else None
            self._announce(job)
            if job.running_since:
                self._poll_soon(now)
        if status.state == "running" and status.seconds_left is not None and job.name in self.jobs:
            deadline = now + status.seconds_left
            # The answer took time to come, so only a clear difference is news.
            if job.deadline is None or not -3 < deadline - job.deadline < 60:
                self._set_deadline(job, deadline, now)

    def _set_deadline(self, job: Job, deadline: float, now: float) -> None:
        job.deadline = deadline
        if job.connected:
            self._out.append(Tell(job.name, orders.SetDeadline(job.name, deadline - now)))
            self._out += [
                replace(ready, deadline=deadline)
                for ready in job.workers.values()
                if ready and not job.leaving
            ]

    def _ended_by_itself(self, job: Job, status: JobStatus, now: float) -> None:
        if job.connected and job.silent_since is None:
            self.disconnected(job.name, now)  # its launcher's last words may be on their way
            return
        self._end(job, status.state, status.reason, now, status.exit_code)
        if job.worked:
            return
        # A job that somebody else ended says little about the next one.
        self._failures += 0.1 if _CAUSES.get(status.state) == "evicted" else 1
        self._pause_submitting(now)
        code = "" if status.exit_code is None else f" with exit code {status.exit_code}"
        why = f" ({status.reason})" if status.reason else ""
        how = f"{self._call(job)} ended as {status.state.replace('_', ' ')}{code}{why}.{LOG}"
        fix = (
            "Set `interface` to a network that the nodes can reach, or `ports` to a range that the firewall allows"
            if status.exit_code == orders.UNREACHABLE
            else "Check `python`, `prologue` and `runs_dir`, which the nodes must be able to use"
        )
        if self._failures >= _FAILURES_IN_A_ROW:
            what = f"{count_text(_FAILURES_IN_A_ROW, f'{self.rules.label} job')} in a row ended before a worker connected."
            self._trouble(f"{what}\n  {how}\n  {fix}, then try `daskrig doctor`.", now, job)
        elif status.exit_code == orders.UNREACHABLE and self._is_working():
            self._out.append(
                Explain(Notice(f"{how}\n  It is replaced, and the others carry on."), job.name)
            )

    def _done(self, done: orders.JobDone, now: float) -> None:
        if (job := self.jobs.get(done.job)) is None:
            return
        if done.evicted:
            self.disconnected(job.name, now)
            return
        self._end(job, "failed" if done.problem else "completed", "", now)
        if done.in_setup:
            self._halt(ClusterFailed("SetupError", done.problem), now)
        elif done.problem:
            self._failures += 1
            self._pause_submitting(now)
            if self._failures >= _FAILURES_IN_A_ROW:
                where = f" on {job.node}" if job.node else ""
                self._trouble(
                    f"No worker could start, {_FAILURES_IN_A_ROW} times in a row. The last{where}:\n  {done.problem}",
                    now,
                )

    def _check_patience(self, job: Job, now: float) -> None:
        rules = self.rules
        if job.silent_since is not None:
            if now - job.silent_since > _VERDICT_SECONDS:
                self._cancel(job, "it lost its connection to the driver", now, "gone")
        elif job.connected or not job.id:
            return
        elif job.running_since is not None and now - job.running_since > rules.start_timeout:
            self._cancel(job, "it never connected", now)
            what = f"{self._call(job)} has run for {time_text(rules.start_timeout)} without connecting.{LOG}"
            self._trouble(
                f"{what}\n  If it is only slow, raise `start_timeout`. Otherwise try `daskrig doctor`.",
                now,
                job,
            )
        elif (
            job.state == "pending"
            and rules.queue_timeout
            and now - job.submitted > rules.queue_timeout
            and not self._is_working()
        ):
            reason = f" ({job.reason})" if job.reason else ""
            what = f"{self._call(job)} is still pending after {time_text(rules.queue_timeout)}{reason}."
            self._trouble(
                f"{what}\n  Ask for less, choose another `queue`, or raise `queue_timeout`.", now
            )

    def _trouble(self, message: str, now: float, job: Job | None = None) -> None:
        """Stop the run, unless other jobs are carrying it."""
        if self.halted:
            return
        if self._is_working():
            if self._submit_pause < 60:
                self._out.append(
                    Explain(
                        Notice(f"{message}\n  The other workers carry on."), job.name if job else ""
                    )
                )
            self._submit_pause = max(self._submit_pause, 60.0)
            self._pause_submitting(now)
        else:
            self._halt(ClusterFailed("StartupError", message), now, job)

    def _halt(self, failure: ClusterFailed, now: float, job: Job | None = None) -> None:
        if not self.halted:
            self.halted = True
            for other in [other for other in self.jobs.values() if not other.worked]:
                self._retire(other, now)
            self._out.append(Explain(failure, job.name if job else ""))

    def _is_working(self) -> bool:
        return any(job.worked and not job.leaving for job in self.jobs.values())

    def _retire(self, job: Job, now: float) -> None:
        if not job.leaving:
            job.leaving = True
            if job.connected:
                self._out.append(Tell(job.name, orders.RetireJob(job.name)))
            elif job.id:
                self._cancel(job, "no longer needed", now)

    def _cancel(self, job: Job, reason: str, now: float, state: JobState = "cancelled") -> None:
        self._to_cancel += filter(None, [job.id])
        self._end(job, state, reason, now)

    def _end(
        self, job: Job, state: JobState, reason: str, now: float, exit_code: int | None = None
    ) -> None:
        detail = f"its job ended as {state.replace('_', ' ')}" + (f" ({reason})" if reason else "")
        expired = job.deadline is not None and (job.silent_since or now) > job.deadline - 5
        cause = "walltime" if expired else _CAUSES.get(state, "lost")
        for worker in list(job.workers):
            self.heard(
                WorkerEnded(
                    worker, cause, detail, job.running.get(worker) if cause == "walltime" else None
                ),
                now,
            )
        job.state, job.reason = state, reason
        del self.jobs[job.name]
        self._by_id.pop(job.id, None)
        self._announce(job, exit_code)

    def _announce(self, job: Job, exit_code: int | None = None) -> None:
        if job.id or job.connected:
            workers = self.rules.workers_per_job
            booked = (workers, workers * self.rules.cores, workers * job.memory)
            self._out.append(
                JobChanged(job.name, job.id, job.state, job.reason, *booked, exit_code)
            )

    def _call(self, job: Job) -> str:
        return f"{self.rules.label} job {job.id}" + (f" on {job.node}" if job.node else "")

    def _poll_soon(self, now: float) -> None:
        self._poll_pause = self.rules.poll_seconds[0]
        self._poll_at = (
            min(self._poll_at, now + self._poll_pause)
            if self._poll_at > now
            else now + self._poll_pause
        )

    def _pause_submitting(self, now: float) -> None:
        shortest, longest = self.rules.poll_seconds
        if now >= self._submit_at:
            self._submit_pause = min(
                max(2 * self._submit_pause, shortest / 2), max(longest, self._submit_pause)
            )
            self._submit_at = now + self._submit_pause

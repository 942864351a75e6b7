"""Decide when to submit, poll, retire and give up on jobs.

There is no I/O and no clock here. Tell the supervisor what happened, call `plan`, and carry out
its commands. Events among the commands are to be emitted.

News of a job comes from two sides, in any order: the batch scheduler's answers, which are slow and
may be stale, and the job's launcher. So a job may connect before its id is known, and the queue may
call it ended before its launcher's last words arrive. A job's life:

    submitted -> has an id -> running -> connected -> worked -> retired -> done
                                             |          |
                                             +----------+--> silent -> the scheduler says why

A job has *worked* once it has had a ready worker. `failures.py` decides what it means if jobs end
before that, or before they have finished an item.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count

from daskrig._backends.supervisor import messages
from daskrig._backends.supervisor.backoff import PollTimer
from daskrig._backends.supervisor.commands import Cancel, Command, Poll, Rules, Submit, Tell
from daskrig._backends.supervisor.failures import FailurePolicy
from daskrig._backends.supervisor.job_table import Job, JobTable
from daskrig._backends.supervisor.provider import ENDING, PREEMPTED, JobStatus, Submission
from daskrig._backends.supervisor.scaling import ScalingPolicy
from daskrig._events import (
    LIVE_JOB_STATES,
    ClusterFailed,
    Demand,
    Event,
    JobState,
    Notice,
    RecycleWanted,
    Request,
    Scaled,
    Waiting,
    WorkerDelivered,
    WorkerDraining,
    WorkerEnded,
    WorkerReady,
    job_prefix,
)
from daskrig._worker import protocol

_VERDICT_SECONDS = 15.0  # for the scheduler to say why a job fell silent
_TRUST_SECONDS = 120.0  # a launcher that was heard this lately outweighs a queue that lacks its job
_STALE_SECONDS = 180.0  # PBS reports time used only every two minutes
_UNSERVED_SECONDS = 3.0  # for a script that submits first to call `scale`


class Supervisor:
    def __init__(self, rules: Rules, scaling: ScalingPolicy) -> None:
        self.rules = rules
        self.scaling = scaling
        self._table = JobTable(rules)
        self.jobs = self._table.jobs  # those that may be alive
        self.failures = FailurePolicy(rules, self._table)
        self._polls = PollTimer(*rules.poll_seconds)
        self._unserved_since: float | None = None  # infinite once the user has been told
        self._names = count(1)
        self._submitting = False
        self._delayed: Submission | None = None  # The scheduler may have it all the same.
        self._submit_problem = ""
        self._poll_problem = ""
        self._scaled: Scaled | None = None

    def commands(self) -> list[Command]:
        out = self._table.out
        self._table.out = []
        return out

    def woke(self, now: float) -> None:
        """The driver was suspended. Jobs that started meanwhile are not to blame for giving up."""
        for job in self.jobs.values():
            job.heard = now
            job.unanswered = not job.worked
            job.running_since = job.running_since and now

    # From the provider.

    def submitted(
        self, submission: Submission, ids: Mapping[str, str], now: float, delay: str = ""
    ) -> None:
        """With `delay`, none was taken, for that reason. Otherwise some were."""
        table = self._table
        self._submitting = False
        self._submit_problem = delay
        if not ids:
            self._delayed = submission
            self.failures.backoff.setback(now)
            return
        for name, id in ids.items():
            if job := self.jobs.get(name):
                job.id = id
                table.by_id[id] = job
                table.announce(job)
                # It was retired while it had no id to cancel it by.
                if job.retired and not job.connected:
                    table.cancel(job, "no longer needed", now)
            else:
                # It connected and ended before this answer came.
                table.to_cancel.append(id)
        self._forget_untaken(submission)
        self.failures.submitted()
        self._polls.hurry(now)

    def rejected(self, submission: Submission, message: str, now: float) -> None:
        """The scheduler will not take this submission, and `message` says why."""
        self._submitting = False
        self._forget_untaken(submission)
        self.failures.backoff.setback(now)
        if any(job.memory == submission.memory and not job.leaving for job in self.jobs.values()):
            # It has taken such jobs, so this is a limit, in words that we don't know.
            self._submit_problem = f"{self.rules.label} takes no more jobs for now"
            self.failures.warn_once(
                "rejected", f"{message}\n  The jobs that it has taken carry on."
            )
        else:
            self.failures.unobtainable(submission.memory, message, now)

    def polled(self, statuses: Sequence[JobStatus], now: float, problem: str = "") -> None:
        self._polls.answered(now)
        self._poll_problem = problem
        # Deaths last: what one means depends on how the other jobs are doing.
        for status in sorted(statuses, key=lambda status: status.state not in LIVE_JOB_STATES):
            if job := self._table.by_id.get(status.id):
                self._update(job, status, now)

    def not_cancelled(self, ids: Sequence[str]) -> None:
        self._table.to_cancel += ids

    # From launchers.

    def connected(self, name: str, host: str, age: float, now: float) -> bool:
        """Returns whether the job is wanted. It has been running for `age` seconds."""
        table = self._table
        job = self.jobs.get(name)
        if job is None or job.leaving or job.connected:
            return False
        self.failures.is_reachable = True
        job.connected = now
        job.heard = now
        job.node = host
        job.state = "running"
        job.reason = ""
        table.queue_wait = max(now - job.submitted, table.queue_wait / 2)
        table.announce(job)
        table.out.append(
            Tell(name, protocol.StartJob(name, self.rules.workers_per_job, job.memory))
        )
        deadline = min(job.deadline or math.inf, now + (self.rules.walltime or math.inf) - age)
        if job.deadline is None and self.rules.walltime:
            self._polls.hurry(now)  # The site may have given it less time than it asked for.
        if deadline < math.inf:
            table.set_deadline(job, deadline, now)
        return True

    def refused(self, name: str, message: str, now: float) -> None:
        """A launcher can't work with this driver."""
        if (job := self.jobs.get(name)) and not job.connected:
            self._table.end(job, "failed", message, now)
            self.failures.fail_or_warn(message, now)

    def disconnected(self, name: str, now: float) -> None:
        """A job's launcher has gone. Its workers end only once the scheduler has said why."""
        if (job := self.jobs.get(name)) and job.silent_since is None:
            job.silent_since = now
            self._table.out += [WorkerDraining(name, "its job fell silent") for name in job.workers]
            self._polls.hurry(now, self.rules.poll_seconds[0] / 4)

    def heard(self, event: Event, now: float) -> None:
        if isinstance(event, protocol.JobDone):
            self._done(event, now)
            return
        if isinstance(event, WorkerReady) and (job := self._table.by_worker.get(event.worker)):
            if not any(other.worked for other in self.jobs.values()):
                self.scaling.restart_idle_time(now)
            if not job.worked:
                self.failures.worked(job)
        self._table.follow_worker(event, now)

    # From the dispatcher.

    def requested(self, event: Request, now: float) -> None:
        match event:
            case Demand():
                before = self.scaling.demands.pop(event.driver, None)
                if event.slots or event.larger:
                    self.scaling.demands[event.driver] = event
                    if before is None:
                        self.failures.resume()
            case Waiting():
                self.scaling.awaited = event.workers or 0
                if event.workers:
                    self.failures.resume()
            case WorkerDelivered():
                self.delivered(event.worker)
            case RecycleWanted() if job := self._table.by_worker.get(event.worker):
                if event.job:
                    self._table.retire(job, now, for_walltime=True)
                else:
                    order = protocol.Recycle(event.worker, event.reason, event.now)
                    self._table.out.append(Tell(job.name, order))

    def delivered(self, worker: str) -> None:
        if (job := self._table.by_worker.get(worker)) and not job.delivered:
            job.delivered = True
            self.failures.delivered()

    # Planning.

    def plan(self, now: float) -> None:
        """Compare the jobs that are wanted with those that exist, for each size of worker."""
        table = self._table
        rules = self.rules
        for job in list(self.jobs.values()):
            if job.name in self.jobs:
                self._check_timeouts(job, now)
        self.failures.count_waste(self.scaling, now)
        self._count_workers()
        workers = {**self.scaling.larger(rules.memory), rules.memory: self.scaling.wanted(now)}
        wanted = {memory: -(-number // rules.workers_per_job) for memory, number in workers.items()}
        staying = defaultdict(list)
        for job in self.jobs.values():
            if not job.leaving:
                staying[job.memory].append(job)
        lacking = {
            memory: table.trim(staying[memory], wanted.get(memory, 0), now)
            for memory in [*wanted, *(staying.keys() - wanted.keys())]
        }
        if not self._submitting:
            self._submit(lacking, now)
        self._warn_if_unserved(now)
        problem = self._submit_problem or (self._poll_problem if table.by_id else "")
        if not problem and any(lacking.values()):
            problem = self.failures.why_paused(now)
        elif self._unserved_since == math.inf:
            problem = f"none is asked for until {messages.scale_call(rules.pool)}"
        scaled = Scaled(wanted[rules.memory] * rules.workers_per_job, problem)
        if scaled != self._scaled:
            self._scaled = scaled
            table.out.append(scaled)
        if table.to_cancel:
            table.out.append(Cancel(table.to_cancel))
            table.to_cancel = []
        if table.by_id and self._polls.take_turn(now):
            table.out.append(Poll(list(table.by_id)))

    def close(self, now: float) -> None:
        """Account for whatever has not reported its own end."""
        for job in list(self.jobs.values()):
            for worker in list(job.workers):
                self.heard(WorkerEnded(worker, "retired", "the cluster closed"), now)
            state: JobState = "completed" if job.connected else "cancelled"
            self._table.end(job, state, "the cluster closed", now)

    def _warn_if_unserved(self, now: float) -> None:
        """Say so, once each time, when work waits and no worker is allowed."""
        if self.scaling.high or self.jobs or not self.scaling.busy:
            self._unserved_since = None
        elif self._unserved_since is None:
            self._unserved_since = now
        elif now - self._unserved_since >= _UNSERVED_SECONDS:
            self._unserved_since = math.inf
            self._table.out.append(Notice(messages.no_workers_allowed(self.rules.pool)))

    def _count_workers(self) -> None:
        scaling = self.scaling
        scaling.has_workers = any(job.worked for job in self.jobs.values())
        scaling.in_setup = sum(len(job.in_setup) for job in self.jobs.values())
        scaling.in_busy_jobs = sum(
            self.rules.workers_per_job
            for job in self.jobs.values()
            if any(job.running.values()) and job.memory == self.rules.memory and not job.leaving
        )

    def _submit(self, lacking: Mapping[int, int], now: float) -> None:
        """One submission at a time. One that got no answer is sent again as it was, or dropped."""
        if submission := self._delayed:
            jobs = [self.jobs[name] for name in submission.jobs if name in self.jobs]
            overtaken = any(lacking[memory] for memory in lacking if memory > submission.memory)
            outdated = overtaken or any(job.retired for job in jobs) or len(jobs) < submission.count
            # A job that has connected proves that the scheduler took the submission.
            if not any(job.connected for job in jobs) and (self.failures.halted or outdated):
                self._forget_untaken(submission)
                self._delayed = None
                self._submit_problem = ""
            elif now >= self.failures.backoff.until:
                self._delayed = None
                self._submitting = True
                self._table.out.append(Submit(submission))
            return
        if not any(lacking.values()):
            self._submit_problem = ""
        if not self.failures.may_submit(now):
            return
        for memory, number in lacking.items():
            if number and self.rules.max_pending:
                queued = sum(job.state != "running" for job in self.jobs.values())
                number = min(number, self.rules.max_pending - queued)
            if number > 0:
                name = f"{job_prefix(self.rules.pool)}{next(self._names)}"
                submission = Submission(name, number, memory)
                for name in submission.jobs:
                    self.jobs[name] = Job(name, self.rules.label, memory, now)
                self._submitting = True
                self._table.out.append(Submit(submission))
                return

    def _forget_untaken(self, submission: Submission) -> None:
        for job in filter(None, map(self.jobs.get, submission.jobs)):
            if not (job.id or job.connected):
                del self.jobs[job.name]

    def _update(self, job: Job, status: JobStatus, now: float) -> None:
        """Take in the scheduler's word on one job."""
        table = self._table
        job.node = job.node or status.node
        if status.state not in LIVE_JOB_STATES:
            self._ended_by_itself(job, status, now)
        elif job.silent_since is not None:
            job.runs_in_silence = status.state == "running" and status.reason != ENDING
            if status.state == "held" and "memory" in status.reason.lower():  # a site's own policy
                table.cancel(job, status.reason, now, "out_of_memory")
            elif status.state != "running":  # requeued under its old name
                table.cancel(job, status.reason or "it was requeued", now, "preempted")
        elif status.state == "held" and not job.connected:
            table.cancel(job, status.reason, now)
            self.failures.fail_or_warn(messages.held(job, status.reason), now)
        elif not job.connected or status.state == "running":  # or else the answer is stale
            if status.state != job.state:
                job.running_since = now if status.state == "running" else None
                self._polls.hurry(now)
            if (job.state, job.reason) != (status.state, status.reason):
                job.state = status.state
                job.reason = status.reason
                table.announce(job)
            if status.reason == PREEMPTED:
                # Not its deadline: an item that is cut short there would be too long for any job.
                table.out.append(
                    Tell(job.name, protocol.Preempted(job.name, status.seconds_left or 0.0))
                )
                table.retire(job, now, for_walltime=True)
            elif status.state == "running" and status.seconds_left is not None:
                deadline = now + status.seconds_left
                # The answer took time to come, so only a clear difference is news.
                if job.deadline is None or not -3 < deadline - job.deadline < _STALE_SECONDS:
                    table.set_deadline(job, deadline, now)

    def _ended_by_itself(self, job: Job, status: JobStatus, now: float) -> None:
        if job.connected and job.silent_since is None:
            if status.state != "gone" or now - job.heard > _TRUST_SECONDS:
                self.disconnected(job.name, now)  # its launcher's last words may be on their way
            return
        self._table.end(job, status.state, status.reason, now, status.exit_code)
        self.failures.died(job, now)

    def _done(self, done: protocol.JobDone, now: float) -> None:
        """A launcher's last words."""
        if (job := self.jobs.get(done.job)) is None:
            return
        if done.evicted:
            job.signalled = True
            self.disconnected(job.name, now)
            return
        self._table.end(job, "failed" if done.problem else "completed", "", now)
        if done.in_setup:
            self.failures.halt(ClusterFailed("SetupError", done.problem), now)
        elif done.problem and not job.unanswered:
            self.failures.started_no_worker(job, done.problem, now)
        elif job.deadline is not None:
            reason = "its walltime ended before a worker was ready"
            self.failures.died(replace(job, state="expired", reason=reason), now)

    def _check_timeouts(self, job: Job, now: float) -> None:
        rules = self.rules
        table = self._table
        if job.silent_since is not None:
            if now - job.silent_since > _VERDICT_SECONDS:
                # A job that still runs has lost its node or its network. One that died would end.
                cut_off = job.runs_in_silence and not job.signalled
                state: JobState = "node_failed" if cut_off else "gone"
                table.cancel(job, "it lost its connection to the driver", now, state)
                self.failures.died(job, now)
        elif job.retired or job.worked:
            return
        elif job.connected:
            # Not an error: setup may install packages or load a model.
            if now - job.connected > rules.start_timeout:
                self.failures.warn_once(
                    "slow setup", messages.slow_to_set_up(job, rules.start_timeout)
                )
        elif job.running_since is not None:
            if now - job.running_since > rules.start_timeout:
                table.cancel(job, "it never connected", now)
                message = messages.never_connected(job, rules.start_timeout)
                self.failures.fail_or_warn(message, now, job.name)
        elif messages.fix_if_final(job.reason):
            table.cancel(job, job.reason, now)
            self.failures.unobtainable(job.memory, messages.never_starts(job), now)
            if job.memory > rules.memory:  # Wait until the call has let go of it.
                self.failures.backoff.setback(now, _VERDICT_SECONDS)
        elif (limit := rules.queue_timeout) and now - job.submitted > limit:
            staying = (other for other in self.jobs.values() if not other.leaving)
            if not any(other.state == "running" for other in staying):
                reason = job.reason or self._submit_problem or self._poll_problem
                self.failures.fail_or_warn(messages.still_pending(job, limit, reason), now)

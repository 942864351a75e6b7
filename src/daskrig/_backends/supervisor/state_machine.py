"""Decide when to submit, poll, retire and give up on jobs.

There is no I/O and no clock here. Tell the supervisor what happened, call `plan`, and carry out
its commands. Events among the commands are to be emitted.

News of a job comes from two sides, in any order: the batch scheduler's answers, which are slow and
may be stale, and the job's launcher. So a job may connect before its id is known, and the queue may
call it ended before its launcher's last words arrive. A job's life:

    submitted -> has an id -> running -> connected -> worked -> retired -> done
                                             |          |
                                             +----------+--> silent -> the scheduler says why

A job that ends before it has *worked* (had a ready worker) is a failure. Three in a row halt the
supervisor, until somebody asks for workers again. So do jobs that keep ending, for whatever reason,
before they have *delivered* (finished an item): see `waste`. Only a job that delivers clears those
counts. Until then each new try ends at its first failure, and the pause before the next doubles.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import count

from daskrig._backends.supervisor import messages
from daskrig._backends.supervisor.backoff import Backoff, PollTimer
from daskrig._backends.supervisor.commands import (
    Cancel,
    Command,
    Explain,
    Poll,
    Rules,
    Submit,
    Tell,
)
from daskrig._backends.supervisor.job_table import CAUSES, Job, JobTable
from daskrig._backends.supervisor.provider import ENDING, PREEMPTED, JobStatus, Submission
from daskrig._backends.supervisor.scaling import ScalingPolicy
from daskrig._backends.supervisor.waste import MOST_ROUNDS, WastedJobs
from daskrig._events import (
    LIVE_JOB_STATES,
    ClusterFailed,
    Event,
    JobState,
    Notice,
    RecycleWanted,
    Scaled,
    WorkerDraining,
    WorkerEnded,
    WorkerReady,
    job_prefix,
)
from daskrig._worker import protocol

_VERDICT_SECONDS = 15.0  # for the scheduler to say why a job fell silent
_TRUST_SECONDS = 120.0  # a launcher that was heard this lately outweighs a queue that lacks its job
_STALE_SECONDS = 180.0  # PBS reports time used only every two minutes
_TROUBLE_SECONDS = 60.0  # between tries, while other jobs carry the run
_UNSERVED_SECONDS = 3.0  # for a script that submits first to call `scale`


class Supervisor:
    def __init__(self, rules: Rules, scaling: ScalingPolicy) -> None:
        self.rules = rules
        self.scaling = scaling
        self._table = JobTable(rules)
        self.jobs = self._table.jobs  # those that may be alive
        self.halted = False
        shortest, longest = rules.poll_seconds
        self._polls = PollTimer(shortest, longest)
        self._backoff = Backoff(shortest / 2, longest)
        self._waste = WastedJobs(rules)
        self._tries = Backoff(longest / 2, 20 * longest)  # between a halt and the next try
        self._last_halt = ""  # its cause, until a job delivers
        self._unserved_since: float | None = None  # infinite once the user has been told
        self._names = count(1)
        self._submitting = False
        self._delayed: Submission | None = None  # The scheduler may have it all the same.
        self._failures = 0
        self._reached = False  # some job has connected
        self._bad_nodes: set[str] = set()
        self._warned: set[str] = set()
        self._queue_wait = 0.0
        self._submit_problem = ""
        self._poll_problem = ""
        self._scaled: Scaled | None = None

    def commands(self) -> list[Command]:
        out = self._table.out
        self._table.out = []
        return out

    def resume(self) -> None:
        """Somebody wants workers anew, so try again, once the pause after the last halt is over."""
        if self.halted:
            self.halted = False
            self._failures = min(self._failures, messages.FAILURES_IN_A_ROW - 1)
            self._backoff.reset()
            self._waste.paused_until = 0.0
            self._table.ended.clear()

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
            self._backoff.setback(now)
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
        if not self._failures and self._backoff.pause < _TROUBLE_SECONDS:
            self._backoff.reset()
        self._polls.hurry(now)

    def rejected(self, submission: Submission, message: str, now: float) -> None:
        """The scheduler will not take this submission, and `message` says why."""
        self._submitting = False
        self._forget_untaken(submission)
        self._backoff.setback(now)
        if any(job.memory == submission.memory and not job.leaving for job in self.jobs.values()):
            # It has taken such jobs, so this is a limit, in words that we don't know.
            self._submit_problem = f"{self.rules.label} takes no more jobs for now"
            self._warn_once("rejected", f"{message}\n  The jobs that it has taken carry on.")
        elif submission.memory > self.rules.memory:
            problem = messages.too_large(submission.memory, message)
            self._table.out.append(ClusterFailed("StartupError", problem))
        else:
            self._fail_or_warn(message, now)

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
        self._reached = True
        job.connected = now
        job.heard = now
        job.node = host
        job.state = "running"
        job.reason = ""
        self._queue_wait = max(now - job.submitted, self._queue_wait / 2)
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
            self._fail_or_warn(message, now)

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
                self._failures = 0
                self._bad_nodes.discard(job.node)
        self._table.follow_worker(event, now)

    # From the dispatcher.

    def delivered(self, worker: str) -> None:
        if (job := self._table.by_worker.get(worker)) and not job.delivered:
            job.delivered = True
            self._waste.reset()
            self._tries.reset()
            self._last_halt = ""

    def recycle(self, request: RecycleWanted, now: float) -> None:
        if (job := self._table.by_worker.get(request.worker)) and request.job:
            self._table.retire(job, now, for_walltime=True)
        elif job:
            order = protocol.Recycle(request.worker, request.reason, request.now)
            self._table.out.append(Tell(job.name, order))

    def plan(self, now: float) -> None:
        """Compare the jobs that are wanted with those that exist, for each size of worker."""
        table = self._table
        rules = self.rules
        for job in list(self.jobs.values()):
            if job.name in self.jobs:
                self._check_timeouts(job, now)
        self._count_waste(now)
        self._count_workers()
        workers = {**self.scaling.larger(rules.memory), rules.memory: self.scaling.wanted(now)}
        wanted = {memory: -(-number // rules.workers_per_job) for memory, number in workers.items()}
        staying = defaultdict(list)
        for job in self.jobs.values():
            if not job.leaving:
                staying[job.memory].append(job)
        lacking = {
            memory: self._trim(staying[memory], wanted.get(memory, 0), now)
            for memory in [*wanted, *(staying.keys() - wanted.keys())]
        }
        if not self._submitting:
            self._submit(lacking, now)
        self._warn_if_unserved(now)
        problem = self._submit_problem or (self._poll_problem if table.by_id else "")
        if not problem and any(lacking.values()):
            problem = self._why_paused(now)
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

    def _why_paused(self, now: float) -> str:
        if self.halted:
            return ""
        if now < self._tries.until:
            return messages.pausing_after(self._last_halt, self._tries.pause)
        if now < self._waste.paused_until:
            return "pausing, as jobs keep ending before they finish an item"
        return ""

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

    def _trim(self, jobs: list[Job], wanted: int, now: float) -> int:
        """Retire the jobs of one size that are too many, and return how many are lacking."""
        lasting = list[Job]()
        expiring = list[Job]()
        for job in jobs:
            # It stays so. A replacement that comes quickly shortens the lead, and would otherwise
            # be retired itself, as one too many.
            job.expiring = job.expiring or self._is_expiring(job, now)
            (expiring if job.expiring else lasting).append(job)
        if len(lasting) > wanted:
            for job in sorted(lasting, key=_keep_priority)[: len(lasting) - wanted]:
                self._table.retire(job, now)
        # One that is about to expire makes way as soon as its replacement works.
        working = min(wanted, sum(job.worked for job in lasting))
        overlap = max(0, len(expiring) + working - wanted)
        for job in sorted(expiring, key=lambda job: job.deadline or 0)[:overlap]:
            # After a long queue, a replacement is asked for early, and may come at once.
            is_old = now - (job.connected or now) > (job.deadline or now) - now
            self._table.retire(job, now, for_walltime=working > 0 and is_old)
        return max(0, wanted - len(lasting))

    def _is_expiring(self, job: Job, now: float) -> bool:
        """Whether a replacement that is submitted now would be in time, and no sooner."""
        if job.deadline is None or job.connected is None or not job.worked:
            return False
        span = job.deadline - job.connected
        lead = protocol.drain_margin(span) + 1.2 * self._queue_wait + 3
        return job.deadline - now < min(0.9 * span, lead)

    def _submit(self, lacking: Mapping[int, int], now: float) -> None:
        """One submission at a time. One that got no answer is sent again as it was, or dropped."""
        if submission := self._delayed:
            jobs = [self.jobs[name] for name in submission.jobs if name in self.jobs]
            overtaken = any(lacking[memory] for memory in lacking if memory > submission.memory)
            outdated = overtaken or any(job.retired for job in jobs) or len(jobs) < submission.count
            # A job that has connected proves that the scheduler took the submission.
            if not any(job.connected for job in jobs) and (self.halted or outdated):
                self._forget_untaken(submission)
                self._delayed = None
                self._submit_problem = ""
            elif now >= self._backoff.until:
                self._delayed = None
                self._submitting = True
                self._table.out.append(Submit(submission))
            return
        if not any(lacking.values()):
            self._submit_problem = ""
        if self.halted or now < max(
            self._backoff.until, self._waste.paused_until, self._tries.until
        ):
            return
        for memory, number in lacking.items():
            if number and self.rules.max_pending:
                queued = sum(job.state != "running" for job in self.jobs.values())
                number = min(number, self.rules.max_pending - queued)
            if number > 0:
                name = f"{job_prefix(self.rules.pool)}{next(self._names)}"
                submission = Submission(name, number, memory)
                self.jobs.update({name: Job(name, memory, now) for name in submission.jobs})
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
            self._fail_or_warn(messages.held(self.rules, job, status.reason), now)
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
        self._count_death(job, status, now)

    def _count_death(self, job: Job, status: JobStatus, now: float) -> None:
        """A job has ended. If it never worked, decide whether to go on trying."""
        if job.worked or job.retired or job.unanswered:
            return
        # A job that somebody else ended says little about the next one.
        if CAUSES.get(status.state) != "evicted":
            self._failures += 1
        self._bad_nodes.add(job.node)
        self._backoff.setback(now)
        elsewhere = (other for other in self.jobs.values() if other.node not in self._bad_nodes)
        # Perhaps only some nodes are broken, and a job on another is about to work.
        hopeful = job.node and any(other.node and not other.worked for other in elsewhere)
        if self._failures >= messages.FAILURES_IN_A_ROW and not hopeful:
            self._fail_or_warn(messages.died_in_a_row(self.rules, job, status), now, job)
        elif status.exit_code == protocol.UNREACHABLE:
            # A route doesn't mend by itself, so only the jobs that were already in get their turn.
            peers = any(other.submitted <= job.submitted for other in self.jobs.values())
            if self._reached or hopeful or peers:
                text = messages.no_route_from_one(self.rules, job, status)
                self._warn_once(f"unreachable from {job.node}", text, job)
            else:
                self._fail_or_warn(messages.no_route(self.rules, job, status), now, job)

    def _count_waste(self, now: float) -> None:
        """Slow down for jobs that end without finishing an item, and in the end give up."""
        ended = self._table.ended
        self._table.ended = []
        # A silent job is replaced at once, so it has to count before the scheduler says why.
        for job in self.jobs.values():
            if job.silent_since is not None:
                self._waste.note(job, job.silent_since, self.scaling.busy)
        for job in ended:
            wasted = self._waste.note(job, job.ended, self.scaling.busy)
            if wasted and self._waste.rounds >= MOST_ROUNDS:
                status = JobStatus(job.id, job.state, job.reason, job.exit_code)
                message = messages.wasted(self.rules, job, status, MOST_ROUNDS)
                if self._is_carried(job.submitted):
                    self._warn_once("waste", f"{message}\n  The other workers carry on.", job)
                else:
                    self._halt(ClusterFailed("StartupError", message), now, job)

    def _is_carried(self, since: float) -> bool:
        """Whether a job that was there at that time still is, and does what work there is."""
        # We don't see which workers run Dask's own tasks.
        may_look_idle = self.scaling.dask_tasks or not self.scaling.busy
        return any(
            (job.connected or since) < since and (may_look_idle or job.last_busy > since)
            for job in self.jobs.values()
            if job.worked and not job.leaving
        )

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
            self._halt(ClusterFailed("SetupError", done.problem), now)
        elif done.problem and not job.unanswered:
            self._failures += 1
            self._backoff.setback(now)
            if self._failures >= messages.FAILURES_IN_A_ROW:
                self._fail_or_warn(messages.no_worker_started(job, done.problem), now)
        elif job.deadline is not None:
            reason = "its walltime ended before a worker was ready"
            self._count_death(job, JobStatus(job.id, "expired", reason), now)

    def _check_timeouts(self, job: Job, now: float) -> None:
        rules = self.rules
        table = self._table
        if job.silent_since is not None:
            if now - job.silent_since > _VERDICT_SECONDS:
                # A job that still runs has lost its node or its network. One that died would end.
                cut_off = job.runs_in_silence and not job.signalled
                state: JobState = "node_failed" if cut_off else "gone"
                status = JobStatus(job.id, state, "it lost its connection to the driver")
                table.cancel(job, status.reason, now, status.state)
                self._count_death(job, status, now)
        elif job.retired or job.worked:
            return
        elif job.connected:
            # Not an error: setup may install packages or load a model.
            if now - job.connected > rules.start_timeout:
                self._warn_once("slow setup", messages.slow_to_set_up(rules, job))
        elif job.running_since is not None:
            if now - job.running_since > rules.start_timeout:
                table.cancel(job, "it never connected", now)
                self._fail_or_warn(messages.never_connected(rules, job), now, job)
        elif messages.fix_if_final(job.reason):
            message = messages.never_starts(rules, job)
            table.cancel(job, job.reason, now)
            if job.memory > rules.memory:
                problem = messages.too_large(job.memory, message)
                table.out.append(ClusterFailed("StartupError", problem))
                self._backoff.setback(now, _VERDICT_SECONDS)  # until the call has let go of it
            else:
                self._fail_or_warn(message, now)
        elif now - job.submitted > (rules.queue_timeout or math.inf) and not self._has_workers():
            reason = job.reason or self._submit_problem or self._poll_problem
            self._fail_or_warn(messages.still_pending(rules, job, reason), now)

    def _has_workers(self) -> bool:
        """Whether any job works, or is about to."""
        return any(job.state == "running" and not job.leaving for job in self.jobs.values())

    def _fail_or_warn(self, message: str, now: float, job: Job | None = None) -> None:
        """Stop the run, unless other jobs are carrying it."""
        if self.halted:
            return
        if self._table.is_working():
            if self._backoff.pause < _TROUBLE_SECONDS:
                notice = Notice(f"{message}\n  The other workers carry on.")
                self._table.out.append(Explain(notice, job.name if job else ""))
            self._backoff.setback(now, _TROUBLE_SECONDS)
        else:
            self._halt(ClusterFailed("StartupError", message), now, job)

    def _halt(self, failure: ClusterFailed, now: float, job: Job | None = None) -> None:
        if not self.halted:
            self.halted = True
            if self._last_halt:  # The first new try is prompt: the user may have mended the cause.
                self._tries.setback(now)
            self._last_halt = failure.message
            for other in [other for other in self.jobs.values() if not other.worked]:
                self._table.retire(other, now)
            self._table.out.append(Explain(failure, job.name if job else ""))

    def _warn_once(self, topic: str, text: str, job: Job | None = None) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._table.out.append(Explain(Notice(text), job.name if job else ""))


def _keep_priority(job: Job) -> tuple[bool, bool, bool, bool, float]:
    """Order jobs so that the one to do without comes first."""
    busy = bool(job.in_setup) or any(job.running.values())
    return bool(job.connected), job.state == "running", bool(job.id), busy, -job.submitted

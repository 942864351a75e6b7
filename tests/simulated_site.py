"""A scheduler and its launchers, in simulated time, around a real supervisor."""

from dataclasses import dataclass, field

from daskrig._backends.supervisor.commands import Cancel, Explain, Poll, Rules, Submit, Tell
from daskrig._backends.supervisor.provider import JobStatus
from daskrig._backends.supervisor.scaling import ScalingPolicy
from daskrig._backends.supervisor.state_machine import Supervisor
from daskrig._events import (
    Demand,
    WorkerEnded,
    WorkerReady,
    WorkerSampled,
    WorkerStarted,
)
from daskrig._worker import protocol

MEMORY = 1000


@dataclass(eq=False)
class SimulatedJob:
    name: str
    id: str
    memory: int
    starts: float
    state: str = "pending"
    node: str = ""
    exit_code: int | None = None
    linked: bool = False
    cut_off: bool = False
    leaves: float = float("inf")
    workers: list[str] = field(default_factory=list)


class Site:
    """Change its attributes, then let time pass with `run`."""

    def __init__(self, low=2, high=None, idle_timeout=None, **rules):
        self.now = 1000.0
        self.rules = Rules("Sim", MEMORY, **rules)
        self.scaling = ScalingPolicy(
            low, low if high is None else high, 1, idle_timeout, 30, self.now
        )
        self.supervisor = Supervisor(self.rules, self.scaling)
        self.queue_wait, self.start_up = 3.0, 2.0
        self.down = self.loses_replies = self.lists_nothing = self.stuck_in_setup = False
        self.limit, self.rejection = 10**9, ""
        self.place = lambda job: "node"
        self.exit_codes = {}  # by node: its jobs die before they connect
        self.jobs, self.live, self.events, self.polls, self.submits = {}, [], [], [], 0
        self.logs_shown = []
        self._lost, self._uncancelled = {}, []

    def demand(self, slots, larger=None):
        self.scaling.demands["driver"] = Demand("driver", slots, larger or {})

    def workers(self, memory=MEMORY):
        return sum(len(job.workers) for job in self.live if job.linked and job.memory == memory)

    def seen(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def run(self, seconds, check=lambda: None):
        for _ in range(int(seconds)):
            self.now += 1
            for job in list(self.live):
                self._advance(job)
            if self._uncancelled and not self.down:
                self.supervisor.not_cancelled(self._uncancelled)
                self._uncancelled = []
            self.supervisor.plan(self.now)
            self.obey()
            check()

    def end(self, job, state, exit_code=None):
        if job in self.live:
            job.state, job.exit_code = state, exit_code
            self.live.remove(job)
            self.unlink(job)

    def unlink(self, job):
        if job.linked:
            job.linked, job.cut_off = False, True
            self.supervisor.disconnected(job.name, self.now)

    def _advance(self, job):
        if job.state == "pending" and self.now >= job.starts:
            job.state, job.starts, job.node = "running", self.now, self.place(job)
        if job.state != "running":
            return
        age = self.now - job.starts
        if age >= (self.rules.walltime or float("inf")):
            self.end(job, "expired")
        elif job.node in self.exit_codes:
            self.end(job, "failed", self.exit_codes[job.node])
        elif job.linked and self.now >= job.leaves:
            for worker in job.workers:
                self.supervisor.heard(WorkerEnded(worker, "retired"), self.now)
            self.supervisor.heard(protocol.JobDone(job.name), self.now)
            self.end(job, "completed", 0)
        elif job.linked and self.now % 30 == 0:
            for worker in job.workers:
                self.supervisor.heard(WorkerSampled(worker, 0, 0, 0), self.now)
        elif not (job.linked or job.cut_off) and age >= self.start_up:
            job.linked = self.supervisor.connected(job.name, job.node, age, self.now)
            if not job.linked:
                self.end(job, "completed", 0)
        self.obey()

    def obey(self):
        while commands := self.supervisor.commands():
            for command in commands:
                match command:
                    case Submit(submission):
                        self._submit(submission)
                    case Poll(ids):
                        self.polls.append(self.now)
                        statuses = [] if self.down else [self._status(id) for id in ids]
                        self.supervisor.polled(statuses, self.now, "down" * self.down)
                    case Cancel(ids) if self.down:
                        self._uncancelled += ids
                    case Cancel(ids):
                        for id in ids:
                            self.end(self.jobs[id], "cancelled")
                    case Tell(name, order):
                        for job in [job for job in self.live if job.name == name and job.linked]:
                            self._follow(job, order)
                    case Explain(event, job):
                        self.logs_shown.append(job)
                        self.events.append(event)
                    case _:
                        self.events.append(command)

    def _status(self, id):
        job = self.jobs[id]
        if self.lists_nothing:
            return JobStatus(id, "gone")
        reason = "Priority" if job.state == "pending" else ""
        return JobStatus(id, job.state, reason, job.exit_code, job.node)

    def _submit(self, submission):
        """Behave as `Provider.submit` promises to."""
        self.submits += 1
        if self.down:
            return self.supervisor.submitted(submission, {}, self.now, "down")
        ids = self._lost.pop(submission.name, None)
        for strays in self._lost.values():
            for id in strays.values():
                self.end(self.jobs[id], "cancelled")
        self._lost = {}
        if ids:
            return self.supervisor.submitted(submission, ids, self.now)
        room = max(0, self.limit - len(self.live))
        if not room and self.rejection:
            return self.supervisor.rejected(submission, self.rejection, self.now)
        ids = {}
        for name in submission.jobs[:room]:
            ids[name] = id = str(len(self.jobs) + 1)
            self.jobs[id] = SimulatedJob(name, id, submission.memory, self.now + self.queue_wait)
            self.live.append(self.jobs[id])
        if self.loses_replies:
            self._lost[submission.name], ids, self.loses_replies = ids, {}, False
        return self.supervisor.submitted(submission, ids, self.now, "" if ids else "limit reached")

    def _follow(self, job, order):
        match order:
            case protocol.StartJob(workers=workers) if not self.stuck_in_setup:
                job.workers = [f"{job.name}.{number}" for number in range(workers)]
                for worker in job.workers:
                    self.supervisor.heard(WorkerStarted(worker, job.name, job.node, 1), self.now)
                    self.supervisor.heard(WorkerReady(worker, "", job.node, 1, 1), self.now)
            case protocol.SetDeadline(seconds_left=left):
                job.leaves = self.now + left - protocol.drain_margin(left)
            case protocol.RetireJob():
                job.leaves = self.now

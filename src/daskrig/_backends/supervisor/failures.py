"""Decide when failing jobs slow the supervisor down, and when they halt it.

A job that ends before it has *worked* (had a ready worker) is a failure. Three in a row halt the
supervisor, until somebody asks for workers again.

A job that ends before it has *delivered* (finished an item) is wasted. That count doesn't ask why,
so it also holds where we misread the scheduler. It goes by rounds: one ends when the replacement
for one of its jobs ends too. Each round doubles a pause, and the eighth halts the supervisor.

Only a job that delivers clears the counts. Until then each new try ends at its first failure, and
the pause before the next doubles.
"""

from daskrig._backends.supervisor import messages
from daskrig._backends.supervisor.backoff import Backoff
from daskrig._backends.supervisor.commands import Explain, Rules
from daskrig._backends.supervisor.job_table import CAUSES, Job, JobTable
from daskrig._backends.supervisor.scaling import ScalingPolicy
from daskrig._events import ClusterFailed, Notice
from daskrig._worker.protocol import UNREACHABLE

_TROUBLE_SECONDS = 60.0  # between tries, while other jobs carry the run
_MOST_ROUNDS = 8
_SETTLED_SECONDS = 600.0  # a job that stood idle for this long was not failing


class FailurePolicy:
    """Its warnings and errors go to the table's `out`."""

    def __init__(self, rules: Rules, table: JobTable) -> None:
        self._rules = rules
        self._table = table
        self.halted = False
        self.is_reachable = False  # some job has connected
        shortest, longest = rules.poll_seconds
        self.backoff = Backoff(shortest / 2, longest)  # between submissions that went wrong
        self._tries = Backoff(longest / 2, 20 * longest)  # between a halt and the next try
        self._in_a_row = 0
        self._bad_nodes: set[str] = set()
        self._warned: set[str] = set()
        self.delivered()

    def may_submit(self, now: float) -> bool:
        return not self.halted and now >= max(
            self.backoff.until, self._paused_until, self._tries.until
        )

    def why_paused(self, now: float) -> str:
        if self.halted:
            return ""
        if now < self._tries.until:
            return messages.pausing_after(self._last_halt, self._tries.pause)
        return (
            "pausing, as jobs keep ending before they finish an item"
            if now < self._paused_until
            else ""
        )

    # Good news.

    def resume(self) -> None:
        """Somebody wants workers anew, so try again, once the pause after the last halt is over."""
        if self.halted:
            self.halted = False
            self._in_a_row = min(self._in_a_row, messages.FAILURES_IN_A_ROW - 1)
            self.backoff.reset()
            self._paused_until = 0.0
            self._table.ended.clear()

    def submitted(self) -> None:
        if not self._in_a_row and self.backoff.pause < _TROUBLE_SECONDS:
            self.backoff.reset()

    def worked(self, job: Job) -> None:
        self._in_a_row = 0
        self._bad_nodes.discard(job.node)

    def delivered(self) -> None:
        self._tries.reset()
        self._last_halt = ""  # its message
        self._rounds = 0
        self._round_began = 0.0
        self._paused_until = 0.0  # when the pause after the last round ends
        self._largest = self._rules.memory

    # Jobs that never worked.

    def died(self, job: Job, now: float) -> None:
        """A job has ended. If it never worked, decide whether to go on trying."""
        if job.worked or job.retired or job.unanswered:
            return
        # A job that somebody else ended says little about the next one.
        if CAUSES.get(job.state) != "evicted":
            self._in_a_row += 1
        self._bad_nodes.add(job.node)
        self.backoff.setback(now)
        others = self._table.jobs.values()
        elsewhere = (other for other in others if other.node not in self._bad_nodes)
        # Perhaps only some nodes are broken, and a job on another is about to work.
        hopeful = job.node and any(other.node and not other.worked for other in elsewhere)
        if self._in_a_row >= messages.FAILURES_IN_A_ROW and not hopeful:
            self.fail_or_warn(messages.died_in_a_row(job), now, job.name)
        elif job.exit_code == UNREACHABLE:
            # A route doesn't mend by itself, so only the jobs that were already in get their turn.
            peers = any(other.submitted <= job.submitted for other in others)
            if self.is_reachable or hopeful or peers:
                text = messages.no_route_from_one(job)
                self.warn_once(f"unreachable from {job.node}", text, job.name)
            else:
                self.fail_or_warn(messages.no_route(job), now, job.name)

    def started_no_worker(self, job: Job, problem: str, now: float) -> None:
        self._in_a_row += 1
        self.backoff.setback(now)
        if self._in_a_row >= messages.FAILURES_IN_A_ROW:
            self.fail_or_warn(messages.no_worker_started(job, problem), now)

    def unobtainable(self, memory: int, message: str, now: float) -> None:
        """No job of this size will start. If it is a larger one, only its call fails."""
        if memory > self._rules.memory:
            problem = messages.too_large(memory, message)
            self._table.out.append(ClusterFailed("StartupError", problem))
        else:
            self.fail_or_warn(message, now)

    # Jobs that never delivered.

    def count_waste(self, scaling: ScalingPolicy, now: float) -> None:
        ended = self._table.ended
        self._table.ended = []
        # A silent job is replaced at once, so it has to count before the scheduler says why.
        for job in self._table.jobs.values():
            if job.silent_since is not None:
                self._note_waste(job, job.silent_since, scaling.busy)
        for job in ended:
            if self._note_waste(job, job.ended, scaling.busy) and self._rounds >= _MOST_ROUNDS:
                message = messages.wasted(job, _MOST_ROUNDS)
                if self._is_carried(job.submitted, scaling):
                    self.warn_once("waste", f"{message}\n  The other workers carry on.", job.name)
                else:
                    self.halt(ClusterFailed("StartupError", message), now, job.name)

    def _note_waste(self, job: Job, now: float, work_waits: bool) -> bool:
        """Take a job that is ending, and return whether it was wasted. It may come again."""
        if job.delivered or (job.retired and not job.for_walltime):
            return False
        settled = now - (job.connected or now) > _SETTLED_SECONDS or job.is_out_of_time(now)
        if job.worked and settled and not work_waits:
            return False
        if job.memory > self._largest:
            self._largest = job.memory  # An item is on its way up to `max_memory`.
        elif job.submitted >= self._round_began:
            shortest, longest = self._rules.poll_seconds
            self._paused_until = now + min(
                shortest * (2 ** min(self._rounds, 20) - 1), 20 * longest
            )
            self._rounds += 1
            self._round_began = now
        return True

    def _is_carried(self, since: float, scaling: ScalingPolicy) -> bool:
        """Whether a job that was there at that time still is, and does what work there is."""
        # We don't see which workers run Dask's own tasks.
        may_look_idle = scaling.dask_tasks or not scaling.busy
        return any(
            (job.connected or since) < since and (may_look_idle or job.last_busy > since)
            for job in self._table.working()
        )

    # Telling the user. `log_of` names the job whose log goes with the message.

    def fail_or_warn(self, message: str, now: float, log_of: str = "") -> None:
        """Stop the run, unless other jobs are carrying it."""
        if self.halted:
            return
        if self._table.working():
            if self.backoff.pause < _TROUBLE_SECONDS:
                notice = Notice(f"{message}\n  The other workers carry on.")
                self._table.out.append(Explain(notice, log_of))
            self.backoff.setback(now, _TROUBLE_SECONDS)
        else:
            self.halt(ClusterFailed("StartupError", message), now, log_of)

    def halt(self, failure: ClusterFailed, now: float, log_of: str = "") -> None:
        if not self.halted:
            self.halted = True
            if self._last_halt:  # The first new try is prompt: the user may have mended the cause.
                self._tries.setback(now)
            self._last_halt = failure.message
            for job in [job for job in self._table.jobs.values() if not job.worked]:
                self._table.retire(job, now)
            self._table.out.append(Explain(failure, log_of))

    def warn_once(self, topic: str, text: str, log_of: str = "") -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._table.out.append(Explain(Notice(text), log_of))

"""The bound on jobs that end without finishing an item.

It doesn't ask why they ended, so it also holds where we misread the scheduler.
"""

from daskrig._backends.supervisor.commands import Rules
from daskrig._backends.supervisor.job_table import Job

MOST_ROUNDS = 8
_SETTLED_SECONDS = 600.0  # a job that stood idle for this long was not failing


class WastedJobs:
    """Counts rounds of them. A round ends when the replacement for one of its jobs ends too."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self.reset()

    def reset(self) -> None:
        self.rounds = 0
        self.paused_until = 0.0
        self._round_began = 0.0
        self._largest = self._rules.memory

    def note(self, job: Job, now: float, work_waits: bool) -> bool:
        """Take a job that is ending, and return whether it was wasted. It may come again."""
        if job.delivered or (job.retired and not job.for_walltime):
            return False
        settled = now - (job.connected or now) > _SETTLED_SECONDS or job.is_out_of_time(now)
        if job.worked and settled and not work_waits:
            return False
        if job.memory > self._largest:
            self._largest = job.memory  # An item is on its way up to `max_memory`.
        elif job.submitted >= self._round_began:
            self.rounds += 1
            self._round_began = now
            shortest, longest = self._rules.poll_seconds
            doubled = shortest * (2 ** min(self.rounds - 1, 20) - 1)
            self.paused_until = now + min(doubled, 20 * longest)
        return True

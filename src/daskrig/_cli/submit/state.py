"""How a submitted run stands, seen from outside its job, which may have died without a word."""

import os
import textwrap
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from daskrig._backends.batch.provider import MEMORY_KILL, UNLISTED_SECONDS
from daskrig._backends.supervisor.backoff import Backoff
from daskrig._backends.supervisor.messages import fix_if_final
from daskrig._backends.supervisor.provider import JobStatus
from daskrig._cli.submit.record import (
    BY_CANCEL,
    CANCELLED,
    STOPPED,
    Ending,
    Receipt,
    SubmittedRun,
)
from daskrig._errors import DaskrigError
from daskrig._events import LIVE_JOB_STATES
from daskrig._runs import Run
from daskrig._system.files import log_tail
from daskrig._units import time_text

_SILENCE_SECONDS = 90  # for a job that the queue doesn't list; it beats every five
_ACCOUNTING_SECONDS = 25  # Grid Engine writes down how jobs ended only every 15 s.
_AGAIN = "Submit it again to resume from its checkpoints"
_ENDINGS = {
    "cancelled": Ending("cancelled", CANCELLED, "was cancelled"),
    "expired": Ending("killed", STOPPED, f"was killed at its time limit. {_AGAIN}"),
    "preempted": Ending("killed", STOPPED, f"was pre-empted without a warning. {_AGAIN}"),
    "node_failed": Ending("killed", 1, f"lost its node. {_AGAIN}"),
    "out_of_memory": Ending("killed", 137, "ran out of memory. Raise --driver-memory"),
}


@dataclass(frozen=True)
class DriverState:
    state: str  # pending, held, running, unknown, or that of an `Ending`
    text: str
    exit_status: int | None = None  # once it has ended


def driver_state(run: Run, *, tidy: bool = True) -> DriverState:
    """Ask the scheduler. If the run turns out to be dead, write that down and cancel its jobs."""
    if not (ending := Ending.read(run)):
        submitted = SubmittedRun(run)
        found = _find(submitted)
        if isinstance(found, DriverState):
            return found
        (BY_CANCEL if run.is_cancelled() else found).write(run)
        ending = Ending.read(run) or found
        run.remove_leftovers()
        for cluster in run.clusters():
            if not cluster.local_driver():
                cluster.forget_driver()  # or other machines take it for live for ten minutes
    if tidy and any(not cluster.has_driver() and cluster.has_jobs for cluster in run.clusters()):
        with suppress(DaskrigError, OSError):  # `daskrig clean` says what stands in the way
            SubmittedRun(run).sweep_clusters()
    return DriverState(ending.state, ending.text, ending.exit_status)


class RunWatcher:
    """Tells whether any run is still going. Ask as often as you like: it seldom asks the queue."""

    def __init__(self, run: Run) -> None:
        self.driver: DriverState | None = None
        self._run = run
        self._files = (True, False)  # a change in what they say is worth a question
        self._pace = Backoff(1.0, 30.0)

    def is_going(self) -> bool:
        run = self._run
        now = time.monotonic()
        if not run.is_submitted:
            return run.is_alive()
        files = (run.is_alive(), run.has_driver())
        if files != self._files:
            self._files = files
            self._pace.reset()
        if now >= self._pace.until:
            self._pace.setback(now)
            self.driver = driver_state(run)
        return not self.driver or self.driver.exit_status is None


def _find(submitted: SubmittedRun) -> DriverState | Ending:
    run = submitted.run
    if not submitted.request.job:
        if run.has_driver():
            return DriverState("running", f"on {submitted.request.site[0]}")
        return ending_of(submitted, 1, "gone")
    receipts = submitted.receipts()
    number = max(receipts, default=1)
    receipt = receipts.get(number, Receipt())
    try:
        jobs = submitted.listed()
    except DaskrigError as error:
        if run.has_driver(_SILENCE_SECONDS):
            return DriverState("running", f"job {receipt.id}, by its own account ({error})")
        return DriverState("unknown", str(error))
    label = submitted.scheduler.dialect.label
    if live := [job for _, job in sorted(jobs.items()) if job.state in LIVE_JOB_STATES]:
        return _live(label, live[-1])
    history = submitted.scheduler.history([submitted.name(number)], [receipt.id] * bool(receipt.id))
    last = jobs.get(number) or next(reversed(history), None)
    if last and last.state in LIVE_JOB_STATES:
        return _live(label, last)

    # The job may have ended, or submitted its successor, since the first look at its files.
    os.listdir(run.path)  # NFS remembers that a file was missing, until its folder is read.
    if ending := Ending.read(run):
        return ending
    if submitted.receipts().keys() != receipts.keys():
        return _find(submitted)
    if last:
        return ending_of(submitted, number, last.state, last.exit_code)
    if run.has_driver(_SILENCE_SECONDS):
        return DriverState(
            "running" if receipt.id else "pending", f"{label} doesn't list its job yet"
        )
    keeps_history = submitted.scheduler.dialect.history_command([submitted.name(number)], ["0"])
    if keeps_history and run.has_beaten(_ACCOUNTING_SECONDS) and not run.is_cancelled():
        return DriverState("unknown", f"job {receipt.id} has ended, and {label} has yet to say why")
    if not submitted.is_same_cluster():
        host = submitted.request.site[0]
        text = f"{label} here doesn't know job {receipt.id}. Ask where it was submitted, on {host}"
        return DriverState("unknown", text)
    if not receipt.was_listed and submitted.age(number) < UNLISTED_SECONDS:
        return DriverState("pending", f"{label} doesn't list its job yet")
    return ending_of(submitted, number, "gone")


def _live(label: str, job: JobStatus) -> DriverState:
    parts = [f"{label} job {job.id}"]
    if job.state == "running" and job.node:
        parts.append(f" on {job.node}")
    if job.reason:
        parts.append(f" ({job.reason})")
    if job.seconds_left is not None:
        parts.append(f", with {time_text(job.seconds_left)} left")
    if job.state == "pending" and (fix := fix_if_final(job.reason)):
        parts.append(f". {fix}".replace("`walltime`", "--driver-walltime").rstrip("."))
    return DriverState(job.state, "".join(parts))


def ending_of(submitted: SubmittedRun, number: int, state: str, code: int | None = None) -> Ending:
    """Explain a driver that ended before its command did."""
    log = submitted.log(number)
    tail = log_tail(log) or log_tail(log.with_suffix(".out"))
    id = submitted.receipts().get(number, Receipt()).id
    who = f"the driver's job {id}".rstrip() if submitted.request.job else "the driver"
    if MEMORY_KILL.search(tail):
        state = "out_of_memory"
    if state in _ENDINGS:
        return replace(_ENDINGS[state], text=f"{who} {_ENDINGS[state].text}")
    text = f"{who} is gone, and left no exit status"
    if code:
        text = f"{who} died with exit code {code}"
    if tail:
        text += f". Its log ends:\n{textwrap.indent(tail, '  ')}"
    elif not log.exists():
        text += ". It left no log: it was removed from the queue, or its node can't see `runs_dir`"
    return Ending("killed", code or 1, text)

"""The first process of a submitted run's job. It runs the command, and sees the run to its end.

    the command exits            that is the run's end
    the time limit is near       the next job is submitted, if the checkpoints have grown
    its items need more time     the same
    a signal: pre-emption        the same
    a signal: cancelled          that is the run's end
    a signal: may be requeued    nothing; if the scheduler starts this job again, it resumes
    SIGKILL, a dead node         the same, and else `state.py` finds out

After a signal only seconds may be left, so it decides and submits first, and tidies afterwards.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from daskrig._backends.batch.provider import MEMORY_KILL
from daskrig._backends.batch.scheduler import Refused
from daskrig._backends.supervisor.provider import ENDING, PREEMPTED, JobStatus, TryLater
from daskrig._checkpoint.store import growth
from daskrig._cli.submit import record, state
from daskrig._cli.submit.output import MaskedOutput
from daskrig._cli.submit.record import BY_CANCEL, STOPPED, Ending, SubmittedRun
from daskrig._cli.user_command import Signals
from daskrig._errors import DaskrigError
from daskrig._events import LIVE_JOB_STATES
from daskrig._observe.messages import say
from daskrig._runs import Run
from daskrig._system import driver_job, processes, secrets
from daskrig._system.polling import polls
from daskrig._worker.protocol import drain_margin

MOST_STARTS = 200  # should a script find a way to look busy for ever
_BEAT_SECONDS = 5.0
_STOP_SECONDS = 35.0  # a little more than a cluster takes to close
_LATE_SIGNAL_SECONDS = 1.0
_LAST_SECONDS = 3.0
_PREDECESSOR_SECONDS = 180.0
_FOR_THE_COMMAND = (signal.SIGUSR1, signal.SIGUSR2)
_INTERRUPTIONS = {
    "expired": "reached its time limit",
    "too_short": "has too little time left for the items that remain",
    "preempted": "was pre-empted",
    "node_failed": "lost a node",
    "pending": "was interrupted, and the scheduler started it again",
}


class DriverJob:
    def __init__(self, run: Run, number: int) -> None:
        self._run = run
        self._number = number
        self._submitted = SubmittedRun(run)
        self._job = self._submitted.request.job
        self._growth = run.path / record.GROWTH
        self._next = run.path / record.NEXT
        self._signals = Signals()
        self._signal: int | None = None  # the one that interrupted the command
        self._command: subprocess.Popen[bytes] | None = None
        self._output: MaskedOutput | None = None
        self._is_stopped = False
        self._log_start = 0
        with suppress(OSError):  # What is there already is about an earlier start.
            self._log_start = self._submitted.log(number).stat().st_size
        self._started = float(os.environ.get("DASKRIG_JOB_STARTED") or time.time())

    def main(self) -> int:
        if Ending.read(self._run) or self._is_superseded():
            return 0
        self._run.note_driver(os.getpid())
        ending = self._before() or self._run_command()
        if ending:
            ending.write(self._run)
            self._run.remove_leftovers()
        self._stop_command()
        with suppress(DaskrigError, OSError):  # `daskrig status` tries again
            self._submitted.sweep_clusters()
            if ending:
                self._submitted.cancel_jobs(but=self._number)
        if not ending:
            return 0
        if ending.state != "finished":
            say(f"{ending.text[0].upper()}{ending.text[1:]}.")
        if ending.state == "stopped" and self._signal:
            self._cancel_own_requeue()
        # To Grid Engine, these two mean "run me again" and "keep me in the queue".
        return 1 if ending.exit_status in (99, 100) else ending.exit_status

    def _is_superseded(self) -> bool:
        """The scheduler may requeue a pre-empted job that had submitted its successor already."""
        if max(self._submitted.receipts(), default=0) <= self._number:
            return False
        try:
            jobs = self._submitted.listed()
        except TryLater:
            return True
        return any(n > self._number and job.state in LIVE_JOB_STATES for n, job in jobs.items())

    def _before(self) -> Ending | None:
        if growth.count_starts(self._growth):
            self._wait_for_predecessor()
            if ending := self._unless_worth_another_start("pending"):
                return ending
            with suppress(DaskrigError, OSError):
                self._submitted.sweep_clusters()
            say(f"Resuming on {socket.gethostname()}, at {time.strftime('%Y-%m-%d %H:%M:%S')}.")
        return BY_CANCEL if self._run.is_cancelled() else None

    def _wait_for_predecessor(self) -> None:
        """It submitted this job before it stopped its command, which may hold the checkpoints."""
        for _ in polls(_PREDECESSOR_SECONDS, 0.5, _BEAT_SECONDS):
            if self._run.is_cancelled():
                return
            self._run.beat()
            with suppress(TryLater):
                jobs = [job for n, job in self._submitted.listed().items() if n < self._number]
                if not any(job.state == "running" for job in jobs):
                    self._submitted.cancel_jobs(but=self._number)  # one that was requeued
                    return

    def _run_command(self) -> Ending | None:
        """Return how the run has ended, or None if it goes on in another start."""
        growth.note_start(self._growth)
        kills = processes.out_of_memory_kills()
        script = self._run.path / record.COMMAND
        stop_at = self._time_to_stop()
        with suppress(OSError):
            self._next.unlink()
        self._output = output = MaskedOutput(script.parent)
        variables = {
            secrets.PIPE_VARIABLE: output.secrets_path,
            driver_job.ENDS_VARIABLE: str(stop_at),
            driver_job.NEXT_VARIABLE: str(self._next),
        }
        self._command = subprocess.Popen(
            ["bash", script],
            stdin=subprocess.DEVNULL,
            stdout=output.write_end,
            stderr=subprocess.STDOUT,
            env=os.environ | variables,
            preexec_fn=processes.die_with_parent,
        )
        output.start()  # only now, since a fork must not meet a thread
        cause = self._watch(self._command, stop_at)
        output.flush()
        if self._run.is_cancelled():
            return BY_CANCEL
        if cause == "exited":
            status = self._command.returncode
            if status == -signal.SIGKILL and processes.out_of_memory_kills() > kills:
                return state.ending_of(self._submitted, self._number, "out_of_memory")
            if status == -signal.SIGKILL and self._job:
                ending = Ending.of_command(status)
                return replace(ending, text=f"{ending.text}. If for memory, raise --driver-memory")
            return Ending.of_command(status)
        if cause == "pending":
            say("The job was interrupted. If the scheduler starts it again, it will resume.")
            return None
        if cause in _INTERRUPTIONS:
            return self._unless_worth_another_start(cause) or self._hand_over(cause)
        return state.ending_of(self._submitted, self._number, cause)

    def _watch(self, command: "subprocess.Popen[bytes]", stop_at: float) -> str:
        """Wait for the command's end or an interruption, and say which it was."""
        beaten = time.monotonic()
        passed_on = None
        while command.poll() is None:
            received = self._signals.wait(0.5)
            if received in _FOR_THE_COMMAND:
                passed_on = received
                if not self._signals.hit_everybody(received):
                    command.send_signal(received)
            elif received:
                return self._why_signalled(received)
            if time.monotonic() - beaten > _BEAT_SECONDS or not self._job:
                beaten = time.monotonic()
                self._run.beat()
                if self._run.is_cancelled():
                    return "cancelled"
            if os.path.exists(self._next):
                return "too_short"
            # Asked again, since an administrator may have given the job more time.
            if time.time() >= stop_at and time.time() >= (stop_at := self._time_to_stop()):
                return "expired" if command.poll() is None else "exited"
        if passed_on and command.returncode == -passed_on:  # So it was a site's warning.
            return self._why_signalled(passed_on)
        # A scheduler signals a job's processes one by one, and the command may have been first.
        deadline = time.monotonic() + (_LATE_SIGNAL_SECONDS if command.returncode else 0.05)
        while (left := deadline - time.monotonic()) > 0:
            if (received := self._signals.wait(left)) and received not in _FOR_THE_COMMAND:
                return self._why_signalled(received)
        return self._why_it_failed(stop_at) if command.returncode else "exited"

    def _why_it_failed(self, stop_at: float) -> str:
        """Workers in this very job can't be replaced, so their calls fail shortly before its end.

        Should the failure have had another cause, it shows again in the next job.
        """
        if not self._submitted.request.holds_workers:
            return "exited"
        if (own := self._own_status()) and own.reason == PREEMPTED:
            return "preempted"
        draining = drain_margin(stop_at - self._started) + 2 * _LAST_SECONDS
        return "expired" if time.time() > stop_at - draining else "exited"

    def _time_to_stop(self) -> float:
        """Leave time to submit the next job and close the clusters: a limit may give no warning."""
        if not self._job:
            return float("inf")
        end = self._started + self._job.seconds
        if (own := self._own_status()) and own.seconds_left is not None:
            end = time.time() + own.seconds_left
        length = end - self._started
        if self._submitted.request.holds_workers:  # Their items count on the time.
            return end - _LAST_SECONDS
        return end - min(max(length / 20, 10), 120, length / 3)

    def _why_signalled(self, number: int) -> str:
        self._signal = number
        if not self._job or self._run.is_cancelled():
            return "cancelled"
        own = self._own_status()
        if own and own.state in _INTERRUPTIONS:
            return own.state
        log = ""
        with suppress(OSError), open(self._submitted.log(self._number), "rb") as file:
            file.seek(max(self._log_start, file.seek(0, os.SEEK_END) - 2**20))
            log = file.read().decode(errors="replace")
        if MEMORY_KILL.search(log):
            return "out_of_memory"
        is_ending = not own or own.reason == ENDING or own.state not in LIVE_JOB_STATES
        return self._submitted.scheduler.dialect.parse_interruption(log, is_ending)

    def _own_status(self) -> JobStatus | None:
        with suppress(DaskrigError):
            return self._submitted.listed().get(self._number)
        return None

    def _own_id(self) -> str:
        return self._submitted.receipts().get(self._number, record.Receipt()).id

    def _unless_worth_another_start(self, cause: str) -> Ending | None:
        what = f"the driver's job {_INTERRUPTIONS[cause]},"
        if why := growth.lack_of_progress(self._growth):
            text = f"{what} and it made no progress, so it is not submitted again.\n{why}"
            return Ending("stopped", STOPPED, text)
        if growth.count_starts(self._growth) >= MOST_STARTS:
            text = f"{what} and it has been started {MOST_STARTS} times. To go on, submit it again"
            return Ending("stopped", STOPPED, text)
        return None

    def _hand_over(self, cause: str) -> Ending | None:
        scheduler = self._submitted.scheduler
        what = f"driver's job {_INTERRUPTIONS[cause]}"
        try:
            id = self._send()
        except (Refused, DaskrigError, OSError) as error:
            if scheduler.requeue(self._own_id()):
                say(f"The {what}. It is queued again.")
                return None
            text = f"the {what}, and the next can't be submitted from its node:\n{error}\n"
            return Ending("stopped", STOPPED, f"{text}Submit it again, and it will resume")
        # `daskrig cancel` leaves its mark and then lists the jobs, and this does the reverse. So at
        # least one of the two sees what the other did.
        if self._run.is_cancelled():
            return BY_CANCEL
        say(f"The {what}. Job {id} will resume the run.")
        if self._job and self._job.notify:
            scheduler.ask(scheduler.dialect.no_mail_command(self._own_id()))
        return None

    def _send(self) -> str:
        try:
            return self._submitted.send()
        except TryLater:  # The run's own workers may be what fills the user's share of the queue.
            self._stop_command()
            self._submitted.sweep_clusters()
            return self._submitted.send()

    def _cancel_own_requeue(self) -> None:
        own = self._own_status()
        if own and (own.reason == ENDING or own.state != "running"):
            scheduler = self._submitted.scheduler
            scheduler.ask(scheduler.dialect.cancel_command([own.id]))

    def _stop_command(self) -> None:
        """End the command's processes as a terminal would, and by force if they don't listen."""
        command = self._command
        if not command or self._is_stopped:
            return
        self._is_stopped = True
        family = []
        for pid in processes.descendants(os.getpid()):
            # The others, such as a watchdog or `sbatch`, have work to finish.
            with suppress(OSError, psutil.Error):
                is_ours = pid == command.pid or os.getpgid(pid) == os.getpgrp()
                if is_ours and pid != self._signals.idle_pid:
                    family.append(psutil.Process(pid))
        if not (self._signal and self._signals.hit_everybody(self._signal)):
            for process in family:
                processes.send_signal(process.pid, signal.SIGTERM)
        for _ in polls(_STOP_SECONDS, 0.1):
            if not (family := [process for process in family if _is_running(process)]):
                break
            self._run.beat()
        for process in family:
            processes.kill_family(process.pid)
        command.poll()
        if self._output:
            self._output.close()


def _is_running(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


if __name__ == "__main__":
    sys.exit(DriverJob(Run(Path(sys.argv[1])), int(sys.argv[2])).main())

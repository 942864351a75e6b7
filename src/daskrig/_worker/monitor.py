"""Watch one worker from its parent: enforce its limits, and explain its death."""

import faulthandler
import os
import re
import signal
import sys
import time
from collections import deque
from typing import NoReturn

from daskrig._events import Cause, Running, WorkerEnded, WorkerSampled
from daskrig._system import processes
from daskrig._units import size_text
from daskrig._worker.marker import ASKED, DOOMED, DRAINING, HELD, STEPS, TASKS, Marker

_FROM_OUTSIDE = {signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}
_DUMP_SIGNAL = signal.SIGURG  # harmless to a process that has no handler for it
_FAMILY_SECONDS = 0.5
# How long a worker may be suspended on its own. A scheduler suspends the whole job, and us with it.
_FROZEN_IDLE_SECONDS = 3
_FROZEN_BUSY_SECONDS = 30
# This matches names as text: renaming either function would lose every stack.
_CALLS_USERS_CODE = re.compile(r' in _run_items$|/_setup/actions\.py", line \d+ in apply$')


def record_stacks(fd: int) -> None:
    """In the worker: write Python's stacks to `fd` on a crash, and when the parent asks."""
    faulthandler.enable(fd, all_threads=True)
    faulthandler.register(_DUMP_SIGNAL, fd, all_threads=True)
    pid = os.getpid()
    real_exit = os._exit

    def exit_with_stack(status: int) -> NoReturn:
        if os.getpid() == pid:
            faulthandler.dump_traceback(fd, all_threads=True)
        real_exit(status)

    os._exit = exit_with_stack


def item_stack(dump: str) -> str:
    """Keep, of faulthandler's dump, the frames inside items and setup steps."""
    stacks = []
    for thread in dump.split("\n\n"):
        frames = [line for line in thread.splitlines() if line.startswith("  File ")]
        frames = [line for line in frames if not line.endswith(" in exit_with_stack")]
        for depth, line in enumerate(frames):
            if _CALLS_USERS_CODE.search(line) and depth:
                stacks.append(("Current thread" in thread, "\n".join(reversed(frames[:depth]))))
                break
    chosen = [stack for current, stack in stacks if current] or [stack for _, stack in stacks]
    return "\n\n".join(f"Stack (most recent call last):\n{stack}" for stack in chosen)


class WorkerMonitor:
    """Call `check` several times a second, and `ended` once the process has exited."""

    def __init__(self, worker: str, pid: int, marker: Marker, stack_fd: int, limit: int) -> None:
        self.worker = worker
        self.pid = pid
        self.marker = marker
        self._stack_fd = stack_fd
        self._limit = limit
        self._kill_reason: tuple[Cause, str, tuple[Running, ...]] | None = None
        self._family: list[int] = []
        self._family_seen = 0.0
        self._memory = 0
        self._peak = 0
        self._recent_peak = 0
        self._cpu_seconds = 0.0
        # The control group's count at the last two looks: other processes' deaths raise it too.
        self._kernel_kills = deque([processes.out_of_memory_kills()], maxlen=2)
        self._is_stopped = False
        self._frozen_seconds = 0.0
        self._frozen_cpu_seconds = 0.0

    @property
    def is_killed(self) -> bool:
        return self._kill_reason is not None

    def check(self) -> None:
        if self._kill_reason:
            return
        self._measure()
        if 0 < self._limit < self._memory:
            self.kill("memory", self._memory_detail())
        elif self._frozen_seconds and self._frozen_seconds > self._patience():
            self.kill("killed", "SIGSTOP, which left it suspended")
        elif any(item.overdue for item in self.marker.running()) and not self._frozen_seconds:
            self.kill("timeout", "an item passed its timeout")

    def is_idle(self) -> bool:
        """Whether it has no work or child process, and isn't suspended, as far as we have seen."""
        header = self.marker.header
        has_work = header[TASKS] or header[STEPS] or self.marker.running()
        return not (has_work or self._family or self._is_stopped)

    def kill(self, cause: Cause, detail: str) -> None:
        """Kill the worker and its child processes."""
        if self._kill_reason:
            return
        # Stopped first, so that it starts no other item between our look and the kill.
        processes.send_signal(self.pid, signal.SIGSTOP)
        running = self.marker.running()
        if cause == "timeout" and not any(item.overdue for item in running):
            processes.send_signal(self.pid, signal.SIGCONT)  # it finished just in time
            return
        self._kill_reason = (cause, detail, running)
        self.marker.header[DRAINING] = ASKED
        self.marker.header[DOOMED] = 1
        self._cpu_seconds = processes.cpu_seconds_of([self.pid, *self._family])
        if running and cause in ("timeout", "memory", "walltime"):
            self._ask_for_stack()
        processes.kill_family(self.pid)

    def sample(self) -> WorkerSampled:
        used = processes.cpu_seconds_of([self.pid, *self._family])
        self._cpu_seconds = max(self._cpu_seconds, used)
        peak = self._recent_peak
        self._recent_peak = self._memory
        held = int(self.marker.header[HELD])
        in_setup = bool(self.marker.header[STEPS])
        running = self.marker.running()
        resident = processes.resident_of([self.pid, *self._family])
        return WorkerSampled(
            self.worker, self._memory, peak, self._cpu_seconds, held, running, in_setup, resident
        )

    def ended(self, exit_code: int, cpu_seconds: float = 0.0) -> WorkerEnded:
        """Explain the exit; a negative code is a signal. It also ends any child processes left."""
        processes.send_signal(-self.pid, signal.SIGKILL)
        if time.monotonic() - self._family_seen < 2 * _FAMILY_SECONDS:  # else ids may be reused
            for pid in self._family:
                processes.send_signal(pid, signal.SIGKILL)
        cause, detail, running = self._kill_reason or (
            *self._explain(exit_code),
            self.marker.running(),
        )
        stack = item_stack(os.pread(self._stack_fd, 1 << 20, 0).decode(errors="replace"))
        cpu_seconds = max(self._cpu_seconds, cpu_seconds)
        return WorkerEnded(self.worker, cause, detail, running, stack, self._peak, cpu_seconds)

    def _explain(self, exit_code: int) -> tuple[Cause, str]:
        if exit_code >= 0:
            return "crash", f"exit code {exit_code}"
        if -exit_code == signal.SIGKILL and self._limit:
            by_kernel = processes.out_of_memory_kills() > self._kernel_kills[0]
            if by_kernel or self._memory > 0.95 * self._limit:
                return "memory", f"{self._memory_detail()}, when the system killed it"
        name = next((known.name for known in signal.Signals if known == -exit_code), "unnamed")
        return "killed" if -exit_code in _FROM_OUTSIDE else "crash", f"signal {-exit_code} ({name})"

    def _memory_detail(self) -> str:
        return (
            f"the limit is {size_text(self._limit)}, and the peak seen was {size_text(self._peak)}"
        )

    def _measure(self) -> None:
        if (now := time.monotonic()) - self._family_seen > _FAMILY_SECONDS:
            self._family = processes.descendants(self.pid)
            self._family_seen = now
            self._look_for_freeze()
            if processes.memory_of(self.pid):  # else it is dying, and the kill may be its own
                self._kernel_kills.append(processes.out_of_memory_kills())
        pids = [self.pid, *self._family]
        self._memory = sum(map(processes.memory_of, pids))
        if self._family and self._limit and self._memory > self._limit:
            # That sum counts pages twice which forked processes share. Be sure before killing.
            self._memory = sum(map(processes.shared_out_memory_of, pids))
        self._peak = max(self._peak, self._memory)
        self._recent_peak = max(self._recent_peak, self._memory)

    def _patience(self) -> float:
        running = self.marker.running()
        if running and not any(item.overdue for item in running):
            return _FROZEN_BUSY_SECONDS
        return _FROZEN_IDLE_SECONDS

    def _look_for_freeze(self) -> None:
        """Count looks and not time, of which much passes while the whole job is suspended."""
        self._is_stopped = processes.is_stopped(self.pid)
        if not self._is_stopped:
            self._frozen_seconds = 0
            return
        used = processes.cpu_seconds_of([self.pid])
        if used != self._frozen_cpu_seconds:  # A tool that limits CPU time lets it run in between.
            self._frozen_seconds = 0
        else:
            self._frozen_seconds += _FAMILY_SECONDS
        self._frozen_cpu_seconds = used

    def _ask_for_stack(self) -> None:
        processes.send_signal(self.pid, _DUMP_SIGNAL)
        processes.send_signal(self.pid, signal.SIGCONT)
        written = 0
        for _ in range(50 if sys.platform == "linux" else 10):
            time.sleep(0.002)
            before = written
            written = os.fstat(self._stack_fd).st_size
            if written and written == before:
                return

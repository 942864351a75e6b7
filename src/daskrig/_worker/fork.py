"""Fork one worker from the launcher."""

import gc
import os
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from os import _exit
from typing import IO, Any

from daskrig._system import processes
from daskrig._system.files import log_tail
from daskrig._system.gpus import gpu_variables
from daskrig._worker import child, output
from daskrig._worker.marker import Marker
from daskrig._worker.monitor import WorkerMonitor, record_stacks
from daskrig._worker.protocol import Configure


@dataclass(eq=False)
class WorkerProcess:
    """A worker process, as its parent holds it."""

    name: str
    pid: int
    monitor: WorkerMonitor
    pipe: Connection
    output: output.Pipes
    _stacks: IO[bytes]
    _log: str
    _scratch: str

    def send(self, order: str) -> None:
        with suppress(OSError):
            self.pipe.send(order)

    def receive(self) -> Any:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            return None

    def log_tail(self) -> str:
        return log_tail(self._log)

    def close(self) -> None:
        with suppress(OSError), open(self._log, "ab") as log:
            log.write(os.pread(self._stacks.fileno(), 1 << 20, 0))
        self.pipe.close()
        self.output.close()
        self._stacks.close()
        shutil.rmtree(self._scratch, ignore_errors=True)


def fork_worker(
    settings: Configure,
    own: child.WorkerSettings,
    place: int,
    inherited: Iterable[Connection | output.Pipes],
) -> WorkerProcess:
    """Start a worker that leads its own process group. It closes the `inherited` connections."""
    marker = Marker(settings.threads)
    os.makedirs(own.scratch, exist_ok=True)
    stacks = tempfile.TemporaryFile(dir=own.scratch)  # noqa: SIM115
    log = os.path.join(settings.log_folder, f"{own.name}.log")
    pipes = output.Pipes(log)
    ours, theirs = Pipe()
    # Or the child would print what is still in the buffer a second time.
    sys.stdout.flush()
    try:
        pid = os.fork()
    except OSError:
        pipes.close()
        raise
    if pid:
        theirs.close()
        with suppress(OSError):
            # Both sides do this, since either may run first, and a kill must reach the group.
            os.setpgid(pid, pid)
        monitor = WorkerMonitor(own.name, pid, marker, stacks.fileno(), own.memory)
        return WorkerProcess(own.name, pid, monitor, ours, pipes, stacks, log, own.scratch)
    try:
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        os.setpgid(0, 0)
        processes.die_with_parent()
        for connection in (ours, *inherited):
            connection.close()
        os.environ.update(gpu_variables(os.environ, settings.gpus, place))
        output.install(pipes, marker)
        record_stacks(stacks.fileno())
        gc.enable()
        child.serve(settings, own, marker, theirs)
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(Exception):
            sys.stdout.flush()
        _exit(1)

"""The `local` back end: one launcher on this machine, in which each worker is a job."""

import dataclasses
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING

from daskrig._backends.supervisor.backend import SupervisedBackend, thread_variables
from daskrig._backends.supervisor.provider import JobStatus, Provider, Submission
from daskrig._events import WorkerEnded, WorkerStarted
from daskrig._runs import Run
from daskrig._system.files import log_tail
from daskrig._system.imports import import_dask
from daskrig._worker import protocol
from daskrig._worker.__main__ import HASH_SEED

if TYPE_CHECKING:
    from daskrig._backends.supervisor.controller import JobController

# With -c, `multiprocessing` inside an item finds no main script to run again.
_BOOT = (
    "import sys; fd, *sys.path[:] = sys.argv[1:]; del sys.argv[1:]; "
    "from daskrig._worker.__main__ import serve_driver; serve_driver(int(fd))"
)


class LocalBackend(SupervisedBackend):
    prompt = True
    remote = False
    shrink_delay = 3.0
    _scratch = ""

    def make_provider(self) -> Provider:
        with suppress(OSError):
            self._scratch = tempfile.mkdtemp(prefix="daskrig-")
            self._undo.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else self._scratch
            self.shared_folder = Path(tempfile.mkdtemp(prefix="daskrig-", dir=in_memory))
            self._undo.callback(shutil.rmtree, self.shared_folder, ignore_errors=True)
        Run(self.run_dir).note_folders(self._scratch, str(self.shared_folder or ""))
        environment = {"PYTHONHASHSEED": HASH_SEED, **os.environ, **thread_variables(self.spec)}
        log = self.run_dir / "jobs" / "local.log"
        return _LocalProvider(lambda: _LauncherProcess(environment, log), self, log)

    def _start_scheduler(self, backends: Mapping[str, SupervisedBackend]) -> None:
        import_dask()
        super()._start_scheduler(backends)

    def settings(self) -> protocol.Configure:
        folders = (self._scratch, self.shared_folder, self.embedded.private)
        leftovers = tuple(str(folder) for folder in folders if folder)
        return dataclasses.replace(
            super().settings(), scratch=self._scratch or None, leftovers=leftovers
        )


class _LauncherProcess:
    """The launcher's process, and our end of its socket.

    `send` is called on Dask's event loop and on the provider's thread. `_read` has the thread
    `daskrig-launcher`.
    """

    def __init__(self, environment: dict[str, str], log: Path) -> None:
        self.jobs: set[str] = set()
        self._pids: dict[str, int] = {}
        self._lock = threading.Lock()
        import_path = map(os.path.abspath, sys.path)
        ours, theirs = socket.socketpair()
        with theirs, open(log if os.access(log.parent, os.W_OK) else os.devnull, "ab") as output:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(theirs.fileno()), *import_path],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=environment,
                start_new_session=True,  # Ctrl-C is for the driver, which decides what it means
            )
        self._connection = Connection(ours.detach())
        self.reader: threading.Thread | None = None

    def send(self, order: protocol.Order) -> None:
        with self._lock, suppress(OSError):
            self._connection.send(order)

    def listen(self, controller: "JobController") -> None:
        self.reader = threading.Thread(
            target=self._read, args=[controller], name="daskrig-launcher", daemon=True
        )
        self.reader.start()

    def close(self) -> None:
        self.send(protocol.Stop())
        with suppress(subprocess.TimeoutExpired):
            if self.reader:
                self.reader.join(5)
                self.process.wait(1)
        self.process.kill()
        self.process.wait()
        if self.reader:
            self.reader.join(5)
        with self._lock:
            self._connection.close()

    def _read(self, controller: "JobController") -> None:
        with suppress(EOFError, OSError):
            while True:
                match event := self._connection.recv():
                    case WorkerStarted():
                        self._pids[event.worker] = event.pid
                    case WorkerEnded():
                        self._pids.pop(event.worker, None)
                    case protocol.JobDone(evicted=False):
                        self.jobs.discard(event.job)
                controller.heard(event)
        for pid in self._pids.values():  # the launcher was killed, and can't end their children
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
        self.process.wait()
        for job in self.jobs.copy():
            controller.disconnected(job)


class _LocalProvider:
    """A job "starts" at once: the launcher is there already, and only has to fork."""

    label = "local"
    poll_seconds = (0.1, 5.0)

    def __init__(
        self, start: Callable[[], _LauncherProcess], backend: LocalBackend, log: Path
    ) -> None:
        self._start = start
        self._backend = backend
        self._log = log
        # Now, so that it imports Dask while the driver does.
        self._launcher = start()
        self._ended: dict[str, int] = {}

    def submit(self, submission: Submission) -> dict[str, str]:
        controller = self._backend.controller
        self._notice_death()
        if self._launcher.reader and self._launcher.process.returncode is not None:
            # It was killed, so start another.
            self._launcher.close()
            self._launcher = self._start()
        launcher = self._launcher
        launcher.jobs.update(submission.jobs)
        if not launcher.reader:
            launcher.send(self._backend.settings())
        for job in submission.jobs:
            controller.connected(job, socket.gethostname(), launcher.send)
        if not launcher.reader:
            # Only now, so that the controller hears of the jobs before it hears of their end.
            launcher.listen(controller)
        return {job: job for job in submission.jobs}

    def poll(self, ids: Sequence[str]) -> list[JobStatus]:
        self._notice_death()
        return [
            JobStatus(job, "failed", exit_code=code)
            if 0 < code < 128
            else JobStatus(job, "cancelled", "the launcher was killed")
            for job in ids
            if (code := self._ended.get(job)) is not None
        ]

    def cancel(self, ids: Sequence[str]) -> None:
        """No local job waits in a queue."""

    def log_tail(self, job: str) -> str:
        return log_tail(self._log)

    def close(self, connected: object = ()) -> None:
        self._launcher.close()

    def _notice_death(self) -> None:
        if (code := self._launcher.process.poll()) is not None:
            self._ended |= dict.fromkeys(self._launcher.jobs.copy(), code)

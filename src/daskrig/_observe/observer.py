"""Listens to a run: keeps its record, and shows its progress and notices."""

import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from daskrig import _runs
from daskrig._events import Bus, CallEnded, CallStarted, ClusterFailed, Event, Notice, Waiting
from daskrig._observe import messages
from daskrig._observe.progress import notebook
from daskrig._observe.progress.display import ProgressDisplay, refresh_seconds
from daskrig._observe.record import schema
from daskrig._observe.record.recorder import Recorder
from daskrig._observe.record.run_line import run_line
from daskrig._observe.record.status import StatusTracker
from daskrig._runs import Run
from daskrig._spec import Spec
from daskrig._spec.masking import masked, without_secrets
from daskrig._system import exits
from daskrig._system.secrets import scrubbed, scrubbed_event

_FLUSH_SECONDS = 0.5
_HEARTBEAT_SECONDS = 30
_CLOSE_TIMEOUT = 5

T = TypeVar("T")


class Observer:
    """Events only join a queue, so they cost the work little, and a slow disk holds up nothing.

    thread            runs
    any that emits    `_hear`
    any that asks     `_run_status`: first counts the events that have come meanwhile
    daskrig-record    `_keep_record`: encodes the queue, and writes the record and the heartbeat
    daskrig-progress  `_show_progress`
    daskrig-prune     `_prune`, once
    """

    def __init__(self, spec: Spec, run: Run, bus: Bus) -> None:
        self._spec = spec
        self._run = run
        self._bus = bus
        self._started = time.time()
        self._lock = threading.RLock()  # a signal handler may close the cluster
        self._status = StatusTracker(spec.backend, self._started)
        self._uncounted: deque[tuple[Event, float]] = deque()
        self._unwritten: deque[tuple[Event | schema.Line, float]] = deque()
        self.stopped_by = ""
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._progress = None
        if spec.progress is not False:
            self._progress = ProgressDisplay(self._run_status, always=bool(spec.progress))
            self._start("progress", self._show_progress)
        self._start("record", self._keep_record)
        self._start("prune", self._prune)
        bus.subscribe(self._hear)

    def describe(self, dask_config: Mapping[str, Any], address: str) -> None:
        """Record Dask's configuration and the versions in use."""
        line = schema.DaskLine(masked(address), _versions(), without_secrets(dask_config))
        self._unwritten.append((line, time.time()))

    def script_failed(self, error: BaseException) -> None:
        """Record an error that nothing else explains. Its message might hold a secret."""
        state = self._run_status()
        if not (state.error or state.failed or state.closed):
            text = f"{type(error).__name__} ended the cluster's `with` block."
            self._hear(ClusterFailed("script error", text))

    def html(self) -> str:
        state = self._run_status()
        title = f"{state.backend}, {'closed' if state.closed else 'open'}"
        rows = messages.state_rows(state, alive=not state.closed)
        return notebook.table([("Cluster", title), *rows, ("Run", str(self._run.path))])

    def close(self) -> None:
        if self._closed.is_set():
            return
        if exits.received:
            self.stopped_by = exits.received.name
        self._bus.unsubscribe(self._hear)
        self._closed.set()
        if self._progress:
            self._progress.close()
        deadline = time.monotonic() + _CLOSE_TIMEOUT
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(deadline - time.monotonic())

    def _start(self, name: str, job: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=job, name=f"daskrig-{name}", daemon=True))
        self._threads[-1].start()

    def _hear(self, event: Event) -> None:
        self._uncounted.append((scrubbed_event(event), time.time()))
        if isinstance(event, Notice):
            messages.say(messages.plain(scrubbed(event.text)))
        elif self._progress and isinstance(event, (CallStarted, CallEnded, Waiting)):
            self._progress.hear(event)

    def _count(self) -> None:
        """Bring the status up to date, and pass the events on to the record."""
        with self._lock:
            for heard in _take_all(self._uncounted):
                self._unwritten.append(heard)
                self._status.apply(*heard)

    def _run_status(self) -> schema.RunStatus:
        with self._lock:
            self._count()
            status = self._status.run_status(time.time(), self._closed.is_set())
        status.stopped_by = self.stopped_by
        return status

    def _show_progress(self) -> None:
        while self._progress and not self._closed.wait(refresh_seconds()):
            self._progress.refresh()

    def _keep_record(self) -> None:
        try:
            self._record()
        except Exception as error:
            self._unwritten = deque(maxlen=0)
            messages.say(
                messages.plain(f"Could not write the record in {self._run.path}: {error}. ")
                + "The run goes on, with a partial report. Free some space, or set `runs_dir`."
            )
            while not self._closed.wait(5):
                self._count()  # or the queue would grow without end
                self._run.beat()
            with suppress(OSError):  # there may be room by now, and else the run looks killed
                self._write_run_status()

    def _record(self) -> None:
        recorder = Recorder(self._started)
        recorder.add(run_line(self._spec, self._started), self._started)
        with open(self._run.path / _runs.RECORD, "ab", opener=_private) as file:
            began = time.monotonic()
            run_status_due = 0.0
            beat_due = 0.0
            last = False
            while True:
                self._count()
                for entry, heard_at in _take_all(self._unwritten):
                    recorder.add(entry, heard_at)
                file.write(recorder.flush(time.time(), last).encode())
                file.flush()
                age = time.monotonic() - began
                if last or age >= run_status_due:
                    run_status_due = age + min(age / 30, 5)
                    self._write_run_status()
                    self._run.obey_cancel()
                if last:
                    return
                if age >= beat_due:
                    beat_due = age + _HEARTBEAT_SECONDS
                    self._run.beat()
                last = self._closed.wait(_FLUSH_SECONDS)

    def _write_run_status(self) -> None:
        """Replace it in one step, so that `daskrig status` never reads half of it."""
        new = self._run.path / f"{_runs.SNAPSHOT}.new"
        with open(new, "w", opener=_private) as file:
            file.write(json.dumps(schema.as_data(self._run_status())))
        new.replace(self._run.path / _runs.SNAPSHOT)

    def _prune(self) -> None:
        _runs.prune(self._run.path.parent, stop=self._closed.is_set)


def _take_all(queue: deque[T]) -> Iterator[T]:
    # Not "until it is empty": a busy run would keep that from ever ending.
    for _ in range(len(queue)):
        if queue:  # A signal handler that closes the cluster may have taken the rest.
            yield queue.popleft()


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _versions() -> dict[str, str]:
    from daskrig._system.packages import installed_version

    versions = {"python": sys.version.split()[0]}
    for name in ("daskrig", "dask", "distributed", "cloudpickle", "tornado", "numpy"):
        loaded = getattr(sys.modules.get(name), "__dict__", {})
        version = loaded.get("__version__") or loaded.get("version")
        with suppress(ModuleNotFoundError):
            versions[name] = version if isinstance(version, str) else installed_version(name)
    return versions

"""Listens to a run: keeps its record, and shows its progress and notices."""

import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from daskrig import _runs
from daskrig._events import (
    Bus,
    ClusterFailed,
    Demand,
    Event,
    Notice,
)
from daskrig._observe import messages
from daskrig._observe.progress import notebook
from daskrig._observe.progress.display import ProgressDisplay
from daskrig._observe.record import schema
from daskrig._observe.record.recorder import Recorder
from daskrig._observe.record.status import StatusTracker
from daskrig._runs import Run
from daskrig._spec import Spec, explain, inheritance, pool_specs
from daskrig._spec.display import Row
from daskrig._spec.masking import MASK, masked, without_secrets
from daskrig._system import exits
from daskrig._system.secrets import scrubbed_event

_REFRESH_SECONDS = 0.2
_FLUSH_SECONDS = 0.5
_HEARTBEAT_SECONDS = 30
_CLOSE_TIMEOUT = 5


class Observer:
    """Events only update counters and join a queue, so a slow file system holds up nothing.

    thread            runs
    any that emits    `_hear`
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
        self._queue: deque[tuple[Event | schema.Line, float]] = deque()
        self._recording = True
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
        line = schema.DaskLine(masked(address), {}, without_secrets(dask_config))
        self._queue.append((line, time.time()))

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
        if isinstance(event, Demand):
            return
        now = time.time()
        event = scrubbed_event(event)
        if self._recording:
            self._queue.append((event, now))
        with self._lock:
            self._status.apply(event, now)
        if isinstance(event, Notice):
            messages.say(messages.plain(event.text))
        elif self._progress:
            self._progress.hear(event)

    def _run_status(self) -> schema.RunStatus:
        with self._lock:
            status = self._status.run_status(time.time(), self._closed.is_set())
        status.stopped_by = self.stopped_by
        return status

    def _show_progress(self) -> None:
        while self._progress and not self._closed.wait(_REFRESH_SECONDS):
            self._progress.refresh()

    def _keep_record(self) -> None:
        try:
            self._record()
        except Exception as error:
            self._recording = False
            self._queue.clear()
            messages.say(
                messages.plain(f"Could not write the record in {self._run.path}: {error}. ")
                + "The run goes on, with a partial report. Free some space, or set `runs_dir`."
            )
            while not self._closed.wait(_HEARTBEAT_SECONDS):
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
                # Not "until it is empty": a busy run would keep that from ever ending.
                for _ in range(len(self._queue)):
                    entry, heard_at = self._queue.popleft()
                    if isinstance(entry, schema.DaskLine):
                        entry.versions = _versions()  # here, so that the start doesn't wait for it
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


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def run_line(spec: Spec, started: float) -> schema.RunLine:
    rows = explain(spec)
    profile = _as_profile(row for row in rows if not row.name.startswith("pools"))
    profile = {"backend": spec.backend} | profile
    pools = {name: run_line(pool, started) for name, pool in pool_specs(spec).items()}
    if pools:
        profile["pools"] = {
            name: _as_profile((row for row in explain(pool) if row.name in spec.pools[name]), True)
            for name, pool in pool_specs(spec).items()
        }
    return schema.RunLine(
        format=schema.FORMAT,
        started=started,
        host=os.uname().nodename,
        pid=os.getpid(),
        backend=spec.backend,
        rate=spec.rate,
        walltime=spec.walltime.total_seconds(),
        settings=[
            schema.SettingRow(row.name, row.text[:4000], row.origin, row.used) for row in rows
        ],
        profile=profile,
        pools=pools,
        **inheritance(spec, schema.ADVISED)._asdict(),
    )


def _as_profile(rows: Iterable[Row], with_unset: bool = False) -> dict[str, Any]:
    """Write the settings that were given, as a profile would hold them."""
    profile = {}
    for row in rows:
        if row.used and row.origin != "default":
            is_range = row.name in ("workers", "ports")
            needs_its_type = isinstance(row.value, list | dict | bool) and not is_range
            profile[row.name] = row.value if needs_its_type else row.text
        elif row.used and with_unset:
            profile[row.name] = None
    if profile.get("setup"):
        profile["setup"] = MASK
    return profile


def _versions() -> dict[str, str]:
    from importlib import metadata

    versions = {"python": sys.version.split()[0]}
    for name in ("daskrig", "dask", "distributed", "cloudpickle", "tornado", "numpy"):
        # Reading a package's metadata takes milliseconds.
        loaded = getattr(sys.modules.get(name), "__dict__", {})
        version = loaded.get("__version__") or loaded.get("version")
        with suppress(metadata.PackageNotFoundError):
            versions[name] = version if isinstance(version, str) else metadata.version(name)
    return versions

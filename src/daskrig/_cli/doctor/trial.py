"""Start a real cluster of one worker, with a probe at the end of its prologue, and watch it.

The probe answers in the job's log, which needs no connection to the driver.
"""

import inspect
import json
import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from daskrig._backends.batch.script import EXIT_NOTE
from daskrig._backends.embedded.addresses import scheduler_host
from daskrig._backends.hosts import ssh
from daskrig._backends.hosts.provider import HEADING
from daskrig._backends.shell import expanding, quote
from daskrig._cli.doctor.diagnosis import Evidence, fix_if_stuck, is_probed
from daskrig._cluster import Cluster
from daskrig._errors import DaskrigError, SetupError
from daskrig._events import (
    LIVE_JOB_STATES,
    ClusterFailed,
    Event,
    JobChanged,
    WorkerReady,
    WorkerStarted,
)
from daskrig._spec import Spec
from daskrig._system.polling import polls
from daskrig._units import time_text
from daskrig._worker import driver_connection, probe
from daskrig._worker.network import interfaces

_STARTED = "daskrig-probe started"
_PROLOGUE_PASSED = "daskrig-probe passed the prologue"
_QUEUE_SECONDS = 300.0  # unless `queue_timeout` is set
_STUCK_SECONDS = 5.0
_ITEM_SECONDS = 30.0
_LOG_SECONDS = 3.0  # for a shared file system to show the log of a job that has ended
_LOG_BYTES = 2**22


class _TrialCluster(Cluster):
    """Passes on its events from the very first, and notes how far a failed start got."""

    def __init__(self, spec: Spec, seen: Evidence, listener: Callable[[Event], None]) -> None:
        self._seen = seen
        self._listener = listener
        super().__init__(spec)

    def _start(self, target: Any) -> None:
        self._bus.subscribe(self._listener)
        try:
            super()._start(target)
        except DaskrigError:
            self._seen.in_setup = not hasattr(self, "_backend")  # the steps are packed before it
            raise
        finally:  # a job may fail before the constructor returns
            self._seen.run_dir = str(self.run_dir)
            self._run.mark_as_trial()


def listen_interface(spec: Spec) -> str:
    """The name of the interface that a cluster would listen on. Raises `ConfigError`."""
    address = ssh.listen_address(spec) if spec.backend == "ssh" else scheduler_host(spec)
    names = (name for name, own in interfaces().items() if own == address)
    return spec.interface or next(names, "")


def run_trial(spec: Spec, say: Callable[[str], None]) -> Evidence:
    seen = Evidence(driver_connection.versions(), os.getcwd())
    events: SimpleQueue[Event] = SimpleQueue()
    probed = is_probed(spec)
    with ExitStack() as stack:
        tried = _add_probe(spec, seen, stack) if probed else spec
        try:
            cluster = stack.enter_context(_TrialCluster(tried, seen, events.put))
            if probed:
                _watch(spec, seen, events, say)
                # The reason for a job's end follows it in the same turn of Dask's event loop.
                cluster.client.nthreads()
                _note_queued(seen, events)
            else:
                if spec.backend in ("attach", "gateway"):
                    limit = time_text(spec.start_timeout.total_seconds())
                    say(f"Waiting up to {limit} for a worker.")
                cluster.wait(1, spec.start_timeout)
                seen.ready = True
                seen.versions = _versions(cluster)
            if seen.ready:
                seen.worked = cluster.submit(abs, -1).result(_ITEM_SECONDS) == 1
        except DaskrigError as error:
            _note_queued(seen, events)
            seen.error = str(error)
            seen.in_setup |= isinstance(error, SetupError)
        except TimeoutError:
            seen.error = f"A worker is ready, but gave no result in {time_text(_ITEM_SECONDS)}."
    if probed:
        _wait_for_log(seen)
    return seen


def _add_probe(spec: Spec, seen: Evidence, stack: ExitStack) -> Spec:
    chosen = listen_interface(spec)
    seen.interface = chosen
    seen.addresses = {
        name: address
        for name, address in interfaces().items()
        if name == chosen or not address.startswith("127.")
    }
    offered = dict(seen.addresses)
    if spec.ports and spec.ports[1] - spec.ports[0] < 2:
        offered.pop(chosen, None)  # the scheduler and the worker need those ports
    # From the top, as the scheduler takes its port from the bottom.
    ports = range(spec.ports[1], spec.ports[0] - 1, -1) if spec.ports else [0]
    listeners = {}  # The kernel takes the probe's connections, and nobody reads from them.
    for name, address in offered.items():
        for port in ports:
            with suppress(OSError):
                server = stack.enter_context(socket.create_server((address, port)))
                listeners[name] = server.getsockname()
                break
    questions = {
        "packages": [name for name in seen.ours if name != "Python"],
        "runs": str(spec.runs_dir.absolute()),
        "folder": seen.folder,
        "listeners": listeners,
        "chosen": chosen,
        "driver": socket.gethostname(),
    }
    words = [*spec.python, "-c", inspect.getsource(probe), json.dumps(questions)]
    scratch = expanding(spec.scratch) if spec.scratch else "''"
    prologue = [
        f"echo {_STARTED}",
        *spec.prologue,
        f"set +xv; echo; echo {_PROLOGUE_PASSED}",
        f"command -- {' '.join(map(quote, words))} {scratch} || exit",
    ]
    return Spec.load(spec, prologue=prologue, queue_timeout=None)  # `_watch` keeps that time


def _watch(
    spec: Spec, seen: Evidence, events: SimpleQueue[Event], say: Callable[[str], None]
) -> None:
    """Until a worker is ready, or none will be."""
    began = time.monotonic()
    queue_limit = spec.queue_timeout.total_seconds() if spec.queue_timeout else _QUEUE_SECONDS
    limit = spec.start_timeout.total_seconds()
    said = ""
    while not (seen.ready or seen.error) and seen.state in ("", *LIVE_JOB_STATES):
        with suppress(Empty):
            _note(seen, events.get(timeout=0.2))
        _note_queued(seen, events)
        _read_log(seen)
        waited = time.monotonic() - began
        if not seen.started and seen.state in ("", "pending"):
            seen.queued_seconds = waited
            longest = min(_STUCK_SECONDS, queue_limit) if fix_if_stuck(seen.reason) else queue_limit
            if waited > longest:
                seen.error = "The scheduler took no job. Try again when it answers."
            why = f" ({seen.reason})" if seen.reason else ""
            news = f"Job {seen.id} is pending{why}. Waiting up to {time_text(longest)}."
        elif waited - seen.queued_seconds > limit:
            seen.error = f"The doctor waited {time_text(limit)}."
        elif seen.answer and seen.answer["routes"].get(seen.interface):
            return  # the probe could not reach us, so no worker will
        else:
            news = f"Waiting for {'the setup steps' if seen.connected else 'the probe'}."
        if not seen.error and waited > 3 and news != said:
            say(news)
            said = news


def _note_queued(seen: Evidence, events: SimpleQueue[Event]) -> None:
    while not events.empty():
        _note(seen, events.get())


def _note(seen: Evidence, event: Event) -> None:
    match event:
        case JobChanged() if seen.job in ("", event.job):  # not a job that replaces the first
            seen.job = event.job
            seen.id = event.id or seen.id
            # After an error the cluster cancels the job, which would hide how it stood.
            if seen.state in ("", *LIVE_JOB_STATES) and not seen.error:
                seen.state = event.state
                seen.reason = event.reason
                seen.exit_code = event.exit_code
        case WorkerStarted():
            seen.connected = True
        case WorkerReady():
            seen.ready = True
        case ClusterFailed() if not seen.error:
            seen.error = event.message
            seen.in_setup = event.error == "SetupError"


def _wait_for_log(seen: Evidence) -> None:
    for _ in polls(_LOG_SECONDS, 0.5):
        with suppress(OSError):
            os.listdir(Path(seen.run_dir, "jobs"))  # NFS remembers that a file was missing
        _read_log(seen)
        if seen.started or seen.error or seen.state not in ("failed", "gone"):
            return


def _read_log(seen: Evidence) -> None:
    with suppress(OSError), Path(seen.run_dir, "jobs", f"{seen.job}.log").open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
        seen.prologue_passed |= _PROLOGUE_PASSED in lines
        seen.started |= _STARTED in lines or seen.prologue_passed
        for line in lines:
            if line.startswith(probe.ANSWER):
                with suppress(ValueError):  # it is still being written
                    seen.answer = json.loads(line.removeprefix(probe.ANSWER))
        ours = ("daskrig-probe", EXIT_NOTE, HEADING)
        theirs = [line[:300] for line in lines if line.strip() and not line.startswith(ours)]
        seen.log = "\n".join(theirs[-10:])


def _versions(cluster: Cluster) -> dict[str, str]:
    """Dask's own report, since daskrig need not be installed on a cluster that it attaches to."""
    report: Any = cluster.client.get_versions(check=False)
    worker: dict[str, Any] = next(iter(report["workers"].values()), {})
    found = {name: str(text) for name, text in worker.get("packages", {}).items() if text}
    if python := found.pop("python", None):
        found["Python"] = ".".join(python.split(".")[:3])
    return found

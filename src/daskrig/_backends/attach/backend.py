"""The `attach` back end: use a cluster that is running already, and leave it as it was."""

import os
import socket
import threading
import time
import warnings
from contextlib import ExitStack
from functools import cached_property
from queue import Empty, SimpleQueue
from typing import Any

import dask.config
from distributed import LocalCluster, Security
from distributed.versions import VersionMismatchWarning, get_versions

from daskrig._backends.attach import names, reaching
from daskrig._backends.attach.line import Line
from daskrig._backends.attach.outlook import Outlook, differences
from daskrig._backends.attach.relay import Answer, Inspected, Scale, Settled, Welcome
from daskrig._backends.attach.shipping import Shipped, own_code
from daskrig._backends.attach.stint import versions_of
from daskrig._backends.backend import Backend, is_private
from daskrig._backends.hub.clients import LoopThread, borrow_client, close_client, open_client
from daskrig._backends.hub.hub import flatten
from daskrig._errors import ConfigError, StartupError
from daskrig._events import CallStarted, Demand, Event, Notice, RecycleWanted, Waiting
from daskrig._spec import Spec
from daskrig._spec.spec import resolution_of
from daskrig._worker import child
from daskrig._worker.exceptions import summary

_PATIENCE_SECONDS = 5.0  # for a scheduler to appear, unless `start_timeout` is given
_ANSWER_SECONDS = 60.0


class AttachBackend(Backend):
    owned = False
    named = False  # it is kept by `daskrig up` or `daskrig run`
    live: Any = None  # the Dask cluster that can be scaled, if we have it
    _line: Line | None = None
    _welcome: Welcome

    @cached_property
    def _undo(self) -> ExitStack:
        return ExitStack()

    @cached_property
    def thread(self) -> LoopThread:
        return LoopThread(self.run_dir / "workers" / "scheduler.log")

    @property
    def private(self) -> bool:
        # A tunnel's end is on loopback, but beyond it the cluster may be open to its network.
        return super().private and is_private(self._welcome.address)

    def start(self) -> None:
        spec = self.spec
        if spec.address or spec.scheduler_file:
            self.live = _cluster_of(self.target)
            if isinstance(self.live, LocalCluster):
                # Dask closes a nanny for good if, 15 s after its worker left, it is restarting
                # another. Timeouts and crashes make that likely.
                self._undo.enter_context(
                    dask.config.set({"distributed.deploy.lost-worker-timeout": "1d"})
                )
            security = _security_of(self.target) or self._configured_security()
            address = spec.address
            if address is None:
                assert spec.scheduler_file is not None
                address = reaching.address_in(spec.scheduler_file, self._patience())
            address = reaching.complete(address, security)
            self.join(address, security, f"cluster at {address}")
        elif spec.name:
            entry = self._look_up(spec.name)
            self.named, self.dashboard = True, entry.dashboard
            self.join(entry.address, child.security(entry.key_file), f"cluster {spec.name!r}")
        else:
            raise ConfigError(
                "`attach` needs a cluster to attach to. Give it an `address`, a `scheduler_file`, "
                "or the `name` that `daskrig up` was given."
            )

    def join(self, address: str, security: Security, label: str) -> None:
        """Connect, and return once the workers that are there now are ready for items."""
        self._lock, self._settled = threading.RLock(), threading.Event()
        self._answers: SimpleQueue[str] = SimpleQueue()
        self._outlook = Outlook(label, ours := versions_of(get_versions()))
        thread = self.thread
        arguments, patience = reaching.connection_arguments(address, security), self._patience()
        theirs = versions_of(
            thread.run(reaching.greet(address, arguments, patience), patience + 60)
        )
        self._line = line = Line(thread, self._hear_relay, self._tick, self._lost)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", VersionMismatchWarning)  # said below, in one line
                client = borrow_client(self.target)
                self.client = client = client or open_client(address, thread, security=security)
            expect = Shipped(own_code(), "daskrig._backends.attach.foreign:expect")
            client.run_on_scheduler(expect, client.id, own_code())
            thread.run(line.open(client, address))
        except Exception as error:
            different = differences(theirs, ours)
            raise StartupError(
                f"The scheduler of the {label} can't work for this driver: {summary(error)}."
                + (
                    f"\n  It has {different}. Install the same versions on both."
                    if different
                    else ""
                )
            ) from error
        if not self._settled.wait(_ANSWER_SECONDS):
            raise StartupError(f"The scheduler of the {label} has stopped answering.")
        with self._lock:
            if refusal := self._outlook.refusal:
                raise StartupError(refusal.message)
            self._emit(self._outlook.compare("The scheduler", theirs))
        self._adopt(address, self._welcome)
        self.bus.subscribe(self._hear_driver)

    def scale(self, workers: int | tuple[int, int]) -> None:
        if self.live is not None:
            self._scale_live(workers)
            self.expect(workers)
            return
        self.tell_relay(Scale(workers))
        try:
            problem = self._outlook.end or self._answers.get(timeout=_ANSWER_SECONDS)
        except Empty:
            raise StartupError(f"The {self._outlook.label} does not answer.") from None
        if problem:
            raise (
                ConfigError(problem) if isinstance(problem, str) else StartupError(problem.message)
            )

    def expect(self, workers: int | tuple[int, int]) -> None:
        """Note how many workers a foreign cluster has been asked for."""
        with self._lock:
            self._outlook.asked = workers if isinstance(workers, tuple) else (workers, workers)
            self._emit(self._outlook.rescale())

    def tell_relay(self, message: object) -> None:
        assert self._line is not None
        self._line.send(message)

    def release(self) -> None:
        """Called at the end of `close`, while the event loop still runs."""

    def _scale_live(self, workers: int | tuple[int, int]) -> None:
        if isinstance(workers, tuple):
            self._adaptive = self.live.adapt(minimum=workers[0], maximum=workers[1])
            return
        if adaptive := vars(self).pop("_adaptive", None):
            adaptive.stop()
        self.live.scale(workers)

    def close(self) -> None:
        self.bus.unsubscribe(self._hear_driver)
        with self._undo as stack:
            if "thread" in vars(self):
                stack.callback(self.thread.close)
            stack.callback(self.release)
            if "client" in vars(self):
                stack.callback(close_client, self.client)
            if self._line:
                self._line.close()
                with self._lock:
                    self._emit(self._outlook.detach())

    def _patience(self) -> float:
        given = resolution_of(self.spec).origins["start_timeout"] != "default"
        return self.spec.start_timeout.total_seconds() if given else _PATIENCE_SECONDS

    def _configured_security(self) -> Security:
        with dask.config.set(flatten(self.spec.dask)):
            return Security()

    def _look_up(self, name: str) -> names.Entry:
        deadline = time.monotonic() + self.spec.start_timeout.total_seconds()
        told = time.monotonic() + 5
        while not (entry := names.look_up(name)).address:
            if time.monotonic() > deadline:
                raise StartupError(
                    f"The cluster {name!r}, kept by {entry.keeper}, is still starting."
                )
            if time.monotonic() > told:
                self.bus.emit(Notice(f"Waiting for the cluster {name!r} to start.", "info"))
                told = deadline
            time.sleep(0.1)
        if entry.host != socket.gethostname() and "://127." in entry.address:
            raise StartupError(
                f"The cluster {name!r} can be reached only from {entry.host}. Log in there."
            )
        return entry

    def _adopt(self, address: str, welcome: Welcome) -> None:
        # Where the scheduler runs, its workers can be reached. Through a tunnel they can't.
        self.direct = welcome.host == socket.gethostname() and welcome.address == address
        if welcome.settings:
            self.spec = Spec.load(self.spec, **welcome.settings)
        if not (self.dashboard or welcome.supervised):
            with dask.config.set(flatten(self.spec.dask)):
                served = "dashboard" in self.client.scheduler_info(1).get("services", {})
                self.dashboard = (self.live or self.client).dashboard_link if served else None

    def _emit(self, events: list[Event]) -> None:
        for event in events:
            self.bus.emit(event)

    def _hear_driver(self, event: Event) -> None:
        if isinstance(event, Demand | RecycleWanted | Waiting):
            self.tell_relay(event)
        if isinstance(event, Demand | Waiting | CallStarted):
            with self._lock:
                self._emit(self._outlook.from_driver(event))

    def _hear_relay(self, message: object) -> None:
        match message:
            case Welcome():
                self._welcome, self._outlook.supervised = message, message.supervised
            case Settled():
                self._settled.set()
            case Answer(problem):
                self._answers.put(problem)
            case Notice() if self.named and os.environ.get("DASKRIG_RUN") == self.spec.name:
                pass  # `daskrig run` shows it, on this same terminal
            case Event() | Inspected():
                with self._lock:
                    self._emit(self._outlook.from_relay(message))

    def _tick(self, silence: float) -> None:
        with self._lock:
            self._emit(self._outlook.tick(silence))

    def _lost(self) -> None:
        again = f"`daskrig up --name {self.spec.name}`" if self.named else "it"
        with self._lock:
            self._emit(self._outlook.lost(f"Start {again} again, and make a new `Cluster`."))
        self._settled.set()


def _cluster_of(target: object) -> Any:
    """The live Dask cluster that the target is, or that its client was made from."""
    cluster = getattr(target, "cluster", target)
    return cluster if hasattr(cluster, "scale") else None


def _security_of(target: object) -> Security | None:
    security = getattr(target, "security", None)
    return security if isinstance(security, Security) else None

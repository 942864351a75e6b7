"""The `attach` back end: use a cluster that is running already, and leave it as it was."""

import os
import socket
import threading
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import dask.config
from distributed import LocalCluster, Security

from daskrig._attach import handshake, names
from daskrig._attach.code_bundle import RemoteObject, own_code
from daskrig._attach.event_proxy import SCALE, Inspected, Settled, Welcome
from daskrig._attach.external_worker import versions_of
from daskrig._attach.proxy_connection import ProxyConnection
from daskrig._attach.state import AttachState, differences
from daskrig._backend import Backend, PoolWorkers, is_private
from daskrig._dask import internals
from daskrig._dask.clients import LoopThread, borrow_client, close_client, open_client
from daskrig._dask.config import flatten
from daskrig._dask.internals import VersionMismatchWarning, get_versions
from daskrig._errors import ConfigError, StartupError
from daskrig._events import Bus, CallEvent, CallStarted, Demand, Event, Notice, Request, Waiting
from daskrig._runs import Run
from daskrig._spec import Spec
from daskrig._spec.spec import pool_specs, resolution_of
from daskrig._system.polling import polls
from daskrig._system.secrets import scrubbed_event
from daskrig._worker import network
from daskrig._worker.exceptions import summary

_PATIENCE_SECONDS = 5.0  # for a scheduler to appear, unless `start_timeout` is given
_ANSWER_SECONDS = 60.0


class AttachBackend(Backend):
    """`_lock` guards the state, which hears from the proxy and from the driver's threads."""

    owned = False
    _welcome: Welcome

    def __init__(self, spec: Spec, bus: Bus, run_dir: Path, target: object = None) -> None:
        super().__init__(spec, bus, run_dir, target)
        self._name: str | None = None  # if it is kept by `daskrig up` or `daskrig run`
        self._live = _cluster_of(target)  # the Dask cluster that can be scaled, if we have it
        self._adaptive: Any = None
        self._lock = threading.RLock()
        self._settled = threading.Event()
        self._thread = LoopThread(run_dir / "workers" / "scheduler.log")
        self._undo.callback(self._thread.close)

    @property
    def private(self) -> bool:
        # A tunnel's end is on loopback, but beyond it the cluster may be open to its network.
        return super().private and is_private(self._welcome.address)

    def start(self) -> None:
        spec = self.spec
        if spec.address:
            self._join_at(spec.address)
        elif spec.scheduler_file:
            self._join_at(handshake.address_in(spec.scheduler_file, self._patience()))
        elif spec.name:
            entry = self._look_up(spec.name)
            self._name = spec.name
            Run(self.run_dir).note_attached_to(entry.run_dir)
            self.dashboard = entry.dashboard
            self._join(entry.address, network.security(entry.key_file), f"cluster {spec.name!r}")
        else:
            raise ConfigError(
                "`attach` needs a cluster to attach to. Give it an `address`, a `scheduler_file`, "
                "or the `name` that `daskrig up` was given."
            )

    def scale(self, workers: int | tuple[int, int]) -> None:
        if self._live is not None:
            self._scale_live(workers)
            self._tell(self._state.expect, workers)
        elif self._welcome.supervised:
            self._ask_to_scale(workers)
        else:
            raise ConfigError(
                "daskrig did not start this cluster, and knows only its scheduler, so it can't "
                "scale it. Give `Cluster` the live Dask cluster, or scale it where it was started."
            )

    def _join_at(self, address: str) -> None:
        if isinstance(self._live, LocalCluster):
            # Dask closes a nanny for good if, 15 s after its worker left, it is restarting
            # another. Timeouts and crashes make that likely.
            patient = {"distributed.deploy.lost-worker-timeout": "1d"}
            self._undo.enter_context(dask.config.set(patient))
        security = getattr(self.target, "security", None)
        if not isinstance(security, Security):
            with dask.config.set(flatten(self.spec.dask)):
                security = Security()
        address = handshake.complete(address, security)
        self._join(address, security, f"cluster at {address}")

    def _join(self, address: str, security: Security, label: str, owner: bool = False) -> None:
        """Connect, and return once the workers that are there now are ready for items.

        With `owner`, the cluster is to end if this driver dies.
        """
        thread = self._thread
        ours = versions_of(get_versions())
        self._state = AttachState(label, ours)
        arguments = handshake.connection_arguments(address, security)
        patience = self._patience()
        greeting = thread.run(handshake.greet(address, arguments, patience), patience + 60)
        theirs = versions_of(greeting)
        self._connection = ProxyConnection(thread, self._hear_proxy, self._tick, self._lost)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", VersionMismatchWarning)  # said below, in one line
                client = borrow_client(self.target)
                self.client = client or open_client(address, thread, security=security)
            self._undo.callback(close_client, self.client)
            self._undo.callback(self._tell, self._state.detach)
            self._undo.callback(self._connection.close)
            expect = RemoteObject(own_code(), "daskrig._attach.external_proxy:expect")
            self.client.run_on_scheduler(expect, self.client.id, own_code())
            thread.run(self._connection.open(self.client, address, owner))
        except Exception as error:
            different = differences(theirs, ours)
            raise StartupError(
                f"The scheduler of the {label} can't work for this driver: {summary(error)}.\n  "
                f"{f'It has {different}. ' if different else ''}See its log, and use the same "
                "versions of Python, Dask and daskrig on both."
            ) from error
        if not self._settled.wait(_ANSWER_SECONDS):
            raise self._silent()
        with self._lock:
            if refusal := self._state.refusal:
                raise StartupError(refusal.message)
        self._tell(self._state.compare, "The scheduler", theirs)
        self._adopt(address, self._welcome)
        self.bus.subscribe(self._hear_driver)
        self._undo.callback(self.bus.unsubscribe, self._hear_driver)

    def _scale_live(self, workers: int | tuple[int, int]) -> None:
        if isinstance(workers, tuple):
            self._adaptive = self._live.adapt(minimum=workers[0], maximum=workers[1])
            return
        if self._adaptive:
            self._adaptive.stop()
        self._live.scale(workers)

    def _ask_to_scale(self, workers: int | tuple[int, int], pool: str | None = None) -> None:
        if self._state.end:
            raise StartupError(self._state.end.message)
        try:
            ask = internals.operation(self.client, SCALE)
            problem = self.client.sync(
                ask, workers=workers, pool=pool, callback_timeout=_ANSWER_SECONDS
            )
        except OSError:
            raise self._silent() from None
        if problem:
            raise ConfigError(problem)

    def _silent(self) -> StartupError:
        return StartupError(
            f"The scheduler of the {self._state.label} has stopped answering. Check that its "
            "process is neither suspended nor overloaded, and try again."
        )

    def _patience(self) -> float:
        given = resolution_of(self.spec).origins["start_timeout"] != "default"
        return self.spec.start_timeout.total_seconds() if given else _PATIENCE_SECONDS

    def _look_up(self, name: str) -> names.Entry:
        has_spoken = False
        for waited in polls(self.spec.start_timeout.total_seconds(), 0.1):
            if (entry := names.look_up(name)).address:
                break
            if waited > 5 and not has_spoken:
                has_spoken = True
                self.bus.emit(Notice(f"Waiting for the cluster {name!r} to start.", "info"))
        else:
            raise StartupError(
                f"The cluster {name!r}, kept by {entry.holder}, is still starting. To wait "
                "longer, raise `start_timeout`."
            )
        if entry.host != socket.gethostname() and "://127." in entry.address:
            raise StartupError(
                f"The cluster {name!r} can be reached only from {entry.host}. Log in there."
            )
        return entry

    def _adopt(self, address: str, welcome: Welcome) -> None:
        """Take over the cluster's settings and dashboard."""
        # Where the scheduler runs, its workers can be reached. Through a tunnel they can't.
        self.direct = welcome.host == socket.gethostname() and welcome.address == address
        if welcome.settings:
            self.spec = Spec.load(self.spec, **welcome.settings)
        self.is_one_machine = welcome.is_one_machine
        specs = pool_specs(self.spec)
        for name in welcome.settings.get("pools", ()):
            self.pools[name] = PoolWorkers(specs[name], partial(self._ask_to_scale, pool=name))
        if not (self.dashboard or welcome.supervised):
            with dask.config.set(flatten(self.spec.dask)):
                served = "dashboard" in self.client.scheduler_info(1).get("services", {})
                self.dashboard = (self._live or self.client).dashboard_link if served else None

    # On any thread.

    def _tell(self, decide: Callable[..., list[Event]], *news: object) -> None:
        """Give the state some news, and emit what it makes of it."""
        with self._lock:
            # Under the lock, so that events are emitted in the order in which they were decided.
            for event in decide(*news):
                self.bus.emit(event)

    def _hear_driver(self, event: Event) -> None:
        if isinstance(event, Request):
            self._connection.send(event)
        elif self._name and isinstance(event, CallEvent):
            self._connection.send(scrubbed_event(event))  # only this process knows its secrets
        if isinstance(event, Demand | Waiting | CallStarted):
            self._tell(self._state.from_driver, event)

    # On the event loop.

    def _hear_proxy(self, message: object) -> None:
        match message:
            case Welcome():
                self._welcome = message
                self._state.supervised = message.supervised
            case Settled():
                self._settled.set()
            case Notice() if self._name and self._name == os.environ.get("DASKRIG_RUN"):
                pass  # `daskrig run` shows it, on this same terminal
            case Event() | Inspected():
                self._tell(self._state.from_proxy, message)

    def _tick(self, silence: float) -> None:
        self._tell(self._state.tick, silence)

    def _lost(self) -> None:
        again = f"`daskrig up --name {self._name}`" if self._name else "it"
        self._tell(self._state.lost, f"Start {again} again, and make a new `Cluster`.")
        self._settled.set()


def _cluster_of(target: object) -> Any:
    """The live Dask cluster that the target is, or that its client was made from."""
    cluster = getattr(target, "cluster", target)
    return cluster if hasattr(cluster, "scale") else None

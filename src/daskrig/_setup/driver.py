"""The driver's side of worker setup, on every back end.

The driver leaves a plan at a desk on the scheduler. An agent on each worker follows the plan,
holds tasks back meanwhile, and posts its progress and its tasks' output.
"""

import asyncio
import os
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from daskrig._backend import Backend
from daskrig._errors import ConfigError, DaskrigError, SetupError
from daskrig._events import CallEnded, CallStarted, ClusterFailed, Event, Notice, WorkerEnded
from daskrig._forwarding.printer import OutputPrinter, driver_levels
from daskrig._setup import scheduler_plugin
from daskrig._setup.agent import Agent, AttachedSetup
from daskrig._setup.protocol import (
    OPERATION,
    OWNER,
    PIECE_BYTES,
    Entry,
    Failed,
    Plan,
    Progress,
    name_in,
    terminal,
)
from daskrig._setup.state import SetupState
from daskrig._steps import Preload, preloads
from daskrig._units import count_text, time_text
from daskrig._worker.protocol import own_import_path

if TYPE_CHECKING:
    from daskrig._setup.prepare import PreparedStep

_LOOK_SECONDS = 1.0  # between two looks at secrets and log levels
_PATIENT_SECONDS = 10.0  # before a wait says why
_LEAVE_SECONDS = 10.0


class Setup:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._bus, self._spec = backend, backend.bus, backend.spec
        client: Any = backend.client
        self._client = client
        self._loop: asyncio.AbstractEventLoop = client.loop.asyncio_loop
        run = uuid.uuid4().hex[:12]
        self._driver = OWNER if backend.owned else run
        import_path = () if backend.owned else own_import_path()
        self._plan = Plan(run, (os.uname().nodename, os.getpid()), terminal(), import_path)
        self._standing = SetupState()
        self._desk: scheduler_plugin.SetupPlugin | None = None  # if it is in this process
        self._agent: Agent | None = None  # under `debug`
        self._renewable: dict[str, PreparedStep] = {}
        self._preloads = preloads.Preloads()
        self._unproven: dict[str, Preload] = {}  # by key, until the workers have built them
        self._changed = threading.Condition()
        self._adding = threading.Lock()
        self._publishing = asyncio.Lock()
        self._errands: list[Callable[[], None]] = []
        self._waiters = 0
        self._start_failure = ""
        self._closed = threading.Event()
        logs = backend.run_dir / "workers"
        self._echo = OutputPrinter(
            self._bus, self._spec.log_level, logs, keeps_logs=not backend.owned
        )
        self._watcher = threading.Thread(target=self._watch, name="daskrig-setup", daemon=True)

    @property
    def refusal(self) -> str:
        """Why no task may run."""
        return self._standing.refusal

    def start(self, shipments: Sequence["PreparedStep"]) -> None:
        self._bus.subscribe(self._hear)
        preloads.residents.append(self._preloads)
        self._await(self._open_desk())
        self.add(shipments)

    def add(self, shipments: Sequence["PreparedStep"]) -> None:
        """Return when the workers that are there have run them."""
        self._check_privacy(shipments)
        with self._adding, self._taking_errands():
            entries = [entry for shipment in shipments for entry in self._deposit(shipment)]
            standing = self._standing
            with self._changed:
                standing.begin(entries)
                self._start_failure = ""
            workers = self._await(self._launch())
            if standing.steps:
                self._wait(
                    lambda: (
                        bool(standing.refusal or self._start_failure)
                        or not any(map(standing.is_behind, workers))
                    )
                )
            self._echo.settle(1)
            if failure := standing.refusal or self._start_failure:
                standing.reject()
                raise SetupError(failure)
            for step in standing.steps:
                if preload := self._unproven.pop(step.key, None):
                    self._preloads.add(preload)
            if self._watcher.ident is None and (self._renewable or not self._desk):
                self._watcher.start()

    @contextmanager
    def as_worker(self) -> Iterator[None]:
        """The context in which the calling thread runs items, under `debug`."""
        token = preloads.visible.set([self._agent.preloads] if self._agent else None)
        try:
            with self._backend.as_worker():
                yield
        finally:
            preloads.visible.reset(token)

    def close(self) -> None:
        self._bus.unsubscribe(self._hear)
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        if self._agent or not (self._backend.owned or self._client.status != "running"):
            # A scheduler that can't be reached now does the same when it finds us gone.
            with suppress(Exception), self._taking_errands():
                left = self._submit(self._leave())
                self._wait(left.done, _LEAVE_SECONDS)
                left.cancel()
        self._echo.close()
        with suppress(ValueError):
            preloads.residents.remove(self._preloads)
        try:
            self._preloads.close()
        except Exception as error:
            self._bus.emit(Notice(f"A preloaded object failed to close: {type(error).__name__}."))

    def _check_privacy(self, shipments: Sequence["PreparedStep"]) -> None:
        secrets = [shipment.label for shipment in shipments if shipment.is_secret]
        if secrets and self._spec.tls is not False and not self._backend.private:
            raise ConfigError(
                f"The setup step {secrets[0]} is refused: this cluster's connections are not "
                "encrypted, so anybody on its network could read the values.\n"
                "  Give the cluster TLS, or set `tls=False` to send them anyway."
            )

    def _deposit(self, shipment: "PreparedStep") -> list[Entry]:
        from daskrig._setup.actions import PlugIn

        if shipment.notice:
            self._bus.emit(Notice(shipment.notice))
        if shipment.renew:
            self._renewable[shipment.key] = shipment
        if shipment.preload and self._spec.backend != "debug":  # there, the worker's is ours
            self._unproven[shipment.key] = shipment.preload
        actions = {shipment.key: shipment.action}
        if shipment.scheduler_plugin:
            try:
                plugins = self._await(self._ask("adopt", plugin=shipment.scheduler_plugin))
            except SetupError as error:
                raise SetupError(
                    f"The setup step {shipment.label} failed on the scheduler: {error.__cause__!r}"
                    "\n  Correct the plugin, and check that the scheduler can import it."
                ) from error.__cause__
            actions = {f"{shipment.key}-{n}": PlugIn(each) for n, each in enumerate(plugins)}
        for key, data in (
            shipment.files | {k: pickle.dumps(a) for k, a in actions.items()}
        ).items():
            self._await(self._store(key, data))
        return [Entry(key, shipment.label) for key in actions]

    # Waiting, on the caller's thread.

    def _submit(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        def notify(_: object) -> None:
            with self._changed:
                self._changed.notify_all()

        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        future.add_done_callback(notify)
        return future

    def _await(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        future = self._submit(coroutine)
        self._wait(future.done)
        try:
            return future.result()
        except DaskrigError:
            raise
        except Exception as error:
            raise SetupError(
                f"Setup can't be passed to the scheduler: {error!r}\n"
                "  Check that it is still running, and see its log."
            ) from error

    def _wait(self, is_over: Callable[[], bool], seconds: float | None = None) -> None:
        """Without `seconds`, wait for as long as the cluster is open, and say what for."""
        began, patience = time.monotonic(), _PATIENT_SECONDS
        while True:
            with self._changed:
                if not self._errands and not is_over():
                    self._changed.wait(0.5)
                errand = self._errands.pop(0) if self._errands else None
                if not errand and is_over():
                    return
            waited = time.monotonic() - began
            if errand:
                errand()
                began = time.monotonic()
            elif seconds is not None:
                if waited > seconds:
                    return
            elif self._closed.is_set() or self._client.status in ("closing", "closed"):
                raise DaskrigError(
                    "The cluster was closed before its setup had finished. Make a new `Cluster`."
                )
            elif waited > patience:
                patience *= 3
                self._bus.emit(Notice(self._why_waiting(waited), "info"))

    @contextmanager
    def _taking_errands(self) -> Iterator[None]:
        with self._changed:
            self._waiters += 1
        try:
            yield
        finally:
            with self._changed:
                self._waiters -= 1
                left_over, self._errands = self._errands, []
            for errand in left_over:
                self._run_here(errand)

    def _run_here(self, errand: Callable[[], None]) -> None:
        """Under `debug`, steps run on the thread that waits for them, so `breakpoint()` works."""
        with self._changed:
            if self._waiters:
                self._errands.append(errand)
                self._changed.notify_all()
            else:
                threading.Thread(target=errand, name="daskrig-setup", daemon=True).start()

    def _why_waiting(self, seconds: float) -> str:
        with self._changed:
            running = dict(self._standing.running)
        if not running:
            return (
                f"Setup has waited {time_text(seconds)} for the scheduler or a worker to answer. "
                "A task may be holding a worker's GIL."
            )
        worker, key = next(iter(running.items()))
        return (
            f"Setup is still running on {count_text(len(running), 'worker')} after "
            f"{time_text(seconds)}. Worker {name_in(worker)} is at {self._standing.label(key)}."
        )

    # On Dask's event loop.

    async def _open_desk(self) -> None:
        client, hub = self._client, getattr(self._backend, "hub", None)
        client.subscribe_topic(f"{OPERATION}-{self._driver}", self._receive)
        if hub and self._backend.owned:
            self._desk = scheduler_plugin.open_desk(
                hub.scheduler, self._driver, client.id, shared=False
            )
            self._desk.before_graph = self._announce_levels
        else:
            await client.run_on_scheduler(
                scheduler_plugin.open_shared_desk, self._driver, client.id
            )

    async def _launch(self) -> list[str]:
        """Publish a new attempt, and return the workers that will make it."""
        workers = await self._publish()
        if self._standing.attempt > 1:
            return workers
        if not self._backend.owned:
            problems = await self._ask("invite", plugin=pickle.dumps(AttachedSetup(self._driver)))
            if problems and self._standing.steps:
                raise SetupError(
                    f"A worker can't be set up. It is at {problems[0]}\n"
                    "  See its log, and restart it."
                )
            workers = await self._publish()
        elif worker := getattr(self._backend, "worker", None):
            self._agent = Agent(worker, OWNER, self._run_here)
            await self._agent.follow()
            workers = [self._agent.name]
        else:
            await self._ask("open")
        return workers

    async def _publish(self) -> list[str]:
        async with self._publishing:
            return list(await self._ask("publish", plan=self._next_plan()) or ())

    def _next_plan(self) -> bytes:
        standing = self._standing
        with self._changed:
            self._plan = self._plan._replace(
                revision=self._plan.revision + 1,
                attempt=standing.attempt,
                steps=tuple(standing.steps),
                refusal=standing.refusal,
                levels=driver_levels(self._spec.log_level),
            )
        return pickle.dumps(self._plan)

    def _have_levels_changed(self) -> bool:
        plan = self._plan
        return bool(plan.revision) and plan.levels != driver_levels(self._spec.log_level)

    def _announce_levels(self) -> None:
        if self._desk and self._have_levels_changed():
            self._desk.announce(self._next_plan())

    async def _store(self, key: str, data: bytes) -> None:
        for number, start in enumerate(range(0, len(data), PIECE_BYTES)):
            await self._ask(
                "store", key=key, number=number, piece=data[start : start + PIECE_BYTES]
            )

    async def _leave(self) -> None:
        if self._agent:
            await self._agent.close()
        else:
            await self._ask("leave")

    async def _ask(self, request: str, **details: Any) -> Any:
        if self._desk:
            return await getattr(self._desk, request)(**details)
        ask = getattr(self._client.scheduler, OPERATION)
        return await ask(driver=self._driver, request=request, **details)

    def _receive(self, event: tuple[str, bytes]) -> None:
        worker, message = event
        news = pickle.loads(message)
        if isinstance(news, list):
            self._echo.add(name_in(worker), news)
        elif isinstance(news, Progress):
            self._note(lambda: self._standing.progressed(worker, news))
        elif isinstance(news, Failed):
            if news.attempt == self._standing.attempt and not news.stays:
                self._start_failure = news.message
            self._note(lambda: self._standing.failed(worker, news))
        elif isinstance(news, WorkerEnded):
            self._note(lambda: self._standing.ended(worker, news, guest=True))

    # On any thread.

    def _hear(self, event: Event) -> None:
        match event:
            case WorkerEnded() if self._backend.owned:
                self._note(lambda: self._standing.ended(event.worker, event, guest=False))
            case CallStarted() if not self._desk and self._have_levels_changed():
                wait([self._submit(self._publish())], _LEAVE_SECONDS)
            case CallEnded():
                self._echo.settle(2)

    def _note(self, change: Callable[[], bool | None]) -> None:
        with self._changed:
            if change():
                self._submit(self._publish())
                # Before the waiter wakes, so that it can mark this failure as reported.
                self._bus.emit(ClusterFailed("SetupError", self._standing.refusal))
            self._changed.notify_all()

    def _watch(self) -> None:
        troubled: dict[str, int] = {}
        while not self._closed.wait(_LOOK_SECONDS):
            for key, shipment in list(self._renewable.items()):
                try:
                    self._renew(shipment)
                    troubled.pop(key, None)
                except Exception as error:
                    troubled[key] = troubled.get(key, 0) + 1
                    if troubled[key] == 3:  # a file is missing for a moment while it is replaced
                        why = error if isinstance(error, ConfigError) else type(error).__name__
                        text = f"{shipment.label} can't be renewed, so workers keep the last. {why}"
                        self._bus.emit(Notice(text))
            if self._have_levels_changed():
                self._submit(self._publish())

    def _renew(self, shipment: "PreparedStep") -> None:
        key, standing = shipment.key, self._standing
        if not shipment.renew or not standing.label(key):
            return
        if (action := shipment.renew()) != shipment.action:
            self._submit(self._store(key, pickle.dumps(action))).result(60)
            shipment.action = action
            with self._changed:
                standing.steps = [
                    step._replace(version=step.version + (step.key == key))
                    for step in standing.steps
                ]
            self._submit(self._publish())

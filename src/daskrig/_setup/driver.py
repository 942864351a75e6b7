"""The driver's side of worker setup: publish a plan, and wait for the workers to follow it."""

import asyncio
import logging
import os
import pickle
import threading
import uuid
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from daskrig._backend import Backend
from daskrig._dask import internals
from daskrig._errors import ConfigError, DaskrigError, SetupError
from daskrig._events import CallEnded, CallStarted, ClusterFailed, Event, Notice, WorkerEnded
from daskrig._forwarding.printer import OutputPrinter, driver_levels
from daskrig._setup import preloads, scheduler_plugin
from daskrig._setup.agent import Agent, AttachedSetup
from daskrig._setup.protocol import (
    OPERATION,
    OWNER,
    PIECE_BYTES,
    PlanStep,
    SetupPlan,
    StepFailed,
    StepProgress,
    name_in,
    terminal,
)
from daskrig._setup.state import SetupState
from daskrig._setup.waiter import Waiter
from daskrig._worker.protocol import own_import_path

if TYPE_CHECKING:
    from daskrig._setup.prepare import PreparedStep
    from daskrig._spec.steps import Preload

_LOOK_SECONDS = 1.0  # between two looks at secrets and log levels
_PATIENT_SECONDS = 10.0  # before a wait says why
_LEAVE_SECONDS = 10.0

_log = logging.getLogger("daskrig.setup")


class Setup:
    """The steps of one `Cluster`. It lives on four threads.

        the caller's           `start`, `add`, `close`: they block, in `_wait`
        Dask's event loop      the coroutines, and `_receive`, which hears the workers
        daskrig-renewal        `_keep_renewing`: looks at secrets and log levels every second
        whichever emits        `_hear`

    `_waiter.changed` guards the state.
    """

    def __init__(self, backend: Backend, separate: frozenset[str]) -> None:
        self._backend = backend
        self._bus = backend.bus
        self._spec = backend.spec
        self._client: Any = backend.client
        run = uuid.uuid4().hex[:12]
        self._driver = OWNER if backend.owned else run
        import_path = () if backend.owned else own_import_path()
        home = (os.uname().nodename, os.getpid())
        self._plan = SetupPlan(run, home, terminal(), import_path, separate=separate)
        self._state = SetupState()
        self._plugin: scheduler_plugin.SetupPlugin | None = None  # if it is in this process
        self._agent: Agent | None = None  # under `debug`
        self._renewable: list[PreparedStep] = []
        self._preloads = preloads.Preloads()
        self._unproven: dict[str, Preload] = {}  # by key, until the workers have built them
        self._waiter = Waiter()
        self._adding = threading.Lock()
        self._publishing = asyncio.Lock()
        self._closed = threading.Event()
        logs = backend.run_dir / "workers"
        self._printer = OutputPrinter(
            self._bus, self._spec.log_level, logs, keeps_logs=not backend.owned
        )
        self._renewer = threading.Thread(
            target=self._keep_renewing, name="daskrig-renewal", daemon=True
        )

    @property
    def refusal(self) -> str:
        """Why no task may run."""
        return self._state.refusal

    def start(self, prepared_steps: Sequence["PreparedStep"]) -> None:
        self._bus.subscribe(self._hear, (WorkerEnded, CallStarted, CallEnded))
        preloads.of_owners.append(self._preloads)
        self._await(self._add_plugin())
        self.add(prepared_steps)

    def add(self, prepared_steps: Sequence["PreparedStep"]) -> None:
        """Return when the workers that are there have run them."""
        self._check_privacy(prepared_steps)
        with self._adding, self._waiter.running_steps():
            entries = [entry for prepared in prepared_steps for entry in self._upload(prepared)]
            state = self._state
            with self._waiter.changed:
                state.begin(entries)
            workers = self._await(self._launch())
            if state.steps:
                self._wait(lambda: state.is_settled(workers))
            self._printer.settle(1)
            if failure := state.failure:
                state.reject()
                raise SetupError(failure)
            for step in state.steps:
                if preload := self._unproven.pop(step.key, None):
                    self._preloads.add(preload)
            if self._renewer.ident is None and (self._renewable or not self._plugin):
                self._renewer.start()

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
        self._closed.set()
        self._waiter.wake()
        if self._agent or not (self._backend.owned or self._client.status != "running"):
            # A scheduler that can't be reached now does the same when it finds us gone.
            with suppress(Exception), self._waiter.running_steps():
                left = self._submit(self._leave())
                for waited in self._waiter.until(left.done):
                    if waited > _LEAVE_SECONDS:
                        break
                left.cancel()
        self._printer.close()
        with suppress(ValueError):
            preloads.of_owners.remove(self._preloads)
        try:
            self._preloads.close()
        except Exception as error:
            self._bus.emit(Notice(f"A preloaded object failed to close: {type(error).__name__}."))

    def _check_privacy(self, prepared_steps: Sequence["PreparedStep"]) -> None:
        secrets = [prepared.label for prepared in prepared_steps if prepared.is_secret]
        if secrets and self._spec.tls is not False and not self._backend.private:
            raise ConfigError(
                f"The setup step {secrets[0]} is refused: this cluster's connections are not "
                "encrypted, so anybody on its network could read the values.\n"
                "  Give the cluster TLS, or set `tls=False` to send them anyway."
            )

    def _upload(self, prepared: "PreparedStep") -> list[PlanStep]:
        """Leave a step's bytes in the scheduler, and return its entries for the plan."""
        from daskrig._setup.actions import PlugIn

        if prepared.notice:
            self._bus.emit(Notice(prepared.notice))
        if prepared.renew:
            self._renewable.append(prepared)
        if prepared.preload and self._spec.backend != "debug":  # there, the worker's is ours
            self._unproven[prepared.key] = prepared.preload
        _log.debug("Sending the setup step %s", prepared.label)
        actions = {prepared.key: prepared.action}
        if prepared.scheduler_plugin:
            try:
                plugins = self._await(self._ask("adopt", plugin=prepared.scheduler_plugin))
            except SetupError as error:
                raise SetupError(
                    f"The setup step {prepared.label} failed on the scheduler: {error.__cause__!r}"
                    "\n  Correct the plugin, and check that the scheduler can import it."
                ) from error.__cause__
            actions = {f"{prepared.key}-{n}": PlugIn(each) for n, each in enumerate(plugins)}
        pickled = {key: pickle.dumps(action) for key, action in actions.items()}
        for key, data in (prepared.files | pickled).items():
            self._await(self._store(key, data))
        return [PlanStep(key, prepared.label, pool=prepared.pool) for key in actions]

    # Waiting, on the caller's thread.

    def _submit(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        future = asyncio.run_coroutine_threadsafe(coroutine, self._client.loop.asyncio_loop)
        future.add_done_callback(self._waiter.wake)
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

    def _wait(self, is_over: Callable[[], bool]) -> None:
        """Wait for as long as the cluster is open, and say what for."""
        next_notice = _PATIENT_SECONDS
        for waited in self._waiter.until(is_over):
            if self._closed.is_set() or self._client.status in ("closing", "closed"):
                raise DaskrigError(
                    "The cluster was closed before its setup had finished. Make a new `Cluster`."
                )
            if waited > next_notice:
                next_notice *= 3
                with self._waiter.changed:
                    reason = self._state.why_waiting(waited)
                self._bus.emit(Notice(reason, "info"))

    # On Dask's event loop.

    async def _add_plugin(self) -> None:
        client = self._client
        embedded = getattr(self._backend, "embedded", None)
        client.subscribe_topic(f"{OPERATION}-{self._driver}", self._receive)
        if embedded and self._backend.owned:
            self._plugin = scheduler_plugin.add_setup_plugin(
                embedded.scheduler, self._driver, client.id, shared=False
            )
            self._plugin.before_graph = self._announce_levels
        else:
            await client.run_on_scheduler(
                scheduler_plugin.add_shared_setup_plugin, self._driver, client.id
            )

    async def _launch(self) -> list[str]:
        """Publish a new attempt, and return the workers that will make it."""
        workers = await self._publish()
        if self._state.attempt > 1:
            return workers
        if not self._backend.owned:
            problems = await self._ask("invite", plugin=pickle.dumps(AttachedSetup(self._driver)))
            if problems and self._state.steps:
                raise SetupError(
                    f"A worker can't be set up. It is at {problems[0]}\n"
                    "  See its log, and restart it."
                )
            workers = await self._publish()
        elif worker := getattr(self._backend, "worker", None):
            self._agent = Agent(worker, OWNER, self._waiter.run)
            await self._agent.follow()
            workers = [self._agent.name]
        else:
            await self._ask("open")
        return workers

    async def _publish(self) -> list[str]:
        # One at a time, or the scheduler could end up with the older of two plans.
        async with self._publishing:
            return list(await self._ask("publish", plan=self._next_plan()) or ())

    def _next_plan(self) -> bytes:
        state = self._state
        with self._waiter.changed:
            self._plan = self._plan._replace(
                revision=self._plan.revision + 1,
                attempt=state.attempt,
                steps=tuple(state.steps),
                refusal=state.refusal,
                levels=driver_levels(self._spec.log_level),
            )
        return pickle.dumps(self._plan)

    def _have_levels_changed(self) -> bool:
        plan = self._plan
        return bool(plan.revision) and plan.levels != driver_levels(self._spec.log_level)

    def _announce_levels(self) -> None:
        """Called as a graph arrives, so that a new log level reaches workers ahead of its tasks."""
        if self._plugin and self._have_levels_changed():
            self._plugin.announce(self._next_plan())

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
        if self._plugin:
            return await getattr(self._plugin, request)(**details)
        ask = internals.operation(self._client, OPERATION)
        return await ask(driver=self._driver, request=request, **details)

    def _receive(self, event: tuple[str, bytes]) -> None:
        worker, message = event
        news = pickle.loads(message)
        if isinstance(news, list):
            self._printer.add(name_in(worker), news)
            return
        with self._changing_state() as state:
            match news:
                case StepProgress():
                    what = f"runs {state.label(news.step)}" if news.step else "is set up"
                    _log.debug("Worker %s %s", name_in(worker), what)
                    state.progressed(worker, news)
                case StepFailed():
                    _log.debug("Worker %s failed at %s", name_in(worker), state.label(news.step))
                    state.failed(worker, news)
                case WorkerEnded():
                    state.ended(worker, news, attached=True)

    # On any thread.

    def _hear(self, event: Event) -> None:
        match event:
            case WorkerEnded() if self._backend.owned:
                with self._changing_state() as state:
                    state.ended(event.worker, event, attached=False)
            case CallStarted() if not self._plugin and self._have_levels_changed():
                # Wait, so that the call's first items already log at the new level.
                wait([self._submit(self._publish())], _LEAVE_SECONDS)
            case CallEnded():
                self._printer.settle(2)

    @contextmanager
    def _changing_state(self) -> Iterator[SetupState]:
        """If the cluster then begins to refuse tasks, tell the workers and the user."""
        with self._waiter.changed:
            before = self._state.refusal
            yield self._state
            if self._state.refusal != before:
                self._submit(self._publish())
                # Before the waiter wakes, so that it can mark this failure as reported.
                self._bus.emit(ClusterFailed("SetupError", self._state.refusal))
            self._waiter.wake()

    # On the renewal thread.

    def _keep_renewing(self) -> None:
        while not self._closed.wait(_LOOK_SECONDS):
            for step in self._renewable:
                try:
                    self._renew(step)
                    step.failed_renewals = 0
                except Exception as error:
                    step.failed_renewals += 1
                    if step.failed_renewals == 3:  # A file is missing while it is replaced.
                        why = error if isinstance(error, ConfigError) else type(error).__name__
                        text = f"{step.label} can't be renewed, so workers keep the last. {why}"
                        self._bus.emit(Notice(text))
            if self._have_levels_changed():
                self._submit(self._publish())

    def _renew(self, step: "PreparedStep") -> None:
        is_in_plan = self._state.label(step.key)
        if is_in_plan and step.renew and (action := step.renew()) != step.action:
            self._submit(self._store(step.key, pickle.dumps(action))).result(60)
            step.action = action
            with self._waiter.changed:
                self._state.renewed(step.key)
            self._submit(self._publish())

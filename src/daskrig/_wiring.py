"""Start a cluster's parts, and connect them. `Cluster` adds the methods that users call."""

import gc
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

from daskrig import _runs
from daskrig._backend import PoolWorkers
from daskrig._backends import backend_class
from daskrig._debug_log import log_event
from daskrig._dispatch.worker_registry import HEARD, Registries
from daskrig._errors import SetupError
from daskrig._events import Bus, Notice
from daskrig._observe.observer import Observer
from daskrig._observe.progress.notebook import when_replaced
from daskrig._pools import Pool, Pools
from daskrig._setup.pool_steps import PoolSteps
from daskrig._setup.state import ADVICE
from daskrig._spec import Spec, notices
from daskrig._system import exits


class Wiring:
    """Whatever `_start` begins goes on `_closers`, which ends it in the opposite order."""

    def __init__(self, spec: Spec, target: Any) -> None:
        self._spec = spec
        self._bus = Bus()
        self._registries = Registries()
        self._registry = self._registries.of("")
        self._bus.subscribe(log_event)  # first, so that an event is logged before its effects
        self._bus.subscribe(self._registries.hear, HEARD)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._closers = ExitStack()
        self._closed = False
        try:
            self._start(target)
        except BaseException as error:
            self._close()
            if isinstance(error, SetupError):  # there is no cluster to take the advice
                error.args = (str(error).removesuffix(f"\n{ADVICE}"),)
            raise

    def _close(self) -> None:
        with exits.finish_first(), self._lock:
            if os.getpid() == self._pid:
                self._closed = True
                self._closers.close()

    def _start(self, target: Any) -> None:
        spec = self._spec
        on_close = self._closers.callback
        exits.remember(self._close)
        on_close(exits.forget, self._close)
        self._run, problems = _create_run(spec)
        on_close(self._run.finish)
        self._observer = Observer(spec, self._run, self._bus)
        on_close(self._observer.close)
        for text in (*notices(spec), *problems):
            self._bus.emit(Notice(text))
        self._steps = PoolSteps(spec)
        on_close(self._steps.forget_secrets)
        self._steps.prepare_first()  # before the back end, so that a mistake costs no job
        self._start_backend(target)
        self._start_setup()
        self._start_pools()
        if self._backend.owned:
            self._closers.enter_context(when_replaced(self, self._make_way))
        for pool in self._pools.by_name.values():
            pool.registry.raise_unreported_failure()
            if self._backend.prompt and pool.registry.wanted:
                self._wait(pool, pool.registry.wanted, None)

    def _start_backend(self, target: Any) -> None:
        spec = self._spec
        backend = backend_class(spec.backend)(spec, self._bus, self._run.path, target)
        self._backend = backend
        self._closers.callback(backend.close)
        self._closers.callback(self._registries.close)
        with _without_garbage_collection():
            backend.start()
        exits.remember(self._close)  # again, now that Dask has registered its own exit handlers
        self._spec = backend.spec
        if backend.owned and backend.is_one_machine:
            from daskrig._backends.stand_in import StandIn

            embedded = backend.embedded  # type: ignore[attr-defined]
            embedded.thread.call(embedded.scheduler.add_plugin, StandIn(spec, self._bus))
        self._observer.describe(backend.dask_config(), backend.client.scheduler.address)  # type: ignore[union-attr, arg-type]

    def _start_setup(self) -> None:
        from daskrig._setup.driver import Setup

        prepared = self._steps.assign(self._backend)
        self._setup = Setup(self._backend, self._steps.separate)
        self._closers.callback(self._setup.close)
        self._setup.start(prepared)

    def _start_pools(self) -> None:
        import uvloop

        from daskrig._dask.clients import LoopThread
        from daskrig._dispatch.dispatcher import Dispatcher
        from daskrig._dispatch.future_table import FutureTable
        from daskrig._snapshot.state.generators import SeenGenerators

        backend = self._backend
        setup = self._setup
        self._pools = Pools(backend, clashes=self._steps.clashes)
        # A future may wait for another pool's, so all pools take each step of closing together.
        last, second, first = (self._closers.enter_context(ExitStack()) for _ in range(3))
        log = self._run.path / "workers" / "scheduler.log"
        thread = LoopThread(log, "daskrig-dispatcher", uvloop.new_event_loop)
        second.callback(thread.close)
        calls = count(1)
        generators = SeenGenerators()
        own = PoolWorkers(backend.spec, backend.scale, backend.shared_folder)
        for name, workers in {"": own, **backend.pools}.items():
            registry = self._registries.of(name)
            registry.refusal = lambda: setup.refusal
            dispatcher = Dispatcher(
                thread,
                workers.spec,
                self._bus.of_pool(name),
                registry,
                backend.client,
                backend.direct,
                workers.shared_folder,
                setup.as_worker,
                self._steps.context(name),
                calls,
            )
            submissions = FutureTable(dispatcher, generators)
            first.callback(submissions.warn_of_unfinished)
            second.callback(dispatcher.close)
            last.callback(submissions.close)
            self._pools.by_name[name] = Pool(name, workers, dispatcher, submissions)
        self._dispatcher = self._pools.by_name[""].dispatcher

    def _add_steps(self, steps: Sequence[Any]) -> None:
        try:
            self._setup.add(self._steps.prepare_for_all(steps))
        finally:
            for pool in self._pools.by_name.values():
                pool.registry.setup_failure_was_reported()

    def _wait(self, pool: Pool, workers: int | None, timeout: Any) -> None:
        pool.wait(workers, timeout)
        if self._backend.owned:
            # Or for two more seconds, the client prints as having no workers.
            self._backend.client.scheduler_info()

    def _make_way(self) -> None:
        """Its client or its futures may still be in use, so it stays open, and adapts to them."""
        text = "The earlier cluster was not closed. Its workers are released while it has no work."
        self._bus.emit(Notice(text))
        for pool in self._pools.by_name.values():
            pool.scale((0, max(1, pool.registry.wanted)))


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Importing Dask makes much that lasts and no garbage, so collecting then only costs time."""
    paused = gc.isenabled() and "distributed" not in sys.modules
    if paused:
        gc.disable()
    try:
        yield
    finally:
        if paused:
            if not gc.get_freeze_count():  # count it all as old, without a look at each object
                gc.freeze()
                gc.unfreeze()
            gc.enable()


def _create_run(spec: Spec) -> tuple[_runs.Run, list[str]]:
    try:
        return _runs.create(spec.runs_dir), []
    except OSError as error:
        run = _runs.create_spare(spec.runs_dir)
        return run, [
            f"{spec.runs_dir} can't be written ({error.strerror}), "
            f"so this run's folder is {run.path}. Set `runs_dir` to a folder of yours; "
            "batch jobs need one that the compute nodes can see."
        ]

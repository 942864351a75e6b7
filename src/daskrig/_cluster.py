"""`Cluster`: the one place where the parts are wired together."""

import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, TypeVar, Unpack, overload

from daskrig import _runs
from daskrig._backends import backend_class
from daskrig._debug_log import log_event
from daskrig._dispatch.options import Options, StreamOptions, read_options
from daskrig._dispatch.worker_registry import WorkerRegistry
from daskrig._errors import ConfigError, SetupError, TaskError
from daskrig._events import Bus, Notice, Waiting
from daskrig._observe.observer import Observer
from daskrig._observe.progress.notebook import when_replaced
from daskrig._setup.state import ADVICE
from daskrig._snapshot.context import CallContext
from daskrig._spec import Spec, notices, parse_duration, parse_workers
from daskrig._spec.values import parse_setup
from daskrig._system import exits, secrets
from daskrig._units import count_text

if TYPE_CHECKING:
    from distributed import Client

    from daskrig._dispatch.call import Stream
    from daskrig._setup.prepare import PreparedStep

P = ParamSpec("P")
T = TypeVar("T")


class Cluster:
    """A running Dask cluster, on this machine or through a batch scheduler.

    ```python
    with daskrig.Cluster(workers=2) as cluster:
        squares = cluster.map(lambda x: x * x, range(10))
    ```

    Args:
        target: A back end such as `"slurm"`, a profile's name, a scheduler's address, a `Spec`,
            or a live Dask cluster or client. By default: the cluster of an enclosing
            `daskrig run`, else `$DASKRIG_PROFILE`, else the profile file's `default`, else `local`.
        **settings: Any settings of `Spec`. They win over the profile's.

    The constructor does not wait for queued jobs: work begins when the first worker arrives.
    Threads may share a cluster. While it is open, its client is Dask's default.
    """

    __module__ = "daskrig"

    def __init__(self, target: Any = None, /, **settings: Any) -> None:
        self._spec = Spec.load(target, **settings)
        self._bus = Bus()
        self._registry = WorkerRegistry()
        self._bus.subscribe(log_event)  # first, so that an event is logged before its effects
        self._bus.subscribe(self._registry.hear)
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._closers = ExitStack()
        self._closed = False
        try:
            self._start(target)
        except BaseException as error:
            self.close()
            if isinstance(error, SetupError):  # there is no cluster to take the advice
                error.args = (str(error).removesuffix(f"\n{ADVICE}"),)
            raise

    @property
    def spec(self) -> Spec:
        """The resolved settings."""
        return self._spec

    @property
    def run_dir(self) -> Path:
        """This run's folder, with its record and logs."""
        return self._run.path

    @property
    def client(self) -> "Client":
        """The real `distributed.Client`, for `dask.delayed`, arrays, xarray and joblib."""
        return self._backend.client

    @property
    def dashboard(self) -> str | None:
        """The link to Dask's dashboard, if there is one."""
        return self._backend.dashboard

    @overload
    def map(
        self,
        fn: Callable[..., T],
        /,
        *iterables: Iterable[Any],
        errors: Literal["raise"] = "raise",
        **options: Unpack[StreamOptions],
    ) -> list[T]: ...

    @overload
    def map(
        self,
        fn: Callable[..., T],
        /,
        *iterables: Iterable[Any],
        errors: Literal["return"],
        **options: Unpack[StreamOptions],
    ) -> list[T | TaskError]: ...

    def map(
        self, fn: Callable[..., Any], /, *iterables: Iterable[Any], **options: Any
    ) -> list[Any]:
        """Run `fn` on each item, and return the results in order.

        ```python
        sums = cluster.map(lambda x, y: x + y, [1, 2], [10, 20], retries=1, timeout="10m")
        ```

        Args:
            fn: Any callable. Give it constant arguments through `functools.partial` or a closure:
                whatever it carries is sent once per worker.
            *iterables: One for each argument of `fn`, all of one length.
            **options: `retries`, `timeout`, `errors`, `checkpoint`, `key`, `if_changed` and
                `affinity`.

        Raises:
            TaskError: An item crashed, timed out, ran out of memory or can't be pickled. An
                item's own exception is raised as itself. With `errors="return"`, a `TaskError`
                takes the place of the result instead.
        """
        return self._dispatcher.map(fn, iterables, read_options("map", options))

    def stream(
        self, fn: Callable[..., T], /, *iterables: Iterable[Any], **options: Unpack[StreamOptions]
    ) -> "Stream[T]":
        """Run `fn` on each item, and yield an `Outcome` for each as it ends.

        ```python
        for outcome in cluster.stream(abs, range(-3, 3)):
            print(outcome.index, outcome.error or outcome.value)
        ```

        The input is read lazily, and may be endless. Closing or dropping the iterator, which is
        also a context manager, cancels the rest. It takes the options of `map`, except `errors`.
        """
        return self._dispatcher.stream(
            fn, iterables, read_options("stream", options, without=["errors"])
        )

    def executor(
        self, retries: int = 0, timeout: float | str | timedelta | None = None
    ) -> Executor:
        """Return a standard executor. Shutting it down leaves the cluster open.

        ```python
        with cluster.executor(retries=2) as executor:
            futures = [executor.submit(pow, 2, n) for n in range(5)]
        ```
        """
        from daskrig._dispatch.executor import ClusterExecutor

        self._dispatcher.check_open()
        return ClusterExecutor(
            self._submissions, read_options("executor", {"retries": retries, "timeout": timeout})
        )

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Run one call, and return a standard future.

        ```python
        assert cluster.submit(pow, 2, 10).result() == 1024
        ```
        """
        return self._submissions.submit(fn, args, kwargs, Options())

    def tiles(
        self,
        fn: Callable[..., Any],
        source: Any = None,
        out: Any = None,
        *,
        size: int | Sequence[int] | Mapping[str, int] | None = None,
        halo: int | Sequence[int] | Mapping[str, int] = 0,
        axes: int | str | Sequence[int | str] | None = None,
        shape: Sequence[int] | None = None,
        combine: Callable[[Any, Any], Any] | None = None,
        where: Any = None,
        labels: bool = False,
        boundary: str | float | Sequence[Any] | Mapping[str, Any] | None = None,
        scale: float | Sequence[float] | Mapping[str, float] | None = None,
        decode: bool | None = None,
        overwrite: bool = False,
        check_seams: bool = True,
        errors: Literal["raise", "return"] = "raise",
        **options: Unpack[StreamOptions],
    ) -> Any:
        """Run `fn` on the tiles of an array, and put the results together.

        ```python
        smooth = cluster.tiles(lambda block: uniform_filter(block, 5), image, halo=2)
        ```

        Args:
            fn: Gets one NumPy block per source, halo included, and returns an array, or a tuple
                of arrays and `None`s, as large on the tiled axes. A further parameter named
                `tile` gets the `Tile`.
            source: An array or a path, or a tuple of them that agree on the tiled axes.
            out: An array, a path or an `Output`, or a tuple of them, which is returned. By
                default, new arrays.
            size: Of a tile: on all tiled axes, on each, or by name. By default it is chosen.
            halo: How far `fn` looks around each pixel.
            axes: The tiled axes. By default the last `len(size)` or `len(halo)`, else the last two.
                Where axes have names, y and x, and never time.
            shape: With no source, the shape to tile. `fn` then gets only the `Tile`.
            combine: Reduce whatever `fn` returns with this, in tile order, and return that.
            where: A mask, or a function of the `Tile`. Tiles with no true pixel are skipped.
            labels: `fn` numbers objects. Number them from 1 over the whole array.
            boundary: What the halo holds beyond the array's edge: `"wrap"`, `"reflect"`,
                `"mirror"`, `"nearest"` or a number. By default, nothing.
            scale: The result's size over the block's, such as 0.5 or 4.
            decode: `True` gives `fn` real values, with NaN for gaps, and `False` stored ones. By
                default, what the format's usual library gives.
            overwrite: Replace an `out` that exists, once the new one is complete.
            check_seams: First test, on a few windows, that tiling leaves the result as it is.
            errors: With `"return"`, finish every other tile before raising.
            **options: As for `map`.
        """
        from daskrig._tiles.run import run_tiles

        self._dispatcher.check_open()
        return run_tiles(
            self._dispatcher,
            fn,
            source,
            out,
            size=size,
            halo=halo,
            axes=axes,
            shape=shape,
            combine=combine,
            where=where,
            labels=labels,
            boundary=boundary,
            scale=scale,
            decode=decode,
            overwrite=overwrite,
            check_seams=check_seams,
            options=read_options("tiles", {**options, "errors": errors}),
        )

    def setup(self, *steps: Any) -> None:
        """Add setup steps, and wait until the workers that are there have run them.

        ```python
        cluster.setup(daskrig.Upload("analysis.py"), daskrig.Env(GDAL_CACHEMAX="512"))
        ```

        Workers that come later run them too, before their first task.

        Raises:
            SetupError: A step failed. No task runs until `setup` is called again, which drops
                that step and those that followed it in its call.
        """
        self._dispatcher.check_open()
        if len(steps) == 1 and isinstance(steps[0], list | tuple):
            steps = tuple(steps[0])
        steps = parse_setup(list(steps))
        try:
            self._setup.add(self._prepare(steps))
        finally:
            self._registry.setup_failure_was_reported()

    def scale(self, workers: int | str | tuple[int, int]) -> None:
        """Change the number of workers, or the range to adapt in. It does not wait for them."""
        self._dispatcher.check_open()
        self._backend.scale(parsed := parse_workers(self._spec, workers))
        self._workers = parsed

    def wait(
        self, workers: int | None = None, timeout: float | str | timedelta | None = None
    ) -> None:
        """Wait, showing progress, until workers are ready: by default, all that were asked for.

        Raises:
            StartupError: They can't start, or `timeout` has passed. The message says why.
        """
        self._dispatcher.check_open()
        seconds = None
        if timeout is not None:
            seconds = 0.0 if timeout == 0 else parse_duration(timeout).total_seconds()
        low, high = self._workers if isinstance(self._workers, tuple) else (self._workers,) * 2
        if self._spec.backend == "debug":
            self._registry.raise_unreported_failure()
            return
        if self._spec.backend == "attach":
            low = max(1, self._registry.wanted)
            high = sys.maxsize
        workers = max(low, min(1, high)) if workers is None else workers
        if not isinstance(workers, int) or workers < 0:
            raise ConfigError(f"`wait` takes a number of workers, not {workers!r}.")
        if workers > high and seconds is None:
            raise ConfigError(
                f"`wait({workers})` would never end: the cluster has at most "
                f"{count_text(high, 'worker')}. Call `scale({workers})` first."
            )
        self._wait(workers, seconds)

    def close(self) -> None:
        """Stop whatever this cluster started. Calls that are still running fail."""
        with exits.finish_first(), self._lock:
            if os.getpid() == self._pid:
                self._closed = True
                self._closers.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            self._observer.script_failed(error)
        elif isinstance(error, KeyboardInterrupt):
            self._observer.stopped_by = "Ctrl-C"
        self.close()

    def __repr__(self) -> str:
        state = (
            "closed"
            if self._closed
            else f"{count_text(len(self._registry.ready()), 'worker')} ready"
        )
        return f"<daskrig.Cluster {self._spec.backend}, {state}>"

    def _repr_html_(self) -> str:
        return self._observer.html()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Cluster stays in the driver, so the function and its items must not refer to it"
        )

    def _start(self, target: Any) -> None:
        spec = self._spec
        bus = self._bus
        on_close = self._closers.callback
        exits.remember(self.close)
        on_close(exits.forget, self.close)
        self._run, problems = _create_run(spec)
        on_close(self._run.finish)
        self._observer = Observer(spec, self._run, bus)
        on_close(self._observer.close)
        for text in (*notices(spec), *problems):
            bus.emit(Notice(text))
        self._context = CallContext()
        on_close(secrets.forget, self._context)
        prepared = self._prepare(spec.setup)  # first, so that a mistake costs no job
        self._backend = backend = backend_class(spec.backend)(spec, bus, self._run.path, target)
        on_close(backend.close)
        on_close(self._registry.close)
        with _without_garbage_collection():
            backend.start()
        exits.remember(self.close)  # again, now that Dask has registered its own exit handlers
        self._spec = spec = backend.spec
        self._workers = spec.workers
        self._context.is_inherited = backend.owned and spec.backend != "ssh"
        self._context.is_private = backend.private or spec.tls is False
        self._observer.describe(backend.dask_config(), backend.client.scheduler.address)  # type: ignore[union-attr, arg-type]

        from daskrig._setup.driver import Setup

        self._setup = setup = Setup(backend)
        on_close(setup.close)
        self._registry.refusal = lambda: setup.refusal
        setup.start(prepared)

        from daskrig._dispatch.dispatcher import Dispatcher
        from daskrig._dispatch.executor import Submissions

        self._dispatcher: Dispatcher = Dispatcher(
            spec,
            bus,
            self._registry,
            backend.client,
            backend.direct,
            backend.shared_folder,
            setup.as_worker,
            self._context,
        )
        self._submissions = Submissions(self._dispatcher)
        on_close(self._submissions.close)
        on_close(self._dispatcher.close)
        on_close(self._submissions.warn_of_unfinished)
        if backend.owned:
            self._closers.enter_context(when_replaced(self, self._make_way))
        self._registry.raise_unreported_failure()
        if backend.prompt and self._registry.wanted:
            self._wait(self._registry.wanted, None)

    def _make_way(self) -> None:
        """Its client or its futures may still be in use, so it stays open, and adapts to them."""
        text = "The earlier cluster was not closed. Its workers are released while it has no work."
        self._bus.emit(Notice(text))
        self.scale((0, max(1, self._registry.wanted)))

    def _prepare(self, steps: Sequence[Any]) -> list["PreparedStep"]:
        if not steps:
            return []
        from daskrig._setup.prepare import prepare

        return [
            prepare(step, self._context, in_process=self._spec.backend == "debug") for step in steps
        ]

    def _wait(self, workers: int, seconds: float | None) -> None:
        self._registry.raise_unreported_failure()
        self._bus.emit(Waiting(workers))
        try:
            self._registry.wait(workers, seconds)
        finally:
            self._bus.emit(Waiting(None))
        if self._backend.owned:
            self.client.scheduler_info()  # or for two more seconds it prints as having no workers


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

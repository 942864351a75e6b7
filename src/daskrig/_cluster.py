"""`Cluster`: the methods that users call. `_wiring.py` starts the parts behind them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor, Future
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Self, TypeVar, Unpack, overload

from daskrig._dispatch.options import Options, StreamOptions, read_options
from daskrig._errors import TaskError
from daskrig._spec import Spec
from daskrig._spec.values import parse_setup
from daskrig._units import count_text
from daskrig._wiring import Wiring

if TYPE_CHECKING:
    from distributed import Client

    from daskrig._dispatch.call import Stream

P = ParamSpec("P")
T = TypeVar("T")

_NO_OPTIONS = Options()


class Cluster(Wiring):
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
        super().__init__(Spec.load(target, **settings), target)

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
            **options: `retries`, `timeout`, `errors`, `checkpoint`, `key`, `if_changed`,
                `affinity` and `pool`.

        Raises:
            TaskError: An item crashed, timed out, ran out of memory or can't be pickled. An
                item's own exception is raised as itself. With `errors="return"`, a `TaskError`
                takes the place of the result instead.
        """
        dispatcher = self._pools.choose(options.pop("pool", None)).dispatcher
        return dispatcher.map(fn, iterables, read_options("map", options))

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
        dispatcher = self._pools.choose(options.pop("pool", None)).dispatcher
        return dispatcher.stream(fn, iterables, read_options("stream", options, without=["errors"]))

    def reduce(
        self,
        fn: Callable[..., T],
        /,
        *iterables: Iterable[Any],
        combine: Callable[[T, T], T],
        initial: Any = ...,
        errors: Literal["raise", "return"] = "raise",
        **options: Unpack[StreamOptions],
    ) -> T:
        """Return `functools.reduce(combine, map(fn, *iterables))`, holding few results at a time.

        ```python
        total = cluster.reduce(lambda x: x * x, range(1000), combine=operator.add)
        ```

        Args:
            combine: Makes one result of two. It must be associative, and need not commute. It
                may change its arguments. The bits don't depend on the number of workers.
            initial: Comes before the first result. Without it, an empty input is a `ValueError`.
            errors: With `"return"`, finish every other item before raising.
            **options: As for `map`.
        """
        from daskrig._dispatch.reduction import reduce
        from daskrig._snapshot.state.variables import MISSING

        initial = MISSING if initial is ... else initial
        dispatcher = self._pools.choose(options.pop("pool", None)).dispatcher
        checked = read_options("reduce", {**options, "errors": errors})
        return reduce(dispatcher, fn, iterables, combine, initial, checked)  # type: ignore[no-any-return]

    def executor(
        self,
        retries: int = 0,
        timeout: float | str | timedelta | None = None,
        *,
        pool: str | None = None,
    ) -> Executor:
        """Return a standard executor. Shutting it down leaves the cluster open.

        ```python
        with cluster.executor(retries=2) as executor:
            futures = [executor.submit(pow, 2, n) for n in range(5)]
        ```
        """
        from daskrig._dispatch.executor import ClusterExecutor

        options = read_options("executor", {"retries": retries, "timeout": timeout})
        return ClusterExecutor(self._pools.choose(pool).submissions, options)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Run one call, and return a standard future.

        ```python
        assert cluster.submit(pow, 2, 10).result() == 1024
        ```
        """
        return self._pools.choose(None).submissions.submit(fn, args, kwargs, _NO_OPTIONS, set())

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

        return run_tiles(
            self._pools.choose(options.pop("pool", None)).dispatcher,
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
        self._add_steps(parse_setup(list(steps)))

    def scale(self, workers: int | str | tuple[int, int], *, pool: str | None = None) -> None:
        """Change the number of workers, or the range to adapt in. It does not wait for them."""
        chosen = self._pools.choose(pool)
        if chosen.name == (pool or ""):  # Workers that only stand in have other work too.
            chosen.scale(workers)

    def wait(
        self,
        workers: int | None = None,
        timeout: float | str | timedelta | None = None,
        *,
        pool: str | None = None,
    ) -> None:
        """Wait, showing progress, until workers are ready: by default, all that were asked for.

        Raises:
            StartupError: They can't start, or `timeout` has passed. The message says why.
        """
        chosen = self._pools.choose(pool)
        stands_in = chosen.name != (pool or "")
        self._wait(chosen, None if stands_in else workers, timeout)

    def close(self) -> None:
        """Stop whatever this cluster started. Calls that are still running fail."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Exception):
            self._observer.script_failed(error)
        elif isinstance(error, KeyboardInterrupt):
            self._observer.stopped_by = "Ctrl-C"
        self.close()

    def __repr__(self) -> str:
        ready = sum(len(pool.registry.ready()) for pool in self._pools.by_name.values())
        state = "closed" if self._closed else f"{count_text(ready, 'worker')} ready"
        return f"<daskrig.Cluster {self._spec.backend}, {state}>"

    def _repr_html_(self) -> str:
        return self._observer.html()

    def __reduce__(self) -> Any:
        raise TypeError(
            "a Cluster stays in the driver, so the function and its items must not refer to it"
        )

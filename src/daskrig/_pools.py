"""A cluster's pools, and the choice among them. The cluster's own workers are the pool `""`.

The pools share one Dask scheduler and its client. Each has a supervisor, a registry of workers and
a dispatcher of its own, which hear only that pool's events: see `PoolBus`.
"""

import sys
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING

from daskrig._backend import Backend, PoolWorkers
from daskrig._dispatch.worker_registry import WorkerRegistry
from daskrig._errors import ConfigError
from daskrig._events import Notice, Waiting
from daskrig._spec import parse_duration, parse_workers
from daskrig._spec.messages import did_you_mean, no_such_pool, quoted
from daskrig._units import count_text

if TYPE_CHECKING:
    from daskrig._dispatch.dispatcher import Dispatcher
    from daskrig._dispatch.future_table import FutureTable


class Pool:
    def __init__(
        self, name: str, workers: PoolWorkers, dispatcher: "Dispatcher", submissions: "FutureTable"
    ) -> None:
        self.name = name
        self.dispatcher = dispatcher
        self.submissions = submissions
        self.registry: WorkerRegistry = dispatcher.registry
        self._spec = workers.spec
        self._scale = workers.scale
        self._asked = workers.spec.workers

    def scale(self, workers: object) -> None:
        parsed = parse_workers(self._spec, workers)
        self._scale(parsed)
        self._asked = parsed

    def wait(self, workers: int | None, timeout: float | str | timedelta | None) -> None:
        seconds = None
        if timeout is not None:
            seconds = 0.0 if timeout == 0 else parse_duration(timeout).total_seconds()
        self.registry.raise_unreported_failure()
        if self._spec.backend == "debug":
            return
        low, high = self._asked if isinstance(self._asked, tuple) else (self._asked,) * 2
        if self._spec.backend == "attach":
            low = max(1, self.registry.wanted)
            high = sys.maxsize
        workers = max(low, min(1, high)) if workers is None else workers
        if not isinstance(workers, int) or workers < 0:
            raise ConfigError(f"`wait` takes a number of workers, not {workers!r}.")
        if workers > high and seconds is None:
            arguments = f"{workers}, pool={self.name!r}" if self.name else workers
            raise ConfigError(
                f"`wait({arguments})` would never end: the {'pool' if self.name else 'cluster'} "
                f"has at most {count_text(high, 'worker')}. Call `scale({arguments})` first."
            )
        self.dispatcher.bus.emit(Waiting(workers))
        try:
            self.registry.wait(workers, seconds)
        finally:
            self.dispatcher.bus.emit(Waiting(None))


@dataclass
class Pools:
    backend: Backend
    by_name: dict[str, Pool] = field(default_factory=dict)
    clashes: dict[str, str] = field(default_factory=dict)  # what a pool sets up in another way
    _told: set[str] = field(default_factory=set)

    def choose(self, name: object) -> Pool:
        """The pool that runs this one's work. On one machine, that may be the cluster's own."""
        own = self.by_name[""]
        own.dispatcher.check_open()
        if name is None:
            return own
        if not isinstance(name, str) or not name:
            raise ConfigError(f'`pool` is the name of a pool, such as "gpu", not {quoted(name)}.')
        if name in self.by_name:
            return self.by_name[name]
        if not self.backend.is_one_machine or name in self.clashes:
            raise self._refusal(name)
        if name not in self._told:
            self._told.add(name)
            advice = did_you_mean(name, self.backend.pools)
            text = f"There is no pool {quoted(name)} here, so the ordinary workers run its work."
            self.backend.bus.emit(Notice(text + advice))
        return own

    def _refusal(self, name: str) -> ConfigError:
        backend = self.backend
        if name in self.clashes:
            return ConfigError(
                f"The pool {quoted(name)} has no workers of its own here, and the ordinary ones "
                f"can't stand in: its `setup` gives {self.clashes[name]} another value.\n"
                '  Use `Cluster("local")`, or give the two different names.'
            )
        if backend.owned:
            return no_such_pool(name, backend.pools)
        return ConfigError(
            f"The cluster that this script is attached to has no pool {quoted(name)}."
            f"{did_you_mean(name, backend.pools)}\n"
            "  Pools belong to a cluster that daskrig starts, so give `pools` to `daskrig run` or "
            "`daskrig up`. Dask Gateway and Dask's own clusters have none: leave `pool` out."
        )

"""The cluster that `daskrig up` and `daskrig run` keep for other processes."""

import importlib
import os
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from daskrig._attach import names
from daskrig._cluster import Cluster
from daskrig._errors import ConfigError
from daskrig._events import ClusterFailed, Event, WorkerReady
from daskrig._spec import Spec
from daskrig._units import count_text

if TYPE_CHECKING:
    from daskrig._backends.embedded.scheduler import EmbeddedScheduler

_STEADY_SECONDS = 2.0  # a state that passes sooner is not worth a line


class SharedCluster(Cluster):
    """The command's main thread polls `new_state` and `new_failure`. Any thread runs `_hear`."""

    embedded: "EmbeddedScheduler"
    has_worked = False  # a worker has been ready

    def _start(self, target: Any) -> None:
        self._state = ""
        self._shown = ""
        self._since = 0.0
        self._failures: deque[ClusterFailed] = deque(maxlen=1)
        self._bus.subscribe(self._hear)
        super()._start(target)
        self.embedded = self._backend.embedded  # type: ignore[attr-defined]
        self.embedded.proxy.scaler = self.scale
        self.embedded.proxy.importer = _ScriptModules().follow

    @property
    def is_queued(self) -> bool:
        return not self._registry.ready() and bool(self._registry.holdups())

    def new_failure(self) -> ClusterFailed | None:
        """A failure that no attached driver has been told of."""
        return self._failures.pop() if self._failures else None

    def new_state(self) -> str:
        """A line about the workers, each time that they have changed and then stayed so."""
        registry = self._registry
        ready = f"{len(registry.ready())} of {count_text(registry.wanted, 'worker')} ready"
        state = "; ".join([ready, *registry.holdups()])
        if state != self._state:
            self._state = state
            self._since = time.monotonic()
        if state == self._shown or time.monotonic() - self._since < _STEADY_SECONDS:
            return ""
        self._shown = state
        return state

    def _hear(self, event: Event) -> None:
        if isinstance(event, WorkerReady):
            self.has_worked = True
        # Jobs may fail while `_start` is still running, when no driver can have attached.
        has_drivers = hasattr(self, "embedded") and self.embedded.proxy.drivers
        if isinstance(event, ClusterFailed) and not has_drivers:
            self._failures.append(event)


class _ScriptModules:
    """Dask's scheduler imports the modules that tasks name, so it needs those of each script."""

    def __init__(self) -> None:
        self._own = set(sys.modules)
        self._folders = {os.getcwd()}

    def follow(self, folders: Sequence[str]) -> None:
        # An earlier script's modules may have been edited since, or have the names of this one's.
        for name, module in sys.modules.copy().items():
            package = name.partition(".")[0]
            file = str(getattr(module, "__dict__", {}).get("__file__"))
            places = [os.path.join(folder, package) for folder in self._folders]
            is_a_scripts = any(file.startswith((f"{place}/", f"{place}.py")) for place in places)
            if is_a_scripts and package not in self._own and "-packages/" not in file:
                del sys.modules[name]
        self._folders.update(folders)
        sys.path[:] = [*folders, *(folder for folder in sys.path if folder not in folders)]
        importlib.invalidate_caches()


@contextmanager
def shared_cluster(spec: Spec, name: str) -> Iterator[SharedCluster]:
    if spec.backend in ("attach", "gateway", "debug"):
        raise ConfigError(
            f"This command starts workers of its own, which the back end {spec.backend!r} does "
            "not. Give it `local`, a batch scheduler, `allocation` or `ssh`, or a profile for one."
        )
    sys.path.append(os.getcwd())  # Dask's scheduler imports the modules that tasks name
    # The scripts show their own progress.
    with names.claim(name), SharedCluster(spec, progress=bool(spec.progress)) as cluster:
        embedded = cluster.embedded
        names.announce(
            name, cluster.run_dir, embedded.scheduler.address, embedded.key_file, cluster.dashboard
        )
        yield cluster

"""MintPy's `DaskCluster`. MintPy opens one for each patch, and they share a real cluster."""

import os
import re
import threading
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakSet

from daskrig._cluster import Cluster
from daskrig._dispatch.failures import to_raise
from daskrig._errors import ConfigError, DaskrigError, SetupError, StartupError
from daskrig._spec import Spec
from daskrig._spec.machine import this_machine
from daskrig._spec.messages import quoted
from daskrig.compat._settings import has_section, job_settings, say_unused, with_defaults
from daskrig.compat.mintpy._boxes import Box, place, split_box2sub_boxes

if TYPE_CHECKING:
    from distributed import Client

Results = TypeVar("Results", bound=list[Any])

CLUSTER_LIST = ["lsf", "pbs", "slurm", "local"]

_RETRIES = 3
# Long enough to write one patch and start the next. Later steps may be serial for hours.
_IDLE_TIMEOUT = "5min"

_lock = threading.Lock()
# Each open cluster, with the `DaskCluster`s that are using it. It stays open when they have left.
_clusters: dict[Cluster, "WeakSet[DaskCluster]"] = {}
os.register_at_fork(after_in_child=_clusters.clear)


class DaskCluster:
    """Run a function on the strips of a box.

    ```python
    workers = DaskCluster("slurm", "40", config_name="big")
    workers.open()
    (velocity,) = workers.run(estimate, {"box": [0, 0, 500, 300]}, [np.zeros((300, 500))])
    workers.close()
    ```

    Args:
        cluster_type: One of `CLUSTER_LIST`.
        num_worker: See `format_num_worker`.
        config_name: A section of dask-jobqueue's configuration; by default, the type's.
        **kwargs: dask-jobqueue's keywords. A local cluster has no use for them.

    Attributes:
        cluster: The `daskrig.Cluster`, once open.
        client: Its Dask client.
    """

    def __init__(
        self,
        cluster_type: str,
        num_worker: int | str,
        config_name: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.cluster_type = str(cluster_type).strip().lower()
        if self.cluster_type not in CLUSTER_LIST:
            raise ConfigError(
                f"There is no cluster type {quoted(cluster_type)}. "
                f"Use one of {', '.join(CLUSTER_LIST)}."
            )
        self.num_worker = self.format_num_worker(self.cluster_type, num_worker)
        self.config_name = None if self.cluster_type == "local" else self._section(config_name)
        self.cluster_kwargs = kwargs
        self.cluster: Cluster | None = None
        self.client: Client | None = None

    @staticmethod
    def format_num_worker(cluster_type: str | bool | None, num_worker: int | str) -> int:
        """Read a whole number, or locally `all` or a share of the cores such as `80%`.

        Locally, more than there are cores becomes half of them, with a warning.
        """
        text = str(num_worker).strip().lower()
        is_local = str(cluster_type).lower() == "local"
        cores = this_machine().cores
        share = re.fullmatch(r"(\d{1,3}(?:\.\d*)?) ?%", "100%" if text == "all" else text)
        if is_local and share and 0 < float(share[1]) <= 100:
            return max(1, int(cores * float(share[1]) / 100))
        if not re.fullmatch("[0-9]{1,9}", text) or (cluster_type and not int(text)):
            more = ", `all`, or a share of up to 100%" if is_local else "; shares work only locally"
            raise ConfigError(
                f"The number of workers can't be {quoted(num_worker)}. "
                f"Write a whole number such as 4{more}."
            )
        if is_local and int(text) > cores:
            half = max(1, cores // 2)
            print(f"WARNING: {text} workers are more than the {cores} cores here. Using {half}.")
            return half
        return int(text)

    def open(self) -> None:
        """Take over the cluster of an earlier patch if it had these settings, or start one."""
        settings: dict[str, Any] = {}
        unused = list(self.cluster_kwargs)
        if self.config_name:
            settings, unused = job_settings(
                self.cluster_type, self.config_name, self.cluster_kwargs
            )
        spec = Spec.load(self.cluster_type, **settings, workers=self.num_worker)
        spec = with_defaults(spec, idle_timeout=_IDLE_TIMEOUT)
        with _lock:
            self.close()
            for other, users in list(_clusters.items()):
                if other.client.status != "running" or (other.spec != spec and not users):
                    del _clusters[other]
                    other.close()
            cluster = next((other for other in _clusters if other.spec == spec), None)
            if cluster is None:
                say_unused(unused)
                cluster = Cluster(spec)
            _clusters.setdefault(cluster, WeakSet()).add(self)
        self.cluster = cluster
        self.client = cluster.client

    def run(
        self, func: Callable[..., Any], func_data: Mapping[str, Any], results: Results
    ) -> Results:
        """Call `func(**func_data)` on strips of `func_data["box"]`, and fill in `results`.

        `func` returns an array (space last) or `None` for each of `results`, then its box.
        """
        cluster = self.cluster
        if cluster is None or self not in _clusters.get(cluster, ()):
            raise DaskrigError("This DaskCluster is not open. Call `open()` before `run()`.")
        parent = func_data["box"]
        boxes, _ = split_box2sub_boxes(parent, self.num_worker)
        call = partial(_Strip(func, os.getcwd()), dict(func_data))
        try:
            with cluster.stream(call, boxes, retries=_RETRIES) as outcomes:
                for outcome in outcomes:
                    if outcome.error:
                        raise to_raise(outcome.error)
                    place(outcome.value, results, parent)
        except (StartupError, SetupError):
            cluster.close()  # so that the next `open` starts afresh
            raise
        return results

    def close(self) -> None:
        """Leave the cluster to the next patch. `cluster.close()` ends it now, as exiting does."""
        if self.cluster in _clusters:
            _clusters[self.cluster].discard(self)

    def _section(self, name: str | None) -> str:
        if name and has_section(name):
            return name
        if name and name != self.cluster_type:
            print(
                f"WARNING: dask-jobqueue's configuration has no section {quoted(name)}. "
                f"Using that of {self.cluster_type}."
            )
        return self.cluster_type


class _Strip:
    """The call for one strip. It has the function's name, for progress and the record."""

    def __init__(self, func: Callable[..., Any], folder: str) -> None:
        self._func = func
        self._folder = folder
        self.__name__ = getattr(func, "__name__", "func")
        self.__qualname__ = self.__name__

    def __call__(self, func_data: dict[str, Any], box: Box) -> Any:
        # MintPy passes relative paths, and may have moved since the workers started.
        if os.path.isdir(self._folder):
            os.chdir(self._folder)
        return self._func(**{**func_data, "box": box})

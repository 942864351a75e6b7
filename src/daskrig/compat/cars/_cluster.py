"""The class that CARS builds for each of our modes."""

import os
import pickle
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import dask
import yaml
from cars.orchestrator.cluster.abstract_cluster import AbstractCluster
from dask.delayed import Delayed, delayed
from distributed import Future

from daskrig._backends.embedded.scheduler import dask_configuration
from daskrig._cluster import Cluster
from daskrig._spec import Spec
from daskrig._spec.masking import without_secrets
from daskrig._spec.settings import kind_of
from daskrig.compat.cars._config import read_conf
from daskrig.compat.cars._results import ResultFetcher
from daskrig.compat.cars._worker import LoadCars, MemoryLogger, run_task

# Each stage of a pipeline has an orchestrator of its own. The last one's cluster waits here for the
# next, with what it was made from, so that the pipeline queues only once.
_kept: list[tuple[object, Cluster, ResultFetcher]] = []


class DaskrigCluster(AbstractCluster):  # type: ignore[misc]
    """Runs CARS's graphs of tasks through the client of a `daskrig.Cluster`."""

    cluster: Cluster | None = None
    _is_cleaned_up = False

    def __init__(
        self,
        conf_cluster: Mapping[str, Any],
        out_dir: str,
        log_dir: str,
        launch_worker: bool = True,
        data_to_propagate: Any = None,
    ) -> None:
        super().__init__(conf_cluster, out_dir, log_dir, launch_worker, data_to_propagate)
        conf = self.checked_conf_cluster
        folder = Path(out_dir).absolute()
        self.launch_worker = launch_worker
        self.nb_workers = conf["nb_workers"]
        self.task_timeout = conf["task_timeout"]
        if not launch_worker:
            return
        steps = [*self._spec.setup, LoadCars()]
        if conf["use_memory_logger"]:
            steps.append(MemoryLogger(str(folder / "dask_log")))
        spec = Spec.load(self._spec, setup=steps)
        folder.mkdir(parents=True, exist_ok=True)
        saved = yaml.safe_dump(without_secrets(dask_configuration(spec)))
        (folder / f"dask_config_{conf['config_name']}.yaml").write_text(saved, encoding="utf-8")
        self._made_from = (self._spec, conf["use_memory_logger"] and folder)
        if _kept and _kept[0][0] == self._made_from:
            _, self.cluster, self._results = _kept.pop()
            self.cluster.scale(spec.workers)
        else:
            _close_kept()
            self.cluster = Cluster(spec)
            self._results = ResultFetcher(self.cluster)
        self.client = self.cluster.client

    def check_conf(self, conf: Mapping[str, Any]) -> dict[str, Any]:
        filled, self._spec = read_conf(conf, os.environ)
        return filled

    def get_delayed_type(self) -> type[Delayed]:
        return Delayed

    def create_task_wrapped(self, func: Callable[..., Any], nout: int = 1) -> Callable[..., Any]:
        logged = partial(run_task, func, os.path.abspath(self.worker_log_dir), self.log_level)

        def create(*args: Any, **kwargs: Any) -> Any:
            # CARS passes one wrapper for all its functions, and names the real one in a keyword.
            name = kwargs.get("func_name") or getattr(func, "__name__", "task")
            key = f"{name}-{uuid.uuid4().hex}"
            return delayed(logged, nout=nout)(*args, **kwargs, dask_key_name=key)

        return create

    def scatter(self, data: Any, broadcast: bool = True) -> Any:
        """Make the data a task, which each worker fetches once.

        Data that Dask scatters needs a worker at once, and is lost with the workers, so that the
        orchestrator's second try, on a new cluster, would fail.
        """
        key = f"scattered-{uuid.uuid4().hex}"
        return delayed(pickle.loads)(cloudpickle.dumps(data), dask_key_name=key)

    def start_tasks(self, task_list: Sequence[Any]) -> "list[Future[Any]]":
        # The warning about a large graph advises scattering.
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 PB"}):
            return list(self.client.compute(list(task_list)))

    def future_iterator(
        self, future_list: "Sequence[Future[Any]]", timeout: float | None = None
    ) -> Iterator[Any]:
        return self._results.of(future_list, timeout)

    def cleanup(self, **kwargs: Any) -> None:
        cluster = self.cluster
        if not cluster or self._is_cleaned_up:
            return
        self._is_cleaned_up = True
        if kind_of(cluster.spec.backend) != "batch" or self._results.cut_short or kwargs:
            cluster.close()  # CARS passes a keyword when it wants new workers for a second try.
            return
        _close_kept()
        cluster.scale((0, self.nb_workers))  # so that its jobs end if no stage follows soon
        _kept.append((self._made_from, cluster, self._results))


def _close_kept() -> None:
    while _kept:
        _kept.pop()[1].close()

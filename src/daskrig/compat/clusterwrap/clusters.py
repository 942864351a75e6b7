"""ClusterWrap's four clusters."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from daskrig._cluster import Cluster
from daskrig._errors import ConfigError
from daskrig._spec import Spec
from daskrig._spec.machine import this_machine
from daskrig._spec.messages import quoted
from daskrig._spec.steps import Env
from daskrig._units import cost_text, count_text, size_text
from daskrig.compat._settings import job_settings, say_unused, with_defaults
from daskrig.compat.clusterwrap._local import local_settings

if TYPE_CHECKING:
    from distributed import Client

__all__ = [
    "clusters",
    "janelia_lsf_cluster",
    "lancaster_slurm_cluster",
    "local_cluster",
    "remote_cluster",
]

Config = Mapping[str, Any] | None

_LONG_TIMEOUTS = {
    "distributed.comm.timeouts.connect": "180s",
    "distributed.comm.timeouts.tcp": "360s",
}
_THREAD_VARIABLES = (
    "MKL_NUM_THREADS",
    "NUM_MKL_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "OPENMP_NUM_THREADS",
)
_JANELIA_BYTES_PER_CPU = 15 * 10**9


def install_steps() -> list[Callable[[], None]]:
    """Carry `install()` to the workers, which import the modules that import ClusterWrap."""
    if getattr(sys.modules.get("ClusterWrap"), "__name__", "") != __package__:
        return []

    # Nested, so that it travels by value: attached workers may have ClusterWrap and no daskrig.
    def install_clusterwrap() -> None:
        from importlib import import_module, util

        if util.find_spec("daskrig"):
            import_module("daskrig.compat.clusterwrap").install()

    return [install_clusterwrap]


def _completed(spec: Spec, config: Config, *steps: Any) -> Spec:
    """Add what all four have in common. The profile's own steps come last, so they win."""
    return Spec.load(
        spec, dask={**spec.dask, **(config or {})}, setup=[*install_steps(), *steps, *spec.setup]
    )


class _ClusterWrapper:
    cluster: Any
    client: "Client"

    def get_dashboard(self) -> str | None:
        """Return the link to Dask's dashboard, or `None` if there is none."""
        return self._own.dashboard

    def close(self) -> None:
        """Stop whatever this cluster started."""
        self._own.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _adopt(self, cluster: Cluster) -> None:
        self._own = cluster
        self.cluster = cluster
        self.client = cluster.client


class local_cluster(_ClusterWrapper):
    """Workers on this machine.

    ```python
    with local_cluster(n_workers=2, threads_per_worker=1, memory_limit="2GB") as cluster:
        cluster.client.submit(abs, -1).result()
    ```

    Args:
        config: Dask's configuration, for this cluster alone.
        memory_limit: For each worker.
        **kwargs: Those of Dask's `LocalCluster`. `processes=False` gives one worker, with the
            threads and memory of all that were asked for.
    """

    def __init__(self, config: Config = None, memory_limit: Any = None, **kwargs: Any) -> None:
        settings, unused = local_settings({**kwargs, "memory_limit": memory_limit}, this_machine())
        steps = settings.pop("setup")
        spec = _completed(Spec.load("local", **settings), config, *steps)
        say_unused(unused)
        self._adopt(Cluster(spec))


class remote_cluster(_ClusterWrapper):
    """A cluster that is running already, and that closing leaves running.

    ```python
    with remote_cluster("tcp://node1:8786") as cluster:
        cluster.client.submit(abs, -1).result()
    ```

    Args:
        cluster: A Dask cluster or client, a scheduler's address, or a `daskrig.Cluster`.
        config: Dask's configuration for the connection.
    """

    def __init__(self, cluster: Any, config: Config = None) -> None:
        if isinstance(cluster, Cluster):
            cluster.setup(*install_steps())
            self._adopt(cluster)
            return
        if cluster is None:
            raise ConfigError("Give remote_cluster a Dask cluster or an address, not None.")
        is_bare = isinstance(cluster, str) and "://" not in cluster
        target = f"tcp://{cluster}" if is_bare else cluster
        self._adopt(Cluster(target, dask=dict(config or {}), setup=install_steps()))
        self.cluster = cluster

    def close(self) -> None:
        """Disconnect."""
        if self._own is not self.cluster:
            self._own.close()


class _BatchCluster(_ClusterWrapper):
    """Jobs on a batch scheduler. ClusterWrap calls a job a worker."""

    _backend: str
    _target: str

    def __init__(
        self, min_workers: int, max_workers: int, config: Config, job: dict[str, Any]
    ) -> None:
        self._config = config
        self._open(min_workers, max_workers, job)

    def adapt_cluster(self, min_workers: int | None = None, max_workers: int | None = None) -> None:
        """Change the least and the greatest number of jobs. `None` leaves one as it is."""
        least = self.min_workers if min_workers is None else min_workers
        most = self.max_workers if max_workers is None else max_workers
        self._own.scale(_workers(self._own.spec, least, most))
        self._announce(least, most)

    def change_worker_attributes(self, min_workers: int, max_workers: int, **kwargs: Any) -> None:
        """End the jobs, and ask for others with these of dask-jobqueue's keywords changed.

        `client` and `cluster` are new afterwards, so gather the results that you need first.
        """
        self._open(min_workers, max_workers, {**self._job, **kwargs})

    def _open(self, least: int, most: int, job: dict[str, Any]) -> None:
        keywords = self._keywords(job)
        section = keywords.pop("config_name", None) or self._backend
        settings, unused = job_settings(self._backend, section, keywords)
        spec = self._at_site(Spec.load(self._target, **settings))
        spec = Spec.load(
            spec, workers=_workers(spec, least, most), dask={**_LONG_TIMEOUTS, **spec.dask}
        )
        threads = Env(**dict.fromkeys(_THREAD_VARIABLES, str(2 * spec.cores)))
        spec = _completed(spec, self._config, threads)
        say_unused(unused)
        if hasattr(self, "client"):  # only now, so that a mistake above costs nothing
            self.close()
        self._adopt(Cluster(spec))
        self._job = job
        if link := self.get_dashboard():
            print(f"Dashboard: {link}")
        self._announce(least, most)

    def _keywords(self, job: Mapping[str, Any]) -> dict[str, Any]:
        """Turn a site's own arguments into dask-jobqueue's."""
        return dict(job)

    def _at_site(self, spec: Spec) -> Spec:
        """Add a site's own settings."""
        return spec

    def _announce(self, least: int, most: int) -> None:
        self.min_workers: int = least
        self.max_workers: int = most
        spec = self._own.spec
        cores = spec.cores * spec.workers_per_job
        memory = (spec.memory or 0) * spec.workers_per_job
        size = f"{count_text(cores, 'core')} and {size_text(memory)}"
        print(f"Adapting between {least} and {count_text(most, 'job')}, each with {size}.")
        if spec.rate:
            cost = cost_text(most * cores * spec.rate)
            print(f"The upper bound of the cost is {cost} dollars per hour.", flush=True)


def _workers(spec: Spec, least: int, most: int) -> tuple[int, int]:
    if not all(hasattr(count, "__index__") for count in (least, most)) or not 0 <= least <= most:
        raise ConfigError(
            f"min_workers is {quoted(least)} and max_workers is {quoted(most)}. "
            "Give whole numbers of jobs, the first no larger than the second."
        )
    return int(least) * spec.workers_per_job, int(most) * spec.workers_per_job


class janelia_lsf_cluster(_BatchCluster):
    """Jobs on the LSF cluster of the Janelia Research Campus, through the profile `janelia`.

    ```python
    with janelia_lsf_cluster(ncpus=2, max_workers=50, project="lab") as cluster:
        cluster.client.submit(abs, -1).result()
    ```

    Args:
        ncpus: For each job. Each comes with 15 GB.
        processes: Dask workers in each job.
        threads: Tasks that a job runs at once; by default, `ncpus`.
        min_workers: The least number of jobs.
        max_workers: The greatest.
        walltime: Hours and minutes.
        config: Dask's configuration, for this cluster alone.
        **kwargs: Those of dask-jobqueue's `LSFCluster`.
    """

    HOURLY_RATE_PER_CORE = 0.07

    _backend = "lsf"
    _target = "janelia"

    def __init__(
        self,
        ncpus: int = 4,
        processes: int = 1,
        threads: int | None = None,
        min_workers: int = 1,
        max_workers: int = 4,
        walltime: str = "3:59",
        config: Config = None,
        **kwargs: Any,
    ) -> None:
        job = {"ncpus": ncpus, "processes": processes, "threads": threads, "walltime": walltime}
        super().__init__(min_workers, max_workers, config, job | kwargs)

    @property
    def ncpus(self) -> int:
        """Of each job."""
        return int(self._job["ncpus"])

    def _keywords(self, job: Mapping[str, Any]) -> dict[str, Any]:
        keywords = dict(job)
        ncpus = job["ncpus"]
        if not hasattr(ncpus, "__index__") or ncpus < 1:
            raise ConfigError(f"ncpus must be a whole number, 1 or more, not {quoted(ncpus)}.")
        threads = keywords.pop("threads") or ncpus
        memory = f"{ncpus * _JANELIA_BYTES_PER_CPU}B"
        return {"cores": threads, "memory": memory, **keywords}

    def _at_site(self, spec: Spec) -> Spec:
        return Spec.load(spec, rate=self.HOURLY_RATE_PER_CORE)


class lancaster_slurm_cluster(_BatchCluster):
    """Jobs on Slurm, with scratch space under `$global_scratch` as at Lancaster University.

    ```python
    with lancaster_slurm_cluster(cores=2, memory="8GB", max_workers=20) as cluster:
        cluster.client.submit(abs, -1).result()
    ```

    Args:
        cores: For each job.
        memory: For each job.
        processes: Dask workers in each job.
        min_workers: The least number of jobs.
        max_workers: The greatest.
        config: Dask's configuration, for this cluster alone.
        **kwargs: Those of dask-jobqueue's `SLURMCluster`.
    """

    _backend = "slurm"
    _target = "slurm"

    def __init__(
        self,
        cores: int = 1,
        memory: str = "1GB",
        processes: int = 1,
        min_workers: int = 1,
        max_workers: int = 4,
        config: Config = None,
        **kwargs: Any,
    ) -> None:
        job = {"cores": cores, "memory": memory, "processes": processes}
        super().__init__(min_workers, max_workers, config, job | kwargs)

    @property
    def cores(self) -> int:
        """Of each job."""
        return int(self._job["cores"])

    @property
    def memory(self) -> Any:
        """Of each job, as it was given."""
        return self._job["memory"]

    def _at_site(self, spec: Spec) -> Spec:
        shared = os.environ.get("global_scratch")  # noqa: SIM112
        return with_defaults(spec, scratch=os.path.join("/", shared, "$USER")) if shared else spec


clusters: dict[str, type[_ClusterWrapper]] = {
    kind.__name__: kind
    for kind in (local_cluster, remote_cluster, janelia_lsf_cluster, lancaster_slurm_cluster)
}

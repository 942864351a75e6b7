"""Back ends whose workers daskrig starts: a scheduler of our own, and a fleet of launchers."""

import json
import os
import time
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from daskrig._backend import Backend
from daskrig._backends.embedded.keys import write_private
from daskrig._backends.supervisor.commands import Rules
from daskrig._backends.supervisor.provider import Provider
from daskrig._backends.supervisor.scaling import ScalingPolicy
from daskrig._backends.supervisor.state_machine import Supervisor
from daskrig._spec import Spec
from daskrig._worker.protocol import Configure, own_import_path

if TYPE_CHECKING:
    from daskrig._backends.embedded.scheduler import EmbeddedScheduler
    from daskrig._backends.supervisor.controller import JobController

_THREAD_VARIABLES = (
    "BLIS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_SAMPLES_PER_SECOND = 200  # from all workers together


def thread_variables(spec: Spec) -> dict[str, str]:
    """What a launcher must have in its environment before NumPy loads."""
    return dict.fromkeys(_THREAD_VARIABLES, str(max(1, spec.cores // spec.threads)))


def bounds(workers: int | tuple[int, int]) -> tuple[int, int]:
    return workers if isinstance(workers, tuple) else (workers, workers)


class SupervisedBackend(Backend):
    """A subclass gives the provider. Dask is imported only once that exists."""

    remote = True  # workers may be on other machines
    shares_run_folder = True  # so that jobs read their launch settings from it
    patience = 30.0  # seconds with too many workers before an adaptive cluster shrinks
    hub: "EmbeddedScheduler | None" = None
    fleet: "JobController | None" = None
    _provider: Provider | None = None

    @abstractmethod
    def make_provider(self) -> Provider: ...

    def listen_address(self) -> str:
        from daskrig._backends.embedded.addresses import scheduler_host

        return scheduler_host(self.spec)

    def rules(self, provider: Provider) -> Rules:
        spec = self.spec
        return Rules(
            label=provider.label,
            memory=spec.memory or 0,
            cores=spec.cores,
            start_timeout=spec.start_timeout.total_seconds(),
            poll_seconds=provider.poll_seconds,
        )

    def settings(self) -> Configure:
        from daskrig._setup.agent import StartupSetup

        spec, hub = self.spec, self.hub
        assert hub is not None
        return Configure(
            scheduler=hub.scheduler.address,
            key_file=hub.key_file,
            threads=spec.threads,
            gpus=spec.gpus,
            resources=dict(spec.resources),
            lifetime=spec.lifetime.total_seconds() if spec.lifetime else None,
            interface=spec.worker_interface if self.remote else None,
            ports=spec.ports if self.remote else None,
            folder=self._folder,
            import_path=self._import_path,
            log_folder=str(self.run_dir / "workers"),
            scratch=None,
            dask=hub.config,
            sample_seconds=max(1.0, bounds(spec.workers)[1] / _SAMPLES_PER_SECOND),
            setup_plugin=StartupSetup,
        )

    def start(self) -> None:
        self._folder, self._import_path = os.getcwd(), own_import_path()
        self._provider = provider = self.make_provider()
        spec = self.spec

        from daskrig._backends.embedded.scheduler import EmbeddedScheduler
        from daskrig._backends.supervisor.controller import JobController

        self.hub = hub = EmbeddedScheduler(spec, self.bus, self.run_dir)
        hub.start(*((self.listen_address(), spec.ports) if self.remote else ("127.0.0.1", None)))
        self.client, self.dashboard = hub.client, hub.dashboard
        if self.remote and self.shares_run_folder:
            launch = {
                "scheduler": hub.scheduler.address,
                "key_file": hub.key_file,
                "environment": thread_variables(spec),
            }
            write_private(hub.private / "launch.json", json.dumps(launch).encode())
        idle_timeout = spec.idle_timeout.total_seconds() if spec.idle_timeout else None
        sizing = ScalingPolicy(
            *bounds(spec.workers), spec.threads, idle_timeout, self.patience, last_busy=time.time()
        )
        supervisor = Supervisor(self.rules(provider), sizing)
        self.fleet = JobController(hub, self.bus, supervisor, provider, self.settings)
        self.fleet.start()

    def dask_config(self) -> Mapping[str, Any]:
        assert self.hub is not None
        return self.hub.config

    def scale(self, workers: int | tuple[int, int]) -> None:
        assert self.fleet is not None
        self.fleet.scale(*bounds(workers))

    def close(self) -> None:
        try:
            if self.hub:
                self.hub.close_client()
            if self.fleet:
                self.fleet.close()
            elif self._provider:
                self._provider.close()
        finally:
            if self.hub:
                self.hub.close()

"""Back ends whose workers daskrig starts: a scheduler of our own, and a supervisor of jobs."""

import json
import os
from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from daskrig._backend import Backend
from daskrig._backends.supervisor.commands import Rules
from daskrig._backends.supervisor.provider import Provider
from daskrig._backends.supervisor.scaling import ScalingPolicy
from daskrig._backends.supervisor.state_machine import Supervisor
from daskrig._spec import Spec
from daskrig._system import clock
from daskrig._system.files import write_private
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
    """A subclass gives the provider.

    Dask is imported only once that exists: a mistake is reported without the wait, and a local
    launcher imports Dask while the driver does.
    """

    remote = True  # workers may be on other machines
    shares_run_folder = True  # so that jobs read their launch settings from it
    shrink_delay = 30.0  # seconds with too many workers before an adaptive cluster shrinks
    embedded: "EmbeddedScheduler"
    controller: "JobController"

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

        spec = self.spec
        embedded = self.embedded
        return Configure(
            scheduler=embedded.scheduler.address,
            key_file=embedded.key_file,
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
            dask=embedded.config,
            sample_seconds=max(1.0, bounds(spec.workers)[1] / _SAMPLES_PER_SECOND),
            setup_plugin=StartupSetup,
        )

    def start(self) -> None:
        self._folder = os.getcwd()
        self._import_path = own_import_path()
        provider = self.make_provider()
        try:
            self.controller = self._make_controller(provider)
        except BaseException:
            provider.close()  # From here on, the controller closes it.
            raise
        self._undo.callback(self.controller.close)
        self._undo.callback(self.embedded.close_client)  # first, so that no more work arrives
        self.controller.start()

    def dask_config(self) -> Mapping[str, Any]:
        return self.embedded.config

    def scale(self, workers: int | tuple[int, int]) -> None:
        self.controller.scale(*bounds(workers))

    def _make_controller(self, provider: Provider) -> "JobController":
        from daskrig._backends.embedded.scheduler import EmbeddedScheduler
        from daskrig._backends.supervisor.controller import JobController

        spec = self.spec
        self.embedded = embedded = EmbeddedScheduler(spec, self.bus, self.run_dir)
        self._undo.callback(embedded.close)
        if self.remote:
            embedded.start(self.listen_address(), spec.ports)
        else:
            embedded.start("127.0.0.1")
        self.client = embedded.client
        self.dashboard = embedded.dashboard
        if self.remote and self.shares_run_folder:
            launch = {
                "scheduler": embedded.scheduler.address,
                "key_file": embedded.key_file,
                "environment": thread_variables(spec),
            }
            write_private(embedded.private / "launch.json", json.dumps(launch).encode())
        low, high = bounds(spec.workers)
        idle = spec.idle_timeout.total_seconds() if spec.idle_timeout else None
        scaling = ScalingPolicy(low, high, spec.threads, idle, self.shrink_delay, clock.now())
        supervisor = Supervisor(self.rules(provider), scaling)
        return JobController(embedded, self.bus, supervisor, provider, self.settings)

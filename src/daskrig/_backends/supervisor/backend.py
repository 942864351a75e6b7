"""Back ends whose workers daskrig starts: a scheduler of our own, and a supervisor of jobs."""

import json
import os
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from daskrig._backend import Backend, PoolWorkers
from daskrig._backends.supervisor.commands import Rules
from daskrig._backends.supervisor.provider import Provider, launch_file
from daskrig._backends.supervisor.scaling import ScalingPolicy
from daskrig._backends.supervisor.state_machine import Supervisor
from daskrig._errors import DaskrigError
from daskrig._events import Bus, pool_of
from daskrig._spec import Spec, pool_specs
from daskrig._system import clock
from daskrig._system.files import write_private
from daskrig._worker.protocol import OPERATION, Configure, own_import_path

if TYPE_CHECKING:
    from distributed.comm import Comm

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


def worker_resources(pool: str, spec: Spec) -> dict[str, float]:
    """A pool's name is a resource, of which each thread can have one."""
    import dask.config

    from daskrig._backends.embedded.scheduler import dask_configuration

    configured = dask.config.get("distributed.worker.resources", {}, dask_configuration(spec))
    named: dict[str, float] = {pool: spec.threads} if pool else {}
    return named | dict(spec.resources or configured or {})


class SupervisedBackend(Backend):
    """A subclass gives the provider. Each pool is one more of the same class, on one scheduler.

    Dask is imported only once that exists: a mistake is reported without the wait, and a local
    launcher imports Dask while the driver does.
    """

    remote = True  # workers may be on other machines
    shares_run_folder = True  # so that jobs read their launch settings from it
    shrink_delay = 30.0  # seconds with too many workers before an adaptive cluster shrinks
    pool = ""
    pool_bus: Bus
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
            pool=self.pool,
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
            resources=dict(self._resources),
            lifetime=spec.lifetime.total_seconds() if spec.lifetime else None,
            interface=spec.worker_interface if self.remote else None,
            ports=spec.ports if self.remote else None,
            folder=self._folder,
            import_path=self._import_path,
            log_folder=str(self.run_dir / "workers"),
            scratch=None,
            dask=self._dask_config,
            sample_seconds=max(1.0, bounds(spec.workers)[1] / _SAMPLES_PER_SECOND),
            setup_plugin=StartupSetup,
        )

    def start(self) -> None:
        backends = {"": self}
        for name, spec in pool_specs(self.spec).items():
            backends[name] = type(self)(spec, self.bus, self.run_dir)
        with ExitStack() as unowned:
            providers = {}
            for name, backend in backends.items():
                backend.pool = name
                backend.pool_bus = self.bus.of_pool(name)
                providers[name] = backend._open_provider(self._undo)
                unowned.callback(providers[name].close)
            self._start_scheduler(backends)
            resources = {name: worker_resources(name, each.spec) for name, each in backends.items()}
            for name, backend in backends.items():
                backend._make_controller(self.embedded, providers[name], resources)
            unowned.pop_all()  # From here on, each controller closes its provider.
        controllers = [backend.controller for backend in backends.values()]
        for controller in controllers:
            self._undo.callback(controller.close)
        for controller in controllers:  # before any is waited for, so that all jobs end together
            self._undo.callback(controller.stop)
        self._undo.callback(self.embedded.close_client)  # first, so that no more work arrives
        for name, backend in backends.items():
            backend.controller.start()
            if name:
                self.pools[name] = PoolWorkers(backend.spec, backend.scale, backend.shared_folder)
        self.client = self.embedded.open_client()  # last, so that the workers start meanwhile

    def dask_config(self) -> Mapping[str, Any]:
        return self.embedded.config

    def scale(self, workers: int | tuple[int, int]) -> None:
        self.controller.scale(*bounds(workers))

    def _open_provider(self, undo: ExitStack) -> Provider:
        self._undo = undo
        self._folder = os.getcwd()
        self._import_path = own_import_path()
        try:
            return self.make_provider()
        except DaskrigError as error:
            if self.pool:
                error.args = (f"Pool {self.pool}: {error}",)
            raise

    def _start_scheduler(self, backends: Mapping[str, "SupervisedBackend"]) -> None:
        from daskrig._backends.embedded.scheduler import EmbeddedScheduler
        from daskrig._dask import internals

        async def serve(comm: "Comm", job: str, **hello: Any) -> None:
            await backends.get(pool_of(job), self).controller.serve(comm, job, **hello)

        self.embedded = embedded = EmbeddedScheduler(self.spec, self.bus, self.run_dir)
        self._undo.callback(embedded.close)
        if self.remote:
            # Loopback will do only if the hosts of all pools are this machine.
            addresses = (backend.listen_address() for backend in backends.values())
            address = next((each for each in addresses if each != "127.0.0.1"), "127.0.0.1")
            embedded.start(address, self.spec.ports)
        else:
            embedded.start("127.0.0.1")
        internals.add_operation(embedded.scheduler, OPERATION, serve)
        self.dashboard = embedded.dashboard

    def _make_controller(
        self,
        embedded: "EmbeddedScheduler",
        provider: Provider,
        resources: Mapping[str, Mapping[str, float]],
    ) -> None:
        from daskrig._backends.embedded.scheduler import dask_configuration
        from daskrig._backends.supervisor.controller import JobController
        from daskrig._backends.supervisor.dask_tasks import DaskTasks

        spec = self.spec
        self.embedded = embedded
        self._resources = resources[self.pool]
        self._dask_config = dask_configuration(spec) if self.pool else embedded.config
        if self.remote and self.shares_run_folder:
            launch = {
                "scheduler": embedded.scheduler.address,
                "key_file": embedded.key_file,
                "environment": thread_variables(spec),
            }
            write_private(self.run_dir / launch_file(self.pool), json.dumps(launch).encode())
        low, high = bounds(spec.workers)
        idle = spec.idle_timeout.total_seconds() if spec.idle_timeout else None
        scaling = ScalingPolicy(low, high, spec.threads, idle, self.shrink_delay, clock.now())
        supervisor = Supervisor(self.rules(provider), scaling)
        tasks = DaskTasks(embedded.scheduler, self.pool, resources)
        self.controller = JobController(
            embedded.thread, self.pool_bus, supervisor, provider, self.settings, tasks
        )

"""The Dask scheduler that a cluster of our own runs inside the driver, and its client."""

import copy
import math
import shutil
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import dask.config
from distributed import Client, Scheduler

from daskrig._attach.embedded_proxy import EmbeddedProxy
from daskrig._backends.embedded.addresses import free_port
from daskrig._backends.embedded.keys import make_key_file
from daskrig._dask import handover, internals, versions
from daskrig._dask.check import check_object
from daskrig._dask.clients import LoopThread, close_client, open_client
from daskrig._dask.config import flatten
from daskrig._errors import ConfigError, StartupError
from daskrig._events import Bus, Notice, Scaled
from daskrig._spec import Spec
from daskrig._system.processes import allow_open_files
from daskrig._worker.network import security

_FILES_PER_WORKER = 8  # connections: its launcher's, its own to the scheduler, and ours to it

_DEFAULTS: dict[str, Any] = {
    # The launcher judges whether a worker lives. Heartbeats stop while an item holds the GIL.
    "distributed.scheduler.worker-ttl": None,
    # A paused worker would wait for ever. The launcher enforces the limit, and says so.
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.terminate": False,
    "distributed.worker.memory.monitor-interval": "250ms",
    "distributed.worker.http.routes": [],
    "distributed.worker.use-file-locking": False,  # our folders are private, and may be on NFS
    "distributed.admin.tick.interval": "500ms",
}
# These feed only the dashboard, and cost every worker a tenth of its time.
_WITHOUT_DASHBOARD = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.interval": "2s",
    "distributed.admin.system-monitor.disk": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}


def dask_configuration(spec: Spec) -> dict[str, Any]:
    """Dask's configuration for this cluster: the driver's, then our needs, then `dask`."""
    config = copy.deepcopy(
        {k: v for k, v in dask.config.config.items() if k not in ("scheduler", "pool", "get")}
    )
    dask.config.set(_DEFAULTS if spec.dashboard else _DEFAULTS | _WITHOUT_DASHBOARD, config=config)
    dask.config.set(flatten(spec.dask), config=config)
    return config


class EmbeddedScheduler:
    """It runs on `thread`, Dask's event loop. The public methods are for other threads."""

    scheduler: Scheduler
    client: Client
    proxy: EmbeddedProxy

    def __init__(self, spec: Spec, bus: Bus, run_dir: Path) -> None:
        self._spec = spec
        self._bus = bus
        self.private = run_dir / "private"
        self.key_file = None if spec.tls is False else str(self.private / "cluster.pem")
        self.config = dask_configuration(spec)
        self.dashboard: str | None = None
        self._room = 0.0  # workers for which enough files may be opened
        self._wanted: dict[str | None, int] = {}  # workers, by pool
        self.thread = LoopThread(run_dir / "workers" / "scheduler.log")

    def start(self, host: str, ports: tuple[int, int] | None = None) -> None:
        if self._spec.dashboard and not find_spec("bokeh"):
            raise ConfigError(
                "`dashboard` needs Bokeh. Install daskrig's `dashboard` extra, or run `pip "
                "install bokeh`."
            )
        try:
            self.private.mkdir(mode=0o700, exist_ok=True)
            if self.key_file:
                make_key_file(Path(self.key_file))
        except OSError as error:
            raise StartupError(
                f"The cluster's key can't be written: {error}. Free some space, or set `runs_dir`."
            ) from None
        self._bus.subscribe(self._allow_enough_files, Scaled)
        self.thread.run(self._start_scheduler(host, free_port(host, ports)))

    def open_client(self) -> Client:
        self.client = open_client(
            self.scheduler.address, self.thread, security=security(self.key_file)
        )
        self.thread.call(internals.send_at_once, self.scheduler)
        internals.set_dashboard_link(self.client, self.dashboard)
        return self.client

    def close_client(self) -> None:
        if client := vars(self).pop("client", None):
            close_client(client)

    def close(self) -> None:
        self.close_client()
        if hasattr(self, "scheduler"):
            with suppress(TimeoutError):
                self.thread.run(self.scheduler.close(), 10)
            internals.forget_log_handler(self.scheduler)
        self.thread.close()
        shutil.rmtree(self.private, ignore_errors=True)

    def _allow_enough_files(self, event: Scaled) -> None:
        """Login nodes often allow 1,024 open files, and macOS 256, unless asked for more."""
        self._wanted[event.pool] = event.workers
        if (workers := sum(self._wanted.values())) > self._room:
            self._room = workers
            needed = 200 + _FILES_PER_WORKER * workers
            if (limit := allow_open_files(needed)) < needed:
                self._room = math.inf
                text = (
                    f"This machine lets a process open {limit:,} files, and {workers:,} "
                    f"workers may need {needed:,} connections. Ask its administrators to raise "
                    "`ulimit -Hn`, or use fewer workers with more `threads`."
                )
                self._bus.emit(Notice(text))

    async def _start_scheduler(self, host: str, port: int) -> None:
        dashboard = self._spec.dashboard
        # The dashboard has no login, so by default only this machine's users can reach it.
        address = "127.0.0.1:0" if dashboard is True else dashboard or None
        # Dask reads its settings from one global place, mostly while a node is being built.
        with dask.config.set(distributed=self.config["distributed"]):
            self.scheduler = (Scheduler if dashboard else internals.QuietScheduler)(
                host=f"[{host}]" if ":" in host else host,
                port=port,
                protocol="tls" if self.key_file else "tcp",
                security=security(self.key_file),
                dashboard=bool(dashboard),
                dashboard_address=address,
                local_directory=str(self.private / "scheduler"),
            )
            check_object(self.scheduler)
            internals.drop_unused_timers(self.scheduler)
            await self.scheduler
        self.proxy = EmbeddedProxy(self.scheduler, self._bus, self._spec)
        versions.read_versions_quickly()
        versions.compare_distinct_versions_only()
        handover.serve(self.scheduler)
        internals.stop_watching_garbage_collection()
        if dashboard:
            server = self.scheduler.services["dashboard"]
            shown = host if server.address in ("0.0.0.0", "::") else server.address
            self.dashboard = f"http://{shown}:{server.port}/status"

"""The `gateway` back end: start or pick a Dask Gateway cluster, then attach to it."""

import asyncio
from contextlib import closing
from typing import Any

from daskrig._attach.backend import AttachBackend
from daskrig._attach.gateway import options as gateway_options
from daskrig._attach.gateway.server import Server
from daskrig._errors import ConfigError, DaskrigError, StartupError
from daskrig._events import Notice
from daskrig._spec import Spec
from daskrig._spec.spec import resolution_of
from daskrig._system.polling import polls
from daskrig._units import time_text

_STOP_SECONDS = 60
_ENDED = ("STOPPED", "FAILED")


def list_clusters(spec: Spec) -> list[dict[str, str]]:
    """Describe the user's clusters that are running or starting, oldest first."""
    with asyncio.Runner() as runner, closing(Server(spec, runner.run)) as server:
        clusters = server.clusters()
    return [
        {
            "name": cluster.name,
            "state": cluster.status.name.lower(),
            "started": f"{cluster.start_time:%Y-%m-%d %H:%M:%S}",
            "options": gateway_options.shown(cluster.options),
            "dashboard": cluster.dashboard_link or "",
        }
        for cluster in clusters
    ]


class GatewayBackend(AttachBackend):
    _cluster = ""  # its name
    _workers: int | tuple[int, int] | None = None

    def start(self) -> None:
        self._server = server = Server(self.spec, self._thread.run)
        self._undo.callback(server.close)
        # Before the cluster is submitted, so that a Ctrl-C at any moment stops it.
        self._undo.callback(self._stop_if_ours)
        options = server.options()
        running = self._choose(options)
        self._cluster = running or server.submit(options)
        cluster = self._wait_for_scheduler()
        self.dashboard = cluster.dashboard_link
        label = f"gateway cluster {self._cluster}"
        self._join(cluster.scheduler_address, cluster.security, label, owner=not running)
        if running:  # The gateway doesn't tell what was asked of it, so go back to what it has.
            self._workers = len(self.client.nthreads())
        if not running or resolution_of(self.spec).origins["workers"] != "default":
            self.scale(self.spec.workers)

    def scale(self, workers: int | tuple[int, int]) -> None:
        try:
            self._server.scale(self._cluster, workers)
        except ConfigError:
            if self._workers is not None:  # The server has gone up to its limit.
                self._server.scale(self._cluster, self._workers)
            raise
        self._workers = workers
        self._tell(self._state.expect, workers)

    def _choose(self, options: dict[str, Any]) -> str | None:
        """The running cluster to use, if any."""
        spec = self.spec
        if not (spec.name or spec.reuse):
            return None
        defaults = self._server.defaults()
        unlike: dict[str, list[str]] = {
            cluster.name: gateway_options.differing(options, cluster.options, defaults)
            for cluster in self._server.clusters()
        }
        if spec.name:
            name = gateway_options.pick(spec.name, list(unlike))
            if clashes := [option for option in unlike[name] if option in spec.options]:
                raise ConfigError(
                    f"Cluster {name} was started with another {' and '.join(clashes)} than "
                    "`options` gives. Leave out `options` to use it, or `name` to start a new one."
                )
            return name
        if matches := [name for name, clashes in unlike.items() if not clashes]:
            return matches[-1]
        if unlike:
            others = "; ".join(
                f"{name} has another {' and '.join(clashes)}" for name, clashes in unlike.items()
            )
            self.bus.emit(
                Notice(f"Starting a new gateway cluster, because none matches: {others}.", "info")
            )
        return None

    def _wait_for_scheduler(self) -> Any:
        remind_at = 15.0
        for waited in polls(self.spec.start_timeout.total_seconds(), 0.1, 0.5):
            if (cluster := self._server.describe(self._cluster)).status.name != "PENDING":
                break
            if waited > remind_at:
                remind_at += 60
                text = f"Waiting for the gateway to start cluster {self._cluster}."
                self.bus.emit(Notice(text, "info"))
        else:
            raise StartupError(
                f"The gateway has not started the scheduler of cluster {self._cluster} after "
                f"{time_text(waited)}. It may be out of machines. To wait longer, raise "
                "`start_timeout`."
            )
        if cluster.status.name != "RUNNING":
            raise StartupError(
                f"Gateway cluster {self._cluster} ended before it could be used "
                f"({cluster.status.name.lower()}). "
                "Check `options`, such as an image's name. The reason is in the gateway's own log."
            )
        return cluster

    def _stop_if_ours(self) -> None:
        if not (name := self._server.submitted()):
            return
        problem = "the gateway still lists it"
        failures = 0
        for _ in polls(_STOP_SECONDS, 0.3):
            try:
                self._server.stop(name)
                if self._server.describe(name).status.name in _ENDED:
                    return
            except DaskrigError as error:
                problem = str(error)
                if (failures := failures + 1) == 3:
                    break
        text = (
            f"Gateway cluster {name} may still be running: {problem}\n  Look with `daskrig status "
            f"gateway`, and stop it with `dask_gateway.Gateway().stop_cluster({name!r})`."
        )
        self.bus.emit(Notice(text))

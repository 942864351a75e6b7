"""The `gateway` back end: start or pick a Dask Gateway cluster, then attach to it."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from daskrig._backends.attach.backend import AttachBackend
from daskrig._backends.attach.relay import Own
from daskrig._backends.gateway import options as gateway_options
from daskrig._backends.gateway.server import Server
from daskrig._errors import ConfigError, DaskrigError, StartupError
from daskrig._events import Notice
from daskrig._spec import Spec
from daskrig._spec.spec import resolution_of
from daskrig._units import time_text

T = TypeVar("T")

_STOP_SECONDS = 60
_ENDED = ("STOPPED", "FAILED")


def list_clusters(spec: Spec) -> list[dict[str, str]]:
    """Describe the user's clusters that are running or starting, oldest first."""

    async def ask() -> list[Any]:
        server = Server(spec)
        try:
            return await server.clusters()
        finally:
            await server.close()

    return [
        {
            "name": cluster.name,
            "state": cluster.status.name.lower(),
            "started": f"{cluster.start_time:%Y-%m-%d %H:%M:%S}",
            "options": gateway_options.shown(cluster.options),
            "dashboard": cluster.dashboard_link or "",
        }
        for cluster in sorted(asyncio.run(ask()), key=lambda cluster: cluster.start_time)
    ]


class GatewayBackend(AttachBackend):
    name = ""  # the cluster's
    _server: Server
    _submitting: "asyncio.Future[str] | None" = None
    _workers: int | tuple[int, int] | None = None

    def start(self) -> None:
        self._server = self.thread.call(Server, self.spec)
        options = self._run(self._server.options())
        running = self._choose(options)
        self.name = running or self._run(self._submit(options))
        cluster = self._wait_for_scheduler()
        self.dashboard = cluster.dashboard_link
        self.join(cluster.scheduler_address, cluster.security, f"gateway cluster {self.name}")
        if not running:
            self.tell_relay(Own())
        if not running or resolution_of(self.spec).origins["workers"] != "default":
            self.scale(self.spec.workers)

    def scale(self, workers: int | tuple[int, int]) -> None:
        try:
            self._run(self._server.scale(self.name, workers))
        except ConfigError:
            if self._workers is not None:  # The server has gone up to its limit.
                self._run(self._server.scale(self.name, self._workers))
            raise
        self._workers = workers
        self.expect(workers)

    def release(self) -> None:
        if not hasattr(self, "_server"):
            return
        try:
            if self._submitting:
                self._stop(self._submitting)
        finally:
            self._run(self._server.close())

    def _run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.thread.run(coroutine)

    async def _submit(self, options: dict[str, Any]) -> str:
        # Kept, so that a cluster whose name comes after a Ctrl-C is stopped too.
        self._submitting = asyncio.ensure_future(self._server.submit(options))
        return await self._submitting

    def _choose(self, options: dict[str, Any]) -> str | None:
        """The running cluster to use, if any."""
        spec = self.spec
        if not (spec.name or spec.reuse):
            return None
        clusters = sorted(
            self._run(self._server.clusters()), key=lambda cluster: cluster.start_time
        )
        defaults = self._run(self._server.defaults())
        unlike: dict[str, list[str]] = {
            cluster.name: gateway_options.differing(options, cluster.options, defaults)
            for cluster in clusters
        }
        if spec.name:
            name = gateway_options.pick(spec.name, list(unlike))
            if clashes := [option for option in unlike[name] if option in spec.options]:
                raise ConfigError(
                    f"Cluster {name} was started with another {' and '.join(clashes)} than "
                    "`options` "
                    "gives. Leave out `options` to use it, or `name` to start a new one."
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
        began, limit = time.monotonic(), self.spec.start_timeout.total_seconds()
        remind_at = 15.0
        while (cluster := self._run(self._server.describe(self.name))).status.name == "PENDING":
            waited = time.monotonic() - began
            if waited > limit:
                raise StartupError(
                    f"The gateway has not started the scheduler of cluster {self.name} after "
                    f"{time_text(waited)}. It may be out of machines. To wait longer, raise "
                    "`start_timeout`."
                )
            if waited > remind_at:
                remind_at += 60
                self.bus.emit(
                    Notice(f"Waiting for the gateway to start cluster {self.name}.", "info")
                )
            time.sleep(min(2.0, 0.1 + waited / 20))
        if cluster.status.name != "RUNNING":
            raise StartupError(
                f"Gateway cluster {self.name} ended before it could be used "
                f"({cluster.status.name.lower()}). "
                "Check `options`, such as an image's name. The reason is in the gateway's own log."
            )
        return cluster

    def _stop(self, submitting: "asyncio.Future[str]") -> None:
        async def submitted() -> str:
            return await submitting

        try:
            name = self._run(submitted())
        except DaskrigError:
            return
        deadline, problem = time.monotonic() + _STOP_SECONDS, "the gateway still lists it"
        failures = 0
        while time.monotonic() < deadline and failures < 3:
            try:
                self._run(self._server.stop(name))
                if self._run(self._server.describe(name)).status.name in _ENDED:
                    return
            except DaskrigError as error:
                problem, failures = str(error), failures + 1
            time.sleep(0.3)
        text = (
            f"Gateway cluster {name} may still be running: {problem}\n  Look with `daskrig status "
            f"gateway`, and stop it with `dask_gateway.Gateway().stop_cluster({name!r})`."
        )
        self.bus.emit(Notice(text))

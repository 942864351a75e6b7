"""Talk to a Dask Gateway server, with deadlines, and errors that say what to do."""

import asyncio
import re
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import Any

import dask.config

from daskrig._attach.gateway import options as gateway_options
from daskrig._dask.config import flatten
from daskrig._errors import ConfigError, StartupError
from daskrig._spec import Spec
from daskrig._worker.exceptions import summary

_ANSWER_SECONDS = 20
_ASK_ADMINISTRATOR = "\n  If that names no setting of yours, ask the gateway's administrator."


class Server:
    """Its methods block. A cluster's description is dask-gateway's `ClusterReport`."""

    def __init__(self, spec: Spec, run: Callable[[Coroutine[Any, Any, Any]], Any]) -> None:
        """`run` runs a coroutine, always on the same event loop."""

        async def connect() -> Any:
            return dask_gateway.Gateway(spec.address, asynchronous=True)

        try:
            import dask_gateway
        except ImportError:
            raise ConfigError(
                "`gateway` needs dask-gateway. Install daskrig's `gateway` extra, or run "
                "`pip install dask-gateway`."
            ) from None
        self._spec = spec
        self._run = run
        self._submitting: asyncio.Future[str] | None = None
        with dask.config.set(flatten(spec.dask)):
            if not (spec.address or dask.config.get("gateway.address", None)):
                raise ConfigError(
                    "No gateway is set. Give its `address`, as in 'https://hub.example.org', "
                    "or set `gateway.address` in Dask's configuration."
                )
            try:
                self._gateway = run(connect())
            except Exception as error:
                raise ConfigError(
                    f"The gateway's settings can't be used: {_without_login(summary(error))}. "
                    "Check `address`, and `gateway` in Dask's configuration."
                ) from None
        self.address = _without_login(self._gateway.address)
        if not re.match("https?://.", self.address):
            raise ConfigError(
                "The gateway's address must start with https:// or http://, unlike "
                f"{self.address!r}."
            )

    def options(self) -> dict[str, Any]:
        """Every option of the cluster that was asked for, with the defaults filled in."""
        with dask.config.set(flatten(self._spec.dask)):
            offered = self._ask(self._gateway.cluster_options(), "describe its options")
        return gateway_options.check(offered, self._spec.options)

    def defaults(self) -> dict[str, Any]:
        asking = self._gateway.cluster_options(use_local_defaults=False)
        return dict(self._ask(asking, "describe its options"))

    def clusters(self) -> list[Any]:
        """Those that are running or starting, oldest first."""
        clusters = self._ask(self._gateway.list_clusters(), "list your clusters")
        return sorted(clusters, key=lambda cluster: cluster.start_time)

    def submit(self, options: Mapping[str, Any]) -> str:
        async def submit() -> Any:
            self._submitting = asyncio.ensure_future(self._gateway.submit(**options))
            return await asyncio.shield(self._submitting)

        return str(self._ask(submit(), "start a cluster"))

    def submitted(self) -> str | None:
        """The cluster that `submit` started, even if its name came after a Ctrl-C or a timeout."""
        with suppress(StartupError):
            return str(self._ask(self._submitting, "start a cluster")) if self._submitting else None
        return None

    def describe(self, name: str) -> Any:
        return self._ask(self._gateway.get_cluster(name), f"describe cluster {name}")

    def scale(self, name: str, workers: int | tuple[int, int]) -> None:
        from dask_gateway import GatewayWarning

        if isinstance(workers, tuple):
            asking = self._gateway.adapt_cluster(name, *workers)
        else:
            asking = self._gateway.scale_cluster(name, workers)
        with warnings.catch_warnings():
            warnings.simplefilter("error", GatewayWarning)
            try:
                self._ask(asking, f"scale cluster {name}")
            except GatewayWarning as warning:
                found = re.search(r"limit of (\d+) workers", str(warning))
                limit = (
                    f"allows a cluster at most {found[1]} workers" if found else f"says: {warning}"
                )
                raise ConfigError(
                    f"The gateway at {self.address} {limit}. Lower `workers`, or choose smaller "
                    "ones in `options`."
                ) from None

    def stop(self, name: str) -> None:
        self._ask(self._gateway.stop_cluster(name), f"stop cluster {name}")

    def close(self) -> None:
        self._run(self._gateway.close())

    def _ask(self, asking: Awaitable[Any], what: str) -> Any:
        import aiohttp

        where = f"The gateway at {self.address}"
        try:
            return self._run(asyncio.wait_for(asking, _ANSWER_SECONDS))
        except Warning:
            raise
        except TimeoutError:
            problem = (
                f"{where} did not answer within {_ANSWER_SECONDS} s. Check the address, and any "
                "VPN or proxy."
            )
        except aiohttp.ClientConnectionError as error:
            problem = (
                f"{where} can't be reached ({error}). Check the address, and any VPN or proxy."
            )
        except aiohttp.ContentTypeError:
            problem = f"{self.address} does not answer as a Dask Gateway. Check the address."
        except aiohttp.ClientResponseError as error:
            if error.status == 401 or (error.status == 403 and "cluster" not in error.message):
                problem = (
                    f"{where} refused your login ({error.status} {error.message}). Check "
                    "`gateway.auth` in Dask's configuration; a JupyterHub token may have expired."
                )
            else:
                problem = (
                    f"{where} could not {what}: {error.status} {error.message}.{_ASK_ADMINISTRATOR}"
                )
        except Exception as error:
            said = str(error).strip()[:500] or summary(error)
            problem = f"{where} could not {what}: {said}{_ASK_ADMINISTRATOR}"
        raise StartupError(_without_login(problem))


def _without_login(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)

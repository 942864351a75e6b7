"""Talk to a Dask Gateway server, with deadlines, and errors that say what to do."""

import asyncio
import re
import warnings
from collections.abc import Awaitable, Mapping
from typing import Any, TypeVar

import dask.config

from daskrig._backends.gateway import options as gateway_options
from daskrig._backends.hub.hub import flatten
from daskrig._errors import ConfigError, StartupError
from daskrig._spec import Spec
from daskrig._worker.exceptions import summary

T = TypeVar("T")

_ANSWER_SECONDS = 20


class Server:
    """Use it on one event loop. A cluster's description is dask-gateway's `ClusterReport`."""

    def __init__(self, spec: Spec) -> None:
        try:
            import dask_gateway
        except ImportError:
            raise ConfigError(
                "`gateway` needs dask-gateway. Install daskrig's `gateway` extra, or run "
                "`pip install dask-gateway`."
            ) from None
        self._spec = spec
        with dask.config.set(flatten(spec.dask)):
            if not (spec.address or dask.config.get("gateway.address", None)):
                raise ConfigError(
                    "No gateway is set. Give its `address`, as in 'https://hub.example.org', "
                    "or set `gateway.address` in Dask's configuration."
                )
            try:
                self._gateway = dask_gateway.Gateway(spec.address, asynchronous=True)
            except Exception as error:
                raise ConfigError(
                    f"The gateway's settings can't be used: {summary(error)}."
                ) from None
        self.address = _without_login(self._gateway.address)
        if not re.match("https?://.", self.address):
            raise ConfigError(
                "The gateway's address must start with https:// or http://, unlike "
                f"{self.address!r}."
            )

    async def options(self) -> dict[str, Any]:
        """Every option of the cluster that was asked for, with the defaults filled in."""
        with dask.config.set(flatten(self._spec.dask)):
            offered = await self._ask(self._gateway.cluster_options(), "describe its options")
        return gateway_options.check(offered, self._spec.options)

    async def defaults(self) -> dict[str, Any]:
        asking = self._gateway.cluster_options(use_local_defaults=False)
        return dict(await self._ask(asking, "describe its options"))

    async def clusters(self) -> list[Any]:
        return list(await self._ask(self._gateway.list_clusters(), "list your clusters"))

    async def submit(self, options: Mapping[str, Any]) -> str:
        return str(await self._ask(self._gateway.submit(**options), "start a cluster"))

    async def describe(self, name: str) -> Any:
        return await self._ask(self._gateway.get_cluster(name), f"describe cluster {name}")

    async def scale(self, name: str, workers: int | tuple[int, int]) -> None:
        from dask_gateway import GatewayWarning

        if isinstance(workers, tuple):
            asking = self._gateway.adapt_cluster(name, *workers)
        else:
            asking = self._gateway.scale_cluster(name, workers)
        with warnings.catch_warnings():
            warnings.simplefilter("error", GatewayWarning)
            try:
                await self._ask(asking, f"scale cluster {name}")
            except GatewayWarning as warning:
                found = re.search(r"limit of (\d+) workers", str(warning))
                limit = (
                    f"allows a cluster at most {found[1]} workers" if found else f"says: {warning}"
                )
                raise ConfigError(
                    f"The gateway at {self.address} {limit}. Lower `workers`, or choose smaller "
                    "ones in `options`."
                ) from None

    async def stop(self, name: str) -> None:
        await self._ask(self._gateway.stop_cluster(name), f"stop cluster {name}")

    async def close(self) -> None:
        await self._gateway.close()

    async def _ask(self, asking: Awaitable[T], what: str) -> T:
        import aiohttp

        where = f"The gateway at {self.address}"
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await asking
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
                    "`gateway.auth` "
                    "in Dask's configuration; a JupyterHub token may have expired."
                )
            else:
                problem = f"{where} could not {what}: {error.status} {error.message}."
        except Exception as error:
            problem = f"{where} could not {what}: {str(error).strip()[:500] or summary(error)}"
        raise StartupError(_without_login(problem))


def _without_login(text: str) -> str:
    return re.sub(r"://[^/\s]*@", "://", text)

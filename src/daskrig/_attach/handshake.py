"""Find a scheduler and try it, so that a mistake gives a quick error that names it."""

import asyncio
import json
import os
import socket
from pathlib import Path
from typing import Any

from distributed import Security
from distributed.comm import connect, parse_address

from daskrig._dask.internals import parse_host_port
from daskrig._errors import ConfigError, StartupError
from daskrig._system.polling import polls
from daskrig._units import time_text

_MOST_FILE_BYTES = 16 * 2**20
_ANSWER_SECONDS = 15.0
_CERTIFICATES = (
    "Give the cluster's files in Dask's configuration or the `dask` setting: "
    "`distributed.comm.tls.ca-file`, and `cert` and `key` under `distributed.comm.tls.client`."
)
_PATIENCE = "If the scheduler is still starting, set `start_timeout` to wait longer."


def address_in(path: Path, seconds: float) -> str:
    """Read a scheduler file, which the scheduler may be about to write."""
    for _ in polls(seconds, 0.05):
        problem = "holds no address"
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                address = json.loads(file.read(_MOST_FILE_BYTES) or b"")["address"]
            if isinstance(address, str):
                return address
        except FileNotFoundError:
            problem = "does not exist"
        except OSError as error:
            raise ConfigError(
                f"The scheduler file {path} can't be read: {error.strerror}. Check its path and "
                "permissions."
            ) from None
        except (ValueError, RecursionError):
            problem = "is half-written, or is not JSON"
        except (KeyError, TypeError):
            pass
    raise StartupError(
        f"The scheduler file {path} {problem}, after a wait of {time_text(seconds)}.\n"
        f"  `dask scheduler --scheduler-file` writes it. {_PATIENCE}"
    )


def complete(address: str, security: Security) -> str:
    """Add the scheme that Dask would assume, and refuse what can't be an address."""
    if "://" not in address:
        address = f"{'tls' if security.require_encryption else 'tcp'}://{address}"
    scheme, place = parse_address(address)
    if scheme in ("tcp", "tls"):
        try:
            host, port = parse_host_port(place)
        except ValueError:
            host = ""
            port = 0
        if not host or not 0 < port < 2**16:
            raise ConfigError(
                f"The address {address!r} needs a host and a port, as in '{scheme}://node1:8786'."
            )
    return address


def connection_arguments(address: str, security: Security) -> dict[str, Any]:
    try:
        arguments: dict[str, Any] = security.get_connection_args("client")
    except OSError as error:
        files = [getattr(security, f"tls_{n}") for n in ("ca_file", "client_cert", "client_key")]
        named = [str(file) for file in files if file and "\n" not in str(file)]
        culprits = [file for file in named if not os.access(file, os.R_OK)] or named
        raise ConfigError(
            f"The TLS certificates can't be loaded from {', '.join(culprits)}: {error}.\n  "
            f"{_CERTIFICATES}"
        ) from None
    if address.startswith(("tls://", "wss://")) and arguments["ssl_context"] is None:
        raise ConfigError(f"{address} needs TLS certificates, and none are set.\n  {_CERTIFICATES}")
    return arguments


async def greet(address: str, arguments: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Return what the scheduler says of its software."""
    try:
        async with asyncio.timeout(seconds + _ANSWER_SECONDS):
            comm = await connect(address, timeout=seconds, **arguments)
            try:
                await comm.write({"op": "identity", "reply": True})
                kind = (await comm.read()).get("type", "server")
                if kind in ("Worker", "QuietWorker", "Nanny"):
                    raise ConfigError(f"{address} is a Dask worker. Give its scheduler's address.")
                await comm.write({"op": "versions", "reply": True})
                return dict(await comm.read())
            finally:
                comm.abort()
    except ConfigError:
        raise
    except Exception as error:
        raise StartupError(_why_not(address, await _plain_failure(address) or error)) from None


async def _plain_failure(address: str) -> OSError | None:
    """Dask reports only its last attempt, which its deadline may have cut short."""
    scheme, place = parse_address(address)
    if scheme not in ("tcp", "tls"):
        return None
    try:
        async with asyncio.timeout(2):
            _, writer = await asyncio.open_connection(*parse_host_port(place))
        writer.transport.abort()
    except (ConnectionRefusedError, socket.gaierror) as error:
        return error
    except (OSError, ValueError):
        pass
    return None


def _why_not(address: str, error: BaseException) -> str:
    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and len(causes) < 10:
        causes.append(cause)
    causes += [real for cause in causes if (real := getattr(cause, "real_error", None))]
    said = " ".join(map(repr, causes))
    if isinstance(error, ValueError | RuntimeError):
        return f"{address} can't be used: {error}. Write it as 'tcp://node1:8786' or with tls://."
    if any(isinstance(cause, socket.gaierror) for cause in causes):
        return f"The host in {address} is not known here. Check its spelling."
    if "ConnectionRefusedError" in said:
        return f"Nothing listens at {address}.\n  Check the address. {_PATIENCE}"
    if "SSLCertVerificationError" in said or "CERTIFICATE_VERIFY" in said:
        return (
            f"The certificate of {address} is not signed by the authority that is set here.\n  "
            f"{_CERTIFICATES}"
        )
    # Dask takes another protocol's first bytes for a length.
    if type(error) is TimeoutError or isinstance(error, MemoryError):
        return (
            f"Something listens at {address}, but it does not answer as a Dask scheduler. Is "
            "that the dashboard's port, or is the scheduler suspended?"
        )
    if "TimeoutError" in said and "Closed" not in said:
        return (
            f"{address} does not answer. Check the address, and any firewall on the way. "
            f"{_PATIENCE}"
        )
    if address.startswith("tls://"):
        return (
            f"{address} refused the TLS connection ({causes[-1]}).\n  If it uses no TLS, write "
            f"tcp://. Otherwise: {_CERTIFICATES}"
        )
    return (
        f"{address} closed the connection ({causes[-1]}).\n  Check that this is the scheduler's "
        "port. If it uses TLS, write tls://."
    )

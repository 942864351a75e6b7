"""A job's connection to the driver.

The launcher can't run an event loop, so a process of its own passes messages between it and one
of Dask's connections. Either end's death closes the other.
"""

import asyncio
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import dask.config
from distributed.comm import Comm, connect

from daskrig._dask.internals import get_address_host_port
from daskrig._worker import probe
from daskrig._worker.network import security
from daskrig._worker.protocol import OPERATION, UNREACHABLE
from daskrig._worker.remote_host import SILENCE_SECONDS, HostSettings

_ROUTE_SECONDS = 5
_BUSY_DRIVER_SECONDS = 60


def versions() -> dict[str, str]:
    """Those that the driver compares with its own."""
    others = ["cloudpickle", "msgpack", "tornado", "numpy", "pandas"]
    return probe.versions(["daskrig", "distributed", "dask", *others])


def connect_to_driver(
    address: str, key_file: str | None, job: str, host_settings: HostSettings | None = None
) -> Connection:
    """Return the connection to the driver, or exit if there is none to be had."""
    ours, theirs = Pipe()
    if pid := os.fork():
        theirs.close()
        try:
            # The child sends this once the driver has admitted the job.
            ours.recv_bytes()
        except EOFError:
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        return ours
    status = 1
    try:
        ours.close()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)  # the launcher still has things to say then
        if host_settings:
            dask.config.set({"distributed.comm.timeouts.tcp": SILENCE_SECONDS})
        relay = _relay(address, key_file, job, theirs, host_settings)
        status = asyncio.new_event_loop().run_until_complete(relay)
    except Exception as error:
        print(f"daskrig: the connection to the driver failed: {error!r}", file=sys.stderr)
    finally:
        os._exit(status)


async def _connect(address: str, key_file: str | None) -> Comm:
    """Give up soon if there is no route, but wait for a driver that is only busy."""
    arguments = security(key_file).get_connection_args("worker")
    attempt = asyncio.create_task(connect(address, timeout=_BUSY_DRIVER_SECONDS, **arguments))
    await asyncio.wait([attempt], timeout=1)
    if not attempt.done():
        # The driver's kernel takes a connection even while its Python can't.
        place = get_address_host_port(address)
        socket.create_connection(place, _ROUTE_SECONDS).close()
    comm: Comm = await attempt
    return comm


async def _relay(
    address: str,
    key_file: str | None,
    job: str,
    launcher: Connection,
    host_settings: HostSettings | None,
) -> int:
    host = socket.gethostname()
    try:
        comm = await _connect(address, key_file)
    except OSError as error:
        reason = error.__cause__ or error
        print(
            f"daskrig: {host} can't reach the driver at {address}: {reason!s:.200}", file=sys.stderr
        )
        return UNREACHABLE
    age = time.time() - float(os.environ.get("DASKRIG_JOB_STARTED") or time.time())
    hello = {"job": job, "host": host, "age": age, "versions": versions()}
    await comm.write({"op": OPERATION, "reply": False, **hello})
    answer: dict[str, Any] = await comm.read()
    if answer["refusal"]:
        print(f"daskrig: {answer['refusal']}", file=sys.stderr)
        comm.abort()
        return int(answer["status"])
    launcher.send_bytes(b"")
    outgoing: asyncio.Queue[bytes] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def read_launcher() -> None:
        try:
            outgoing.put_nowait(launcher.recv_bytes())
        except (EOFError, OSError):
            loop.remove_reader(launcher.fileno())
            outgoing.put_nowait(b"")

    finished = False

    async def upward() -> None:
        nonlocal finished
        with suppress(OSError):
            while message := await outgoing.get():
                await comm.write([message])
            finished = True
            await comm.close()

    async def downward() -> None:
        with suppress(OSError):
            while True:
                message = (await comm.read())[0]
                launcher.send_bytes(host_settings.adapt(message) if host_settings else message)

    loop.add_reader(launcher.fileno(), read_launcher)
    tasks = [asyncio.create_task(upward()), asyncio.create_task(downward())]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    if not finished and comm.closed():
        with suppress(OSError):
            if host_settings:
                host_settings.cut_off.touch()
            print(f"daskrig: {host} lost its connection to the driver.", file=sys.stderr)
    return 0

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
from importlib import metadata
from multiprocessing.connection import Connection, Pipe
from typing import Any

import dask.config
from distributed.comm import Comm, connect

from daskrig._worker.child import security
from daskrig._worker.keeper import SILENCE_SECONDS, Stay
from daskrig._worker.orders import UNREACHABLE

OPERATION = "daskrig_launcher"
_PACKAGES = (
    "daskrig",
    "distributed",
    "dask",
    "cloudpickle",
    "msgpack",
    "tornado",
    "numpy",
    "pandas",
)
_CONNECT_SECONDS = 10


def versions() -> dict[str, str]:
    found = {"Python": ".".join(map(str, sys.version_info[:3]))}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def open_link(address: str, key_file: str | None, job: str, stay: Stay | None = None) -> Connection:
    """Return the connection to the driver, or exit if there is none to be had."""
    ours, theirs = Pipe()
    if pid := os.fork():
        theirs.close()
        try:
            ours.recv_bytes()
        except EOFError:
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        return ours
    status = 1
    try:
        ours.close()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)  # the launcher still has things to say then
        if stay:
            dask.config.set({"distributed.comm.timeouts.tcp": SILENCE_SECONDS})
        relay = _relay(address, key_file, job, theirs, stay)
        status = asyncio.new_event_loop().run_until_complete(relay)
    except Exception as error:
        print(f"daskrig: the connection to the driver failed: {error!r}", file=sys.stderr)
    finally:
        os._exit(status)


async def _relay(
    address: str, key_file: str | None, job: str, launcher: Connection, stay: Stay | None
) -> int:
    host = socket.gethostname()
    try:
        arguments = security(key_file).get_connection_args("worker")
        comm: Comm = await connect(address, timeout=_CONNECT_SECONDS, **arguments)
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
                await comm.write({"data": message})
            finished = True
            await comm.close()

    async def downward() -> None:
        with suppress(OSError):
            while True:
                message = (await comm.read())["data"]
                launcher.send_bytes(stay.adapt(message) if stay else message)

    loop.add_reader(launcher.fileno(), read_launcher)
    tasks = [asyncio.create_task(upward()), asyncio.create_task(downward())]
    await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    if not finished and comm.closed():
        with suppress(OSError):
            if stay:
                stay.cut_off.touch()
            print(f"daskrig: {host} lost its connection to the driver.", file=sys.stderr)
    return 0

"""Dask clusters as other people start them: with Dask's own commands, and without daskrig."""

import json
import os
import signal
import socket
import subprocess
import sys
import venv
from contextlib import suppress
from pathlib import Path

import distributed
import pytest
from waiting import until

import daskrig

_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
# For a cluster that stays up through many tests. By default, each idle node takes 3-5% of a core.
RESTFUL = {
    "DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL": "1s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL": "5s",
    "DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__GIL__ENABLED": "False",
    "DASK_DISTRIBUTED__WORKER__MEMORY__MONITOR_INTERVAL": "2s",
    "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
}


def python_without_daskrig(folder):
    """An environment with this one's packages, except for daskrig and what only it needs."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/python*/site-packages")
    for entry in Path(distributed.__file__).parents[1].iterdir():
        if not any(word in entry.name for word in ("daskrig", "msgspec", "platformdirs", "uvloop")):
            (packages / entry.name).symlink_to(entry)
    python = str(folder / "bin" / "python")
    tried = subprocess.run([python, "-c", "import daskrig"], capture_output=True, cwd=folder)
    assert b"No module named 'daskrig'" in tried.stderr
    return python


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def gateway_at(address):
    import dask_gateway

    dask_gateway.Gateway.__del__ = lambda self: None  # It closes a second time, which raises.
    return dask_gateway.Gateway(address)


class Foreign:
    def __init__(self, folder, *arguments, python=sys.executable, **variables):
        self.folder, self.python, self.processes = folder, python, []
        self.file, self.temporary = folder / "scheduler.json", folder / "tmp"
        self.temporary.mkdir()
        self.environment = {**os.environ, "TMPDIR": str(self.temporary), **variables}
        self.scheduler = self._start("scheduler", "--port", "0", *arguments)

    @property
    def address(self):
        def written():
            with suppress(OSError, ValueError):
                return json.loads(self.file.read_text())["address"]

        return until(written, what="the scheduler file")

    def add_worker(self, *arguments):
        assert self.address
        return self._start("worker", "--nthreads", "1", *arguments)

    def attach(self, **settings):
        settings = {"progress": False, "start_timeout": 120, **settings}
        return daskrig.Cluster(scheduler_file=self.file, **settings)

    def _start(self, role, *arguments):
        command = [self.python, "-m", f"distributed.cli.dask_{role}", *_LOOPBACK]
        with open(self.folder / f"{role}-{len(self.processes)}.log", "w") as log:
            process = subprocess.Popen(
                [*command, "--scheduler-file", self.file, *map(str, arguments)],
                cwd=self.folder,
                env=self.environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.processes.append(process)
        return process

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@pytest.fixture(scope="session")
def foreign(tmp_path_factory):
    with Foreign(tmp_path_factory.mktemp("foreign"), **RESTFUL) as foreign:
        foreign.add_worker("--name", "first", "--no-nanny")
        with foreign.attach() as attached:
            attached.wait(1, timeout=120)
        yield foreign

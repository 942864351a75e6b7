import os
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
from waiting import until

import daskrig


class Foreign:
    """A cluster made with Dask's own commands, in a folder of its own."""

    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.file = folder / "scheduler.json"
        self._run("dask_scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0")
        until(lambda: self.file.exists() and self.file.read_text().endswith("}"), 120)

    def add_worker(self, name):
        options = ["--nthreads", "1", "--no-nanny", "--dashboard-address", "127.0.0.1:0"]
        return self._run("dask_worker", "--name", name, *options)

    def attach(self, **settings):
        return daskrig.Cluster("attach", scheduler_file=self.file, progress=False, **settings)

    def _run(self, command, *options):
        common = ["--host", "127.0.0.1", "--no-dashboard", "--scheduler-file", self.file]
        with open(self.folder / "output.log", "ab") as log:
            process = psutil.Popen(
                [sys.executable, "-m", f"distributed.cli.{command}", *common, *options],
                cwd=self.folder,
                env={**os.environ, "TMPDIR": str(self.folder)},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._stack.callback(process.wait)
        self._stack.callback(lambda: process.poll() is None and process.kill())
        return process


@pytest.fixture(scope="session")
def foreign(tmp_path_factory):
    with ExitStack() as stack:
        cluster = Foreign(tmp_path_factory.mktemp("foreign"), stack)
        cluster.add_worker("first")
        with cluster.attach() as attached:
            attached.wait(1, timeout=120)
        yield cluster


@pytest.fixture(params=["local", "debug", pytest.param("attach", marks=pytest.mark.slow)])
def start(request):
    """Start a cluster with one worker, of each kind."""
    if request.param == "attach":
        return request.getfixturevalue("foreign").attach
    return lambda **settings: daskrig.Cluster(request.param, workers=1, progress=False, **settings)

import subprocess
import sys

import pytest

import daskrig

SERVER = """
import socket
from aiohttp import web

listening = socket.create_server(("127.0.0.1", 0))
print(listening.getsockname()[1], flush=True)
app = web.Application()
app.router.add_static("/", ".")
web.run_app(app, sock=listening, print=None)
"""


@pytest.fixture(scope="module")
def in_process():
    """A cluster for what the driver does alone. It spares the workers' start and imports."""
    with daskrig.Cluster("debug", progress=False) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def served(tmp_path):
    """The URL of the test's folder. GDAL holds the GIL at times, so the server is a process."""
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], cwd=tmp_path, stdout=subprocess.PIPE
    ) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()

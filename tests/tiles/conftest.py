import pytest

import daskrig


@pytest.fixture(scope="module")
def in_process():
    """A cluster for what the driver does alone. It spares the workers' start and imports."""
    with daskrig.Cluster("debug", progress=False) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

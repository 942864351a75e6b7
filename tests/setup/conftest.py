import pytest
from foreign_clusters import RESTFUL, Foreign

import daskrig


@pytest.fixture(scope="session")
def foreign(tmp_path_factory):
    with Foreign(tmp_path_factory.mktemp("foreign"), **RESTFUL) as foreign:
        foreign.add_worker("--name", "first", "--no-nanny")
        with foreign.attach() as attached:
            attached.wait(1, timeout=120)
        yield foreign


KINDS = ["local", "debug", pytest.param("attach", marks=pytest.mark.slow)]


@pytest.fixture(params=KINDS)
def start(request):
    """Start a cluster with one worker, of each kind."""
    if request.param == "attach":
        return request.getfixturevalue("foreign").attach
    return lambda **settings: daskrig.Cluster(request.param, workers=1, progress=False, **settings)


@pytest.fixture(scope="module")
def local():
    with daskrig.Cluster(workers=1, progress=False) as cluster:
        yield cluster


@pytest.fixture
def running(request, start):
    """A cluster of each kind to add steps to. A local one is slow to start, so it is shared."""
    if request.node.callspec.params["start"] == "local":
        yield request.getfixturevalue("local")
    else:
        with start() as cluster:
            yield cluster

import pytest
from foreign_clusters import foreign  # noqa: F401

import daskrig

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

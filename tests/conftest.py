import gc
import os
import signal
import sys
from collections import Counter

import psutil
import pytest
from hypothesis import HealthCheck, settings

import daskrig

# Idle threads of BLAS and OpenMP spin, in each of the hundreds of scripts that the tests start.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

pytest_plugins = ["services_plugin"]
LONG = {"test_ssh", "test_lifetimes", "test_tiles_at_scale"}  # files with few, long tests
BY_FORMAT = {"test_tile_formats", "test_tile_metadata", "test_tile_resume"}

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Hypothesis also draws constants from the modules that are loaded, so a test's examples would
# depend on which tests the same process had run before it.
providers = sys.modules.get("hypothesis.internal.conjecture.providers")
if hasattr(providers, "_get_local_constants"):
    providers._get_local_constants = lambda: providers._local_constants

if psutil.version_info < (6,):
    psutil.Process.net_connections = psutil.Process.connections

# A run in the background or under nohup ignores these, and so would the scripts that tests signal.
for number, handler in (signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, signal.SIG_DFL):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, handler)


def pytest_itemcollected(item):
    """Of the tests that go through every file format, the quick tier has one case each."""
    has_many_cases = item.path.stem in BY_FORMAT and hasattr(item, "callspec")
    if has_many_cases and any(item.callspec.indices.values()):
        item.add_marker(pytest.mark.slow)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run the files with the longest tests first, so that all test processes end together."""
    weights = Counter()
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        weights[item.path] += 3 * ("service" in marks) + ("slow" in marks)
    items.sort(key=lambda item: -weights[item.path] * (4 if item.path.stem in LONG else 1))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks every library that any test imports


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """Keep the user's profiles, runs and credentials out of the tests."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("DASKRIG_")]:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(home / "config"))
        patch.setenv("XDG_CONFIG_DIRS", str(home / "site"))
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="module")
def cluster():
    """Two local workers, shared by the tests of one file."""
    with daskrig.Cluster(workers=2, progress=False) as cluster:
        yield cluster


@pytest.fixture(autouse=True)
def _whole_cluster(request):
    """An earlier test may have left a shared cluster while its workers were being replaced."""
    if "cluster" in request.fixturenames:
        request.getfixturevalue("cluster").wait(timeout=120)

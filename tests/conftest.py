import os
import signal

import psutil
import pytest
from hypothesis import HealthCheck, settings

import daskrig

pytest_plugins = ["services_plugin"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if psutil.version_info < (6,):
    psutil.Process.net_connections = psutil.Process.connections

# A run in the background or under nohup ignores these, and so would the scripts that tests signal.
for number, handler in (signal.SIGINT, signal.default_int_handler), (signal.SIGHUP, signal.SIG_DFL):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, handler)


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

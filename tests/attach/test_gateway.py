"""Against a real Dask Gateway. Other tests may have clusters there too."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import urllib.request
import uuid
from contextlib import suppress

import pytest
import scripts
from foreign_clusters import free_port, gateway_at
from services_plugin import service_environment
from waiting import until

import daskrig

pytest.importorskip("dask_gateway")
pytestmark = pytest.mark.slow
real = pytest.mark.service("gateway")
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def gateway():
    with gateway_at(service_environment("gateway")["DASK_GATEWAY__ADDRESS"]) as gateway:
        yield gateway


@pytest.fixture
def options(gateway):
    """Options that mark this test's clusters."""
    options = {"environment": {"MARK": uuid.uuid4().hex}}
    yield options
    for name in running(gateway, options):
        gateway.stop_cluster(name)


def running(gateway, options):
    clusters = gateway.list_clusters(["pending", "running", "stopping"])
    return [c.name for c in clusters if options["environment"]["MARK"] in str(c.options)]


@real
def test_a_cluster_starts_with_its_options_scales_and_is_stopped(gateway, options):
    mark = options["environment"]["MARK"]
    given = {"environment": {"MARK": mark, "GDAL_CACHEMAX": 512}}
    with daskrig.Cluster("gateway", address=gateway.address, options=given) as cluster:
        cluster.wait(timeout=150)
        assert cluster.map(os.getenv, given["environment"]) == [mark, "512"]
        assert cluster.dashboard.startswith(gateway.address)
        assert _OPENER.open(cluster.dashboard, timeout=60).status == 200
        with pytest.raises(daskrig.ConfigError, match="at most 4 workers"):
            cluster.scale((0, 5))
        (error,) = cluster.map(lambda at: ctypes.string_at(at), [0], errors="return")
        assert "SIGSEGV" in str(error)
        cluster.scale(0)
        until(lambda: "0 workers ready" in repr(cluster), 120)
        cluster.scale("0-1")
        assert cluster.map(abs, [-1], timeout=60) == [1]
        assert running(gateway, options)
    assert not running(gateway, options)


@real
def test_a_running_cluster_is_listed_reused_if_it_matches_and_left_running(gateway, options):
    settings = {"address": gateway.address, "workers": 0}
    with gateway.new_cluster(**options) as theirs:
        listing = subprocess.check_output(
            [sys.executable, "-m", "daskrig", "status", "gateway", "--json"], text=True
        )
        assert {row["name"]: row for row in json.loads(listing)}[theirs.name]["state"] == "running"
        assert options["environment"]["MARK"] not in listing

        for choice in ({"reuse": True, "options": options}, {"name": theirs.name[:12]}):
            with daskrig.Cluster("gateway", **settings, **choice) as cluster:
                assert cluster.client.scheduler.address == theirs.scheduler_address
        with daskrig.Cluster(theirs) as cluster:
            assert cluster.dashboard == theirs.dashboard_link

        larger = {**options, "profile": "medium"}
        with pytest.raises(daskrig.ConfigError, match="another profile"):
            daskrig.Cluster("gateway", **settings, name=theirs.name, options=larger)
        with daskrig.Cluster("gateway", **settings, reuse=True, options=larger):
            assert len(running(gateway, options)) == 2
        assert running(gateway, options) == [theirs.name]
    with pytest.raises(daskrig.StartupError, match="no running cluster"):
        daskrig.Cluster("gateway", **settings, name=theirs.name)


@real
def test_too_many_workers_is_an_error_that_leaves_no_cluster(gateway, options):
    with pytest.raises(daskrig.ConfigError, match="at most 4 workers"):
        daskrig.Cluster("gateway", address=gateway.address, options=options, workers="0-9")
    assert not running(gateway, options)


@real
def test_too_many_workers_leave_a_reused_cluster_at_its_size(gateway, options):
    def wanted(dask_scheduler):
        return dask_scheduler.services["gateway"].count

    with gateway.new_cluster(**options) as theirs, theirs.get_client() as client:
        with pytest.raises(daskrig.ConfigError, match="at most 4 workers"):
            daskrig.Cluster("gateway", address=gateway.address, name=theirs.name, workers=1000)
        assert client.run_on_scheduler(wanted) == 0


@real
def test_the_cluster_of_a_killed_driver_stops(gateway, options, tmp_path):
    source = """
        import json, sys, time, daskrig
        cluster = daskrig.Cluster("gateway", workers=0, options=json.loads(sys.argv[1]))
        print("up", flush=True)
        time.sleep(600)
    """
    with scripts.started(tmp_path, source, json.dumps(options)) as driver:
        assert driver.stdout.readline() == "up\n"
        assert running(gateway, options)
        driver.kill()
    until(lambda: not running(gateway, options), 120)


@real
def test_options_are_checked_against_what_the_server_offers(gateway):
    with pytest.raises(daskrig.ConfigError) as caught:
        daskrig.Cluster(
            "gateway", address=gateway.address, options={"profile": "xl", "enviroment": {}}
        )
    assert "Choose from: small, medium, large" in str(caught.value)
    assert "Did you mean 'environment'" in str(caught.value)


def test_options_from_a_profile_become_the_types_that_the_server_wants():
    from dask_gateway import options as fields

    from daskrig._attach.gateway.options import check

    offered = fields.Options(
        fields.Integer("cores", 1),
        fields.Float("memory", 1.0),
        fields.Bool("spot", False),
        fields.String("tag", "latest"),
    )
    given = {"cores": "4", "memory": "7.5", "spot": "Yes", "tag": 2026}
    assert check(offered, given) == {"cores": 4, "memory": 7.5, "spot": True, "tag": "2026"}


def test_an_unreachable_gateway_says_so_without_its_password(closed_port):
    with pytest.raises(daskrig.StartupError, match="can't be reached") as caught:
        daskrig.Cluster("gateway", address=f"http://ada:hunter2@127.0.0.1:{closed_port}")
    assert "hunter2" not in str(caught.value)
    with pytest.raises(daskrig.ConfigError, match="must start with https://"):
        daskrig.Cluster("gateway", address="127.0.0.1")
    with pytest.raises(daskrig.ConfigError, match="No gateway is set"):
        daskrig.Cluster("gateway", dask={"gateway.address": None})


def test_an_error_that_quotes_the_gateways_address_hides_its_password(monkeypatch, closed_port):
    async def refuse(gateway):
        raise ValueError(f"no route to {gateway.address}")

    monkeypatch.setattr("dask_gateway.Gateway.cluster_options", refuse)
    with pytest.raises(daskrig.StartupError, match=r"no route to http://127\.0\.0\.1"):
        daskrig.Cluster("gateway", address=f"http://ada:hunter2@127.0.0.1:{closed_port}")


def test_a_refused_login_says_so(tmp_path):
    pytest.importorskip("dask_gateway_server")
    address = f"127.0.0.1:{free_port()}"
    (tmp_path / "config.py").write_text(
        f"c.Proxy.address = {address!r}\n"
        "c.DaskGateway.address = '127.0.0.1:0'\n"
        "c.DaskGateway.backend_class = 'dask_gateway_server.backends.local.UnsafeLocalBackend'\n"
        "c.SimpleAuthenticator.password = 'right'\n"
    )

    def answers():
        with suppress(OSError):
            return _OPENER.open(f"http://{address}/api/health", timeout=5).status == 200

    command = [sys.executable, "-m", "dask_gateway_server", "--config", "config.py"]
    server = subprocess.Popen(command, cwd=tmp_path, start_new_session=True)
    try:
        until(answers, 120)
        login = {"gateway.auth.kwargs": {"username": "ada", "password": "wrong"}}
        with pytest.raises(daskrig.StartupError, match="refused your login"):
            daskrig.Cluster("gateway", address=f"http://{address}", dask=login)
    finally:
        server.terminate()
        server.wait(60)
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)

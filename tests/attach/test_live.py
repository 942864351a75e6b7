"""Live Dask clusters and clients as targets."""

import asyncio
import os
import time
import urllib.request
from contextlib import closing

import dask
import distributed
import pytest
from waiting import until

import daskrig
from daskrig._attach import nanny_monitor
from daskrig._dask import internals
from daskrig._worker import batch

pytestmark = pytest.mark.slow


def in_process(workers):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        processes=False,
        host="127.0.0.1",
        protocol="tcp",
        dashboard_address="127.0.0.1:0",
    )


def test_a_users_client_stays_open_and_the_cluster_is_left_as_it_was():
    with in_process(2) as live, distributed.Client(live) as client:
        plugins = set(live.scheduler.plugins)
        with daskrig.Cluster(client) as cluster:
            assert distributed.default_client() is cluster.client
            assert cluster.map(lambda x: x + 1, range(500)) == list(range(1, 501))
            assert batch.guard is None
            assert os._exit.__name__ == "_exit"
        assert distributed.default_client() is client
        with closing(distributed.Client(live, set_as_default=False)) as other:
            with daskrig.Cluster(other) as cluster:
                assert cluster.map(abs, [-1]) == [1]
            assert other.status == "running"
        assert dask.config.get("scheduler") == "dask.distributed"
        assert client.submit(abs, -1).result(60) == 1
        until(lambda: set(live.scheduler.plugins) == plugins)
        assert len(live.scheduler.workers) == 2


def test_the_dashboard_is_the_live_clusters():
    pytest.importorskip("bokeh")
    with in_process(0) as live, daskrig.Cluster(live) as cluster:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(cluster.dashboard, timeout=60).status == 200


def test_scale_uses_the_live_clusters_own():
    with in_process(1) as live, daskrig.Cluster(live) as cluster:
        cluster.scale(3)
        cluster.wait(timeout=120)
        assert len(live.scheduler.workers) == 3
        cluster.scale(1)
        until(lambda: "1 worker ready" in repr(cluster))
        assert cluster.map(abs, [-1, -2]) == [1, 2]


def test_an_adaptive_cluster_grows_from_nothing_for_a_map_and_shrinks_again():
    with in_process(0) as live:
        live.adapt(minimum=0, maximum=2, interval="100ms")
        with daskrig.Cluster(live) as cluster:
            assert cluster.map(abs, range(-50, 0)) == list(range(50, 0, -1))
            until(lambda: not live.scheduler.workers)


def test_attaching_works_inside_a_running_event_loop():
    async def notebook_cell(live):
        with daskrig.Cluster(live) as cluster:
            return cluster.map(abs, [-4])

    with in_process(1) as live:
        assert asyncio.run(notebook_cell(live)) == [4]


def test_the_client_of_another_cluster_brings_its_timeouts():
    with daskrig.Cluster(workers=1, progress=False) as first:
        with daskrig.Cluster(first.client) as second:
            (error,) = second.map(time.sleep, [600], timeout=0.2, errors="return")
            assert error.kind == "timeout"
            with pytest.raises(daskrig.ConfigError, match="Only the `Cluster` that started"):
                second.scale(1)
        assert first.map(abs, [-1]) == [1]


@pytest.fixture(scope="module")
def with_nanny():
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as live:
        yield live


def test_a_driver_that_leaves_while_a_worker_is_enlisted_leaves_nothing(with_nanny, monkeypatch):
    call_on, arrived = internals.call_on, []

    async def held_up(scheduler, address, fn, *args):
        while "daskrig-proxy" in scheduler.plugins:
            await asyncio.sleep(0.01)
        try:
            return await call_on(scheduler, address, fn, *args)
        finally:
            arrived.append(fn)

    def slow_to_enlist(scheduler, address, fn, *args):
        if getattr(fn, "name", "").endswith(":install"):  # once sent, it can't be cancelled
            return asyncio.shield(held_up(scheduler, address, fn, *args))
        return call_on(scheduler, address, fn, *args)

    monkeypatch.setattr(internals, "call_on", slow_to_enlist)
    monkeypatch.setattr("daskrig._attach.external_proxy._SETTLE_SECONDS", 0)
    monkeypatch.setattr("daskrig._attach.event_proxy._TIDY_SECONDS", 0.5)
    daskrig.Cluster(with_nanny).close()
    until(lambda: arrived)
    with distributed.Client(with_nanny) as client:
        until(
            lambda: "daskrig" not in str(client.run(lambda dask_worker: [*dask_worker.plugins])), 20
        )
    until(lambda: not nanny_monitor._monitors, 20)


def test_a_local_cluster_keeps_a_worker_that_timeouts_kill(with_nanny):
    with dask.config.set({"distributed.deploy.lost-worker-timeout": "1ms"}):
        with daskrig.Cluster(with_nanny) as cluster:
            (error,) = cluster.map(time.sleep, [600], timeout=0.2, errors="return")
            assert error.kind == "timeout"
            cluster.wait(1, timeout=100)
        assert len(with_nanny.workers) == 1
        assert dask.config.get("distributed.deploy.lost-worker-timeout") == "1ms"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["own item", "attached item", "task"])
def test_the_supervisor_hears_of_finished_work_from_any_driver(way):
    with daskrig.Cluster(workers=1, progress=False) as owner:
        owner.wait()
        [job] = owner._backend.controller._supervisor.jobs.values()
        assert not job.delivered
        if way == "attached item":
            with daskrig.Cluster(owner.client, progress=False) as attached:
                attached.map(abs, [1])
        else:
            (owner.client if way == "task" else owner).submit(abs, 1).result()
        until(lambda: job.delivered)

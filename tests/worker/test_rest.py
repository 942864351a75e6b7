"""An idle worker sleeps, and whatever needs it awake wakes it."""

import os
import time

import pytest
from waiting import until

from daskrig import Cluster
from daskrig._events import WorkerEnded, WorkerSampled

pytestmark = pytest.mark.slow


def beating(cluster):
    def look(dask_worker):
        names = ("heartbeat", "memory_monitor", "find-missing")
        return {dask_worker.periodic_callbacks[name].is_running() for name in names}

    [found] = cluster.client.run(look).values()
    return found


def test_a_worker_has_dasks_callbacks_only_while_it_has_dasks_tasks():
    with Cluster(workers=1, memory="400MiB", progress=False) as cluster:
        cluster._bus.subscribe((events := []).append)
        until(lambda: beating(cluster) == {False})
        assert cluster.map(abs, [-1]) == [1]
        assert beating(cluster) == {False}
        for make in (cluster.client.scatter, lambda data: cluster.client.submit(bytes, data)):
            events.clear()
            held = make(os.urandom(10**6))
            until(lambda: beating(cluster) == {True})
            until(lambda: any(isinstance(e, WorkerSampled) and e.held >= 10**6 for e in events))
            del held
            until(lambda: beating(cluster) == {False})


def test_a_worker_keeps_beating_for_a_scheduler_that_counts_on_it():
    settings = {"distributed.scheduler.worker-ttl": "60s"}
    with Cluster(workers=1, dask=settings, progress=False) as cluster:
        cluster.map(time.sleep, [1])
        assert beating(cluster) == {True}


def test_memory_is_enforced_on_a_worker_that_runs_no_task():
    def leak():
        os.leaked = b"x" * 400 * 2**20

    with Cluster(workers=1, memory="300MiB", progress=False) as cluster:
        cluster._bus.subscribe((events := []).append)
        until(lambda: beating(cluster) == {False})
        cluster.client.run(leak, on_error="ignore")
        until(lambda: any(isinstance(e, WorkerEnded) and e.cause == "memory" for e in events))
